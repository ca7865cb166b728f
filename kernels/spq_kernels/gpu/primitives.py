"""Helpers shared by all kernels: optional operands, programmatic dependent launch, and tile loads and stores."""

from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from spq_kernels import compatibility
from spq_kernels.gpu.dialects import arange

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.constexpr_function
def is_present(operand: Any) -> bool:
    """Return whether an optional operand was passed."""
    return operand is not compatibility.NONE_SENTINEL and operand is not None


@triton.constexpr_function
def is_loaded(operand: Any) -> bool:
    """Return whether `operand` is a preloaded tile of values rather than a pointer."""
    return not operand.dtype.is_ptr()


@triton.jit
def wait_for_previous_grid(DEPENDENT: tl.constexpr) -> None:
    """Wait for the previous kernel under programmatic dependent launch. Before this, a kernel may read only weights."""
    if DEPENDENT and not INTERPRETED:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def get_program_index(reverse_order: tl.tensor) -> tl.tensor:
    return tl.where(reverse_order != 0, tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(0))


@triton.jit
def get_tile_rows(tile_m: tl.tensor, row_count: tl.tensor, BLOCK_M: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return the row indices [BLOCK_M, 1] of tile `tile_m`, clamped so that loads are safe, and their mask."""
    rows = tile_m * BLOCK_M + arange(BLOCK_M)[:, None]
    return tl.minimum(rows, row_count - 1), rows < row_count


@triton.jit
def compute_offsets(row_offsets: tl.tensor, columns: tl.tensor, VECTOR_WIDTH: tl.constexpr) -> tl.tensor:
    """Return row_offsets + columns, with vectorization limited to VECTOR_WIDTH columns per thread (0 for no limit)."""
    offsets = row_offsets + columns  # computed here, because Triton ignores a hint on a function argument
    return tl.max_contiguous(offsets, [1, VECTOR_WIDTH]) if VECTOR_WIDTH > 0 else offsets


@triton.jit
def load_columns(
    vector: tl.tensor, column_offset: tl.tensor, COLUMNS: tl.constexpr, WIDTH: tl.constexpr, RAGGED: tl.constexpr
) -> tl.tensor:
    """Load [1, COLUMNS] of a per-channel vector, with zeros past WIDTH. A preloaded `vector` is returned unchanged."""
    if is_loaded(vector):
        return vector
    else:
        columns = arange(COLUMNS)[None, :]
        # Adding `column_offset` to `columns` first would cost two additions per load.
        pointers = vector + tl.cast(column_offset, tl.int64) + columns
        return tl.load(pointers, columns + column_offset < WIDTH, 0) if RAGGED else tl.load(pointers)


@triton.jit
def gather_from_table(pointers: tl.tensor) -> tl.tensor:
    """Gather from a constant table. `tl.load` would make Triton convert the tile to a coalesced layout."""
    if INTERPRETED:
        return tl.load(pointers)
    else:
        addresses = pointers.to(tl.int64, bitcast=True)
        if pointers.dtype.element_ty == tl.int8:
            words = tl.inline_asm_elementwise("ld.global.nc.s8 $0, [$1];", "=r,l", [addresses], tl.int32, True, 1)
            return words.to(tl.int8)
        else:
            words = tl.inline_asm_elementwise("ld.global.nc.b32 $0, [$1];", "=r,l", [addresses], tl.int32, True, 1)
            return words.to(pointers.dtype.element_ty, bitcast=True)


@triton.jit
def prefetch_to_l1(pointer: tl.tensor) -> None:
    """Prefetch `pointer` to L1. ptxas sinks a load to its first use, exposing its latency, but not a prefetch."""
    if not INTERPRETED:
        address = pointer.to(tl.int64, bitcast=True)
        tl.inline_asm_elementwise("prefetch.global.L1 [$1]; mov.b32 $0, 0;", "=r,l", [address], tl.int32, False, 1)


@triton.jit
def store_tile(
    out: tl.tensor,
    values: tl.tensor,
    rows: tl.tuple,
    column_offset: tl.tensor,
    column_end: tl.tensor,
    WIDTH: tl.constexpr,
    VECTOR_WIDTH: tl.constexpr = 0,
) -> None:
    """Store `values` in the row-major `out`, whose row stride is WIDTH, starting at `column_offset`.

    `rows` is the result of `get_tile_rows`. Columns from `column_end` on are masked, unless it is None.
    """
    columns = column_offset + arange(values.shape[1])[None, :]
    if 0 < VECTOR_WIDTH and VECTOR_WIDTH * out.dtype.element_ty.primitive_bitwidth < 128:  # noqa: SIM300
        pointers = out + compute_offsets(rows[0].to(tl.int64) * WIDTH, columns, VECTOR_WIDTH)
    else:
        pointers = out + rows[0].to(tl.int64) * WIDTH + columns
    tl.store(pointers, values, rows[1] & (columns < column_end) if is_present(column_end) else rows[1])


@triton.jit
def store_channel_major(
    out: tl.tensor, values: tl.tensor, tile_m: tl.tensor, channels: tl.tensor, pitch: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """Store row tile `tile_m` in `out` [WIDTH, pitch]. The pitch holds complete tiles: 16-byte stores, no row mask."""
    rows = tile_m * values.shape[0] + tl.arange(0, values.shape[0])[:, None]
    tl.store(out + channels.to(tl.int64) * pitch + rows, values, channels < WIDTH)


@triton.jit
def split_pairs(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Split `x` into even and odd columns. In an MMA layout one thread holds both of a pair, so no data moves."""
    return tl.split(tl.reshape(x, [x.shape[0], x.shape[1] // 2, 2]))
