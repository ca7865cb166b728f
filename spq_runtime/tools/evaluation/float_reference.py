"""Build the float model that a saved model is scored against."""

from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import nn

from spq_runtime.data.transforms import TransformedInput
from spq_runtime.errors import ConfigError, ModelFileError, print_notice
from spq_runtime.tools.checkpoints.model_factory import load_float_model


def load_float_reference(
    model: Any, checkpoint: Path | None, model_kwargs: dict[str, Any], checkpoint_key: str | None
) -> nn.Module:
    """Return the float model of the quantized `model`, with the head of `model` if that changed after calibration.

    The arguments and errors are those of `load_float_model`.
    """
    if isinstance(model, TransformedInput):
        if model_kwargs or checkpoint_key is not None:
            raise ConfigError("a transformers model takes no --model-kwargs or --checkpoint-key; omit them")
        return model.load_float_model(checkpoint)  # type: ignore[operator]
    # The fingerprint covers the head at calibration, which had the current class count, timm's default, or none.
    has_pretrained_head = checkpoint is None and model.architecture.features is None
    overrides: list[dict[str, Any]] = [{}, {"num_classes": None}, {"num_classes": 0}] if has_pretrained_head else [{}]
    errors = []
    for override in overrides:
        try:
            float_model = load_float_model(model, checkpoint, override | model_kwargs, checkpoint_key)
        except ModelFileError as error:
            errors.append(error)
        else:
            if model.architecture.features is None:
                _copy_changed_head(model, float_model)
            return float_model
    raise errors[0]


def _copy_changed_head(model: Any, float_model: Any) -> None:
    for name in ("head", "head_dist"):
        if hasattr(model, name) and not _has_equal_tensors(getattr(model, name), getattr(float_model, name)):
            print_notice(f"{name} changed after calibration, so the float model gets the saved {name} too")
            setattr(float_model, name, deepcopy(getattr(model, name)))
    float_model.num_classes = model.num_classes


def _has_equal_tensors(module: nn.Module, other: nn.Module) -> bool:
    """Compare at float16 precision, as the fingerprint does."""
    tensors, other_tensors = module.state_dict(), other.state_dict()
    return tensors.keys() == other_tensors.keys() and all(
        torch.equal(tensor.half(), other_tensors[name].half()) for name, tensor in tensors.items()
    )
