"""Sample photographs, for commands that need no data from the user."""

from collections.abc import Sequence
from pathlib import Path
from random import Random

import torch
from torch import Tensor, nn

from spq_runtime.data.image_io import read_image
from spq_runtime.data.preprocessing import create_preprocessor

# The demo calibrates on the first list and classifies the second. photographs/CREDITS.md has their sources.
CALIBRATION_PHOTOGRAPHS = ["astronaut.jpg", "brick.jpg", "camera.jpg", "galaxies.jpg", "grass.jpg", "retina.jpg"]
PREDICTION_PHOTOGRAPHS = ["cat.jpg", "coffee.jpg", "rocket.jpg"]
CROPS_PER_PHOTOGRAPH = 8


def get_photograph_path(name: str) -> Path:
    return Path(__file__).with_name("photographs") / name


def make_calibration_crops(
    model: nn.Module, paths: Sequence[Path] = (), crops_per_image: int = CROPS_PER_PHOTOGRAPH
) -> Tensor:
    """Return seeded random crops of `paths`, or of the calibration photographs, as inputs [N, C, H, W] of `model`."""
    preprocess, rng, crops = create_preprocessor(model), Random(0), []
    for image in map(read_image, paths or map(get_photograph_path, CALIBRATION_PHOTOGRAPHS)):
        for _ in range(crops_per_image):
            side = rng.randint(max(1, min(image.size) // 2), min(image.size))
            left, top = rng.randint(0, image.width - side), rng.randint(0, image.height - side)
            crops.append(preprocess(image.crop((left, top, left + side, top + side))))
    return torch.stack(crops)
