"""Plan lookup. In order of precedence, a problem gets an overriding, a tuned, a measured or its default plan.

Tuned plans are on disk, in one JSON file for each GPU and Triton version. The files in `measured` have the same
format, and hold the fastest plans of the committed GPU reports, by architecture and multiprocessor count.
"""

import json
import os
import re
import warnings
from collections.abc import Hashable, Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, lru_cache
from importlib import import_module
from pathlib import Path

from spq_kernels.compatibility import set_variable
from spq_kernels.plans.plan import UNFUSED, Plan, Problem
from spq_kernels.plans.targets import Target

_TARGET_KEY = "target"  # the entry of a file of tuned plans that describes the GPU


@dataclass(frozen=True, eq=False)
class PlanSource:
    """A GPU and its tuned plans, which replace those of this machine."""

    target: Target
    tuned_entries: Mapping[str, object]


_OVERRIDES: ContextVar[tuple[tuple[Problem, Plan], ...]] = ContextVar("plan_overrides", default=())
_SOURCE: ContextVar[PlanSource | None] = ContextVar("plan_source", default=None)
_RUNTIME_SHAPES = ContextVar("runtime_shapes", default=False)
_generation = 0  # incremented whenever the files must be read again
has_runtime_shapes = _RUNTIME_SHAPES.get


def override_plans(plans: Mapping[Problem, Plan]) -> AbstractContextManager[None]:
    """Use `plans` inside the block, instead of tuned or default plans."""
    return set_variable(_OVERRIDES, (*_OVERRIDES.get(), *plans.items()))


def use_plan_source(source: PlanSource) -> AbstractContextManager[None]:
    """Inside the block, select plans for `source` instead of this machine's GPU."""
    return set_variable(_SOURCE, source)


def use_runtime_shapes() -> AbstractContextManager[None]:
    """Inside the block, share one kernel among each bucket of sizes, so that a bounded set serves every size.

    Otherwise attention is compiled for its exact token count, and each plan is selected for its exact size.
    """
    return set_variable(_RUNTIME_SHAPES, True)


def get_plan(problem: Problem, target: Target) -> Plan:
    """Return the plan that `problem` runs with on `target`."""
    return dict(_OVERRIDES.get()).get(problem) or _get_tuned_or_default_plan(problem, target, _SOURCE.get())


def get_cache_version() -> Hashable:
    """Return a value that changes whenever the results of `get_plan` may change."""
    return _generation, _OVERRIDES.get(), _SOURCE.get(), has_runtime_shapes()


@lru_cache(4096)
def _get_tuned_or_default_plan(problem: Problem, target: Target, source: PlanSource | None) -> Plan:
    source = source or PlanSource(target, _read_tuned_entries(target))
    return _find_plan(source.tuned_entries, problem, source.target) or get_default_plan(problem, source.target)


def get_default_plan(problem: Problem, target: Target) -> Plan:
    """Return the measured plan from this GPU's committed report if there is one, else the problem's default plan."""
    if plan := _find_plan(_read_measured_entries(target), problem, target):
        return plan
    plan = problem.select_default_plan(target)
    return plan if plan == UNFUSED else plan._replace(use_pdl=target.has_wgmma)


def get_measured_path(target: Target) -> Path:
    """Return the path of the measured plans for `target`. The file may not exist."""
    return Path(__file__).with_name("measured") / f"sm_{target.capability}-{target.multiprocessors}.json"


@cache
def _read_measured_entries(target: Target) -> dict[str, object]:
    path = get_measured_path(target)
    return json.loads(path.read_text()) if path.exists() else {}


def get_cache_directory() -> Path:
    """Return the directory of the tuned plans, $SPQ_CACHE or ~/.cache/spq. It may not exist."""
    return Path(os.environ.get("SPQ_CACHE") or Path.home() / ".cache" / "spq")


def get_cache_path(target: Target) -> Path:
    """Return the path of the tuned plans for `target`. The file may not exist."""
    stem = re.sub(r"[^\w.]+", "-", f"{target.name} triton {import_module('triton').__version__}")
    return get_cache_directory() / f"{stem}.json"


def read_plan_source(path: Path) -> PlanSource:
    """Read a file that `save_tuned_plans` wrote. Raises OSError, or ValueError if it is any other file."""
    try:
        entries = dict(json.loads(path.read_bytes()))
        return PlanSource(Target(**entries.pop(_TARGET_KEY)), entries)
    except (KeyError, TypeError) as error:
        raise ValueError(f"it has no valid {_TARGET_KEY!r} entry") from error


@cache
def _read_tuned_entries(target: Target) -> dict[str, object]:
    path = get_cache_path(target)
    try:
        return dict(json.loads(path.read_text())) if path.exists() else {}
    except (OSError, ValueError, TypeError) as error:
        warnings.warn(f"{path} is damaged ({error}), so default plans are used; run `spq tune` again", stacklevel=1)
        return {}


def get_tuned_plan(problem: Problem, target: Target) -> Plan | None:
    """Return the tuned plan for `problem`, or None if the cache has no valid entry for it."""
    return _find_plan(_read_tuned_entries(target), problem, target)


def _find_plan(entries: Mapping[str, object], problem: Problem, target: Target) -> Plan | None:
    """Accept only an entry that names one of the problem's plans, so a stale or edited file cannot change a result."""
    entry = entries.get(repr(problem.rounded))
    if entry is None:
        return None
    plans = problem.list_plans(target)
    plans = plans + [plan._replace(use_pdl=True) for plan in plans if target.has_pdl]
    return next((plan for plan in plans if repr(plan) == entry), None)


def clear_plan_cache() -> None:
    """Clear the in-memory caches, so that the next lookup reads the files again."""
    global _generation
    _read_tuned_entries.cache_clear()
    _read_measured_entries.cache_clear()
    _get_tuned_or_default_plan.cache_clear()
    _generation += 1


def save_tuned_plans(plans: Mapping[Problem, Plan], target: Target) -> None:
    """Merge `plans` into the file at `get_cache_path(target)`, atomically. Raises OSError if it is not writable."""
    clear_plan_cache()
    path, entries = get_cache_path(target), {repr(problem.rounded): repr(plan) for problem, plan in plans.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_suffix(f".{os.getpid()}.tmp")
    temporary_path.write_text(
        json.dumps(_read_tuned_entries(target) | entries | {_TARGET_KEY: target._asdict()}, indent=0)
    )
    temporary_path.replace(path)
    clear_plan_cache()
