"""The PyTorch reference implementation of every op, which defines the op's results.

Integer sums are exact, and all other arithmetic is fp32. Shapes use B images, T tokens and C channels.
"""

from spq_kernels.reference.attention import attention
from spq_kernels.reference.dense import dense, mean_tokens
from spq_kernels.reference.embedding import embed_patches, robust_range
from spq_kernels.reference.linear import linear_activation, linear_qkv, linear_residual, mlp
from spq_kernels.reference.normalization import norm
from spq_kernels.reference.rounding import measure_scale, quantize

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
