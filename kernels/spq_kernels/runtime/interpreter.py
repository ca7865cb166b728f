"""The executor that runs launches in Triton's interpreter."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import triton.language as tl
from torch import Tensor

from spq_kernels.plans.targets import Target
from spq_kernels.runtime.launch import Launch, RuntimeInt, map_leaves, resolve_views
from spq_kernels.runtime.program import Step


def to_interpreter_argument(leaf: Any) -> Any:
    """Convert a leaf of a launch's resolved arguments to the type that the interpreter expects."""
    if isinstance(leaf, RuntimeInt):
        return leaf.value
    return leaf.detach() if isinstance(leaf, Tensor) else leaf if callable(leaf) else tl.constexpr(leaf)


@dataclass(frozen=True)
class InterpreterExecutor:
    """Runs launches on CPU tensors, with the plans of `target`."""

    target: Target

    def load(self, launches: Sequence[Launch]) -> None:
        """Do nothing, since the interpreter does not compile."""

    def prepare(self, launches: Sequence[Launch]) -> Step:
        def run_launches(base_tensors: list[Tensor]) -> None:
            for launch in launches:
                arguments = map_leaves(to_interpreter_argument, resolve_views(launch.arguments, base_tensors))
                launch.kernel[(launch.program_count,)](*arguments)

        return run_launches

    def is_capturing(self) -> bool:
        return False
