"""Emulated shared memory, mbarriers, TMA and asynchronous MMAs, with the names of Gluon's API."""

import math
from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import TensorHandle

from tests.emulators.hopper.scheduler import require

_TRITON_DTYPES = {torch.int8: tl.int8, torch.float16: tl.float16}
_NUMPY_DTYPES = {tl.int8: np.int8, tl.float16: np.float16, tl.int32: np.int32}
_UNINITIALIZED_VALUE = 0x5A


def to_int(value):
    return int(value.handle.data.item() if isinstance(value, tl.tensor) else getattr(value, "value", value))


def _make_tensor(array, dtype):
    return tl.tensor(TensorHandle(array, dtype), tl.block_type(dtype, list(array.shape)))


class TensorDescriptor:
    layout = None

    def __init__(self, tensor, box, is_constant):
        self.matrix, self.is_constant = tensor.detach().view(-1, tensor.shape[-1]).numpy(), is_constant
        self.dtype, self.block_shape = _TRITON_DTYPES[tensor.dtype], box
        self.block_type = SimpleNamespace(nbytes=math.prod(box) * tensor.itemsize)

    def get_copy_regions(self, offsets, box):
        """Return the in-bounds regions of the matrix and of `box` for a TMA copy at `offsets` (row, column)."""
        row, column = map(to_int, offsets)
        require(
            min(row, column) >= 0 and column * self.matrix.itemsize % 16 == 0,
            f"TMA offsets must be non-negative and 16-byte aligned, got {row, column}",
        )
        require(
            box.shape == self.block_shape and box.array.flags.c_contiguous,
            f"a TMA copy needs a contiguous buffer of shape {self.block_shape}, got shape {box.shape}",
        )
        matrix_region = self.matrix[row : row + box.shape[0], column : column + box.shape[1]]
        return matrix_region, box.array[: matrix_region.shape[0], : matrix_region.shape[1]]


class _Barrier:
    def __init__(self):
        self.count = self.pending = None
        self.phase = self.bytes = 0

    def update(self, arrivals, nbytes):
        self.pending, self.bytes = self.pending - arrivals, self.bytes + nbytes
        if self.pending == self.bytes == 0:
            self.phase, self.pending = self.phase + 1, self.count


class _SharedBuffer:
    """A shared-memory buffer. All of its views share one `state`."""

    def __init__(self, scheduler, array, dtype, state=None):
        self._scheduler, self.array, self.dtype, self.shape = scheduler, array, dtype, array.shape
        self.state = state or SimpleNamespace(readers=0, is_loading=False, is_unfenced=False)

    def permute(self, order):
        return _SharedBuffer(self._scheduler, self.array.transpose(order), self.dtype, self.state)

    def reinterpret(self, dtype, shape, layout):
        return _SharedBuffer(self._scheduler, self.array.view(_NUMPY_DTYPES[dtype]).reshape(shape), dtype, self.state)

    def overwrite(self, values):
        require(not self.state.readers and not self.state.is_loading, "shared memory overwritten in flight")
        self.array[:] = values

    def add_async_reader(self):
        require(not self.state.is_loading, "shared memory read before it arrived")
        require(not self.state.is_unfenced, "shared memory read before its writers fenced and synchronized")
        self.state.readers += 1

    def remove_async_reader(self):
        self.state.readers -= 1

    def load(self, layout):
        require(not self.state.is_loading, "shared memory read before it arrived")
        return _make_tensor(self.array.copy(), self.dtype)

    def store(self, values):
        require(not self._scheduler.running.mmas, "accumulators read while their MMAs were in flight")
        require(
            values.dtype == self.dtype and values.handle.data.shape == self.shape,
            f"a store needs {self.dtype} {self.shape}, got {values.dtype} {values.handle.data.shape}",
        )
        self.overwrite(values.handle.data)
        self.state.is_unfenced = True
        self._scheduler.running.unfenced_writes.append(self)


class _SharedArray:
    def __init__(self, items, shape):
        self._items, self.shape = items, shape

    def index(self, index):
        """Return None for an index out of range. Only its use is an error, since an arrival may be predicated off."""
        return self._items[to_int(index)] if 0 <= to_int(index) < len(self._items) else None


