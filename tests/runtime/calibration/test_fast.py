"""Tests of each step of the default method, on a model that depends on that step."""

import copy
import itertools
from unittest import mock

import pytest
import torch

import spq_runtime as spq
from spq_kernels.testing.verification import verify_all_calls
from spq_runtime import models
from spq_runtime.calibration import hidden_ranges, pipeline, transforms, weight_rounding
from spq_runtime.calibration.augmentation import add_plain_backgrounds, make_outline_images
from spq_runtime.calibration.fake_quantizers import FakeQuantLinear
from spq_runtime.calibration.methods import fast
from spq_runtime.calibration.methods.fast import FastCalibrator
from spq_runtime.calibration.statistics import collect_statistics, extend_hidden_extrema
from spq_runtime.quantization import quantize_with_method
from spq_runtime.specs.architecture import iter_sites
from spq_runtime.specs.formats import WeightFormat
from tests.kernel_runner import DEVICE, use_kernels
from tests.small_models import compute_relative_error, make_images, make_swin, make_vit, quantize_with_random_images

pytestmark = pytest.mark.usefixtures("no_gradients")


def measure_feature_error(float_model, images, config=None, method=None):
    """Return the relative feature error on 16 holdout images, and the quantized model."""
    model = quantize_with_method(method, copy.deepcopy(float_model), images[16:], config or spq.Config(), None, "cpu")
    return compute_relative_error(model.forward_features(images[:16]), float_model.forward_features(images[:16])), model


@pytest.mark.parametrize("channels", [1, 3, 5])
def test_plain_backgrounds_modify_every_eighth_image(channels):
    images = torch.randn(32, channels, 20, 30)
    before, augmented = images.clone(), torch.stack(add_plain_backgrounds(list(images), seed=0))
    changed = (augmented != images).flatten(1).any(1)
    assert torch.equal(images, before) and changed.nonzero().flatten().tolist() == [7, 15, 23, 31]
    backgrounds = augmented[changed].flatten(2).mode().values
    assert (augmented[changed] == backgrounds[..., None, None]).float().mean((1, 2, 3)).min() > 0.3
    assert (backgrounds[0] > 2).all() and (backgrounds[1] < -2).all() and augmented.abs().max() <= images.abs().max()


@pytest.mark.parametrize("channels", [1, 3, 5])
def test_outline_images_mark_only_the_edges(channels):
    image = torch.ones(channels, 40, 60)
    image[:, :, 30:] = -1
    expected = torch.ones_like(image)
    expected[:, :, 30:32] = -1
    outlines = make_outline_images([image] * 32)
    assert len(outlines) == 2 and all(torch.equal(outline, expected) for outline in outlines)


def make_model_with_massive_activations(**options):
    """Return a model and images for which one hidden channel writes outliers to two residual channels."""
    model, hidden_values = make_vit(depth=3, **options), []
    images, mlp = make_images(model, 64), model.blocks[0].mlp
    with mlp.fc1.register_forward_hook(lambda _, __, y: hidden_values.append(y[..., 0])):
        model(images)
    gain = 30 / hidden_values[0].std()
    mlp.fc1.weight[0] *= gain
    mlp.fc1.bias[0] = (mlp.fc1.bias[0] - hidden_values[0].quantile(0.97)) * gain
    mlp.fc2.weight[:, 0] = 0
    mlp.fc2.weight[[5, 17], 0] = torch.tensor([40.0, -30.0])
    return model, images


def test_massive_channels_are_excluded_from_rotation(tmp_path):
    float_model, images = make_model_with_massive_activations()
    unrotated_error, model = measure_feature_error(float_model, images)
    with mock.patch.object(transforms, "MASSIVE_RATIO", torch.inf):
        rotated, _ = measure_feature_error(float_model, images)
    assert model.architecture.bases[0].unrotated_channels == (5, 17) and unrotated_error < rotated / 2
    spq.save(model, tmp_path / "model")
    assert torch.equal(spq.load(tmp_path / "model").forward_features(images), model.forward_features(images))


