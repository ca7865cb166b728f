"""Recording of a function's launches. Launchers allocate their outputs and call `launch`, but no kernel runs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from threading import RLock
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from spq_kernels.compatibility import NONE_SENTINEL, add_sentinel_field, set_variable
from spq_kernels.plans.cache import get_plan, has_runtime_shapes
from spq_kernels.plans.plan import Plan, Problem
from spq_kernels.plans.targets import Target
from spq_kernels.runtime.arguments import to_kernel_argument
from spq_kernels.runtime.launch import (
    ALIGNMENT,
    CONSTANT_TYPES,
    Buffer,
    Launch,
    LaunchCost,
    RuntimeInt,
    Strided,
    TensorMap,
    View,
    iter_leaves,
    map_leaves,
    resolve_views,
)
from spq_kernels.torch_compat import TorchDispatchMode

_aten = torch.ops.aten
_ALLOCATION_OPS = (_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty)


class TorchStep(NamedTuple):
    """A PyTorch op between launches, such as resampling position embeddings. Most models have none."""

    operator: Any
    arguments: tuple[Any, ...]
    keywords: tuple[tuple[str, Any], ...]
    results: tuple[View | None, ...]  # None where the operator worked in place

    def __call__(self, base_tensors: list[Tensor]) -> None:
        if base_tensors[0].is_meta:  # there are no values to compute, and autocast has no such device
            return
        arguments, keywords, results = resolve_views(self[1:], base_tensors)
        with torch.no_grad(), torch.autocast(base_tensors[0].device.type, enabled=False):
            for result, value in zip(results, iter_leaves(self.operator(*arguments, **dict(keywords))), strict=True):
                if result is not None:
                    result.copy_(value)


@dataclass
class Recording:
    """The steps of one function call, with a View in place of each tensor that differs between calls."""

    device: torch.device
    target: Target
    steps: list[Launch | TorchStep] = field(default_factory=list)
    plans: dict[Problem, Plan] = field(default_factory=dict)  # in order of selection: a fused op before its parts
    inputs: list[Buffer] = field(default_factory=list)
    result: Any = None  # with a View for each tensor

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]


class _Recorder(TorchDispatchMode):
    """Tracks every allocation, to distinguish a call's temporaries from constants."""

    reverse_order = False  # the tile order of the last launch
    problem = Problem(0)  # from the last `select_plan`; the next launches belong to it
    fusion_offer: tuple[int, Any] = (0, None)  # the step count at the last `offer_fusion`, and its operands

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self.recording = recording
        self.buffers: WeakKeyDictionary[UntypedStorage, Buffer] = WeakKeyDictionary()

    def make_placeholder(self, value: Any) -> Any:
        """Return an uninitialized tensor with the shape, strides and alignment of the input `value`.

        It has its own storage, since inputs that overlap in this call may not overlap in the next.
        """
        if not isinstance(value, Tensor):
            return value
        alignment_offset = value.data_ptr() % ALIGNMENT // value.itemsize
        element_span = 1 + sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
        placeholder = torch.empty(alignment_offset + max(0, element_span), dtype=value.dtype, device=value.device)
        self.recording.inputs.append(self.track_allocation(placeholder))
        self.recording.inputs[-1].offset = -alignment_offset * value.itemsize
        return placeholder.as_strided(value.shape, value.stride(), alignment_offset)

    def track_allocation(self, tensor: Tensor) -> Buffer:
        storage = tensor.untyped_storage()
        return self.buffers.setdefault(storage, Buffer(storage.nbytes()))

    def to_view(self, value: Any) -> Any:
        if not isinstance(value, Tensor) or (buffer := self.buffers.get(value.untyped_storage())) is None:
            return value
        return View(buffer, int(value.storage_offset()) * value.itemsize, value.dtype, value.shape, value.stride())

    def convert_argument(self, value: Any, parameters: list[Any]) -> Any:
        """Validate a launcher's argument, and return it in the form that `Launch.arguments` holds.

        Its run-time leaves are appended to `parameters`.
        """
        if value is None:
            return NONE_SENTINEL
        if type(value) is TensorMap:
            value = value._replace(tensor=self.convert_argument(value.tensor, []))
        elif isinstance(value, tuple):
            value = to_kernel_argument(value)
            items = [
                item if type(item) in CONSTANT_TYPES else self.convert_argument(item, parameters) for item in value
            ]
            tuple_type: Any = type(value)
            return add_sentinel_field(tuple_type)(*items) if hasattr(value, "_fields") else tuple(items)
        elif isinstance(value, (Tensor, Strided)):
            value = self.to_view(self._validate_operand(value))
        elif type(value) is not RuntimeInt:
            return value
        parameters.append(value)
        return value

    def _validate_operand(self, operand: Tensor | Strided) -> Tensor:
        tensor = operand.tensor if isinstance(operand, Strided) else operand
        if tensor is operand and not tensor.is_contiguous():
            raise ValueError(
                f"an operand of shape {list(tensor.shape)} and strides {list(tensor.stride())} is not contiguous; "
                "call .contiguous() on it"
            )
        if tensor.device != self.recording.device:
            raise ValueError(
                f"all operands must be on one device; got one on {tensor.device} and another on {self.recording.device}"
            )
        return tensor

    def __torch_dispatch__(self, operator: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        result = operator(*arguments, **keywords)
        if operator.overloadpacket in _ALLOCATION_OPS:
            self.track_allocation(result)
        elif not operator.is_view:
            operands = tuple(arguments), tuple(keywords.items())
            input_storages = {leaf.untyped_storage() for leaf in iter_leaves(operands) if isinstance(leaf, Tensor)}
            new_tensors = [None if leaf.untyped_storage() in input_storages else leaf for leaf in iter_leaves(result)]
            for tensor in new_tensors:
                if tensor is not None:
                    self.track_allocation(tensor)
            self.recording.steps.append(TorchStep(operator, *map_leaves(self.to_view, (*operands, tuple(new_tensors)))))
        return result


_RECORDING_LOCK = RLock()  # PyTorch saves and restores process-wide flags around a dispatch mode
_RECORDER: ContextVar[_Recorder | None] = ContextVar("recorder", default=None)
LAUNCH_COLLECTORS: ContextVar[tuple[list[Launch], ...]] = ContextVar("launch_collectors", default=())


def record_launches(
    function: Callable[..., Any], arguments: Sequence[Any], device: torch.device, target: Target
) -> Recording:
    """Record the launches and PyTorch ops of `function(*arguments)` on `device`, with the plans for `target`.

    `function` receives uninitialized tensors, so it may read their shapes but not their values.
    """
    recording = Recording(device, target)
    recorder = _Recorder(recording)
    # Inference mode would hide that `reshape` or `to` is only a view.
    with set_variable(_RECORDER, recorder), torch.inference_mode(False), torch.no_grad():
        placeholders = map_leaves(recorder.make_placeholder, arguments)
        with _RECORDING_LOCK, recorder:
            recording.result = map_leaves(recorder.to_view, function(*placeholders))
    return recording


def is_recording() -> bool:
    return _RECORDER.get() is not None


def _get_recorder() -> _Recorder:
    recorder = _RECORDER.get()
    assert recorder is not None, "a launcher runs only while recording; call its op in spq_kernels"
    return recorder


def get_current_target() -> Target:
    """Return the GPU that the current recording is for."""
    return _get_recorder().recording.target


def select_plan(problem: Problem) -> Plan:
    """Return the plan for `problem` on the current target, and attribute the next launches to `problem`."""
    recorder = _get_recorder()
    recorder.problem = problem = problem.representative if has_runtime_shapes() else problem
    return recorder.recording.plans.setdefault(problem, get_plan(problem, recorder.recording.target))


def toggle_tile_order() -> RuntimeInt:
    """Return the next launch's `reverse_order` flag.

    The order of tiles alternates, so that each launch starts on the rows that are still in L2.
    """
    recorder = _get_recorder()
    recorder.reverse_order = not recorder.reverse_order
    return RuntimeInt(int(recorder.reverse_order))


def launch(name: str, kernel: Any, plan: Plan, program_count: int, cost: LaunchCost, /, **arguments: Any) -> None:
    """Record a launch of `kernel`, unless `program_count` is 0.

    Args:
        name: The launch's name in reports.
        kernel: A Triton or Gluon function.
        plan: Supplies the kernel's `tile` and `DEPENDENT` parameters, and its compile options.
        program_count: The size of the one-dimensional grid.
        cost: The launch's memory traffic and arithmetic, for the roofline model.
        **arguments: The kernel's other parameters. They must include every tensor that it accesses.

    Raises:
        ValueError: If a tensor is on another device, or is neither contiguous nor marked as `Strided`.
    """
    recorder, arguments = _get_recorder(), arguments | {"tile": plan.tile, "DEPENDENT": plan.use_pdl}
    assert arguments.keys() == set(kernel.arg_names), f"{name} takes {kernel.arg_names}, got {list(arguments)}"
    parameters: list[Any] = []
    operands = recorder.convert_argument(tuple(map(arguments.get, kernel.arg_names)), parameters)
    if program_count > 0:
        recorder.recording.steps.append(
            Launch(name, kernel, recorder.problem, plan, program_count, cost, operands, parameters)
        )


def offer_fusion(operands: Any) -> None:
    """Allow the next launch to replace the last one by fusing its computation, which `operands` describe."""
    recorder = _get_recorder()
    recorder.fusion_offer = len(recorder.recording.steps), operands


def get_fusion_offer() -> Any:
    """Return the operands of the last `offer_fusion`, or None if another step has been recorded since."""
    recorder = _get_recorder()
    step_count, operands = recorder.fusion_offer
    return operands if 0 < step_count == len(recorder.recording.steps) else None


def accept_fusion_offer() -> None:
    """Remove the launch that made the offer. The caller's next launch must write all of its outputs."""
    recorder = _get_recorder()
    recorder.recording.steps.pop()
    recorder.fusion_offer = 0, None


@contextmanager
def collect_launches() -> Iterator[list[Launch]]:
    """Yield a list that receives the launches of every program that runs inside the block, in order."""
    launches: list[Launch] = []
    with set_variable(LAUNCH_COLLECTORS, (*LAUNCH_COLLECTORS.get(), launches)):
        yield launches
