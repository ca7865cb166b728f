"""The interface for reading a float model: the base class `Reader`, its result `FloatModel`, and helper functions."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import nn

from spq_runtime.models.blocks import read_block, read_qkv
from spq_runtime.models.embedding import read_embedding
from spq_runtime.models.layers import (
    ACTIVATION_NAMES,
    LinearParams,
    Tensors,
    is_known_norm,
    make_unsupported_error,
    name_linear_tensors,
    read_activation,
    read_class_count,
    read_known_norm,
    read_linear,
    read_norm,
    read_norm_tensors,
    read_site_norms,
    require_noop_modules,
    require_type,
)
from spq_runtime.specs.architecture import Architecture, HeadSpec
from spq_runtime.utils.timm_compat import FeatureGetterNet

__all__ = [
    "ACTIVATION_NAMES",
    "FloatModel",
    "LinearParams",
    "Reader",
    "Tensors",
    "is_known_norm",
    "make_unsupported_error",
    "name_linear_tensors",
    "read_activation",
    "read_block",
    "read_class_count",
    "read_embedding",
    "read_known_norm",
    "read_linear",
    "read_norm",
    "read_norm_tensors",
    "read_qkv",
    "read_site_norms",
    "require_noop_modules",
    "require_type",
    "unwrap_model",
]


@dataclass
class FloatModel:
    """A timm model as specs and plain tensors, named as in the encoder but with float weights in place of codes."""

    architecture: Architecture
    embedding: Tensors
    layers: list[Tensors]
    head: Tensors = field(default_factory=dict)  # under timm's names


class Reader:
    """The class methods with which a family reads timm's float model."""

    family: ClassVar[str]
    float_type: ClassVar[type[nn.Module]] = nn.Module
    # The members that the encoder replaces. All others stay as they are.
    body: ClassVar[tuple[str, ...]] = (
        *("patch_embed", "cls_token", "dist_token", "reg_token", "pos_embed", "rope"),
        *("pos_drop", "patch_drop", "norm_pre", "blocks"),
    )

    @classmethod
    def accepts(cls, model: nn.Module) -> bool:
        """Return whether `model` belongs to this family."""
        raise NotImplementedError

    @classmethod
    def read(cls, model: Any) -> FloatModel:
        """Convert an fp32 CPU `model` that satisfies `accepts` to specs and tensors.

        Raises:
            UnsupportedModelError: `model` has a submodule or an option that is not supported.
        """
        raise NotImplementedError

    @classmethod
    def read_head(cls, model: Any) -> HeadSpec:
        """Return the spec of the standard head that is closest to the head of a float or quantized `model`.

        `save` stores any difference as extra modules.
        """
        raise NotImplementedError

    @classmethod
    def is_in_body(cls, name: str) -> bool:
        """Return whether the encoder replaces the member with the dotted `name`."""
        return name.partition(".")[0] in cls.body


def unwrap_model(model: nn.Module) -> Any:
    """Return the model inside timm's `features_only` wrapper, or `model` itself if it is not wrapped."""
    return model.model if type(model) is FeatureGetterNet else model
