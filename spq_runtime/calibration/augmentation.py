"""Variants of the calibration images with features that photographs lack: plain backgrounds and thin lines.

The images are already preprocessed, so black and white are estimated from their extreme values.
"""

from random import Random

import torch
import torch.nn.functional as F
from torch import Tensor

AUGMENTATION_STRIDE = 8
OUTLINE_STRIDE, OUTLINE_WINDOW = 16, 5


def _estimate_black_and_white(images: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the pixel values [C] of black and of white."""
    black = torch.stack([image.amin((1, 2)) for image in images]).quantile(0.1, 0)
    return black, torch.stack([image.amax((1, 2)) for image in images]).quantile(0.9, 0)


def _sample_window(image: Tensor, fractions: list[float], random: Random) -> tuple[slice, ...]:
    """Return the slices of a random window in `image` [C, H, W] that covers `fractions` of its height and width."""
    sizes = [max(1, round(side * fraction)) for side, fraction in zip(image.shape[1:], fractions, strict=True)]
    starts = [random.randint(0, side - size) for side, size in zip(image.shape[1:], sizes, strict=True)]
    return slice(None), *(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))


def add_plain_backgrounds(images: list[Tensor], seed: int) -> list[Tensor]:
    """Return `images`, each [C, H, W], with every eighth replaced by a copy that is shrunk onto a plain background.

    The background cycles through white, black, a random color and a random gray. Documents and product photographs
    contain runs of identical patches, which differ only by their position embeddings; natural photographs do not.
    """
    random, augmented = Random(seed), list(images)
    black, white = _estimate_black_and_white(images)
    for ordinal, index in enumerate(range(AUGMENTATION_STRIDE - 1, len(images), AUGMENTATION_STRIDE)):
        color = black.new_tensor([random.random() for _ in black])
        background = torch.lerp(black, white, (1.0, 0.0, color, random.random())[ordinal % 4])
        augmented[index] = background[:, None, None].repeat(1, *images[index].shape[1:])
        window = augmented[index][_sample_window(images[index], [random.uniform(0.2, 0.8) for _ in range(2)], random)]
        window.copy_(F.interpolate(images[index][None], window.shape[1:], mode="bilinear", antialias=True)[0])
    return augmented


def make_outline_images(images: list[Tensor]) -> list[Tensor]:
    """Return the thresholded high-pass of every sixteenth of `images`, on white, alternately in color and in black.

    Thin lines drive the first layers' hidden channels beyond their peaks on photographs.
    """
    black, white = (color[:, None, None] for color in _estimate_black_and_white(images))
    outlines = []
    for index, image in enumerate(images[::OUTLINE_STRIDE]):
        source = image.mean(0, keepdim=True) if index % 2 else image
        detail = source - F.avg_pool2d(source, OUTLINE_WINDOW, 1, OUTLINE_WINDOW // 2, count_include_pad=False)
        outlines.append(torch.where(detail < -detail.std(), black, white))
    return outlines
