"""The softmax and epilogue of attention, shared by the Triton and Gluon kernels.

A score is an int32 dot product of at most 2**22 in magnitude. The integer sum MAGIC_BITS + score has the bits of the
float MAGIC + score, so no conversion instruction is needed.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from spq_kernels import operands
from spq_kernels.gpu.attention_indexing import AttentionShape, WindowLayout, get_key_slots, permute_to_operand_order
from spq_kernels.gpu.dialects import arange, convert_layout, match_layout
from spq_kernels.gpu.primitives import INTERPRETED, is_present
from spq_kernels.gpu.rounding import (
    MAGIC,
    compute_inverse_scale,
    encode_tile,
    evaluate_scale,
    quantize_tile,
    store_encoded,
)
from spq_kernels.operands import Codes, Quantizer, Softmax
from spq_kernels.runtime import mma_rewriting
from spq_kernels.runtime.launch import RuntimeInt

LOG2_E = tl.constexpr(operands.LOG2_E)
DITHER_PERIOD = tl.constexpr(operands.DITHER_PERIOD)
DITHER_STRIDE = tl.constexpr(operands.DITHER_STRIDE)
MAGIC_BITS = tl.constexpr(0x4B400000)
# The bits of fp32 -2**100, which are far below every score both as a float and as an int32.
MASKED_SCORE_BITS = tl.constexpr(0xF1800000 - 2**32)
_CONVERT_UNSIGNED_SUMS = tl.constexpr(f"cvt.rn.f32.s32 $0, $1; {mma_rewriting.UNSIGNED_MARKER}")


class AttentionParams(NamedTuple):
    """The operands of an attention kernel."""

    q: Codes
    k: Codes
    v: Codes
    pitch: RuntimeInt | None  # row stride of a channel-major v
    softmax: Softmax
    bias_entry_count: int  # entries per head in `softmax.bias.table`
    half_range: int  # half the number of codes of the attention weights
    windows: WindowLayout | None
    shape: AttentionShape
    quantizer: Quantizer | None
    out: Tensor


class AttentionScales(NamedTuple):
    """The scales of one image and head."""

    logit_scale: Any  # converts q @ k.T to base-2 logits
    slope: Any  # multiplies the scores in the exponent; 1 with a bias, where the scores are logits already
    weight: Any
    value: Any
    inverse_out: Any


class RowTerms(NamedTuple):
    """Terms of shape [rows, 1] such that exp2(score * slope + offset) * gain = exp2((score - row_max) * slope)."""

    offset: Any
    gain: Any


@triton.jit
def load_scales(params: tl.tuple, coords: tl.tuple) -> tl.tuple:
    image = coords.image
    logit_scale = evaluate_scale(params.q.scale, image, 1) * evaluate_scale(params.k.scale, image, 1)
    # The lower bound keeps masked logits far below all valid logits.
    logit_scale = tl.maximum(logit_scale * tl.load(params.softmax.logit_scale + coords.head) * LOG2_E, 2.0**-64)
    # Scores are integers, so at a slope of 32 or more all weights but the largest round to 0. The clamp bounds `gain`.
    slope = 1.0 if is_present(params.windows) or is_present(params.softmax.bias) else tl.minimum(logit_scale, 32.0)
    weight_scale, value_scale = (
        evaluate_scale(params.softmax.quantizer.scale, image, 1),
        evaluate_scale(params.v.scale, image, 1),
    )
    return AttentionScales(
        logit_scale, slope, weight_scale, value_scale, compute_inverse_scale(params.quantizer, image, 1)
    )


@triton.jit
def _fma(x: tl.tensor, y: tl.tensor, z: tl.tensor) -> tl.tensor:
    """Return x * y + z with a single rounding. The interpreter's `tl.fma` rounds twice."""
    if INTERPRETED:
        return (x.to(tl.float64) * y + z).to(tl.float32)
    else:
        return tl.fma(x, y, z)


@triton.jit
def compute_row_terms(row_max: tl.tensor, slope: tl.tensor) -> tl.tuple:
    """Fold the row maximum into the exponent's FMA, which saves a subtraction for each score.

    The rounding error of `offset` is exactly representable, and `gain` cancels it.
    """
    offset = -(row_max * slope)
    return RowTerms(offset, tl.exp2(-_fma(row_max, slope, offset)))


@triton.jit
def compute_exponentials(scores: tl.tensor, slope: tl.tensor, terms: tl.tuple) -> tl.tensor:
    """Return the softmax numerators, not yet multiplied by `terms.gain`."""
    return tl.exp2(_fma(scores, slope, match_layout(terms.offset, scores)))


