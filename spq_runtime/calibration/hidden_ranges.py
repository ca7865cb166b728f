"""Per-channel ranges for the MLP's hidden layer, for formats in which no Hadamard transform equalizes the channels.

A narrow range has a smaller rounding error, but a channel's peak in calibration is a poor predictor of its peak on
other images. Each candidate's cost therefore includes its leave-one-image-out clipping error.
"""

import itertools

import torch
from torch import Tensor

from spq_runtime.calibration import transforms
from spq_runtime.calibration.fake_quant_model import FakeQuantLayer
from spq_runtime.calibration.statistics import STEP_SIZES, SiteStatistics

FLOOR_QUANTILES = (0.1, 0.3, 0.5, 0.7, 0.9, 0.99)  # of the channels' peaks: candidate lower bounds on a range
MARGINS = (1.0, 1.1, 1.2, 1.4, 1.7, 2.0, 3.0)
CLIP_WEIGHT = 4.0  # out-of-distribution images clip more often than the leave-one-out estimate predicts
_GPTQ_ERROR_FRACTION = 0.5  # the fraction of a weight's rounding error that remains after GPTQ


def _estimate_rounding_errors(steps: Tensor, statistics: SiteStatistics) -> Tensor:
    """Return the mean squared rounding error for each step size in `steps`.

    In a sparse layer it is far below `step**2 / 12`, because zero is exactly representable.
    """
    step_sizes = steps.new_tensor(STEP_SIZES)
    assert statistics.rounding_errors is not None and statistics.sampled_sensitivity is not None
    error_ratios = statistics.rounding_errors / (statistics.sampled_sensitivity * step_sizes.square() / 12 + 1e-38)
    position = ((steps / step_sizes[0]).log2() / 2).clamp(0, len(step_sizes) - 1.001)
    lower_index = position.long()
    ratios = torch.lerp(error_ratios[lower_index], error_ratios[lower_index + 1], position - lower_index)
    return ratios * steps.square() / 12


def _estimate_output_error(
    high: Tensor, low: Tensor, statistics: SiteStatistics, weight: Tensor, bits: tuple[int, int]
) -> Tensor:
    """Estimate the output error from rounding the activation and fc2's weight, for channel ranges `low`..`high`.

    `bits` is `(weight bits, activation bits)`.
    """
    span, (weight_levels, levels) = high - low, (2**bit_count - 1 for bit_count in bits)
    variance = (statistics.moment - statistics.mean.square()).clamp_min(0)
    row_steps = 2 * (weight * span).abs().amax(1) / weight_levels
    output_sensitivity = statistics.sensitivity.sum() / weight.square().sum().clamp_min(1e-30)  # of one fc2 output
    row_errors = _GPTQ_ERROR_FRACTION * row_steps.square() / 12 * (variance / span.square()).sum()
    row_errors = torch.minimum(row_errors, weight.square() @ variance)  # at worst a row rounds to zero
    activation_error = statistics.sensitivity @ _estimate_rounding_errors(span / levels, statistics)
    return activation_error + output_sensitivity * row_errors.sum()


def fit_hidden_ranges(layer: FakeQuantLayer, statistics: SiteStatistics, weight_bits: int) -> None:
    """Map each hidden channel's range onto the code range, which fixes the site's scale and zero point."""
    site, weight = layer.sites["hidden"], layer.linears["fc2"].weight
    minimum, maximum, peak_sensitivity = statistics.minimum, statistics.maximum, statistics.peak_sensitivity
    assert minimum is not None and maximum is not None and peak_sensitivity is not None
    peaks, image_indices = torch.maximum(maximum, -minimum).topk(2, dim=0)  # row 1 is the leave-one-out peak
    # Only images with gradients are left out, because an unusually large peak is often in an insensitive token.
    is_peak_image = torch.arange(len(peak_sensitivity), device=weight.device)[:, None] == image_indices[0]
    clip_sensitivity = (peak_sensitivity * is_peak_image).sum(0) / statistics.token_count
    floors = peaks[0].quantile(peaks.new_tensor(FLOOR_QUANTILES)).clamp_min(1e-8)
    ranges, costs = [], []
    for floor, margin in itertools.product(floors, MARGINS):
        high, holdout_high = margin * peaks.clamp_min(floor)
        low = -high if layer.block.gated else minimum.min().clamp_max(0).expand_as(high)
        clipping = clip_sensitivity @ (peaks[0] - holdout_high).clamp_min(0).square()
        ranges.append((low, high))
        rounding = _estimate_output_error(high, low, statistics, weight, (weight_bits, site.format.bits))
        costs.append(rounding + CLIP_WEIGHT * clipping)
    low, high = ranges[int(torch.stack(costs).argmin())]
    gains = (2**site.format.bits - 1) / (high - low)
    zero_points = (-low * gains).round()  # integers, so that the activation's many zeros are represented exactly
    shared_zero_point = zero_points.median()
    transforms.rescale_input(layer, "fc2", (shared_zero_point - zero_points) / gains, gains)
    site.set_zero_point(int(shared_zero_point) - 2 ** (site.format.bits - 1))
    site.static_scale.fill_(1)
    site.scale_is_fixed = True
