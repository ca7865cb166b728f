"""Forward hooks on quantized blocks. Hooks read, and may modify, the fp32 residual in its original basis."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from spq_runtime.errors import UnsupportedModelError
from spq_runtime.modules.blocks import EncoderState


class _HookProxy(nn.Module):
    """A module through which PyTorch calls the forward hooks of `module` around `function`."""

    def __init__(self, module: nn.Module, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.forward = function
        for dict_name in ("_forward_pre_hooks", "_forward_hooks"):
            hooks = getattr(module, dict_name).items()
            getattr(self, dict_name).update({key: _bind_hook(module, hook) for key, hook in hooks})
            setattr(self, f"{dict_name}_with_kwargs", getattr(module, f"{dict_name}_with_kwargs"))


def _bind_hook(module: nn.Module, hook: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _, *arguments: hook(module, *arguments)


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def run_with_hooks(
    module: nn.Module,
    function: Callable[[EncoderState], EncoderState],
    state: EncoderState,
    input_rotation: Any,
    output_rotation: Any,
) -> EncoderState:
    """Run `function(state)` inside the forward hooks of `module`.

    `input_rotation` and `output_rotation` are the `InverseRotation` modules of the input and output residuals.
    """
    visible_residual = input_rotation(state.residual, state.ranges, torch.float32)

    def apply_hook_edit(tensor: Tensor, rotation: Any) -> EncoderState:
        """Return the state with the edit that a hook made to `visible_residual`, whose result is `tensor`.

        Only the difference is rotated, so a read-only hook adds no rounding error.
        """
        if tensor.requires_grad and torch.is_grad_enabled():
            raise UnsupportedModelError(
                "a quantized block has no gradients, but its hook produced a tensor with requires_grad=True; "
                "freeze the tensors that the hook uses, or use no_grad"
            )
        with torch.autocast(tensor.device.type, enabled=False):
            delta = (tensor - visible_residual) @ rotation.matrix.float() * rotation.basis.gain**2
        return EncoderState((state.residual + delta).half(), None, state.ranges, state.grid)

    def run_function(tensor: Tensor) -> Tensor:
        nonlocal state, visible_residual
        state = function(apply_hook_edit(tensor, input_rotation))
        visible_residual = output_rotation(state.residual, state.ranges, torch.float32)
        return visible_residual.clone()

    return apply_hook_edit(_HookProxy(module, run_function)(visible_residual.clone()), output_rotation)
