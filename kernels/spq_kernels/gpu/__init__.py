"""Every op as Triton kernels. Each launcher has the signature of its reference."""

from spq_kernels.gpu.attention import attention
from spq_kernels.gpu.dense import dense, mean_tokens
from spq_kernels.gpu.dynamic_scale import measure_scale
from spq_kernels.gpu.embedding import embed_patches, robust_range
from spq_kernels.gpu.linear import linear_activation, linear_qkv, linear_residual
from spq_kernels.gpu.mlp import mlp
from spq_kernels.gpu.normalization import norm
from spq_kernels.gpu.quantization import quantize

__all__ = [
    "attention",
    "dense",
    "embed_patches",
    "linear_activation",
    "linear_qkv",
    "linear_residual",
    "mean_tokens",
    "measure_scale",
    "mlp",
    "norm",
    "quantize",
    "robust_range",
]
