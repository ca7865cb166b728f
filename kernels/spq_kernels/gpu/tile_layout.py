"""A matmul tile's coordinates, and the permutations that let it store directly from registers.

An MMA gives each thread 2 of every 8 columns, which Triton regroups through shared memory before a store. If
`tile.store_vector_width` is positive, the weight's rows are loaded in a permuted order that makes a thread's columns
adjacent instead. Every permutation here then only renames registers. Under another MMA layout the permutations would
be slower, but still correct.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from spq_kernels.gpu.division import Divisor, divide, make_divisor
from spq_kernels.gpu.primitives import get_tile_rows
from spq_kernels.gpu.rounding import evaluate_scale, store_encoded
from spq_kernels.plans.plan import Plan


class MatmulShape(NamedTuple):
    """A matmul's sizes. All but `tokens` are compile-time constants."""

    tokens: Divisor  # rows per image
    has_short_images: bool  # whether a tile may span more than two images
    n: int  # output columns per section
    sections: int  # 3 for q, k and v; otherwise 1
    k_bytes: int  # bytes per weight row
    bits: int  # MMA operand width, 4 or 8
    ragged: bool  # whether `n` is not a multiple of the tile's `block_n`


def make_matmul_shape(token_count: int, n: int, sections: int, k_bytes: int, plan: Plan) -> MatmulShape:
    """Return the `MatmulShape` for images of `token_count` rows under `plan`."""
    has_short_images, is_ragged = plan.tile.block_m > token_count + 1, n % plan.tile.block_n != 0
    return MatmulShape(make_divisor(token_count), has_short_images, n, sections, k_bytes, plan.mma_bits, is_ragged)


class TileCoordinates(NamedTuple):
    """A tile's position in the output."""

    row_indices: Any  # [block_m, 1], clamped to the last row
    row_mask: Any  # [block_m, 1], false for rows from `row_count` on
    tile_m: Any  # tile index along M
    section: Any
    column_offset: Any  # first column, within the section
    row_count: Any  # M of the whole matmul
    smem: Any  # shared-memory output buffers, [section][subtile], preloaded with any residual; or empty


