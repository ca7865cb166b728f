"""Preprocess image files with a transform from the user or from another library, instead of timm's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from spq_runtime.data.image_io import EncodedImage, ImageSource, read_image
from spq_runtime.errors import DataError

Transform = Callable[..., Any]  # from a PIL image to a float tensor [C, H, W], or a transformers image processor


def apply_transform(transform: Transform, source: ImageSource | EncodedImage) -> Tensor:
    """Return `source` decoded and transformed, as float32 [C, H, W]. Raise DataError for any other result."""
    image, transform = read_image(source), getattr(transform, "image_processor", transform)
    if hasattr(transform, "preprocess"):
        pixels = transform(images=image, return_tensors="pt")["pixel_values"][0]
    else:
        pixels = transform(image)
    if not (isinstance(pixels, Tensor) and pixels.is_floating_point() and pixels.ndim == 3):
        result = f"{pixels.dtype} {list(pixels.shape)}" if isinstance(pixels, Tensor) else type(pixels).__name__
        raise DataError(f"transform must return a normalized float tensor [C, H, W], got {result}")
    return pixels.detach().to("cpu", torch.float32)


class TransformedInput(nn.Module):
    """Stands for a model wherever images are loaded for it, so that `get_transform()` preprocesses them.

    `get_transform` is called only if there are image files. `input_shape` is the model's (channels, height, width).
    """

    def __init__(
        self,
        input_shape: tuple[int, int, int],
        get_transform: Callable[[], Transform],
        pretrained_cfg: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.input_shape, self.get_transform, self.pretrained_cfg = input_shape, get_transform, pretrained_cfg