def test_pre_norm_model_tolerates_massive_activations_without_rotation():
    rotated, _ = measure_feature_error(*make_model_with_massive_activations())
    actual, model = measure_feature_error(*make_model_with_massive_activations(pre_norm=True))
    assert not model.architecture.bases[0].rotated and actual < 1.5 * rotated


def test_per_channel_hidden_ranges_reduce_error():
    float_model = make_vit(depth=1)
    mlp = float_model.blocks[0].mlp
    mlp.fc1.weight[::2] *= 20
    mlp.fc2.weight[:, ::2] /= 20
    images = make_images(float_model, 80)
    per_channel_error, _ = measure_feature_error(float_model, images)
    per_tensor_error, _ = measure_feature_error(float_model, images, method=FastCalibrator(balance=False))
    assert per_channel_error < per_tensor_error / 2


@pytest.mark.parametrize(("bias", "min_ratio", "max_ratio"), [(0, 0.3, 0.7), (-60, 0.001, 0.15), (200, 0.999, 1.001)])
def test_rounding_error_estimate_accounts_for_sparsity(bias, min_ratio, max_ratio):
    float_model = make_vit(depth=1)
    float_model.blocks[0].mlp.fc1.weight *= 30
    float_model.blocks[0].mlp.fc1.bias.fill_(bias)
    network = pipeline.prepare_fake_quant_model(
        float_model, models.get_family(float_model).read(float_model), spq.Config(), torch.device("cpu")
    )
    (actual,), steps = (
        collect_statistics(network, [make_images(float_model, 64)], seed=0),
        torch.tensor([0.003, 0.02, 0.1]),
    )
    ratios = hidden_ranges._estimate_rounding_errors(steps, actual["hidden"]) / (steps**2 / 12)
    assert min_ratio < ratios.min() and ratios.max() < max_ratio


def compute_rounding_error(weight, inputs, weight_format, outputs=None):
    linear = FakeQuantLinear(weight, torch.zeros(len(weight)))
    moments = weight_rounding.measure_moments(linear, [(inputs, inputs @ weight.T, torch.ones(inputs.shape[:2]))])
    weight_rounding.round_linear(linear, weight_format, moments, outputs, refit=False, compensate=True)
    return linear(inputs) - inputs @ weight.T


def test_odd_codes_reduce_two_bit_weight_error():
    weight, inputs = torch.randn(64, 600), torch.randn(8, 400, 600)  # wide enough for the blocked Gram computation
    odd, plain = (
        compute_rounding_error(weight, inputs, WeightFormat(2, is_odd)).square().mean() for is_odd in (True, False)
    )
    assert odd < 0.9 * plain


def test_two_sided_rounding_reduces_error_in_sensitive_directions():
    weight, inputs, sensitive = torch.randn(64, 96), torch.randn(8, 100, 96), torch.randn(64, 4)
    two_sided, one_sided = (
        compute_rounding_error(weight, inputs, WeightFormat(4), x) @ sensitive for x in (sensitive @ sensitive.T, None)
    )
    assert two_sided.square().mean() < 0.5 * one_sided.square().mean()


def get_high_precision_sites(model):
    return [key for key, site in iter_sites(model.encoder.layers) if site.format.weight_bits == 8]


@pytest.mark.parametrize("method", ["fast", "qdrop", "adalog"])
def test_high_precision_selects_most_sensitive_layers(method):
    float_model = make_vit(depth=4)
    for index, block in enumerate(float_model.blocks):
        block.attn.proj.weight /= 10
        block.mlp.fc2.weight /= 1 if index == 2 else 10
    images, settings = make_images(float_model, 48), {"method": method, "iterations": 0}
    plain, _ = measure_feature_error(float_model, images, spq.Config(4, 4, **settings))
    mixed, model = measure_feature_error(float_model, images, spq.Config(4, 4, high_precision=0.17, **settings))
    assert get_high_precision_sites(model) == [(2, "mlp_in"), (2, "hidden")] and mixed < 0.8 * plain


