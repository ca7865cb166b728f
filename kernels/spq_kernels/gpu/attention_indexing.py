"""Indexing for attention's q, k and v. A sequence is either the tokens of one image or one Swin window.

A slot is a key position in the padded range that a program loads. Without windows, v is channel-major. Its rows are
16-byte aligned but an image's first token is not, so the range is widened and the keys of adjacent images are masked.
"""

import math
from itertools import accumulate
from typing import Any, NamedTuple, cast

import triton
import triton.language as tl
from torch import Tensor

from spq_kernels.gpu.dialects import arange
from spq_kernels.gpu.division import Divisor, divide, divide_with_remainder, make_divisor
from spq_kernels.gpu.primitives import get_program_index, is_present
from spq_kernels.gpu.tile_layout import swap_columns
from spq_kernels.operands import IntPair, Windows, cdiv, round_up
from spq_kernels.plans.attention import GLUON, RUNTIME_SLOT_STEP, is_single_pass
from spq_kernels.plans.plan import Plan, next_power_of_2
from spq_kernels.runtime.launch import RuntimeInt

_LOOP_BLOCK_SIZE = 64  # keys per iteration of the two-pass loop


class KeyBlock(NamedTuple):
    """A range of consecutive slots that is loaded as one tile."""

    start: int | RuntimeInt
    size: int
    is_full: bool  # every slot holds a key, so no mask is needed


class KeyLoop(NamedTuple):
    """The unmasked slots whose scores are computed twice, once in each pass."""

    start: int
    stop: int | RuntimeInt
    step: int


class AttentionShape(NamedTuple):
    """The sizes of an attention kernel. With run-time shapes, those that depend on the token count are `RuntimeInt`."""

    seq_len: int | RuntimeInt  # keys per sequence
    min_seq_len: int  # a lower bound of `seq_len`
    query_count: int | RuntimeInt  # per sequence
    width: int  # channels of all heads
    head_dim: int
    block_d: int  # `head_dim` rounded up to a power of two, at least 32
    slot_count: int | RuntimeInt  # per sequence: leading alignment, keys and trailing padding
    key_blocks: tuple[KeyBlock, ...]  # the slots outside `loop`, whose scores stay in registers
    loop: KeyLoop | None
    programs_per_head: int | Divisor
    has_short_tile: bool  # the last tile may have at most 16 queries


class WindowLayout(NamedTuple):
    """`Windows` for the kernel, with the token grid as run-time arguments. Pairs are (y, x)."""

    size: IntPair
    shift: IntPair
    grid: tuple[RuntimeInt, ...]
    roll: tuple[RuntimeInt, ...]  # `shift` modulo `grid`
    wrap_start: tuple[RuntimeInt, ...]  # the first position, in the padded grid, of the region that wraps around
    windows_per_row: Divisor
    windows_per_image: Divisor
    bias: Tensor
    padding_key: Tensor | None  # None unless some windows extend past the grid
    padding_value: Tensor | None


class HeadCoordinates(NamedTuple):
    image: Any
    sequence: Any
    head: Any
    key_offset: Any  # slot of the first key


def make_window_layout(windows: Windows) -> WindowLayout:
    """Precompute the terms of `map_slots_to_rows` that depend on the token grid."""
    axes = list(zip(windows.grid, windows.size, windows.shift, strict=True))
    is_padded = any(length % size for length, size, _ in axes)
    return WindowLayout(
        windows.size,
        windows.shift,
        tuple(map(RuntimeInt, windows.grid)),
        tuple(RuntimeInt(shift % length) for length, _, shift in axes),
        tuple(RuntimeInt(round_up(length, size) - shift) for length, size, shift in axes),
        make_divisor(cdiv(windows.grid[1], windows.size[1])),
        make_divisor(math.prod(map(cdiv, windows.grid, windows.size))),
        windows.bias,
        windows.padding_key if is_padded else None,
        windows.padding_value if is_padded else None,
    )


class KeyRange(NamedTuple):
    """The keys of a sequence, from which a plan's blocks are derived."""

    seq_len: int
    max_offset: int  # the most slots that can precede the first key
    is_runtime: bool  # the kernel must also serve the other token counts of the same bucket

    def count_slots(self) -> int:
        """Return the number of slots that a single pass covers."""
        return round_up(self.seq_len + self.max_offset, RUNTIME_SLOT_STEP if self.is_runtime else 32)


