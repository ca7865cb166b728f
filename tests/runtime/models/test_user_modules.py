"""Members that `quantize` does not replace are preserved, take effect on every backend, and are saved."""

import copy
import pickle
import threading
from contextlib import nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
from timm.layers import Mlp, SelectAdaptivePool2d
from timm.models.eva import Eva
from timm.models.vision_transformer import VisionTransformer
from torch import nn
from torch.nn.utils import prune

import spq_runtime as spq
from spq_runtime import models
from spq_runtime.models.vit import QuantizedViT
from tests.kernel_runner import DEVICE, use_kernels
from tests.small_models import (
    compute_relative_error,
    get_case_id,
    make_images,
    make_swin,
    make_vit,
    quantize_with_random_images,
)

pytestmark = pytest.mark.usefixtures("no_gradients")


def make_small_vit(**options):
    return make_vit(img_size=16, **options)


def make_small_swin(**options):
    return make_swin(img_size=16, window_size=2, depths=(1, 1), **options)


@pytest.fixture(scope="module")
def model_pairs():
    torch.manual_seed(0)
    originals = {
        "vit": make_small_vit(depth=3),
        "swin": make_small_swin(),
        "map": make_small_vit(depth=1, global_pool="map"),
    }
    return {name: (model, quantize_with_random_images(copy.deepcopy(model))) for name, model in originals.items()}


def save_and_load(model, tmp_path):
    spq.save(model, tmp_path / "model")
    return spq.load(tmp_path / "model")


