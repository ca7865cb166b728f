"""Tiles for the matmul with no K loop."""

from spq_kernels.operands import round_up
from spq_kernels.plans.plan import TileConfig, split_into_subtiles
from spq_kernels.plans.targets import Target

# (block_m, subtile_n, num_warps). Warps are laid out along N, so each needs 8 columns.
_SHAPES = [(16, 128, 8), (16, 64, 4), (16, 32, 4), (16, 16, 2), (32, 128, 8), (32, 64, 8), (16, 64, 8)]
_MAX_OPERAND_REGISTERS = 184  # of a thread's 255
_MAX_FRAGMENT_REGISTERS = 64  # of the remaining 71, those that hold the MMA fragments of x
MAX_PRELOADED_VALUES = 24  # up to this many input values per thread, a prologue also preloads its gain and shift


def _count_operand_registers(tile: TileConfig, k_bytes: int, normed_channels: int) -> float:
    """Return the registers per thread. `k_bytes` and `normed_channels` include padding."""
    thread_count = 32 * tile.num_warps
    if normed_channels:
        values_per_thread = tile.block_m * normed_channels / thread_count
        input_registers = values_per_thread * (3 if values_per_thread <= MAX_PRELOADED_VALUES else 1.5)
    else:
        input_registers = tile.block_m * k_bytes / (4 * thread_count)
    fragment_registers = tile.block_m * tile.block_k // (4 * 32)  # every warp reads all rows of one K tile
    input_registers += max(0, fragment_registers - _MAX_FRAGMENT_REGISTERS)
    return input_registers + tile.subtile_n * (k_bytes / 4 + tile.block_m) / thread_count


def list_unrolled_tiles(k_bytes: int, normed_channels: int, target: Target) -> list[TileConfig]:
    """Return the tiles whose entire operands fit both the registers and shared memory.

    `normed_channels` is the width of the prologue's norm, or 0 without a prologue.
    """
    block_k = max(32, split_into_subtiles(k_bytes)[0])
    padded_k_bytes = round_up(k_bytes, block_k)
    padded_channels = normed_channels * padded_k_bytes // k_bytes
    tiles = [
        TileConfig(block_m, subtile_n, block_k=block_k, num_warps=num_warps, max_registers=255)
        for block_m, subtile_n, num_warps in _SHAPES
    ]
    return [
        tile
        for tile in tiles
        if _count_operand_registers(tile, padded_k_bytes, padded_channels) <= _MAX_OPERAND_REGISTERS
        and (tile.block_m + tile.subtile_n) * padded_k_bytes <= target.shared_bytes
    ]
