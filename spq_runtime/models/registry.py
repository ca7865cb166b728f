"""The registry of model families, and the search for supported backbones inside a larger model."""

import re
from collections.abc import Container
from typing import TYPE_CHECKING

from torch import nn

from spq_runtime.errors import UnsupportedModelError
from spq_runtime.models.adapter import make_unsupported_error, unwrap_model
from spq_runtime.modules.encoder import Encoder

if TYPE_CHECKING:
    from spq_runtime.models.base import QuantizedModel

FAMILIES: dict[str, type["QuantizedModel"]] = {}

# This only selects the class that an error names. Families and adapters accept models by exact type.
_VIT_NAME_PATTERN = re.compile("ViT|Vision|Dino|DINO|DeiT|Swin|Beit")


def get_qualified_class_name(module: nn.Module) -> str:
    return f"{type(module).__module__}.{type(module).__qualname__}"


def get_package_name(module: nn.Module) -> str:
    return type(module).__module__.partition(".")[0]


def _find_family(model: nn.Module) -> type["QuantizedModel"] | None:
    return next((family for family in FAMILIES.values() if family.accepts(model)), None)


def _check_float_model(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise UnsupportedModelError(f"the model is of type {type(model).__name__}; pass a torch.nn.Module")
    if any(isinstance(module, Encoder) for module in model.modules()):
        raise UnsupportedModelError("the model is already quantized; start again from the float model")


def _make_unsupported_model_error(model: nn.Module) -> UnsupportedModelError:
    if get_package_name(model) == "timm":
        return make_unsupported_error(f"the model class {type(unwrap_model(model)).__name__}")
    named_modules = list(model.named_modules())
    candidates = [
        (name, module) for name, module in named_modules if type(module).__module__.startswith("timm.models.")
    ]
    candidates += [(name, module) for name, module in named_modules if _VIT_NAME_PATTERN.search(type(module).__name__)]
    name, unsupported = (candidates or named_modules)[0]
    location = f" ({name} in {get_qualified_class_name(model)})" if name else ""
    hint = "use a class that docs/models.md lists, or add a family as it shows"
    return UnsupportedModelError(
        f"spq does not support the model class {get_qualified_class_name(unsupported)}{location}; {hint}"
    )


def get_family(model: nn.Module) -> type["QuantizedModel"]:
    """Return the family that accepts the float `model`.

    Raises:
        UnsupportedModelError: No family accepts `model`, it is already quantized, or it has an unmerged PEFT adapter.
    """
    _check_float_model(model)
    if (family := _find_family(model)) is None:
        raise _make_unsupported_model_error(model)
    for name, module in unwrap_model(model).named_modules():
        if get_package_name(module) == "peft" and family.is_in_body(name):
            raise UnsupportedModelError(
                f"{name} is a {get_qualified_class_name(module)}, an unmerged adapter; "
                "quantize what merge_and_unload() returns"
            )
    return family


def find_backbones(model: nn.Module, library_names: Container[str] = ()) -> dict[str, nn.Module]:
    """Return the outermost submodules of `model` that a family accepts, by name. `model` itself is named "".

    The submodules in `library_names`, which an adapter accepts, are included.

    Raises:
        UnsupportedModelError: There is no such submodule, or `model` is already quantized.
    """
    _check_float_model(model)
    backbones: dict[str, nn.Module] = {}
    nested_modules: set[nn.Module] = set()
    for name, module in model.named_modules():
        if module not in nested_modules and (name in library_names or _find_family(module)):
            backbones[name] = module
            nested_modules.update(module.modules())
    if not backbones:
        raise _make_unsupported_model_error(model)
    return backbones
