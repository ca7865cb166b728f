"""Fused normalization and quantization: as a matmul's epilogue or prologue, and as a separate kernel."""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from spq_kernels.gpu.division import Divisor, divide_with_remainder, make_divisor
from spq_kernels.gpu.primitives import (
    compute_offsets,
    get_program_index,
    get_tile_rows,
    is_present,
    load_columns,
    wait_for_previous_grid,
)
from spq_kernels.gpu.rounding import (
    allocate_codes,
    compute_min_scale,
    encode_tile,
    evaluate_polynomial,
    evaluate_scale,
    store_encoded,
)
from spq_kernels.operands import IntPair, Norm, Quantizer, cdiv
from spq_kernels.plans.float_ops import NormalizationProblem
from spq_kernels.plans.plan import describe_output
from spq_kernels.runtime.launch import LaunchCost, RuntimeInt
from spq_kernels.runtime.recorder import launch, offer_fusion, select_plan, toggle_tile_order


class NormOutput(NamedTuple):
    """A norm's parameters and its output tensors."""

    norm: Norm
    quantizer: Quantizer | None
    tensor: Tensor
    extents: Tensor | None


class NormPrologue(NamedTuple):
    """A norm that the next matmul may compute in its prologue, replacing the norm's launch."""

    residual: Tensor
    output: NormOutput


class _MergeGrid(NamedTuple):
    """The token grid before patch merging, and its width afterward."""

    height: RuntimeInt
    width: RuntimeInt
    merged_width: Divisor


@triton.jit
def _load_vector(
    vector: tl.tensor,
    SHAPE: tl.constexpr,
    column_offset: tl.tensor,
    WIDTH: tl.constexpr,
    RAGGED: tl.constexpr,
    VECTOR_WIDTH: tl.constexpr,
) -> tl.tensor:
    """Load a per-channel vector as fp32.

    If VECTOR_WIDTH > 0, load it in the tile's SHAPE, or else Triton would convert the tile's layout.
    """
    if VECTOR_WIDTH > 0:
        columns = tl.broadcast_to(tl.arange(0, SHAPE[1])[None, :] + column_offset, SHAPE)
        return (tl.load(vector + columns, columns < WIDTH, 0) if RAGGED else tl.load(vector + columns)).to(tl.float32)
    else:
        return load_columns(vector, column_offset, SHAPE[1], WIDTH, RAGGED).to(tl.float32)


@triton.jit
def load_affine(
    norm: tl.tuple,
    SHAPE: tl.constexpr,
    column_offset: tl.tensor,
    WIDTH: tl.constexpr,
    RAGGED: tl.constexpr,
    VECTOR_WIDTH: tl.constexpr,
) -> tl.tuple:
    """Load a norm's gain and shift for the subtile of SHAPE that starts at `column_offset`."""
    gain = _load_vector(norm.gain, SHAPE, column_offset, WIDTH, RAGGED, VECTOR_WIDTH)
    return gain, _load_vector(norm.shift, SHAPE, column_offset, WIDTH, RAGGED, VECTOR_WIDTH) if is_present(
        norm.shift
    ) else -0.0


@triton.jit
def _evaluate_output_scale(quantizer: tl.tuple, rows: tl.tensor, tokens: tl.tuple) -> tl.tensor:
    return evaluate_scale(quantizer.scale, rows, tokens) if is_present(quantizer) else 1.0


@triton.jit
def store_normalized(
    output: tl.tuple,
    subtiles: tl.tuple,
    rows: tl.tuple,
    tokens: tl.tuple,
    WIDTH: tl.constexpr,
    VECTOR_WIDTH: tl.constexpr,
    FROM_MEMORY: tl.constexpr,
    affines: tl.tuple = (),
) -> tl.tuple:
    """Normalize, quantize and store. Return each subtile's codes, and each row's scale.

    `subtiles` span whole rows, with zeros past WIDTH. `rows` is (row indices, row mask). FROM_MEMORY says that the
    subtiles were loaded, and not computed by an MMA. `affines` may hold each subtile's result of `load_affine`.
    """
    COLUMNS: tl.constexpr = subtiles[0].shape[1]
    RAGGED: tl.constexpr = len(subtiles) * COLUMNS != WIDTH
    INVERSE_COUNT: tl.constexpr = 1 / (WIDTH - output.norm.padding)
    if FROM_MEMORY and not is_present(output.extents):  # evaluated early, to hide the latency of its loads
        output_scale = _evaluate_output_scale(output.quantizer, rows[0], tokens)
    # Subtiles are combined elementwise first, so each statistic crosses threads once.
    x = subtiles[0].to(tl.float32)
    total, squares = x, x * x
    for i in tl.static_range(1, len(subtiles)):
        x = subtiles[i].to(tl.float32)
        total, squares = total + x, squares + x * x
    mean = tl.sum(total, 1, keep_dims=True) * INVERSE_COUNT if output.norm.centered else 0.0
    variance = tl.sum(squares, 1, keep_dims=True) * INVERSE_COUNT - mean * mean
    inverse_deviation = tl.rsqrt(tl.abs(variance) + output.norm.eps)
    normed = ()
    for i in tl.static_range(len(subtiles)):
        y = subtiles[i].to(tl.float32) * inverse_deviation - mean * inverse_deviation
        if len(affines) > 0:
            gain, shift = affines[i]
        else:
            gain, shift = load_affine(output.norm, y.shape, i * COLUMNS, WIDTH, RAGGED, VECTOR_WIDTH * FROM_MEMORY)
        normed += (y * gain + shift,)

    if is_present(output.extents):
        maximum, minimum = normed[0], normed[0]
        for i in tl.static_range(1, len(subtiles)):
            maximum, minimum = tl.maximum(maximum, normed[i]), tl.minimum(minimum, normed[i])
        HALF_RANGE: tl.constexpr = 2 ** (output.quantizer.bits - 1)
        row_max = tl.max(tl.maximum(maximum, minimum * ((0.5 - HALF_RANGE) / (HALF_RANGE + 0.5))), 1, keep_dims=True)
        extents = compute_min_scale(row_max, 0.0, output.quantizer.bits)
        tl.store(output.extents + rows[0], extents, rows[1])
        output_scale = evaluate_polynomial(output.quantizer.scale, extents)
    elif not FROM_MEMORY:
        output_scale = _evaluate_output_scale(output.quantizer, rows[0], tokens)
    codes = ()
    for i in tl.static_range(len(subtiles)):
        encoded = encode_tile(normed[i], 1 / output_scale, output.quantizer)
        codes += (encoded[0],)
        store_encoded(
            output.tensor, encoded, output.quantizer, rows, i * COLUMNS, WIDTH if RAGGED else None, WIDTH, VECTOR_WIDTH
        )
    return codes, output_scale


