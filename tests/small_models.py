"""Small timm models in which every parameter is random, since zero biases and tiny LayerScale values hide errors."""

import timm
import torch

import spq_runtime as spq
from bench.accuracy.architectures import randomize
from spq_runtime.data.inputs import get_input_shape

VIT_OPTIONS = {"img_size": 32, "patch_size": 8, "embed_dim": 48, "depth": 2, "num_heads": 3, "num_classes": 10}
SWIN_OPTIONS = {
    "img_size": 32,
    "embed_dim": 16,
    "depths": (2, 2),
    "num_heads": (1, 2),
    "window_size": 4,
    "num_classes": 10,
}


def make_vit(name="vit_tiny_patch16_224", **options):
    return randomize(timm.create_model(name, **VIT_OPTIONS | options).eval())


def make_swin(**options):
    return randomize(timm.create_model("swin_tiny_patch4_window7_224", **SWIN_OPTIONS | options).eval())


def make_images(model, count=24):
    """Return `count` random images whose contrast and brightness vary, so that their robust ranges differ."""
    contrast, brightness = 0.3 + torch.rand(count, 1, 1, 1), 0.7 * torch.randn(count, 1, 1, 1)
    return torch.randn(count, *get_input_shape(model)) * contrast + brightness


def quantize_with_random_images(model, **settings):
    return spq.quantize(model, make_images(model), spq.Config(**settings))


def compute_relative_error(actual, expected):
    assert actual.shape == expected.shape
    return ((actual.float() - expected).norm() / expected.norm()).item()


def get_case_id(value):
    """Return a test id that contains no function address, which would differ between parallel workers."""
    return getattr(value, "__name__", str(value))
