"""Describe the parts of a container that its state dict omits: module classes, attributes, hooks and patched methods.

A file holds no code, so `load` compares this description with that of `into`, and refuses a difference.
"""

import dis
import inspect
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from functools import partial
from types import CodeType
from typing import Any

import numpy as np
import torch
from pydantic import ConfigDict, JsonValue, with_config
from torch import Tensor, nn

from spq_runtime.errors import UnsupportedModelError
from spq_runtime.models import layers
from spq_runtime.models.base import QuantizedModel
from spq_runtime.utils.files import compute_checksum
from spq_runtime.utils.hooks import find_patched_methods, find_user_hooks, has_weight_hooks, is_adapter_method

# Attributes that select a device, dtype or implementation, or that `load` restores.
_IGNORED_ATTRIBUTES = {
    *vars(nn.Module()),
    *("device", "dtype", "inplace", "fused_attn", "_fast_norm", "grad_checkpointing", "gradient_checkpointing"),
    *("pretrained_cfg", "default_cfg"),
}
_MAX_VALUE_DEPTH = 4  # an attribute may be part of a reference cycle


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True)
class ContainerStructure:
    """Each field is keyed by dotted name. Field names are stored in files, and must not change."""

    classes: dict[str, str]  # omits modules that do nothing in evaluation mode
    attributes: dict[str, JsonValue]
    callbacks: dict[str, list[str]]  # hooks and patched methods


