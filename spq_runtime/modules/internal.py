"""The base class of encoder modules whose inputs and outputs are not those of timm's modules."""

from typing import Any, NoReturn

from torch import nn

from spq_runtime.errors import UnsupportedModelError


class InternalModule(nn.Module):
    """A module that rejects forward hooks, which would receive internal state or never be called."""

    def register_forward_hook(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise UnsupportedModelError(
            f"cannot hook {type(self).__name__}, which is internal to the quantized encoder; hook the model, its head "
            "or a block. A pre-hook on the first block receives the embedded tokens"
        )

    register_forward_pre_hook = register_forward_hook
