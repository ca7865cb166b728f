"""Build the float modules that follow the last block, and decide when kernels can replace them."""

from typing import Any

import timm.layers as layers
from torch import nn

import spq_kernels as ops
from spq_runtime.models.adapter import is_known_norm, read_norm
from spq_runtime.modules.replay import is_hooked_or_patched
from spq_runtime.specs.architecture import NormSpec

IDENTITY = nn.Identity()


def build_norm(spec: NormSpec | None, width: int) -> nn.Module:
    if spec is None:
        return nn.Identity()
    return nn.LayerNorm(width, spec.eps) if spec.centered else layers.RmsNorm(width, spec.eps)


def is_noop(module: nn.Module) -> bool:
    """Return whether `module` is an identity or an inactive dropout, with no hooks."""
    module_type = type(module)
    return (
        module_type is nn.Identity or (module_type is nn.Dropout and not module.training)
    ) and not is_hooked_or_patched(module)


def is_plain_norm(module: Any) -> bool:
    """Return whether `module` is an identity or a supported affine norm over one dimension, with no hooks."""
    if is_known_norm(module):
        return module.elementwise_affine and len(module.normalized_shape) == 1 and not is_hooked_or_patched(module)
    return type(module) is nn.Identity and not is_hooked_or_patched(module)


def is_plain_linear(module: nn.Module) -> bool:
    """Return whether `module` is exactly `nn.Identity` or `nn.Linear`, with no hooks."""
    return type(module) in (nn.Identity, nn.Linear) and not is_hooked_or_patched(module)


def to_norm_operand(module: Any) -> ops.Norm | None:
    """Convert a module that satisfies `is_plain_norm` to the kernels' operand, or to None for an identity."""
    if type(module) is nn.Identity:
        return None
    spec = read_norm(module)
    assert spec is not None
    return ops.Norm(module.weight, module.bias if spec.centered else None, spec.eps, spec.centered)
