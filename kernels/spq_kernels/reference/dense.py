"""Floating-point ops for the end of a model: token pooling, the change of basis and the classifier."""

import torch
import torch.nn.functional as F
from torch import Tensor


def dense(
    x: Tensor, weights: tuple[Tensor, ...], biases: tuple[Tensor, ...], dtype: torch.dtype, ranges: Tensor | None = None
) -> Tensor:
    """Compute the mean over i of x[:, i] @ weights[i].T + biases[i], accumulating in fp32.

    Args:
        x: Floats [rows, len(weights), K].
        weights: Floats [N, K] each. Distilled DeiT has two classifiers, and other models have one.
        biases: Floats [N] each. May be empty.
        dtype: The dtype of the result.
        ranges: fp32 [B, 1] from `robust_range`, or None. Each image owns rows / B consecutive rows, and they become
            NaN if its range is NaN.

    Returns:
        [rows, N] in `dtype`.

    Raises:
        ValueError: Only in the kernels, if the shapes of `x` and `weights` do not match.
    """
    y = sum(F.linear(x[:, i].float(), weight.float()) for i, weight in enumerate(weights))
    if ranges is not None and x.shape[0] > 0:
        y = y + 0 * ranges.repeat_interleave(x.shape[0] // ranges.shape[0], 0)
    return torch.div(y + sum(bias.float() for bias in biases), len(weights)).to(dtype)


def mean_tokens(x: Tensor, first: int = 0) -> Tensor:
    """Average the tokens of each image, accumulating in fp32.

    Args:
        x: Floats [B, T, C].
        first: The index of the first token to include, less than T. It excludes class and register tokens.

    Returns:
        [B, 1, C] in the dtype of `x`.
    """
    return x[:, first:].float().mean(1, keepdim=True).to(x.dtype)
