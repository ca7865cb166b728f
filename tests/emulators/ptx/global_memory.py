"""The CPU memory that a launch may touch, with checks for bounds and for races between its programs."""

import ctypes
from bisect import bisect_right
from functools import cached_property

import numpy as np

from tests.emulators.ptx.accesses import Access, check_alignment, raise_fault_if_any
from tests.emulators.ptx.faults import Fault, PtxFault

NO_WRITER, MULTIPLE_WRITERS = 0, -1  # a byte's writer is one of these, or a program's number plus one


class Allocation:
    def __init__(self, start, end):
        self.origin = start - start % 16  # so that aligned addresses are aligned offsets
        self.bytes = np.frombuffer((ctypes.c_uint8 * (end - self.origin)).from_address(self.origin), np.uint8)
        self.written = False
        self.reads = []  # most allocations are never written, so reads are checked only after the launch

    @cached_property
    def writers(self):
        return np.zeros(len(self.bytes), np.int32)

    def record_writers(self, access, programs):
        """Return a mask [threads, size] of the bytes that another program had already written."""
        self.written = True
        writer_ids = np.repeat(programs.astype(np.int32) + 1, access.size).reshape(-1, access.size)
        previous_writers = access.gather(self.writers)
        access.scatter(self.writers, writer_ids)
        contested = (previous_writers != NO_WRITER) & (previous_writers != writer_ids)
        if (has_multiple_writers := contested | (access.gather(self.writers) != writer_ids)).any():
            rows, columns = np.nonzero(has_multiple_writers)
            self.writers[access.slots[rows] * access.size + columns] = MULTIPLE_WRITERS
        return contested

    def check_race(self, is_faulty, access, programs, description):
        def describe(i):
            return f"program {programs[i]} {description} at {self.origin + int(access.slots[i]) * access.size:#x}"

        raise_fault_if_any(is_faulty, Fault.GLOBAL_RACE, describe)


class GlobalMemory:
    """Addresses and programs have an element for each thread that takes part, and data is [threads, size] bytes."""

    def __init__(self, allocations):
        self._starts, self._ends = [], []
        for start, size in sorted(allocations):
            if self._ends and start < self._ends[-1]:  # views of one buffer
                self._ends[-1] = max(self._ends[-1], start + size)
            elif size:
                self._starts.append(start)
                self._ends.append(start + size)
        self._accessed_allocations = {}

    def load(self, addresses, size, programs, instruction):
        data = np.empty((len(addresses), size), np.uint8)
        for allocation, selection, access in self.locate(addresses, size):
            data[selection] = access.gather(allocation.bytes)
            allocation.reads.append((access, programs[selection], instruction))
        return data

    def store(self, addresses, data, programs):
        for allocation, selection, access in self.locate(addresses, data.shape[1]):
            new, old = data[selection], access.gather(allocation.bytes)
            contested = allocation.record_writers(access, programs[selection])
            access.scatter(allocation.bytes, new)
            is_faulty = (contested & (old != new)) | (access.gather(allocation.bytes) != new)
            allocation.check_race(is_faulty, access, programs[selection], "and another writer store different values")

    def update_atomically(self, addresses, combine, values, programs):
        previous_values = np.empty_like(values)
        for allocation, selection, access in self.locate(addresses, values.itemsize):
            allocation.record_writers(access, programs[selection])
            previous_values[selection] = access.update_atomically(allocation.bytes, combine, values[selection])
        return previous_values

    def check_reads(self):
        """Programs run in no fixed order, so a read races with any write of that byte by another program."""
        for allocation in self._accessed_allocations.values():
            for access, programs, instruction in allocation.reads if allocation.written else ():
                writers = access.gather(allocation.writers)
                is_faulty = (writers != NO_WRITER) & (writers != programs[:, None] + 1)
                try:
                    allocation.check_race(is_faulty, access, programs, "reads what another writes")
                except PtxFault as fault:
                    fault.instruction = instruction
                    raise

    def locate(self, addresses, size):
        """Return (allocation, thread selection, access) for each allocation that `addresses` refer to."""
        if not len(addresses):
            return []
        check_alignment(addresses, size, "global")
        index = self._find_allocation(int(addresses.min()), size)
        if int(addresses.max()) + size <= self._ends[index]:
            return [self._make_access(index, slice(None), addresses, size)]
        indices = np.searchsorted(self._starts, addresses, "right") - 1
        parts = [(index, indices == index) for index in np.unique(indices)]
        for _, selection in parts:
            self._find_allocation(int(addresses[selection].max()), size)
        return [self._make_access(index, selection, addresses, size) for index, selection in parts]

    def _find_allocation(self, address, size):
        index = bisect_right(self._starts, address) - 1
        if index < 0:
            raise PtxFault(Fault.OUT_OF_BOUNDS, f"{size} bytes at global address {address:#x}, below every allocation")
        start, end = self._starts[index], self._ends[index]
        if address + size > end:
            location = f"offset {address - start} of the {end - start}-byte global allocation at {start:#x}"
            raise PtxFault(Fault.OUT_OF_BOUNDS, f"{size} bytes at {location}")
        return index

    def _make_access(self, index, selection, addresses, size):
        if index not in self._accessed_allocations:
            self._accessed_allocations[index] = Allocation(self._starts[index], self._ends[index])
        allocation = self._accessed_allocations[index]
        return allocation, selection, Access((addresses[selection] - allocation.origin) // size, size)
