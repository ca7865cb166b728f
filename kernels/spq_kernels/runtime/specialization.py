"""The compile-time properties of a launch, which identify its kernel. This module does not import Triton."""

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spq_kernels.plans.plan import Plan
from spq_kernels.plans.targets import Target
from spq_kernels.runtime.launch import ALIGNMENT, CONSTANT_TYPES, Launch, RuntimeInt, View

_POINTER_TYPES = {
    torch.int8: "*i8",
    torch.uint8: "*u8",
    torch.int32: "*i32",
    torch.float16: "*fp16",
    torch.bfloat16: "*bf16",
    torch.float32: "*fp32",
    torch.float64: "*fp64",
}


@dataclass(frozen=True, eq=False)
class Parameter:
    """The compile-time properties of a run-time argument. Instances are interned, so that they hash quickly."""

    type: str
    multiple_of: int


_intern_parameter = cache(Parameter)


class KernelSpecialization(NamedTuple):
    """The cache key of a compiled kernel."""

    kernel: Any
    arguments: tuple[Any, ...]
    plan: Plan
    capability: int
    is_attention: bool


@dataclass(frozen=True, eq=False)
class Binary:
    """A compiled kernel."""

    hash: str
    metadata: Any  # Triton's
    asm: dict[str, Any]  # "ptx" and "cubin"


def _specialize_argument(argument: Any) -> Any:
    if isinstance(argument, tuple):
        return tuple.__new__(
            type(argument), [item if type(item) in CONSTANT_TYPES else _specialize_argument(item) for item in argument]
        )
    if isinstance(argument, RuntimeInt):
        return _intern_parameter("i32" if argument.value < 2**31 else "i64", argument.multiple_of)
    if not isinstance(argument, (View, Tensor)):
        return argument
    if argument.dtype not in _POINTER_TYPES:
        raise ValueError(f"an operand's dtype must be one of {list(_POINTER_TYPES)}, got {argument.dtype}")
    is_aligned = argument.is_aligned if isinstance(argument, View) else argument.data_ptr() % ALIGNMENT == 0
    return _intern_parameter(_POINTER_TYPES[argument.dtype], ALIGNMENT if is_aligned else 1)


def specialize_launch(launch: Launch, target: Target) -> KernelSpecialization:
    """Return what `launch` is compiled from. Raises ValueError if an operand has an unsupported dtype."""
    arguments = _specialize_argument(launch.arguments)
    return KernelSpecialization(launch.kernel, arguments, launch.plan, target.capability, launch.name == "attention")
