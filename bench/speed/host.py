"""Measure a call's host time in the steady state, on a cold cache, and at a new batch size. No GPU is needed.

python -m bench.speed.host [--publish]
"""

import json
import os
import platform
import subprocess
import sys
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import timm
import triton
import typer

from bench.model_names import DEIT_T, SWIN_T, TITLES, VIT_B
from bench.report.pages import ROOT, Json, Publish, format_markdown_table, make_results_directory, replace_section
from spq_kernels.analysis.timing import time_calls
from spq_kernels.plans.targets import TARGETS
from spq_kernels.runtime.program_cache import override_executor
from spq_kernels.testing.fake_device import create_null_executor
from spq_runtime.tools.benchmark.host import measure_host_time
from spq_runtime.tools.benchmark.launch_listing import build_meta_model, make_meta_images
from spq_runtime.tools.benchmark.timing import CPU

MODELS = (DEIT_T, VIT_B, SWIN_T)
TARGET = TARGETS["sm_86"]


def time_first_calls(name: str, sizes: Iterable[int]) -> list[float]:
    """Return the seconds of the first call at each batch size, in order."""
    with override_executor(create_null_executor(TARGET)):
        model = build_meta_model(timm.create_model(name, device="meta"))
        return [time_calls(partial(model, make_meta_images(model, size)), CPU, 1) / 1e3 for size in sizes]


def _time_in_subprocess(name: str, sizes: Sequence[int], cache_directory: str, cores: list[int]) -> list[float]:
    script = (
        f"import os; os.sched_setaffinity(0, {cores});"
        f"from bench.speed.host import time_first_calls; print(time_first_calls({name!r}, {sizes}))"
    )
    environment = os.environ | {"TRITON_CACHE_DIR": cache_directory, "SPQ_CACHE": cache_directory}
    process = subprocess.run(
        [sys.executable, "-c", script], env=environment, cwd=ROOT, check=True, stdout=subprocess.PIPE
    )
    return json.loads(process.stdout)


def measure_model(name: str) -> dict[str, float]:
    cores = sorted(os.sched_getaffinity(0))
    with TemporaryDirectory() as single_core_cache, TemporaryDirectory() as cache_directory:
        (one_core,) = _time_in_subprocess(name, [1], single_core_cache, cores[:1])
        cold, *cold_sweep = _time_in_subprocess(name, range(1, 65), cache_directory, cores)
        warm, *warm_sweep = _time_in_subprocess(name, range(1, 65), cache_directory, cores)
    return measure_host_time(build_meta_model(timm.create_model(name, device="meta")), 1, TARGET) | {
        "cold_seconds": cold,
        "cold_seconds_on_one_core": one_core,
        "warm_seconds": warm,
        "cold_sweep_seconds": sum(cold_sweep),
        "new_size_milliseconds": 1e3 * median(warm_sweep),
    }


def format_table(results: Json) -> str:
    cells = {
        "A call": "{milliseconds:.2f} ms",
        "A call of timm": "{timm_milliseconds:.2f} ms",
        "First call, empty Triton cache": "{cold_seconds:.1f} s",
        "The same on one core": "{cold_seconds_on_one_core:.1f} s",
        "Then the first calls at batch 2 to 64, together": "{cold_sweep_seconds:.0f} s",
        "First call, warm cache": "{warm_seconds:.1f} s",
        "Then the first call at a new batch size": "{new_size_milliseconds:.0f} ms",
    }
    models = results["models"]
    rows = [[label, *(cell.format(**row) for row in models.values())] for label, cell in cells.items()]
    return "Measured on {cpu}, {cores} cores, Triton {triton}:\n\n".format(**results) + format_markdown_table(
        ["", *models], rows
    )


def describe_host() -> Json:
    names = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    cpu = names[0].partition(": ")[2] if names else platform.machine()
    return {"cpu": cpu, "cores": len(os.sched_getaffinity(0)), "triton": triton.__version__}


def main(publish: Publish = False) -> None:
    """Measure the host time of a call, with a stub CUDA driver."""
    results = describe_host()
    results["models"] = {TITLES[name]: measure_model(name) for name in MODELS}
    (make_results_directory(publish) / "host.json").write_text(json.dumps(results, indent=1) + "\n")
    print(format_table(results))
    if publish:
        replace_section(ROOT / "docs" / "speed.md", "host", format_table(results))


if __name__ == "__main__":
    typer.run(main)
