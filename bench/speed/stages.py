"""The GPU report's measurements, each of which runs in a separate process.

python -m bench.speed.stages KIND MODEL OUTPUT BATCH_SIZE ...
"""

import json
import math
import os
import shutil
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median

import torch

from bench.model_names import LONG_MODELS
from bench.report.pages import Json
from bench.speed import workloads
from bench.speed.attention import measure_attention
from bench.speed.cpu_timer import CpuTimer
from bench.speed.exclusive import acquire_exclusive_use, serialize_autotuning
from bench.speed.launch_profile import profile_launches
from bench.speed.result_identity import W8A8, Format, Workload, compute_identity, create_config
from bench.speed.sm86_check import RTX_3090, install_sm86_executor, verify_model
from spq_kernels import backend
from spq_kernels.analysis.timing import Timer, time_calls
from spq_kernels.runtime.program_cache import get_executor
from spq_runtime.tools.benchmark.added_latency import DYNAMIC_MODES
from spq_runtime.tools.benchmark.baselines import AUTOTUNE_MODE
from spq_runtime.tools.benchmark.benchmark_model import BenchmarkModel
from spq_runtime.tools.benchmark.runner import run_benchmark
from spq_runtime.tools.benchmark.tuning import tune_model
from spq_runtime.tools.benchmark.variants import (
    FLOAT_VARIANT_NAMES,
    SPQ_VARIANTS,
    TORCH_VARIANTS,
    TORCHAO_VARIANT_NAMES,
    select_variants,
)

ON_GPU = workloads.DEVICE.type == "cuda"
DEVICE = torch.device("cuda", 0) if ON_GPU else workloads.DEVICE  # an executor needs the device index
TIMER = Timer(acquire_exclusive_use) if ON_GPU else CpuTimer(acquire_exclusive_use)
FLOAT8_VARIANT_NAMES = [name for name in TORCHAO_VARIANT_NAMES if "float8" in name]
WARM_UP_BATCH_SIZE = 2  # not a benchmarked size, so cuDNN's algorithm choice for it affects no timing

Measurement = tuple[Json, Workload]  # the results, which are empty if nothing applies to this machine


def _get_work_directory() -> Path:
    return Path(os.environ["SPQ_REPORT_WORK"])


def _load_benchmark_model(name: str) -> tuple[BenchmarkModel, Json]:
    benchmark_model, weights = workloads.load_benchmark_model(name, cache_directory=_get_work_directory())
    return benchmark_model, {"weights": weights}


def run_profile(name: str, batch_sizes: list[int]) -> Measurement:
    benchmark_model, results = _load_benchmark_model(name)
    model = benchmark_model.copy_quantized("predicted")
    results["profiles"] = [profile_launches(model, benchmark_model.get_batch(size), TIMER) for size in batch_sizes]
    return results, Workload(name, batch_sizes)


def run_tuning(name: str, batch_sizes: list[int]) -> Measurement:
    plan_directory = Path(os.environ["SPQ_CACHE"])
    assert plan_directory.parent == _get_work_directory(), (
        f"SPQ_CACHE={plan_directory} is deleted, so it must be in SPQ_REPORT_WORK"
    )
    shutil.rmtree(plan_directory, ignore_errors=True)  # tuning skips the shapes that are cached
    benchmark_model, results = _load_benchmark_model(name)
    # The scheduler enforces the timeout.
    results |= tune_model(benchmark_model.copy_quantized("predicted"), batch_sizes, math.inf, TIMER, unproven=True)
    path, target = Path(results.pop("cache")), get_executor(DEVICE).target
    results["winners"] = {"target": target._asdict(), "file": path.name, "entries": json.loads(path.read_text())}
    return results, Workload(name, batch_sizes)


def run_startup(name: str, batch_sizes: list[int]) -> Measurement:
    """Time the first and later calls at each batch size from 1 to `max(sizes)`, starting on an empty Triton cache."""
    benchmark_model, results = _load_benchmark_model(name)
    model, rows = benchmark_model.copy_quantized("predicted"), []  # calibration launches no spq kernel
    batches = benchmark_model.get_batch(max(batch_sizes))
    with acquire_exclusive_use():
        for size in range(1, max(batch_sizes) + 1):
            call = partial(model, batches[:size])
            first = time_calls(call, benchmark_model.device, 1)
            later = median(time_calls(call, benchmark_model.device, 5 if ON_GPU else 1) for _ in range(3))
            rows.append({"batch_size": size, "first_milliseconds": first, "milliseconds": later})
    return results | {"startup": rows}, Workload(name, [1, max(batch_sizes)])


