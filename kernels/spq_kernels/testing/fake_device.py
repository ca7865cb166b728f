"""Stub executors for machines without a GPU: launches are recorded or compiled, but never executed."""

from collections.abc import Callable, Sequence
from typing import Any

from cuda.bindings import driver as cuda

from spq_kernels.plans.targets import Target
from spq_kernels.runtime.cuda_executor import CudaExecutor
from spq_kernels.runtime.driver import Driver
from spq_kernels.runtime.launch import Launch
from spq_kernels.runtime.program import Step


class _NullDriverApi:
    """A substitute for `cuda.bindings.driver` whose calls succeed and do nothing."""

    def cuTensorMapEncodeTiled(self, *_: Any) -> tuple[int, Any]:
        return 0, cuda.CUtensorMap()

    def __getattr__(self, name: str) -> Callable[..., tuple[int, int]]:
        setattr(self, name, lambda *_: (0, 0))  # success, and a handle
        return getattr(self, name)


def create_null_executor(target: Target, api: Any = None) -> CudaExecutor:
    """Return an executor that compiles and does all the host work of a call, but needs no GPU.

    Its driver calls go to `api` if that is given, and otherwise do nothing.
    """
    return CudaExecutor(target, Driver(0, api or _NullDriverApi()), lambda: 0)


class DryRunExecutor:
    """An executor that neither compiles nor runs launches, for use with `collect_launches` on meta tensors."""

    def __init__(self, target: Target) -> None:
        self.target = target

    def load(self, launches: Sequence[Launch]) -> None:
        """Do nothing, since no launch will run."""

    def prepare(self, launches: Sequence[Launch]) -> Step:
        return lambda base_tensors: None

    def is_capturing(self) -> bool:
        return False
