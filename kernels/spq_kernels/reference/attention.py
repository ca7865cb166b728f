"""Integer attention, over all tokens of an image or within Swin windows."""

import math

import torch
from torch import Tensor

from spq_kernels.operands import (
    DITHER_PERIOD,
    DITHER_STRIDE,
    LOG2_E,
    MASKED_LOGIT,
    Codes,
    Quantizer,
    RelativeBias,
    Softmax,
    Windows,
    round_up,
)
from spq_kernels.reference.linear import exact_matmul
from spq_kernels.reference.rounding import encode_output, evaluate_scale, from_channel_major, round_to_levels


def _get_padded_coordinates(windows: Windows) -> tuple[Tensor, Tensor]:
    """Return the row and the column of each window slot in the rolled, padded grid, [windows, area] each."""
    window_rows, window_columns = (
        torch.arange(round_up(side, size), device=windows.bias.device).view(-1, size)
        for side, size in zip(windows.grid, windows.size, strict=True)
    )
    rows, columns = torch.broadcast_tensors(window_rows[:, None, :, None], window_columns[None, :, None, :])
    return rows.flatten(0, 1).flatten(1), columns.flatten(0, 1).flatten(1)


def get_window_token_indices(windows: Windows) -> Tensor:
    """Return the token index of each window slot, [windows, area]. Padding slots have index T."""
    (height, width), (rows, columns) = windows.grid, _get_padded_coordinates(windows)
    tokens = (rows + windows.shift[0]) % height * width + (columns + windows.shift[1]) % width
    return torch.where((rows < height) & (columns < width), tokens, height * width)


def compute_window_bias(windows: Windows) -> Tensor:
    """Return the position bias plus the shift mask, fp32 [windows or 1, heads, area, area]."""
    bias = windows.bias[None, :, :, : math.prod(windows.size)].float()
    if windows.shift == (0, 0):
        return bias
    rows, columns = _get_padded_coordinates(windows)
    edges = [round_up(windows.grid[axis], windows.size[axis]) - windows.shift[axis] for axis in (0, 1)]
    region = 2 * (rows >= edges[0]) + (columns >= edges[1])
    return bias + MASKED_LOGIT * (region[:, None, :, None] != region[:, None, None, :])


def compute_logit_bias(windows: Windows | None, relative_bias: RelativeBias | None) -> Tensor | None:
    """Return the logit bias of `relative_bias` or `windows`, fp32 [windows or 1, heads, queries, keys], or None."""
    if relative_bias is not None:
        return (relative_bias.table / LOG2_E)[None, :, relative_bias.queries[:, None] + relative_bias.keys]
    return None if windows is None else compute_window_bias(windows)


def split_heads(x: Tensor, head_count: int, windows: Windows | None, padding: Tensor | None = None) -> Tensor:
    """Reshape `x` [B, T, C] to [B, windows or 1, heads, tokens, head_dim]. `padding` [B, 1, C] fills padded slots."""
    if windows is None:
        x = x[:, None]
    else:
        tokens = get_window_token_indices(windows)
        x = torch.cat([x, x[:, :1] if padding is None else padding], 1)
        x = x.index_select(1, tokens.flatten()).unflatten(1, tokens.shape)
    return x.unflatten(-1, (head_count, -1)).transpose(2, 3)


def merge_heads(x: Tensor, windows: Windows | None) -> Tensor:
    """Invert `split_heads`, and return [B, T, C]."""
    x = x.transpose(2, 3).flatten(3).flatten(1, 2)
    if windows is None:
        return x
    return x.index_select(1, get_window_token_indices(windows).flatten().argsort()[: math.prod(windows.grid)])


