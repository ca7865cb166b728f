"""Determine a model's input shape, and validate batches against it."""

from typing import Any

import torch
from torch import Tensor, nn

from spq_kernels.reference.embedding import normalize_pixels
from spq_runtime.data.transforms import TransformedInput
from spq_runtime.errors import DataError, UnsupportedModelError
from spq_runtime.models.adapter import unwrap_model
from spq_runtime.modules.input_normalization import get_input_normalization


def update_input_size(model: Any) -> None:
    """Write the actual input size to `model.pretrained_cfg`, from which timm builds its transforms."""
    shape, config = get_input_shape(model), model.pretrained_cfg
    if tuple(config.get("input_size") or ()) != shape:
        config["input_size"] = shape
        config.pop("test_input_size", None)


def _get_patch_embed(model: Any) -> Any:
    embed = getattr(unwrap_model(model), "patch_embed", None)
    if getattr(embed, "img_size", None) is None:
        raise UnsupportedModelError(f"{type(model).__name__} is not supported; choose a ViT, DeiT or Swin of timm")
    return embed


def get_input_shape(model: nn.Module) -> tuple[int, int, int]:
    """Return the (channels, height, width) that `model` was built for, which may differ from its pretrained size.

    Raise UnsupportedModelError if it has no patch embedding with an `img_size`.
    """
    if isinstance(model, TransformedInput):
        return model.input_shape
    embed = _get_patch_embed(model)
    height, width = embed.img_size
    return getattr(model, "in_chans", None) or getattr(embed, "in_chans", None) or embed.proj.in_channels, height, width


def check_batch(model: nn.Module, batch: object) -> Tensor:
    """Validate `batch` as [N, C, H, W] images for `model`, and return it. uint8 images are returned normalized.

    Raise DataError for a wrong type, dtype or channel count, an empty batch, or nonfinite values. The patch embedding
    checks the height and width.
    """
    channels, height, width = get_input_shape(model)
    hint = f"pass uint8 or normalized float tensors of shape [N, {channels}, {height}, {width}], or an image directory"
    if not isinstance(batch, Tensor):
        raise DataError(f"a batch is of type {type(batch).__name__}; {hint}")
    if not batch.is_floating_point() and batch.dtype != torch.uint8:
        raise DataError(f"a batch holds unnormalized {batch.dtype} values; {hint}")
    if batch.ndim != 4 or batch.shape[1] != channels:
        raise DataError(f"a batch has shape {list(batch.shape)}; {hint}")
    if batch.numel() == 0:
        raise DataError(f"a batch holds no images; {hint}")
    if (normalization := get_input_normalization(model, batch, channels)) is not None:
        if model._forward_pre_hooks:  # in a call, hooks see the uint8 images; here they would see normalized ones
            raise DataError(
                "a model with pre-hooks cannot take uint8 batches here; pass the float tensors that the hooks expect"
            )
        return normalize_pixels(batch, normalization)
    if not torch.stack(batch.aminmax()).isfinite().all():  # NaN propagates; no temporary of the batch's size
        raise DataError("a batch holds NaN or infinite values; check the preprocessing")
    return batch
