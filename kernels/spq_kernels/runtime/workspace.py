"""Static memory planning: a call's temporaries share one allocation, and reuse bytes if their lifetimes allow."""

from collections.abc import Sequence

from spq_kernels.operands import round_up
from spq_kernels.runtime.launch import Buffer

_ALIGNMENT = 512  # bytes, as in PyTorch's allocator


def assign_offsets(buffers_by_step: Sequence[Sequence[Buffer]]) -> int:
    """Set the `offset` of each buffer that a step uses, and return the workspace's size in bytes."""
    lifetimes: dict[Buffer, range] = {}
    for step, buffers in enumerate(buffers_by_step):
        for buffer in buffers:
            lifetimes[buffer] = range(lifetimes[buffer].start if buffer in lifetimes else step, step + 1)
    assigned_by_step: list[list[Buffer]] = [[] for _ in buffers_by_step]
    for buffer in sorted(lifetimes, key=lambda buffer: -buffer.size):  # largest first, so that small ones fill the gaps
        buffer.offset = 0
        live_buffers = {other for step in lifetimes[buffer] for other in assigned_by_step[step]}
        for other in sorted(live_buffers, key=lambda other: other.offset):
            if buffer.offset + buffer.size <= other.offset:
                break
            buffer.offset = max(buffer.offset, round_up(other.offset + other.size, _ALIGNMENT))
        for step in lifetimes[buffer]:
            assigned_by_step[step].append(buffer)
    size = max((buffer.offset + buffer.size for buffer in lifetimes), default=0)
    # Round up to one of eight sizes per power of 2, so that PyTorch's allocator does not cache a block per batch size.
    return round_up(size, 1 << max(0, size.bit_length() - 4))