@triton.jit
def get_tile_coordinates(index: tl.tensor, row_count: tl.tensor, tile: tl.tuple, shape: tl.tuple) -> tl.tuple:
    """Map a program index to its tile. N varies fastest within a group, so that the group reads x from DRAM once."""
    BLOCK_N: tl.constexpr = tile.subtile_count * tile.subtile_n
    NUM_TILES_N: tl.constexpr = (shape.n + BLOCK_N - 1) // BLOCK_N
    TILES_PER_GROUP: tl.constexpr = NUM_TILES_N * shape.sections // tile.n_group_count
    tile_m, tile_n = index // TILES_PER_GROUP, index % TILES_PER_GROUP
    if tile.n_group_count > 1:
        num_tiles_m = (row_count + (tile.block_m - 1)) // tile.block_m
        tile_m, tile_n = tile_m % num_tiles_m, tile_m // num_tiles_m * TILES_PER_GROUP + tile_n
    rows, row_mask = get_tile_rows(tile_m, row_count, tile.block_m)
    return TileCoordinates(rows, row_mask, tile_m, tile_n // NUM_TILES_N, tile_n % NUM_TILES_N * BLOCK_N, row_count, ())


@triton.jit
def evaluate_tile_scale(scale: tl.tuple, coords: tl.tuple, shape: tl.tuple, POWER: tl.constexpr = 1) -> tl.tensor:
    """Return each row's scale, or its inverse if POWER is -1.

    For a tile that spans at most two images, a per-image scale is evaluated as only two scalars.
    """
    BLOCK_M: tl.constexpr = coords.row_indices.shape[0]
    if scale.degree == 0 or scale.per_token or shape.has_short_images:
        value = evaluate_scale(scale, coords.row_indices, shape.tokens)
        return value if POWER == 1 else 1 / value
    else:
        last_row = tl.minimum(coords.tile_m * BLOCK_M + BLOCK_M, coords.row_count) - 1
        first_scale, last_scale = (
            evaluate_scale(scale, coords.tile_m * BLOCK_M, shape.tokens),
            evaluate_scale(scale, last_row, shape.tokens),
        )
        if POWER != 1:
            first_scale, last_scale = 1 / first_scale, 1 / last_scale
        return tl.where(
            coords.row_indices < divide(last_row, shape.tokens) * shape.tokens.size, first_scale, last_scale
        )


@triton.jit
def get_weight_rows(tile: tl.tuple) -> tl.tensor:
    """Return the weight row that each accumulator column of a subtile holds, shape [1, subtile_n]."""
    column = tl.arange(0, tile.subtile_n)[None, :]
    if tile.store_vector_width > 0:
        SPAN: tl.constexpr = 4 * tile.store_vector_width
        column = column // SPAN * SPAN + column % 8 // 2 * tile.store_vector_width + column % SPAN // 8 * 2 + column % 2
    return column


@triton.jit
def swap_columns(x: tl.tensor, OUTER: tl.constexpr, INNER: tl.constexpr) -> tl.tensor:
    """View the column pairs of x as OUTER x INNER matrices, and transpose each matrix."""
    parts = tl.reshape(x, [x.shape[0], x.shape[1] // (2 * OUTER * INNER), OUTER, INNER, 2])
    return tl.reshape(tl.permute(parts, (0, 1, 3, 2, 4)), x.shape)


@triton.jit
def to_natural_order(x: tl.tensor, tile: tl.tuple) -> tl.tensor:
    """Undo the column permutation of `get_weight_rows`."""
    return swap_columns(x, tile.store_vector_width // 2, 4) if tile.store_vector_width > 0 else x


@triton.jit
def to_permuted_order(x: tl.tensor, tile: tl.tuple) -> tl.tensor:
    """Apply the column permutation of `get_weight_rows`."""
    return swap_columns(x, 4, tile.store_vector_width // 2) if tile.store_vector_width > 0 else x


@triton.jit
def scale_accumulators(acc: tl.tuple, input_scale: tl.tensor, tile: tl.tuple) -> tl.tuple:
    """Convert int32 accumulators to fp32, multiply by `input_scale`, and restore the natural column order.

    Scaling before the permutation makes Triton keep the MMA layout.
    """
    subtiles = ()
    for i in tl.static_range(len(acc)):
        subtiles += (to_natural_order(acc[i].to(tl.float32) * input_scale, tile),)
    return subtiles


@triton.jit
def _swap_rows(x: tl.tensor, OUTER: tl.constexpr, INNER: tl.constexpr) -> tl.tensor:
    """View the 8-row blocks of x as OUTER x INNER matrices, and transpose each matrix."""
    parts = tl.reshape(x, [x.shape[0] // (8 * OUTER * INNER), OUTER, INNER, 8, x.shape[1]])
    return tl.reshape(tl.permute(parts, (0, 2, 1, 3, 4)), x.shape)


@triton.jit
def get_memory_rows(coords: tl.tuple, tile: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """Return the tile's row indices and row mask, permuted as by `to_memory_order`.

    An MMA assigns rows to warps in blocks of 16, and a store in blocks of 8.
    """
    if tile.store_vector_width > 0:
        row = tl.arange(0, tile.block_m)[:, None]
        SPAN: tl.constexpr = 16 * tile.num_warps
        row = (
            coords.tile_m * tile.block_m
            + row // SPAN * SPAN
            + row // 8 % tile.num_warps * 16
            + row % SPAN // (SPAN // 2) * 8
            + row % 8
        )
        return tl.minimum(row, coords.row_count - 1), row < coords.row_count
    else:
        return coords.row_indices, coords.row_mask


@triton.jit
def to_memory_order(x: tl.tensor, tile: tl.tuple) -> tl.tensor:
    """Permute rows from the MMA's distribution over warps to that of loads and stores."""
    return _swap_rows(x, tile.num_warps, 2) if tile.store_vector_width > 0 else x


@triton.jit
def to_mma_order(x: tl.tensor, tile: tl.tuple) -> tl.tensor:
    """Undo `to_memory_order`."""
    return _swap_rows(x, 2, tile.num_warps) if tile.store_vector_width > 0 else x


@triton.jit
def stage_subtile(coords: tl.tuple, section: tl.constexpr, subtile: tl.constexpr, values: tl.tensor) -> None:
    """Write `values` to the subtile's shared-memory output buffer, which TMA later stores."""
    coords.smem[section][subtile].store(values.to(coords.smem[section][subtile].dtype))


@triton.jit
def store_subtile(
    out: tl.tensor,
    encoded: tl.tuple,
    quantizer: tl.tuple,
    coords: tl.tuple,
    subtile: tl.constexpr,
    shape: tl.tuple,
    tile: tl.tuple,
    GATE_FACTOR: tl.constexpr = 1,
) -> None:
    """Store the result of `encode_tile`. GATE_FACTOR is 2 for a gated activation, which halves the columns."""
    if len(coords.smem) > 0:
        stage_subtile(coords, 0, subtile, encoded[0])
    else:
        WIDTH: tl.constexpr = shape.n // GATE_FACTOR
        ordered, column_offset = (), (coords.column_offset + subtile * tile.subtile_n) // GATE_FACTOR
        for i in tl.static_range(len(encoded)):
            ordered += (to_memory_order(encoded[i], tile),)
        column_end: tl.constexpr = WIDTH if shape.ragged else None
        store_encoded(
            out,
            ordered,
            quantizer,
            get_memory_rows(coords, tile),
            column_offset,
            column_end,
            WIDTH,
            tile.store_vector_width // GATE_FACTOR,
        )
