"""Read a pre-norm block that has timm's attribute names. Heads and the hidden layer are padded for alignment."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import timm.layers
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spq_kernels.operands import HADAMARD_BLOCK_SIZE, HEAD_NORM_DIMS, MAX_HEAD_DIM, round_up
from spq_runtime.models import layers
from spq_runtime.models.layers import (
    LinearParams,
    Tensors,
    make_unsupported_error,
    read_linear,
    require_noop_modules,
    require_type,
)
from spq_runtime.specs.architecture import HEAD_ALIGNMENT, BlockSpec, NormSpec, WindowSpec


def _read_mlp(module: nn.Module) -> tuple[LinearParams, bool]:
    """Return fc1 and whether the MLP is gated. The rows of a gated fc1 alternate between gate and value."""
    mlp = require_type(module, "the MLP", timm.layers.Mlp, timm.layers.GluMlp, timm.layers.SwiGLU)
    require_noop_modules(mlp, "drop1", "drop2")
    if type(mlp) is timm.layers.Mlp:
        return read_linear(mlp.fc1), False
    pairs: list[tuple[Tensor, ...]]
    if type(mlp) is timm.layers.SwiGLU:
        pairs = list(zip(read_linear(mlp.fc1_g), read_linear(mlp.fc1_x), strict=True))
    else:
        pairs = [tensor.chunk(2)[:: -1 if mlp.gate_last else 1] for tensor in read_linear(mlp.fc1)]
    weight, bias = (torch.stack(pair, 1).flatten(0, 1) for pair in pairs)
    return (weight, bias), True


def _pad_axis(tensor: Tensor, axis: int, groups: int, size: int) -> Tensor:
    """Split `axis` into `groups` equal parts, and zero-pad each to `size`."""
    parts = tensor.movedim(axis, -1).unflatten(-1, (groups, -1))
    return F.pad(parts, (0, size - parts.shape[-1])).flatten(-2).movedim(-1, axis).contiguous()


def read_qkv(attn: Any) -> LinearParams:
    """Return the q, k and v projections as one linear layer. Shared keys and values are repeated for each head."""
    groups = getattr(attn, "num_kv_groups", 1)
    projections: Iterable[Sequence[Tensor]]  # (q, k, v) of the weights, then of the biases
    if attn.qkv is None:
        projections = zip(*map(read_linear, (attn.q_proj, attn.k_proj, attn.v_proj)), strict=True)
    else:
        weight, bias = read_linear(attn.qkv)
        if getattr(attn, "q_bias", None) is not None:
            bias = torch.cat([attn.q_bias, attn.k_bias, attn.v_bias])
        if groups == 1:
            return weight, bias
        projections = (x.split([attn.attn_dim, attn.kv_dim, attn.kv_dim]) for x in (weight, bias))
    weight, bias = (
        torch.cat(
            [q, *(x.unflatten(0, (-1, attn.head_dim)).repeat_interleave(groups, 0).flatten(0, 1) for x in (k, v))]
        )
        for q, k, v in projections
    )
    return weight, bias


def _read_optional_norm(owner: nn.Module, name: str) -> NormSpec | None:
    return layers.read_norm(getattr(owner, name, nn.Identity()))


def _read_head_norms(attn: Any) -> tuple[NormSpec | None, Tensors]:
    """Return the spec of the q/k norms, if any, and their gain and shift: each [2 * heads * D], q before k."""
    norm = _read_optional_norm(attn, "q_norm")
    if norm != _read_optional_norm(attn, "k_norm"):
        raise make_unsupported_error("a q_norm and a k_norm that differ in kind or epsilon")
    if norm is None:
        return None, {}
    q, k = (layers.read_norm_tensors(module, "head_") for module in (attn.q_norm, attn.k_norm))
    return norm, {name: torch.cat([q[name].repeat(attn.num_heads), k[name].repeat(attn.num_heads)]) for name in q}


def _arrange_heads(rows: Tensor, width: int, centered: bool, rotate_half: bool) -> Tensor:
    """Transform the q and k `rows` within each head of `width` rows.

    `centered` subtracts each head's mean. `rotate_half` moves row `i + width / 2` next to row `i`.
    """
    heads = rows.unflatten(0, (-1, width))
    heads = heads - heads.mean(1, keepdim=True) if centered else heads
    return (heads.unflatten(1, (2, -1)).transpose(1, 2) if rotate_half else heads).reshape(rows.shape)


def _read_attention(
    attn: Any, qkv: LinearParams, rope: Tensor | None, rotate_half: bool
) -> tuple[int, float | None, LinearParams, Tensors]:
    """Return the padded head width, the epsilon of any q/k norms, the qkv layer and the remaining tensors."""
    heads, (norm, tensors) = attn.num_heads, _read_head_norms(attn)
    inner_width, centered = len(qkv[0]) // 3, norm is not None and norm.centered
    width = inner_width // heads
    padded, max_width = round_up(width, HEAD_ALIGNMENT), MAX_HEAD_DIM if norm is None else HEAD_NORM_DIMS[-1]
    if padded > max_width:
        raise make_unsupported_error(f"heads wider than {max_width}" + " with q/k norms" * (norm is not None))
    padded = padded if norm is None else next(size for size in HEAD_NORM_DIMS if size >= padded)
    weight, bias = (
        _pad_axis(
            torch.cat([_arrange_heads(x[:-inner_width], width, centered, rotate_half), x[-inner_width:]]),
            0,
            3 * heads,
            padded,
        )
        for x in qkv
    )
    tensors = {
        name: _pad_axis(_arrange_heads(vector, width, False, rotate_half), 0, 2 * heads, padded).view(2, -1)
        for name, vector in tensors.items()
    }
    if norm is not None:  # the kernels' mean square counts the padding
        tensors["head_gain"] = tensors["head_gain"] * (width / padded) ** 0.5
    if rope is not None:
        tensors["rope"] = _pad_axis(rope, 2, 1, padded)
    # timm's fused attention ignores `attn.scale`, which is stale once the heads are pruned to a narrower width.
    tensors["logit_scale"] = torch.full((heads,), width**-0.5 if attn.fused_attn else attn.scale)
    return padded, None if norm is None else norm.eps * width / padded, (weight, bias), tensors


def read_block(
    block: Any,
    qkv: LinearParams,
    layer_scales: tuple[Tensor | None, Tensor | None] = (None, None),
    rope: Tensor | None = None,
    window: WindowSpec | None = None,
    rotate_half: bool = False,
) -> tuple[BlockSpec, Tensors]:
    """Return the spec and float tensors of a block.

    Args:
        block: A timm block with the submodules `norm1`, `attn`, `norm2` and `mlp`.
        qkv: The result of `read_qkv`.
        layer_scales: The LayerScale vectors [width] of the attention and MLP branches, or None for each.
        rope: The rotary table [T, 1 or heads, D], in (cos, sin) pairs.
        window: The window size and shift, for windowed attention.
        rotate_half: Whether rotary pairs are channels i and i + D/2, rather than adjacent channels.

    Raises:
        UnsupportedModelError: `block` has an unsupported submodule, or its heads are too wide.
    """
    attn, heads = block.attn, block.attn.num_heads
    require_noop_modules(block, "drop_path1", "drop_path2")
    require_noop_modules(attn, "gate", "attn_drop", "proj_drop")
    head_width, head_norm_eps, qkv, tensors = _read_attention(attn, qkv, rope, rotate_half)
    fc1, gated = _read_mlp(block.mlp)
    proj, fc2 = read_linear(attn.proj, layer_scales[0]), read_linear(block.mlp.fc2, layer_scales[1])
    hidden = round_up(fc2[0].shape[1], HADAMARD_BLOCK_SIZE)
    fc1 = _pad_axis(fc1[0], 0, 1, hidden * (1 + gated)), _pad_axis(fc1[1], 0, 1, hidden * (1 + gated))
    proj, fc2 = (_pad_axis(proj[0], 1, heads, head_width), proj[1]), (_pad_axis(fc2[0], 1, 1, hidden), fc2[1])

    norms, norm_tensors = layers.read_site_norms(attn_in=block.norm1, mlp_in=block.norm2)
    tensors |= norm_tensors | layers.name_linear_tensors(qkv=qkv, proj=proj, fc1=fc1, fc2=fc2)
    for site, owner, groups, size in (("attn_out", attn, heads, head_width), ("hidden", block.mlp, 1, hidden)):
        if (norm := _read_optional_norm(owner, "norm")) is not None:
            norms[site] = replace(norm, padding=groups * size - owner.norm.normalized_shape[0])
            norm_tensors = layers.read_norm_tensors(owner.norm, f"sites.{site}.")
            tensors |= {name: _pad_axis(vector, 0, groups, size) for name, vector in norm_tensors.items()}
    if "hidden" in norms:
        tensors |= {"hidden_gain": torch.ones(hidden), "hidden_shift": torch.zeros(hidden)}
    if window is not None:
        tensors |= {"bias_table": attn.relative_position_bias_table, "padding": qkv[1].view(3, -1)}
    activation, rope_heads = layers.read_activation(block.mlp.act), 0 if rope is None else rope.shape[1]
    spec = BlockSpec(len(fc2[1]), heads, head_width, hidden, norms, activation, gated, rope_heads, window)
    return replace(spec, head_norm_eps=head_norm_eps), tensors
