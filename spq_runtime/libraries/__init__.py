"""Adapters for the models of transformers, torchvision and open_clip.

An adapter converts its library's model to an equivalent timm model, which is calibrated, run and stored like any other.
The library's model then holds the quantized result in place of its own embedding and blocks.
"""

from contextlib import ExitStack
from importlib import import_module
from typing import Any, NamedTuple

from torch import nn

from spq_runtime.libraries.adapter import LibraryAdapter
from spq_runtime.models.adapter import Tensors
from spq_runtime.models.base import QuantizedModel
from spq_runtime.models.registry import get_package_name, get_qualified_class_name
from spq_runtime.models.swap import restore_on_exit, swap_encoder

_LIBRARIES = ("transformers", "torchvision", "open_clip")
_DUAL_ENCODERS = ("CLIPModel", "SiglipModel")


class Swap(NamedTuple):
    """The pending replacement of a backbone's embedding and blocks. A timm backbone has no `adapter`."""

    backbone: nn.Module
    adapter: LibraryAdapter | None
    quantized_model: QuantizedModel
    head: Tensors  # as in `swap_encoder`

    def apply(self) -> None:
        if self.adapter is None:
            swap_encoder(self.backbone, self.quantized_model, self.head)
        else:
            self.adapter.swap_encoder(self.quantized_model)

    def apply_temporarily(self, stack: ExitStack) -> None:
        """Apply the replacement until `stack` closes."""
        stack.enter_context(restore_on_exit(self.backbone) if self.adapter is None else self.adapter.restore_on_exit())
        self._replace(head={}).apply()


def _import_adapters(library: str) -> Any:
    return import_module(f"{__name__}.{library}_models")


def _inherits_from(value: object, package: str) -> bool:
    return any(cls.__module__.startswith(f"{package}.") for cls in type(value).__mro__)


def find_adapters(model: object) -> dict[str, LibraryAdapter]:
    """Return an adapter for each outermost supported library model in `model`, by the name of its backbone."""
    names = {module: name for name, module in model.named_modules()} if isinstance(model, nn.Module) else {}
    adapters: dict[str, LibraryAdapter] = {}
    for module in names:
        if (library := get_package_name(module)) in _LIBRARIES:
            adapter_type = _import_adapters(library).ADAPTERS.get(get_qualified_class_name(module))
            if adapter_type is not None:
                adapter = adapter_type(module)
                adapters.setdefault(names[adapter.backbone], adapter)
    return adapters


def is_pipeline(model: object) -> bool:
    return _inherits_from(model, "transformers.pipelines")


def get_image_model(model: Any) -> nn.Module:
    """Return the vision tower of a transformers model whose `forward` needs text too, and otherwise `model`."""
    is_dual_encoder = get_package_name(model) == "transformers" and type(model).__name__ in _DUAL_ENCODERS
    return model.vision_model if is_dual_encoder else model


def load_transform(model: nn.Module) -> Any:
    """Return the preprocessing that the library of `model` records for it, or None. Raise DataError if that fails."""
    library = next((name for name in ("transformers", "open_clip") if _inherits_from(model, name)), None)
    return library and _import_adapters(library).load_transform(model)
