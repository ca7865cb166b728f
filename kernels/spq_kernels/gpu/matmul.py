"""The tiled integer matmul kernel. Every epilogue shares its K loop."""

import triton
import triton.language as tl

from spq_kernels.gpu.epilogues import evaluate_inverse_output_scale
from spq_kernels.gpu.packing import dot_packed, get_accumulator_shift, get_packed_width
from spq_kernels.gpu.primitives import INTERPRETED, get_program_index, is_present, load_columns, wait_for_previous_grid
from spq_kernels.gpu.tile_layout import (
    evaluate_tile_scale,
    get_tile_coordinates,
    get_weight_rows,
    scale_accumulators,
    to_permuted_order,
)


@triton.jit
def load_k_tile(
    pointers: tl.tensor, mask: tl.tensor, k_offsets: tl.tensor, k: tl.tensor, K: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tensor:
    """Load bytes `k + k_offsets` of each row as int8, with zeros past K."""
    if K % BLOCK_K != 0:
        mask = (k_offsets < K - k) & mask if is_present(mask) else k_offsets < K - k
    return (tl.load(pointers + k, mask, 0) if is_present(mask) else tl.load(pointers + k)).to(tl.int8, bitcast=True)


@triton.jit
def _accumulate_groups(
    a: tl.tensor, b: tl.tensor, acc: tl.tensor, multipliers: tl.tensor, GROUP: tl.constexpr, BITS: tl.constexpr
) -> tl.tensor:
    """Accumulate 64 channels (one or two groups), scaling group i by byte i of `multipliers`."""
    for i in tl.static_range(64 // GROUP):
        group_codes = a if GROUP == 64 else tl.where(tl.arange(0, 32)[None, :] // 16 == i, a, 0)
        acc += (multipliers >> 8 * i & 255) * (
            dot_packed(group_codes, b, tl.zeros_like(acc), BITS) >> get_accumulator_shift(BITS)
        )
    return acc


@triton.jit
def load_subtile_vector(
    vector: tl.tensor, coords: tl.tuple, subtile: tl.constexpr, tile: tl.tuple, shape: tl.tuple
) -> tl.tensor:
    """Load [1, subtile_n] of a per-column vector, in the accumulator's column order."""
    column_offset = coords.section * shape.n + coords.column_offset + subtile * tile.subtile_n
    return to_permuted_order(
        load_columns(vector, column_offset, tile.subtile_n, shape.sections * shape.n, shape.ragged), tile
    )


@triton.jit
def get_weight_pointers(
    weight: tl.tuple, coords: tl.tuple, subtile: tl.constexpr, k_offsets: tl.tensor, tile: tl.tuple, shape: tl.tuple
) -> tl.tensor:
    """Return pointers to bytes `k_offsets` of a subtile's weights, shape [len(k_offsets), subtile_n]."""
    columns = coords.section * shape.n + coords.column_offset + subtile * tile.subtile_n + get_weight_rows(tile)
    if shape.ragged:
        columns = tl.minimum(columns, shape.sections * shape.n - 1)
    return weight.codes + columns * shape.k_bytes + k_offsets[:, None]


@triton.jit
def init_accumulators(x: tl.tuple, weight: tl.tuple, coords: tl.tuple, tile: tl.tuple, shape: tl.tuple) -> tl.tuple:
    """Return one int32 accumulator per subtile, initialized with the zero-point correction to save an addition.

    A packed weight gets one more accumulator, of 8 columns, for the row sums of x that `weight.offset` multiplies.
    """
    SHIFT: tl.constexpr = get_accumulator_shift(shape.bits) if is_present(weight.offset) and x.group == 0 else 0
    acc = ()
    for i in tl.static_range(tile.subtile_count):
        initial = load_subtile_vector(weight.correction, coords, i, tile, shape) * (SHIFT == 0)
        acc += (tl.broadcast_to(initial, [tile.block_m, tile.subtile_n]),)
    return acc + (tl.zeros([tile.block_m, 8], tl.int32),) if is_present(weight.offset) else acc


@triton.jit
def _accumulate_k_step(
    acc: tl.tuple, a: tl.tensor, weights: tl.tuple, multipliers: tl.tensor, x: tl.tuple, shape: tl.tuple
) -> tl.tuple:
    """Accumulate one K step. `a` holds the codes of x, and `weights` the weight codes of each subtile.

    An extra, last accumulator gets the row sums of x, from a dot with packed ones (0x11).
    """
    updated = ()
    for i in tl.static_range(len(acc)):
        b = weights[i] if i < len(weights) else tl.full([a.shape[1], 8], 0x11, tl.int8)
        if x.group > 0:
            updated += (_accumulate_groups(a, b, acc[i], multipliers, x.group, shape.bits),)
        elif len(acc) > len(weights):
            updated += (dot_packed(a, b, acc[i], shape.bits),)
        else:
            updated += (tl.dot(a, b, acc[i], out_dtype=tl.int32),)
    return updated


@triton.jit
def finalize_accumulators(
    acc: tl.tuple, x: tl.tuple, weight: tl.tuple, coords: tl.tuple, tile: tl.tuple, shape: tl.tuple
) -> tl.tuple:
    """Return the exact int32 result [block_m, subtile_n] of each subtile, with columns in `get_weight_rows` order."""
    SHIFT: tl.constexpr = get_accumulator_shift(shape.bits) if is_present(weight.offset) and x.group == 0 else 0
    finalized = ()
    for i in tl.static_range(tile.subtile_count):
        subtile = acc[i]
        if SHIFT != 0:
            subtile = (subtile >> SHIFT) + load_subtile_vector(weight.correction, coords, i, tile, shape)
        if is_present(weight.offset):
            row_sums = tl.max(acc[tile.subtile_count], 1, keep_dims=True) >> SHIFT
            subtile += row_sums * load_subtile_vector(weight.offset, coords, i, tile, shape)
        finalized += (subtile,)
    return finalized


@triton.jit
def _run_k_loop(x: tl.tuple, weight: tl.tuple, coords: tl.tuple, tile: tl.tuple, shape: tl.tuple) -> tl.tuple:
    """Accumulate over K. Both operands are K-major, the only layout that int8 tensor cores read untransposed."""
    K: tl.constexpr = shape.k_bytes
    DOT_K: tl.constexpr = 32 if x.group > 0 else tile.block_k  # bytes along K per dot
    PITCH: tl.constexpr = get_packed_width(2 * K, x.group)
    tl.static_assert(x.group == 0 or tile.block_k <= 2 * x.group)
    # Mask out-of-range rows, because clamped loads contend for one address. Up to 16 rows, clamping is cheaper.
    rows = (
        coords.row_indices if tile.block_m <= 16 else coords.tile_m * tile.block_m + tl.arange(0, tile.block_m)[:, None]
    )
    row_pointers, mask = x.codes + rows.to(tl.int64) * PITCH, None if tile.block_m <= 16 else coords.row_mask
    k_offsets, acc, pointers = tl.arange(0, DOT_K), init_accumulators(x, weight, coords, tile, shape), ()
    for i in tl.static_range(tile.subtile_count):
        pointers += (get_weight_pointers(weight, coords, i, k_offsets, tile, shape),)

    # num_programs(1) is 1. A run-time bound keeps ptxas from unrolling short loops, which costs registers.
    for k in range(0, K if INTERPRETED else K * tl.num_programs(1), tile.block_k):
        if x.group > 0:  # each int32 word holds four group multipliers
            words = (x.codes + coords.row_indices.to(tl.int64) * PITCH + K).to(tl.pointer_type(tl.int32))
            multipliers = tl.load(words + k // (2 * x.group)) >> 8 * (2 * k // x.group % 4)
        for k_substep in tl.static_range(0, tile.block_k, DOT_K):
            a, weights = (
                load_k_tile(
                    row_pointers + k_offsets[None, :], mask, k_offsets[None, :], k + k_substep, K, tile.block_k
                ),
                (),
            )
            for i in tl.static_range(tile.subtile_count):
                weights += (load_k_tile(pointers[i], None, k_offsets[:, None], k + k_substep, K, tile.block_k),)
            acc = _accumulate_k_step(
                acc, a, weights, multipliers >> 16 * k_substep // x.group if x.group > 0 else None, x, shape
            )
    return finalize_accumulators(acc, x, weight, coords, tile, shape)


@triton.jit
def _prefetch_weights(weight: tl.tuple, coords: tl.tuple, tile: tl.tuple, shape: tl.tuple) -> None:
    """Prefetch the tile's weights into L2 while the previous kernel finishes. Only tiles with `tile_m == 0` do so."""
    LINE_COUNT: tl.constexpr = 32 * tile.num_warps  # 128-byte cache lines, one per thread
    if coords.tile_m == 0:
        first_byte = (coords.section * shape.n + coords.column_offset) * shape.k_bytes
        end_byte = tl.minimum(
            first_byte + tile.subtile_count * tile.subtile_n * shape.k_bytes, shape.sections * shape.n * shape.k_bytes
        )
        for byte_offset in range(first_byte, end_byte, 128 * LINE_COUNT):
            line_addresses = (weight.codes + tl.minimum(byte_offset + 128 * tl.arange(0, LINE_COUNT), end_byte - 1)).to(
                tl.int64, bitcast=True
            )
            tl.inline_asm_elementwise(
                "prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [line_addresses], tl.int32, False, 1
            )


@triton.jit
def _split_subtiles(subtiles: tl.tuple) -> tl.tuple:
    halves = ()
    for i in tl.static_range(len(subtiles)):
        stacked = tl.reshape(subtiles[i], [subtiles[i].shape[0], 2, subtiles[i].shape[1] // 2])
        left, right = tl.split(tl.permute(stacked, (0, 2, 1)))
        halves += (left, right)
    return halves


@triton.jit
def matmul_kernel(
    x: tl.tuple,
    weight: tl.tuple,
    output: tl.tuple,
    row_count: tl.tensor,
    reverse_order: tl.tensor,
    shape: tl.tuple,
    tile: tl.tuple,
    epilogue_tile: tl.tuple,
    EPILOGUE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Compute one output tile of `x @ weight.T` and pass it to EPILOGUE.

    `epilogue_tile` is `tile`, or `tile` with each subtile split in two to save registers.
    """
    coords = get_tile_coordinates(get_program_index(reverse_order), row_count, tile, shape)
    if DEPENDENT and not INTERPRETED:
        _prefetch_weights(weight, coords, tile, shape)
    wait_for_previous_grid(DEPENDENT)
    # Loading the scales before the K loop hides their latency. Large tiles lack the registers, and load them after.
    LOAD_SCALES_LATE: tl.constexpr = (
        tile.store_vector_width > 0 and tile.block_m * tile.subtile_count * tile.subtile_n > 64 * 32 * tile.num_warps
    )
    if x.scale.per_token or not LOAD_SCALES_LATE:
        input_scale = evaluate_tile_scale(x.scale, coords, shape)
    if not LOAD_SCALES_LATE:
        inverse_scale = evaluate_inverse_output_scale(output.quantizers, coords, shape)
    acc = _run_k_loop(x, weight, coords, tile, shape)
    if LOAD_SCALES_LATE:
        inverse_scale = evaluate_inverse_output_scale(output.quantizers, coords, shape)
        if not x.scale.per_token:
            input_scale = evaluate_tile_scale(x.scale, coords, shape)
    subtiles = scale_accumulators(acc, input_scale, tile)
    if epilogue_tile.subtile_count != tile.subtile_count:
        subtiles = _split_subtiles(subtiles)
    EPILOGUE(subtiles, inverse_scale, weight, output, coords, shape, epilogue_tile)
