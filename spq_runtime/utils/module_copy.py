"""Working copies of a user's model. Unlike `deepcopy`, these handle pruned layers and attributes of any kind."""

from collections.abc import Callable
from copy import copy
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from spq_runtime.utils.hooks import WEIGHT_HOOKS


def copy_module(
    model: nn.Module, convert_tensor: Callable[[Tensor], Tensor] = Tensor.detach, keep_hooks: bool = False
) -> Any:
    """Return a frozen copy of `model` in evaluation mode, with any pruning made permanent.

    Args:
        model: The module to copy. It is not modified.
        convert_tensor: Applied to each parameter and buffer. By default the copy shares their memory with `model`.
        keep_hooks: Whether the copy calls the forward hooks and pre-hooks of `model`. By default it has none.
    """

    def copy_recursively(module: Any) -> Any:
        if module is None:
            return None
        clone = object.__new__(type(module))
        for name, value in vars(module).items():
            if isinstance(value, MethodType) and value.__self__ is module:
                value = MethodType(value.__func__, clone)
            elif isinstance(value, partial) and value.args and value.args[0] is module:
                value = partial(value.func, clone, *value.args[1:], **value.keywords)
            vars(clone)[name] = copy(value) if isinstance(value, dict | set) else value
        clone._modules.update({name: copy_recursively(child) for name, child in module._modules.items()})
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            clone._parameters[name] = nn.Parameter(convert_tensor(parameter.detach()), requires_grad=False)
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            clone._buffers[name] = convert_tensor(buffer.detach())
        for hooks in (clone._forward_pre_hooks, clone._forward_hooks):
            for hook_id, hook in list(hooks.items()):
                if isinstance(hook, WEIGHT_HOOKS):
                    del hooks[hook_id]
                    hook.remove(clone)
                elif not keep_hooks:
                    del hooks[hook_id]
        clone.training, clone._compiled_call_impl = False, None
        return clone

    return copy_recursively(model).requires_grad_(False)


def copy_module_as_float32(model: nn.Module) -> Any:
    """Return a `copy_module` of `model` that owns its tensors, on the CPU and with floats cast to float32.

    Meta tensors become ones, so that the copy's architecture can be read.
    """

    def convert_tensor(x: Tensor) -> Tensor:
        dtype = torch.float32 if x.is_floating_point() else x.dtype
        return torch.ones_like(x, dtype=dtype, device="cpu") if x.is_meta else x.to("cpu", dtype, copy=True)

    return copy_module(model, convert_tensor)
