"""Tune the kernel plans of a quantized model's forward pass."""

from collections.abc import Iterable, Iterator
from functools import partial
from time import monotonic
from typing import Any

import torch
from torch import nn

from spq_kernels.analysis.timing import Timer
from spq_kernels.autotune import Tuner, TuningResult
from spq_kernels.plans.cache import get_cache_path
from spq_kernels.plans.serialization import describe_plan, describe_problem
from spq_kernels.runtime.program_cache import get_executor
from spq_kernels.testing.tolerances import MismatchError
from spq_runtime.data.inputs import get_input_shape
from spq_runtime.errors import ConfigError, SpqError


def _describe_problems(result: TuningResult) -> Iterator[dict[str, Any]]:
    """Yield a row for each problem with several candidates. An unfused plan has no launch, so its times are None."""
    for problem, candidates in result.candidates.items():
        if len({candidates.previous_plan, *candidates.milliseconds, *candidates.oversized, *candidates.mismatched}) > 1:
            plan = result.selection[problem]
            times = {candidate._replace(use_pdl=False): time for candidate, time in candidates.milliseconds.items()}
            yield {
                "problem": describe_problem(problem),
                **describe_plan(plan),
                "milliseconds": times.get(plan._replace(use_pdl=False)),
                "default_milliseconds": times.get(candidates.previous_plan._replace(use_pdl=False)),
                "timed": [
                    describe_plan(candidate) | {"milliseconds": time}
                    for candidate, time in candidates.milliseconds.items()
                ],
                "oversized": list(map(describe_plan, candidates.oversized)),
                "wrong": list(map(describe_plan, candidates.mismatched)),
            }


def tune_model(
    model: nn.Module,
    batch_sizes: Iterable[int],
    timeout_seconds: float,
    timer: Timer | None = None,
    unproven: bool = False,
) -> dict[str, Any]:
    """Tune `model` at each batch size, cache the plans, and return the JSON results of `spq tune`.

    No batch size starts after `timeout_seconds`, and the problems of those skipped are counted as `remaining`.
    `unproven` adds the experimental plans to the candidates.

    Raises:
        ConfigError: If the plan cache is not writable, or a batch does not fit in GPU memory.
        SpqError: If a kernel's output differs from its reference.
    """
    device, deadline = next(model.parameters()).device, monotonic() + timeout_seconds
    results: dict[str, Any] = {"tuned": [], "passes": [], "dependent": []}
    remaining = set()
    try:
        for batch_size in batch_sizes:
            images = torch.randn(batch_size, *get_input_shape(model)).to(device, torch.float16)
            tuner = Tuner(partial(model, images), device, timer or Timer(), unproven)
            if not (untuned := tuner.list_untuned_problems()) or monotonic() >= deadline:
                remaining |= {problem.rounded for problem in untuned}
                continue
            result, batch_fields = tuner.tune(), {"batch_size": batch_size}
            results["tuned"] += [batch_fields | row for row in _describe_problems(result)]
            times = {"milliseconds": result.milliseconds, "default_milliseconds": result.previous_milliseconds}
            results["passes"].append(batch_fields | times)
            results["dependent"] += [batch_fields | result.pdl_report] if result.pdl_report else []
    except OSError as error:
        raise ConfigError(f"cannot cache plans: {error}; set SPQ_CACHE to a writable directory") from error
    except torch.OutOfMemoryError as error:
        raise ConfigError(
            f"batch size {batch_size} does not fit in GPU memory; earlier sizes are tuned, so pass a lower --batch-size"
        ) from error
    except MismatchError as error:
        raise SpqError(f"a kernel differs from its reference on this GPU ({error}); please report this") from error
    return {"cache": str(get_cache_path(get_executor(device).target)), **results, "remaining": len(remaining)}
