"""The patch embedding, and ScalePredictor's robust range."""

import torch
import torch.nn.functional as F
from torch import Tensor

from spq_kernels.operands import EXTREMA_WIDTH, FP16_MAX, MAX_EMBEDDED_VALUE, IntPair, Pixels, cdiv


def normalize_pixels(images: Tensor, pixels: Pixels) -> Tensor:
    """Return `images` [B, channels, H, W] normalized to fp32. Scalar gains and shifts allow CUDA graph capture."""
    channels = zip(images.float().unbind(1), *pixels, strict=True)
    return torch.stack([channel * gain + shift for channel, gain, shift in channels], 1)


def gather_patches(images: Tensor, patch: IntPair) -> Tensor:
    """Reshape [B, channels, H, W] to [B, patches, channels * patch area], padding incomplete patches with zeros."""
    images = F.pad(images, (0, -images.shape[3] % patch[1], 0, -images.shape[2] % patch[0]))
    patches = images.unflatten(3, (-1, patch[1])).unflatten(2, (-1, patch[0]))
    return patches.permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(1, 2)


def embed_patches(
    images: Tensor,
    patch: IntPair,
    weight: Tensor,
    bias: Tensor,
    prefix: Tensor,
    positions: Tensor | None,
    pixels: Pixels | None = None,
) -> tuple[Tensor, Tensor]:
    """Project the patches of each image to tokens, add position embeddings, and prepend the prefix tokens.

    Args:
        images: [B, channels, H, W] with any strides: floats, or usually uint8 with `pixels`. They are rounded to fp16
            after normalization, with finite values saturated, and zero-padded at the bottom and right to P patches.
        patch: The height and width of a patch.
        weight: fp16 [C, channels * patch area].
        bias: fp32 [C].
        prefix: The class and register tokens, fp16 [n, C]; n may be 0.
        positions: The position embeddings, fp16 [P, C], or None.
        pixels: The normalization to apply to `images` before padding, or None.

    Returns:
        The residual stream, fp16 [B, n + P, C], and the extrema that `robust_range` takes, fp32
        [B, P, 2, ceil(C / EXTREMA_WIDTH)]. Patch tokens are clamped to a magnitude of MAX_EMBEDDED_VALUE. The extrema
        are the maxima and the negated minima of each block of EXTREMA_WIDTH channels, before `positions` are added.
        They are infinite for a patch with a NaN or infinite pixel.

    Raises:
        ValueError: `pixels` does not have one gain and one shift per image channel.
    """
    images = images if pixels is None else normalize_pixels(images, pixels)
    images = images if images.dtype == torch.float64 else images.float()
    images = images.clamp(-FP16_MAX, FP16_MAX) + 0 * images  # the product is NaN for an infinite pixel
    y = F.linear(gather_patches(images.half(), patch).float(), weight.float(), bias)
    parts = y.split(EXTREMA_WIDTH, -1)
    extrema = torch.stack([torch.stack([part.amax(-1), -part.amin(-1)], -1) for part in parts], -1)
    tokens = (y if positions is None else y + positions).clamp(-MAX_EMBEDDED_VALUE, MAX_EMBEDDED_VALUE)
    residual = torch.cat([prefix.expand(images.shape[0], -1, -1), tokens.half()], 1)
    return residual, extrema.nan_to_num(torch.inf, torch.inf, -torch.inf)


def compute_chunked_range(extrema: Tensor, chunks: int) -> Tensor:
    """Return the mean over chunks of maximum - minimum, [B]. A chunk has ceil(P / chunks) consecutive patches."""
    patch_count = extrema.shape[1]
    chunk_size = cdiv(patch_count, chunks)
    extrema = F.pad(extrema.amax(-1), (0, 0, 0, -patch_count % chunk_size), value=-torch.inf)
    return extrema.unflatten(1, (-1, chunk_size)).amax(2).sum(-1).mean(1)


def robust_range(extrema: Tensor, chunks: int, statistics: Tensor) -> Tensor:
    """Compute each image's robust range, the input of the scale polynomials.

    The range is the mean of maximum - minimum over chunks of consecutive patches, standardized and clamped.

    Args:
        extrema: fp32 [B, P, 2, blocks], from `embed_patches`.
        chunks: The maximum number of chunks. Each has ceil(P / chunks) patches, except possibly the last.
        statistics: fp32 [4]: the mean, 1 / standard deviation, and the lower and upper bounds after standardizing.

    Returns:
        fp32 [B, 1]. The range of an image with a non-finite value is NaN. Codes cannot represent NaN, so `dense`
        propagates it from this result to the logits.
    """
    mean, inverse_std, low, high = statistics
    raw_range = compute_chunked_range(extrema, chunks)
    return torch.where(raw_range.isfinite(), ((raw_range - mean) * inverse_std).clamp(low, high), torch.nan)[:, None]