@pytest.mark.parametrize("make_model", [make_small_vit, make_small_swin])
@pytest.mark.parametrize("when", ["before", "after"])
def test_added_members_are_preserved_and_saved(make_model, when, tmp_path):
    model = make_model() if when == "before" else quantize_with_random_images(make_model())
    aux = model.aux = nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.ReLU()).eval()
    model.register_buffer("codes", torch.arange(3))
    model.register_buffer("scratch", torch.rand(2), persistent=False)
    model.temperature, model.lock = nn.Parameter(torch.tensor(0.1)), threading.Lock()
    images = make_images(model, 2)
    expected = aux(images)
    if when == "before":
        quantize_with_random_images(model)
    assert model.aux is aux and aux[0].weight.requires_grad and not model.lock.locked()
    loaded = save_and_load(model, tmp_path)
    assert torch.equal(loaded.aux(images), expected) and torch.equal(loaded.scratch, model.scratch)
    torch.testing.assert_close(dict(loaded.state_dict()), dict(model.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("make_model", [make_small_vit, make_small_swin])
def test_existing_hooks_observe_calibration_and_inference(make_model):
    model, observed = make_model(), []
    handle = model.norm.register_forward_hook(lambda _, __, output: observed.append(("norm", len(output))))
    model.register_forward_pre_hook(lambda _, inputs: observed.append(("in", len(inputs[0]))))
    model.register_forward_hook(lambda _, __, output: observed.append(("out", len(output))))
    spq.quantize(model, make_images(model, 24))
    assert observed == [("in", 24)]  # calibration runs only the pre-hooks of the model itself
    observed.clear()
    model(make_images(model, 5))
    handle.remove()
    model(make_images(model, 2))
    assert observed == [("in", 5), ("norm", 5), ("out", 5), ("in", 2), ("out", 2)]


def test_pre_hook_applies_in_calibration_and_prevents_save(tmp_path):
    float_model = make_small_vit()
    float_model.register_forward_pre_hook(lambda _, inputs: (inputs[0] - 1000) / 100)
    images = 100 * make_images(float_model) + 1000
    model = spq.quantize(copy.deepcopy(float_model), images)
    assert compute_relative_error(model(images), float_model(images)) < 0.06
    with pytest.raises(spq.UnsupportedModelError, match="hook on the model"):
        spq.save(model, tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_hook_that_acts_on_some_images_prevents_save(model_pairs, tmp_path):
    model = copy.deepcopy(model_pairs["vit"][1])
    model.register_forward_pre_hook(lambda _, inputs: inputs[0] / 255 if inputs[0].max() > 100 else None)
    with pytest.raises(spq.UnsupportedModelError, match="hook on the model"):
        spq.save(model, tmp_path / "model")


@pytest.mark.parametrize("method", ["register_forward_hook", "register_forward_pre_hook"])
@pytest.mark.parametrize(
    "name", ["patch_embed", "encoder", "encoder.restores.0", "blocks.0.sites.q", "blocks.0.products.fc1"]
)
def test_hook_on_internal_module_is_rejected(model_pairs, name, method):
    with pytest.raises(spq.UnsupportedModelError, match="internal to the quantized encoder"):
        getattr(model_pairs["vit"][1].get_submodule(name), method)(negate_output)


def test_features_only_wrapper_preserves_members():
    model = make_small_vit(features_only=True, out_indices=(0, 1))
    outer, inner = model.outer, model.model.inner = nn.Linear(2, 2), nn.Linear(3, 3)
    quantize_with_random_images(model)
    assert model.outer is outer and model.model.inner is inner


def negate_output(_, __, output):
    return -output


def keep_two_blocks(model):
    model.blocks = model.blocks[:2]


def delete_block(model):
    del model.blocks[1]


def replace_dropout(model):
    model.head_drop = nn.ReLU()


def set_sequential_head(model):
    torch.manual_seed(1)
    model.head = nn.Sequential(Mlp(48, 8), nn.Tanh(), nn.Linear(48, 3)).eval().to(model.head.weight.device)


def prune_head(model):
    prune.l1_unstructured(model.head, "weight", 0.7)


def set_pooling(model):
    model.global_pool = "avg"


def reset_pooling(model):
    model.reset_classifier(0, "avg")


def remove_pool_mlp(model):
    model.attn_pool.mlp = None


def replace_swin_pooling(model):
    model.head.global_pool = SelectAdaptivePool2d(pool_type="max", flatten=True, input_fmt="NHWC")


def replace_swin_dropout(model):
    model.head.drop = nn.ReLU()


SAVABLE_EDITS = [
    ("vit", change)
    for change in (keep_two_blocks, delete_block, replace_dropout, set_sequential_head, prune_head, set_pooling)
]
SAVABLE_EDITS += [("map", set_pooling), ("map", reset_pooling), ("map", remove_pool_mlp)]
SAVABLE_EDITS += [("swin", replace_swin_pooling), ("swin", replace_swin_dropout)]


def hook_dropout(model):
    model.head_drop.register_forward_hook(negate_output)


def hook_swin_pooling(model):
    model.head.global_pool.register_forward_hook(negate_output)


def hook_swin_mean(model):
    model.head.global_pool.pool.register_forward_hook(negate_output)


def patch_forward_head(model):
    model.forward_head = lambda features: features[:, 1]


def hook_block(model):
    model.blocks[1].register_forward_hook(lambda _, inputs, output: output.flip(-1) - inputs[0])


def hook_block_list(model):
    model.blocks.register_forward_pre_hook(lambda _, inputs: inputs[0].copy_(inputs[0].flip(1)))
    model.blocks.register_forward_hook(negate_output)


CODE_EDITS = [("vit", hook_block), ("vit", hook_block_list)]
CODE_EDITS += [
    ("vit", hook_dropout),
    ("vit", patch_forward_head),
    ("swin", hook_swin_pooling),
    ("swin", hook_swin_mean),
]


@pytest.mark.parametrize(("name", "change"), SAVABLE_EDITS + CODE_EDITS, ids=get_case_id)
@pytest.mark.parametrize("backend", [nullcontext, pytest.param(use_kernels, marks=pytest.mark.slow)])
def test_edit_after_quantize_takes_effect(model_pairs, name, change, backend):
    float_model, model = (
        candidate.to(DEVICE if backend is use_kernels else "cpu") for candidate in copy.deepcopy(model_pairs[name])
    )
    images = make_images(float_model, 1).to(model.anchor)
    with backend():
        model(images)  # Record the launches before the edit.
        change(float_model), change(model)
        assert compute_relative_error(model(images), float_model(images)) < 0.08


@pytest.mark.parametrize(("name", "change"), SAVABLE_EDITS, ids=get_case_id)
@pytest.mark.parametrize("when", ["before", "after"])
def test_edit_is_preserved_by_save_and_load(model_pairs, name, change, when, tmp_path):
    float_model, model = copy.deepcopy(model_pairs[name])
    if when == "before":
        model = copy.deepcopy(float_model)
    change(float_model), change(model)
    if when == "before":
        quantize_with_random_images(model)
    images = make_images(float_model, 3)
    assert compute_relative_error(model(images), float_model(images)) < 0.08
    assert compute_relative_error(save_and_load(model, tmp_path)(images), model(images)) < 1e-3


class Doubling(nn.Module):
    def forward(self, x):
        return 2 * x


def set_custom_module(model):
    model.fc_norm = Doubling()


@pytest.mark.parametrize(("name", "change"), [*CODE_EDITS, ("vit", set_custom_module)], ids=get_case_id)
def test_save_rejects_edits_that_require_code(model_pairs, name, change, tmp_path):
    model = copy.deepcopy(model_pairs[name][1])
    change(model)
    with pytest.raises(
        spq.UnsupportedModelError, match="hook on (head|encoder)|patched forward_head|fc_norm, a .*Doubling"
    ):
        spq.save(model, tmp_path / "model")
    assert not list(tmp_path.iterdir())


def test_block_hook_receives_residual_in_original_basis(model_pairs):
    (float_model, model), observed = copy.deepcopy(model_pairs["vit"]), {}
    images = make_images(float_model, 3)
    expected = model(images)
    for candidate in (float_model, model):
        candidate.blocks[-1].register_forward_hook(lambda block, _, output: observed.update({block: output}))
    float_model(images)
    assert torch.equal(model(images), expected)
    assert compute_relative_error(observed[model.blocks[-1]], observed[float_model.blocks[-1]]) < 0.06


def test_pruned_block_is_quantized_with_its_mask():
    float_model, model = make_small_vit(), make_small_vit()
    model.load_state_dict(float_model.state_dict())
    with torch.enable_grad():
        for candidate in (float_model, model):
            prune.l1_unstructured(candidate.blocks[0].mlp.fc2, "weight", 0.9)
    images = make_images(float_model, 3)
    assert compute_relative_error(quantize_with_random_images(model)(images), float_model(images)) < 0.06


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: m.blocks[1].register_forward_hook(lambda *_: None), "blocks.1, so its hooks"),
        (lambda m: m.blocks[0].add_module("aux", nn.Linear(2, 2)), "blocks.0.aux.weight would be lost"),
        (lambda m: setattr(m, "encoder", nn.Linear(2, 2)), "needs the name 'encoder'"),
        (lambda m: setattr(m, "forward_features", m.forward_features), "replaces forward_features"),
        (lambda m: setattr(m.norm, "eps", 2.0), "head.norm.eps"),
        (lambda m: setattr(m, "head", nn.Linear(7, 3)), "float model fails.*shapes"),
        (lambda m: m.to("meta"), "meta device"),
    ],
)
def test_quantize_rejects_edits_that_would_be_lost(change, cause):
    model = make_small_vit()
    change(model)
    with pytest.raises(spq.UnsupportedModelError, match=cause):
        quantize_with_random_images(model)
    assert type(model) is VisionTransformer and "blocks" in model._modules


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("vit", lambda m: m.blocks.__setitem__(0, nn.Identity())),
        ("vit", lambda m: m.blocks.append(nn.Identity())),
        ("vit", lambda m: m.blocks.insert(0, nn.Identity())),
        ("vit", lambda m: setattr(m, "blocks", nn.Sequential(nn.Identity()))),
        (
            "vit",
            lambda m: setattr(m, "blocks", quantize_with_random_images(make_small_vit(depth=1), weight_bits=4).blocks),
        ),
        ("vit", lambda m: setattr(m, "pos_embed", nn.Parameter(torch.zeros(1)))),
        ("vit", lambda m: setattr(m, "patch_embed", nn.Identity())),
        ("swin", lambda m: setattr(m, "layers", nn.Identity())),
    ],
)
def test_replacing_encoder_members_is_rejected(model_pairs, name, change):
    model = copy.deepcopy(model_pairs[name][1])
    with pytest.raises(spq.UnsupportedModelError, match="before quantize"):
        change(model)
    images = make_images(model, 1)
    assert torch.equal(model(images), model_pairs[name][1](images))


