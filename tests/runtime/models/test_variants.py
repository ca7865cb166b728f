"""Each structural variant in timm matches its float model, before and after saving, or is rejected by name."""

import copy
from functools import partial

import pytest
import timm
import torch
from timm.layers import AttentionFlex, GluMlp, SwiGLU
from timm.models.vision_transformer import Block, VisionTransformer
from torch import nn

import spq_runtime as spq
from bench.accuracy import architectures
from tests.small_models import (
    compute_relative_error,
    get_case_id,
    make_images,
    make_swin,
    make_vit,
    quantize_with_random_images,
)

VIT_VARIANTS = [
    {},
    {"name": "deit_tiny_distilled_patch16_224"},
    {"name": "deit_tiny_distilled_patch16_224", "num_classes": 0},
    {"init_values": 1e-5, "reg_tokens": 4, "no_embed_class": True},
    {"class_token": False, "global_pool": "avg"},
    {"global_pool": "avg", "fc_norm": False, "pool_include_prefix": True},
    {"global_pool": "token", "fc_norm": True},
    *({"global_pool": pool} for pool in ("", "max", "avgmax", "map", "prr")),
    {"pre_norm": True, "act_layer": "quick_gelu"},
    {"final_norm": False, "num_classes": 0},
    {"qkv_bias": False, "proj_bias": False, "pos_embed": "none", "num_classes": 1},
    {"norm_layer": "rmsnorm", "act_layer": "gelu_tanh", "in_chans": 1},
    {"embed_dim": 54, "mlp_ratio": 2.7, "img_size": (30, 44), "patch_size": 14, "in_chans": 5},
    {"mlp_layer": GluMlp, "act_layer": "silu"},
    {"mlp_layer": SwiGLU, "act_layer": "silu"},
    {"name": "vit_small_plus_patch16_dinov3", "num_classes": 3},
    {"name": "vit_small_patch16_rope_mixed_ape_224"},
    {"name": "vit_pe_core_tiny_patch16_384", "attn_pool_num_heads": 3},
    {"qk_norm": True, "embed_dim": 120, "scale_attn_norm": True, "scale_mlp_norm": True, "mlp_ratio": 0.6},
    {"name": "vit_base_patch16_sapiens2", "num_heads": 4, "num_kv_heads": (4, 2)},
    {"name": "eva02_base_patch16_clip_224"},
    {"name": "beit_base_patch16_224", "img_size": (24, 40)},
    {"name": "beit_base_patch16_224", "use_shared_rel_pos_bias": True, "use_abs_pos_emb": True, "global_pool": "token"},
    {"name": "vit_relpos_medium_patch16_cls_224"},
    {"name": "vit_srelpos_small_patch16_224", "rel_pos_type": "bias", "qk_norm": True, "img_size": (40, 24)},
]
SWIN_VARIANTS = [
    {},
    {"img_size": (44, 28), "window_size": 3},  # padded windows, odd sides to merge
    {"window_size": (4, 2), "global_pool": "", "qkv_bias": False},
    {"num_classes": 0, "global_pool": "max"},
]


@pytest.mark.parametrize(
    ("make_model", "options"),
    [(make_vit, o) for o in VIT_VARIANTS] + [(make_swin, o) for o in SWIN_VARIANTS],
    ids=get_case_id,
)
@torch.no_grad()
def test_variant_matches_float_model_and_reloads(make_model, options, tmp_path):
    float_model = make_model(**options)
    model, images = quantize_with_random_images(copy.deepcopy(float_model)), make_images(float_model, 3)
    assert compute_relative_error(model(images), float_model(images)) < 0.06
    assert compute_relative_error(model.forward_features(images), float_model.forward_features(images)) < 0.06
    spq.save(model, tmp_path / "model")
    assert torch.equal(spq.load(tmp_path / "model")(images), model(images))


@pytest.mark.parametrize(
    ("make_model", "options", "size"),
    [
        (make_vit, {"dynamic_img_size": True}, (48, 24)),
        (make_vit, {"dynamic_img_size": True, "dynamic_img_pad": True}, (35, 29)),
        (make_vit, {"dynamic_img_size": True, "depth": 1}, (384, 384)),  # 2,305 tokens
        (make_swin, {"strict_img_size": False}, (52, 40)),
    ],
)
@torch.no_grad()
def test_dynamic_image_size_matches_float_model(make_model, options, size):
    float_model, images = make_model(**options), torch.randn(2, 3, *size)
    assert (
        compute_relative_error(quantize_with_random_images(copy.deepcopy(float_model))(images), float_model(images))
        < 0.06
    )


