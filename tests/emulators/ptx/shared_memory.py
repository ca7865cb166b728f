"""The shared memory of several programs, with checks for bounds, unfinished copies and races between warps.

Warps run here in lockstep, so a race never shows as a wrong value. It is found from which warps have touched each
byte since the last barrier.
"""

from typing import NamedTuple

import numpy as np

from tests.emulators.ptx.accesses import Access, check_alignment, raise_fault_if_any
from tests.emulators.ptx.faults import Fault

READY, UNWRITTEN, IN_FLIGHT = 0, 1, 2


class SharedAccess(NamedTuple):
    access: Access
    threads: np.ndarray
    warp_bits: np.ndarray  # [threads, 1]
    start: int  # with `end`, bounds the addresses within a program
    end: int

    def select(self, selection):
        return SharedAccess(
            self.access.select(selection), self.threads[selection], self.warp_bits[selection], self.start, self.end
        )


class AccessTracker:
    """A mask of the warps that accessed each byte. It is updated lazily, since a barrier clears most requests."""

    def __init__(self, shape, dtype):
        self._warp_masks = np.zeros(shape, dtype)  # [programs, bytes]
        self._is_empty = True
        self._pending = []

    def add(self, request):
        self._pending.append(request)

    def get_warp_bits(self, request):
        """Return the warp masks [threads, size] of the bytes in `request`, or None if no byte is marked."""
        self._apply_pending(request.start, request.end)
        return None if self._is_empty else request.access.gather(self._warp_masks.reshape(-1))

    def clear(self, programs):
        if not programs.all():
            self._apply_pending(0, self._warp_masks.shape[1])
        if not self._is_empty:
            self._warp_masks[programs] = 0
        self._is_empty |= programs.all()
        self._pending = []

    def _apply_pending(self, start, end):
        requests, self._pending, warp_masks = self._pending, [], self._warp_masks.reshape(-1)
        for request in requests:
            if request.end <= start or end <= request.start:
                self._pending.append(request)
                continue
            self._is_empty = False
            access, bits = request.access, request.warp_bits
            while len(bits):  # where warps share a slot, each round records one of them
                expected = access.gather(warp_masks) | bits
                access.scatter(warp_masks, expected)
                lost = np.unique(np.flatnonzero(expected & ~access.gather(warp_masks)) // access.size)
                access, bits = access.select(lost), bits[lost]


class SharedMemory:
    """`threads` lists those that take part. Addresses have an element for each, and data is [threads, size] bytes."""

    def __init__(self, size, program_indices, warps, programs):
        """For each thread, give its program's index in this batch, its warp in that program, and the program id."""
        shape = program_indices[-1] + 1, size + -size % 16
        self._size, self._origins, self._warps, self._programs = size, program_indices * shape[1], warps, programs
        self._warp_bits = (1 << warps).astype(np.min_scalar_type(1 << int(warps[-1])))[:, None]
        self._bytes = np.zeros(shape, np.uint8).reshape(-1)
        self._states = np.full_like(self._bytes, UNWRITTEN)
        self._reads, self._writes, self._atomics = (AccessTracker(shape, self._warp_bits.dtype) for _ in range(3))
        self._committed = np.zeros_like(program_indices)  # each thread's count of cp.async groups
        self._copies = []  # the copies in flight: a request, and the group of each of its threads

    def load(self, addresses, size, threads):
        request = self._make_request(addresses, size, threads)
        self._check_readable(request)
        self._check_other_warps(self._atomics, request, Fault.READ_AFTER_WRITE)
        self._reads.add(request)
        return request.access.gather(self._bytes)

    def store(self, addresses, data, threads):
        request = self._make_request(addresses, data.shape[1], threads)
        self._overwrite(request, data, READY)
        self._writes.add(request)

    def update_atomically(self, addresses, combine, values, threads):
        request = self._make_request(addresses, values.itemsize, threads)
        self._check_readable(request)
        self._check_other_warps(self._writes, request, Fault.WRITE_AFTER_WRITE)
        self._check_other_warps(self._reads, request, Fault.WRITE_AFTER_READ)
        self._atomics.add(request)
        return request.access.update_atomically(self._bytes, combine, values)

    def start_copy(self, addresses, data, threads):
        request = self._make_request(addresses, data.shape[1], threads)
        self._overwrite(request, data, IN_FLIGHT)
        self._copies.append((request, self._committed[threads]))

    def commit_copies(self, threads):
        self._committed[threads] += 1

    def wait_for_copies(self, threads, groups_left):
        """A copy counts as written here, so other warps need a barrier after the wait."""
        finished = np.zeros_like(self._committed)
        finished[threads] = self._committed[threads] - groups_left
        copies, self._copies = self._copies, []
        for request, groups in copies:
            done = groups < finished[request.threads]
            if not done.all():
                self._copies.append((request.select(~done), groups[~done]) if done.any() else (request, groups))
            if done.any():
                completed = request if done.all() else request.select(done)
                completed.access.fill(self._states, READY)
                self._writes.add(completed)

    def synchronize(self, programs):
        """`programs` is a mask of those at the barrier."""
        for tracker in (self._reads, self._writes, self._atomics):
            tracker.clear(programs)

    def _make_request(self, addresses, size, threads):
        start, end = int(addresses.min(initial=self._size)), int(addresses.max(initial=-size)) + size
        if end > self._size:
            where = f"{size} bytes at shared address {end - size:#x}, of {self._size:#x}"
            raise_fault_if_any(
                addresses == end - size, Fault.OUT_OF_BOUNDS, lambda i: f"{where}, {self._format_thread(threads[i])}"
            )
        check_alignment(addresses, size, "shared")
        access = Access((self._origins[threads] + addresses) // size, size)
        return SharedAccess(access, threads, self._warp_bits.take(threads, 0), start, end)

    def _check_readable(self, request):
        if np.count_nonzero(states := request.access.gather(self._states)):
            self._raise_fault_if_any(states == IN_FLIGHT, request, Fault.COPY_IN_FLIGHT)
            self._raise_fault_if_any(states == UNWRITTEN, request, Fault.UNWRITTEN_SHARED)
        if (writers := self._writes.get_warp_bits(request)) is not None:
            # Warps that all wrote a byte wrote the same value, so each of them may read it.
            self._raise_fault_if_any(
                (writers != 0) & (writers & request.warp_bits == 0), request, Fault.READ_AFTER_WRITE
            )

    def _overwrite(self, request, data, state):
        changed = request.access.gather(self._bytes) != data  # to write what is there already is harmless
        self._raise_fault_if_any(
            changed & (request.access.gather(self._states) == IN_FLIGHT), request, Fault.COPY_IN_FLIGHT
        )
        self._check_other_warps(self._reads, request, Fault.WRITE_AFTER_READ, changed)
        self._check_other_warps(self._writes, request, Fault.WRITE_AFTER_WRITE, changed)
        self._check_other_warps(self._atomics, request, Fault.WRITE_AFTER_WRITE)
        request.access.scatter(self._bytes, data)
        self._raise_fault_if_any(request.access.gather(self._bytes) != data, request, Fault.WRITE_AFTER_WRITE)
        request.access.fill(self._states, state)

    def _check_other_warps(self, tracker, request, kind, where=True):
        if (warps := tracker.get_warp_bits(request)) is not None:
            self._raise_fault_if_any((warps & ~request.warp_bits != 0) & where, request, kind)

    def _raise_fault_if_any(self, is_faulty, request, kind):
        def describe(i):
            address = request.access.slots[i] * request.access.size - self._origins[request.threads[i]]
            return f"shared address {address:#x}, {self._format_thread(request.threads[i])}"

        raise_fault_if_any(is_faulty, kind, describe)

    def _format_thread(self, thread):
        return f"warp {self._warps[thread]} of program {self._programs[thread]}"
