"""Norms inside blocks, relative positions and convolutional stems, with each method, on the kernels and in files."""

import copy
import re
from dataclasses import replace

import pytest
import timm
import torch
from timm.layers import HybridEmbed, StdConv2dSame
from timm.models.resnet import Bottleneck, ResNet
from timm.models.resnetv2 import ResNetV2
from timm.models.vision_transformer_hybrid import ConvStem
from torch import nn

import spq_runtime as spq
from bench.accuracy.architectures import randomize
from spq_kernels.testing.verification import verify_all_calls
from spq_runtime.calibration.convert import build_fake_quant_model
from spq_runtime.specs.architecture import RelativeBiasSpec
from spq_runtime.specs.provenance import compute_signature
from spq_runtime.specs.stems import StemLayerSpec, StemUnitSpec
from tests.kernel_runner import DEVICE, use_kernels
from tests.small_models import compute_relative_error, get_case_id, make_images, make_vit, quantize_with_random_images


def make_inner_norm_vit(**options):
    """Create a ViT with every optional norm, whose heads and hidden layer require padding."""
    sizes = {"embed_dim": 48, "num_heads": 2, "mlp_ratio": 2.3, "depth": 1}
    return make_vit("eva02_base_patch16_clip_224", qk_norm=True, **sizes | options)


def make_beit(**options):
    model = make_vit("beit_base_patch16_224", depth=1, scale_mlp=True, **options)
    for name, parameter in model.named_parameters():
        parameter.data *= 6 if name.endswith("bias_table") else 1  # makes a wrong index detectable
    return model


def make_hybrid(stem, patch=1, proj=True, **options):
    for module in stem.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.running_mean.uniform_(-0.3, 0.3)
            module.running_var.uniform_(0.5, 2)

    def embed(**arguments):
        return HybridEmbed(stem, proj=proj, **arguments)

    return make_vit(embed_layer=embed, patch_size=patch, depth=1, **options)


def make_resnet_v2_hybrid(**options):
    sizes = {"layers": (2, 1), "channels": (128, 128), "stem_chs": 32, "num_classes": 0, "global_pool": ""}
    return make_hybrid(ResNetV2(**sizes, preact=False, stem_type="same", conv_layer=StdConv2dSame), **options)


def make_resnet_d_hybrid():
    resnet = ResNet(Bottleneck, (1, 1), channels=(8, 8), stem_width=8, stem_type="deep", avg_down=True)
    return make_hybrid(timm.models._features.FeatureListNet(resnet, (2,)), img_size=(36, 44))  # odd sides to pool


def make_conv_stem_hybrid(**options):
    return make_hybrid(ConvStem(depth=2, channels=(8, 48), stride=(2, 2), act_layer=nn.GELU), 1, False, **options)


def make_sequential_hybrid():
    return make_hybrid(randomize(nn.Sequential(nn.Conv2d(3, 6, 3, 2, 1, groups=3), nn.GroupNorm(2, 6), nn.SiLU())), 4)


@pytest.mark.parametrize(
    "make_model",
    [make_resnet_v2_hybrid, make_resnet_d_hybrid, make_conv_stem_hybrid, make_sequential_hybrid],
    ids=get_case_id,
)
@torch.no_grad()
def test_hybrid_matches_float_model_and_reloads(make_model, tmp_path):
    float_model = make_model()
    model, images = quantize_with_random_images(copy.deepcopy(float_model)), make_images(float_model, 3)
    assert compute_relative_error(model(images), float_model(images)) < 0.06
    actual, expected = (
        candidate.forward_intermediates(images, intermediates_only=True)[0] for candidate in (model, float_model)
    )
    assert compute_relative_error(actual, expected) < 0.06
    spq.save(model, tmp_path / "model")
    loaded = spq.load(tmp_path / "model")
    assert torch.equal(loaded(images), model(images)) and loaded.feature_info == float_model.feature_info
    pixels = torch.randint(256, images.shape, dtype=torch.uint8)
    assert compute_relative_error(loaded(pixels), float_model(pixels / 127.5 - 1)) < 0.06
    assert model(images[:0]).shape == (0, 10)


