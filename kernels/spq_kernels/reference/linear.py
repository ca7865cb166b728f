"""The reference implementation of the integer matmul and its three epilogues."""

import torch
import torch.nn.functional as F
from torch import Tensor

from spq_kernels.operands import HADAMARD_BLOCK_SIZE, Activation, Codes, HeadNorm, Norm, Quantizer, Weight
from spq_kernels.reference import normalization
from spq_kernels.reference.packing import unpack_operands
from spq_kernels.reference.rounding import encode_output, evaluate_scale, to_channel_major
from spq_kernels.torch_compat import has_cpu_feature, int8_matmul

# fp32 is exact for integers up to 2**24: enough for 512 int8 products and the zero-point correction.
MAX_EXACT_TERMS = 512

ACTIVATION_FUNCTIONS = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "silu": F.silu,
}


def exact_matmul(a: Tensor, b: Tensor, initial: Tensor | None = None) -> Tensor:
    """Return `initial + a @ b`, summed exactly and rounded to fp32 once.

    `a` [..., M, K] and `b` [..., K, N] hold 8-bit integers. `initial` is int32, and broadcasts to [..., M, N].
    """
    # With AVX-512 VNNI, PyTorch's int8 matmul is several times as fast as fp32. Without it, it is a plain loop.
    if a.is_cpu and a.dtype == torch.int8 and b.ndim == 2 and min(b.shape) > 1 and has_cpu_feature("avx512_vnni"):
        # oneDNN misreads the arbitrary stride of a dimension of size 1, so `a` is given contiguous strides.
        acc = int8_matmul(a.flatten().view(-1, len(b)), b).view(*a.shape[:-1], b.shape[1])
        return (acc if initial is None else acc.add_(initial)).float()
    a, b = a.float(), b.float()
    if a.shape[-1] <= MAX_EXACT_TERMS:
        return a @ b if initial is None else (a @ b).add_(initial.float())
    chunks = zip(a.split(MAX_EXACT_TERMS, -1), b.split(MAX_EXACT_TERMS, -2), strict=True)
    total = initial
    for left, right in chunks:
        partial_sum = (left @ right).int()
        total = partial_sum if total is None else partial_sum.add_(total)
    assert total is not None
    return total.float()


def scaled_matmul(x: Codes, weight: Weight) -> Tensor:
    """Return `x @ weight.T + bias`, dequantized to fp32 [B, T, N]."""
    values, codes = unpack_operands(x, weight)
    y = exact_matmul(values, codes.T, weight.correction)
    return torch.addcmul(weight.bias, y.mul_(evaluate_scale(x.scale)), weight.scale, out=y)


def make_hadamard_matrix(width: int, device: torch.device | None = None) -> Tensor:
    """Return Sylvester's Hadamard matrix, fp32 [width, width] with entries 1 and -1. `width` is a power of two."""
    matrix = torch.ones(1, 1, device=device)
    while len(matrix) < width:
        matrix = torch.cat([torch.cat([matrix, matrix], 1), torch.cat([matrix, -matrix], 1)])
    return matrix


def apply_hadamard(x: Tensor) -> Tensor:
    """Apply the orthonormal Hadamard transform, which is its own inverse, to each block of channels.

    `x` is fp32 [..., C], where C is a multiple of HADAMARD_BLOCK_SIZE.
    """
    matrix = make_hadamard_matrix(HADAMARD_BLOCK_SIZE, x.device) * HADAMARD_BLOCK_SIZE**-0.5
    return (x.unflatten(-1, (-1, HADAMARD_BLOCK_SIZE)) @ matrix).flatten(-2)


def apply_activation(y: Tensor, activation: Activation) -> Tensor:
    """Apply `activation`, except for its Hadamard transform, to y [..., N]. A gated activation halves N."""
    function = ACTIVATION_FUNCTIONS[activation.function]
    y = function(y[..., 0::2]) * y[..., 1::2] if activation.gated else function(y)
    return torch.addcmul(activation.shift, y, activation.gain)


