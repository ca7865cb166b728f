"""Serialize the modules and tensors that a user has added to a model or substituted for its default head.

Only layers of torch.nn and timm.layers with JSON-compatible attributes are supported, so loading runs no stored code.
"""

import sys
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, get_args

import torch
from pydantic import Field, JsonValue
from torch import Tensor, nn

from spq_runtime.errors import UnsupportedModelError
from spq_runtime.models import adapter
from spq_runtime.models.registry import get_qualified_class_name

DType = Literal["float32", "float64", "uint8", "int8", "int16", "int32", "int64", "bool"]

_LAYER_PACKAGES = ("torch.nn.modules.", "timm.layers.")
_MODULE_INTERNALS = {*vars(nn.Module()), "_compiled_call_impl"}


@dataclass(frozen=True)
class TensorSpec:
    role: Literal["parameter", "buffer", "transient"]  # "transient" is a non-persistent buffer
    shape: tuple[Annotated[int, Field(ge=0)], ...]
    dtype: DType


@dataclass(frozen=True)
class ModuleSpec:
    kind: str = ""  # the qualified class name; empty for the model itself
    settings: dict[str, JsonValue] = field(default_factory=dict)
    tensors: dict[str, TensorSpec] = field(default_factory=dict)
    children: "dict[str, ModuleSpec | None]" = field(default_factory=dict)

    def get_tensor_specs(self, prefix: str = "") -> dict[str, TensorSpec]:
        """Return the tensors of this module and its descendants, by dotted name."""
        specs = {prefix + name: spec for name, spec in self.tensors.items()}
        for name, child in self.children.items():
            specs |= child.get_tensor_specs(f"{prefix}{name}.") if child else {}
        return specs


def _find_layer_class(qualified_name: str) -> type[nn.Module] | None:
    module_path, _, name = qualified_name.rpartition(".")
    layer_class = (
        getattr(sys.modules.get(module_path), name, None) if qualified_name.startswith(_LAYER_PACKAGES) else None
    )
    is_layer = (
        isinstance(layer_class, type) and issubclass(layer_class, nn.Module) and layer_class.__module__ == module_path
    )
    return layer_class if is_layer else None


def _make_unsavable_error(name: str, reason: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"cannot save {name}, {reason}: a file holds no code; "
        "build it from the layers of torch.nn and timm.layers, or remove it and save its state_dict separately"
    )


def _get_settings(module: nn.Module) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if name not in _MODULE_INTERNALS}


def _to_json(value: Any, name: str) -> JsonValue:
    if isinstance(value, tuple | list):
        return [_to_json(item, name) for item in value]
    if value is None or isinstance(value, bool | int | str) or (isinstance(value, float) and abs(value) < torch.inf):
        return value
    raise _make_unsavable_error(name, f"which is {value!r:.40}")


def from_json(value: Any) -> Any:
    """Convert lists to tuples recursively, because PyTorch and timm expect tuples and JSON has none."""
    return tuple(map(from_json, value)) if isinstance(value, list) else value


def _describe_tensors(module: nn.Module, prefix: str) -> dict[str, TensorSpec]:
    specs = {}
    for name, tensor in (module._parameters | module._buffers).items():
        if tensor is not None:
            dtype: Any = str(tensor.dtype).removeprefix("torch.")
            dtype = "float32" if dtype in ("float16", "bfloat16") else dtype
            if dtype not in get_args(DType) or tensor.layout != torch.strided:
                raise UnsupportedModelError(
                    f"cannot save {prefix}{name} with dtype={tensor.dtype}, layout={tensor.layout}; "
                    f"make it a dense tensor of float16, bfloat16, {', '.join(get_args(DType))}"
                )
            buffer_role = "transient" if name in module._non_persistent_buffers_set else "buffer"
            role: Any = "parameter" if name in module._parameters else buffer_role
            specs[name] = TensorSpec(role, tuple(tensor.shape), dtype)
    return specs


