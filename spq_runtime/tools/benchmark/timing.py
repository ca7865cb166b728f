"""Interleaved timing of several calls, and statistics of the samples."""

import math
from collections.abc import Callable, Mapping, Sequence
from random import Random
from typing import Any

import numpy as np
import torch

from spq_kernels.analysis.timing import time_calls
from spq_kernels.progress import track_progress

Call = Callable[[], Any]

CPU = torch.device("cpu")
SAMPLE_MILLISECONDS = 10  # a short call is repeated for this long, far beyond the clock's resolution
BUDGET_MILLISECONDS = 10_000  # total per call, after which a call with MIN_ROUNDS samples is no longer timed
MIN_ROUNDS = 5


def time_interleaved(
    calls: Mapping[str, Call], device: torch.device, round_count: int, description: str = "Timing"
) -> dict[str, list[float]]:
    """Return up to `round_count` samples of each call, in milliseconds per call.

    Each round times every call once, in a new random order, so that clock drift affects all calls equally.
    """
    repeats = {}
    for name, call in calls.items():
        call()
        repeats[name] = math.ceil(SAMPLE_MILLISECONDS / max(time_calls(call, device, 1), 1e-3))
    samples: dict[str, list[float]] = {name: [] for name in calls}
    random = Random(0)
    for round_index in track_progress(range(round_count), description):
        for name in random.sample(list(calls), len(calls)):
            if round_index < MIN_ROUNDS or sum(samples[name]) * repeats[name] < BUDGET_MILLISECONDS:
                samples[name].append(time_calls(calls[name], device, repeats[name]))
    return samples


def summarize_samples(samples: Sequence[float]) -> dict[str, Any]:
    """Return the median as `milliseconds`, the percentiles `p10` and `p90`, and the sample count as `rounds`."""
    low, median, high = np.quantile(samples, (0.1, 0.5, 0.9)).tolist()
    return {"milliseconds": median, "p10": low, "p90": high, "rounds": len(samples)}


def compute_ratio(samples: Sequence[float], baseline: Sequence[float]) -> dict[str, Any]:
    """Return the median of the per-round ratios. `noise` is half its 95% interval, as in a notched box plot."""
    ratios = [time / baseline_time for time, baseline_time in zip(samples, baseline, strict=False)]
    low, median, high = np.quantile(ratios, (0.25, 0.5, 0.75)).tolist()
    noise = 1.58 * (high - low) / math.sqrt(len(ratios))
    return {"ratio": median, "noise": noise, "within_noise": abs(median - 1) <= noise}
