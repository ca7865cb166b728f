"""Sample calibration images from a directory, a tensor, an array, a dataset or an iterable."""

from collections.abc import Iterable, Mapping
from functools import partial
from hashlib import sha256
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from spq_kernels.progress import track_progress
from spq_runtime.data import reservoir
from spq_runtime.data.image_io import ImageSource, list_image_paths
from spq_runtime.data.inputs import check_batch
from spq_runtime.data.items import extract_images, has_single_image
from spq_runtime.data.loading import load_images
from spq_runtime.data.normalization_checks import check_pixels_pass_unchanged
from spq_runtime.data.transforms import TransformedInput, apply_transform
from spq_runtime.errors import DataError
from spq_runtime.utils.hooks import apply_pre_hooks

Batches = Tensor | np.ndarray | Dataset[Any] | Iterable[Any] | str | Path

_BLANK_THRESHOLD = 0.005  # an image is blank if its standard deviation is at most this fraction of its peak
# Images count as identical if their RMS difference is at most this fraction of their standard deviation.
_SIMILARITY_THRESHOLD = 0.05


def sample_calibration_images(model: nn.Module, batches: Batches, image_count: int, seed: int) -> Tensor:
    """Return the result of `sample_images` as one tensor [N, C, H, W]. Raise DataError if the images differ in size."""
    images = sample_images(model, batches, image_count, seed)
    if len(shapes := {image.shape for image in images}) > 1:
        raise DataError(f"the batches mix images of shapes {sorted(map(list, shapes))}; resize them to one")
    return torch.stack(images)


def sample_images(model: nn.Module, batches: Batches, image_count: int, seed: int) -> list[Tensor]:
    """Sample at most `image_count` images from `batches`, preprocessed for `model`.

    Returns:
        Contiguous float32 [C, H, W] tensors on the CPU, whose sizes may differ. They are shuffled with `seed`, so that
        any slice is an unbiased sample.

    Raises:
        DataError: A batch is invalid, there are fewer than 2 images, or pre-hooks would normalize image files again.
    """
    rng = Random(seed)
    source: Any = batches
    if isinstance(source, str | Path):
        source = list_image_paths(source)
    elif isinstance(source, Mapping):
        source = extract_images(source)
    elif getattr(source, "ndim", None) == 1 and not isinstance(source, Tensor):  # a table's column of paths
        source = list(source)
    if isinstance(source, np.ndarray) and source.ndim == 4 and len(source):  # may be a large memory-mapped file
        images = _decode_images(
            model,
            [*map(_copy_image, _read_item(model, source[_sample_stratified_indices(len(source), image_count, rng)]))],
        )
    elif _is_indexed(source) and has_single_image(source[0]):
        indices = track_progress(_sample_stratified_indices(len(source), image_count, rng), "Choosing images")
        images = _decode_images(
            model, [_copy_image(image) for index in indices for image in _read_item(model, source[index])]
        )
    elif isinstance(source, Iterable) and not isinstance(source, Tensor | np.ndarray):
        images = _sample_iterable(model, source, image_count, rng)
    elif _is_indexed(source):
        images = _sample_iterable(
            model, DataLoader(source, batch_size=None, generator=torch.Generator()), image_count, rng
        )
    else:
        if isinstance(source, Tensor) and source.dtype == torch.uint8 and source.shape[:1] > (image_count,):
            source = source[
                _sample_stratified_indices(len(source), image_count, rng)
            ]  # sample before converting to float
        batch = check_batch(model, extract_images(source) if isinstance(source, np.ndarray) else source).detach()
        images = list(batch[_sample_stratified_indices(len(batch), image_count, rng)].to("cpu", torch.float32))
    if len(images) < 2:
        raise DataError("calibration needs at least 2 images and got 1; a few hundred are best")
    return [image.contiguous() for image in images]


def deduplicate_images(images: list[Tensor]) -> list[Tensor]:
    """Remove duplicates from `images`, each [C, H, W], so that the holdout and calibration sets are disjoint.

    Raise DataError if most images are blank or all are nearly identical.
    """
    first_indices = {sha256(image.numpy().data).digest(): index for index, image in reversed(list(enumerate(images)))}
    distinct = [images[index] for index in sorted(first_indices.values())]
    hint = "calibrate on varied images like those that the model will see"
    contrast = torch.stack([image.double().flatten(1).std(1, correction=0).max() for image in distinct])
    blank_count = int((contrast <= _BLANK_THRESHOLD * torch.stack([image.abs().max() for image in distinct])).sum())
    if 2 * blank_count > len(distinct) or 0 < blank_count == len(distinct) - 1:
        raise DataError(f"the calibration images are mostly blank; {hint}")
    max_difference = _SIMILARITY_THRESHOLD * contrast.max()
    if all(
        image.shape == distinct[0].shape and (image - distinct[0]).double().square().mean().sqrt() <= max_difference
        for image in distinct
    ):
        raise DataError(f"the calibration images are all the same; {hint}")
    return distinct


def run_pre_hooks(model: nn.Module, batch: Tensor) -> Tensor:
    """Return what `model.forward` receives when `model` is called on `batch`, validated, as float32 on the CPU."""
    received = apply_pre_hooks(model, batch.to(next(model.parameters())))
    return check_batch(model, received).detach().to("cpu", torch.float32)


def _sample_stratified_indices(total: int, image_count: int, rng: Random) -> list[int]:
    """Return one random index from each of `image_count` equal intervals of range(total), shuffled."""
    image_count = min(image_count, total)
    indices = [rng.randrange(i * total // image_count, (i + 1) * total // image_count) for i in range(image_count)]
    rng.shuffle(indices)
    return indices


def _is_indexed(source: Any) -> bool:
    """Return whether `source` is a nonempty sequence or map-style dataset."""
    is_indexable = hasattr(source, "__getitem__") and hasattr(source, "__len__")
    return is_indexable and not isinstance(source, Tensor | np.ndarray | IterableDataset) and len(source) > 0


def _read_item(model: nn.Module, item: Any) -> list[Tensor | ImageSource]:
    """Return the images of `item`: tensors as validated [C, H, W], and paths or PIL images still undecoded."""
    images = extract_images(item)
    if not isinstance(images, list) or not images:
        return list(check_batch(model, images).detach())
    return [
        image
        for member in images
        for image in ([member] if isinstance(member, ImageSource) else _read_item(model, member))
    ]


def _copy_image(image: Tensor | ImageSource) -> Tensor | ImageSource:
    """Copy a tensor, because a view would keep its whole batch in memory."""
    return image.to("cpu", torch.float32, copy=True) if isinstance(image, Tensor) else image


def _decode_images(model: nn.Module, images: list[Tensor | ImageSource]) -> list[Tensor]:
    """Replace each path or PIL image in `images` by its preprocessed tensor."""
    sources = [image for image in images if not isinstance(image, Tensor)]
    if sources and isinstance(model, TransformedInput):
        transform = model.get_transform()
        progress = track_progress(images, "Reading images")
        return [image if isinstance(image, Tensor) else apply_transform(transform, image) for image in progress]
    if sources and model._forward_pre_hooks:
        check_pixels_pass_unchanged(model, partial(run_pre_hooks, model))
    decoded = iter(load_images(sources, model) if sources else ())
    return [image if isinstance(image, Tensor) else next(decoded) for image in images]


def _sample_iterable(model: nn.Module, batches: Iterable[Any], image_count: int, rng: Random) -> list[Tensor]:
    return _decode_images(
        model, reservoir.sample_items(batches, partial(_read_item, model), image_count, rng, copy_item=_copy_image)
    )
