"""The reference implementation of LayerNorm, RMSNorm and Swin's patch-merging gather."""

import torch
import torch.nn.functional as F
from torch import Tensor

from spq_kernels.operands import IntPair, Norm, Quantizer
from spq_kernels.reference.rounding import compute_min_scale, encode_output


def compute_moments(x: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    """Return the mean (zero for RMSNorm) of x [..., C] and the variance about that mean, each [..., 1]."""
    channel_count = x.shape[-1] - norm.padding
    mean = x.sum(-1, keepdim=True) * (norm.centered / channel_count)
    return mean, ((x - mean).square().sum(-1, keepdim=True) - norm.padding * mean.square()).abs() / channel_count


def normalize(x: Tensor, norm: Norm) -> Tensor:
    """Apply `norm`, including its gain and shift, to fp32 x [..., C]."""
    gain, shift = norm.gain.float(), None if norm.shift is None else norm.shift.float()
    if norm.padding:
        mean, variance = compute_moments(x, norm)
        y = (x - mean) * (variance + norm.eps).rsqrt() * gain
    elif norm.centered:
        return F.layer_norm(x, gain.shape, gain, shift, norm.eps)
    else:
        y = F.rms_norm(x, gain.shape, gain, norm.eps)
    return y if shift is None else y + shift


def merge_patches(x: Tensor, grid: IntPair) -> Tensor:
    """Concatenate each 2x2 neighborhood of x [B, T, C] into one token of 4C channels.

    `grid` is the (rows, columns) of the T tokens, and an odd side is zero-padded. The (row, column) order of the four
    tokens is 00, 10, 01, 11.
    """
    x = F.pad(x.unflatten(1, grid), (0, 0, 0, grid[1] % 2, 0, grid[0] % 2))
    x = x.unflatten(2, (-1, 2)).unflatten(1, (-1, 2))
    return x.permute(0, 1, 3, 4, 2, 5).flatten(3).flatten(1, 2)


def norm(
    x: Tensor,
    norm: Norm,
    quantizer: Quantizer | None = None,
    merge: IntPair | None = None,
    dtype: torch.dtype = torch.float16,
) -> tuple[Tensor, Tensor | None]:
    """Normalize each token, and quantize the result.

    Args:
        x: Float activations [B, T, C].
        norm: The norm's parameters, for C channels, or for 4C with `merge`.
        quantizer: The output's quantizer, or None for a float result.
        merge: The (rows, columns) of a token grid whose 2x2 neighborhoods are concatenated first, or None.
        dtype: The dtype of a float result.

    Returns:
        The int8 codes, packed uint8 rows or `dtype` values; then each token's fp32 extent, which
        `Quantizer.codes` takes, or None unless `quantizer.per_token`. The shapes are [B, T, C] and [B, T], with
        the merged T and C under `merge`.

    Raises:
        ValueError: On the GPU, if the gain or shift of `norm` does not match the channel count.
    """
    y = normalize((x if merge is None else merge_patches(x, merge)).float(), norm)
    if quantizer is None:
        return y.to(dtype), None
    extents = compute_min_scale(y, quantizer) if quantizer.per_token else None
    return encode_output(y, quantizer, extents), extents
