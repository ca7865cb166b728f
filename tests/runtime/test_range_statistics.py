"""The statistics of the patch embedding from which scales are predicted."""

import copy

import pytest
import torch

import spq_runtime as spq
from tests.small_models import make_images, make_vit

pytestmark = pytest.mark.usefixtures("no_gradients")


def compute_expected_ranges(tokens, statistic):
    values = tokens.flatten(1).sort().values
    if statistic == "chunked":
        chunks = tokens.unflatten(1, (4, -1)).flatten(2)
        return (chunks.amax(2) - chunks.amin(2)).mean(1)
    rank = values.shape[1] // 1000 if statistic == "percentile" else 0
    return values[:, -1 - rank] - values[:, rank]


def quantize_with_statistic(float_model, images, statistic):
    """The published methods do not rotate the residual, so the statistic is that of timm's own embedding."""
    config = spq.Config(method="qdrop", iterations=0, chunks=4, statistic=statistic)
    return spq.quantize(copy.deepcopy(float_model), images, config)


@pytest.mark.parametrize("statistic", ["chunked", "minmax", "percentile"])
def test_saved_model_standardizes_the_statistic(statistic, tmp_path):
    float_model = make_vit(depth=1, img_size=64)
    images = make_images(float_model, 12)
    spq.save(quantize_with_statistic(float_model, images, statistic), tmp_path / "model")
    embedding = spq.load(tmp_path / "model").patch_embed
    expected = compute_expected_ranges(float_model.patch_embed(images), statistic)
    expected = ((expected - expected.mean()) / expected.std()).clamp(*embedding.statistics[2:])
    torch.testing.assert_close(embedding(images).ranges[:, 0], expected, rtol=0, atol=0.03)  # fp16 rounding


def test_non_finite_pixel_gives_nan_with_percentile_statistic():
    float_model = make_vit(depth=1)
    images = make_images(float_model, 4)
    model = quantize_with_statistic(float_model, images, "percentile")
    images[1, 0, 0, 0] = torch.inf
    assert model(images).isnan().all(1).tolist() == [False, True, False, False]


def test_state_dict_of_another_statistic_is_refused():
    float_model = make_vit(depth=1)
    images = make_images(float_model, 4)
    minmax, percentile = (quantize_with_statistic(float_model, images, name) for name in ("minmax", "percentile"))
    with pytest.raises(spq.SpqError, match="quantized differently"):
        minmax.load_state_dict(percentile.state_dict())
