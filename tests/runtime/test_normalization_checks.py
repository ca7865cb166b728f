"""Inputs whose normalization differs from that of the calibration images are rejected."""

from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD, OPENAI_CLIP_MEAN, OPENAI_CLIP_STD
from torch import nn

import spq_runtime as spq
from spq_runtime.models.base import QuantizedModel
from tests.small_models import compute_relative_error, make_vit

pytestmark = pytest.mark.usefixtures("no_gradients")

IMAGENET = {"mean": IMAGENET_DEFAULT_MEAN, "std": IMAGENET_DEFAULT_STD}
CLIP = {"mean": OPENAI_CLIP_MEAN, "std": OPENAI_CLIP_STD}
HALF = {"mean": (0.5,) * 3, "std": (0.5,) * 3}
UNIT = {"mean": (0.0,) * 3, "std": (1.0,) * 3}


def make_model(normalization):
    model = make_vit(depth=1)
    model.pretrained_cfg = model.pretrained_cfg | normalization
    return model


def make_pixels(low=0, high=256):
    return torch.randint(low, high, (12, 3, 32, 32), dtype=torch.uint8)


def normalize(pixels, normalization):
    mean, std = (torch.tensor(normalization[name])[:, None, None] for name in ("mean", "std"))
    return (pixels / 255 - mean) / std


def make_pil_images():
    return [Image.fromarray(image.permute(1, 2, 0).numpy()) for image in make_pixels()]


@pytest.mark.parametrize(
    ("configured", "calibrated"), [(HALF, IMAGENET), (IMAGENET, HALF), (HALF, UNIT), (CLIP, IMAGENET)]
)
def test_contradicted_normalization_is_rejected_until_corrected(configured, calibrated, tmp_path):
    pixels = make_pixels()
    floats = normalize(pixels, calibrated)
    spq.save(quantized := spq.quantize(make_model(configured), floats), tmp_path / "model")
    for model in (quantized, spq.load(tmp_path / "model")):
        for call in (lambda model: model(pixels), spq.Preprocessor):
            with pytest.raises(spq.DataError, match=r"calibration range .* contradicts"):
                call(model)
        model.pretrained_cfg = model.pretrained_cfg | calibrated
        assert compute_relative_error(model(pixels), model(floats)) < 0.01


@pytest.mark.parametrize(
    "make_batches",
    [
        lambda: make_pixels(100, 130),
        lambda: normalize(make_pixels(100, 130), HALF).half(),
        lambda: F.interpolate(normalize(make_pixels(), HALF).repeat(1, 1, 2, 2), size=32, mode="bilinear"),
        lambda: torch.randn(12, 3, 32, 32),
    ],
    ids=["low contrast", "low contrast fp16", "resized", "noise"],
)
def test_uint8_is_accepted_without_contradiction(make_batches):
    model, pixels = spq.quantize(make_model(HALF), make_batches()), make_pixels(100, 130)
    assert compute_relative_error(model(pixels), model(normalize(pixels, HALF))) < 0.02


def add_input_transform(backbone, transform, is_nested):
    model = nn.Sequential(backbone) if is_nested else backbone
    model.register_forward_pre_hook(lambda _, inputs: transform(inputs[0]))
    return model


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize(
    "transform", [lambda x: normalize(255 * x, IMAGENET), lambda x: 2 * x - 1, lambda x: x / 255, lambda x: x.flip(1)]
)
def test_image_files_are_rejected_if_model_changes_pixel_values(transform, is_nested):
    backbone = make_model(HALF)
    with pytest.raises(spq.DataError, match="pass tensors, or a dataset with the transform"):
        spq.quantize(add_input_transform(backbone, transform, is_nested), make_pil_images())
    assert not isinstance(backbone, QuantizedModel)


@pytest.mark.parametrize("is_nested", [False, True])
def test_image_files_are_accepted_if_model_only_moves_pixels(is_nested):
    def resize_and_pad(x):
        return F.pad(F.interpolate(x.flip(3), size=24, mode="bicubic"), (4, 4, 4, 4))

    float_model = add_input_transform(make_model(IMAGENET), resize_and_pad, is_nested)
    model, floats = spq.quantize(deepcopy(float_model), make_pil_images()), normalize(make_pixels(), IMAGENET)
    assert compute_relative_error(model(floats), float_model(floats)) < 0.06


def test_state_dict_carries_the_calibration_range():
    pixels = make_pixels()
    source, target = spq.quantize(make_model(HALF), normalize(pixels, IMAGENET)), spq.quantize(make_model(HALF), pixels)
    other_state = target.state_dict()
    target.load_state_dict(source.state_dict())
    with pytest.raises(spq.DataError, match=r"calibration range .* contradicts"):
        target(pixels)
    source.load_state_dict(deepcopy(other_state))
    assert source(pixels).isfinite().all()


def test_preprocessor_rejects_wrapper_that_hides_the_backbone_config():
    with pytest.raises(spq.UnsupportedModelError, match="ModuleDict is not supported"):
        spq.Preprocessor(nn.ModuleDict({"model": make_model(HALF)}))
