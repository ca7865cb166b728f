"""Extreme weights, pixels and dtypes either reproduce the float model's output or raise an error."""

import copy
from contextlib import nullcontext

import pytest
import torch

import spq_runtime as spq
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

MODULE_NAMES = ["attn.qkv", "attn.proj", "attn", "mlp.fc1", "mlp.fc2", "norm1", "norm2"]


def make_small_vit():
    return make_vit(img_size=16)


def make_small_swin():
    return make_swin(img_size=16, window_size=2, depths=(1, 1))


@pytest.mark.parametrize(
    ("make_model", "module_name", "settings"),
    [(make_small_vit, f"blocks.0.{module_name}", {}) for module_name in MODULE_NAMES]
    + [(make_small_vit, module_name, {}) for module_name in ("norm", "head", "patch_embed")]
    + [
        (make_small_swin, module_name, {})
        for module_name in ("layers.0.blocks.0.attn", "layers.1.downsample.norm", "patch_embed.norm")
    ]
    + [
        (make_small_vit, "blocks.0", {"method": method, "iterations": 2})
        for method in ("fast", "brecq", "adalog", "is-vit")
    ]
    + [(make_small_vit, "blocks.0", {"scales": "token", "activation_bits": 6})],
    ids=get_case_id,
)
@pytest.mark.parametrize("suffix", ["weight", ""])
def test_zeroed_weights_match_float_model(make_model, module_name, settings, suffix):
    float_model = make_model()
    images = make_images(float_model, 32)
    limit = (
        1.5
        * compute_relative_error(
            quantize_with_random_images(copy.deepcopy(float_model), **settings)(images), float_model(images)
        )
        if settings
        else 0.06
    )
    for name, parameter in float_model.get_submodule(module_name).named_parameters():
        if name.endswith(suffix):
            parameter.zero_()
    actual, expected = quantize_with_random_images(copy.deepcopy(float_model), **settings)(images), float_model(images)
    assert (actual - expected).norm() <= limit * expected.norm()


@pytest.mark.parametrize("make_model", [make_small_vit, make_small_swin])
@pytest.mark.parametrize("magnitude", [1e5, 1e-7])
def test_pixels_outside_fp16_range_match_float_model(make_model, magnitude, tmp_path):
    float_model = make_model()
    if magnitude < 1:
        float_model.patch_embed.proj.weight /= magnitude
    images = magnitude * make_images(float_model)
    spq.save(spq.quantize(copy.deepcopy(float_model), images), tmp_path / "model")
    model, expected = spq.load(tmp_path / "model"), float_model(images[:2])
    assert compute_relative_error(model(images[:2]), expected) < 0.06
    with use_kernels():
        assert compute_relative_error(model.to(DEVICE)(images[:2].to(DEVICE)).cpu(), expected) < 0.06


@pytest.mark.parametrize("magnitude", [1e6, 1e-9])
def test_head_outside_fp16_range_matches_float_model(magnitude, tmp_path):
    float_model = make_small_vit()
    float_model.head.weight *= magnitude
    float_model.head.bias.zero_()
    spq.save(quantize_with_random_images(copy.deepcopy(float_model)), tmp_path / "model")
    model, images = spq.load(tmp_path / "model"), make_images(float_model, 2)
    assert compute_relative_error(model(images), float_model(images)) < 0.06 and 0 < model.record.error < 0.06


@pytest.mark.parametrize("make_model", [make_small_vit, make_small_swin])
@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16])
def test_quantize_supports_other_default_dtypes(make_model, dtype, tmp_path):
    float_model = make_model()
    images = make_images(float_model)
    expected = float_model(images[:2])
    torch.set_default_dtype(dtype)
    try:
        model, images = float_model.to(dtype), images.to(dtype)
        spq.save(spq.quantize(model, images), tmp_path / "model")
        assert torch.get_default_dtype() == dtype
        actual, loaded = model(images[:2]), spq.load(tmp_path / "model")(images[:2])
        with use_kernels() if dtype != torch.bfloat16 else nullcontext():  # the interpreter has no bf16
            fused = model.to(DEVICE)(images[:2].to(DEVICE)).cpu()
    finally:
        torch.set_default_dtype(torch.float32)
    assert (actual.dtype, loaded.dtype) == (dtype, torch.float32)
    assert max(compute_relative_error(output, expected) for output in (actual, loaded, fused)) < 0.06


