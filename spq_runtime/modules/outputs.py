"""Compute features or logits from images using only the ops. The head is an argument, so users can replace it."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

import spq_kernels as ops
from spq_kernels import Norm, Pixels
from spq_runtime.modules.encoder import Encoder
from spq_runtime.modules.grid_tables import GridTables


class FeatureTap(NamedTuple):
    """A layer whose output is requested, and an optional norm to apply to that output."""

    layer_index: int
    stage_index: int
    norm: Norm | None


class FusedHead(NamedTuple):
    """The operands of a head that runs on the kernels: norm, pooling, norm and classifiers, in that order."""

    norm: Norm | None
    pool: Literal["token", "avg"]
    first_token: int  # index of the first token in the average
    pooled_norm: Norm | None
    weights: tuple[Tensor, ...]  # with token pooling, classifier i reads token i; empty for pooled features
    biases: tuple[Tensor, ...]


def _apply_norm(x: Tensor, norm: Norm | None, dtype: torch.dtype) -> Tensor:
    if norm is None:
        return x
    shift = None if norm.shift is None else norm.shift.detach()
    return ops.norm(x, Norm(norm.gain.detach(), shift, norm.eps, norm.centered), dtype=dtype)[0]


def _read_tap(encoder: Encoder, residual: Tensor, ranges: Tensor, tap: FeatureTap, dtype: torch.dtype) -> Tensor:
    """Return `residual` in the original basis, after `tap.norm` if there is one.

    The norm's input is fp32, because it may overflow fp16.
    """
    x = encoder.restores[tap.stage_index](residual, ranges, dtype if tap.norm is None else torch.float32)
    return _apply_norm(x, tap.norm, dtype)


def compute_features(
    encoder: Encoder,
    images: Tensor,
    taps: tuple[FeatureTap, ...],
    dtype: torch.dtype,
    pixels: Pixels | None = None,
    tables: GridTables | None = None,
) -> tuple[Tensor, ...]:
    """Return one [B, T, C] tensor of `dtype` per tap. The other arguments are as in `Encoder.forward`."""
    layer_indices = sorted({tap.layer_index for tap in taps})
    states = encoder(images, layer_indices, None, pixels, tables)
    return tuple(
        _read_tap(encoder, state.residual, state.ranges, tap, dtype)
        for tap, state in [(tap, states[layer_indices.index(tap.layer_index)]) for tap in taps]
    )


def compute_logits(
    encoder: Encoder,
    images: Tensor,
    head: FusedHead,
    dtype: torch.dtype,
    pixels: Pixels | None = None,
    tables: GridTables | None = None,
) -> Tensor:
    """Return logits [B, classes] of `dtype`, or pooled features [B, C] if `head.weights` is empty.

    The other arguments are as in `Encoder.forward`.
    """
    last_index, token_count = len(encoder.layers) - 1, max(1, len(head.weights))
    (state,) = encoder(images, (last_index,), token_count if head.pool == "token" else None, pixels, tables)
    tap = FeatureTap(last_index, -1, head.norm)
    pooled_dtype = torch.float32 if head.norm is None and head.pooled_norm is not None else dtype
    if head.pool == "token":
        pooled = _read_tap(encoder, state.residual[:, :token_count].contiguous(), state.ranges, tap, pooled_dtype)
    elif head.norm is None:  # the mean commutes with the inverse rotation
        pooled = _read_tap(encoder, ops.mean_tokens(state.residual, head.first_token), state.ranges, tap, pooled_dtype)
    else:
        pooled = ops.mean_tokens(_read_tap(encoder, state.residual, state.ranges, tap, dtype), head.first_token)
    pooled = _apply_norm(pooled, head.pooled_norm, dtype)
    if not head.weights:
        return pooled[:, 0]
    weights, biases = (tuple(tensor.detach() for tensor in tensors) for tensors in (head.weights, head.biases))
    return ops.dense(pooled, weights, biases, dtype)