def split_operands(
    q: Codes, k: Codes, v: Codes, softmax: Softmax, windows: Windows | None, queries: int | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the codes of q, k and v after `split_heads`, and the scale that converts q @ k.T to logits."""
    head_count = len(softmax.logit_scale)
    values = from_channel_major(v.values, *k.values.shape[:2]) if windows is None else v.values
    return (
        split_heads(q.values[:, :queries], head_count, windows),
        split_heads(k.values, head_count, windows, windows.padding_key if windows else None),
        split_heads(values, head_count, windows, windows.padding_value if windows else None),
        (evaluate_scale(q.scale) * evaluate_scale(k.scale))[..., None, None] * softmax.logit_scale[:, None, None],
    )


def get_weight_scale(softmax: Softmax) -> Tensor:
    """Return the scale of the attention weights. With dithering, it maps the row maximum to the maximum level."""
    weight_scale = evaluate_scale(softmax.quantizer.scale)[..., None, None]
    return torch.full_like(weight_scale, 1 / (2**softmax.quantizer.bits - 1)) if softmax.dithered else weight_scale


def compute_scaled_weights(
    query: Tensor, key: Tensor, logit_scale: Tensor, weight_scale: Tensor, relative: bool, bias: Tensor | None
) -> Tensor:
    """Return the attention weights divided by `weight_scale`, before rounding."""
    logits = exact_matmul(query, key.mT)
    if bias is not None:
        logits, logit_scale = logits.mul_(logit_scale).add_(bias[:, :, : query.shape[-2]]), torch.ones_like(logit_scale)
    logits.sub_(logits.amax(-1, keepdim=True))  # before scaling, so that it is exact for any magnitude
    if relative:
        return torch.addcmul(-weight_scale.log2(), logits, logit_scale * LOG2_E, out=logits).clamp_min_(-32).exp2_()
    return logits.mul_(logit_scale).softmax(-1).mul_(1 / weight_scale)


def dither_weights(scaled_weights: Tensor) -> tuple[Tensor, Tensor]:
    """Round `scaled_weights` without bias, with a threshold that depends on the key. Overwrites `scaled_weights`.

    Returns the integer levels, and the weights as fixed-point numbers with 8 fractional bits. Rounding to nearest would
    drop every weight below half a level, and in a sharply peaked row those hold most of the probability mass.
    """
    rank = torch.arange(scaled_weights.shape[-1], device=scaled_weights.device) * DITHER_STRIDE % DITHER_PERIOD
    fixed_point = scaled_weights.mul_(256).round_()
    return torch.add((rank + 0.5) / DITHER_PERIOD, fixed_point, alpha=1 / 256).floor_(), fixed_point


def round_weights(scaled_weights: Tensor, softmax: Softmax) -> tuple[Tensor, Tensor]:
    """Return the integer levels, and the row sums that normalize a relative softmax. May overwrite `scaled_weights`."""
    if softmax.dithered:
        levels, fixed_point = dither_weights(scaled_weights)
        return levels, fixed_point.sum(-1, keepdim=True) / 256
    # Relative weights cannot exceed the maximum code, so a uniform quantizer needs no clamp.
    is_in_range = softmax.relative and softmax.quantizer.levels is None
    levels = scaled_weights.round_() if is_in_range else round_to_levels(scaled_weights, softmax.quantizer)
    return levels, levels.sum(-1, keepdim=True)


def attention(
    q: Codes,
    k: Codes,
    v: Codes,
    softmax: Softmax,
    quantizer: Quantizer | None,
    windows: Windows | None = None,
    queries: int | None = None,
) -> Tensor:
    """Compute softmax(q @ k.T * softmax.logit_scale + bias) @ v for each head, with quantized attention weights.

    Args:
        q: int8 codes [B, T, C] with zero point 0. The head dimension is C / len(softmax.logit_scale).
        k: int8 codes [B, T, C] with zero point 0.
        v: int8 codes with zero point 0: channel-major [C, pitch] without `windows`, and [B, T, C] with them.
        softmax: The logit scale, any relative position bias, and the quantizer of the attention weights.
        quantizer: The output quantizer, or None for fp16 output.
        windows: The Swin windows to attend within, or None to attend over all tokens of each image.
        queries: The number of leading tokens to compute, from 1 to T, or None for all. Must be None with `windows`.

    Returns:
        [B, queries or T, C], as int8 codes or fp16. With `quantizer.packed`, the rows are packed as uint8.

    Raises:
        ValueError: Only in the kernels, if the head dimension exceeds MAX_HEAD_DIM, if `softmax.dithered` is set for a
            softmax that is not relative and uniform, if `softmax.bias` has the wrong shape or is combined with
            `windows`, if `queries` is out of range or combined with `windows`, if global attention has over 65,536
            tokens, or if the output cannot be packed.
    """
    query, key, value, logit_scale = split_operands(q, k, v, softmax, windows, queries)
    weight_scale = get_weight_scale(softmax)
    scaled_weights = compute_scaled_weights(
        query, key, logit_scale, weight_scale, softmax.relative, compute_logit_bias(windows, softmax.bias)
    )
    levels, row_sum = round_weights(scaled_weights, softmax)
    if softmax.relative:
        weight_scale = 1 / row_sum
    y = exact_matmul(levels, value).mul_(weight_scale * evaluate_scale(v.scale)[..., None, None])
    return encode_output(merge_heads(y, windows), quantizer).contiguous()