@torch.no_grad()
def test_hybrid_accepts_other_sizes_only_with_dynamic_img_size():
    float_model, images = make_resnet_v2_hybrid(dynamic_img_size=True), torch.randn(2, 3, 45, 24)
    assert (
        compute_relative_error(quantize_with_random_images(copy.deepcopy(float_model))(images), float_model(images))
        < 0.06
    )
    with pytest.raises(spq.DataError, match="takes 32x32"):
        quantize_with_random_images(make_conv_stem_hybrid())(images)


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (nn.Tanh(), "Tanh in a stem"),
        (nn.Conv2d(8, 8, 3, padding=2, dilation=2), "dilation"),
        (nn.BatchNorm2d(8), "follows no convolution"),
    ],
    ids=["function", "dilation", "batch norm"],
)
def test_unsupported_stem_layer_is_rejected(layer, cause):
    with pytest.raises(spq.UnsupportedModelError, match=cause):
        quantize_with_random_images(make_hybrid(nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.ReLU(), layer)))


def test_stem_overflowing_fp16_is_rejected():
    model = make_sequential_hybrid()
    with pytest.raises(spq.UnsupportedModelError, match="too large for fp16"):
        spq.quantize(model, make_images(model) * 1e5)


@pytest.mark.parametrize("name", ["attn.v_proj", "mlp.fc1_x"])
@torch.no_grad()
def test_inner_norm_input_may_exceed_fp16_range(name):
    float_model = make_inner_norm_vit()
    float_model.blocks[0].get_submodule(name).weight *= 1e6
    images = make_images(float_model, 3)
    assert (
        compute_relative_error(quantize_with_random_images(copy.deepcopy(float_model))(images), float_model(images))
        < 0.06
    )


SETTINGS = [
    *({"method": method, "iterations": 2} for method in ("fast", "brecq", "qdrop", "adalog", "is-vit")),
    *({"scales": scales} for scales in ("static", "token", "minmax", "percentile")),
]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("make_model", [make_inner_norm_vit, make_beit, make_conv_stem_hybrid], ids=get_case_id)
@torch.no_grad()
def test_each_method_and_scale_mode_matches_float_model(make_model, settings):
    float_model = make_model()
    model, images = quantize_with_random_images(copy.deepcopy(float_model), **settings), make_images(float_model, 4)
    is_coarse = settings.get("method") == "is-vit"  # its attention weights are powers of two: 0.07 on a plain ViT
    assert compute_relative_error(model.forward_features(images), float_model.forward_features(images)) < (
        0.15 if is_coarse else 0.06
    )


@pytest.mark.parametrize("make_model", [make_inner_norm_vit, make_beit, make_conv_stem_hybrid], ids=get_case_id)
@torch.no_grad()
def test_fake_quant_model_matches_quantized_model(make_model):
    model = quantize_with_random_images(make_model())
    images = make_images(model, 3)
    assert compute_relative_error(build_fake_quant_model(model)(images), model(images)) < 0.04


@pytest.mark.parametrize(
    ("make_model", "settings"),
    [
        (make_inner_norm_vit, {"weight_bits": 4, "activation_bits": 4, "attention_bits": 4, "scales": "token"}),
        (make_beit, {}),
        (make_conv_stem_hybrid, {}),
    ],
    ids=get_case_id,
)
def test_kernels_match_reference(make_model, settings):
    model = quantize_with_random_images(make_model(img_size=16), **settings)
    images = make_images(model, 2).to(DEVICE)
    with use_kernels():
        replayed = model.to(DEVICE)(images)
        with verify_all_calls() as names:
            assert torch.equal(model(images), replayed) and "attention" in names


@pytest.mark.parametrize("make_model", [make_inner_norm_vit, make_beit, make_conv_stem_hybrid], ids=get_case_id)
def test_compiled_and_exported_models_match_eager(make_model):
    model = quantize_with_random_images(make_model())
    images = make_images(model, 3)
    assert torch.equal(torch.compile(model, fullgraph=True, backend="eager")(images), model(images))
    pixels, batch = torch.randint(256, images.shape, dtype=torch.uint8), {0: torch.export.Dim("batch", max=64)}
    program = torch.export.export(model, (pixels[:2],), dynamic_shapes=(batch,))
    assert torch.equal(program.module()(pixels), model(pixels))


