"""The public ops. Each has the signature of its reference and runs on the backend of its first argument."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any, NamedTuple, cast

import torch

from spq_kernels import reference
from spq_kernels.backends import backend
from spq_kernels.compatibility import set_variable
from spq_kernels.custom_ops import register_operator
from spq_kernels.operands import Codes
from spq_kernels.runtime.program_cache import ProgramCache, get_executor
from spq_kernels.runtime.recorder import Recording, record_launches


class OpCall(NamedTuple):
    """One call of an op. Ops do not modify their arguments, so a call can be repeated."""

    name: str
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    @property
    def device(self) -> torch.device:
        first_argument = self.arguments[0]
        return (first_argument.values if isinstance(first_argument, Codes) else first_argument).device

    @property
    def _launch_arguments(self) -> tuple[Any, ...]:
        return self.name, self.arguments, tuple(self.keywords.items())

    def run(self) -> Any:
        """Run the op on the backend of its device. Raises DeviceError if the kernels do not support that GPU."""
        if backend(self.device) == "reference":
            return self.run_reference()
        return _PROGRAM_CACHE(_launch_op, self.device, *self._launch_arguments)

    def run_reference(self) -> Any:
        """Run the op's PyTorch reference, on any device."""
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False):  # half precision is not exact
            return _REFERENCES[self.name](*self.arguments, **self.keywords)

    def record_launches(self) -> Recording:
        """Return the kernel launches of `run`, without executing them."""
        return record_launches(_launch_op, self._launch_arguments, self.device, get_executor(self.device).target)


_PROGRAM_CACHE = ProgramCache(capacity=512)
_HANDLER: ContextVar[Callable[[OpCall], Any] | None] = ContextVar("handler", default=None)
_REFERENCES: dict[str, Callable[..., Any]] = {}  # by op name; filled by `_define_op`


@cache
def _import_launchers() -> dict[str, Callable[..., Any]]:
    """Import the Triton launchers on first use, because Triton may not be installed."""
    from spq_kernels import gpu

    return {
        "attention": gpu.attention,
        "dense": gpu.dense,
        "embed_patches": gpu.embed_patches,
        "linear_activation": gpu.linear_activation,
        "linear_qkv": gpu.linear_qkv,
        "linear_residual": gpu.linear_residual,
        "mean_tokens": gpu.mean_tokens,
        "measure_scale": gpu.measure_scale,
        "mlp": gpu.mlp,
        "norm": gpu.norm,
        "quantize": gpu.quantize,
        "robust_range": gpu.robust_range,
    }


def _launch_op(name: str, arguments: tuple[Any, ...], keywords: tuple[tuple[str, Any], ...]) -> Any:
    return _import_launchers()[name](*arguments, **dict(keywords))


def intercept_ops(handler: Callable[[OpCall], Any]) -> AbstractContextManager[None]:
    """Pass every op call in this context to `handler`, whose result the op returns.

    A model then runs op by op, without replaying a recorded program.
    """
    return set_variable(_HANDLER, handler)


def is_intercepted() -> bool:
    """Return whether the caller is inside `intercept_ops`."""
    return _HANDLER.get() is not None


def _define_op[Op: Callable[..., Any]](name: str, reference_function: Op) -> Op:
    _REFERENCES[name] = reference_function

    def run_eagerly(*arguments: Any, **keywords: Any) -> Any:
        return (_HANDLER.get() or OpCall.run)(OpCall(name, arguments, keywords))

    call_operator = register_operator(name, run_eagerly, reference_function)

    @wraps(reference_function)
    def dispatch_op(*arguments: Any, **keywords: Any) -> Any:
        return (call_operator if torch.compiler.is_compiling() else run_eagerly)(*arguments, **keywords)

    return cast(Op, dispatch_op)


attention = _define_op("attention", reference.attention)
dense = _define_op("dense", reference.dense)
embed_patches = _define_op("embed_patches", reference.embed_patches)
linear_activation = _define_op("linear_activation", reference.linear_activation)
linear_qkv = _define_op("linear_qkv", reference.linear_qkv)
linear_residual = _define_op("linear_residual", reference.linear_residual)
mean_tokens = _define_op("mean_tokens", reference.mean_tokens)
measure_scale = _define_op("measure_scale", reference.measure_scale)
mlp = _define_op("mlp", reference.mlp)
norm = _define_op("norm", reference.norm)
quantize = _define_op("quantize", reference.quantize)
robust_range = _define_op("robust_range", reference.robust_range)
