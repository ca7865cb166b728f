"""Programs: recordings that are compiled and can run on any inputs of the recorded shapes."""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, Protocol

import torch
from torch import Tensor

from spq_kernels.plans.targets import Target
from spq_kernels.runtime.launch import WORKSPACE_INDEX, Buffer, Launch, View, iter_leaves, map_leaves
from spq_kernels.runtime.recorder import LAUNCH_COLLECTORS, Recording, TorchStep
from spq_kernels.runtime.workspace import assign_offsets

Step = Callable[[list[Tensor]], None]  # takes a call's base tensors: the workspace, the inputs, then the outputs


class Executor(Protocol):
    """Runs launches, on a GPU or in Triton's interpreter."""

    @property
    def target(self) -> Target:
        """The GPU that plans are selected for."""

    def load(self, launches: Sequence[Launch]) -> None:
        """Compile `launches`, in parallel."""

    def prepare(self, launches: Sequence[Launch]) -> Step:
        """Return a step that runs the consecutive `launches`, which must have been loaded."""

    def is_capturing(self) -> bool:
        """Return whether the caller is capturing a CUDA graph on the current stream."""


def _list_workspace_buffers(step: Launch | TorchStep) -> list[Buffer]:
    leaves = step.list_views() if isinstance(step, Launch) else iter_leaves(step)
    return [leaf.buffer for leaf in leaves if isinstance(leaf, View) and leaf.buffer.base_index == WORKSPACE_INDEX]


class Program:
    """An executable recording.

    It holds no device memory except its constants. Each call allocates its own workspace and outputs, so concurrent
    threads and streams need no lock.
    """

    def __init__(self, recording: Recording, executor: Executor) -> None:
        self.launches, self._device, self._result = recording.launches, recording.device, recording.result
        self._outputs = [leaf for leaf in iter_leaves(recording.result) if isinstance(leaf, View)]
        for base_index, buffer in enumerate(recording.inputs + [view.buffer for view in self._outputs], 1):
            assert buffer.base_index == WORKSPACE_INDEX, "each result must be a new tensor"
            buffer.base_index = base_index
        for view in self._outputs:
            view_bytes = torch.Size(view.shape).numel() * view.dtype.itemsize
            assert view.buffer.size == view_bytes, f"a result is a slice: {view_bytes} of {view.buffer.size} bytes"
        self.workspace_bytes = assign_offsets([_list_workspace_buffers(step) for step in recording.steps])
        executor.load(self.launches)
        self._steps: list[Step] = []
        for step_type, group in groupby(recording.steps, type):
            steps: list[Any] = list(group)
            self._steps += steps if step_type is TorchStep else [executor.prepare(steps)]

    def __call__(self, inputs: list[Tensor]) -> Any:
        """Run on `inputs`, the tensors among the recorded arguments, in order. Return the function's result."""
        device = self._device
        base_tensors = [torch.empty(self.workspace_bytes, dtype=torch.uint8, device=device), *inputs]
        base_tensors += [
            torch.empty_strided(view.shape, view.strides, dtype=view.dtype, device=device) for view in self._outputs
        ]
        for step in self._steps:
            step(base_tensors)
        for collected_launches in LAUNCH_COLLECTORS.get():
            collected_launches += self.launches
        return map_leaves(
            lambda leaf: base_tensors[leaf.buffer.base_index] if isinstance(leaf, View) else leaf, self._result
        )