def _describe_module(module: nn.Module | None, name: str) -> ModuleSpec | None:
    if module is None:
        return None
    kind = get_qualified_class_name(module)
    if _find_layer_class(kind) is not type(module):
        raise _make_unsavable_error(name, f"a {kind}")
    null_tensors = {key: None for key, tensor in (module._parameters | module._buffers).items() if tensor is None}
    settings = {key: _to_json(value, f"{name}.{key}") for key, value in _get_settings(module).items()}
    children = {key: _describe_module(child, f"{name}.{key}") for key, child in module._modules.items()}
    return ModuleSpec(kind, {**settings, **null_tensors}, _describe_tensors(module, f"{name}."), children)


def _make_comparison_key(module: Any) -> Any:
    """Return a key that is equal for modules that compute the same function of the same tensors.

    A missing bias counts as zeros, and a missing norm weight as ones.
    """
    module_type = type(module)
    if module is None or module_type in (nn.Identity, nn.Dropout):
        return module is None
    shapes = {name: spec.shape for name, spec in _describe_tensors(module, "").items()}
    children = {name: _make_comparison_key(child) for name, child in module._modules.items()}
    if shapes.keys() <= {"weight", "bias"} and not children:
        if module_type is nn.Linear:
            return module_type, shapes["weight"]
        if module_type in adapter.ACTIVATION_NAMES:
            return adapter.read_activation(module)
        if adapter.is_known_norm(module):
            return adapter.read_norm(module), tuple(module.normalized_shape)
    return module_type, repr(sorted((_get_settings(module) | {"fused_attn": None}).items())), shapes, children


def find_extra_modules(model: nn.Module, default_model: nn.Module) -> ModuleSpec:
    """Describe the members of `model` that are absent or different in `default_model`, built from its architecture."""
    children = {
        name: _describe_module(model._modules.get(name), name)
        for name in model._modules | default_model._modules
        if name != "encoder"
        and _make_comparison_key(model._modules.get(name)) != _make_comparison_key(default_model._modules.get(name))
    }
    model_tensors, default_tensors = _describe_tensors(model, ""), _describe_tensors(default_model, "")
    return ModuleSpec(
        tensors={name: spec for name, spec in model_tensors.items() if name not in default_tensors}, children=children
    )


def remove_replaced_modules(meta_model: nn.Module, spec: ModuleSpec) -> None:
    """Remove the children of `meta_model` that `spec` replaces."""
    for name in spec.children.keys() - {"encoder"}:
        meta_model._modules.pop(name, None)
        vars(meta_model).pop(name, None)


def add_extra_modules(module: nn.Module, spec: ModuleSpec, tensors: dict[str, Tensor], prefix: str = "") -> None:
    """Add the members that `spec` describes to `module`. Raise ValueError for a spec that `save` cannot produce."""
    for name in (*spec.settings, *spec.tensors, *spec.children):
        exists = name in vars(module) or name in module._modules or name in module._parameters
        if exists or not name or "." in name or name.startswith("__") or callable(getattr(type(module), name, None)):
            raise ValueError(f"it replaces {prefix}{name}")
    vars(module).update({name: from_json(value) for name, value in spec.settings.items()})
    for name, tensor_spec in spec.tensors.items():
        tensor = tensors[prefix + name].to(getattr(torch, tensor_spec.dtype))
        if tensor_spec.role == "parameter":
            module.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
        else:
            module.register_buffer(name, tensor, persistent=tensor_spec.role == "buffer")
    for name, child_spec in spec.children.items():
        child = None
        if child_spec is not None:
            if (kind := _find_layer_class(child_spec.kind)) is None:
                raise ValueError(f"{child_spec.kind} is not a layer of torch.nn or timm.layers")
            child = object.__new__(kind)
            nn.Module.__init__(child)
            add_extra_modules(child, child_spec, tensors, f"{prefix}{name}.")
        module._modules[name] = child