@triton.jit
def _norm_kernel(
    x: tl.tensor,
    output: tl.tuple,
    grid: tl.tuple,
    row_count: tl.tensor,
    reverse_order: tl.tensor,
    tile: tl.tuple,
    tokens: tl.tuple,
    WIDTH: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    wait_for_previous_grid(DEPENDENT)
    rows, row_mask = get_tile_rows(get_program_index(reverse_order), row_count, tile.block_m)
    subtiles = ()
    for i in tl.static_range(tile.subtile_count):
        columns = tl.arange(0, tile.subtile_n)[None, :] + i * tile.subtile_n
        if not is_present(grid):
            offsets, mask = (
                compute_offsets(rows.to(tl.int64) * WIDTH, columns, tile.store_vector_width),
                columns < WIDTH,
            )
        else:  # quadrant q of a merged token comes from row offset q % 2 and column offset q // 2
            image, token = divide_with_remainder(rows, tokens)
            merged_y, merged_x = divide_with_remainder(token, grid.merged_width)
            quadrant = columns // (WIDTH // 4)
            source_y, source_x = merged_y * 2 + quadrant % 2, merged_x * 2 + quadrant // 2
            source_token = (image * grid.height + source_y) * grid.width + source_x
            offsets = source_token.to(tl.int64) * (WIDTH // 4) + columns % (WIDTH // 4)
            mask = (columns < WIDTH) & (source_y < grid.height) & (source_x < grid.width)
        subtiles += (tl.load(x + offsets, mask, 0),)
    store_normalized(output, subtiles, (rows, row_mask), tokens, WIDTH, tile.store_vector_width, True)


def allocate_norm_output(
    shape: tuple[int, int, int], norm: Norm, quantizer: Quantizer | None, dtype: torch.dtype = torch.float16
) -> NormOutput:
    """Allocate a norm's outputs for `shape` [B, T, C]. Raise ValueError unless its gain and shift have shape [C]."""
    for name, vector in (("gain", norm.gain), ("shift", norm.shift)):
        if vector is not None and vector.shape != shape[2:]:
            raise ValueError(f"norm.{name} of shape {list(vector.shape)} does not fit the input; expected [{shape[2]}]")
    template = norm.gain.new_empty((*shape[:2], 0))
    values = (
        template.new_empty(shape, dtype=dtype) if quantizer is None else allocate_codes(template, shape[2], quantizer)
    )
    per_token = quantizer is not None and quantizer.per_token
    return NormOutput(norm, quantizer, values, values.new_empty(shape[:2], dtype=torch.float32) if per_token else None)


def norm(
    x: Tensor,
    norm: Norm,
    quantizer: Quantizer | None = None,
    merge: IntPair | None = None,
    dtype: torch.dtype = torch.float16,
) -> tuple[Tensor, Tensor | None]:
    """Launch `reference.norm` as a kernel, and offer it to the next matmul as a prologue if that can compute it."""
    batch, tokens, width = x.shape
    if merge is not None:
        tokens, width = math.prod(cdiv(side, 2) for side in merge), 4 * width
    output = allocate_norm_output((batch, tokens, width), norm, quantizer, dtype)
    plan = select_plan(NormalizationProblem(batch * tokens, width, describe_output(quantizer)))
    launch(
        "norm" if merge is None else "merge_norm",
        _norm_kernel,
        plan,
        cdiv(batch * tokens, plan.tile.block_m),
        LaunchCost(x.nbytes + output.tensor.nbytes),
        x=x.contiguous(),
        output=output,
        grid=merge and _MergeGrid(RuntimeInt(merge[0]), RuntimeInt(merge[1]), make_divisor(cdiv(merge[1], 2))),
        row_count=RuntimeInt(batch * tokens),
        reverse_order=toggle_tile_order(),
        tokens=make_divisor(tokens),
        WIDTH=width,
    )
    if merge is None and quantizer is not None and not quantizer.group and x.is_contiguous():
        offer_fusion(NormPrologue(x, output))
    return output.tensor, output.extents
