"""The only module that uses PyTorch's private APIs. Check it first when the supported range of torch changes."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

__all__ = [
    "TorchDispatchMode",
    "get_tensor_version",
    "has_cpu_feature",
    "int8_matmul",
    "suppress_shape_guards",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
]


@cache
def has_cpu_feature(feature: str) -> bool:
    """Look up `feature`, such as "amx_bf16", in `torch.cpu.get_capabilities()`. A missing key gives False."""
    return bool(torch.cpu.get_capabilities().get(feature, False))


def int8_matmul(a: Tensor, b: Tensor) -> Tensor:
    """Multiply int8 `a` [M, K] by int8 `b` [K, N], and return the exact int32 product [M, N]."""
    return torch._int_mm(a, b)


def suppress_shape_guards(tensor: Tensor) -> AbstractContextManager[Any]:
    """Return a context in which branches on symbolic sizes do not specialize the graph that traces `tensor`."""
    shape_env = tensor.fake_mode.shape_env if isinstance(tensor, FakeTensor) else None
    return shape_env.suppress_guards() if shape_env else nullcontext()


def get_tensor_version(tensor: Tensor) -> int:
    """Return the number of in-place writes to `tensor`, or 0 for an inference tensor, which does not count them."""
    return 0 if tensor.is_inference() else tensor._version
