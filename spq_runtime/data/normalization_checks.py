"""Evidence that a model's inputs are not normalized as its `pretrained_cfg` says."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn

from spq_kernels import Pixels
from spq_kernels.operands import cdiv
from spq_runtime.data.preprocessing import Preprocessor
from spq_runtime.errors import DataError
from spq_runtime.modules.input_normalization import read_normalization

_MAX_SAMPLED_PIXEL_COUNT = 2**20  # per channel
_TAIL_FRACTION = 0.001  # of the pixels at each end of the range; bicubic resizing overshoots at sharp edges
_LEVEL_TOLERANCE = 0.1  # in uint8 levels; covers rounding to fp16
_PROBE_COLOR = 40, 60, 80
_PROBE_TOLERANCE = 2.0  # in uint8 levels; covers rounding to bf16


def _has_uint8_levels(values: Tensor, normalization: Pixels) -> bool:
    """Return whether `values` [C, pixels] are uint8 pixels under `normalization`."""
    gains, shifts = values.new_tensor(normalization)[..., None]
    levels = (values - shifts) / gains
    return bool((levels - levels.round().clamp(0, 255)).abs().max() <= _LEVEL_TOLERANCE)


def _is_gaussian_noise(image: Tensor) -> bool:
    """Return whether the kurtosis of `image` is within two standard errors of the normal distribution's."""
    squares = (image.double() - image.mean()).square()
    return bool((squares.square().mean() / squares.mean().square() - 3).abs() < 2 * (24 / image.numel()) ** 0.5)


def measure_input_range(model: nn.Module, images: Sequence[Tensor]) -> tuple[tuple[float, float], ...]:
    """Return the (low, high) of each channel of the calibration `images`, for `CalibrationReport.input_range`.

    The result is empty if the images cannot contradict the normalization of `model`: they are uint8 pixels normalized
    by it, or Gaussian noise, which has no black or white level.
    """
    stride = cdiv(sum(image[0].numel() for image in images), _MAX_SAMPLED_PIXEL_COUNT)
    values = torch.cat([image.flatten(1)[:, ::stride] for image in images], 1)
    normalization = read_normalization(model, len(values))
    if normalization is not None and _has_uint8_levels(values, normalization):
        return ()
    if 2 * sum(map(_is_gaussian_noise, images)) >= len(images):
        return ()
    bounds = values.quantile(values.new_tensor([_TAIL_FRACTION, 1 - _TAIL_FRACTION]), 1)
    return tuple((low, high) for low, high in bounds.T.tolist())


def check_pixels_pass_unchanged(backbone: nn.Module, capture_inputs: Callable[[Tensor], Iterable[Tensor]]) -> None:
    """Raise DataError if the code before `backbone` changes pixel values, so that image files cannot calibrate it.

    `capture_inputs` runs that code on a batch, and returns the images [C, H, W] that `backbone` receives. The batch has
    one color, which resizing, cropping, flipping and padding all preserve.
    """
    preprocessor = Preprocessor(backbone)
    channels, height, width = preprocessor.shape
    levels = torch.tensor(_PROBE_COLOR[:channels], device="cpu")[:, None, None]
    color, tolerated_color = preprocessor.normalize(levels), preprocessor.normalize(levels + _PROBE_TOLERANCE)
    for image in capture_inputs(color.repeat(2, 1, height, width)):
        if len(image) != channels or not ((image.cpu() - color).abs() <= tolerated_color - color).all(0).any():
            raise DataError(
                "the model changes pixel values before its backbone, as normalization does, so the backbone's "
                "pretrained_cfg cannot preprocess image files for it; "
                "pass tensors, or a dataset with the transform that the model expects"
            )
