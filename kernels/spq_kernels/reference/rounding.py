"""Scale evaluation, and quantization of floats to codes."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from spq_kernels.operands import (
    GROUP_CLIP_RATIO,
    MIN_SCALE,
    MIN_SCALE_RATIO,
    PITCH_ALIGNMENT,
    Quantizer,
    Scale,
    round_up,
)
from spq_kernels.reference.packing import pack_rows


def evaluate_scale(scale: Scale) -> Tensor:
    """Evaluate the polynomial at `scale.ranges`. Returns fp32 [B, 1 or T, 1], or [1, 1, 1] for a static scale."""
    coefficients, ranges = scale
    value = coefficients[-1].view(1, 1, 1)
    if len(coefficients) == 1:
        return value
    for power in range(len(coefficients) - 2, -1, -1):
        value = torch.addcmul(coefficients[power], value, ranges[..., None])
    return torch.maximum(value, coefficients[0] * MIN_SCALE_RATIO)


def compute_min_scale(x: Tensor, quantizer: Quantizer) -> Tensor:
    """Return the smallest scale that quantizes the last dimension of `x` without clipping, with shape x.shape[:-1]."""
    low, high = quantizer.bounds
    return torch.maximum(x.amax(-1) * (1 / (high + 0.5)), x.amin(-1) * (1 / (low - 0.5))).clamp_min(MIN_SCALE)


def compute_group_multipliers(groups: Tensor, quantizer: Quantizer) -> Tensor:
    """Return each group's integer scale multiplier, [..., groups, 1], limited so that code * multiplier fits int8."""
    return (
        (compute_min_scale(groups, quantizer) * GROUP_CLIP_RATIO)
        .ceil_()
        .clamp_(1, 128 // -quantizer.bounds[0])[..., None]
    )


def round_to_levels(scaled: Tensor, quantizer: Quantizer) -> Tensor:
    """Round `scaled` (x / scale) to code - zero point, as floats of the same shape. May overwrite `scaled`."""
    low, high = quantizer.bounds
    if quantizer.levels is not None:
        (slope, intercept, offset), table = quantizer.levels
        index = scaled.add_(offset).clamp_min_(MIN_SCALE).log2_().mul_(slope).add_(intercept).nan_to_num_()
        index = index.clamp_(0, len(table) - 1).round_().int()
        return (table.float() + 128).index_select(0, index.flatten()).view(scaled.shape)
    if quantizer.group:
        groups = scaled.unflatten(-1, (-1, quantizer.group))
        multipliers = compute_group_multipliers(groups, quantizer)
        return groups.div_(multipliers).round_().clamp_(low, high).mul_(multipliers).flatten(-2)
    # On a CPU, adding and subtracting the zero point is four times as fast as clamping to tensor bounds.
    return scaled.round_().add_(quantizer.zero_point).clamp_(low, high).sub_(quantizer.zero_point)


def encode_output(x: Tensor, quantizer: Quantizer | None, extents: Tensor | None = None) -> Tensor:
    """Convert fp32 `x` to codes, or to fp16 if `quantizer` is None. May overwrite `x`.

    `extents` [B, T] replaces the ranges of a per-token quantizer.
    """
    if quantizer is None:
        return x.half()
    scaled = x.mul_(1 / evaluate_scale(quantizer.codes(x, extents).scale))
    if quantizer.packed and quantizer.group:
        multipliers = compute_group_multipliers(scaled.unflatten(-1, (-1, quantizer.group)), quantizer)
        codes = round_to_levels(scaled, quantizer).unflatten(-1, (-1, quantizer.group)).div_(multipliers)
        return pack_rows(codes.flatten(-2).to(torch.int8), multipliers[..., 0])
    codes = round_to_levels(scaled, quantizer).add_(quantizer.zero_point).to(torch.int8)
    return pack_rows(codes) if quantizer.packed else codes


def to_channel_major(values: Tensor) -> Tensor:
    """Convert [B, T, C] to [C, pitch], where the pitch is B * T zero-padded to a multiple of PITCH_ALIGNMENT."""
    row_count = values.shape[0] * values.shape[1]
    return F.pad(values.flatten(0, 1).T, (0, round_up(row_count, PITCH_ALIGNMENT) - row_count)).contiguous()


def from_channel_major(values: Tensor, batch_size: int, token_count: int) -> Tensor:
    """Return a [B, T, C] view of channel-major `values`."""
    return values[:, : batch_size * token_count].T.unflatten(0, (batch_size, token_count))


def quantize(x: Tensor, quantizer: Quantizer, channel_major: bool = False) -> Tensor:
    """Quantize an activation in a separate pass.

    Args:
        x: Floats [B, T, C] with any strides.
        quantizer: The output quantizer. `per_token` is not supported.
        channel_major: Write the layout in which `attention` takes v.

    Returns:
        int8 [B, T, C], or [C, pitch] if `channel_major`. With `quantizer.packed`, the rows are packed as uint8.

    Raises:
        ValueError: Only in the kernels, if `quantizer.packed` is set with `channel_major`, `levels`, more than 4 bits,
            a C that is not a multiple of 32, or a group size other than 0, 32 or 64.
    """
    values = encode_output(x.to(torch.float32, copy=True), quantizer)
    return to_channel_major(values) if channel_major else values.contiguous()


def compute_percentile_rank(value_count: int, percentile: float) -> int:
    """Return how many of `value_count` values lie above `percentile`."""
    return min(value_count - 1, math.floor(value_count * (100 - percentile) / 100))


def measure_scale(x: Tensor, quantizer: Quantizer, percentile: float = 100.0) -> Tensor:
    """Measure each image's dynamic scale: the smallest that clips only the values beyond `percentile`.

    The zero point stays fixed, so one statistic covers both the positive and the negative tail.

    Args:
        x: Floats [B, T, C].
        quantizer: Provides the zero point and the code range. Its scale is ignored.
        percentile: The percentage of each image's values that must not be clipped, at most 100.

    Returns:
        fp32 [B, 1], rounded to fp16 precision and at least MIN_SCALE.
    """
    low, high = quantizer.bounds
    above, below = high - quantizer.zero_point, low - quantizer.zero_point
    gains = [torch.where(limit != 0, 1 / limit, 0) for limit in (above, below)]
    x = x.flatten(1).float()
    if percentile == 100:
        required_scales = torch.maximum(x.amax(1) * gains[0], x.amin(1) * gains[1])
    else:
        rank = compute_percentile_rank(x.shape[1], percentile)
        required_scales = torch.maximum(x * gains[0], x * gains[1]).topk(rank + 1).values[:, -1]
    return required_scales.half().float().clamp_min(MIN_SCALE)[:, None]