def make_attention_shape(
    keys: KeyRange, query_count: int, width: int, head_dim: int, plan: Plan, max_block_size: int
) -> AttentionShape:
    """Compute the kernel's sizes, and split the slots into blocks of at most `max_block_size`.

    For example, 197 tokens and up to 15 slots of alignment take 224 slots, in blocks of 128, 64 and 32.
    """
    (seq_len, max_offset, is_runtime), tile, slot_count = keys, plan.tile, keys.count_slots()
    min_seq_len = max(1, slot_count - RUNTIME_SLOT_STEP - max_offset + 1) if is_runtime else seq_len

    def split_range(start: int, end: int, max_size: int) -> list[KeyBlock]:
        block_count, remainder = divmod(end - start, max_size)
        sizes = [max_size] * block_count + [size for size in (64, 32) if remainder & size]
        starts = accumulate(sizes, initial=start)
        return [
            KeyBlock(offset, size, max_offset <= offset <= min_seq_len - size)
            for offset, size in zip(starts, sizes, strict=False)
        ]

    def pass_size(size: int, multiple_of: int = 1) -> int | RuntimeInt:
        return RuntimeInt(size, multiple_of) if is_runtime else size

    is_looped, loop = not is_single_pass(slot_count, head_dim), None
    min_seq_len = 1 if is_runtime and is_looped else min_seq_len
    if not is_looped:
        key_blocks = split_range(0, slot_count, tile.subtile_n if plan.variant == GLUON else max_block_size)
    elif plan.variant == GLUON:  # its loops cover all slots, in complete blocks
        key_blocks, slot_count = [], round_up(seq_len + max_offset, max(32, tile.subtile_n))
    else:
        start = round_up(max_offset, 32)
        # End the loop before the last key, so that `key_blocks` is never empty.
        end = start + max(0, seq_len - 1 - start) // _LOOP_BLOCK_SIZE * _LOOP_BLOCK_SIZE
        slot_count = end + round_up(_LOOP_BLOCK_SIZE + max_offset, 32) if is_runtime else slot_count
        key_blocks = split_range(0, start, _LOOP_BLOCK_SIZE) + [
            block._replace(start=pass_size(cast(int, block.start), 32))
            for block in split_range(end, slot_count, _LOOP_BLOCK_SIZE)
        ]
        loop = KeyLoop(start, pass_size(end, 32), _LOOP_BLOCK_SIZE) if is_runtime or start < end else None
    program_count = cdiv(query_count, tile.block_m * tile.subtile_count)
    has_short_tile = is_runtime or (program_count > 1 and query_count - (program_count - 1) * tile.block_m <= 16)
    return AttentionShape(
        pass_size(seq_len),
        min_seq_len,
        pass_size(query_count),
        width,
        head_dim,
        max(32, next_power_of_2(head_dim)),
        pass_size(slot_count, 32) if is_looped else slot_count,
        tuple(key_blocks),
        loop,
        make_divisor(program_count) if is_runtime else program_count,
        has_short_tile and tile.block_m > 16,
    )


@triton.jit
def get_program_coordinates(params: tl.tuple, reverse_order: tl.tensor) -> tl.tuple:
    """Return the program's `HeadCoordinates`, and its index among the programs of that head."""
    HEAD_COUNT: tl.constexpr = params.shape.width // params.shape.head_dim
    index = divide(get_program_index(reverse_order), params.shape.programs_per_head)
    sequence, head = index // HEAD_COUNT, index % HEAD_COUNT
    _, program = divide_with_remainder(tl.program_id(0), params.shape.programs_per_head)
    if is_present(params.windows):
        return HeadCoordinates(divide(sequence, params.windows.windows_per_image), sequence, head, 0), program
    else:
        return HeadCoordinates(sequence, sequence, head, sequence * params.shape.seq_len & 15), program


@triton.jit
def _roll_position(position: tl.tensor, windows: tl.tuple, AXIS: tl.constexpr) -> tl.tensor:
    """Map a position in the shifted grid to the original grid. A position in the padding gives some valid one."""
    if is_present(windows.padding_key):
        position = tl.minimum(position, windows.grid[AXIS] - 1)
    if windows.shift[AXIS] > 0:
        position += windows.roll[AXIS]
        position = tl.where(position < windows.grid[AXIS], position, position - windows.grid[AXIS])
    return position


