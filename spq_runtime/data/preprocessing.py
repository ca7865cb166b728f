"""A model's evaluation transform, in two stages: image to uint8, and uint8 to normalized float32."""

from numbers import Integral
from typing import Any

import timm.data
import torch
from torch import Tensor, nn

from spq_runtime.data.data_config import check_data_config
from spq_runtime.data.image_io import MAX_PIXELS, EncodedImage, ImageSource, read_image
from spq_runtime.data.inputs import get_input_shape
from spq_runtime.data.transforms import TransformedInput, apply_transform
from spq_runtime.errors import ConfigError, DataError
from spq_runtime.modules.embedding import EncoderEmbedding, check_images
from spq_runtime.modules.input_normalization import check_input_range, expand_to_channels, make_normalization

ImageSize = int | tuple[int, int]


def _resolve_input_shape(model: nn.Module, image_size: Any) -> tuple[int, int, int]:
    """Return (channels, height, width) for `image_size`. Raise ConfigError unless `model` takes that size."""
    channels, *_ = default_shape = get_input_shape(model)
    if image_size is None:
        return default_shape
    sides = image_size if isinstance(image_size, tuple | list) else (image_size, image_size)
    is_valid = len(sides) == 2 and all(
        isinstance(side, Integral) and side is not True and int(side) > 0 for side in sides
    )
    if not is_valid or int(sides[0]) * int(sides[1]) > MAX_PIXELS:
        raise ConfigError(
            f"image_size must be a positive int or (height, width), up to {MAX_PIXELS:,} pixels; got {image_size!r}"
        )
    shape = channels, int(sides[0]), int(sides[1])
    embed: Any = next(module.patch_embed for module in model.modules() if hasattr(module, "patch_embed"))
    try:
        if isinstance(embed, EncoderEmbedding):
            check_images(embed.spec, torch.empty(1, *shape, dtype=torch.float32, device="meta"))
        elif shape != default_shape:
            if getattr(embed, "strict_img_size", True):
                raise DataError("the model takes only {1}x{2} images".format(*default_shape))
            embed.forward(next(embed.parameters()).new_empty(0, *shape))  # timm checks the size of an empty batch too
    except (DataError, AssertionError, RuntimeError) as error:
        cause = str(error).partition(";")[0].rstrip(".")
        hint = "omit it, or create the float model with that img_size or with dynamic_img_size=True"
        hint = hint if getattr(embed, "strict_img_size", True) else "choose another size"
        raise ConfigError(f"image_size {image_size} is not supported: {cause}; {hint}") from error
    return shape


class Preprocessor:
    """A callable from an image to the float32 [C, H, W] input of `model`. It can be pickled.

    An image is a path, the bytes of an image file, a binary file object (which is left open), or a PIL image.

    Args:
        model: A float or quantized timm model. Only its input shape and `pretrained_cfg` are kept, not its weights.
        image_size: The side, or the (height, width), of the output. The default is the size that `model` was built for.

    Raises:
        ConfigError: `image_size` is invalid, or `model` does not take it.
        DataError: `model` does not take 1 or 3 channels, or its mean and std do not match its channels or the
            range of its calibration images. A call raises it for an unreadable image.
        UnsupportedModelError: `model` has no patch embedding with an `img_size`.
    """

    def __init__(self, model: nn.Module, image_size: ImageSize | None = None) -> None:
        self.shape = _resolve_input_shape(model, image_size)
        if self.shape[0] not in (1, 3):
            raise DataError(f"the model takes {self.shape[0]} channels, and image files have 1 or 3; pass tensors")
        pretrained_cfg = getattr(model, "pretrained_cfg", None) or {}
        check_data_config(pretrained_cfg)
        config = timm.data.resolve_data_config({"input_size": self.shape}, pretrained_cfg)
        config |= {name: expand_to_channels(config[name], self.shape[0]) for name in ("mean", "std")}
        if not (config["mean"] and config["std"]):
            raise DataError(f"the mean and std in model.pretrained_cfg do not fit {self.shape[0]} channels; set them")
        check_input_range(model, make_normalization(config["mean"], config["std"]))
        self._statistics = torch.tensor([config["mean"], config["std"]], dtype=torch.float32, device="cpu")
        self._transform = timm.data.create_transform(**config, normalize=False)

    def load_uint8(self, source: ImageSource | EncodedImage) -> Tensor:
        """Decode, resize and crop `source` to uint8 [C, H, W]."""
        image = read_image(source)
        return self._transform(image.convert("L") if self.shape[0] == 1 else image)

    def normalize(self, pixels: Tensor) -> Tensor:
        """Convert uint8 [..., C, H, W] to normalized float32, on the same device."""
        mean, std = self._statistics.to(pixels.device, non_blocking=True)[..., None, None]
        return pixels.to(torch.float32, copy=True).div_(255).sub_(mean).div_(std)

    def __call__(self, source: ImageSource | EncodedImage) -> Tensor:
        return self.normalize(self.load_uint8(source))


class _TransformPreprocessor(Preprocessor):
    """Runs the whole transform of `model` in the first stage, which therefore gives float32."""

    def __init__(self, model: TransformedInput) -> None:
        self.shape, self._transform = model.input_shape, model.get_transform()

    def load_uint8(self, source: ImageSource | EncodedImage) -> Tensor:
        pixels = apply_transform(self._transform, source)
        if pixels.shape != self.shape:
            raise DataError(
                f"the image processor gives shape {list(pixels.shape)} for {source!s:.200}, and a batch needs "
                f"{list(self.shape)}; make it crop or resize to one size"
            )
        return pixels

    def normalize(self, pixels: Tensor) -> Tensor:
        return pixels


def create_preprocessor(model: nn.Module, image_size: ImageSize | None = None) -> Preprocessor:
    """Return `Preprocessor(model, image_size)`, or its equivalent for a model that has its own transform."""
    if not isinstance(model, TransformedInput):
        return Preprocessor(model, image_size)
    if image_size is not None:
        raise ConfigError(f"the model's image processor sets the image size; omit --image-size {image_size}")
    return _TransformPreprocessor(model)
