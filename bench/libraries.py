"""Measure the adapters for transformers, torchvision and open_clip. No GPU is needed.

python -m bench.libraries CALIBRATION_DIR VALIDATION_DIR [--count N] [--stride N] [--publish]
"""

import json
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import timm
import torch
import torchvision
import transformers
import typer
from torch import Tensor

import spq_runtime as spq
from bench.model_names import DINOV2_S, SWIN_T, VIT_B
from bench.report.pages import ROOT, Json, Publish, format_markdown_table, make_results_directory, replace_section
from bench.small_library_models import MODEL_FACTORIES, make_pixel_values, measure_simulation_error
from bench.speed.host import TARGET
from spq_kernels.analysis.timing import time_calls
from spq_kernels.runtime.program_cache import override_executor
from spq_kernels.runtime.recorder import collect_launches
from spq_kernels.runtime.specialization import specialize_launch
from spq_kernels.testing.fake_device import DryRunExecutor, create_null_executor
from spq_runtime import metrics
from spq_runtime.data.image_io import list_image_paths
from spq_runtime.libraries import find_adapters
from spq_runtime.libraries.adapter import remove_head
from spq_runtime.tools.benchmark.host import CALLS_PER_ROUND, ROUND_COUNT
from spq_runtime.tools.benchmark.launch_listing import build_meta_model, make_meta_images
from spq_runtime.tools.benchmark.timing import CPU
from spq_runtime.tools.checkpoints.model_factory import open_model

VIT_REPOSITORY, DINOV2_REPOSITORY = "google/vit-base-patch16-224", "facebook/dinov2-small"


def convert_to_meta_model(model: Any, image_size: tuple[int, int]) -> Tensor:
    """Give the library's float `model` an uncalibrated fp16 encoder on meta tensors, and return a batch of 1 for it."""
    (adapter,) = find_adapters(model).values()
    quantized_model = build_meta_model(adapter.convert(torch.randn(1, 3, *image_size)))
    remove_head(quantized_model)
    model.to("meta", torch.float16)
    adapter.swap_encoder(quantized_model)
    return make_meta_images(quantized_model, 1)


@torch.no_grad()
def compare_launches(model: Any, timm_model: Any, method_name: str) -> tuple[int, int, int]:
    """Return the launch counts of `model` and of a method of `timm_model`, and how many have equal kernels and grids.

    Both are float models. `model` is converted in place.
    """
    listings = []
    with override_executor(DryRunExecutor(TARGET)):
        images = convert_to_meta_model(model, timm_model.patch_embed.img_size)
        for call in (model, getattr(build_meta_model(timm_model), method_name)):
            with collect_launches() as launches:
                call(images)
            listings.append([(specialize_launch(launch, TARGET), launch.program_count) for launch in launches])
    return len(listings[0]), len(listings[1]), sum(x == y for x, y in zip(*listings, strict=False))


@torch.no_grad()
def measure_host_time(model: Any) -> Json:
    """Time a call of a result of `convert_to_meta_model`, and of a float model of its depth with no arithmetic."""
    sizes = {"image_size": 1, "patch_size": 1, "hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1}
    minimal_model = type(model)(type(model.config)(num_hidden_layers=model.config.num_hidden_layers, **sizes)).eval()
    images = make_meta_images(model.base_model.quantized, 1)
    calls = partial(model, images), partial(minimal_model, torch.zeros(1, 3, 1, 1))
    with override_executor(create_null_executor(TARGET)):
        model.to("meta")  # drops the recordings of any other executor
        samples = [[time_calls(call, CPU, CALLS_PER_ROUND) for call in calls] for _ in range(1 + ROUND_COUNT)]
    milliseconds, float_milliseconds = map(median, zip(*samples[1:], strict=True))
    return {"milliseconds": milliseconds, "float_milliseconds": float_milliseconds}


def measure_launches_and_host_time() -> Json:
    create_timm_model, results = partial(timm.create_model, device="meta"), dict[str, Json]()
    pairs = {
        VIT_REPOSITORY: (
            transformers.ViTForImageClassification.from_pretrained(VIT_REPOSITORY),
            create_timm_model(VIT_B, norm_layer=partial(torch.nn.LayerNorm, eps=1e-12)),  # transformers' epsilon
            "forward",
        ),
        DINOV2_REPOSITORY: (
            transformers.AutoModel.from_pretrained(DINOV2_REPOSITORY),
            create_timm_model(DINOV2_S, img_size=224),
            "forward_features",
        ),
        "torchvision swin_t": (torchvision.models.swin_t(), create_timm_model(SWIN_T), "forward"),
    }
    for name, (model, timm_model, method_name) in pairs.items():
        counts = compare_launches(model.eval(), timm_model, method_name)
        results[name] = dict(zip(("launches", "timm_launches", "equal_launches"), counts, strict=True))
        if isinstance(model, transformers.PreTrainedModel):
            results[name] |= measure_host_time(model)
    return results


def measure_accuracy(repository: str, calibration: Path, paths: list[Path], count: int) -> Json:
    model: Any
    float_model, model = (open_model(f"hf-hub:{repository}", accepts_transformers=True) for _ in range(2))
    spq.quantize(model.model, calibration, spq.Config(images=count))
    scores = metrics.score_model(model, float_model, paths, batch_size=8).compute_means()
    return {"calibration_images": count} | {name: value for name, value in scores.items() if value is not None}


def format_table(results: Json) -> str:
    rows = []
    for name, accuracy in results["accuracy"].items():
        row = accuracy | results["speed"][name]
        score = "KL {kl:.4f}; top-1 agreement {agreement:.1f}%" if "kl" in row else "Cosine {cosine:.4f}"
        cells = score, "{equal_launches} of {launches}", "{milliseconds:.2f} ms", "{float_milliseconds:.2f} ms"
        rows.append([f"`{name}`", *(cell.format(**row) for cell in cells)])
    header = "Model", "W8A8 against the float model", "Launches equal to timm's", "Host time", "The float model's"
    return (
        f"{format_markdown_table(header, rows)}\n\nMeasured with transformers {results['transformers']} on "
        f"{results['cpu']}, with {row['calibration_images']} calibration images and {row['images']} validation "
        f"images. Before quantization, the {len(results['simulation_errors'])} small test models differ from their "
        f"libraries' outputs by at most {max(results['simulation_errors'].values()):.0e}."
    )


def main(calibration: Path, validation: Path, count: int = 256, stride: int = 1, publish: Publish = False) -> None:
    """Calibrate on `count` images of `calibration`, and score on every `stride`-th image of `validation`."""
    torch.manual_seed(0)
    results: Json = {"cpu": torch.cpu.get_capabilities()["cpu_name"], "transformers": transformers.__version__}
    results["simulation_errors"] = {
        name: measure_simulation_error(build(), make_pixel_values()) for name, build in MODEL_FACTORIES.items()
    }
    thread_count, paths = torch.get_num_threads(), list_image_paths(validation)[::stride]
    torch.set_num_threads(1)  # waking a thread pool would inflate the float model's host time
    results["speed"] = measure_launches_and_host_time()
    torch.set_num_threads(thread_count)
    results["accuracy"] = {
        name: measure_accuracy(name, calibration, paths, count) for name in (VIT_REPOSITORY, DINOV2_REPOSITORY)
    }
    (make_results_directory(publish) / "libraries.json").write_text(json.dumps(results, indent=1) + "\n")
    print(format_table(results))
    if publish:
        replace_section(ROOT / "docs" / "libraries.md", "libraries", format_table(results))


if __name__ == "__main__":
    typer.run(main)
