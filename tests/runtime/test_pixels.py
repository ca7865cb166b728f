"""uint8 images produce the same results as their normalized floating-point equivalents."""

from copy import deepcopy
from pathlib import Path

import pytest
import torch
from timm.models.vision_transformer import VisionTransformer

import spq_runtime as spq
from spq_kernels.runtime import program_cache
from spq_kernels.testing.verification import verify_all_calls
from spq_runtime.data.batches import sample_calibration_images
from spq_runtime.data.inputs import get_input_shape
from tests.kernel_runner import DEVICE, use_kernels
from tests.small_models import compute_relative_error, get_case_id, make_swin, make_vit, quantize_with_random_images

NORMALIZATION = {"mean": (0.3, 0.5, 0.7), "std": (0.2, 0.3, 0.4)}
MAX_RELATIVE_ERROR = 0.01  # Rounding ties change a few codes. A wrong channel or padding gives more than 0.1.


def make_uint8_images(model, count=3, size=None):
    channels, *image_size = get_input_shape(model)
    return torch.randint(256, (count, *(size or image_size), channels), dtype=torch.uint8).permute(0, 3, 1, 2)


def normalize_images(model, images):
    mean, std = (
        torch.tensor(model.pretrained_cfg[name], device=images.device)[:, None, None] for name in NORMALIZATION
    )
    return (images / 255 - mean.mean()) / std.mean() if images.shape[1] == 1 else (images / 255 - mean) / std


def set_normalization(model, **changes):
    model.pretrained_cfg = model.pretrained_cfg | NORMALIZATION | changes
    return model


@pytest.mark.parametrize(
    ("make_model", "options", "size"),
    [
        (make_vit, {"dynamic_img_size": True, "dynamic_img_pad": True}, (27, 18)),
        (make_vit, {"in_chans": 1}, None),
        (make_swin, {}, None),
    ],
    ids=get_case_id,
)
def test_uint8_output_matches_float_output(make_model, options, size):
    model = set_normalization(quantize_with_random_images(make_model(**options)))
    images = make_uint8_images(model, size=size)
    for call in (model, model.forward_features, spq.graphed(model)):
        assert compute_relative_error(call(images), call(normalize_images(model, images))) < MAX_RELATIVE_ERROR
    assert model(images[:0]).shape == (0, 10)


def test_format_1_model_accepts_uint8():
    model = spq.load(Path(__file__).parent / "golden/vit-1.safetensors")
    images = make_uint8_images(model)
    assert compute_relative_error(model(images), model(normalize_images(model, images))) < MAX_RELATIVE_ERROR


@pytest.mark.parametrize("to_batches", [lambda images: images, lambda images: images.split(5)])
def test_uint8_calibration_matches_float_calibration(to_batches):
    float_model = set_normalization(make_vit())
    images = make_uint8_images(float_model, 12)
    floats = normalize_images(float_model, images)
    actual, expected = (
        spq.quantize(deepcopy(float_model), to_batches(batch)).patch_embed for batch in (images, floats)
    )
    torch.testing.assert_close(actual.statistics, expected.statistics, rtol=1e-3, atol=1e-3)


@torch.no_grad()
def test_nested_backbone_accepts_uint8():
    float_model = torch.nn.Sequential(set_normalization(make_vit()), torch.nn.Linear(10, 4))
    images = make_uint8_images(float_model[0], 24)
    container = spq.quantize(deepcopy(float_model), images)
    assert compute_relative_error(container(images), float_model(normalize_images(float_model[0], images))) < 0.06


def test_large_uint8_tensor_is_sampled_before_float_conversion():
    model = make_vit()
    images = make_uint8_images(model, 1).expand(10**9, -1, -1, -1)
    assert torch.allclose(
        sample_calibration_images(model, images, 4, 0), normalize_images(model, images[:4]), atol=1e-6
    )


def test_normalization_is_fused_and_tracks_pretrained_cfg(monkeypatch):
    model = set_normalization(make_vit(img_size=16, embed_dim=32, num_heads=1, depth=1), std=(2e-5, 3e-5, 4e-5))
    model.patch_embed.proj.weight.data *= 1e-4
    spq.quantize(model, make_uint8_images(model, 8)).to(DEVICE)
    assert model.patch_embed.spec.pixel_gain != 1
    images, get_recording_count, record = make_uint8_images(model, 2).to(DEVICE), [], program_cache.record_launches
    monkeypatch.setattr(
        program_cache,
        "record_launches",
        lambda *arguments: get_recording_count.append(record(*arguments)) or get_recording_count[-1],
    )
    with use_kernels():
        graphed_model = spq.graphed(model)
        before = graphed_model(images)
        assert get_recording_count[0].steps == get_recording_count[0].launches
        assert compute_relative_error(before, model(normalize_images(model, images))) < MAX_RELATIVE_ERROR
        set_normalization(model, mean=(0.9, 0.1, 0.1), std=model.pretrained_cfg["std"])
        after = graphed_model(images)
        with verify_all_calls():
            assert torch.equal(after, model(images)) and compute_relative_error(after, before) > 10 * MAX_RELATIVE_ERROR


def test_compiled_model_accepts_uint8():
    model = set_normalization(quantize_with_random_images(make_vit(depth=1)))
    images = make_uint8_images(model)
    assert torch.equal(torch.compile(model, fullgraph=True, backend="eager")(images), model(images))


@pytest.mark.parametrize(
    "make_model",
    [
        lambda: VisionTransformer(32, 8, embed_dim=32, depth=1, num_heads=1).eval(),
        lambda: make_vit(in_chans=5, depth=1),
        lambda: set_normalization(make_vit(depth=1), std=(1, 0, 1)),
    ],
)
def test_unknown_normalization_is_rejected(make_model):
    model = make_model()
    images = make_uint8_images(model)
    with pytest.raises(spq.DataError, match="no known normalization"):
        spq.quantize(model, images)
    with pytest.raises(spq.DataError, match="no known normalization"):
        quantize_with_random_images(model)(images)


def test_uint8_calibration_rejects_model_with_pre_hooks():
    model = make_vit()
    model.register_forward_pre_hook(lambda _, inputs: inputs[0] / 255)
    with pytest.raises(spq.DataError, match="pre-hooks"):
        spq.quantize(model, make_uint8_images(model))