def test_convert_scale_mode_preserves_user_head():
    model = make_small_vit()
    set_sequential_head(model)
    images = make_images(model, 2)
    expected = model(images)
    assert (
        compute_relative_error(
            models.convert_scale_mode(quantize_with_random_images(model, scales="static"), "minmax")(images), expected
        )
        < 0.06
    )


class LastTokenViT(VisionTransformer):
    def forward_head(self, x, pre_logits=False):
        return self.head(x[:, -1])


class QuantizedLastTokenViT(QuantizedViT, family="last_token_vit"):
    float_type = LastTokenViT


def test_family_inherits_methods_of_float_type(tmp_path):
    float_model = make_small_vit()
    float_model.__class__ = LastTokenViT
    model, images = quantize_with_random_images(copy.deepcopy(float_model)), make_images(float_model, 2)
    for candidate in (model, save_and_load(model, tmp_path), pickle.loads(pickle.dumps(model))):
        assert (
            isinstance(candidate, LastTokenViT)
            and compute_relative_error(candidate(images), float_model(images)) < 0.06
        )


@pytest.mark.parametrize(
    "make_model",
    [
        make_small_vit,
        make_small_swin,
        partial(make_small_vit, name="deit_tiny_distilled_patch16_224"),
        partial(make_small_vit, name="eva02_base_patch16_clip_224"),
        partial(make_small_vit, name="beit_base_patch16_224"),
        partial(make_small_vit, name="vit_relpos_small_patch16_224"),
    ],
    ids=["vit", "swin", "deit_distilled", "eva", "beit", "vit_relpos"],
)
def test_builtin_family_fuses_default_head(make_model):
    model = quantize_with_random_images(make_model())
    with mock.patch.object(type(model), "forward_head") as forward_head:
        model(make_images(model, 1))
    forward_head.assert_not_called()


def test_quantized_eva_supports_reset_classifier():
    float_model = make_small_vit(name="vit_pe_core_tiny_patch16_384", attn_pool_num_heads=3, depth=1)
    model, images = quantize_with_random_images(copy.deepcopy(float_model)), make_images(float_model, 2)
    reset_pooling(float_model), reset_pooling(model)
    assert isinstance(model, Eva) and compute_relative_error(model(images), float_model(images)) < 0.06
