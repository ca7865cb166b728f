"""Executor selection, and the cache that lets calls with the same signature skip recording and replay a program."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from functools import cache
from threading import Lock
from typing import Any

import torch
from torch import Tensor

from spq_kernels.backends import EXECUTOR_OVERRIDE, backend
from spq_kernels.compatibility import set_variable
from spq_kernels.plans.cache import get_cache_version
from spq_kernels.plans.targets import TARGETS
from spq_kernels.runtime.launch import ALIGNMENT
from spq_kernels.runtime.program import Executor, Program
from spq_kernels.runtime.recorder import is_recording, record_launches


def get_executor(device: torch.device) -> Executor:
    """Return the executor for tensors on `device`. CUDA devices ignore `override_executor`."""
    if device.type == "cuda":
        return _get_default_executor(device)
    return EXECUTOR_OVERRIDE.get() or _get_default_executor(device)


@cache
def _get_default_executor(device: torch.device) -> Executor:
    # Both modules import Triton, which may not be installed.
    if device.type == "cuda":
        from spq_kernels.runtime.cuda_executor import CudaExecutor

        return CudaExecutor.open(device)
    from spq_kernels.runtime.interpreter import InterpreterExecutor

    return InterpreterExecutor(TARGETS["sm_86"])


def prefers_packed(device: torch.device) -> bool:
    """Return whether 4-bit matmuls on `device` should have packed operands."""
    return backend(device) != "reference" and get_executor(device).target.has_int4


def override_executor(executor: Executor) -> AbstractContextManager[None]:
    """Inside the block, run the launches for CPU and meta tensors on `executor`."""
    return set_variable(EXECUTOR_OVERRIDE, executor)


def _compute_signature(values: Any, tensors: list[Tensor]) -> Hashable:
    """Return all properties of the nested `values` that a recording can depend on. Append its tensors to `tensors`."""
    parts: list[Hashable] = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
            parts.append((value.shape, value.stride(), value.dtype, value.device, value.data_ptr() % ALIGNMENT))
        else:
            parts.append(_compute_signature(value, tensors) if isinstance(value, (tuple, list)) else value)
    return tuple(parts)


def _make_key(
    function: Hashable, device: torch.device, arguments: tuple[Any, ...], inputs: list[Tensor]
) -> tuple[object, ...]:
    return function, get_executor(device), get_cache_version(), _compute_signature(arguments, inputs)


class ProgramCache:
    """An LRU cache of up to `capacity` programs, keyed by function, executor, plans and argument signature."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._lock = capacity, Lock()
        self._programs: OrderedDict[Hashable, Program] = OrderedDict()

    def __len__(self) -> int:
        return len(self._programs)

    def __call__(self, function: Callable[..., Any], device: torch.device, *arguments: Any) -> Any:
        """Return `function(*arguments)`, computed by its program, which is recorded first if it is not cached.

        Any tensor that `function` reads and that is not in `arguments` must keep its address and shape.
        """
        if is_recording():
            return function(*arguments)
        inputs: list[Tensor] = []
        key, executor = _make_key(function, device, arguments, inputs), get_executor(device)
        program = self._programs.get(key)
        if program is None:
            program = Program(record_launches(function, arguments, device, executor.target), executor)
        self._insert(key, program)
        return program(inputs)

    def run_if_cached(self, function: Callable[..., Any], device: torch.device, *arguments: Any) -> Any:
        """Return `function(*arguments)` if its program is cached, else None."""
        inputs: list[Tensor] = []
        key = _make_key(function, device, arguments, inputs)
        program = self._programs.get(key)
        if program is None:
            return None
        self._insert(key, program)
        return program(inputs)

    def _insert(self, key: Hashable, program: Program) -> None:
        """Store `program` as the most recently used entry, and evict the least recently used one if over capacity."""
        with self._lock:
            self._programs[key] = program
            self._programs.move_to_end(key)
            if len(self._programs) > self._capacity:
                self._programs.popitem(last=False)
