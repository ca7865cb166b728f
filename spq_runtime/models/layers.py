"""Read individual timm layers into specs and tensors. Types must match exactly, since a subclass may run any code."""

from typing import Any

import timm.layers as layers
import torch
from torch import Tensor, nn

from spq_kernels.operands import ActivationName
from spq_runtime.errors import UnsupportedModelError
from spq_runtime.specs.architecture import NormSpec

Tensors = dict[str, Tensor]
LinearParams = tuple[Tensor, Tensor]  # weight [N, K], bias [N]

_IS_CENTERED_BY_NORM_TYPE = {nn.LayerNorm: True, layers.LayerNorm: True, layers.LayerNormFp32: True}
_IS_CENTERED_BY_NORM_TYPE |= {nn.RMSNorm: False, layers.RmsNorm: False, layers.RmsNormFp32: False}
ACTIVATION_NAMES: dict[type[nn.Module], ActivationName] = {
    nn.GELU: "gelu",
    layers.GELU: "gelu",
    layers.GELUTanh: "gelu_tanh",
    layers.activations.QuickGELU: "quick_gelu",
    nn.SiLU: "silu",
}
NOOP_TYPES = (nn.Identity, nn.Dropout, layers.DropPath, layers.PatchDropout, layers.PatchDropoutWithIndices)


def make_unsupported_error(feature: str) -> UnsupportedModelError:
    """Return the error to raise for `feature`, a noun phrase that names what is not supported."""
    return UnsupportedModelError(f"spq does not support {feature}; docs/models.md lists what it does")


def require_type(module: Any, role: str, *types: type) -> Any:
    """Return `module` if its exact type is in `types`. Otherwise raise UnsupportedModelError, naming its `role`."""
    if type(module) not in types:
        raise make_unsupported_error(f"{type(module).__name__} as {role}")
    return module


def require_noop_modules(owner: nn.Module, *names: str) -> None:
    """Raise UnsupportedModelError unless each named submodule of `owner` is absent or a no-op at inference."""
    for name in names:
        if getattr(owner, name, None) is not None:
            require_type(getattr(owner, name), f"{type(owner).__name__}.{name}", *NOOP_TYPES)


def read_norm(module: nn.Module) -> NormSpec | None:
    """Return the spec of a norm, or None for an identity. Raise UnsupportedModelError for any other module."""
    if type(module) is nn.Identity:
        return None
    eps = require_type(module, "a norm", *_IS_CENTERED_BY_NORM_TYPE).eps
    return NormSpec(torch.finfo(torch.float32).eps if eps is None else eps, _IS_CENTERED_BY_NORM_TYPE[type(module)])


def is_known_norm(module: nn.Module) -> bool:
    return type(module) in _IS_CENTERED_BY_NORM_TYPE


def read_known_norm(module: nn.Module) -> NormSpec | None:
    """Return the spec of a supported norm, or None for any other module."""
    return read_norm(module) if is_known_norm(module) else None


def read_class_count(head: nn.Module) -> int:
    """Return the output width of the last linear layer in `head`, or 0 if it has none."""
    return [0, *(module.out_features for module in head.modules() if isinstance(module, nn.Linear))][-1]


def read_norm_tensors(module: Any, prefix: str = "") -> Tensors:
    """Return a norm's `{prefix}gain` and `{prefix}shift`, each [width]. They default to ones and zeros."""
    (width,) = require_type(module, "a norm", *_IS_CENTERED_BY_NORM_TYPE).normalized_shape
    bias = getattr(module, "bias", None)
    return {
        f"{prefix}gain": torch.ones(width) if module.weight is None else module.weight,
        f"{prefix}shift": torch.zeros(width) if bias is None else bias,
    }


def read_site_norms(**modules: nn.Module) -> tuple[dict[str, NormSpec], Tensors]:
    """Return the specs and tensors of norms. Each keyword is the name of the site that follows the norm."""
    specs: dict[str, NormSpec] = {}
    tensors: Tensors = {}
    for site, module in modules.items():
        tensors |= read_norm_tensors(module, f"sites.{site}.")
        spec = read_norm(module)
        assert spec is not None
        specs[site] = spec
    return specs, tensors


def read_activation(module: nn.Module) -> ActivationName:
    require_type(module, "an activation", *ACTIVATION_NAMES)
    return "gelu_tanh" if getattr(module, "approximate", None) == "tanh" else ACTIVATION_NAMES[type(module)]


def read_linear(module: nn.Module, layer_scale: Tensor | None = None) -> LinearParams:
    """Return weight [N, K] and bias [N], with `layer_scale` [N] folded in. A missing bias becomes zeros."""
    linear = require_type(module, "a linear layer", nn.Linear)
    weight, bias = linear.weight, torch.zeros(len(linear.weight)) if linear.bias is None else linear.bias
    return (weight, bias) if layer_scale is None else (weight * layer_scale[:, None], bias * layer_scale)


def name_linear_tensors(**linears: LinearParams) -> Tensors:
    """Return each layer's tensors under the keys `linears.{name}.weight` and `linears.{name}.bias`."""
    return {
        f"linears.{name}.{key}": tensor
        for name, params in linears.items()
        for key, tensor in zip(("weight", "bias"), params, strict=True)
    }
