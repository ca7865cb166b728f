"""Stores and dot products of packed codes, which have at most four bits and are held two per byte."""

import triton
import triton.language as tl

from spq_kernels import operands
from spq_kernels.gpu.primitives import INTERPRETED, is_present, split_pairs, store_tile

get_packed_width = triton.constexpr_function(operands.get_packed_width)


@triton.constexpr_function
def get_accumulator_shift(bits: int) -> int:
    """Return log2 of the factor on the products of `dot_packed`. Widening to int8 multiplies each operand by 16."""
    return 0 if bits == 4 and not INTERPRETED else 8


@triton.jit
def pack_pairs(biased: tl.tensor) -> tl.tensor:
    """Pack the results of `round_to_biased_codes` into [rows, columns / 2] bytes."""
    even, odd = split_pairs(biased.to(tl.int32, bitcast=True))
    return ((even & 15) | (odd << 4)).to(tl.uint8)


@triton.jit
def store_packed(
    out: tl.tensor,
    packed: tl.tuple,
    rows: tl.tuple,
    column_offset: tl.tensor,
    column_end: tl.tensor,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    VECTOR_WIDTH: tl.constexpr,
) -> None:
    """Store a tile of packed rows: the codes, then the group multipliers. See `operands.get_packed_width`."""
    PITCH: tl.constexpr = get_packed_width(WIDTH, GROUP)
    store_tile(
        out,
        packed[0],
        rows,
        column_offset // 2,
        column_end // 2 if is_present(column_end) else None,
        PITCH,
        VECTOR_WIDTH // 2,
    )
    if GROUP > 0:
        store_tile(
            out + WIDTH // 2,
            packed[1],
            rows,
            column_offset // GROUP,
            column_end // GROUP if is_present(column_end) else None,
            PITCH,
        )


@triton.jit
def _unpack_times_16(nibbles: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return each byte's low and high code multiplied by 16, which needs no sign extension."""
    if INTERPRETED:
        return nibbles << 4, nibbles & -16
    else:
        return tl.inline_asm_elementwise(
            "{ .reg .b32 low; shl.b32 low, $2, 4; and.b32 $1, $2, 0xF0F0F0F0; and.b32 $0, low, 0xF0F0F0F0; }",
            "=r,=r,r",
            [nibbles],
            (tl.int8, tl.int8),
            is_pure=True,
            pack=4,
        )


@triton.jit
def dot_packed(a: tl.tensor, b: tl.tensor, acc: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Return `acc + (a @ b << get_accumulator_shift(BITS))`, for int8 tensors that hold pairs of codes."""
    if get_accumulator_shift(BITS) == 0:
        return tl.dot(a, b, acc, out_dtype=tl.int32)  # `runtime.mma_rewriting` rewrites these MMAs to int4
    else:
        a_low, a_high = _unpack_times_16(a)
        b_low, b_high = _unpack_times_16(b)
        return tl.dot(a_high, b_high, tl.dot(a_low, b_low, acc, out_dtype=tl.int32), out_dtype=tl.int32)
