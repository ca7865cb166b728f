"""Calibration on batches of different image sizes."""

import copy
from collections import Counter

import pytest
import torch
from torch import nn

import spq_runtime as spq
from spq_runtime.calibration import scale_search, training_data
from tests.small_models import compute_relative_error, get_case_id, make_swin, make_vit

pytestmark = pytest.mark.usefixtures("no_gradients")

SIZES = [(32, 32), (16, 24), (64, 48)]  # fewer and more ViT tokens than `SAMPLED_TOKEN_COUNT`


def make_dynamic_vit():
    return make_vit(dynamic_img_size=True)


def make_dynamic_swin():
    return make_swin(strict_img_size=False, depths=(2, 1), num_classes=0)


def make_batches(image_count=8):
    return [torch.randn(image_count, 3, *size) for size in SIZES]


@pytest.mark.parametrize(
    ("make_model", "settings"),
    [(make_dynamic_vit, {}), (make_dynamic_swin, {}), (make_dynamic_swin, {"iterations": 4})]
    + [(make_dynamic_vit, {"method": method, "iterations": 6}) for method in ("fast", "brecq", "qdrop")],
    ids=get_case_id,
)
def test_output_matches_float_model_at_every_size(make_model, settings):
    float_model = make_model()
    model = spq.quantize(copy.deepcopy(float_model), make_batches(), spq.Config(**settings))
    assert (model.record.images, model.record.held_back) == (21, 3)
    for images in make_batches(4):
        assert compute_relative_error(model(images), float_model(images)) < 0.06


@pytest.mark.parametrize("is_nested", [False, True])
def test_every_size_contributes_to_calibration(is_nested):
    """Each size has another brightness, so a model that is calibrated on one size clips the other."""
    backbone = make_dynamic_vit()
    float_model = nn.Sequential(backbone, nn.Linear(10, 10)).eval() if is_nested else backbone
    small, large = 0.1 * torch.randn(24, 3, 16, 16) + 3, 0.1 * torch.randn(24, 3, 48, 48) - 3
    errors = [
        compute_relative_error(spq.quantize(copy.deepcopy(float_model), batches)(small[20:]), float_model(small[20:]))
        for batches in ([small[:20], large], [large])
    ]
    assert errors[0] < 0.03 and 3 * errors[0] < errors[1]


def test_every_size_is_trained_in_proportion_to_its_images(monkeypatch):
    draws, take_next_batch = [], training_data.BatchSampler.take_next_batch
    monkeypatch.setattr(
        training_data.BatchSampler,
        "take_next_batch",
        lambda sampler: draws.append(take_next_batch(sampler)) or draws[-1],
    )
    batches = [torch.randn(9, 3, 16, 16), torch.randn(3, 3, 16, 32)]
    config = spq.Config(4, 4, 4, method="qdrop", iterations=12, high_precision=0.3)
    spq.quantize(make_vit(dynamic_img_size=True, depth=1), batches, config)
    assert Counter(len(indices) for _, indices in draws) == {8: 9, 3: 3}  # a batch has at most 8 images of one size


def test_sample_weights_estimate_each_token_count():
    values = [torch.randn(50, 5, 8), torch.randn(50, 200, 8)]
    totals = scale_search.draw_sample(values, torch.zeros(100, 1)).weights.sum(1)
    assert (totals[:50] == 5).all() and abs(totals[50:].mean() - 200) < 15


def test_fixed_size_model_names_the_other_size():
    with pytest.raises(spq.DataError, match="takes 32x32 images, not 16x24"):
        spq.quantize(make_vit(), make_batches()[:2])
