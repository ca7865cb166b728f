"""Detect weight averaging that has been applied to an encoder's buffers."""

from typing import Any

import torch
from torch import Tensor, nn

from spq_runtime.errors import UnsupportedModelError
from spq_runtime.modules.internal import InternalModule
from spq_runtime.modules.quantized_layers import update_buffer
from spq_runtime.modules.replayable import Replayable

_CANARY = 2**24 + 1  # the smallest integer that float32 cannot represent


class AveragingGuard(InternalModule, Replayable):
    """A buffer that survives copying, but not the float32 arithmetic with which averaging corrupts weight codes."""

    def __init__(self) -> None:
        super().__init__()
        self.canary: Tensor = nn.Buffer(torch.tensor([_CANARY], dtype=torch.int32), persistent=False)
        self.checked_version: tuple[int, int] | None = None

    def reset(self, device: torch.device) -> None:
        """Mark the encoder's buffers, which are on `device`, as valid."""
        self.canary = update_buffer(self.canary, torch.tensor([_CANARY], dtype=torch.int32, device=device))

    def check(self) -> None:
        """Raise UnsupportedModelError if the buffer has changed. It is read from the device only after a write."""
        buffers: Any = self._buffers  # `nn.Module.__getattr__` takes a microsecond per access
        canary = buffers["canary"]
        version = id(canary), 0 if canary.is_inference() else canary._version
        if version == self.checked_version or canary.is_meta:
            return
        if canary.is_cuda and torch.cuda.is_current_stream_capturing():  # a capture forbids synchronization
            return
        if canary.item() != _CANARY:
            raise UnsupportedModelError(
                "the quantized encoder's buffers are uninitialized or have been averaged, which corrupts integer "
                "weights; load a state dict, and average with AveragedModel(use_buffers=False) or timm's ModelEmaV3"
            )
        self.checked_version = version
