"""The patch embedding, which reads patches directly from the image, and the robust range of its extrema."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from spq_kernels.gpu.division import Divisor, divide_with_remainder, make_divisor
from spq_kernels.gpu.primitives import (
    INTERPRETED,
    get_tile_rows,
    is_present,
    load_columns,
    store_tile,
    wait_for_previous_grid,
)
from spq_kernels.operands import EXTREMA_WIDTH, FP16_MAX, MAX_EMBEDDED_VALUE, IntPair, Pixels, cdiv
from spq_kernels.plans.float_ops import PatchEmbeddingProblem
from spq_kernels.plans.plan import FixedTileProblem, TileConfig, next_power_of_2
from spq_kernels.runtime.launch import ALIGNMENT, LaunchCost, RuntimeInt, Strided
from spq_kernels.runtime.recorder import launch, select_plan

INFINITY = tl.constexpr(float("inf"))
PIXEL_LIMIT = tl.constexpr(FP16_MAX)
TOKEN_LIMIT = tl.constexpr(MAX_EMBEDDED_VALUE)


@triton.jit
def _saturate_pixels(values: tl.tensor) -> tl.tensor:
    """Clamp finite `values` to fp16's range. The product makes a NaN or infinite value NaN, in one FMA."""
    return values * 0.0 + tl.minimum(tl.maximum(values, -PIXEL_LIMIT), PIXEL_LIMIT)


class _ImageLayout(NamedTuple):
    height: RuntimeInt
    width: RuntimeInt
    strides: tuple[RuntimeInt | int, ...]
    is_padded: bool  # some patches extend past the image
    grid_width: Divisor  # patches per row
    tokens: Divisor  # per image


def _describe_layout(images: Tensor, patch: IntPair, token_count: int) -> _ImageLayout:
    """Keep as constants only the strides that do not grow with the image: those within a row of pixels."""
    (height, width), strides = images.shape[2:], images.stride()
    is_constant = False, strides[1] < strides[3], False, True
    patch_alignment = math.gcd(patch[1] * strides[3], ALIGNMENT)
    is_aligned = all(
        constant or stride % patch_alignment == 0 for stride, constant in zip(strides, is_constant, strict=True)
    )
    return _ImageLayout(
        RuntimeInt(height),
        RuntimeInt(width),
        tuple(
            stride if constant else RuntimeInt(stride, patch_alignment if is_aligned else 1)
            for stride, constant in zip(strides, is_constant, strict=True)
        ),
        height % patch[0] + width % patch[1] > 0,
        make_divisor(cdiv(width, patch[1])),
        make_divisor(token_count),
    )


@triton.jit
def _select_by_channel(values: tl.tuple, channel: tl.tensor) -> tl.tensor:
    result = tl.full(channel.shape, values[0], tl.float32)
    for i in tl.static_range(1, len(values)):
        result = tl.where(channel == i, values[i], result)
    return result