def list_float_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Return the modules of `model` outside its quantized encoders, under each of their dotted names."""
    modules = dict(model.named_modules(remove_duplicate=False))
    prefixes = tuple(f"{name}.encoder." for name, module in modules.items() if isinstance(module, QuantizedModel))
    return {name: module for name, module in modules.items() if not f"{name}.".startswith(prefixes)}


def _list_classes(modules: Mapping[str, nn.Module]) -> set[type]:
    """Return the classes and base classes of `modules`, except those of backbones and of `nn.Module` itself."""
    module_types = {type(module) for module in modules.values() if not isinstance(module, QuantizedModel)}
    return {base for module_type in module_types for base in module_type.__mro__} - {nn.Module, object}


def _iter_instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_instructions(constant)


def _find_setting_names(classes: set[type]) -> set[str]:
    """Return the names that `forward`, or a method or property that it uses, reads and never assigns.

    That excludes attributes that only affect construction, such as `pretrained`, and state, such as caches.
    """
    read_names, assigned_names, pending_names = {"forward"}, set(), ["forward"]
    while pending_names:
        name = pending_names.pop()
        for member in (vars(cls)[name] for cls in classes if name in vars(cls)):
            function = inspect.unwrap(member.fget if isinstance(member, property) and member.fget else member)
            for instruction in _iter_instructions(function.__code__) if inspect.isfunction(function) else ():
                operand, opname = instruction.argval, instruction.opname
                is_read = opname in ("LOAD_ATTR", "LOAD_SUPER_ATTR", "LOAD_CONST")  # constants: getattr and dict keys
                if opname == "STORE_ATTR":
                    assigned_names.add(operand)
                elif is_read and isinstance(operand, str) and operand not in read_names:
                    read_names.add(operand)
                    pending_names.append(operand)
    return read_names - assigned_names - _IGNORED_ATTRIBUTES


def _describe_value(value: Any, setting_names: set[str], depth: int = 0) -> JsonValue:
    """Return JSON that is equal for equal values, in any process and on any device."""
    describe = partial(_describe_value, setting_names=setting_names, depth=depth + 1)
    if isinstance(value, Enum) or (isinstance(value, float) and not math.isfinite(value)):
        return str(value)
    if isinstance(value, np.ndarray | np.generic):
        return describe(value.tolist())
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Tensor) and not value.is_meta:
        data = value.detach().to_dense().to("cpu", torch.promote_types(value.dtype, torch.float32))
        return f"a tensor {list(value.shape)} with checksum {compute_checksum('', {'': data})}"
    if depth > _MAX_VALUE_DEPTH or isinstance(value, nn.Module | Tensor):
        return type(value).__name__
    if isinstance(value, partial):
        return [describe(value.func), describe(value.args), describe(value.keywords)]
    if inspect.isroutine(value) or inspect.isclass(value) or inspect.ismodule(value):
        function: Any = value
        name = getattr(function, "__name__", type(function).__name__)
        return f"a lambda of {', '.join(function.__code__.co_names)}" if name == "<lambda>" else name
    if isinstance(value, slice | range):
        return [describe(value.start), describe(value.stop), describe(value.step)]
    if isinstance(value, tuple | list):
        return list(map(describe, value))
    if isinstance(value, set | frozenset):
        return sorted(map(describe, value), key=str)
    if isinstance(value, Mapping):  # one that is read by constant keys is a config, and its other keys are unused
        return {str(key): describe(value[key]) for key in setting_names.intersection(value) or value}
    attributes = getattr(value, "__dict__", {})
    return {name: describe(attributes[name]) for name in setting_names.intersection(attributes)}


def _describe_class(module: nn.Module) -> str:
    """Return the class name, or the function that it computes if timm and PyTorch each have a class for that."""
    if layers.is_known_norm(module):
        return str(layers.read_norm(module))
    return layers.read_activation(module) if type(module) in layers.ACTIVATION_NAMES else type(module).__name__


def _get_function_name(function: Any) -> str:
    function = function.func if isinstance(function, partial) else function
    return getattr(function, "__qualname__", type(function).__qualname__)


def _list_callbacks(module: nn.Module) -> list[tuple[str, str]]:
    """Return the role and the function name of each hook and patched method of `module`."""
    hooks = [("hook", _get_function_name(hook)) for hook in find_user_hooks(module)]
    return hooks + [
        (f"patched {name}", _get_function_name(vars(module)[name]))
        for name in find_patched_methods(module)
        if not is_adapter_method(vars(module)[name])
    ]


def check_callbacks(model: nn.Module) -> None:
    """Raise UnsupportedModelError for a hook or patched method of `model` that `load` would not bring back.

    Only those that a container's own classes define, outside the encoders, are allowed: `into` has them too.
    """
    float_modules = {} if isinstance(model, QuantizedModel) else list_float_modules(model)
    class_prefixes = tuple(f"{cls.__qualname__}." for cls in _list_classes(float_modules))
    for name, module in model.named_modules():
        for role, function_name in _list_callbacks(module):
            if name not in float_modules or not function_name.startswith(class_prefixes):
                raise UnsupportedModelError(
                    f"cannot save the {role} on {name or 'the model'} ({function_name}): a file holds no code; "
                    "remove it, and add it again after load"
                )


def describe_structure(model: nn.Module) -> ContainerStructure:
    """Describe `model`, a container whose backbones are quantized."""
    modules = list_float_modules(model)
    setting_names, structure = _find_setting_names(_list_classes(modules)), ContainerStructure({}, {}, {})
    for name, module in modules.items():
        if callbacks := _list_callbacks(module):
            structure.callbacks[name] = [" ".join(callback) for callback in callbacks]
        if type(module) in layers.NOOP_TYPES:
            continue
        structure.classes[name], prefix = _describe_class(module), f"{name}." if name else ""
        if isinstance(module, nn.Sequential | nn.ModuleDict):
            structure.attributes[f"{prefix}(order)"] = list(module._modules)
        defaults = {key: value for cls in type(module).__mro__[::-1] for key, value in vars(cls).items()}
        attributes = {key: value for key, value in defaults.items() if not hasattr(value, "__get__")} | vars(module)
        for key in sorted(setting_names.intersection(attributes)):
            if isinstance(attributes[key], Tensor) and has_weight_hooks(module):  # a recomputed weight
                continue
            description = _describe_value(attributes[key], setting_names)
            if isinstance(description, dict) and not isinstance(attributes[key], Mapping):  # a config object
                structure.attributes.update({f"{prefix}{key}.{field}": item for field, item in description.items()})
            else:
                structure.attributes[prefix + key] = description
    return structure
