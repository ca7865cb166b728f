"""Measure images per second of decoding, of the model alone, and of `spq predict`, which should match the slower."""

import os
from functools import partial
from itertools import cycle, islice
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import torch
import typer
from torch import Tensor, nn

from spq_kernels.analysis.timing import time_calls
from spq_runtime.cli import options
from spq_runtime.data.image_io import list_image_paths
from spq_runtime.data.labels import get_class_names
from spq_runtime.data.loading import iter_model_inputs
from spq_runtime.data.preprocessing import Preprocessor
from spq_runtime.tools import prediction
from spq_runtime.tools.benchmark.timing import CPU
from spq_runtime.tools.checkpoints.model_factory import open_model


def _decode_images(preprocessor: Preprocessor, paths: list[Path]) -> None:
    torch.set_num_threads(1)
    for path in paths:
        preprocessor.load_uint8(path)


def measure_decoding_rate(model: nn.Module, paths: list[Path], cores: int) -> float:
    """Decode in plain processes that discard the images, so that the rate excludes the data loader's overhead."""
    shards = [(Preprocessor(model), paths[core::cores]) for core in range(cores)]
    with get_context("fork").Pool(cores) as pool:
        return 1e3 * len(paths) / time_calls(partial(pool.starmap, _decode_images, shards, chunksize=1), CPU, 1)


@torch.no_grad()
def measure_model_rate(model: nn.Module, batch: Tensor, image_count: int) -> float:
    device = model(batch).device  # the first call compiles
    return 1e3 * len(batch) / time_calls(partial(model, batch), device, max(1, image_count // len(batch)))


def measure_prediction_rate(model: Any, paths: list[Path], batch_size: int) -> float:
    results = prediction.iter_predictions(model, paths, batch_size)  # lazy

    def write_predictions(directory: str) -> None:
        if model.num_classes > 1:
            prediction.write_classes(results, Path(directory, "classes.jsonl"), 5, get_class_names(model))
        else:
            prediction.write_outputs(results, Path(directory, "outputs.npz"))

    with TemporaryDirectory() as directory:
        return 1e3 * len(paths) / time_calls(partial(write_predictions, directory), CPU, 1)


def main(
    name: options.Model,
    images: Path,
    count: int = 2048,
    rounds: int = 3,
    batch_size: options.BatchSize = 64,
    image_size: options.ImageSize = None,
    model_kwargs: options.ModelKwargs = None,
    random_weights: bool = False,
    device: options.Device = None,
) -> None:
    """The files in IMAGES are repeated to COUNT images. Each rate is the median of ROUNDS."""
    target, cores = options.select_device(device), len(os.sched_getaffinity(0))
    arguments = options.parse_model_kwargs(model_kwargs)
    model = open_model(name, None, not random_weights, image_size, arguments).to(target)
    paths = list(islice(cycle(list_image_paths(images)), count))
    (batch,) = iter_model_inputs(
        model, paths[:batch_size], batch_size, 0, "Reading a batch", as_uint8=prediction.accepts_uint8(model)
    )
    samples = [
        (
            measure_decoding_rate(model, paths, cores),
            measure_model_rate(model, batch, count),
            measure_prediction_rate(model, paths, batch_size),
        )
        for _ in range(rounds)
    ]
    rates = [median(column) for column in zip(*samples, strict=True)]
    for label, rate in zip((f"decoding on {cores} cores", f"the model on {target}", "predict"), rates, strict=True):
        print(f"{label:<23}{rate:>10,.1f} images/s")
    print(f"predict is at {rates[2] / min(rates[:2]):.0%} of the slower")
    if target == "cpu":
        print(f"and at {rates[2] * (1 / rates[0] + 1 / rates[1]):.0%} of doing one after the other on the same cores")


if __name__ == "__main__":
    typer.run(main)
