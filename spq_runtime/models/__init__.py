"""Model families. Every module in this package is imported, and a `QuantizedModel` subclass registers itself."""

import pkgutil
from copy import deepcopy
from dataclasses import replace
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from spq_runtime.config import Config, Scales
from spq_runtime.errors import ConfigError
from spq_runtime.models.base import QuantizedModel
from spq_runtime.models.registry import FAMILIES, get_family
from spq_runtime.specs.architecture import Architecture
from spq_runtime.utils.torch_modes import use_default_dtype_and_device

__all__ = ["convert_scale_mode", "create_empty_model", "get_family", "load_tensors"]

for _module in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")


def create_empty_model(architecture: Architecture, config: Config) -> QuantizedModel:
    """Create a quantized model on the meta device: its tensors have shapes and dtypes but no storage."""
    with use_default_dtype_and_device(), torch.device("meta"):
        return FAMILIES[architecture.family](architecture, config)


def load_tensors(module: Any, tensors: dict[str, Tensor]) -> None:
    """Assign the CPU `tensors` to `module`, a result of `create_empty_model` or its encoder.

    Each tensor is cast to the dtype that `module` declares for its key.
    """
    declared = module.state_dict()
    converted = {name: tensor.to(declared[name].dtype).contiguous() for name, tensor in tensors.items()}
    with use_default_dtype_and_device():
        module.load_state_dict(converted, assign=True)


def convert_scale_mode(model: QuantizedModel, scales: Scales) -> QuantizedModel:
    """Return a copy of a calibrated static `model` that measures its scales at run time.

    Raises:
        ConfigError: `model` does not have static scales, or `scales` is not "minmax" or "percentile".
    """
    if model.quantization.scales != "static" or scales not in ("minmax", "percentile"):
        raise ConfigError(
            "only a model with scales='static' can be converted, and only to 'minmax' or 'percentile'; "
            f"got {model.quantization.scales!r} to {scales!r}; quantize it again"
        )
    config = replace(model.quantization, scales=scales)
    encoder = create_empty_model(model.architecture, config).encoder
    load_tensors(encoder, {name: tensor.to("cpu", copy=True) for name, tensor in model.encoder.state_dict().items()})
    converted_model = deepcopy(model, {id(model.encoder): encoder.to(model.anchor.device)})
    converted_model.quantization = config
    return converted_model
