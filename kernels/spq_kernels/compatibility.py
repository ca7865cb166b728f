"""Workarounds for the differences between the required versions and Python 3.12, torch 2.11 and Triton 3.6.

The GPU report also runs in that older environment. Importing this module does not import Triton.
"""

import atexit
import sys
from collections import namedtuple
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple

# Replaces None in kernel arguments, since Triton 3.6 cannot compare a tuple that contains None.
NONE_SENTINEL = False


@cache
def add_sentinel_field(tuple_type: Any) -> Any:
    """Return the named tuple `tuple_type` with a constant field appended.

    Triton 3.6 updates a tuple's type only when it fills in a direct field, not a nested one.
    """
    return namedtuple(tuple_type.__name__, (*tuple_type._fields, "end"), defaults=(False,))


@contextmanager
def set_variable[T](variable: ContextVar[T], value: T) -> Iterator[None]:
    """Set `variable` inside the block. From Python 3.14, `variable.set(value)` is itself such a context manager."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


class GluonBuiltins(NamedTuple):
    """The Gluon operations that Triton renamed after 3.6."""

    sync_warps: Any  # a barrier for the warps of one partition
    tma_load: Any
    tma_store: Any
    copy_async: Any  # `cp.async`, from global to shared memory
    reinterpret: Any  # of a shared-memory descriptor, which is its first argument


def get_gluon_builtins() -> GluonBuiltins:
    """Return the operations of the installed Triton."""
    from triton.experimental.gluon import language as gl
    from triton.experimental.gluon.language.nvidia.ampere import async_copy
    from triton.experimental.gluon.language.nvidia.hopper import tma

    if hasattr(tma, "async_load"):
        return GluonBuiltins(
            gl.barrier, tma.async_load, tma.async_store, async_copy.async_load, gl.shared_memory_descriptor.reinterpret
        )
    return GluonBuiltins(
        gl.thread_barrier,
        tma.async_copy_global_to_shared,
        tma.async_copy_shared_to_global,
        async_copy.async_copy_global_to_shared,
        gl.shared_memory_descriptor._reinterpret,
    )


def register_inductor_fallback(overload: Any) -> None:
    """Register the op `overload` as an Inductor fallback.

    Inductor logs an unregistered op with the whole graph of its inputs, which in torch 2.11 takes time exponential in
    the graph's depth. Importing Inductor takes seconds, so this does nothing until it has been imported.
    """
    lowering = sys.modules.get("torch._inductor.lowering")
    if lowering is not None and overload not in lowering.lowerings:
        lowering.make_fallback(overload, warn=False)


_RETAINED_MODULES: list[Any] = []


@atexit.register
def _retain_modules() -> None:
    """Make Python clear the globals of Triton's and spq's modules at exit, which it does only for live modules.

    `torch.library` holds spq's functions beyond exit, and through their globals this list and Triton's objects.
    Triton 3.9 would report those as leaks on stderr.
    """
    packages = "triton", "spq_kernels"
    _RETAINED_MODULES.extend(module for name, module in list(sys.modules.items()) if name.split(".")[0] in packages)
