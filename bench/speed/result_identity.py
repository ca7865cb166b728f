"""Identify a stage's result by the machine code of its launches.

Launches are listed on meta tensors, so a digest can be recomputed without calibrating or running a model.
"""

import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import NamedTuple
from unittest import mock

import torch

from bench.model_names import ATTENTION
from bench.report.pages import Json
from bench.speed.attention import create_attention_call
from bench.speed.workloads import create_model
from spq_kernels.analysis.sass import digest_launches
from spq_kernels.plans import cache
from spq_kernels.plans.targets import Target
from spq_kernels.runtime.program_cache import override_executor
from spq_kernels.runtime.recorder import Recording, record_launches
from spq_kernels.testing.fake_device import DryRunExecutor
from spq_runtime.config import Config, Scales
from spq_runtime.tools.benchmark.launch_listing import build_meta_model, make_meta_images

Format = tuple[int, Scales]  # the bits of weights and activations, and the scale mode
W8A8: Format = 8, "predicted"


class Workload(NamedTuple):
    """The model, batch sizes and formats whose kernels a stage launched."""

    model: str
    batch_sizes: Sequence[int]
    formats: Sequence[Format] = (W8A8,)
    shallow: bool = False


def create_config(bits: int, scales: Scales) -> Config:
    return Config(weight_bits=bits, activation_bits=bits, scales=scales)


def _record_workload(workload: Workload, target: Target) -> Iterator[Recording]:
    if workload.model == ATTENTION:
        yield from (create_attention_call(size, torch.device("cpu")).record_launches() for size in workload.batch_sizes)
        return
    with torch.device("meta"):
        float_model = create_model(workload.model, workload.shallow)
    for bits, scales in workload.formats:
        model = build_meta_model(float_model, create_config(bits, scales))
        for size in workload.batch_sizes:  # `list_launches` cannot run a PyTorch step on meta tensors
            yield record_launches(model, [make_meta_images(model, size)], torch.device("meta"), target)


@torch.no_grad()
def compute_identity(workload: Workload, target: Target) -> Json:
    """Return the digest of `workload` under the current plans, with the arguments needed to recompute it."""
    with override_executor(DryRunExecutor(target)):
        launches = [launch for recording in _record_workload(workload, target) for launch in recording.launches]
    digest = digest_launches(launches, target)
    return {"digest": digest, "workload": workload._asdict(), "target": target._asdict()}


def is_current(identity: Json, plan_directory: str) -> bool:
    """Return whether the current code gives the digest in `identity`, with the tuned plans in `plan_directory`."""
    try:
        with mock.patch.dict(os.environ, SPQ_CACHE=plan_directory):
            cache.clear_plan_cache()
            current = compute_identity(Workload(**identity["workload"]), Target(**identity["target"]))
    finally:
        cache.clear_plan_cache()
    return current["digest"] == identity["digest"]


def check_identities(identities: Sequence[Json], plan_directories: Sequence[str], core_count: int) -> list[bool]:
    """Return `is_current` for each pair. This uses processes, since Triton's front end holds the GIL."""
    with ProcessPoolExecutor(core_count, get_context("spawn")) as pool:
        return list(pool.map(is_current, identities, plan_directories))
