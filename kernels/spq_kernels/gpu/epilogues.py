"""Matmul epilogues, which turn accumulators into stored outputs. All of them take the same arguments:

acc            fp32 [block_m, subtile_n] per subtile, already multiplied by the input's scale
inverse_scale  1 / the output's scale, from `evaluate_inverse_output_scale`
weight         the `Weight`, for its scale and bias
output         a `QkvOutput`, `ActivationOutput` or `ResidualOutput`
coords         the `TileCoordinates`
shape          the `MatmulShape`
tile           the `TileConfig`

Each epilogue computes all of its subtiles before it stores any, because the compiler moves no load above a store.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from spq_kernels.gpu.activations import apply_activation, apply_hadamard
from spq_kernels.gpu.dialects import arange, get_layout, match_layout
from spq_kernels.gpu.division import divide_with_remainder
from spq_kernels.gpu.normalization import store_normalized
from spq_kernels.gpu.primitives import is_loaded, is_present, load_columns, split_pairs, store_channel_major
from spq_kernels.gpu.rounding import encode_tile
from spq_kernels.gpu.tile_layout import (
    evaluate_tile_scale,
    get_memory_rows,
    get_weight_rows,
    stage_subtile,
    store_subtile,
    to_memory_order,
    to_mma_order,
    to_natural_order,
    to_permuted_order,
)
from spq_kernels.runtime.arguments import KernelScale


class QkvOutput(NamedTuple):
    quantizers: Any  # for q, k and v; their scales have the same degree and shape
    tensors: Any
    pitch: Any  # row pitch of v if it is channel-major, or None
    rope: Any
    rope_width: int
    norm: Any  # the `HeadNorm` of q and k, or None


class ActivationOutput(NamedTuple):
    quantizers: Any
    tensor: Any
    activation: Any


class ResidualOutput(NamedTuple):
    quantizers: Any  # (None,): the norm has its own quantizer, evaluated late to save registers
    tensor: Any
    residual: Any
    residual_tokens: Any  # the residual's rows per image if it has more than the output, or None
    normalized: Any  # the `NormOutput` of a fused norm, which needs whole rows in a tile; or None


@triton.jit
def evaluate_inverse_output_scale(quantizers: tl.tuple, coords: tl.tuple, shape: tl.tuple) -> tl.tensor:
    """Return 1 / the output scale of the tile's section, or 1 for a float output."""
    if is_present(quantizers[0]):
        coefficients, ranges = quantizers[0].scale.coefficients, quantizers[0].scale.ranges
        # Selecting pointers, not values, saves registers in the K loop.
        for section in tl.static_range(1, len(quantizers)):
            coefficients = tl.where(coords.section == section, quantizers[section].scale.coefficients, coefficients)
            ranges = tl.where(coords.section == section, quantizers[section].scale.ranges, ranges)
        SCALE_FORMAT: tl.constexpr = quantizers[0].scale.degree, quantizers[0].scale.per_token
        return evaluate_tile_scale(
            KernelScale(coefficients, ranges, SCALE_FORMAT[0], SCALE_FORMAT[1]), coords, shape, -1
        )
    else:
        return 1.0


@triton.jit
def dequantize(
    acc: tl.tensor, weight: tl.tuple, column_offset: tl.tensor, N: tl.constexpr, RAGGED: tl.constexpr
) -> tl.tensor:
    """Return `acc * weight.scale + weight.bias`, with zeros from column N on."""
    weight_scale = load_columns(weight.scale, column_offset, acc.shape[1], N, RAGGED)
    return acc * weight_scale + load_columns(weight.bias, column_offset, acc.shape[1], N, RAGGED)


