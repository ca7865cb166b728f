"""Occupancy and roofline bounds of a launch. They are calculated from data sheets, not measured."""

from typing import Literal, NamedTuple

from spq_kernels.operands import round_up
from spq_kernels.plans.targets import RESERVED_SHARED_BYTES, Target
from spq_kernels.runtime.launch import LaunchCost

_PARTITION_COUNT, _REGISTERS_PER_PARTITION = 4, 16384  # of a multiprocessor; each warp runs in one partition


class HardwareLimits(NamedTuple):
    operations_per_second: dict[int, float]  # by operand bits, on dense tensor cores; fp16 accumulates in fp32
    bytes_per_second: float
    max_resident_warps: int  # per multiprocessor
    max_resident_blocks: int


HARDWARE_LIMITS = {
    86: HardwareLimits({4: 568e12, 8: 284e12, 16: 71e12}, 936e9, 48, 16),  # RTX 3090
    90: HardwareLimits({8: 1979e12, 16: 989e12}, 3.0e12, 64, 32),  # H100
}


class Occupancy(NamedTuple):
    blocks: int  # resident on one multiprocessor
    fraction: float  # of the multiprocessor's warp slots


class Roofline(NamedTuple):
    microseconds: float
    bound: Literal["arithmetic", "memory"]


def compute_occupancy(target: Target, num_warps: int, registers: int, shared_bytes: int) -> Occupancy:
    """Return the occupancy of blocks of `num_warps` warps, with `registers` per thread and `shared_bytes` per block.

    `target.capability` must be a key of HARDWARE_LIMITS.
    """
    limits = HARDWARE_LIMITS[target.capability]
    register_limit = _REGISTERS_PER_PARTITION // round_up(32 * registers, 256) * _PARTITION_COUNT // num_warps
    memory_limit = (target.shared_bytes + RESERVED_SHARED_BYTES) // round_up(shared_bytes + RESERVED_SHARED_BYTES, 128)
    blocks = min(register_limit, memory_limit, limits.max_resident_warps // num_warps, limits.max_resident_blocks)
    return Occupancy(blocks, blocks * num_warps / limits.max_resident_warps)


def compute_roofline(target: Target, cost: LaunchCost) -> Roofline:
    """Return the time at peak arithmetic or at peak bandwidth, whichever is longer, with no cache hits or launch gap.

    `target.capability` must be a key of HARDWARE_LIMITS.
    """
    limits = HARDWARE_LIMITS[target.capability]
    return max(
        Roofline(1e6 * 2 * cost.multiply_adds / limits.operations_per_second[cost.operand_bits or 8], "arithmetic"),
        Roofline(1e6 * cost.bytes / limits.bytes_per_second, "memory"),
    )
