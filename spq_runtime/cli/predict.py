"""The `spq predict` command."""

import re
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter
from typing import Annotated, Any

from typer import Option

from spq_runtime.cli import options
from spq_runtime.cli.report import print_results
from spq_runtime.errors import ConfigError, DataError, print_notice


def predict(
    name: options.Model,
    images: options.Images,
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE", help=".jsonl for classes, or .npz for logits or embeddings.")
    ],
    top: Annotated[int, Option(min=1, help="Classes per image in a .jsonl file.")] = 5,
    class_map: options.ClassMap = None,
    skip_unreadable: Annotated[
        bool, Option("--skip-unreadable", help="Report unreadable images on stderr and continue.")
    ] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace FILE if it exists.")] = False,
    checkpoint: options.Checkpoint = None,
    checkpoint_key: options.CheckpointKey = None,
    model_kwargs: options.ModelKwargs = None,
    image_size: Annotated[
        str | None, Option(metavar="N|HxW", help="Image side, or height and width, if not the model's default.")
    ] = None,
    batch_size: options.BatchSize = 64,
    workers: options.Workers = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Run a model over a directory of images, and write its classes, logits or embeddings."""
    suffix = output.suffix.lower()
    if suffix not in (".jsonl", ".npz"):
        raise ConfigError(f"--output must be a .jsonl file for classes or an .npz file for raw outputs, got {output}")
    if suffix == ".npz" and class_map is not None:
        raise ConfigError(f"{output} cannot hold class names; omit --class-map, or write a .jsonl file")
    size = None if image_size is None else _parse_image_size(image_size)

    from spq_runtime.data.image_io import list_image_paths
    from spq_runtime.data.labels import get_class_names
    from spq_runtime.data.loading import wrap_worker_errors
    from spq_runtime.tools import prediction
    from spq_runtime.tools.checkpoints.model_factory import is_saved_file, open_model
    from spq_runtime.utils.files import check_writable

    if check_writable(output, f"predictions{suffix}") and not overwrite:
        raise ConfigError(f"{output} exists; choose another name, or replace it with --overwrite")
    arguments = options.parse_model_kwargs(model_kwargs)
    if size is not None and not is_saved_file(name):
        arguments["img_size"] = size
    listing_errors: list[DataError] = []
    paths = list_image_paths(images, listing_errors.append if skip_unreadable else None)
    for error in listing_errors:
        print_notice(f"skipped: {error}")
    selected_device = options.select_device(device)
    model: Any = open_model(name, checkpoint, True, None, arguments, checkpoint_key, accepts_transformers=True).to(
        selected_device
    )
    if suffix == ".jsonl" and getattr(model, "num_classes", 0) < 2:
        raise ConfigError(f"{name} has no classes to rank; write its outputs to an .npz file")

    batches = prediction.iter_predictions(model, paths, batch_size, workers, skip_unreadable, size)
    start = perf_counter()
    with _interrupt_on_sigterm(), wrap_worker_errors():
        if suffix == ".npz":
            image_count = prediction.write_outputs(batches, output, overwrite)
        else:
            image_count = prediction.write_classes(batches, output, top, get_class_names(model, class_map), overwrite)
    skipped_count = len(paths) - image_count + len(listing_errors)
    results = {"model": name, "file": str(output), "images": image_count, "skipped": skipped_count}
    print_results(results | {"images_per_second": image_count / (perf_counter() - start)}, as_json)


def _parse_image_size(text: str) -> int | tuple[int, int]:
    """Parse `224` into a side, and `224x320` into (height, width)."""
    if (match := re.fullmatch(r"([1-9]\d{0,8})(?:[xX×, ]([1-9]\d{0,8}))?", text)) is None:
        raise ConfigError(f"--image-size must be a side such as 224, or HEIGHTxWIDTH such as 224x320; got {text!r}")
    return int(match[1]) if match[2] is None else (int(match[1]), int(match[2]))


@contextmanager
def _interrupt_on_sigterm() -> Iterator[None]:
    """Raise KeyboardInterrupt on SIGTERM, as a job scheduler sends, so that the temporary file is removed."""
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
