"""Dynamic per-image scales: a max reduction for percentile 100, and a radix select for other percentiles."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from spq_kernels.gpu.division import Divisor, divide_with_remainder, make_divisor
from spq_kernels.gpu.primitives import wait_for_previous_grid
from spq_kernels.gpu.rounding import MIN_SCALE
from spq_kernels.operands import Quantizer, cdiv
from spq_kernels.plans.plan import FixedTileProblem, TileConfig
from spq_kernels.reference.rounding import compute_percentile_rank
from spq_kernels.runtime.launch import ALIGNMENT, LaunchCost, RuntimeInt
from spq_kernels.runtime.recorder import launch, select_plan

# A non-negative fp16 sorts like its 15 bits. Three 5-bit digits give histograms of one bin per lane.
DIGIT_COUNT = tl.constexpr(3)
BIN_COUNT = tl.constexpr(32)


class _ImageSizes(NamedTuple):
    element_count: RuntimeInt
    block_count: Divisor


@triton.jit
def _compute_required_scales(
    x: tl.tensor, zero_point: tl.tensor, sizes: tl.tuple, BLOCK: tl.constexpr, HALF_RANGE: tl.constexpr
) -> tl.tuple:
    """Return this program's image, and the smallest scale that represents each value of its block (0 past its end)."""
    image, block = divide_with_remainder(tl.program_id(0), sizes.block_count)
    index = block * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + image.to(tl.int64) * sizes.element_count + index, index < sizes.element_count, 0)
    values = values.to(tl.float32)
    codes_above, codes_below = -tl.load(zero_point) + (HALF_RANGE - 1), tl.load(zero_point) + HALF_RANGE
    positive_gain = tl.where(codes_above > 0, tl.div_rn(1.0, tl.maximum(codes_above, 1.0)), 0.0)
    negative_gain = tl.where(codes_below > 0, tl.div_rn(-1.0, tl.maximum(codes_below, 1.0)), 0.0)
    return image, tl.abs(tl.maximum(values * positive_gain, values * negative_gain))


