"""Normalization of uint8 images by the mean and standard deviation in timm's `pretrained_cfg`."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from spq_kernels import Pixels
from spq_runtime.errors import DataError
from spq_runtime.specs.provenance import CalibrationReport

# Both are fractions of the uint8 range. A calibration contradicts a normalization if some channel exceeds that range by
# more than _MAX_OVERSHOOT, or if every channel covers less than _MIN_COVERAGE of it.
_MAX_OVERSHOOT = 0.05
_MIN_COVERAGE = 0.55


def expand_to_channels(values: Any, channels: int) -> list[float]:
    """Return a mean or standard deviation as one finite number per channel, or [] if `values` is invalid."""
    if not isinstance(values, (tuple, list)) or not all(isinstance(x, (int, float)) for x in values):
        return []
    if values and (channels == 1 or len(values) == 1):  # a model adapted to one channel keeps its RGB statistics
        values = [sum(values) / len(values)] * channels
    return list(values) if len(values) == channels and all(abs(x) < math.inf for x in values) else []


def read_normalization(model: nn.Module, channels: int) -> Pixels | None:
    """Return the normalization in `model.pretrained_cfg`, or None if it has no valid mean and std for `channels`."""
    config = getattr(model, "pretrained_cfg", None) or {}
    means, stds = expand_to_channels(config.get("mean"), channels), expand_to_channels(config.get("std"), channels)
    if not means or not stds or min(stds) <= 0:
        return None
    return make_normalization(means, stds)


def make_normalization(means: list[float], stds: list[float]) -> Pixels:
    """Convert per-channel `means` and `stds`, for pixels from 0 to 1, to the gains and shifts of uint8 pixels."""
    shifts = [-mean / std for mean, std in zip(means, stds, strict=True)]
    return Pixels(tuple([1 / (255 * std) for std in stds]), tuple(shifts))


def check_input_range(model: nn.Module, normalization: Pixels) -> None:
    """Raise DataError if `model` is quantized, and the range of its calibration images contradicts `normalization`."""
    record = getattr(model, "record", None)
    if not isinstance(record, CalibrationReport) or not record.input_range:
        return
    pixel_ranges = [(shift, shift + 255 * gain) for gain, shift in zip(*normalization, strict=True)]
    exceeds_range, covers_range = False, False
    for (low, high), (black, white) in zip(record.input_range, pixel_ranges, strict=False):
        exceeds_range |= max(black - low, high - white) > _MAX_OVERSHOOT * (white - black)
        covers_range |= high - low >= _MIN_COVERAGE * (white - black)
    if exceeds_range or not covers_range:
        calibrated, normalized = (
            ", ".join([f"{low:.3g} to {high:.3g}" for low, high in ranges])
            for ranges in (record.input_range, pixel_ranges)
        )
        raise DataError(
            f"the calibration range ({calibrated}) contradicts the normalization in model.pretrained_cfg "
            f"({normalized}); set its 'mean' and 'std' to those of the calibration images, pass floats normalized "
            "as those were, or calibrate on uint8 images or image files"
        )


def get_input_normalization(model: nn.Module, images: Tensor, channels: int) -> Pixels | None:
    """Return the model's per-channel normalization if `images` are uint8, and otherwise None.

    Raises:
        DataError: `images` are uint8, and `model.pretrained_cfg` has no valid mean and std for `channels` channels, or
            the range of the calibration images contradicts them.
    """
    if images.dtype != torch.uint8:
        return None
    if (normalization := read_normalization(model, channels)) is None:
        config = getattr(model, "pretrained_cfg", None) or {}
        raise DataError(
            f"the images are uint8, and the model has no known normalization for {channels} channels "
            f"(mean={config.get('mean')!r}, std={config.get('std')!r}); "
            "pass normalized floats, or set 'mean' and 'std', for pixels from 0 to 1, in a timm model's pretrained_cfg"
        )
    check_input_range(model, normalization)
    return normalization
