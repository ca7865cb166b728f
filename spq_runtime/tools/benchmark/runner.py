"""Build and check every benchmark variant, then time them in interleaved rounds."""

import gc
import platform
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from importlib import import_module
from importlib.metadata import version
from importlib.util import find_spec
from statistics import median
from typing import Any

import torch

import spq_kernels
from spq_kernels.progress import track_progress
from spq_runtime.cuda_graph import graphed
from spq_runtime.errors import UnsupportedModelError
from spq_runtime.modules.quantized_layers import count_predicted_sites
from spq_runtime.tools.benchmark import scale_computation, timing
from spq_runtime.tools.benchmark.added_latency import DYNAMIC_MODES, compute_added_latency
from spq_runtime.tools.benchmark.benchmark_model import BenchmarkModel
from spq_runtime.tools.benchmark.checks import check_variant
from spq_runtime.tools.benchmark.variants import (
    FLOAT_VARIANT_NAMES,
    FP32_ACCUMULATION_VARIANT_NAMES,
    SPQ_VARIANTS,
    TORCH_VARIANTS,
    VARIANTS,
    BenchmarkVariant,
    SpqVariant,
)

Row = dict[str, Any]
TimingGuard = Callable[[], AbstractContextManager[Any]]


def describe_environment(device: torch.device) -> dict[str, Any]:
    """Return the `device` name, the kernel `backend` and the library `versions`."""
    # Read `__version__` instead of package metadata, since Triton is distributed under several names.
    versions = {name: import_module(name).__version__ for name in ("torch", "triton", "timm") if find_spec(name)}
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU {platform.machine()}",
        "backend": spq_kernels.backend(device),
        "versions": versions | ({"torchao": version("torchao")} if find_spec("torchao") else {}),
    }


@torch.no_grad()
def run_benchmark(
    benchmark_model: BenchmarkModel,
    batch_sizes: Iterable[int],
    names: Sequence[str],
    round_count: int,
    compile_settings: dict[str, str],
    exclusive: TimingGuard = nullcontext,
) -> dict[str, Any]:
    """Return the JSON results of `spq bench`. The row of a variant that fails has an `error` instead of timings.

    Args:
        benchmark_model: The model and images to run.
        batch_sizes: The batch sizes. Duplicates are timed once.
        names: Keys of `VARIANTS`.
        round_count: The number of timing samples per variant.
        compile_settings: See `baselines.compile_model`.
        exclusive: Returns the context in which all timing runs, so that the caller can pause other processes.
    """
    return describe_environment(benchmark_model.device) | {
        "bits": f"W{benchmark_model.config.weight_bits}A{benchmark_model.config.activation_bits}",
        "float_dtype": str(benchmark_model.dtype).removeprefix("torch."),
        "compile": compile_settings,
        "calibration_images": len(benchmark_model.calibration_images),
        "check_images": len(benchmark_model.expected_outputs),
        "latency": [
            row
            for batch_size in dict.fromkeys(batch_sizes)
            for row in _benchmark_batch(benchmark_model, batch_size, names, round_count, compile_settings, exclusive)
        ],
    }