@triton.jit
def reduce_to_8_columns(x: tl.tensor, USE_MAX: tl.constexpr) -> tl.tensor:
    """Reduce every eighth column by maximum or sum, to [rows, 8]. In an MMA layout this is local to each thread."""
    parts = tl.reshape(x, [x.shape[0], x.shape[1] // 8, 8])
    return tl.max(parts, 1) if USE_MAX else tl.sum(parts, 1)


@triton.jit
def _extract_second_bytes(x: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        return (x >> 8).to(tl.int8)
    else:  # use byte permutations, because ptxas would emit one shift per value
        return tl.inline_asm_elementwise(
            """{ .reg .b32 low, high;
            prmt.b32 low, $1, $2, 0x51; prmt.b32 high, $3, $4, 0x51; prmt.b32 $0, low, high, 0x5410; }""",
            "=r,r,r,r,r",
            [x],
            tl.int8,
            is_pure=True,
            pack=4,
        )


@triton.jit
def quantize_weights(
    params: tl.tuple, coords: tl.tuple, exponentials: tl.tensor, gain: tl.tensor, OPERAND_LAYOUT: tl.constexpr = None
) -> tuple[tl.tensor, tl.tensor]:
    """Return the uint8 attention weights in an int8 tensor, and the biased int32 levels that `store_output` sums.

    `gain` is `RowTerms.gain` divided by the weights' scale (unless dithered) and by the row sum (unless relative).
    OPERAND_LAYOUT is the Gluon layout of the returned weights.
    """
    gain = match_layout(gain, exponentials)
    if params.softmax.dithered:  # the FMA that rounds to 256ths of a step also adds each key's threshold
        # Key blocks start at multiples of DITHER_PERIOD, so a thread uses the same thresholds for every block.
        columns = arange(exponentials.shape[1])[None, :]
        rank = ((get_key_slots(params, columns) & (DITHER_PERIOD - 1)) - coords.key_offset) * DITHER_STRIDE & (
            DITHER_PERIOD - 1
        )
        addend = ((2 * rank + 1) * (128 // DITHER_PERIOD) + MAGIC_BITS).to(tl.float32, bitcast=True)
        levels = tl.fma(exponentials, gain * (256.0 * (2 * params.half_range - 1)), addend).to(tl.int32, bitcast=True)
    elif params.softmax.relative and not is_present(params.softmax.quantizer.levels):  # needs no clamp
        levels = tl.fma(exponentials, gain, MAGIC).to(tl.int32, bitcast=True)
    else:
        levels = quantize_tile(exponentials, gain, params.softmax.quantizer).to(tl.int32) + (
            MAGIC_BITS + params.half_range
        )
    ordered = convert_layout(levels if is_present(params.windows) else permute_to_operand_order(levels), OPERAND_LAYOUT)
    return _extract_second_bytes(ordered) if params.softmax.dithered else ordered.to(tl.int8), levels


@triton.jit
def get_weight_gain(params: tl.tuple, scales: tl.tuple, terms: tl.tuple) -> tl.tensor:
    """Return the `gain` argument of `quantize_weights` for a relative softmax."""
    return terms.gain if params.softmax.dithered else terms.gain * (1 / scales.weight)


@triton.jit
def store_output(
    params: tl.tuple,
    coords: tl.tuple,
    scales: tl.tuple,
    acc: tl.tensor,
    level_sums: tl.tensor,
    rows: tl.tuple,
    LAYOUT: tl.constexpr = None,
) -> None:
    """Normalize, quantize and store `acc`. `level_sums` holds partial row sums of the levels from `quantize_weights`.

    `acc` must be the direct result of the weights @ v MMAs, because this function marks those MMAs as unsigned.
    """
    if INTERPRETED:
        y = acc.to(tl.float32)
    else:
        y = tl.inline_asm_elementwise(_CONVERT_UNSIGNED_SUMS, "=f,r", [acc], tl.float32, True, 1)
    if params.softmax.relative:
        # MAGIC_BITS and the dither thresholds add this to each slot, on average. The product wraps, as the sum does.
        LEVEL_BIAS: tl.constexpr = MAGIC_BITS + 128 * params.softmax.dithered
        row_sum = tl.sum(level_sums, 1, keep_dims=True) - tl.cast(params.shape.slot_count, tl.int32) * LEVEL_BIAS
        factor = scales.value * (256 if params.softmax.dithered else 1) * (1 / row_sum.to(tl.uint32).to(tl.float32))
    else:
        factor = scales.value * scales.weight
    if is_present(params.quantizer):
        tiles = encode_tile(y, match_layout(factor * scales.inverse_out, y), params.quantizer)
    else:
        tiles = (y * match_layout(factor, y),)
    converted = ()
    for i in tl.static_range(len(tiles)):
        converted += (convert_layout(tiles[i], LAYOUT),)
    column_offset = coords.head * params.shape.head_dim
    column_end = None if params.shape.head_dim == params.shape.block_d else column_offset + params.shape.head_dim
    store_encoded(params.out, converted, params.quantizer, rows, column_offset, column_end, params.shape.width)