@pytest.mark.parametrize("make_model", [make_vit, make_swin])
@torch.no_grad()
def test_massive_activations_match_float_model(make_model):
    float_model = make_model()
    first_block = float_model.blocks[0] if make_model is make_vit else float_model.layers[1].blocks[0]
    first_block.mlp.fc2.weight *= 1e5  # makes the residual far exceed fp16's range
    images = make_images(float_model, 3)
    assert (
        compute_relative_error(quantize_with_random_images(copy.deepcopy(float_model))(images), float_model(images))
        < 0.06
    )


@pytest.mark.parametrize(
    "options",
    [
        *({"attn_backend": backend} for backend in ("eager", "sdpa", "flex")),
        {"attn_layer": partial(AttentionFlex, num_kv_heads=2), "num_heads": 4},
        {"attn_layer": partial(AttentionFlex, num_kv_heads=1, k_bias=False)},
        {"name": "eva02_base_patch16_clip_224", "attn_backend": "sdpa"},
        {"name": "vit_small_patch16_dinov3_qkvb", "attn_backend": "flex", "num_classes": 3},
        {"name": "vit_base_patch16_sapiens2", "num_heads": 4, "num_kv_heads": (4, 2), "attn_backend": "sdpa"},
    ],
)
@torch.no_grad()
def test_attention_backend_matches_float_model(options):
    float_model = make_vit(**options)
    assert type(float_model.blocks[0].attn) is AttentionFlex
    model, images = quantize_with_random_images(copy.deepcopy(float_model)), make_images(float_model, 3)
    output = model(images)
    assert compute_relative_error(output, float_model(images)) < 0.06
    model.set_attn_backend("sdpa")
    assert torch.equal(model(images), output)


def test_gated_attention_flex_is_rejected():
    with pytest.raises(spq.UnsupportedModelError, match="AttentionFlex.gate"):
        quantize_with_random_images(make_vit(attn_layer=partial(AttentionFlex, gated=True)))


class ViTSubclass(VisionTransformer):
    pass


class BlockSubclass(Block):
    pass


def make_vit_with_layer_norm_2d():
    model = make_vit()
    model.blocks[1].norm2 = timm.layers.LayerNorm2d(48)
    return model


def make_vit_with_hook():
    model = make_vit()
    model.blocks[0].attn.register_forward_hook(lambda _, __, output: 2 * output)
    return model


def make_vit_with_nan():
    model = make_vit()
    model.head.bias.data[0] = torch.nan
    return model


@pytest.mark.parametrize(
    ("make_model", "cause"),
    [
        (lambda: ViTSubclass(32, 8, depth=1, embed_dim=48), "ViTSubclass"),
        (lambda: make_vit(block_fn=BlockSubclass), "BlockSubclass"),
        (lambda: make_vit(qk_norm=True, embed_dim=144, num_heads=1), "wider than 128 with q/k norms"),
        (lambda: make_vit("vit_relpos_small_patch16_rpn_224"), "ResPostRelPosBlock"),
        (lambda: make_vit(act_layer=nn.ReLU), "ReLU"),
        (lambda: timm.create_model("swinv2_tiny_window8_256", depths=(1, 1, 1, 1)), "SwinTransformerV2"),
        (lambda: nn.Linear(3, 3), "Linear"),
        (make_vit_with_layer_norm_2d, "LayerNorm2d"),
        (make_vit_with_hook, "hooks"),
        (make_vit_with_nan, "NaN"),
    ],
)
def test_rejection_names_cause_and_leaves_model_unchanged(make_model, cause):
    model = make_model()
    expected_type, before = type(model), copy.deepcopy(model.state_dict())
    with pytest.raises(spq.UnsupportedModelError, match=cause):
        spq.quantize(model, torch.randn(4, 3, 32, 32))
    assert type(model) is expected_type
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("name", "outcome"),
    [
        ("deit3_small_patch16_224", "matches"),
        ("vit_xsmall_patch16_clip_224", "matches"),
        ("vit_small_patch14_reg4_dinov2", "matches"),
        ("vit_wee_patch16_reg1_gap_256", "matches"),
        ("vit_tiny_r_s16_p8_224", "matches"),
        ("vit_relpos_small_patch16_rpn_224", "refused"),
    ],
)
def test_architecture_sweep_reports_expected_outcome(name, outcome):
    assert architectures.check_architecture(name)["outcome"] == outcome