@pytest.mark.parametrize(
    ("make_model", "bits", "fraction"),
    [(make_vit, 4, 0.25), (make_vit, 2, 0.6), (make_swin, 3, 0.4), (make_vit, 4, 1), (make_vit, 8, 0.5)],
)
def test_mixed_precision_respects_budget_and_round_trips(make_model, bits, fraction, tmp_path):
    float_model = (
        make_vit(embed_dim=64, num_heads=2, img_size=16)
        if make_model is make_vit
        else make_swin(img_size=16, window_size=2)
    )
    settings = {"weight_bits": bits, "activation_bits": bits, "scales": "token", "high_precision": fraction}
    spq.save(model := quantize_with_random_images(float_model, **settings), tmp_path / "model")
    loaded, images, multiply_adds = (
        spq.load(tmp_path / "model"),
        make_images(model, 2),
        model.architecture.count_multiply_adds(),
    )
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert get_high_precision_sites(loaded) == get_high_precision_sites(model)

    with mock.patch("spq_runtime.modules.blocks.prefers_packed", return_value=True):
        packed = copy.deepcopy(loaded).to("cpu")
    unpacked = [key for key in multiply_adds if packed.encoder.layers[key[0]].linears[key[1]].offset is None]
    if make_model is make_vit and bits < 8:  # all of this model's widths support packing
        assert len(unpacked) == len(get_high_precision_sites(model))
        assert fraction - 0.17 < sum(map(multiply_adds.get, unpacked)) / sum(multiply_adds.values()) <= fraction
    assert torch.equal(packed(images), model(images))
    with use_kernels(), verify_all_calls() as names:
        loaded.to(DEVICE)(images.to(DEVICE))
    assert "linear_residual" in names


@pytest.mark.parametrize("fraction", [-0.1, 1.5, float("nan"), "0.25", True])
def test_config_rejects_invalid_high_precision(fraction):
    with pytest.raises(spq.ConfigError, match="high_precision"):
        spq.Config(4, 4, high_precision=fraction)


def make_correlated_inputs():
    return torch.randn(16, 64, 96) @ (torch.randn(96, 96) / 10 + torch.eye(96))


def test_coordinate_descent_lowers_the_rounding_error(monkeypatch):
    weight, inputs = torch.randn(64, 96), make_correlated_inputs()
    error = compute_rounding_error(weight, inputs, WeightFormat(3, True)).square().mean()
    monkeypatch.setattr(weight_rounding, "MAX_DESCENT_BITS", 0)
    assert error < 0.98 * compute_rounding_error(weight, inputs, WeightFormat(3, True)).square().mean()


def test_rounding_preserves_each_output_variance():
    weight, inputs = torch.randn(64, 96), make_correlated_inputs()
    linear = FakeQuantLinear(weight, torch.zeros(64))
    moments = weight_rounding.measure_moments(linear, [(inputs, inputs @ weight.T, torch.ones(16, 64))])
    weight_rounding.round_linear(linear, WeightFormat(2, True), moments, None, refit=False, compensate=True)
    torch.testing.assert_close(linear(inputs).std((0, 1)), (inputs @ weight.T).std((0, 1)), rtol=1e-4, atol=0)


def test_compensation_does_not_overfit_few_tokens():
    """The inputs are white, so rounding to nearest is optimal, and any compensation fits sampling noise."""
    weight, inputs = torch.randn(64, 96), torch.randn(2, 50, 96)
    errors = []
    for compensate in (True, False):
        linear = FakeQuantLinear(weight, torch.zeros(64))
        moments = weight_rounding.measure_moments(linear, [(inputs, inputs @ weight.T, torch.ones(2, 50))])
        weight_rounding.round_linear(linear, WeightFormat(8), moments, None, refit=False, compensate=compensate)
        errors.append((linear.weight - weight).square().mean())
    assert errors[0] < 1.25 * errors[1]