@triton.jit
def map_slots_to_rows(params: tl.tuple, coords: tl.tuple, slots: tl.tensor) -> tl.tuple:
    """Return each slot's clamped row in the batch, a mask of the slots that hold tokens, and shifted-window regions."""
    mask = (slots >= 0) & (slots < params.shape.seq_len)
    slots = tl.minimum(tl.maximum(slots, 0), params.shape.seq_len - 1)
    if is_present(params.windows):
        SIZE: tl.constexpr = params.windows.size
        window = coords.sequence - coords.image * params.windows.windows_per_image.size
        window_y, window_x = divide_with_remainder(window, params.windows.windows_per_row)
        y, x = window_y * SIZE[0] + slots // SIZE[1], window_x * SIZE[1] + slots % SIZE[1]
        height, width = params.windows.grid
        rows = (coords.image * height + _roll_position(y, params.windows, 0)) * width
        rows += _roll_position(x, params.windows, 1)
        if is_present(params.windows.padding_key):
            mask &= (y < height) & (x < width)
        wrapped_y, wrapped_x = y >= params.windows.wrap_start[0], x >= params.windows.wrap_start[1]
        return rows, mask, 2 * wrapped_y.to(tl.int32) + wrapped_x.to(tl.int32)
    else:
        return coords.sequence * params.shape.seq_len + slots, mask, slots


@triton.jit
def get_head_pointers(
    x: tl.tensor, padding: tl.tensor, rows: tl.tensor, mask: tl.tensor, coords: tl.tuple, shape: tl.tuple
) -> tl.tensor:
    """Return pointers [rows, block_d] into row-major `x`. Masked rows point to their image's `padding`, if present."""
    pointers = x + rows.to(tl.int64)[:, None] * shape.width
    if is_present(padding):
        pointers = tl.where(mask[:, None], pointers, padding + coords.image * shape.width)
    return pointers + (coords.head * shape.head_dim + arange(shape.block_d)[None, :])


@triton.jit
def load_head(
    x: tl.tensor, padding: tl.tensor, rows: tl.tensor, mask: tl.tensor, coords: tl.tuple, shape: tl.tuple
) -> tl.tensor:
    pointers = get_head_pointers(x, padding, rows, mask, coords, shape)
    if shape.head_dim == shape.block_d:
        return tl.load(pointers)
    else:
        return tl.load(pointers, tl.arange(0, shape.block_d)[None, :] < shape.head_dim, 0)


@triton.jit
def get_value_pointers(params: tl.tuple, coords: tl.tuple, slots: tl.tensor, channels: tl.tensor) -> tl.tuple:
    """Return pointers into one head of the channel-major v, and their bounds mask."""
    slots += tl.multiple_of(coords.sequence * params.shape.seq_len - coords.key_offset, 16)
    pointers = params.v.codes + (coords.head * params.shape.head_dim + channels).to(tl.int64) * params.pitch + slots
    return pointers, (slots < params.pitch) & (channels < params.shape.head_dim)


@triton.jit
def get_key_slots(params: tl.tuple, columns: tl.tensor) -> tl.tensor:
    """Return the slot of each score column. Without windows, `permute_to_operand_order` undoes this permutation."""
    return columns if is_present(params.windows) else (columns & ~14) | (columns >> 2 & 2) | (columns << 1 & 12)


@triton.jit
def permute_to_operand_order(weights: tl.tensor) -> tl.tensor:
    """Permute the columns of `weights` from an MMA's accumulator order to its int8 operand order.

    Of each 16 columns, thread t holds 2t, 2t+1, 2t+8 and 2t+9 of an accumulator, but 4t to 4t+3 of an operand. The keys
    are loaded in the matching order, so this permutation only renames registers.
    """
    return swap_columns(weights, 2, 4)


@triton.jit
def load_keys(
    params: tl.tuple, coords: tl.tuple, start: tl.tensor, BLOCK_N: tl.constexpr, IS_FULL: tl.constexpr
) -> tl.tensor:
    slots = get_key_slots(params, tl.arange(0, BLOCK_N)) + start - coords.key_offset
    rows, mask, _ = map_slots_to_rows(params, coords, slots)
    if IS_FULL and not is_present(params.windows):
        rows = coords.sequence * params.shape.seq_len + slots
    return load_head(
        params.k.codes,
        params.windows.padding_key if is_present(params.windows) else None,
        rows,
        mask,
        coords,
        params.shape,
    )


@triton.jit
def load_values(params: tl.tuple, coords: tl.tuple, start: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tensor:
    if is_present(params.windows):
        rows, row_mask, _ = map_slots_to_rows(params, coords, tl.arange(0, BLOCK_N) + start)
        return load_head(params.v.codes, params.windows.padding_value, rows, row_mask, coords, params.shape)
    else:
        slots, channels = start + tl.arange(0, BLOCK_N)[:, None], tl.arange(0, params.shape.block_d)[None, :]
        pointers, mask = get_value_pointers(params, coords, slots, channels)
        return tl.load(pointers, mask, 0)
