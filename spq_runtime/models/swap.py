"""Replace a timm model's embedding and blocks with an encoder, in place. All other members keep their identity."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn

from spq_runtime.errors import UnsupportedModelError
from spq_runtime.models.adapter import Tensors, unwrap_model
from spq_runtime.models.base import QuantizedModel
from spq_runtime.utils.hooks import find_patched_methods, has_user_hooks
from spq_runtime.utils.torch_modes import preserve_training_flags

_RESERVED_NAMES = (
    "anchor",
    "encoder",
    "quantization",
    "record",
    "architecture",
    "tensors",
    "readout",
    "signature",
    "input_range",
)
_HEAD_METHODS = ("forward_head", "pool")
_MEMBER_DICT_NAMES = ("_parameters", "_buffers", "_modules")
_MAX_FP16_RELATIVE_ERROR = 2**-10


def _iter_member_dicts(module: nn.Module) -> Iterator[dict[str, Any]]:
    """Yield the dicts that hold a module's parameters, buffers, submodules and plain attributes."""
    yield from (getattr(module, name) for name in _MEMBER_DICT_NAMES)
    yield vars(module)


def check_swappable(model: nn.Module, family: type[QuantizedModel]) -> None:
    """Raise UnsupportedModelError if `swap_encoder` would drop or overwrite a user's attribute, hook or patch."""
    inner = unwrap_model(model)
    for owner in (model, inner):
        for name in _RESERVED_NAMES:
            if any(name in mapping for mapping in _iter_member_dicts(owner)):
                raise UnsupportedModelError(f"a quantized model needs the name {name!r}; rename that attribute")
        for name in find_patched_methods(owner):
            if name not in _HEAD_METHODS:
                raise UnsupportedModelError(f"spq replaces {name}, which this model has patched; remove the patch")
    for name, module in inner.named_modules():
        if family.is_in_body(name) and (has_user_hooks(module) or find_patched_methods(module)):
            raise UnsupportedModelError(
                f"spq replaces {name}, so its hooks and patched methods would never run; "
                "remove them, then hook the quantized blocks or use forward_intermediates"
            )


def _flatten_feature_wrapper(wrapper: nn.Module) -> None:
    """Move the wrapped model's members up into its `features_only` wrapper."""
    inner = wrapper._modules.pop("model")
    assert inner is not None
    del wrapper.norm  # a bool, kept in `FeatureSpec`; the inner model's `norm` is the module
    for mapping, source_members in zip(_iter_member_dicts(wrapper), _iter_member_dicts(inner), strict=True):
        mapping.update({name: member for name, member in source_members.items() if name not in mapping})
    wrapper._non_persistent_buffers_set |= inner._non_persistent_buffers_set
    vars(wrapper)["model"] = wrapper


def _round_to_fp16_precision(weight: Tensor) -> None:
    """Round to fp16's precision in place, to halve the size on disk, unless a row is outside fp16's range."""
    exact, rounded = weight.double(), weight.half().double()
    if ((rounded - exact).norm(dim=-1) <= _MAX_FP16_RELATIVE_ERROR * exact.norm(dim=-1)).all():
        weight.copy_(rounded)


@contextmanager
def restore_on_exit(model: nn.Module) -> Iterator[None]:
    """Restore the class, members and training flags of `model` on exit.

    This reverts a call to `swap_encoder` whose `head` is empty.
    """
    original_type, members = type(model), vars(model).copy()
    vars(model).update({name: copy(mapping) for name, mapping in members.items() if isinstance(mapping, dict | set)})
    try:
        with preserve_training_flags(model):
            yield
    finally:
        model.__class__ = original_type
        vars(model).clear()
        vars(model).update(members)


def remove_body(model: nn.Module, family: type[QuantizedModel]) -> None:
    """Delete the members of the float `model` that an encoder of `family` replaces."""
    for mapping in _iter_member_dicts(model):
        for name in list(filter(family.is_in_body, mapping)):
            del mapping[name]


def swap_encoder(model: nn.Module, quantized_model: QuantizedModel, head: Tensors) -> QuantizedModel:
    """Give `model` the class and encoder of `quantized_model`, in place, and return it in evaluation mode.

    The parameters named in `head` are frozen, and the matrices among them are rounded to fp16 precision.
    """
    first_parameter = next(model.parameters())
    if unwrap_model(model) is not model:
        _flatten_feature_wrapper(model)
    remove_body(model, type(quantized_model))
    existing_names = {name for mapping in _iter_member_dicts(model) for name in mapping}
    for mapping, source_members in zip(_iter_member_dicts(model), _iter_member_dicts(quantized_model), strict=True):
        mapping.update({name: member for name, member in source_members.items() if name not in existing_names})
    anchor = nn.Parameter(first_parameter.new_zeros(1), requires_grad=False)
    model._parameters = {"anchor": anchor} | model._parameters | {"anchor": anchor}
    model.__class__ = type(quantized_model)
    assert isinstance(model, QuantizedModel)
    for name, parameter in model.named_parameters():
        if name.removesuffix("_orig") in head:  # pruning renames a weight
            with torch.inference_mode():  # the only mode in which inference tensors are writable too
                parameter.requires_grad_(False)
                if parameter.ndim > 1 and not parameter.is_meta:
                    _round_to_fp16_precision(parameter)
    return model.eval()