@pytest.mark.parametrize(
    ("settings", "class_count", "image_count", "fit_count"),
    [
        ({}, 10, 224, 75),
        ({}, 10, 128, 64),
        ({}, 10, 127, 127),
        ({}, 0, 224, 224),
        ({"weight_bits": 4}, 10, 224, 224),
        ({"attention_bits": 4}, 10, 224, 224),
        ({"iterations": 1}, 10, 224, 224),
    ],
)
def test_only_8_bit_classifiers_are_fitted_on_a_subset(settings, class_count, image_count, fit_count):
    float_model, config = make_vit(depth=1, num_classes=class_count), spq.Config(**settings)
    source = models.get_family(float_model).read(float_model)
    network = pipeline.prepare_fake_quant_model(float_model, source, config, torch.device("cpu"))
    fit_indices, range_indices = fast._partition_images(list(range(image_count)), network, config)
    assert len(fit_indices) == fit_count and sorted(fit_indices + range_indices) == list(range(image_count))


def test_hidden_extrema_include_images_without_gradients():
    float_model = make_vit(depth=2)
    source, images = models.get_family(float_model).read(float_model), make_images(float_model, 12)
    network = pipeline.prepare_fake_quant_model(float_model, source, spq.Config(), torch.device("cpu"))
    expected, actual = (collect_statistics(network, [batch], seed=0) for batch in (images, images[:4]))
    extend_hidden_extrema(network, images[4:].split(4), actual)
    for name, index in itertools.product(("minimum", "maximum"), range(2)):
        pair = (getattr(statistics[index]["hidden"], name) for statistics in (actual, expected))
        torch.testing.assert_close(*pair, rtol=0.02, atol=0.02)  # both passes may run in bf16


def test_hidden_ranges_are_fitted_on_every_image_and_the_outlines():
    float_model = make_vit(depth=1)
    images = make_images(float_model, 160)  # 20 are held out
    with mock.patch.object(fast, "fit_hidden_ranges", wraps=fast.fit_hidden_ranges) as fit:
        spq.quantize(float_model, images)
    statistics = fit.call_args.args[1]
    assert (len(statistics.token_weights), len(statistics.maximum)) == (70, 140 + 9)


def test_insensitive_outlier_does_not_widen_other_hidden_ranges():
    float_model = make_vit(depth=1)
    source, images = models.get_family(float_model).read(float_model), make_images(float_model, 32)
    network = pipeline.prepare_fake_quant_model(float_model, source, spq.Config(), torch.device("cpu"))
    statistics = collect_statistics(network, [images], seed=0)[0]["hidden"]
    statistics.maximum[0, 0] = 1000 * statistics.maximum.max()

    def fit_median_gain(outlier_sensitivity):
        statistics.peak_sensitivity[0, 0] = outlier_sensitivity
        with mock.patch.object(transforms, "rescale_input") as rescale:
            hidden_ranges.fit_hidden_ranges(network.layers[0], statistics, 8)
        return rescale.call_args.args[3].median()

    assert fit_median_gain(0) > 1.5 * fit_median_gain(statistics.peak_sensitivity.max())


def test_winsorizing_limits_only_outlier_errors():
    linear, inputs = FakeQuantLinear(torch.randn(48, 32), torch.randn(48)), torch.randn(4, 50, 32)
    errors = 0.01 * torch.nn.functional.normalize(torch.randn(4, 50, 48), dim=-1)
    errors[1, 7] *= 1000
    targets = linear(inputs) + errors
    limited = weight_rounding.winsorize_targets(linear, inputs, targets)
    assert (limited != targets).any(-1).nonzero().tolist() == [[1, 7]]
    assert 0.01 < (limited - linear(inputs))[1, 7].norm() < 0.04
