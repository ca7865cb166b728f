"""Context managers that override PyTorch's global modes and restore the caller's settings on exit."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from spq_kernels.torch_compat import has_cpu_feature


@contextmanager
def use_default_dtype_and_device() -> Iterator[None]:
    """Make new tensors float32 and on the CPU, whatever the caller's defaults."""
    with ExitStack() as stack:
        if torch.get_default_dtype() != torch.float32:
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(torch.float32)
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        yield


@contextmanager
def preserve_training_flags(model: nn.Module) -> Iterator[None]:
    """Restore the `training` flag of every submodule of `model` on exit."""
    training_flags = {module: module.training for module in model.modules()}
    try:
        yield
    finally:
        for module, training in training_flags.items():
            module.training = training


def _restore_precision(matmul: Any, precision: str) -> None:
    """Prefer "none", so that a precision inherited from `torch.backends` keeps following that global setting."""
    matmul.fp32_precision = "none"
    if matmul.fp32_precision != precision:
        matmul.fp32_precision = precision


@contextmanager
def _set_matmul_precision(cpu: str, cuda: str) -> Iterator[None]:
    with ExitStack() as stack:
        backends: Any = torch.backends
        for matmul, precision in ((backends.mkldnn.matmul, cpu), (backends.cuda.matmul, cuda)):
            stack.callback(_restore_precision, matmul, matmul.fp32_precision)
            matmul.fp32_precision = precision
        yield


def use_exact_matmuls() -> AbstractContextManager[None]:
    """Run fp32 matmuls in full IEEE precision."""
    return _set_matmul_precision("ieee", "ieee")


def use_fast_matmuls() -> AbstractContextManager[None]:
    """Let fp32 matmuls round their operands to bf16 or tf32 and accumulate in fp32, for passes over the images.

    The setting also lets PyTorch use oneDNN, which on AMD CPUs is twice as fast as MKL without rounding anything.
    """
    return _set_matmul_precision("bf16", "tf32")


def use_bf16_autocast(device: torch.device) -> AbstractContextManager[object]:
    """Autocast to bf16 if `device` supports it natively. Use it for gradients, which tolerate the rounding noise."""
    has_native_bf16 = device.type == "cuda" or has_cpu_feature("avx512_bf16") or has_cpu_feature("amx_bf16")
    return torch.autocast(device.type, torch.bfloat16, enabled=has_native_bf16, cache_enabled=False)


@contextmanager
def use_exact_arithmetic(device: torch.device) -> Iterator[None]:
    """Compute in deterministic fp32, without gradients, autocast or reduced-precision matmuls."""
    with use_default_dtype_and_device(), torch.inference_mode(False), torch.no_grad(), ExitStack() as stack:
        for device_type in {"cpu", device.type}:
            stack.enter_context(torch.autocast(device_type, enabled=False))
        stack.enter_context(use_exact_matmuls())
        if device.type == "cuda":
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))  # fused attention's backward is not deterministic
        yield
