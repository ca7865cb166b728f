"""The model under benchmark: its float form, its quantized forms and their input images."""

import math
from copy import deepcopy
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import spq_runtime as spq
from spq_runtime import metrics, models
from spq_runtime.config import Config, Scales
from spq_runtime.data.batches import sample_calibration_images
from spq_runtime.data.image_io import list_image_paths
from spq_runtime.data.samples import make_calibration_crops
from spq_runtime.errors import DataError
from spq_runtime.libraries import find_adapters
from spq_runtime.models.registry import find_backbones
from spq_runtime.serialization.save_load import find_quantized_backbones

CALIBRATION_IMAGE_COUNT = 32  # with fewer than 18 no polynomial is fitted, and `predicted` equals `static`
CHECK_IMAGE_COUNT = 16
_IMAGE_COUNT = CALIBRATION_IMAGE_COUNT + CHECK_IMAGE_COUNT


def _get_image_source(model: nn.Module, source: Path | Tensor | None) -> Path | Tensor:
    """Replace a small directory by crops of its images: a calibration on a few images is too poor for the checks."""
    if source is None:
        return make_calibration_crops(model)
    if isinstance(source, Path) and 4 <= len(paths := list_image_paths(source)) < _IMAGE_COUNT:
        return make_calibration_crops(model, paths, math.ceil(_IMAGE_COUNT / len(paths)))
    return source


def _convert_scale_mode(model: nn.Module, scales: Scales) -> nn.Module:
    (backbone,) = find_quantized_backbones(model).values()
    return deepcopy(model, {id(backbone): models.convert_scale_mode(backbone, scales)})


class BenchmarkModel:
    """A float model and a cache of its calibrated forms. They stay on the CPU, and each variant gets a copy.

    Args:
        float_model: A timm model of a supported family, or a `TransformersModel`.
        device: The device that calibrates and runs the copies.
        config: The quantization settings. Its `method`, `iterations` and `images` are overridden.
        source: An image directory or a preprocessed [N, C, H, W] tensor. The default is the sample photographs.
            Those, and a directory of fewer than 48 images, are used as random crops.
        saved_model: A quantized model to use for its scale mode, instead of a new calibration.

    Raises:
        DataError: If `source` has fewer than 4 images.
    """

    def __init__(
        self,
        float_model: nn.Module,
        device: torch.device,
        config: Config | None = None,
        source: Path | Tensor | None = None,
        saved_model: Any = None,
    ) -> None:
        find_backbones(float_model, find_adapters(float_model))  # raises for an unsupported model
        self.float_model, self.device = float_model, device
        self.dtype = torch.float16 if device.type == "cuda" else torch.float32  # few CPUs have fast fp16
        self.config = replace(config or Config(), method="fast", iterations=None, images=CALIBRATION_IMAGE_COUNT)
        images = sample_calibration_images(float_model, _get_image_source(float_model, source), _IMAGE_COUNT, seed=0)
        if len(images) < 4:
            raise DataError(f"{source} has {len(images)} images, but calibration and output checks need at least 4")
        calibration_count = min(CALIBRATION_IMAGE_COUNT, 2 * len(images) // 3)
        self.calibration_images, self.check_images = images[:calibration_count], images[calibration_count:]
        self._calibrated_models: dict[Config, Any] = {}
        if saved_model is not None:
            self._calibrated_models[replace(self.config, scales=saved_model.quantization.scales)] = saved_model

    @cached_property
    def expected_outputs(self) -> Tensor:
        """The fp32 model's outputs for `check_images`, flattened to [N, features]."""
        float_model = deepcopy(self.float_model).to(self.device)
        return metrics.compute_logits(float_model, self.check_images, description="Float model").flatten(1)

    def get_batch(self, batch_size: int, start: int = 0) -> Tensor:
        """Return `batch_size` check images on `device`, from index `start` and wrapping around at the end."""
        indices = torch.arange(start, start + batch_size) % len(self.check_images)
        return self.check_images[indices].to(self.device, self.dtype)

    def copy_to_device(self, model: nn.Module, dtype: torch.dtype | None = None) -> Any:
        return deepcopy(model).to(self.device, dtype or self.dtype).requires_grad_(False)

    def copy_quantized(self, scales: Scales) -> Any:
        return self.copy_to_device(self.get_calibrated(replace(self.config, scales=scales)))

    def get_calibrated(self, config: Config) -> Any:
        """Return the cached model for `config`. Modes that measure their scales reuse the static calibration."""
        if config not in self._calibrated_models:
            self._calibrated_models[config] = (
                _convert_scale_mode(self.get_calibrated(replace(config, scales="static")), config.scales)
                if config.measures_scales
                else self.calibrate(config)
            )
        return self._calibrated_models[config]

    def calibrate(self, config: Config) -> Any:
        return spq.quantize(deepcopy(self.float_model), self.calibration_images, config, device=self.device)
