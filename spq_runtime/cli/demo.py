"""The `spq demo` command."""

from __future__ import annotations

from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import spq_runtime as spq
from spq_runtime.cli import options
from spq_runtime.cli.report import print_results, print_table

if TYPE_CHECKING:
    from torch import Tensor, nn

MODEL_NAME = "deit_tiny_patch16_224"
LATENCY_ROUNDS = 20


def demo(device: options.Device = None, as_json: options.Json = False) -> None:
    """Quantize a pretrained DeiT-T on sample photographs and compare it with the float model."""
    import spq_kernels
    from spq_runtime.data.loading import load_images
    from spq_runtime.data.samples import (
        CALIBRATION_PHOTOGRAPHS,
        CROPS_PER_PHOTOGRAPH,
        PREDICTION_PHOTOGRAPHS,
        get_photograph_path,
        make_calibration_crops,
    )
    from spq_runtime.metrics import compute_logits
    from spq_runtime.tools.checkpoints.model_factory import open_model

    selected_device = options.select_device(device)
    float_model = open_model(MODEL_NAME).to(selected_device)
    with TemporaryDirectory() as directory:
        file = Path(directory, "demo.safetensors")
        spq.save(spq.quantize(deepcopy(float_model), make_calibration_crops(float_model), device=selected_device), file)
        model: Any = spq.load(file, device=selected_device)
        megabytes = file.stat().st_size / 1e6

    images = load_images([get_photograph_path(name) for name in PREDICTION_PHOTOGRAPHS], float_model)
    outputs = zip(
        PREDICTION_PHOTOGRAPHS, compute_logits(float_model, images), compute_logits(model, images), strict=True
    )
    predictions = [
        {"image": name, "float": _get_top_class(expected), "quantized": _get_top_class(actual)}
        for name, expected, actual in outputs
    ]
    results = {
        "model": MODEL_NAME,
        "quantization": model.quantization.describe(),
        "backend": spq_kernels.backend(selected_device),
        "megabytes": megabytes,
        "float_megabytes": sum(parameter.nbytes for parameter in float_model.parameters()) / 1e6,
    }
    if selected_device == "cuda":
        results["milliseconds"] = _measure_latency(model, images[:1].cuda())
        results["float_milliseconds"] = _measure_latency(float_model.half(), images[:1].cuda().half())
    if as_json:
        print_results(results | {"predictions": predictions}, as_json)
        return
    _print_predictions(predictions)
    print_results(results, as_json)
    print(f"\nThis demo calibrates on {CROPS_PER_PHOTOGRAPH} crops each of {len(CALIBRATION_PHOTOGRAPHS)} photographs.")
    print("Real calibration needs a few hundred images: see `spq quantize --help`.")


def _get_top_class(logits: Tensor) -> dict[str, Any]:
    from timm.data import ImageNetInfo

    probability, index = logits.softmax(0).max(0)
    label = ImageNetInfo().index_to_description(int(index)).split(",")[0]
    return {"label": label, "probability": float(probability)}


def _print_predictions(predictions: list[dict[str, Any]]) -> None:
    template = "{label} ({probability:.1%})"
    rows = [(row["image"], template.format(**row["float"]), template.format(**row["quantized"])) for row in predictions]
    print_table(("photograph", "float", "quantized"), rows)
    print()


def _measure_latency(model: nn.Module, images: Tensor) -> float:
    """Return the median milliseconds of a CUDA graph replay."""
    from spq_runtime.tools.benchmark.timing import summarize_samples, time_interleaved

    replay = spq.graphed(model)
    samples = time_interleaved({"replay": lambda: replay(images)}, images.device, LATENCY_ROUNDS)
    return summarize_samples(samples["replay"])["milliseconds"]
