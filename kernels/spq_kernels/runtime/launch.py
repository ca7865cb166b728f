"""A recorded launch. Its arguments are nested tuples, and every plain Python value in them is a compile-time constant.

A call's *base tensors* hold all the memory that differs between calls: the workspace, the inputs, then the outputs.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spq_kernels.plans.plan import Plan, Problem, TileConfig

ALIGNMENT = 16  # bytes; an address that is a multiple of this gets vector loads
CONSTANT_TYPES = frozenset({bool, int, float, str})  # most leaves; skipping them halves the time of a traversal
WORKSPACE_INDEX = 0  # among a call's base tensors


class LaunchCost(NamedTuple):
    """The inputs of the roofline model. The field names are JSON keys in the GPU reports."""

    bytes: int  # the minimum traffic on the memory bus
    multiply_adds: int = 0
    operand_bits: int | None = None  # of the MMAs: 4, 8 or 16


@dataclass(frozen=True)
class RuntimeInt:
    """An integer that is passed at run time, so that another value needs no recompilation: an int32 if it fits."""

    value: int
    multiple_of: int = 1


@dataclass(eq=False)
class Buffer:
    """Memory that differs between calls: an input, an output, or a part of the workspace."""

    size: int  # bytes
    base_index: int = WORKSPACE_INDEX  # the base tensor that holds it
    offset: int = 0  # bytes from that tensor's first element


@dataclass(eq=False, slots=True)
class View:
    """A placeholder for a tensor in a buffer. Any actual tensor in a launch is a constant, such as a weight."""

    buffer: Buffer
    offset: int  # bytes
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def is_aligned(self) -> bool:
        return self.offset % ALIGNMENT == 0

    def to_tensor(self, base_tensors: list[Tensor]) -> Tensor:
        """Return the tensor that this view denotes in the call with `base_tensors`."""
        base = base_tensors[self.buffer.base_index]
        byte_offset = base.storage_offset() * base.itemsize + self.buffer.offset + self.offset
        empty = torch.empty(0, dtype=self.dtype, device=base.device)
        return empty.set_(base.untyped_storage(), byte_offset // self.dtype.itemsize, self.shape, self.strides)


@dataclass(frozen=True)
class Strided:
    """Marks a tensor whose strides are passed to the kernel. Every unmarked tensor must be contiguous."""

    tensor: Tensor


class TensorMap(NamedTuple):
    """Marks a tensor that Hopper's TMA copies to or from shared memory, as a matrix of shape [-1, tensor.shape[-1]]."""

    tensor: Any  # its address and its row length in bytes are multiples of ALIGNMENT
    box: tuple[int, int]  # the rows and columns of one copy


@dataclass(frozen=True, eq=False)
class Launch:
    """One kernel launch on a one-dimensional grid of `program_count` programs."""

    name: str  # shown in reports
    kernel: Any
    problem: Problem
    plan: Plan
    program_count: int
    cost: LaunchCost
    arguments: tuple[Any, ...]  # in the order of the kernel's parameters
    parameters: list[Any]  # the run-time leaves of `arguments`, in order: View, Tensor, RuntimeInt or TensorMap

    @property
    def tile(self) -> TileConfig:
        return self.plan.tile

    def list_views(self) -> list[View]:
        """Return the operands that differ between calls."""
        operands = (leaf.tensor if type(leaf) is TensorMap else leaf for leaf in self.parameters)
        return [operand for operand in operands if type(operand) is View]


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to each leaf of the nested tuples and lists in `value`, and keep the containers' types.

    This takes a tenth of the time of pytree's `tree_map`, and a model has thousands of leaves.
    """
    if not isinstance(value, (tuple, list)):
        return function(value)
    items = [map_leaves(function, item) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


def iter_leaves(value: Any) -> Iterator[Any]:
    """Yield the leaves of the nested tuples and lists in `value`, in order."""
    if not isinstance(value, (tuple, list)):
        yield value
        return
    for item in value:
        if isinstance(item, (tuple, list)):
            yield from iter_leaves(item)
        else:
            yield item


def resolve_views(value: Any, base_tensors: list[Tensor]) -> Any:
    """Replace each View in `value` by its tensor in the call with `base_tensors`."""
    return map_leaves(lambda leaf: leaf.to_tensor(base_tensors) if isinstance(leaf, View) else leaf, value)


def count_bytes(*operands: Any) -> int:
    """Return the total bytes of the tensors in `operands`, which may be nested."""
    return sum(leaf.nbytes for leaf in iter_leaves(operands) if isinstance(leaf, Tensor))