@pytest.mark.parametrize(
    ("transform_images", "message"),
    [
        (torch.zeros_like, "blank"),
        (lambda x: x[:, :, :1, :1].expand_as(x), "blank"),
        (lambda x: torch.cat([x[:1], 0 * x]), "blank"),
        (lambda x: x[:1].expand_as(x), "the same"),
        (lambda x: x[:1] + 1e-3 * x, "the same"),
    ],
)
def test_blank_or_identical_images_are_rejected(transform_images, message):
    model = make_small_swin()
    with pytest.raises(spq.DataError, match=message):
        spq.quantize(model, transform_images(make_images(model)))


def test_quantize_accepts_model_created_in_inference_mode():
    with torch.inference_mode():
        model = make_small_vit()
    with torch.enable_grad():
        assert quantize_with_random_images(model).record.error < 0.06


def test_duplicates_are_dropped_and_few_blank_images_are_accepted():
    float_model = make_small_swin()
    float_model.patch_embed.proj.bias.zero_()
    images = torch.cat([make_images(float_model, 14), torch.zeros(1, 3, 16, 16), torch.ones(1, 3, 16, 16)])
    model = spq.quantize(copy.deepcopy(float_model), images.repeat(3, 1, 1, 1))
    assert (model.record.images, model.record.held_back) == (14, 2)
    assert compute_relative_error(model(images), float_model(images)) < 0.06


def test_quantize_preserves_inherited_matmul_precision(monkeypatch):
    monkeypatch.setattr(torch.backends, "fp32_precision", "tf32")
    quantize_with_random_images(make_small_vit())
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    torch.backends.fp32_precision = "ieee"
    assert torch.backends.cuda.matmul.fp32_precision == "ieee"


@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")  # NumPy, in Triton's interpreter
@pytest.mark.parametrize(("make_model", "dtype"), [(make_small_vit, torch.float32), (make_small_swin, torch.float64)])
def test_only_nonfinite_pixels_give_nan(make_model, dtype):
    model = make_model()
    spq.quantize(model, 4000 * torch.rand(8, 3, 16, 16) - 2000)
    images = make_images(model, 6).to(dtype)
    images[:5, 1, 3, 3] = torch.tensor([66000, -torch.finfo(dtype).max, torch.inf, -torch.inf, torch.nan], dtype=dtype)
    images[5] = 1e30 * images[5].sign()
    output, expected = model(images), model.patch_embed(images)
    assert output[[0, 1, 5]].isfinite().all() and output[2:5].isnan().all()
    with use_kernels():
        actual = model.to(DEVICE).patch_embed(images.to(DEVICE))
    torch.testing.assert_close(actual.ranges.cpu(), expected.ranges, equal_nan=True)
    torch.testing.assert_close(actual.residual.cpu(), expected.residual, rtol=2e-3, atol=2e-3, equal_nan=True)


@pytest.mark.parametrize("magnitude", [300, 2e4])
def test_channel_that_is_massive_in_every_token_matches_float_model(magnitude):
    float_model = make_vit(num_classes=0, embed_dim=96)
    float_model.pos_embed[..., 5] += magnitude
    for norm in (module for module in float_model.modules() if isinstance(module, torch.nn.LayerNorm)):
        norm.weight *= magnitude / 96**0.5  # restores the other channels, as in a trained model
        norm.bias += norm.weight / 95**0.5
        norm.weight[5] = norm.bias[5] = 0
    model, images = quantize_with_random_images(copy.deepcopy(float_model)), make_images(float_model, 8)
    assert compute_relative_error(model.forward_features(images), float_model.forward_features(images)) < 0.06


@pytest.mark.parametrize("image_count", [8, 24])
def test_inaccurate_w8a8_model_is_rejected(image_count):
    model = make_vit(num_classes=0)
    for block in model.blocks:
        block.attn.qkv.weight *= 100  # one-hot attention, which any rounding redirects
    original, images = copy.deepcopy(model), make_images(model, image_count)
    with pytest.raises(spq.UnsupportedModelError, match=r"inaccurate at W8A8: its \D+ is \d\.\d\d"):
        spq.quantize(model, images)
    assert type(model) is type(original) and torch.equal(model(images), original(images))
    assert spq.quantize(model, images, spq.Config(4, 4)).quantization.weight_bits == 4
