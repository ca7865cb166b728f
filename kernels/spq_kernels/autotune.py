"""Autotuning of a forward pass. Candidate plans are timed inside the pass, between their actual adjacent launches.

1. Rank: pass number i gives every problem its i-th candidate, so one profiler run times all candidates of all problems.
2. Refine: the whole pass is timed with each problem's fastest candidates, and with each fusion on and off.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import mean, median
from typing import Any

import torch
from triton.runtime.errors import OutOfResources

from spq_kernels.analysis.timing import Timer
from spq_kernels.ops import OpCall, intercept_ops
from spq_kernels.plans.cache import get_plan, get_tuned_plan, override_plans, save_tuned_plans
from spq_kernels.plans.plan import PROLOGUE, UNFUSED, Plan, Problem
from spq_kernels.runtime.program import Program
from spq_kernels.runtime.program_cache import get_executor
from spq_kernels.runtime.recorder import Recording, record_launches
from spq_kernels.testing.verification import MismatchError, verify_pass

PlanSelection = dict[Problem, Plan]

MIN_GAIN = 0.003  # of the pass's time, for a plan to replace the current one
MIN_TIME_FRACTION = 0.01  # of the pass's time, for a problem's other plans to be compiled
FINALIST_COUNT = 2  # plans of each problem that are timed as whole passes


@dataclass
class CandidateResults:
    """The timings and failures of one problem's candidate plans."""

    previous_plan: Plan
    fusion: PlanSelection  # the fusion decisions under which the pass contains the problem
    milliseconds: dict[Plan, float] = field(default_factory=dict)  # of one launch
    oversized: list[Plan] = field(default_factory=list)  # exceeded the GPU's resources
    mismatched: list[Plan] = field(default_factory=list)  # disagreed with the reference


@dataclass(frozen=True)
class TuningResult:
    """The selected plans, and the measurements that they are based on."""

    selection: PlanSelection
    candidates: dict[Problem, CandidateResults]
    milliseconds: float  # of the pass, with `selection`
    previous_milliseconds: float  # of the pass, before tuning
    pdl_report: dict[str, Any] | None  # the pass's time with and without dependent launch, if the GPU has PDL


def _is_faster(candidate: Sequence[float], current: Sequence[float]) -> bool:
    """Return whether `candidate` gains MIN_GAIN in the median of paired rounds, and loses at most one round."""
    ratios = sorted(new / old for new, old in zip(candidate, current, strict=True))
    return median(ratios) < 1 - MIN_GAIN and ratios[-2:][0] < 1