def rotate_pairs(x: Tensor, rope: Tensor) -> Tensor:
    """Apply the rotary position embedding to x [B, T, C].

    `rope` is [T, heads or 1, head_dim], with (cos, sin) for each pair of channels.
    """
    cos, sin = rope.float().unflatten(-1, (-1, 2)).unbind(-1)
    even, odd = x.unflatten(-1, (-1, rope.shape[-1] // 2, 2)).unbind(-1)
    return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(2)


def normalize_heads(x: Tensor, norm: HeadNorm, section: int) -> Tensor:
    """Apply RMSNorm to each head of x [B, T, C]. `section` is 0 for q and 1 for k."""
    heads = F.rms_norm(x.unflatten(-1, (-1, norm.width)), [norm.width], eps=norm.eps)
    return torch.addcmul(norm.shift[section], heads.flatten(-2), norm.gain[section])


def split_qkv(y: Tensor, norm: HeadNorm | None, rope: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Split y [B, T, 3C] into q, k and v. Apply `norm` and then `rope`, if given, to q and k."""
    q, k, v = y.chunk(3, -1)
    if norm is not None:
        q, k = normalize_heads(q, norm, 0), normalize_heads(k, norm, 1)
    if rope is not None:
        q, k = rotate_pairs(q, rope), rotate_pairs(k, rope)
    return q, k, v


def linear_qkv(
    x: Codes,
    weight: Weight,
    quantizers: tuple[Quantizer, Quantizer, Quantizer] | None,
    rope: Tensor | None = None,
    channel_major: bool = False,
    norm: HeadNorm | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute q, k and v as `x @ weight.T + bias`, and quantize them.

    Args:
        x: Input codes [B, T, K].
        weight: A weight [3C, K], with the rows of q, then k, then v.
        quantizers: The unpacked quantizers of q, k and v, or None for fp16 results.
        rope: A rotary table [T, heads or 1, head_dim], with (cos, sin) for each pair of channels of q and k.
        channel_major: Whether to return v as [C, pitch], the layout that global attention reads.
        norm: The RMSNorm of each head of q and k, applied before `rope`.

    Returns:
        q, k and v, each [B, T, C] unless it is channel-major, as int8 codes or fp16.

    Raises:
        ValueError: On the GPU, if x and `weight` differ in K or in whether they are packed, a quantizer is packed,
            `weight` or `rope` has the wrong shape, or `norm` has an unsupported head width or shape.
    """
    q, k, v = split_qkv(scaled_matmul(x, weight), norm, rope)
    q, k, v = (
        encode_output(y, quantizer).contiguous()
        for y, quantizer in zip((q, k, v), quantizers or (None,) * 3, strict=True)
    )
    return q, k, to_channel_major(v) if channel_major else v


def linear_activation(x: Codes, weight: Weight, activation: Activation, quantizer: Quantizer | None) -> Tensor:
    """Compute `activation(x @ weight.T + bias)`, and quantize it.

    Args:
        x: Input codes [B, T, K].
        weight: A weight [N, K], or [2N, K] for a gated activation.
        activation: The function, with its gain and shift [N].
        quantizer: The output's quantizer, or None for an fp16 result.

    Returns:
        int8 codes or fp16 values [B, T, N], or uint8 rows for a packed quantizer.

    Raises:
        ValueError: On the GPU, if x and `weight` differ in K or in whether they are packed, or `activation` does not
            have N channels.
    """
    y = apply_activation(scaled_matmul(x, weight), activation)
    return encode_output(apply_hadamard(y.half().float()) if activation.mixed else y, quantizer)


def linear_residual(
    x: Codes, weight: Weight, stream: Tensor | None, norm: Norm | None = None, quantizer: Quantizer | None = None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Compute `x @ weight.T + bias + stream[:, :T]`, and optionally normalize and quantize that sum.

    Args:
        x: Input codes [B, T, K].
        weight: A weight [N, K].
        stream: The residual stream, fp16 [B, at least T, N], or None to add nothing. It is not modified.
        norm: The norm to apply to the sum, or None.
        quantizer: The quantizer of the norm's output, or None for fp16.

    Returns:
        The sum as fp16 [B, T, N], then the two results of the `norm` op on it. Both are None if `norm` is None.

    Raises:
        ValueError: On the GPU, if x and `weight` differ in K or in whether they are packed, or `stream` or `norm`
            has the wrong shape.
    """
    y = scaled_matmul(x, weight)
    out = (y if stream is None else y.add_(stream[:, : y.shape[1]])).half()
    return (out, None, None) if norm is None else (out, *normalization.norm(out, norm, quantizer))


def mlp(
    x: Codes,
    fc1: Weight,
    activation: Activation,
    hidden: Quantizer,
    fc2: Weight,
    stream: Tensor,
    norm: Norm | None = None,
    quantizer: Quantizer | None = None,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Compute `linear_activation` and then `linear_residual`. A GPU fuses the two where that saves memory traffic.

    Args:
        x: Input codes [B, T, C].
        fc1: The first weight, [H, C], or [2H, C] for a gated activation.
        activation: The function, with its gain and shift [H].
        hidden: The quantizer of the hidden layer.
        fc2: The second weight, [C, H].
        stream: The residual stream, fp16 [B, at least T, C]. It is not modified.
        norm: The norm to apply to the sum, or None.
        quantizer: The quantizer of the norm's output, or None for fp16.

    Returns:
        The three results of `linear_residual`.

    Raises:
        ValueError: On the GPU, if the shape or packing of a weight does not match its input, or `norm` does not have C
            channels.
    """
    return linear_residual(hidden.codes(linear_activation(x, fc1, activation, hidden)), fc2, stream, norm, quantizer)
