"""Attention in Gluon, for a relative softmax without a bias.

Triton waits for each int8 `wgmma` right after issuing it, and outside loops it loads operands through registers.
This kernel copies q, k and v to shared memory with `cp.async`, which unlike TMA can load the rows of k in the order of
`get_key_slots`. Several programs share an SM, so that the exponentials of one overlap the MMAs of another.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from spq_kernels.gpu.attention_indexing import (
    get_head_pointers,
    get_key_slots,
    get_program_coordinates,
    get_value_pointers,
    map_slots_to_rows,
)
from spq_kernels.gpu.dialects import arange, match_layout
from spq_kernels.gpu.primitives import wait_for_previous_grid
from spq_kernels.gpu.softmax import (
    MAGIC_BITS,
    MASKED_SCORE_BITS,
    compute_exponentials,
    compute_row_terms,
    get_weight_gain,
    load_scales,
    quantize_weights,
    reduce_to_8_columns,
    store_output,
)
from spq_kernels.gpu.tensor_cores import (
    allocate_tiles,
    copy_async,
    get_copy_layout,
    get_operand_layout,
    make_accumulator,
    start_mma,
    wait_for_copies,
    wait_for_mmas,
)


@gluon.jit
def _get_row_pointers(
    source: gl.tensor, params: gl.tuple, coords: gl.tuple, slots: gl.tensor, LAYOUT: gl.constexpr
) -> gl.tensor:
    """Return pointers to one head of q or k. Slots outside the sequence are clamped to the nearest token."""
    rows, _, _ = map_slots_to_rows(params, coords, slots)
    return gl.set_auto_layout(get_head_pointers(source, None, rows, None, coords, params.shape), LAYOUT)


@gluon.jit
def _copy_queries(params: gl.tuple, coords: gl.tuple, query_offset: gl.tensor, tile: gl.tuple) -> Any:
    """Start copying the program's queries to shared memory, from which `wgmma` reads its first operand."""
    LAYOUT: gl.constexpr = get_copy_layout(tile.num_warps, params.shape.head_dim)
    buffers = allocate_tiles(tile.subtile_count, tile.block_m, params.shape.head_dim)
    for i in gl.static_range(tile.subtile_count):
        slots = query_offset + i * tile.block_m + arange(tile.block_m)
        copy_async(buffers.index(i), _get_row_pointers(params.q.codes, params, coords, slots, LAYOUT))
    return buffers


@gluon.jit
def _load_queries(params: gl.tuple, coords: gl.tuple, query_offset: gl.tensor, tile: gl.tuple) -> gl.tensor:
    """Load queries into registers for `mma.sync`. On sm_86 this leaves shared memory for k and v of three programs."""
    LAYOUT: gl.constexpr = get_operand_layout(False, tile.num_warps, 8)
    return gl.load(_get_row_pointers(params.q.codes, params, coords, query_offset + arange(tile.block_m), LAYOUT))


@gluon.jit
def _copy_keys(buffer: gl.shared_memory_descriptor, params: gl.tuple, coords: gl.tuple, start: gl.tensor) -> None:
    slots = get_key_slots(params, arange(buffer.shape[0])) + (-coords.key_offset + start)
    copy_async(
        buffer,
        _get_row_pointers(params.k.codes, params, coords, slots, get_copy_layout(gl.num_warps(), buffer.shape[1])),
    )


@gluon.jit
def _copy_values(buffer: gl.shared_memory_descriptor, params: gl.tuple, coords: gl.tuple, start: gl.tensor) -> None:
    slots, channels = arange(buffer.shape[1])[None, :], arange(buffer.shape[0])[:, None]
    pointers, mask = get_value_pointers(params, coords, slots + start, channels)
    copy_async(buffer, gl.set_auto_layout(pointers, get_copy_layout(gl.num_warps(), buffer.shape[1])), mask)


@gluon.jit
def _start_score_mma(queries: gl.tensor, keys: gl.shared_memory_descriptor, tile: gl.tuple) -> Any:
    """Start q @ k.T. `mma.sync` adds MAGIC_BITS through its accumulator; after `wgmma`, `_to_biased_floats` adds it."""
    return start_mma(queries, keys, make_accumulator(MAGIC_BITS, keys.shape[0], tile), tile, False)


@gluon.jit
def _to_biased_floats(scores: gl.tensor, tile: gl.tuple) -> gl.tensor:
    return (scores + MAGIC_BITS * tile.use_wgmma).to(gl.float32, bitcast=True)


