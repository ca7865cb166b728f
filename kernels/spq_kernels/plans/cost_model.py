"""Estimates of a matmul's clock cycles, from data sheets and machine code. They serve only to rank tiles."""

import math

from spq_kernels.operands import cdiv
from spq_kernels.plans.plan import TileConfig
from spq_kernels.plans.targets import RESERVED_SHARED_BYTES, Target

# Bandwidths and issue rates are per multiprocessor.
_CONTENDED_L2_BYTES_PER_CYCLE, _PEAK_L2_BYTES_PER_CYCLE = 20, 48
SHARED_BYTES_PER_CYCLE = 128
INSTRUCTIONS_PER_CYCLE = 128  # thread instructions, over a multiprocessor's four partitions
_LOAD_LATENCY_CYCLES = 700  # for a load that may miss L2
_NORM_INSTRUCTIONS, _EPILOGUE_INSTRUCTIONS = 10, 12  # per element
NORM_LAUNCH_CYCLES = 5000  # for a norm with small M, including the gap before its launch


def estimate_shared_bytes(tile: TileConfig, target: Target) -> int:
    """Return the shared memory that one block needs for its pipeline stages."""
    return (tile.block_m + tile.block_n) * tile.block_k * (tile.num_stages - (not target.has_wgmma))


def estimate_resident_blocks(tile: TileConfig, target: Target) -> int:
    """Return the number of blocks that fit one multiprocessor's registers and shared memory."""
    registers = tile.max_registers or min(255, 40 + 1.6 * tile.block_m * tile.block_n / (32 * tile.num_warps))
    block_bytes = estimate_shared_bytes(tile, target) + RESERVED_SHARED_BYTES
    memory_limit = (target.shared_bytes + RESERVED_SHARED_BYTES) // block_bytes
    return max(1, min(int(2048 // (registers * tile.num_warps)), memory_limit))


def _estimate_l2_bytes_per_cycle(program_count: int, target: Target) -> float:
    """A multiprocessor gets more of the L2 bandwidth when others are idle."""
    speedup = max(1, target.multiprocessors / max(1, program_count))
    return min(_PEAK_L2_BYTES_PER_CYCLE, _CONTENDED_L2_BYTES_PER_CYCLE * speedup)


def estimate_matmul_cycles(
    tile: TileConfig, program_count: int, k_bytes: int, epilogue_instructions: float, target: Target
) -> float:
    """Return the cycles of the tiled matmul. `epilogue_instructions` is per output element."""
    element_count, operand_bytes = tile.block_m * tile.block_n, (tile.block_m + tile.block_n) * k_bytes
    partition_fraction = min(tile.num_warps, 4) / 4
    mma_cycles = element_count * k_bytes / (1024 if target.capability in (86, 89) else 2048)
    load_cycles = operand_bytes / _estimate_l2_bytes_per_cycle(program_count, target)
    warps_n = 1 if tile.block_m >= tile.subtile_n else tile.num_warps  # each warp along N reads all rows
    fragment_bytes = (tile.block_m * warps_n + tile.block_n * tile.num_warps / warps_n) * k_bytes
    shared_cycles = (operand_bytes + fragment_bytes) / SHARED_BYTES_PER_CYCLE
    epilogue_cycles = element_count * epilogue_instructions / INSTRUCTIONS_PER_CYCLE
    bottleneck_cycles = max(mma_cycles, load_cycles, shared_cycles, epilogue_cycles)
    fill_count = cdiv(k_bytes, tile.block_k * (tile.num_stages - 1))  # each fill of the pipeline waits for memory
    stall_cycles = (fill_count - 1) * _LOAD_LATENCY_CYCLES
    loop_cycles = max(mma_cycles / partition_fraction, load_cycles, shared_cycles, stall_cycles)
    block_cycles = 2 * _LOAD_LATENCY_CYCLES + loop_cycles + 1.5 * epilogue_cycles / partition_fraction

    def estimate_wave_cycles(block_count: int) -> float:
        if block_count <= 1:
            return block_count * block_cycles
        # One block's stalls overlap another's work, but not perfectly.
        return math.hypot(block_count * bottleneck_cycles, block_cycles - bottleneck_cycles)

    resident_blocks = estimate_resident_blocks(tile, target)
    # Rounding up models wave quantization: the busiest multiprocessor determines the time.
    wave_count, remaining_blocks = divmod(cdiv(program_count, target.multiprocessors), resident_blocks)
    return wave_count * estimate_wave_cycles(resident_blocks) + estimate_wave_cycles(remaining_blocks)


def estimate_unrolled_cycles(
    tile: TileConfig, program_count: int, k_bytes: int, normed_channels: int, target: Target
) -> float:
    """Return the cycles of the matmul with no K loop. `normed_channels` is the width of its prologue's norm, or 0."""
    program_count = max(1, program_count)  # an empty batch has no programs
    wave_count = cdiv(program_count, target.multiprocessors)
    # Under dependent launch, the first wave loads its weights while the previous launch runs.
    weight_bytes = tile.subtile_n * k_bytes * (wave_count - target.has_wgmma)
    input_bytes = tile.block_m * (2 * normed_channels or k_bytes) * wave_count
    load_cycles = (weight_bytes + input_bytes) / _estimate_l2_bytes_per_cycle(program_count, target)
    fragment_bytes = (tile.subtile_n * 2 + tile.block_m * (1 + tile.num_warps)) * k_bytes  # each warp reads all rows
    instructions = tile.block_m * (normed_channels * _NORM_INSTRUCTIONS + tile.subtile_n * _EPILOGUE_INSTRUCTIONS)
    compute_cycles = wave_count * (fragment_bytes / SHARED_BYTES_PER_CYCLE + instructions / INSTRUCTIONS_PER_CYCLE)
    return 2 * _LOAD_LATENCY_CYCLES + max(load_cycles, compute_cycles) + min(load_cycles, compute_cycles) / wave_count