@torch.no_grad()
def test_nested_hybrid_matches_float_model_and_reloads(tmp_path):
    float_model = nn.Sequential(make_resnet_d_hybrid(), nn.Linear(10, 4))
    images = make_images(float_model[0])
    container = spq.quantize(copy.deepcopy(float_model), images)
    spq.save(container, tmp_path / "net")
    assert compute_relative_error(container(images), float_model(images)) < 0.06
    assert torch.equal(spq.load(tmp_path / "net", into=float_model)(images), container(images))


@pytest.mark.parametrize("name", ["beit_base_patch16_224", "vit_relpos_small_patch16_224"])
@torch.no_grad()
def test_relative_position_families_support_timm_interface(name):
    float_model = make_vit(name, features_only=True, out_indices=(0, 1))
    images = make_images(float_model, 2)
    assert (
        compute_relative_error(
            quantize_with_random_images(copy.deepcopy(float_model))(images)[1], float_model(images)[1]
        )
        < 0.06
    )
    float_model = make_vit(name)
    model, other = quantize_with_random_images(copy.deepcopy(float_model)), quantize_with_random_images(make_vit(name))
    other.load_state_dict(model.state_dict())
    assert isinstance(model, type(float_model)) and torch.equal(other(images), model(images))
    for candidate in (model, float_model):
        candidate.reset_classifier(0)
    assert compute_relative_error(model(images), float_model(images)) < 0.06


def test_specs_causing_out_of_bounds_access_are_rejected():
    architecture = quantize_with_random_images(make_beit()).architecture
    (block,) = architecture.layers
    padded = block.norms | {"hidden": replace(block.norms["hidden"], padding=block.hidden_features)}
    for change in (
        {"relative_bias": RelativeBiasSpec((4, 3), True)},
        {"head_norm_eps": 0.1, "head_width": 48},
        {"norms": padded},
    ):
        with pytest.raises(ValueError, match="inconsistent"):
            replace(architecture, layers=(replace(block, **change),)).check()
    for unit in (
        StemUnitSpec((StemLayerSpec("conv", 4),), ()),
        StemUnitSpec((StemLayerSpec("relu", stride=(2, 2)),)),
        StemUnitSpec((StemLayerSpec("conv", 4, groups=2),)),
    ):
        with pytest.raises(ValueError, match="in the stem"):
            replace(architecture, embedding=replace(architecture.embedding, stem=(unit,))).check()


def test_signature_depends_on_norm_padding():
    model = quantize_with_random_images(make_inner_norm_vit())
    architecture = model.architecture
    (block,) = architecture.layers
    norms = block.norms | {"hidden": replace(block.norms["hidden"], padding=0)}
    unpadded = replace(architecture, layers=(replace(block, norms=norms),))
    first, second = (compute_signature(spec, model.quantization, None) for spec in (architecture, unpadded))
    assert first[0] != second[0]


@torch.no_grad()
@pytest.mark.parametrize("fused_attn", [False, True])
@pytest.mark.parametrize("options", [{}, {"attn_backend": "sdpa"}])
def test_heads_pruned_to_narrower_width_match_float_model(fused_attn, options):
    float_model = make_vit(depth=1, **options)
    attn = float_model.blocks[0].attn
    attn.qkv, attn.proj = randomize(nn.Linear(48, 3 * 12)), randomize(nn.Linear(12, 48))
    attn.head_dim, attn.attn_dim, attn.kv_dim, attn.fused_attn = 4, 12, 12, fused_attn
    model, images = quantize_with_random_images(copy.deepcopy(float_model)), make_images(float_model, 4)
    assert compute_relative_error(model(images), float_model(images)) < 0.03


@pytest.mark.parametrize(
    ("name", "value"), [("stride", (4, 4)), ("padding", (1, 1)), ("dilation", (2, 2)), ("groups", 3), ("stride", 4)]
)
def test_unsupported_patch_projection_setting_is_named(name, value):
    model = make_vit(depth=1)
    setattr(model.patch_embed.proj, name, value)
    with pytest.raises(spq.UnsupportedModelError, match=re.escape(f"patch_embed.proj.{name} = {value}")):
        quantize_with_random_images(model)
