"""One Gluon interface to int8 MMAs: Hopper's asynchronous `wgmma` if `tile.use_wgmma` is set, else `mma.sync`.

Each warp computes 16 rows. The second operand is in shared memory, K-major.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import ampere, hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from spq_kernels.compatibility import get_gluon_builtins

sync_warps, _, _, copy_async, _ = get_gluon_builtins()


@gluon.constexpr_function
def get_mma_layout(use_wgmma: bool, num_warps: int, column_count: int) -> gl.NVMMADistributedLayout:
    version, instruction = ([3, 0], [16, column_count, 32]) if use_wgmma else ([2, 0], [16, 8])
    return gl.NVMMADistributedLayout(version, [num_warps, 1], instruction)


@gluon.constexpr_function
def get_operand_layout(use_wgmma: bool, num_warps: int, column_count: int) -> gl.DotOperandLayout:
    """Return the register layout of the first operand of an MMA whose result has `column_count` columns."""
    return gl.DotOperandLayout(0, get_mma_layout(use_wgmma, num_warps, column_count), 4)


@gluon.constexpr_function
def get_copy_layout(num_warps: int, column_count: int) -> gl.BlockedLayout:
    """Return a layout in which each thread holds 16 contiguous bytes of a row."""
    return gl.BlockedLayout([1, 16], [512 // column_count, column_count // 16], [num_warps, 1], [1, 0])


@gluon.jit
def allocate_tiles(COUNT: gl.constexpr, ROWS: gl.constexpr, COLUMNS: gl.constexpr) -> gl.shared_memory_descriptor:
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(min(COLUMNS, 128), 8, 2)
    return gl.allocate_shared_memory(gl.int8, [COUNT, ROWS, COLUMNS], LAYOUT)


@gluon.jit
def make_accumulator(VALUE: gl.constexpr, COLUMNS: gl.constexpr, tile: gl.tuple) -> gl.tensor:
    return gl.full([tile.block_m, COLUMNS], VALUE, gl.int32, get_mma_layout(tile.use_wgmma, tile.num_warps, COLUMNS))


@gluon.jit
def wait_for_copies(PENDING: gl.constexpr, tile: gl.tuple) -> None:
    """Make all but the latest PENDING copy groups visible to the MMAs of every warp."""
    async_copy.wait_group(PENDING)
    if tile.use_wgmma:
        hopper.fence_async_shared()
    sync_warps()


@gluon.jit
def start_mma(
    a: gl.tensor, b: gl.shared_memory_descriptor, acc: gl.tensor, tile: gl.tuple, USE_ACC: gl.constexpr = True
) -> Any:
    """Start acc + a @ b.T. With USE_ACC=False, `wgmma` ignores `acc`, which saves initializing its registers."""
    if tile.use_wgmma:
        return hopper.warpgroup_mma(a, b.permute((1, 0)), acc, use_acc=USE_ACC, is_async=True)
    else:
        # Without this warp barrier, ptxas hoists the loads of all later MMAs, which causes register spills.
        gl.inline_asm_elementwise("bar.warp.sync -1; mov.b32 $0, 0;", "=r", [], gl.int32, False, 1)
        return ampere.mma_v2(a, b.permute((1, 0)).load(gl.DotOperandLayout(1, acc.type.layout, 4)), acc)


@gluon.jit
def wait_for_mmas(pending: gl.tuple, tile: gl.tuple) -> gl.tuple:
    if tile.use_wgmma:
        results = hopper.warpgroup_mma_wait(0, deps=pending)
        return (results,) if len(pending) == 1 else results
    else:
        return pending
