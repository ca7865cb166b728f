"""Fused integer ops for Vision Transformers. `spq_kernels.reference` documents and defines each."""

from spq_kernels.backends import DeviceError, backend
from spq_kernels.operands import Activation, Codes, Levels, Norm, Pixels, Quantizer, Scale, Softmax, Weight, Windows
from spq_kernels.ops import (
    attention,
    dense,
    embed_patches,
    linear_activation,
    linear_qkv,
    linear_residual,
    mean_tokens,
    measure_scale,
    mlp,
    norm,
    quantize,
    robust_range,
)
from spq_kernels.reference.packing import pack_weight

__all__ = [
    "Activation",
    "Codes",
    "DeviceError",
    "Levels",
    "Norm",
    "Pixels",
    "Quantizer",
    "Scale",
    "Softmax",
    "Weight",
    "Windows",
    "attention",
    "backend",
    "dense",
    "embed_patches",
    "linear_activation",
    "linear_qkv",
    "linear_residual",
    "mean_tokens",
    "measure_scale",
    "mlp",
    "norm",
    "pack_weight",
    "quantize",
    "robust_range",
]