def run_attention(name: str, batch_sizes: list[int], all_plans: bool = False) -> Measurement:
    rows = [row for size in batch_sizes for row in measure_attention(size, DEVICE, TIMER, all_plans)]
    return {"weights": "random", "backend": backend(DEVICE), "attention": rows}, Workload(name, batch_sizes)


def run_sm86(number_format: Format, name: str, batch_sizes: list[int]) -> Measurement:
    """Verify the RTX 3090's plans on a newer GPU, or in Triton's interpreter, which already uses those plans."""
    workload = Workload(name, batch_sizes, [number_format], shallow=True)
    if ON_GPU:
        major, minor = torch.cuda.get_device_capability(DEVICE)
        if 10 * major + minor <= RTX_3090.capability:
            return {}, workload
        install_sm86_executor(DEVICE)
    config = create_config(*number_format)
    benchmark_model = BenchmarkModel(workloads.create_random_model(name, shallow=True), DEVICE, config)
    model = benchmark_model.copy_quantized(config.scales)
    return {
        "weights": "random",
        "verified": [verify_model(model, benchmark_model.get_batch(size)) for size in batch_sizes],
    }, workload


def _load_float_libraries(benchmark_model: BenchmarkModel) -> None:
    """Load cuDNN and cuBLAS with one call, so that they do not load while every other stage is paused."""
    eager = TORCH_VARIANTS["timm"]
    eager.build(benchmark_model, {})(eager.prepare_input(benchmark_model.get_batch(WARM_UP_BATCH_SIZE)))


def run_variants(spq_names: Sequence[str], baselines: Sequence[str], name: str, batch_sizes: list[int]) -> Measurement:
    """Benchmark `predicted` and the variants in `spq_names` against the `baselines` that this machine supports."""
    if "SPQ_REPORT_TUNED" in os.environ and not any(Path(os.environ["SPQ_CACHE"]).glob("*.json")):
        sys.exit(f"{name} has no tuned plans; run its tune stage first")
    benchmark_model, results = _load_benchmark_model(name)
    spq_names = ["predicted", *spq_names]
    configs = [SPQ_VARIANTS[variant].get_config(benchmark_model) for variant in spq_names]
    workload = Workload(name, batch_sizes, sorted({(config.weight_bits, config.scales) for config in configs}))
    applicable = [variant for variant in select_variants(benchmark_model) if variant in baselines]
    if baselines and not applicable:
        return {}, workload
    if applicable:
        serialize_autotuning(_get_work_directory() / "autotune.lock")
        _load_float_libraries(benchmark_model)
    # A dry run skips Inductor, which would spend minutes compiling C++ that no GPU runs.
    round_count, compile_settings = (40, {"mode": AUTOTUNE_MODE}) if ON_GPU else (5, {"backend": "eager"})
    names = select_variants(benchmark_model, [*spq_names, *applicable])
    return results | run_benchmark(
        benchmark_model, batch_sizes, names, round_count, compile_settings, acquire_exclusive_use
    ), workload


def run_float_benchmark(name: str, batch_sizes: list[int]) -> Measurement:
    return run_variants(
        ["plain"] if name in LONG_MODELS else ["plain", "static", "w4a4"], FLOAT_VARIANT_NAMES, name, batch_sizes
    )


STAGE_KINDS: dict[str, Callable[[str, list[int]], Measurement]] = {
    "profile": run_profile,
    "tune": run_tuning,
    "startup": run_startup,
    "attention": run_attention,
    "attention-plans": partial(run_attention, all_plans=True),
    "sm86-w8a8": partial(run_sm86, W8A8),
    "sm86-w4a4": partial(run_sm86, (4, "token")),
    "race": run_float_benchmark,
    "scales": partial(run_variants, ["static", "token", *DYNAMIC_MODES], []),
    # Separate stages, since compiling each variant takes a core for minutes.
    "torchao": partial(
        run_variants, ["plain"], [name for name in TORCHAO_VARIANT_NAMES if name not in FLOAT8_VARIANT_NAMES]
    ),
    "float8": partial(run_variants, ["plain"], FLOAT8_VARIANT_NAMES),
    "shapes": partial(run_variants, ["plain", "w4a4"], FLOAT_VARIANT_NAMES),
}


@torch.no_grad()
def main(kind: str, name: str, output: str, *batch_sizes: str) -> None:
    results, workload = STAGE_KINDS[kind](name, list(map(int, batch_sizes)))
    if not results:
        return
    results = {"model": name} | results
    Path(output).write_text(json.dumps(results))  # kept even if the disassembler fails
    if backend(DEVICE) != "interpreter":  # which has no machine code
        identity = compute_identity(workload, get_executor(DEVICE).target)
        Path(output).write_text(json.dumps(results | {"identity": identity}))


if __name__ == "__main__":
    main(*sys.argv[1:])
