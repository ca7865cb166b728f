"""Search for the scale and zero point that minimize a site's weighted quantization error."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from spq_runtime.calibration.fake_quant_model import Batch, FakeQuantLayer, concatenate_padded, get_leading_batches
from spq_runtime.calibration.fake_quantizers import FakeQuantizer

SAMPLED_TOKEN_COUNT = 32  # per image
STEPS_PER_OCTAVE = 4  # the resolution of the scale grid
OCTAVE_OFFSETS = torch.linspace(-0.75, 0.75, 7)  # log2(scale / static scale) at each point of an error curve
_COARSE_IMAGE_COUNT = 64
_SOFTMAX_IMAGE_COUNT = 12


def compute_abs_power(error: Tensor, power: float) -> Tensor:
    """Return `abs(error) ** power`. On a CPU, `torch.pow` takes three times as long."""
    squares = error * error
    return squares if power == 2 else ((squares + 1e-24).log2() * (power / 2)).exp2()


@dataclass
class ActivationSample:
    """Sampled rows of one activation, weighted so that their error estimates the error of the whole tensor."""

    rows: Tensor  # [images, rows, C]
    weights: Tensor  # [images, rows]
    ranges: Tensor  # [images, 1]
    channel_weights: Tensor  # [C]
    power: float

    def compute_errors(self, site: FakeQuantizer, image_count: int | None = None) -> Tensor:
        """Return the weighted error under `site` for each of the first `image_count` images (default: all)."""
        parts = []
        for rows, ranges in zip(self.rows[:image_count].split(32), self.ranges[:image_count].split(32), strict=True):
            error = site.fake_quantize(rows, ranges).sub_(rows)
            parts.append(compute_abs_power(error, self.power) @ self.channel_weights)
        return (torch.cat(parts) * self.weights[:image_count]).sum(1)


def draw_sample(
    values: list[Tensor],
    ranges: Tensor,
    token_weights: Tensor | None = None,
    channel_weights: Tensor | None = None,
    power: float = 2,
) -> ActivationSample:
    """Sample `SAMPLED_TOKEN_COUNT` tokens per image by priority sampling.

    The error estimate is unbiased, and the sample always includes the rare outlier tokens that clipping would affect.

    Args:
        values: Batches of the activation, each [B, T, C], with N images in total. T may differ between batches.
        ranges: The standardized robust ranges, [N, 1].
        token_weights: The error weight of each token, [N, T], zero-padded to the largest T. The default is uniform.
        channel_weights: The error weight of each channel, [C]. The default is uniform.
        power: The exponent of the error.
    """
    peaks = concatenate_padded([torch.maximum(x.amax(-1), -x.amin(-1)) for x in values])
    weights = concatenate_padded([x.new_ones(x.shape[:2]) for x in values]) if token_weights is None else token_weights
    size = weights * (peaks.square() + 1e-20)
    draws = torch.rand(size.shape, generator=torch.Generator().manual_seed(0)).to(size)
    priority, order = (size / (1 - draws)).sort(descending=True)
    if size.shape[1] > SAMPLED_TOKEN_COUNT:
        weights = torch.where(size > 0, weights * (priority[:, SAMPLED_TOKEN_COUNT, None] / size).clamp_min(1), 0)
    order = order[:, :SAMPLED_TOKEN_COUNT]
    parts = zip(values, order.split([len(x) for x in values]), strict=True)
    # An index into the padding wraps around to a real token, and has zero weight.
    rows = torch.cat([x[torch.arange(len(x), device=x.device)[:, None], index % x.shape[1]] for x, index in parts])
    if channel_weights is None or channel_weights.mean() == 0:  # the output may not depend on this site
        channel_weights = torch.ones_like(rows[0, 0])
    channels = channel_weights / channel_weights.mean()
    return ActivationSample(rows, weights.gather(1, order), ranges, channels, power)


def sample_by_gradient(x: Tensor, gradient: Tensor, ranges: Tensor) -> ActivationSample:
    """Sample `x` [B, T, C], weighted by `gradient` so that its errors estimate the output error to first order."""
    squares = gradient * gradient + 1e-30
    return draw_sample([x], ranges, squares.mean(-1), squares.mean((0, 1)))


def apply_best_candidate[Candidate](
    candidates: Iterable[Candidate], apply: Callable[[Candidate], object], compute_error: Callable[[], Tensor]
) -> Candidate:
    """Apply each candidate in turn, then apply and return the one with the lowest total error."""
    options, errors = list(candidates), []
    for option in options:
        apply(option)
        errors.append(compute_error().sum())
    best = options[int(torch.stack(errors).argmin())]
    apply(best)
    return best


def search_zero_point(site: FakeQuantizer, sample: ActivationSample) -> None:
    """Set a uniform quantizer's scale and zero point by coordinate descent on the two bounds of its range."""
    bounds = [max(-sample.rows.min().item(), 0), max(sample.rows.max().item(), 1e-8)]
    code_count = 2**site.format.bits

    def apply(candidate: list[float]) -> None:
        site.static_scale.fill_(sum(candidate) / (code_count - 1))
        site.set_zero_point(round(candidate[0] / sum(candidate) * (code_count - 1)) - code_count // 2)

    for side, octaves in ((1, range(0, -14, -2)), (0, range(0, -10, -2)), (1, range(3, -4, -1)), (0, range(2, -3, -1))):
        candidates = [
            [bound * 2 ** (octave / 2 * (index == side)) for index, bound in enumerate(bounds)] for octave in octaves
        ]
        bounds = apply_best_candidate(candidates, apply, lambda: sample.compute_errors(site, _COARSE_IMAGE_COUNT))


class ErrorCurves:
    """Each image's error at the scales `base_scale * 2 ** (grid_index / STEPS_PER_OCTAVE)`, computed on demand."""

    def __init__(self, site: FakeQuantizer, sample: ActivationSample, base_scale: float) -> None:
        self.site, self.sample, self.base_scale = site, sample, base_scale
        self.best_index = 0  # the grid index of the best static scale
        self._cached_errors: dict[int, Tensor] = {}

    def measure_errors(self, grid_index: int) -> Tensor:
        if grid_index not in self._cached_errors:
            site, static_scale, trend = self.site, self.site.static_scale.clone(), self.site.trend.clone()
            site.static_scale.fill_(self.base_scale * 2 ** (grid_index / STEPS_PER_OCTAVE))
            site.trend.zero_()
            self._cached_errors[grid_index] = self.sample.compute_errors(site)
            site.static_scale.copy_(static_scale)
            site.trend.copy_(trend)
        return self._cached_errors[grid_index]

    def descend(self, starts: Iterable[int]) -> None:
        """Set `best_index` to the best of `starts`, then refine it by local search with decreasing strides."""

        def get_total_error(grid_index: int) -> float:
            return self.measure_errors(grid_index).sum().item()

        self.best_index = min(starts, key=get_total_error)
        for stride in (-STEPS_PER_OCTAVE // 2, STEPS_PER_OCTAVE // 2, -1, 1):
            while get_total_error(self.best_index + stride) < get_total_error(self.best_index):
                self.best_index += stride

    def get_curves_around_best(self) -> Tensor:
        """Return the errors at `OCTAVE_OFFSETS` from `best_index`, as [images, offsets]."""
        indices = [self.best_index + round(octave * STEPS_PER_OCTAVE) for octave in OCTAVE_OFFSETS.tolist()]
        return torch.stack([self.measure_errors(index) for index in indices], 1)


def search_scale(site: FakeQuantizer, sample: ActivationSample) -> ErrorCurves:
    """Set the best static scale for the current zero point, activate `site`, and return the measured errors."""
    site.active = True
    if site.format.kind == "token":
        fractions = [1.02, 1.0, 0.96, 0.92, 0.86, 0.8, 0.72, 0.64, 0.56, 0.48][: max(3, 3 * (8 - site.format.bits) - 4)]
        best = apply_best_candidate(
            fractions, site.static_scale.fill_, lambda: sample.compute_errors(site, _COARSE_IMAGE_COUNT)
        )
        return ErrorCurves(site, sample, best)
    low, high = (-128, 127) if site.format.kind == "grouped" else site.get_quantizer(sample.ranges).bounds
    zero_point, rows = site.host_zero_point, sample.rows
    max_scale = max(rows.max().item() / max(high - zero_point, 1), rows.min().item() / min(low - zero_point, -1), 1e-8)
    curves = ErrorCurves(site, sample, max_scale)
    # With an outlier token the error has two local minima: one scale covers the outlier, and one fits the other tokens.
    typical_scale = 8 * rows[:, -1].abs().mean().item() / (high - low) + 1e-30
    typical_index = 2 * round(STEPS_PER_OCTAVE / 2 * math.log2(typical_scale / max_scale))
    curves.descend([0, max(-7 * STEPS_PER_OCTAVE, min(0, typical_index))])
    site.static_scale.fill_(max_scale * 2 ** (curves.best_index / STEPS_PER_OCTAVE))
    return curves


def compute_error_curves(site: FakeQuantizer, sample: ActivationSample) -> Tensor:
    """Return each image's error at the static scale times `2**OCTAVE_OFFSETS`, as [images, offsets]."""
    return ErrorCurves(site, sample, site.static_scale.item()).get_curves_around_best()


def search_softmax[Candidate](
    layer: FakeQuantLayer, batches: list[Batch], candidates: Iterable[Candidate], apply: Callable[[Candidate], object]
) -> Candidate:
    """Apply and return the softmax quantizer candidate with the lowest attention output error on the first images."""
    samples = []
    for batch in get_leading_batches(batches, _SOFTMAX_IMAGE_COUNT):
        q, k, v, windows = layer.compute_attention_inputs(batch)
        weights = layer.compute_attention_weights(q, k, windows)
        samples.append((weights, v, batch.ranges, weights @ v / weights.sum(-1, keepdim=True)))
    layer.sites["softmax"].active = True

    def compute_errors() -> Tensor:
        return torch.stack(
            [(layer.compute_weighted_values(*operands) - expected).square().sum() for *operands, expected in samples]
        )

    return apply_best_candidate(candidates, apply, compute_errors)