@gluon.jit
def _mask_scores(scores: gl.tensor, params: gl.tuple, coords: gl.tuple, start: gl.tensor, tile: gl.tuple) -> gl.tensor:
    slots = get_key_slots(params, arange(scores.shape[1]))[None, :]
    # Bits 2 and 3 of a slot depend on the thread, and the other bits are constants. The opaque move stops the compiler
    # from hoisting their sum out of the loop, which would take one register for each column.
    base_slot = gl.inline_asm_elementwise(
        "mov.b32 $0, $1;", "=r,r", [(slots & 12) + start - coords.key_offset], gl.int32, True, 1
    )
    mask = (base_slot + (slots & ~12)).to(gl.uint32) < params.shape.seq_len
    if tile.is_resident:  # `start` is a constant, so this removes the test for all but the outermost columns
        mask |= ((slots & ~15) + start >= 16) & ((slots & ~15) + (start + 15) < params.shape.min_seq_len)
    return gl.where(mask, scores, MASKED_SCORE_BITS - MAGIC_BITS * tile.use_wgmma)


@gluon.jit
def _reduce_row_terms(partial_max: gl.tensor, scales: gl.tuple, tile: gl.tuple) -> gl.tuple:
    return compute_row_terms(_to_biased_floats(gl.max(partial_max, 1, keep_dims=True), tile), scales.slope)


@gluon.jit
def _compute_weights(
    params: gl.tuple, coords: gl.tuple, scales: gl.tuple, scores: gl.tensor, terms: gl.tuple, tile: gl.tuple
) -> gl.tuple:
    OPERAND_LAYOUT: gl.constexpr = get_operand_layout(tile.use_wgmma, tile.num_warps, params.shape.head_dim)
    exponentials = compute_exponentials(_to_biased_floats(scores, tile), scales.slope, terms)
    weights, levels = quantize_weights(
        params, coords, exponentials, get_weight_gain(params, scales, terms), OPERAND_LAYOUT
    )
    return weights, reduce_to_8_columns(levels, False)


@gluon.jit
def _store_tile(
    params: gl.tuple, coords: gl.tuple, scales: gl.tuple, acc: gl.tensor, level_sums: gl.tensor, query_offset: gl.tensor
) -> None:
    slots = query_offset + arange(acc.shape[0])[:, None]
    rows = coords.sequence * params.shape.query_count + slots, slots < params.shape.query_count
    store_output(params, coords, scales, acc, level_sums, rows, get_copy_layout(gl.num_warps(), params.shape.head_dim))


@gluon.jit
def _attend_in_one_pass(params: gl.tuple, coords: gl.tuple, query_offset: gl.tensor, tile: gl.tuple) -> None:
    """Keep all of k and v in shared memory, and process `tile.subtile_count` query tiles against them."""
    KEY_BLOCKS: gl.constexpr = params.shape.key_blocks
    HEAD_DIM: gl.constexpr = params.shape.head_dim
    if tile.use_wgmma:
        query_tiles = _copy_queries(params, coords, query_offset, tile)
    keys, values = (), ()
    for i in gl.static_range(len(KEY_BLOCKS)):
        keys += (allocate_tiles(1, KEY_BLOCKS[i].size, HEAD_DIM).index(0),)
        values += (allocate_tiles(1, HEAD_DIM, KEY_BLOCKS[i].size).index(0),)
        _copy_keys(keys[i], params, coords, KEY_BLOCKS[i].start)
        _copy_values(values[i], params, coords, KEY_BLOCKS[i].start)
    async_copy.commit_group()
    scales = load_scales(params, coords)
    wait_for_copies(0, tile)

    for subtile in range(
        gl.minimum(tile.subtile_count, gl.cdiv(-query_offset + params.shape.query_count, tile.block_m))
    ):
        subtile_offset, pending, scores = query_offset + subtile * tile.block_m, (), ()
        queries = query_tiles.index(subtile) if tile.use_wgmma else _load_queries(params, coords, subtile_offset, tile)
        for i in gl.static_range(len(KEY_BLOCKS)):
            pending += (_start_score_mma(queries, keys[i], tile),)
        raw_scores, partial_max = wait_for_mmas(pending, tile), make_accumulator(-(2**31), 8, tile)
        for i in gl.static_range(len(KEY_BLOCKS)):
            scores += (
                raw_scores[i]
                if KEY_BLOCKS[i].is_full
                else _mask_scores(raw_scores[i], params, coords, KEY_BLOCKS[i].start, tile),
            )
            partial_max = gl.maximum(partial_max, match_layout(reduce_to_8_columns(scores[i], True), partial_max))
        terms = _reduce_row_terms(partial_max, scales, tile)
        acc, level_sums = make_accumulator(0, HEAD_DIM, tile), make_accumulator(0, 8, tile)
        for i in gl.static_range(len(KEY_BLOCKS)):
            codes, partial_sums = _compute_weights(params, coords, scales, scores[i], terms, tile)
            acc, level_sums = (
                start_mma(codes, values[i], acc, tile, i > 0),
                level_sums + match_layout(partial_sums, level_sums),
            )
        _store_tile(params, coords, scales, wait_for_mmas((acc,), tile)[0], level_sums, subtile_offset)


