"""Decode images in worker processes, in order, and copy the batches to a model's device."""

import math
import multiprocessing
import os
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from spq_kernels.progress import track_progress
from spq_runtime.data.image_io import ImageSource
from spq_runtime.data.preprocessing import ImageSize, Preprocessor, create_preprocessor
from spq_runtime.data.transfers import copy_to_device
from spq_runtime.errors import DataError
from spq_runtime.utils.warning_filters import ignore_warnings

ErrorHandler = Callable[[int, DataError], None]  # called with each unreadable image's index and error

MIN_IMAGES_PER_WORKER = 128  # fewer would not amortize a worker's startup time
_BATCHES_PER_WORKER = 4  # in shared memory at once: two prefetched, and two in transit
_SHARED_MEMORY = "/dev/shm"


@dataclass(frozen=True)
class _BatchDataset(Dataset[Any]):
    sources: Sequence[ImageSource]
    preprocessor: Preprocessor
    batch_size: int

    def __len__(self) -> int:
        return math.ceil(len(self.sources) / self.batch_size)

    def __getitem__(self, batch_index: int) -> tuple[Tensor | None, dict[int, DataError]]:
        """Return the batch and its errors. DataLoader would wrap a raised error's message in a traceback."""
        pixels, errors = [], {}
        for index in range(len(self.sources))[batch_index * self.batch_size : (batch_index + 1) * self.batch_size]:
            try:
                pixels.append(self.preprocessor.load_uint8(self.sources[index]))
            except DataError as error:
                errors[index] = error
        # In a worker, this stacks directly into shared memory.
        return torch.utils.data.default_collate(pixels) if pixels else None, errors


def _select_worker_count(batches: _BatchDataset) -> int:
    """Return how many workers to fork, or 0 without fork: spawning imports torch and reruns the caller's script."""
    if sys.platform != "linux" or multiprocessing.current_process().daemon or not os.access(_SHARED_MEMORY, os.W_OK):
        return 0
    if any(isinstance(source, Image.Image) for source in batches.sources):  # their open files cannot be shared
        return 0
    free_bytes = shutil.disk_usage(_SHARED_MEMORY).free  # a container may have 64 MB
    bytes_per_worker = _BATCHES_PER_WORKER * batches.batch_size * math.prod(batches.preprocessor.shape)
    workers = min(
        len(os.sched_getaffinity(0)),
        len(batches.sources) // MIN_IMAGES_PER_WORKER,
        len(batches),
        free_bytes // bytes_per_worker,
    )
    return workers if workers > 1 else 0


@contextmanager
def wrap_worker_errors() -> Iterator[None]:
    """Raise DataError if a decoding worker dies.

    This must enclose the code that consumes the batches: DataLoader raises from a SIGCHLD handler, at any statement.
    """
    try:
        yield
    except RuntimeError as error:
        if not str(error).startswith("DataLoader worker"):
            raise
        raise DataError(
            f"a process that decodes images died, often for lack of memory ({str(error).strip().partition('. ')[0]}); "
            "free some memory, or lower --workers or --batch-size"
        ) from error


def iter_uint8_batches(
    sources: Sequence[ImageSource],
    preprocessor: Preprocessor,
    batch_size: int,
    workers: int | None = None,
    description: str = "Reading images",
    pin_memory: bool = False,
    on_error: ErrorHandler | None = None,
) -> Iterator[Tensor]:
    """Yield `sources` in order, as uint8 [B, C, H, W] on the CPU. `workers=None` selects the count automatically.

    An unreadable image raises DataError, or is passed to `on_error` and skipped if that is given.
    """
    batches = _BatchDataset(sources, preprocessor, batch_size)
    workers = _select_worker_count(batches) if workers is None else workers
    with ignore_warnings():  # about more workers than cores, and forking with threads
        loader = DataLoader(
            batches,
            batch_size=None,
            num_workers=workers,
            pin_memory=pin_memory,
            multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
            generator=torch.Generator(),  # leaves the global RNG state unchanged
        )
        iterator = iter(loader)  # forks before the progress bar starts its thread
    for pixels, errors in track_progress(iterator, description, len(batches)):
        for index, error in errors.items():
            if on_error is None:
                raise DataError(str(error))
            on_error(index, error)
        if pixels is not None:
            yield pixels


def iter_model_inputs(
    model: nn.Module,
    sources: Sequence[ImageSource],
    batch_size: int,
    workers: int | None,
    description: str,
    on_error: ErrorHandler | None = None,
    as_uint8: bool = False,
    image_size: ImageSize | None = None,
) -> Iterator[Tensor]:
    """Yield [B, C, H, W] batches on the device of `model`, as normalized float32 unless `as_uint8`.

    Batches are copied to the device as uint8. The other arguments are those of `Preprocessor` and `iter_uint8_batches`.
    """
    preprocessor, device = create_preprocessor(model, image_size), next(model.parameters()).device
    batches = iter_uint8_batches(
        sources, preprocessor, batch_size, workers, description, device.type == "cuda", on_error
    )
    for pixels in copy_to_device(batches, device):
        yield pixels if as_uint8 else preprocessor.normalize(pixels)


@wrap_worker_errors()
def load_images(sources: Sequence[ImageSource], model: nn.Module) -> Tensor:
    """Return `sources` preprocessed for `model`, float32 [N, C, H, W] on the CPU. Raise DataError if unreadable."""
    preprocessor = Preprocessor(model)
    return preprocessor.normalize(torch.cat(list(iter_uint8_batches(sources, preprocessor, batch_size=16))))