@triton.jit
def _embed_kernel(
    images: tl.tensor,
    pixels: tl.tuple,
    layout: tl.tuple,
    patch: tl.tuple,
    weight: tl.tensor,
    bias: tl.tensor,
    prefix: tl.tensor,
    positions: tl.tensor,
    residual: tl.tensor,
    extrema: tl.tensor,
    row_count: tl.tensor,
    tile: tl.tuple,
    PREFIX_COUNT: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    SATURATE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    BLOCK_N: tl.constexpr = tile.subtile_count * tile.subtile_n
    NUM_TILES_N: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    RAGGED: tl.constexpr = N % BLOCK_N != 0
    tile_n = tl.program_id(0) % NUM_TILES_N
    rows, row_mask = get_tile_rows(tl.program_id(0) // NUM_TILES_N, row_count, tile.block_m)
    image, token = divide_with_remainder(rows, layout.tokens)
    patch_index = tl.maximum(token - PREFIX_COUNT, 0)  # prefix rows compute patch 0 and discard the result
    patch_y, patch_x = divide_with_remainder(patch_index, layout.grid_width)
    top, left = patch_y * patch[0], patch_x * patch[1]
    patch_pointers = (
        images + image.to(tl.int64) * layout.strides[0] + top * layout.strides[2] + left * layout.strides[3]
    )

    acc = ()
    for i in tl.static_range(tile.subtile_count):
        bias_row = load_columns(bias, tile_n * BLOCK_N + i * tile.subtile_n, tile.subtile_n, N, RAGGED)
        acc += (tl.broadcast_to(bias_row, [tile.block_m, tile.subtile_n]),)
    wait_for_previous_grid(DEPENDENT)
    for k in range(0, K, tile.block_k):
        k_indices = k + tl.arange(0, tile.block_k)
        channel, y, x = k_indices // (patch[0] * patch[1]), k_indices // patch[1] % patch[0], k_indices % patch[1]
        mask = (k_indices < K)[None, :]
        if layout.is_padded:
            mask = mask & (top + y[None, :] < layout.height) & (left + x[None, :] < layout.width)
        offsets = channel.to(tl.int64) * layout.strides[1] + y * layout.strides[2] + x * layout.strides[3]
        values = tl.load(patch_pointers + offsets[None, :], mask, 0)
        if values.dtype != tl.float64:  # a finite fp64 pixel could overflow fp32
            values = values.to(tl.float32)
        if is_present(pixels):
            values = values * _select_by_channel(pixels.gains, channel[None, :]) + _select_by_channel(
                pixels.shifts, channel[None, :]
            )
            if layout.is_padded:  # indices past K need no mask, because their weights are zero
                values = tl.where(mask, values, 0.0)
        if SATURATE:
            values = _saturate_pixels(values)
        values = values.to(tl.float32).to(tl.float16)
        # After a uint8 load, Triton does not use ldmatrix, which doubles the loop's length. An opaque move prevents
        # that. It is omitted for strided loads, which leave no free registers.
        if is_present(pixels) and layout.strides[3] == 1 and not INTERPRETED:
            values = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [values], tl.float16, False, 2)
        new_acc = ()
        for i in tl.static_range(tile.subtile_count):
            columns = tile_n * BLOCK_N + i * tile.subtile_n + tl.arange(0, tile.subtile_n)[None, :]
            pointers = weight + (tl.minimum(columns, N - 1) if RAGGED else columns) * K + k_indices[:, None]
            new_acc += (tl.dot(values, tl.load(pointers, k_indices[:, None] < K, 0), acc[i]),)
        acc = new_acc

    row_max = tl.full([tile.block_m, tile.subtile_n], -INFINITY, tl.float32)
    row_min = -row_max
    for i in tl.static_range(tile.subtile_count):
        column_offset = tile_n * BLOCK_N + i * tile.subtile_n
        columns = column_offset + tl.arange(0, tile.subtile_n)[None, :]
        mask = columns < N if RAGGED else True
        row_max = tl.maximum(row_max, tl.where(mask, acc[i], -INFINITY))
        row_min = tl.minimum(row_min, tl.where(mask, acc[i], INFINITY))
        out = acc[i]
        if is_present(positions):
            out += tl.load(positions + patch_index * N + columns, columns < N, 0)
        out = tl.maximum(out, -TOKEN_LIMIT, propagate_nan=tl.PropagateNan.ALL)
        out = tl.minimum(out, TOKEN_LIMIT, propagate_nan=tl.PropagateNan.ALL)
        if PREFIX_COUNT > 0:
            out = tl.where(
                token < PREFIX_COUNT,
                tl.load(prefix + token * N + columns, (token < PREFIX_COUNT) & (columns < N), 0),
                out,
            )
        store_tile(residual, out, (rows, row_mask), column_offset, N if RAGGED else None, N)
    # A NaN pixel makes every column NaN. The hardware's max ignores NaN, so report infinite extrema instead.
    row_max, row_min = (tl.where(acc[0] == acc[0], row_max, INFINITY), tl.where(acc[0] == acc[0], row_min, -INFINITY))
    extrema += (rows - (image + 1) * PREFIX_COUNT).to(tl.int64) * (2 * NUM_TILES_N) + tile_n
    tl.store(extrema, tl.max(row_max, 1, keep_dims=True), row_mask & (token >= PREFIX_COUNT))
    tl.store(extrema + NUM_TILES_N, -tl.min(row_min, 1, keep_dims=True), row_mask & (token >= PREFIX_COUNT))


def _can_overflow_fp16(dtype: torch.dtype, pixels: Pixels | None) -> bool:
    """Return whether a finite pixel of `dtype` can exceed fp16's range after its normalization by `pixels`."""
    peak = torch.finfo(dtype).max if dtype.is_floating_point else torch.iinfo(dtype).max
    if pixels is not None:
        peak = max(peak * abs(gain) + abs(shift) for gain, shift in zip(*pixels, strict=True))
    return peak > FP16_MAX


def embed_patches(
    images: Tensor,
    patch: IntPair,
    weight: Tensor,
    bias: Tensor,
    prefix: Tensor,
    positions: Tensor | None,
    pixels: Pixels | None = None,
) -> tuple[Tensor, Tensor]:
    """Launch the patch embedding. `spq_kernels.reference.embed_patches` documents the arguments and the result."""
    if pixels is not None and not len(pixels.gains) == len(pixels.shifts) == images.shape[1]:
        raise ValueError(
            f"pixels must have one gain and one shift for each of {images.shape[1]} channels, got {pixels}"
        )
    batch_size, size, (width, k) = len(images), tuple(images.shape[2:]), weight.shape
    patch_count, num_tiles_n = cdiv(size[0], patch[0]) * cdiv(size[1], patch[1]), cdiv(width, EXTREMA_WIDTH)
    residual = images.new_empty((batch_size, len(prefix) + patch_count, width), dtype=torch.float16)
    extrema = images.new_empty((batch_size, patch_count, 2, num_tiles_n), dtype=torch.float32)
    row_count = batch_size * residual.shape[1]
    plan = select_plan(PatchEmbeddingProblem(row_count, width, k))
    launch(
        "embed_patches",
        _embed_kernel,
        plan,
        cdiv(row_count, plan.tile.block_m) * num_tiles_n,
        LaunchCost(images.nbytes + weight.nbytes + residual.nbytes + extrema.nbytes, row_count * weight.numel(), 16),
        images=Strided(images),
        pixels=pixels,
        layout=_describe_layout(images, patch, residual.shape[1]),
        patch=patch,
        weight=weight,
        bias=bias,
        prefix=prefix if len(prefix) else None,
        positions=positions,
        residual=residual,
        extrema=extrema,
        row_count=RuntimeInt(row_count),
        PREFIX_COUNT=len(prefix),
        N=width,
        K=k,
        SATURATE=_can_overflow_fp16(images.dtype, pixels),
    )
    return residual, extrema


@triton.jit
def _range_kernel(
    extrema: tl.tensor,
    statistics: tl.tensor,
    ranges: tl.tensor,
    patch_count: tl.tensor,
    chunk_size: tl.tensor,
    chunk_count: tl.tensor,
    tile: tl.tuple,
    PART_COUNT: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    wait_for_previous_grid(DEPENDENT)
    image = tl.program_id(0).to(tl.int64)
    chunks = tl.arange(0, tile.block_m)
    chunk_max = tl.full([tile.block_m, tile.subtile_n], -INFINITY, tl.float32)
    negated_chunk_min = chunk_max
    for start in range(0, chunk_size, tile.subtile_n):
        offsets = start + tl.arange(0, tile.subtile_n)[None, :]
        patches = chunks[:, None] * chunk_size + offsets
        pointers, mask = (
            extrema + (image * patch_count + patches) * (2 * PART_COUNT),
            (offsets < chunk_size) & (patches < patch_count),
        )
        for part in tl.static_range(PART_COUNT):
            chunk_max = tl.maximum(chunk_max, tl.load(pointers + part, mask, -INFINITY))
            negated_chunk_min = tl.maximum(negated_chunk_min, tl.load(pointers + PART_COUNT + part, mask, -INFINITY))
    raw_range = (
        tl.sum(tl.where(chunks < chunk_count, tl.max(chunk_max, 1) + tl.max(negated_chunk_min, 1), 0.0)) / chunk_count
    )
    standardized = (raw_range - tl.load(statistics)) * tl.load(statistics + 1)
    clamped = tl.minimum(tl.maximum(standardized, tl.load(statistics + 2)), tl.load(statistics + 3))
    tl.store(ranges + image, tl.where(tl.abs(raw_range) < INFINITY, clamped, float("nan")))


def robust_range(extrema: Tensor, chunks: int, statistics: Tensor) -> Tensor:
    """Launch the range reduction. `spq_kernels.reference.robust_range` documents the arguments and the result."""
    batch_size, patch_count, _, part_count = extrema.shape
    chunk_size, ranges = cdiv(patch_count, chunks), extrema.new_empty((batch_size, 1))
    tile = TileConfig(next_power_of_2(chunks), max(1, 512 // next_power_of_2(chunks)))
    launch(
        "robust_range",
        _range_kernel,
        select_plan(FixedTileProblem(batch_size, "robust_range", tile)),
        batch_size,
        LaunchCost(extrema.nbytes),
        extrema=extrema,
        statistics=statistics,
        ranges=ranges,
        patch_count=RuntimeInt(patch_count),
        chunk_size=RuntimeInt(chunk_size),
        chunk_count=RuntimeInt(cdiv(patch_count, chunk_size)),
        PART_COUNT=part_count,
    )
    return ranges