@triton.jit
def _maximum_kernel(
    x: tl.tensor,
    zero_point: tl.tensor,
    out: tl.tensor,
    tile: tl.tuple,
    sizes: tl.tuple,
    HALF_RANGE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    wait_for_previous_grid(DEPENDENT)
    image, required_scales = _compute_required_scales(x, zero_point, sizes, tile.block_m, HALF_RANGE)
    tl.atomic_max(
        out + image, tl.maximum(tl.max(required_scales).to(tl.float16).to(tl.float32), MIN_SCALE), sem="relaxed"
    )


@triton.jit
def _find_leading_digits(histograms: tl.tensor, KNOWN_DIGITS: tl.constexpr, rank: tl.tensor) -> tl.tensor:
    """Return the first KNOWN_DIGITS digits of the value that has `rank` values above it."""
    bins, digits = tl.arange(0, BIN_COUNT), tl.zeros([], tl.int32)
    for digit_index in tl.static_range(KNOWN_DIGITS):
        counts = tl.load(histograms + digit_index * BIN_COUNT + bins)
        at_or_above = tl.sum(counts) - tl.cumsum(counts) + counts
        digit = tl.max(tl.where(at_or_above > rank, bins, 0))
        digits, rank = digits * BIN_COUNT + digit, rank - tl.sum(tl.where(bins > digit, counts, 0))
    return digits


@triton.jit
def _histogram_kernel(
    x: tl.tensor,
    zero_point: tl.tensor,
    histograms: tl.tensor,
    tile: tl.tuple,
    sizes: tl.tuple,
    HALF_RANGE: tl.constexpr,
    rank: tl.tensor,
    DIGIT_INDEX: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    wait_for_previous_grid(DEPENDENT)
    image, required_scales = _compute_required_scales(x, zero_point, sizes, tile.block_m, HALF_RANGE)
    histograms += image * (DIGIT_COUNT * BIN_COUNT)
    keys = required_scales.to(tl.float16).to(tl.int16, bitcast=True).to(tl.int32) >> (
        5 * (DIGIT_COUNT - 1 - DIGIT_INDEX)
    )
    # Values with other leading digits go to bin 0, whose count does not affect the selected digit.
    digits = tl.where(keys >> 5 == _find_leading_digits(histograms, DIGIT_INDEX, rank), keys & (BIN_COUNT - 1), 0)
    tl.atomic_add(
        histograms + DIGIT_INDEX * BIN_COUNT + tl.arange(0, BIN_COUNT), tl.histogram(digits, BIN_COUNT), sem="relaxed"
    )


@triton.jit
def _select_kernel(
    histograms: tl.tensor, out: tl.tensor, tile: tl.tuple, rank: tl.tensor, DEPENDENT: tl.constexpr
) -> None:
    wait_for_previous_grid(DEPENDENT)
    image = tl.program_id(0)
    key = _find_leading_digits(histograms + image * (DIGIT_COUNT * BIN_COUNT), DIGIT_COUNT, rank)
    tl.store(out + image, tl.maximum(key.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32), MIN_SCALE))


@triton.jit
def _zero_kernel(out: tl.tensor, element_count: tl.tensor, tile: tl.tuple, DEPENDENT: tl.constexpr) -> None:
    wait_for_previous_grid(DEPENDENT)
    index = tl.program_id(0) * tile.block_m + tl.arange(0, tile.block_m)
    tl.store(out + index, 0, index < element_count)


def _fill_with_zeros(out: Tensor) -> Tensor:
    """Zero `out` with a kernel, which unlike a PyTorch op can join the other launches in a CUDA graph."""
    plan = select_plan(FixedTileProblem(out.numel(), "zero", TileConfig(1024)))
    program_count = cdiv(out.numel(), plan.tile.block_m)
    launch(
        "zero",
        _zero_kernel,
        plan,
        program_count,
        LaunchCost(out.nbytes),
        out=out,
        element_count=RuntimeInt(out.numel()),
    )
    return out


def measure_scale(x: Tensor, quantizer: Quantizer, percentile: float = 100.0) -> Tensor:
    """Launch the scale reduction. `spq_kernels.reference.measure_scale` documents the arguments and the result."""
    batch_size, size = len(x), x.shape[1] * x.shape[2]
    plan, out = (
        select_plan(FixedTileProblem(batch_size * size, "measure", TileConfig(4096))),
        x.new_empty((batch_size, 1), dtype=torch.float32),
    )
    block_count = cdiv(size, plan.tile.block_m)
    sizes = _ImageSizes(RuntimeInt(size, math.gcd(x.shape[2], ALIGNMENT)), make_divisor(block_count))
    pass_config = plan, batch_size * block_count, LaunchCost(x.nbytes)
    arguments: dict[str, Any] = {"x": x.contiguous(), "zero_point": quantizer.zero_point}
    arguments |= {"sizes": sizes, "HALF_RANGE": -quantizer.bounds[0]}
    if percentile == 100:
        launch("maximum", _maximum_kernel, *pass_config, **arguments, out=_fill_with_zeros(out))
        return out
    rank = compute_percentile_rank(size, percentile)
    histograms = _fill_with_zeros(x.new_empty((batch_size, DIGIT_COUNT.value, BIN_COUNT.value), dtype=torch.int32))
    for digit_index in range(DIGIT_COUNT.value):
        launch(
            "histogram",
            _histogram_kernel,
            *pass_config,
            **arguments,
            histograms=histograms,
            rank=RuntimeInt(rank),
            DIGIT_INDEX=digit_index,
        )
    plan = select_plan(FixedTileProblem(batch_size, "select", TileConfig(1, num_warps=1)))
    launch(
        "select",
        _select_kernel,
        plan,
        batch_size,
        LaunchCost(histograms.nbytes),
        histograms=histograms,
        out=out,
        rank=RuntimeInt(rank),
    )
    return out
