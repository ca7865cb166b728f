"""Inspection and execution of the hooks and patched methods that a user has put on a module."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

WEIGHT_HOOKS = (BasePruningMethod, SpectralNorm, WeightNorm)  # PyTorch's hooks that only recompute a weight
_TRANSFORMERS_HOOK_MODULE = "transformers.utils.output_capturing"  # its hooks remain after `output_hidden_states=True`


def find_user_hooks(module: nn.Module) -> list[Callable[..., Any]]:
    """Return the forward hooks and pre-hooks of `module` itself except those of PyTorch and transformers."""
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    return [
        hook
        for hook in hooks
        if not isinstance(hook, WEIGHT_HOOKS) and getattr(hook, "__module__", "") != _TRANSFORMERS_HOOK_MODULE
    ]


def has_user_hooks(module: nn.Module) -> bool:
    return bool(find_user_hooks(module))


def has_weight_hooks(module: nn.Module) -> bool:
    return any(isinstance(hook, WEIGHT_HOOKS) for hook in module._forward_pre_hooks.values())


def is_adapter_method(function: Any) -> bool:
    """Return whether `function` is a method that spq has replaced on another library's model."""
    return isinstance(function, partial) and getattr(function.func, "__module__", "").startswith("spq_runtime.")


def find_patched_methods(module: nn.Module) -> list[str]:
    """Return the names of the methods that `module` overrides on the instance."""
    return [name for name in vars(module) if callable(getattr(type(module), name, None))]


def apply_pre_hooks(model: nn.Module, images: Tensor) -> Any:
    """Run the forward pre-hooks of `model` on `images`, and return the input that `forward` would receive."""
    for hook_id, hook in list(model._forward_pre_hooks.items()):  # a hook may remove itself
        if hook_id in model._forward_pre_hooks_with_kwargs:
            result = hook(model, (images,), {})
            result = result and (*result[0], *result[1].values())
        else:
            result = hook(model, (images,))
        if result is not None:
            images = result[0] if isinstance(result, tuple) else result
    return images
