"""Measure what a service waits for at a new size, with and without `spq compile`.

python -m bench.speed.serving [--publish]

Without a GPU, a stub replaces the CUDA driver. With one, this also compares run-time shapes with specialized kernels.
"""

import gc
import json
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any
from unittest import mock

import timm
import torch
import typer

import spq_kernels.gpu  # noqa: F401  # imports are not timed
import spq_runtime as spq
from bench.model_names import DEIT_T, DINOV2_S, TITLES
from bench.report.pages import ROOT, Json, Publish, format_markdown_table, make_results_directory, replace_section
from bench.speed.host import describe_host
from spq_kernels.analysis.timing import time_calls
from spq_kernels.plans.targets import TARGETS, Target
from spq_kernels.runtime.bundle import KernelBundle
from spq_kernels.runtime.program_cache import get_executor, override_executor
from spq_kernels.runtime.recorder import collect_launches
from spq_kernels.runtime.specialization import specialize_launch
from spq_kernels.testing.fake_device import DryRunExecutor, create_null_executor
from spq_runtime import load
from spq_runtime.data.samples import make_calibration_crops
from spq_runtime.tools.benchmark.launch_listing import build_meta_model, make_meta_images

MIN_SIDE, MAX_SIDE, SIDE_COUNT, MAX_BATCH_SIZE = 112, 518, 20, 64
DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


def list_sides(patch: int) -> list[int]:
    return (torch.linspace(MIN_SIDE // patch, MAX_SIDE // patch, SIDE_COUNT).round().int() * patch).tolist()


def make_images(batch_size: int, side: int) -> torch.Tensor:
    return torch.empty(batch_size, 3, side, side, dtype=torch.uint8, device=DEVICE)


def count_kernels(model: Any, target: Target) -> int:
    """Return the number of distinct kernels that batch 1 needs at all of the sides."""
    with override_executor(DryRunExecutor(target)), collect_launches() as launches:
        meta_model = build_meta_model(model)
        for side in list_sides(model.patch_embed.patch_size[0]):
            meta_model(make_meta_images(meta_model, 1, side))
    return len({specialize_launch(launch, target) for launch in launches})


@torch.inference_mode()
def time_new_process(path: Path, kernel_directory: Path) -> Json:
    """Time `load` and the first calls. This must be the first use of spq in its process."""
    torch.zeros(1, device=DEVICE)  # creates any CUDA context
    gc.collect()  # otherwise some later call pays for collecting the imports' objects
    with override_executor(create_null_executor(TARGETS["sm_86"])):
        start = perf_counter()
        model = load(path, DEVICE, kernels=kernel_directory)
        side = model.patch_embed.img_size[0]
        time_calls(partial(model, make_images(1, side)), DEVICE)
        load_seconds = perf_counter() - start
        sides = [other for other in list_sides(model.patch_embed.patch_size[0]) if other != side]
        side_times = [time_calls(partial(model, make_images(1, other)), DEVICE) for other in sides]
        batch_sizes = range(2, MAX_BATCH_SIZE + 1)
        batch_times = [time_calls(partial(model, make_images(size, side)), DEVICE) for size in batch_sizes]
    return {
        "load_seconds": load_seconds,
        "new_side_milliseconds": median(side_times),
        "slowest_side_milliseconds": max(side_times),
        "sweep_seconds": sum(batch_times) / 1e3,
    }


@torch.inference_mode()
def iter_overheads(model: Any) -> Iterator[float]:
    """Yield the GPU time that run-time shapes add to specialized kernels, as a fraction, at batch 1 and 16."""
    for batch_size in (1, 16):
        for side in list_sides(model.patch_embed.patch_size[0])[::4]:
            times = []
            for context in (nullcontext(), mock.patch("spq_runtime.models.forward.use_runtime_shapes", nullcontext)):
                with context:
                    call = partial(model, make_images(batch_size, side))
                    times.append(median(time_calls(call, DEVICE, 10, lead_in=True) for _ in range(7)))
            yield times[0] / times[1] - 1


def measure_model(name: str, arch: str) -> Json:
    model = timm.create_model(name, pretrained=True, img_size=224, dynamic_img_size=True).eval()
    spq.quantize(model, make_calibration_crops(model), spq.Config(images=16)).to(DEVICE)
    with TemporaryDirectory() as directory, ProcessPoolExecutor(1, get_context("spawn")) as pool:
        spq.save(model, path := Path(directory, "model.safetensors"))
        bundle_path = spq.compile(path, directory, arch=arch, max_batch_size=MAX_BATCH_SIZE, max_image_size=MAX_SIDE)
        results = pool.submit(time_new_process, path, Path(directory)).result()
        results["bundle_kernels"] = len(KernelBundle.read(bundle_path).binaries)
        results["bundle_megabytes"] = bundle_path.stat().st_size / 1e6
    overheads = list(iter_overheads(model)) if DEVICE.type == "cuda" else None
    return results | {"kernel_count": count_kernels(model, TARGETS[arch]), "runtime_shape_overheads": overheads}


def format_table(results: Json) -> str:
    cells = {
        f"Kernels for {SIDE_COUNT} sides from {MIN_SIDE} to {MAX_SIDE} px, at batch 1": "{kernel_count}",
        f"`spq compile` for up to batch {MAX_BATCH_SIZE} and {MAX_SIDE} px": (
            "{bundle_kernels} kernels, {bundle_megabytes:.1f} MB"
        ),
        "With those, `load` and the first call in a new process": "{load_seconds:.2f} s",
        "Then the first call at a new side: median; slowest": (
            "{new_side_milliseconds:.0f} ms; {slowest_side_milliseconds:.0f} ms"
        ),
        f"Then the first calls at batch 2 to {MAX_BATCH_SIZE}, together": "{sweep_seconds:.1f} s",
    }
    models = results["models"]
    rows = [[label, *(cell.format(**row) for row in models.values())] for label, cell in cells.items()]
    overheads = [row["runtime_shape_overheads"] for row in models.values()]
    rows.append(
        ["GPU time over specialized kernels, at worst", *(f"{max(x):+.1%}" if x else "unmeasured" for x in overheads)]
    )
    heading = "Measured on {cpu}, {cores} cores, Triton {triton}, for {arch} with {driver}:\n\n".format(**results)
    return heading + format_markdown_table(["", *models], rows)


def main(publish: Publish = False) -> None:
    """Measure the first calls of models that take any size."""
    has_gpu = DEVICE.type == "cuda"
    target = get_executor(DEVICE).target if has_gpu else TARGETS["sm_86"]
    results = describe_host() | {
        "arch": f"sm_{target.capability}",
        "driver": target.name if has_gpu else "a stub driver",
    }
    results["models"] = {TITLES[name]: measure_model(name, results["arch"]) for name in (DINOV2_S, DEIT_T)}
    (make_results_directory(publish) / "serving.json").write_text(json.dumps(results, indent=1) + "\n")
    print(format_table(results))
    if publish:
        replace_section(ROOT / "docs" / "speed.md", "serving", format_table(results))


if __name__ == "__main__":
    typer.run(main)
