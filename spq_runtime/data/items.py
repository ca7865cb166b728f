"""Extract the images from one item of a dataset or data loader, which may also hold labels and other fields."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from spq_runtime.data.image_io import ImageSource
from spq_runtime.errors import DataError

_IMAGE_KEYS = ("pixel_values", "image", "images", "img")


def _is_single_image(value: Any) -> bool:
    return isinstance(value, ImageSource) or (isinstance(value, Tensor | np.ndarray) and value.ndim == 3)


def _strip_labels(item: Any) -> Any:
    """Return the element of a dict or tuple that holds the images. Return any other item unchanged."""
    if isinstance(item, Mapping):
        key = next((key for key in _IMAGE_KEYS if key in item), None)
        if key is None:
            raise DataError(f"a batch has the keys {list(item)}; put its images under {' or '.join(_IMAGE_KEYS[:2])}")
        value = item[key]
        return (
            _convert_nested_lists(value) if isinstance(value, list) and value and isinstance(value[0], list) else value
        )
    if not isinstance(item, tuple | list) or not item or (isinstance(item, list) and all(map(_is_single_image, item))):
        return item
    return _strip_labels(item[0]) if isinstance(item[0], Mapping) else item[0]


def _convert_nested_lists(values: list[Any]) -> np.ndarray:
    """Convert nested lists, which is how Hugging Face datasets store a tensor, to a float32 array."""
    try:
        return np.asarray(values, np.float32)
    except (TypeError, ValueError) as error:
        raise DataError("a batch holds nested lists that are not images of one size; pass tensors") from error


def has_single_image(item: Any) -> bool:
    return _is_single_image(_strip_labels(item))


def extract_images(item: Any) -> Any:
    """Return a tensor [N, C, H, W], or a list of image sources or nested items. `check_batch` rejects the rest."""
    images = _strip_labels(item)
    if isinstance(images, ImageSource):
        return [images]
    if isinstance(images, tuple | list) and images:
        return list(images)
    if isinstance(images, Tensor | np.ndarray) and images.ndim == 3:
        images = images[None]
    return _convert_array(images) if isinstance(images, np.ndarray) else images


def _convert_array(array: np.ndarray) -> Tensor | list[ImageSource]:
    if array.dtype.kind not in "fiu":
        raise DataError(f"an array holds {array.dtype} values; pass numbers, or a list of paths")
    if array.dtype == np.uint8 and array.ndim == 4 and array.shape[3] <= 4 < array.shape[1]:  # NHWC, from a decoder
        return [Image.fromarray(np.array(image[..., 0] if image.shape[2] == 1 else image)) for image in array]
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