@triton.jit
def _normalize_heads(subtiles: tl.tuple, norm: tl.tuple, column_offset: tl.tensor, shape: tl.tuple) -> tl.tuple:
    """Apply RMSNorm to each head. Either a subtile holds whole heads, or a head spans whole subtiles."""
    ROWS: tl.constexpr = subtiles[0].shape[0]
    COLUMNS: tl.constexpr = subtiles[0].shape[1]
    SUBTILES_PER_HEAD: tl.constexpr = (norm.width + COLUMNS - 1) // COLUMNS
    HEAD_COLUMNS: tl.constexpr = norm.width // SUBTILES_PER_HEAD
    normed = ()
    for head in tl.static_range(0, len(subtiles), SUBTILES_PER_HEAD):
        squares = subtiles[head] * subtiles[head]
        for i in tl.static_range(head + 1, head + SUBTILES_PER_HEAD):
            squares += subtiles[i] * subtiles[i]
        sum_of_squares = tl.sum(tl.reshape(squares, [ROWS, COLUMNS // HEAD_COLUMNS, HEAD_COLUMNS]), 2, keep_dims=True)
        inverse_rms = tl.rsqrt(sum_of_squares * (1 / norm.width) + norm.eps)
        for i in tl.static_range(head, head + SUBTILES_PER_HEAD):
            heads = tl.reshape(subtiles[i], [ROWS, COLUMNS // HEAD_COLUMNS, HEAD_COLUMNS])
            y = match_layout(tl.reshape(heads * match_layout(inverse_rms, heads), [ROWS, COLUMNS]), subtiles[i])
            y *= load_columns(norm.gain, column_offset + i * COLUMNS, COLUMNS, 2 * shape.n, shape.ragged)
            normed += (y + load_columns(norm.shift, column_offset + i * COLUMNS, COLUMNS, 2 * shape.n, shape.ragged),)
    return normed


@triton.jit
def _load_rope(
    output: tl.tuple, coords: tl.tuple, column_offset: tl.tensor, tokens: tl.tuple, tile: tl.tuple
) -> tl.tensor:
    """Load a subtile of the rotary table.

    One load gives a thread 8 adjacent columns, so a `store_vector_width` of 16 takes two loads.
    """
    rows, _ = get_memory_rows(coords, tile)
    row_pointers = output.rope + divide_with_remainder(rows, tokens)[1] * output.rope_width
    if tile.store_vector_width == 16 and output.rope_width % 16 == 0:
        half_columns = tl.arange(0, tile.subtile_n // 2)[None, :]
        columns = tl.max_contiguous(
            tl.multiple_of((column_offset + half_columns + half_columns // 8 * 8) % output.rope_width, [1, 8]), [1, 8]
        )
        joined = tl.join(tl.load(row_pointers + columns), tl.load(row_pointers + columns + 8))
        vectors = tl.permute(tl.reshape(joined, [tile.block_m, tile.subtile_n // 16, 8, 2]), (0, 1, 3, 2))
        return to_mma_order(tl.reshape(vectors, [tile.block_m, tile.subtile_n]), tile)
    else:
        return to_mma_order(
            tl.load(row_pointers + (column_offset + arange(tile.subtile_n)[None, :]) % output.rope_width), tile
        )


@triton.jit
def _rotate_pairs(y: tl.tensor, rope: tl.tensor) -> tl.tensor:
    cos, sin = split_pairs(rope.to(tl.float32))
    even, odd = split_pairs(y)
    return tl.reshape(tl.join(even * cos - odd * sin, odd * cos + even * sin), y.shape)


@triton.jit
def _store_transposed(
    output: tl.tuple,
    v: tl.tensor,
    inverse_scale: tl.tensor,
    coords: tl.tuple,
    column_offset: tl.tensor,
    WIDTH: tl.constexpr,
    tile: tl.tuple,
) -> None:
    """Store v channel-major. Triton transposes best from the MMA column order, unless that would split a group."""
    GROUP: tl.constexpr = output.quantizers[2].group if is_present(output.quantizers[2]) else 0
    if 0 < GROUP and GROUP < 4 * tile.store_vector_width:  # noqa: SIM300
        channels = column_offset + tl.arange(0, v.shape[1])[None, :]
    else:
        v, channels = to_permuted_order(v, tile), column_offset + get_weight_rows(tile)
    codes = encode_tile(v, inverse_scale, output.quantizers[2])[0]
    store_channel_major(output.tensors[2], codes, coords.tile_m, channels, output.pitch, WIDTH)


@triton.jit
def qkv_epilogue(
    acc: tl.tuple,
    inverse_scale: tl.tensor,
    weight: tl.tuple,
    output: tl.tuple,
    coords: tl.tuple,
    shape: tl.tuple,
    tile: tl.tuple,
) -> None:
    """Dequantize, apply any head norm and rotary embedding to q and k, then quantize and store the tile's section."""
    WIDTH: tl.constexpr = shape.n
    COLUMNS: tl.constexpr = acc[0].shape[1]
    subtiles, column_offset = (), coords.section * WIDTH + coords.column_offset
    for i in tl.static_range(len(acc)):
        subtiles += (dequantize(acc[i], weight, column_offset + i * COLUMNS, 3 * WIDTH, shape.ragged),)
    if is_present(output.norm):  # noqa: SIM102
        if coords.section < 2:
            subtiles = _normalize_heads(subtiles, output.norm, column_offset, shape)
    for section in tl.static_range(3):
        if coords.section == section:
            for i in tl.static_range(len(acc)):
                y, column = subtiles[i], coords.column_offset + i * COLUMNS
                if is_present(output.rope) and section < 2:
                    y = _rotate_pairs(y, _load_rope(output, coords, column, shape.tokens, tile))
                if len(coords.smem) > 0:
                    stage_subtile(coords, section, i, encode_tile(y, inverse_scale, output.quantizers[section])[0])
                elif is_present(output.pitch) and section == 2:
                    _store_transposed(output, y, inverse_scale, coords, column, WIDTH, tile)
                else:
                    encoded = encode_tile(y, inverse_scale, output.quantizers[section])
                    store_subtile(output.tensors[section], encoded, None, coords, i, shape, tile)


@triton.jit
def activation_epilogue(
    acc: tl.tuple,
    inverse_scale: tl.tensor,
    weight: tl.tuple,
    output: tl.tuple,
    coords: tl.tuple,
    shape: tl.tuple,
    tile: tl.tuple,
) -> None:
    """Dequantize, apply the activation and any Hadamard transform, then quantize and store."""
    GATE_FACTOR: tl.constexpr = 2 if output.activation.gated else 1
    subtiles = ()
    for i in tl.static_range(len(acc)):
        column = coords.column_offset + i * acc[0].shape[1]
        y = dequantize(acc[i], weight, column, shape.n, shape.ragged)
        y = apply_activation(y, output.activation, column // GATE_FACTOR, shape.n // GATE_FACTOR, shape.ragged)
        if output.activation.mixed:  # the Hadamard transform commutes with any permutation of column index bits
            y = to_natural_order(apply_hadamard(to_permuted_order(y, tile), tile.num_warps), tile)
        subtiles += (encode_tile(y, inverse_scale, output.quantizers[0]),)
    for i in tl.static_range(len(acc)):
        store_subtile(output.tensor, subtiles[i], output.quantizers[0], coords, i, shape, tile, GATE_FACTOR)


@triton.jit
def load_residual(
    output: tl.tuple, coords: tl.tuple, subtile: tl.constexpr, shape: tl.tuple, tile: tl.tuple
) -> tl.tensor:
    """Load a subtile of the residual stream, in the accumulator's row order."""
    rows, _ = get_memory_rows(coords, tile)
    if is_present(output.residual_tokens):
        image, token = divide_with_remainder(rows, shape.tokens)
        rows = image * output.residual_tokens + token
    columns = coords.column_offset + subtile * tile.subtile_n + tl.arange(0, tile.subtile_n)[None, :]
    pointers = output.residual + rows.to(tl.int64) * shape.n + columns
    return to_mma_order(tl.load(pointers, columns < shape.n, 0) if shape.ragged else tl.load(pointers), tile)


@triton.jit
def residual_epilogue(
    acc: tl.tuple,
    inverse_scale: tl.tensor,
    weight: tl.tuple,
    output: tl.tuple,
    coords: tl.tuple,
    shape: tl.tuple,
    tile: tl.tuple,
) -> None:
    """Dequantize, add any residual and store the sum as fp16. With `output.normalized`, also store its norm."""
    N: tl.constexpr = shape.n
    COLUMNS: tl.constexpr = acc[0].shape[1]
    subtiles = ()
    for i in tl.static_range(len(acc)):
        y = dequantize(acc[i], weight, coords.column_offset + i * COLUMNS, N, shape.ragged)
        if is_present(output.residual) and len(coords.smem) > 0:
            y += coords.smem[0][i].load(get_layout(y))
        elif is_present(output.residual):
            y += output.residual if is_loaded(output.residual) else load_residual(output, coords, i, shape, tile)
        subtiles += (y.to(tl.float16),)
    for i in tl.static_range(len(acc)):
        store_subtile(output.tensor, (subtiles[i],), None, coords, i, shape, tile)
    if is_present(output.normalized):  # normalize the fp16 values, so that fused and unfused results agree
        ordered = ()
        for i in tl.static_range(len(acc)):
            ordered += (to_memory_order(subtiles[i], tile),)
        store_normalized(
            output.normalized, ordered, get_memory_rows(coords, tile), shape.tokens, N, tile.store_vector_width, False
        )
