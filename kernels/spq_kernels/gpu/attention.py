"""Fused int8 attention: the Triton kernel, and the launcher for both the Triton and Gluon kernels.

For a short sequence, all scores of a query stay in registers. A long sequence takes two passes, and the first computes
the row maxima. Online rescaling, as in FlashAttention, would round the weights against a running maximum, so the
result would depend on the image's index in its batch.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from spq_kernels import operands
from spq_kernels.gpu.attention_gluon import gluon_attention_kernel
from spq_kernels.gpu.attention_indexing import (
    KeyRange,
    get_key_slots,
    get_program_coordinates,
    load_head,
    load_keys,
    load_values,
    make_attention_shape,
    make_window_layout,
    map_slots_to_rows,
)
from spq_kernels.gpu.primitives import (
    INTERPRETED,
    gather_from_table,
    is_present,
    wait_for_previous_grid,
)
from spq_kernels.gpu.rounding import MAGIC, allocate_codes, get_pitch
from spq_kernels.gpu.softmax import (
    LOG2_E,
    MAGIC_BITS,
    MASKED_SCORE_BITS,
    AttentionParams,
    compute_exponentials,
    compute_row_terms,
    get_weight_gain,
    load_scales,
    quantize_weights,
    reduce_to_8_columns,
    store_output,
)
from spq_kernels.operands import MAX_HEAD_DIM, MAX_KEY_COUNT, Codes, Quantizer, Softmax, Windows, cdiv
from spq_kernels.plans.attention import GLUON, AttentionProblem
from spq_kernels.plans.cache import has_runtime_shapes
from spq_kernels.plans.plan import describe_output
from spq_kernels.runtime.launch import ALIGNMENT, LaunchCost
from spq_kernels.runtime.recorder import launch, select_plan, toggle_tile_order

MASKED_LOGIT = tl.constexpr(operands.MASKED_LOGIT)


class _QueryTile(NamedTuple):
    codes: Any  # int8 [block_m, block_d]
    slots: Any  # index of each query in its sequence
    regions: Any  # shifted-window mask region of each query
    logit_scale: Any  # converts scores to base-2 logits
    bias_pointers: Any  # base address of each query's entries in `softmax.bias.table`


@triton.jit
def _compute_scores(
    params: tl.tuple, coords: tl.tuple, queries: tl.tuple, keys: tl.tensor, start: tl.tensor, IS_FULL: tl.constexpr
) -> tl.tensor:
    """Return fp32 scores [queries, keys]: base-2 logits if there is a bias, otherwise MAGIC + the exact q @ k.T."""
    slots = get_key_slots(params, tl.arange(0, keys.shape[0])) + start - coords.key_offset
    acc = tl.full([queries.codes.shape[0], keys.shape[0]], MAGIC_BITS, tl.int32)
    if not IS_FULL:  # masking through the initial accumulator adds no instructions
        acc = tl.where(((slots >= 0) & (slots < params.shape.seq_len))[None, :], acc, MASKED_SCORE_BITS)
    scores = tl.dot(queries.codes, tl.trans(keys), acc, out_dtype=tl.int32).to(tl.float32, bitcast=True)
    if is_present(params.windows):
        rows = coords.head * params.shape.seq_len + tl.minimum(queries.slots, params.shape.seq_len - 1)
        bias = tl.load(params.windows.bias + rows[:, None] * params.shape.slot_count + slots[None, :])
        scores = tl.fma(scores - MAGIC, queries.logit_scale, bias.to(tl.float32) * LOG2_E)
        if params.windows.shift[0] + params.windows.shift[1] > 0:
            _, _, regions = map_slots_to_rows(params, coords, slots)
            scores = tl.where(queries.regions[:, None] == regions[None, :], scores, scores + MASKED_LOGIT * LOG2_E)
    elif is_present(params.softmax.bias):
        clamped_slots = slots if IS_FULL else tl.minimum(tl.maximum(slots, 0), params.shape.seq_len - 1)
        bias = gather_from_table(
            queries.bias_pointers[:, None] + gather_from_table(params.softmax.bias.keys + clamped_slots)[None, :]
        )
        scores = tl.fma(scores - MAGIC, queries.logit_scale, bias)
    return scores


@triton.jit
def _compute_block_scores(params: tl.tuple, coords: tl.tuple, queries: tl.tuple, start: tl.tensor) -> tl.tensor:
    return _compute_scores(
        params, coords, queries, load_keys(params, coords, start, params.shape.loop.step, True), start, True
    )


@triton.jit
def _dot_unsigned(weights: tl.tensor, values: tl.tensor, acc: tl.tensor) -> tl.tensor:
    """Return acc + uint8(weights) @ values.

    Triton compiles a signed dot, whose MMAs `runtime.mma_rewriting` makes unsigned in the PTX.
    """
    if INTERPRETED:
        acc += 128 * tl.sum(values.to(tl.int32), 0)[None, :]
        weights = weights ^ -128
    return tl.dot(weights, values, acc, out_dtype=tl.int32)


@triton.jit
def _reduce_first_pass(params: tl.tuple, coords: tl.tuple, queries: tl.tuple, slope: tl.tensor) -> tl.tuple:
    """Return the row maxima and the row sums of exponentials, [block_m, 1] each, over the keys of `shape.loop`.

    A relative softmax does not need the sums, so they stay zero.
    """
    BLOCK_M: tl.constexpr = queries.slots.shape[0]
    row_max, row_sum = tl.full([BLOCK_M, 1], float("-inf"), tl.float32), tl.zeros([BLOCK_M, 1], tl.float32)
    if is_present(params.shape.loop):
        partial_max = tl.full([BLOCK_M, 8], float("-inf"), tl.float32)
        for start in range(params.shape.loop.start, params.shape.loop.stop, params.shape.loop.step):
            scores = _compute_block_scores(params, coords, queries, start)
            if params.softmax.relative:
                partial_max = tl.maximum(partial_max, reduce_to_8_columns(scores, True))
            else:
                previous_max, row_max = row_max, tl.maximum(row_max, tl.max(scores, 1, keep_dims=True))
                row_sum *= tl.exp2((previous_max - row_max) * slope)
                row_sum += tl.sum(tl.exp2((scores - row_max) * slope), 1, keep_dims=True)
        row_max = tl.maximum(row_max, tl.max(partial_max, 1, keep_dims=True))
    return row_max, row_sum


@triton.jit
def _compute_weighted_values(
    params: tl.tuple, coords: tl.tuple, scales: tl.tuple, queries: tl.tuple, blocks: tl.tuple
) -> tl.tuple:
    """Return the int32 product of the quantized weights and v, and the row sums of the biased weight levels.

    The scores of `blocks` stay in registers. Those of `shape.loop` are computed once in each pass.
    """
    loop_max, row_sum = _reduce_first_pass(params, coords, queries, scales.slope)
    keys, scores, values, exponentials, row_max = (), (), (), (), loop_max
    for i in tl.static_range(len(blocks)):
        keys += (load_keys(params, coords, blocks[i].start, blocks[i].size, blocks[i].is_full),)
    for i in tl.static_range(len(blocks)):
        scores += (_compute_scores(params, coords, queries, keys[i], blocks[i].start, blocks[i].is_full),)
        row_max = tl.maximum(row_max, tl.max(scores[i], 1, keep_dims=True))
    for i in tl.static_range(len(blocks)):  # these loads overlap the softmax
        values += (load_values(params, coords, blocks[i].start, blocks[i].size),)
    terms = compute_row_terms(row_max, scales.slope)
    row_sum *= tl.exp2((loop_max - row_max) * scales.slope)
    for i in tl.static_range(len(blocks)):
        exponentials += (compute_exponentials(scores[i], scales.slope, terms),)
        row_sum += tl.sum(exponentials[i], 1, keep_dims=True) * terms.gain
    gain = get_weight_gain(params, scales, terms) if params.softmax.relative else terms.gain / (scales.weight * row_sum)

    weights, acc, level_sums = (), tl.zeros(queries.codes.shape, tl.int32), tl.zeros(row_max.shape, tl.int32)
    # Quantize all blocks before the first dot, so that the accumulators and the scores are not live together.
    for i in tl.static_range(len(blocks)):
        quantized, levels = quantize_weights(params, coords, exponentials[i], gain)
        weights, level_sums = weights + (quantized,), level_sums + tl.sum(levels, 1, keep_dims=True)
    # The opaque move and the branch, which is always taken, make the compilers finish `level_sums` before the dots.
    # Otherwise all levels stay live in registers during the dots, and occupancy drops by one program per SM.
    if not INTERPRETED:
        level_sums = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [level_sums], tl.int32, False, 1)
    if is_present(params.windows) or coords.head < tl.num_programs(0):
        for i in tl.static_range(len(blocks)):
            acc = _dot_unsigned(weights[i], values[i], acc)
    if is_present(params.shape.loop):
        partial_sums = tl.zeros([queries.slots.shape[0], 8], tl.int32)
        for start in range(params.shape.loop.start, params.shape.loop.stop, params.shape.loop.step):
            block_exponentials = compute_exponentials(
                _compute_block_scores(params, coords, queries, start), scales.slope, terms
            )
            codes, block_levels = quantize_weights(params, coords, block_exponentials, gain)
            acc = _dot_unsigned(codes, load_values(params, coords, start, params.shape.loop.step), acc)
            partial_sums += reduce_to_8_columns(block_levels, False)
        level_sums += tl.sum(partial_sums, 1, keep_dims=True)
    return acc, level_sums


@triton.jit
def _attend_query_tile(params: tl.tuple, coords: tl.tuple, scales: tl.tuple, slots: tl.tensor) -> None:
    rows, mask, regions = map_slots_to_rows(params, coords, slots)
    codes, bias_pointers = load_head(params.q.codes, None, rows, mask, coords, params.shape), 0
    if is_present(params.softmax.bias):
        bias_offsets = gather_from_table(params.softmax.bias.queries + tl.minimum(slots, params.shape.seq_len - 1))
        bias_pointers = params.softmax.bias.table + (coords.head * params.bias_entry_count + bias_offsets)
    acc, level_sums = _compute_weighted_values(
        params,
        coords,
        scales,
        _QueryTile(codes, slots, regions, scales.logit_scale, bias_pointers),
        params.shape.key_blocks,
    )
    if not is_present(params.windows):
        rows, mask = coords.sequence * params.shape.query_count + slots, slots < params.shape.query_count
    store_output(params, coords, scales, acc, level_sums, (rows[:, None], mask[:, None]))


@triton.jit
def _attention_kernel(params: tl.tuple, reverse_order: tl.tensor, tile: tl.tuple, DEPENDENT: tl.constexpr) -> None:
    coords, program = get_program_coordinates(params, reverse_order)
    query_offset = program * tile.block_m
    wait_for_previous_grid(DEPENDENT)
    scales = load_scales(params, coords)
    # Shrink a nearly empty last tile to 16 rows. With 197 queries, the fourth tile of 64 has only 5 valid rows.
    if params.shape.has_short_tile and query_offset + 16 >= params.shape.query_count:
        _attend_query_tile(params, coords, scales, query_offset + tl.arange(0, 16))
    else:
        _attend_query_tile(params, coords, scales, query_offset + tl.arange(0, tile.block_m))


def _supports_gluon(q: Codes, k: Codes, v: Codes, softmax: Softmax) -> bool:
    """Return whether the Gluon kernel can run. Gluon has no interpreter, and `cp.async` needs 16-byte alignment."""
    is_aligned = all(codes.values.data_ptr() % ALIGNMENT == 0 for codes in (q, k, v))
    return not INTERPRETED and is_aligned and softmax.relative


def attention(
    q: Codes,
    k: Codes,
    v: Codes,
    softmax: Softmax,
    quantizer: Quantizer | None,
    windows: Windows | None = None,
    queries: int | None = None,
) -> Tensor:
    """Launch attention. `spq_kernels.reference.attention` documents the arguments, the result and the errors."""
    (batch_size, token_count, width), head_count = k.values.shape, len(softmax.logit_scale)
    if queries is not None and (windows is not None or not 1 <= queries <= token_count):
        raise ValueError(
            f"queries must be None, or from 1 to {token_count} with windows=None; "
            f"got queries={queries}, windows={windows and windows.size}"
        )
    if token_count > MAX_KEY_COUNT and windows is None:
        raise ValueError(f"global attention takes at most {MAX_KEY_COUNT} tokens, got {token_count}")
    bias, bias_entry_count = softmax.bias, 0 if softmax.bias is None else softmax.bias.table.shape[1]
    if (head_dim := width // head_count) > MAX_HEAD_DIM:
        raise ValueError(
            f"the head dimension must be at most {MAX_HEAD_DIM}, got {head_dim} channels "
            f"(width={width}, len(softmax.logit_scale)={head_count})"
        )
    if softmax.dithered and not (softmax.relative and softmax.quantizer.levels is None):
        raise ValueError(
            "softmax.dithered=True requires a relative, uniform softmax (relative=True, quantizer.levels=None); "
            f"got relative={softmax.relative}, levels={'None' if softmax.quantizer.levels is None else 'Levels(...)'}"
        )
    if bias is not None and windows is not None:
        raise ValueError(f"softmax.bias requires windows=None, got windows of size {windows.size}; use windows.bias")
    if bias is not None and not (len(bias.table) == head_count and len(bias.queries) == len(bias.keys) == token_count):
        raise ValueError(
            f"softmax.bias must cover {head_count} heads and {token_count} tokens; got len(table)={len(bias.table)}, "
            f"len(queries)={len(bias.queries)}, len(keys)={len(bias.keys)}"
        )
    out = allocate_codes(q.values[:, :queries] if queries else q.values, width, quantizer)
    if windows is not None:
        keys, sequence_count = (
            KeyRange(math.prod(windows.size), 0, False),
            math.prod(map(cdiv, windows.grid, windows.size)),
        )
    else:
        is_runtime = has_runtime_shapes()
        keys, sequence_count = KeyRange(token_count, 16 - math.gcd(1 if is_runtime else token_count, 16), is_runtime), 1
    total_head_count, query_count = batch_size * sequence_count * head_count, queries or keys.seq_len
    output_kinds = describe_output(softmax.quantizer), describe_output(quantizer)
    sizes = total_head_count, query_count, keys.count_slots(), head_dim, bool(windows or bias)
    plan = select_plan(AttentionProblem(*sizes, *output_kinds, _supports_gluon(q, k, v, softmax)))
    max_block_size = 128 if bias is None else 64  # the bias of a larger block causes register spills
    shape = make_attention_shape(keys, query_count, width, head_dim, plan, max_block_size)
    pitch, half_range, layout = (
        get_pitch(v.values),
        -softmax.quantizer.bounds[0],
        windows and make_window_layout(windows),
    )
    launch(
        "attention",
        gluon_attention_kernel if plan.variant == GLUON else _attention_kernel,
        plan,
        total_head_count * cdiv(query_count, plan.tile.block_m * plan.tile.subtile_count),
        LaunchCost(
            2 * k.values.nbytes + batch_size * out.shape[1] * width + out.nbytes,
            2 * total_head_count * query_count * keys.seq_len * head_dim,
            8,
        ),
        params=AttentionParams(q, k, v, pitch, softmax, bias_entry_count, half_range, layout, shape, quantizer, out),
        reverse_order=toggle_tile_order(),
    )
    return out
