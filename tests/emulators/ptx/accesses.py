"""One instruction's reads or writes of one array of bytes."""

from typing import NamedTuple

import numpy as np

from tests.emulators.ptx.faults import Fault, PtxFault


class Access(NamedTuple):
    """Each thread touches one aligned slot of `size` bytes. Any per-byte array can be indexed this way."""

    slots: np.ndarray
    size: int

    def gather(self, array):
        """Return the accessed elements of `array` as [threads, size]."""
        return self._view_slots(array).take(self.slots).view(array.dtype).reshape(-1, self.size)

    def scatter(self, array, rows):
        """Write `rows` to `array`. If several threads share a slot, one of their rows is kept."""
        self._view_slots(array).put(self.slots, self._view_slots(np.ascontiguousarray(rows, array.dtype).reshape(-1)))

    def fill(self, array, value):
        self.scatter(array, np.full(self.size, value))

    def select(self, selection):
        return Access(self.slots[selection], self.size)

    def _view_slots(self, array):
        return array[: len(array) - len(array) % self.size].view(f"V{self.size * array.itemsize}")

    def update_atomically(self, array, combine, values):
        """Apply the threads' updates in order, and return the value that each thread read."""
        order = np.argsort(self.slots, kind="stable")
        access, totals = self.select(order), values[order]
        starts = np.diff(access.slots, prepend=-1) != 0
        ends = np.roll(starts, -1)
        before = access.gather(array).view(values.dtype).reshape(-1)
        totals[starts] = combine(before, totals)[starts]
        distance = 1
        while (same_slot := access.slots[distance:] == access.slots[:-distance]).any():  # a scan within each slot
            totals[distance:] = np.where(same_slot, combine(totals[:-distance], totals[distance:]), totals[distance:])
            distance *= 2
        access.select(ends).scatter(array, totals[ends].view(np.uint8))
        previous_values = np.empty_like(values)
        previous_values[order] = np.where(starts, before, np.roll(totals, 1))
        return previous_values


def raise_fault_if_any(is_faulty, kind, describe):
    """`is_faulty` has one row per thread. `describe` formats the message for the first faulty thread."""
    if np.count_nonzero(is_faulty):
        raise PtxFault(kind, describe(np.nonzero(is_faulty)[0][0]))


def check_alignment(addresses, size, space):
    raise_fault_if_any(
        addresses & (size - 1), Fault.MISALIGNED, lambda i: f"{size} bytes at {space} address {addresses[i]:#x}"
    )
