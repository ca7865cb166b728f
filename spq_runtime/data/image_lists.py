"""Lists of preprocessed images [C, H, W] whose sizes may differ."""

from collections.abc import Iterable, Iterator
from itertools import batched, groupby

import torch
from torch import Tensor


def batch_images(images: Iterable[Tensor], batch_size: int) -> Iterator[Tensor]:
    """Stack consecutive `images` of equal size into batches [B, C, H, W] of at most `batch_size`, in order."""
    for _, group in groupby(images, Tensor.size):
        yield from map(torch.stack, batched(group, batch_size))


def select_image_per_size(images: Iterable[Tensor]) -> list[Tensor]:
    """Return one batch [1, C, H, W] for each distinct size in `images`."""
    return list({image.shape: image[None] for image in images}.values())
