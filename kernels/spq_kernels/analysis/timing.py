"""Timing of calls and of recorded programs. Importing this module does not import Triton."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import pairwise
from math import ceil
from statistics import median
from time import perf_counter, sleep
from typing import Any, NamedTuple

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from spq_kernels.runtime.program import Program

PROFILED_PASSES = 7
TIMED_ROUNDS = 7
SAMPLE_MILLISECONDS = 4  # a short program is repeated for this long
_WARM_UP_PASSES = 3  # a program's second call builds its CUDA graph
_MARGIN_SECONDS = 0.05  # GPU and host clocks differ, and the profiler drops kernels stamped outside its window


def time_calls(call: Callable[[], Any], device: torch.device, repeats: int = 1, *, lead_in: bool = False) -> float:
    """Return the mean milliseconds of `repeats` consecutive calls.

    Args:
        call: The function to time. It takes no arguments.
        device: For a CUDA device, the time is measured by CUDA events on the current stream. For any other device it
            is measured by the host clock.
        repeats: The number of timed calls.
        lead_in: Make one untimed call first, and do not synchronize after it, so that the host is ahead of the GPU
            when timing starts. By default, timing starts on an idle GPU and includes the first launch's latency.
    """
    if device.type != "cuda":
        if lead_in:
            call()
        start_seconds = perf_counter()
        for _ in range(repeats):
            call()
        return 1e3 * (perf_counter() - start_seconds) / repeats
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    if lead_in:
        call()
    else:
        torch.cuda.synchronize()
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / repeats


def _time_program(program: Program, repeats: int) -> float:
    """Run `program` 1 + `repeats` times, and return the mean milliseconds of all calls but the first."""
    return time_calls(partial(program, []), torch.device("cuda"), repeats, lead_in=True)


class KernelEvent(NamedTuple):
    """One kernel execution in the profiler's trace."""

    name: str
    start: float  # microseconds
    end: float


def compute_kernel_times(kernel_names: Sequence[str], events: Sequence[KernelEvent]) -> list[float]:
    """Return the median microseconds that each kernel of a program adds to a pass.

    A kernel's time is counted from the end of the previous kernel. That includes the gap between them and, under
    programmatic dependent launch (PDL), excludes the time that the kernel spends waiting for the previous one.

    Raises:
        RuntimeError: If `events` is not a whole number of passes over `kernel_names`.
    """
    kernel_count = len(kernel_names)
    if [event.name for event in events] != [*kernel_names] * max(1, len(events) // kernel_count):
        raise RuntimeError(f"the profiler's {len(events)} kernels are not whole passes of {kernel_count} launches")
    times = [0.0, *(event.end - previous.end for previous, event in pairwise(events))]
    times[::kernel_count] = [event.end - event.start for event in events[::kernel_count]]
    return [median(times[index::kernel_count]) for index in range(kernel_count)]


class Timer:
    """Times programs that take no inputs, on the current CUDA device. All timing runs inside `exclusive()`."""

    def __init__(self, exclusive: Callable[[], AbstractContextManager[Any]] = nullcontext) -> None:
        self._exclusive = exclusive

    def time_launches(self, programs: Sequence[Program]) -> list[list[float]]:
        """Return the milliseconds of each launch of each program, from one run of the profiler.

        Raises:
            RuntimeError: If the profiler did not record every kernel.
        """
        for program in programs:
            _time_program(program, _WARM_UP_PASSES)
        with self._exclusive(), profile(activities=[ProfilerActivity.CUDA]) as profiler:
            sleep(_MARGIN_SECONDS)
            for program in programs:
                _time_program(program, PROFILED_PASSES - 1)
            sleep(_MARGIN_SECONDS)
        names_by_program = [[launch.kernel.__name__ for launch in program.launches] for program in programs]
        all_names = set().union(*names_by_program)
        events = [
            KernelEvent(event.name, event.time_range.start, event.time_range.end)
            for event in profiler.events()
            if event.device_type == DeviceType.CUDA and event.name in all_names
        ]
        events.sort(key=lambda event: event.end)
        if len(events) != (expected_count := PROFILED_PASSES * sum(map(len, names_by_program))):
            raise RuntimeError(f"the profiler recorded {len(events)} of {expected_count} kernels")
        times = []
        for kernel_names in names_by_program:
            event_count = PROFILED_PASSES * len(kernel_names)
            program_events, events = events[:event_count], events[event_count:]
            times.append([microseconds / 1e3 for microseconds in compute_kernel_times(kernel_names, program_events)])
        return times

    def time_programs(self, programs: Sequence[Program]) -> list[list[float]]:
        """Return each program's milliseconds in each round. Rounds are interleaved, so that drift affects all alike."""
        for program in programs:
            _time_program(program, _WARM_UP_PASSES)
        with self._exclusive():
            repeats = ceil(SAMPLE_MILLISECONDS / _time_program(programs[0], 2))
            rounds = [[_time_program(program, repeats) for program in programs] for _ in range(TIMED_ROUNDS)]
        return [list(samples) for samples in zip(*rounds, strict=True)]