@gluon.jit
def _prefetch_step(
    params: gl.tuple, coords: gl.tuple, ring_buffers: gl.tuple, step: gl.tensor, IS_SECOND_PASS: gl.constexpr
) -> None:
    """Start the copies for `step` of `_attend_in_two_passes`. IS_SECOND_PASS omits the run-time check of the pass."""
    keys, values = ring_buffers
    BLOCK_N: gl.constexpr = keys.shape[1]
    block = step - params.shape.slot_count // BLOCK_N  # block index in the second pass; negative in the first
    _copy_keys(keys.index(step % keys.shape[0]), params, coords, gl.abs(block + 1) * BLOCK_N)
    if IS_SECOND_PASS or block >= 0:
        _copy_values(values.index(step % keys.shape[0]), params, coords, block * BLOCK_N)
    async_copy.commit_group()


@gluon.jit
def _mask_edge_block(
    scores: gl.tensor, params: gl.tuple, coords: gl.tuple, block: gl.tensor, tile: gl.tuple
) -> gl.tensor:
    if (block == 0) | (block >= params.shape.seq_len // tile.subtile_n):
        # An instruction with side effects keeps this a branch. A select would cost two instructions per score.
        start = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [block * tile.subtile_n], gl.int32, False, 1)
        scores = _mask_scores(scores, params, coords, start, tile)
    return scores


@gluon.jit
def _attend_in_two_passes(params: gl.tuple, coords: gl.tuple, query_offset: gl.tensor, tile: gl.tuple) -> None:
    """Stream blocks of `tile.subtile_n` keys through a ring buffer: in reverse for the row maxima, then in order.

    Each step of the second pass issues two MMAs together: weights @ v for its block, and the scores of the next block.
    """
    HEAD_DIM: gl.constexpr = params.shape.head_dim
    STAGES: gl.constexpr = tile.num_stages
    block_count = params.shape.slot_count // tile.subtile_n  # more than STAGES, since there are over 256 slots
    queries = (
        _copy_queries(params, coords, query_offset, tile).index(0)
        if tile.use_wgmma
        else _load_queries(params, coords, query_offset, tile)
    )
    keys, values = allocate_tiles(STAGES, tile.subtile_n, HEAD_DIM), allocate_tiles(STAGES, HEAD_DIM, tile.subtile_n)
    for step in gl.static_range(STAGES - 1):
        _copy_keys(keys.index(step), params, coords, (block_count - 1 - step) * tile.subtile_n)
        async_copy.commit_group()
    scales = load_scales(params, coords)

    scores, partial_max = make_accumulator(0, tile.subtile_n, tile), make_accumulator(-(2**31), 8, tile)
    # num_programs(1) is 1. A run-time bound keeps the loops from being unrolled.
    for step in range(block_count * gl.num_programs(1)):
        wait_for_copies(STAGES - 2, tile)  # after this barrier, no warp reads the previous step's stage
        pending = _start_score_mma(queries, keys.index(step % STAGES), tile)
        _prefetch_step(params, coords, (keys, values), step + STAGES - 1, False)
        scores = _mask_edge_block(wait_for_mmas((pending,), tile)[0], params, coords, -step + (block_count - 1), tile)
        partial_max = gl.maximum(partial_max, match_layout(reduce_to_8_columns(scores, True), partial_max))
    terms = _reduce_row_terms(partial_max, scales, tile)

    acc, level_sums = make_accumulator(0, HEAD_DIM, tile), make_accumulator(0, 8, tile)
    for step in range(block_count, 2 * block_count * gl.num_programs(1)):
        weights, partial_sums = _compute_weights(params, coords, scales, scores, terms, tile)
        level_sums += match_layout(partial_sums, level_sums)
        wait_for_copies(STAGES - 2, tile)
        pending_acc = start_mma(weights, values.index(step % STAGES), acc, tile)
        pending = _start_score_mma(queries, keys.index(step % STAGES), tile)
        _prefetch_step(params, coords, (keys, values), step + STAGES - 1, True)
        acc, scores = wait_for_mmas((pending_acc, pending), tile)
        scores = _mask_edge_block(scores, params, coords, step - block_count + 1, tile)
    wait_for_copies(0, tile)  # the compiler reuses the ring buffers' shared memory for the store
    # Reload the scales: keeping them live across the loops causes register spills.
    _store_tile(params, coords, load_scales(params, coords), acc, level_sums, query_offset)


@gluon.jit
def gluon_attention_kernel(params: gl.tuple, reverse_order: gl.tensor, tile: gl.tuple, DEPENDENT: gl.constexpr) -> None:
    coords, program = get_program_coordinates(params, reverse_order)
    query_offset = program * (tile.block_m * tile.subtile_count)
    wait_for_previous_grid(DEPENDENT)
    if tile.is_resident:
        _attend_in_one_pass(params, coords, query_offset, tile)
    else:
        _attend_in_two_passes(params, coords, query_offset, tile)
