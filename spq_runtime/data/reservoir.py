"""Reservoir sampling of an iterable that may be infinite or too large for memory."""

import operator
import warnings
from collections.abc import Callable, Iterable
from random import Random
from typing import Any

from spq_kernels.operands import cdiv
from spq_kernels.progress import track_progress
from spq_runtime.errors import DataError

MAX_UNSIZED_IMAGE_COUNT = 10_000  # images read from an iterable of unknown length


def sample_items[Item](
    batches: Iterable[Any],
    split: Callable[[Any], Iterable[Item]],
    image_count: int,
    rng: Random,
    copy_item: Callable[[Item], Item] = lambda item: item,
    count_images: Callable[[Item], int] = lambda _: 1,
) -> list[Item]:
    """Return a uniform, shuffled sample of the items of `batches`, enough to hold `image_count` images.

    `split` yields the items of a batch, `count_images` gives the images per item, and `copy_item` is applied only to
    items that enter the reservoir. Raise DataError if there are no items.
    """
    is_unsized = operator.length_hint(batches) == 0
    reservoir: list[Item] = []
    item_count = images_per_item = 0
    for batch in track_progress(batches, "Reading batches"):
        for item in split(batch):
            images_per_item = images_per_item or count_images(item)
            capacity = cdiv(image_count, images_per_item)
            slot = item_count if item_count < capacity else rng.randrange(item_count + 1)
            if slot < capacity:
                reservoir[slot : slot + 1] = [copy_item(item)]
            item_count += 1
        if is_unsized and item_count * images_per_item >= max(image_count, MAX_UNSIZED_IMAGE_COUNT):
            message = (
                f"read only the first {item_count * images_per_item:,} images of an iterable with no length; "
                "shuffle it if it is sorted"
            )
            warnings.warn(message, stacklevel=1)
            break
    if not reservoir:
        raise DataError("the batches hold no images; if their generator is exhausted, create a new one")
    rng.shuffle(reservoir)
    return reservoir