@contextmanager
def _record_error(row: Row) -> Iterator[None]:
    """Store an exception's message as `row["error"]`, so that the other measurements continue."""
    try:
        yield
    except UnsupportedModelError:
        raise
    except Exception as error:  # compilers and third-party libraries can raise anything
        row["error"] = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _benchmark_batch(
    benchmark_model: BenchmarkModel,
    batch_size: int,
    names: Sequence[str],
    round_count: int,
    compile_settings: dict[str, str],
    exclusive: TimingGuard,
) -> list[Row]:
    torch.compiler.reset()  # each batch size recompiles, and torch.compile limits recompilations
    if benchmark_model.device.type == "cuda" and TORCH_VARIANTS.keys() & names:
        _autotune_convolution(benchmark_model, batch_size, exclusive)
    calls: dict[str, timing.Call] = {}
    rows: dict[str, Row] = {}
    for name in track_progress(names, f"Preparing batch {batch_size}"):
        rows[name] = {"contender": name, "batch_size": batch_size}
        with _record_error(rows[name]):
            calls[name], row = _prepare_variant(benchmark_model, VARIANTS[name], batch_size, compile_settings)
            rows[name] |= row
    with exclusive():
        samples = timing.time_interleaved(calls, benchmark_model.device, round_count, f"Timing batch {batch_size}")
    for name, times in samples.items():
        rows[name] |= timing.summarize_samples(times) | {"images_per_second": 1e3 * batch_size / median(times)}
        rows[name] |= _compute_ratios(times, samples)
    for name, added in compute_added_latency(rows).items():
        rows[name]["added"] = added
    calls.clear()  # frees the models' memory
    for name in scale_computation.TIMED_VARIANT_NAMES if samples.keys() & DYNAMIC_MODES else ():
        if name in samples:
            with _record_error(rows[name].setdefault("scale_computation", {})):
                calls[name] = scale_computation.build_scale_computation(benchmark_model, SPQ_VARIANTS[name], batch_size)
    with exclusive():
        samples = timing.time_interleaved(calls, benchmark_model.device, round_count, "Timing scale computation")
    for name, summary in scale_computation.summarize_scale_computation(samples).items():
        rows[name]["scale_computation"] = summary
    return list(rows.values())


def _autotune_convolution(benchmark_model: BenchmarkModel, batch_size: int, exclusive: TimingGuard) -> None:
    """Trigger cuDNN's algorithm search, which runs at the first call for a shape and applies to every variant."""
    eager_variant = TORCH_VARIANTS["timm"]
    model = eager_variant.build(benchmark_model, {})
    images = eager_variant.prepare_input(benchmark_model.get_batch(batch_size))
    with exclusive():
        model(images)


def _compute_ratios(times: list[float], samples: dict[str, list[float]]) -> Row:
    ratios = {}
    for key, baselines in (
        ("speedup", FLOAT_VARIANT_NAMES),
        ("speedup_over_fp32_accumulation", FP32_ACCUMULATION_VARIANT_NAMES),
    ):
        if medians := {name: median(samples[name]) for name in baselines if name in samples}:
            fastest = min(medians, key=medians.__getitem__)
            ratios[key] = timing.compute_ratio(samples[fastest], times) | {"over": fastest}
    return ratios | {
        f"time_over_{name}": timing.compute_ratio(times, samples[name])
        for name in ("static", "predicted")
        if name in samples
    }


def _get_allocated_bytes(device: torch.device) -> int:
    gc.collect()  # the garbage of one variant must not be counted against the next
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else 0


def _prepare_variant(
    benchmark_model: BenchmarkModel, variant: BenchmarkVariant, batch_size: int, compile_settings: dict[str, str]
) -> tuple[timing.Call, Row]:
    """Build and check `variant`. Return the call to time, and the row's accuracy and memory fields."""
    device = benchmark_model.device
    row: Row = {"weights_megabytes": None, "peak_megabytes": None}
    if isinstance(variant, SpqVariant):  # calibrate before measuring memory: it leaves cuBLAS workspaces allocated
        calibrated_model = benchmark_model.get_calibrated(variant.get_config(benchmark_model))
        row["predicted_sites"] = count_predicted_sites(calibrated_model)[0]
    images = variant.prepare_input(benchmark_model.get_batch(batch_size))
    initial_bytes = _get_allocated_bytes(device)
    model = variant.build(benchmark_model, compile_settings)
    weight_bytes = _get_allocated_bytes(device) - initial_bytes
    model(images)  # compiles; the compiler's scratch memory is excluded from the peak
    if device.type == "cuda":
        bytes_before_forward = _get_allocated_bytes(device)
        torch.cuda.reset_peak_memory_stats(device)
        model(images)
        peak_bytes = weight_bytes + images.nbytes + torch.cuda.max_memory_allocated(device) - bytes_before_forward
        row |= {"weights_megabytes": weight_bytes / 1e6, "peak_megabytes": peak_bytes / 1e6}
    timed_forward = graphed(model) if variant.graphed else model
    scores = check_variant(benchmark_model, variant, timed_forward, model, batch_size)
    return partial(timed_forward, images), scores | row
