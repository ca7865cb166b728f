"""The timer of a dry run, whose programs run in Triton's interpreter."""

from collections.abc import Sequence
from functools import partial

from spq_kernels.analysis.timing import Timer, time_calls
from spq_kernels.runtime.program import Program
from spq_runtime.tools.benchmark.timing import CPU


class CpuTimer(Timer):
    """Times one round with the host clock. A program's time is divided equally among its launches."""

    def time_programs(self, programs: Sequence[Program]) -> list[list[float]]:
        with self._exclusive():
            return [[time_calls(partial(program, []), CPU, 1)] for program in programs]

    def time_launches(self, programs: Sequence[Program]) -> list[list[float]]:
        counts = [len(program.launches) for program in programs]
        return [[total / count] * count for count, (total,) in zip(counts, self.time_programs(programs), strict=True)]
