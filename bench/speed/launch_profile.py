"""Time each launch within a whole forward pass."""

from collections import defaultdict
from functools import partial
from statistics import mean
from typing import Any

from torch import Tensor, nn

from bench.report.pages import Json
from spq_kernels.analysis.timing import Timer
from spq_kernels.autotune import Tuner
from spq_kernels.plans.serialization import describe_plan
from spq_kernels.runtime.program import Program
from spq_kernels.runtime.program_cache import get_executor


def profile_launches(model: nn.Module, images: Tensor, timer: Timer) -> Json:
    """Return one row for each distinct launch. Repeats in different blocks are counted and averaged."""
    recording = Tuner(partial(model, images), images.device, timer).record_pass({})
    (times,) = timer.time_launches([Program(recording, get_executor(images.device))])
    groups: dict[tuple[Any, ...], list[float]] = defaultdict(list)
    for launch, milliseconds in zip(recording.launches, times, strict=True):
        groups[launch.name, launch.kernel.__name__, launch.plan, launch.program_count, launch.cost].append(milliseconds)
    rows = [
        {"name": name, "kernel": kernel, **describe_plan(plan), "programs": program_count, "work": cost._asdict()}
        | {"count": len(samples), "microseconds": 1e3 * mean(samples)}
        for (name, kernel, plan, program_count, cost), samples in groups.items()
    ]
    return {"batch_size": len(images), "launches": rows}