class Hardware:
    def __init__(self, scheduler):
        self._scheduler = scheduler

    def allocate_shared_memory(self, dtype, shape, layout):
        count, *box = shape = [to_int(size) for size in shape]
        if dtype == tl.int64:
            return _SharedArray([_Barrier() for _ in range(count)], shape)
        return _SharedArray(
            [
                _SharedBuffer(self._scheduler, np.full(box, _UNINITIALIZED_VALUE, _NUMPY_DTYPES[dtype]), dtype)
                for _ in range(count)
            ],
            shape,
        )

    def wait_for_previous_grid(self, dependent):
        self._scheduler.running.has_waited_for_grid = True

    def barrier(self):
        partition = self._scheduler.running
        while partition.pending_until_barrier:
            partition.pending_until_barrier.pop()()

    def fence_async_shared(self):
        if partition := self._scheduler.running:
            partition.pending_until_barrier += [
                partial(setattr, box.state, "is_unfenced", False) for box in partition.unfenced_writes
            ]
            partition.unfenced_writes = []

    def init(self, barrier, count):
        barrier.count = barrier.pending = count

    def invalidate(self, barrier):
        require(barrier.bytes == 0, f"a barrier was invalidated with {barrier.bytes} bytes outstanding")

    def wait(self, barrier, phase):
        parity = to_int(phase)
        self._scheduler.pause(lambda: barrier.phase % 2 != parity)

    def expect(self, barrier, nbytes):
        require(barrier.pending > 0, "too many arrivals")
        barrier.update(1, to_int(nbytes))
        self._scheduler.pause()

    def arrive(self, barrier, pred=True):
        if to_int(pred):
            self.expect(barrier, 0)

    def _require_grid_wait(self, descriptor):
        require(
            descriptor.is_constant or self._scheduler.running.has_waited_for_grid,
            "a copy started before wait_for_previous_grid",
        )

    def async_load(self, descriptor, offsets, barrier, box):
        self._require_grid_wait(descriptor)
        source, target = descriptor.get_copy_regions(offsets, box)
        box.overwrite(0)
        box.state.is_loading = True

        def complete_load():
            target[:], box.state.is_loading = source, False
            barrier.update(0, -box.array.nbytes)

        self._scheduler.copies.append(complete_load)

    def async_store(self, descriptor, offsets, box):
        self._require_grid_wait(descriptor)
        box.add_async_reader()
        np.copyto(*descriptor.get_copy_regions(offsets, box))
        self._scheduler.running.stores.append([box])

    def _retire(self, in_flight, pending):
        while len(in_flight) > to_int(pending):
            self._scheduler.running.pending_until_barrier += [box.remove_async_reader for box in in_flight.pop(0)]

    def store_wait(self, pending):
        self._retire(self._scheduler.running.stores, pending)

    def copy_async(self, box, pointers, mask=None):
        require(self._scheduler.running.has_waited_for_grid, "a copy started before wait_for_previous_grid")
        box.overwrite((tl.load(pointers) if mask is None else tl.load(pointers, mask, 0)).handle.data)
        box.state.is_loading = True
        self._scheduler.running.copy_groups[-1].append(box)

    def commit_group(self):
        self._scheduler.running.copy_groups.append([])

    def wait_group(self, pending):
        partition = self._scheduler.running
        while len(partition.copy_groups) - 1 > to_int(pending):
            for box in partition.copy_groups.pop(0):
                box.state.is_loading, box.state.is_unfenced = False, True
                partition.unfenced_writes.append(box)

    def warpgroup_mma(self, a, b, acc, is_async, use_acc=True):
        """Start an asynchronous MMA. An `a` in registers holds attention weights, which are unsigned."""
        boxes = [operand for operand in (a, b) if isinstance(operand, _SharedBuffer)]
        for box in boxes:
            box.add_async_reader()
        self._scheduler.running.mmas.append(boxes)
        left = a.array if isinstance(a, _SharedBuffer) else a.handle.data.view(np.uint8)
        products = left.astype(np.float32) @ b.array.astype(np.float32)  # exact: at most 128 terms, each below 2**15
        return _make_tensor(acc.handle.data * to_int(use_acc) + products.astype(np.int32), tl.int32)

    def warpgroup_mma_wait(self, pending, deps):
        self._scheduler.pause()
        self._retire(self._scheduler.running.mmas, pending)
        return deps[0] if len(deps) == 1 else deps