class Tuner:
    """Tunes the ops that `forward()` calls on `device`. `forward` must not read tensors' values.

    With `unproven`, the candidates include plans whose `is_proven` is False.
    """

    def __init__(self, forward: Callable[[], Any], device: torch.device, timer: Timer, unproven: bool = False) -> None:
        self._forward, self._device, self._timer, self._executor = forward, device, timer, get_executor(device)
        self._target, self._unproven = self._executor.target, unproven
        self._candidates: dict[Problem, CandidateResults] = {}
        self._use_pdl = any(launch.plan.use_pdl for launch in self.record_pass({}).launches)

    def record_pass(self, selection: PlanSelection) -> Recording:
        """Record `forward()` with the plans in `selection`, and the current plans for all other problems."""

        def run_ops() -> None:
            with intercept_ops(OpCall.run):  # so that a model does not replay its own programs
                self._forward()

        with override_plans(selection):
            return record_launches(run_ops, (), self._device, self._target)

    def list_untuned_problems(self) -> list[Problem]:
        """Return the pass's problems that have several plans and no tuned one.

        The cache does not record whether `unproven` was set. So with `unproven`, a problem is also returned if it has
        unproven plans and its tuned plan is a proven one.
        """

        def is_untuned(problem: Problem) -> bool:
            plans, tuned_plan = problem.list_plans(self._target), get_tuned_plan(problem, self._target)
            if tuned_plan is None:
                return len(plans) > 1
            return self._unproven and tuned_plan.is_proven and not all(plan.is_proven for plan in plans)

        return list(filter(is_untuned, self.record_pass({}).plans))

    def _list_plans(self, problem: Problem) -> list[Plan]:
        """Return the candidates other than UNFUSED, with the current plan first."""
        plans = [
            get_plan(problem, self._target),
            *(plan for plan in problem.list_candidates(self._target) if plan.is_proven or self._unproven),
        ]
        plans = [plan._replace(use_pdl=self._use_pdl) for plan in plans]
        return [plan for plan in dict.fromkeys(plans) if plan.variant != UNFUSED.variant]

    def _list_fusions(self) -> Iterator[PlanSelection]:
        """Yield selections that together cover every problem: all ops fused, then the outermost unfused, and so on."""
        selection: PlanSelection = {}
        while True:
            problems = self.record_pass(selection).plans
            fusible = [
                problem
                for problem in problems
                if problem not in selection and UNFUSED in problem.list_plans(self._target)
            ]
            if not fusible:
                yield selection
                return
            max_level = max(problem.fusion_level for problem in fusible)
            outermost = [problem for problem in fusible if problem.fusion_level == max_level]
            if fused := {problem: plans[0] for problem in outermost if (plans := self._list_plans(problem))}:
                yield selection | fused
            selection = selection | dict.fromkeys(outermost, UNFUSED)

    def _list_trials(self) -> Iterator[tuple[PlanSelection, PlanSelection]]:
        """Yield pairs of fusion decisions and the candidates to time under them."""
        recordings = [(fusion, self.record_pass(fusion)) for fusion in self._list_fusions()][::-1]
        programs = [Program(recording, self._executor) for _, recording in recordings]
        for (fusion, recording), times in zip(recordings, self._timer.time_launches(programs), strict=True):
            time_fractions: dict[Problem, float] = defaultdict(float)
            for launch, milliseconds in zip(recording.launches, times, strict=True):
                time_fractions[launch.problem] += milliseconds / sum(times)
            pending = {
                problem: self._list_plans(problem)[: None if fraction >= MIN_TIME_FRACTION else 1]
                for problem, fraction in time_fractions.items()
                if problem not in self._candidates
            }
            self._candidates |= {
                problem: CandidateResults(get_plan(problem, self._target), fusion) for problem in pending
            }
            for index in range(max(map(len, pending.values()), default=0)):
                yield fusion, {problem: plans[index] for problem, plans in pending.items() if index < len(plans)}

    def _check_pass(self, selection: PlanSelection) -> None:
        with override_plans(selection):
            verify_pass(self._forward, self._device)

    def _remove_invalid_plans(self, fusion: PlanSelection, trial: PlanSelection) -> PlanSelection:
        """Return `trial` without the plans that exceed the GPU's resources or disagree with the reference."""
        try:
            self._check_pass(fusion | trial)
        except (MismatchError, OutOfResources) as error:
            if len(trial) > 1:
                valid_trials = (self._remove_invalid_plans(fusion, {problem: plan}) for problem, plan in trial.items())
                return {problem: plan for valid_trial in valid_trials for problem, plan in valid_trial.items()}
            self._check_pass(fusion)  # raises if the pass also fails without the candidate
            ((problem, plan),) = trial.items()
            results = self._candidates[problem]
            (results.mismatched if isinstance(error, MismatchError) else results.oversized).append(plan)
            return {}
        return trial

    def _rank_candidates(self) -> None:
        trials = [(fusion, trial, self.record_pass(fusion | trial)) for fusion, trial in self._list_trials()]
        self._executor.load([launch for *_, recording in trials for launch in recording.launches])
        programs = []
        for fusion, trial, recording in trials:
            valid_trial = self._remove_invalid_plans(fusion, trial)
            valid_recording = recording if valid_trial == trial else self.record_pass(fusion | valid_trial)
            programs.append(Program(valid_recording, self._executor))
        samples: dict[tuple[Problem, Plan], list[float]] = defaultdict(list)
        for program, times in zip(programs, self._timer.time_launches(programs), strict=True):
            for launch, milliseconds in zip(program.launches, times, strict=True):
                samples[launch.problem, launch.plan].append(milliseconds)
        for (problem, plan), values in samples.items():
            if problem in self._candidates:
                self._candidates[problem].milliseconds[plan] = mean(values)

    def _list_finalists(self, problem: Problem) -> list[Plan]:
        """Return the plans to time as whole passes.

        A prologue or fused kernel replaces other launches, so its own time cannot be compared with the other plans'.
        """
        times = self._candidates[problem].milliseconds
        ranked = sorted(times, key=times.__getitem__)
        with_prologue = [plan for plan in ranked if plan.variant == PROLOGUE]
        without_prologue = [plan for plan in ranked if plan.variant != PROLOGUE]
        finalists = without_prologue[:FINALIST_COUNT] + with_prologue[:FINALIST_COUNT]
        return finalists + [UNFUSED] * (UNFUSED in problem.list_plans(self._target))

    def _time_passes(self, alternatives: Sequence[PlanSelection]) -> list[list[float]]:
        return self._timer.time_programs(
            [Program(self.record_pass(selection), self._executor) for selection in alternatives]
        )

    def _refine_selection(self) -> PlanSelection:
        """Minimize the pass's time by coordinate descent from the current plans, in order of `fusion_level`."""
        selection = {problem: results.previous_plan for problem, results in self._candidates.items()}
        for problem in sorted(self._candidates, key=lambda problem: problem.fusion_level):
            alternatives = [plan for plan in self._list_finalists(problem) if plan != selection[problem]]
            if not alternatives:
                continue
            is_in_pass = problem in self.record_pass(selection).plans
            context = selection if is_in_pass else selection | self._candidates[problem].fusion
            current, *samples = self._time_passes(
                [context | {problem: plan} for plan in (selection[problem], *alternatives)]
            )
            plan, best_times = min(zip(alternatives, samples, strict=True), key=lambda pair: median(pair[1]))
            if _is_faster(best_times, current):
                selection[problem] = plan
        return selection

    def _select_pdl(self, selection: PlanSelection) -> tuple[PlanSelection, dict[str, Any]]:
        """Enable PDL for all launches or for none, since it saves time between launches, not within one."""
        serial_selection, pdl_selection = (
            {
                problem: plan if plan == UNFUSED else plan._replace(use_pdl=use_pdl)
                for problem, plan in selection.items()
            }
            for use_pdl in (False, True)
        )
        try:
            self._check_pass(pdl_selection)
            is_mismatched = False
        except MismatchError:
            is_mismatched = True
        serial_times, pdl_times = self._time_passes([serial_selection, pdl_selection])
        keep_pdl = not is_mismatched and (
            _is_faster(pdl_times, serial_times) or (self._use_pdl and not _is_faster(serial_times, pdl_times))
        )
        report = {
            "kept": keep_pdl,
            "wrong": is_mismatched,
            "milliseconds": median(pdl_times),
            "serial_milliseconds": median(serial_times),
        }
        return pdl_selection if keep_pdl else serial_selection, report

    def tune(self) -> TuningResult:
        """Find the fastest plans, and save them in the tuning cache.

        Raises:
            MismatchError: If the current plans disagree with the reference.
            OSError: If the cache is not writable.
        """
        self._rank_candidates()
        selection, pdl_report = self._refine_selection(), None
        if self._target.has_pdl:
            selection, pdl_report = self._select_pdl(selection)
        self._check_pass(selection)
        previous_times, tuned_times = self._time_passes([{}, selection])
        save_tuned_plans(self.record_pass(selection).plans | selection, self._target)
        return TuningResult(selection, self._candidates, median(tuned_times), median(previous_times), pdl_report)
