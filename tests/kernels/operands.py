"""Random operands for the kernel tests, in addition to those of `spq_kernels.testing.random_operands`."""

import torch
from hypothesis import settings

from spq_kernels import Activation, Codes, Quantizer, Softmax, Weight, Windows
from spq_kernels.operands import round_up
from spq_kernels.reference.packing import pack_rows, pack_weight, unpack_rows
from spq_kernels.reference.rounding import to_channel_major
from spq_kernels.testing.random_operands import (
    make_codes,
    make_int8_tensor,
    make_log_levels,
    make_norm,
    make_quantizer,
    make_scale,
    make_weight,
)

HYPOTHESIS_SETTINGS = settings(max_examples=8, derandomize=True, deadline=None, database=None)


def make_packed_operands(batch_size, token_count, out_features, in_features, group=0, per_token=False):
    """Return the same random 4-bit (codes, weight) twice: packed, and as int8.

    Each weight row has its own offset. Both the codes and the weight include their extreme values.
    """
    nibbles = torch.randint(-8, 8, (batch_size, token_count, in_features), dtype=torch.int8)
    multipliers = torch.randint(1, 17, (batch_size, token_count, in_features // group)) if group else None
    row_min, offsets = torch.randint(-30, 15, (out_features, 1)), torch.randint(0, 16, (out_features, in_features))
    nibbles[0, 0], nibbles[-1, -1] = -8, 7
    row_min[:2], offsets[0], offsets[1, 1:] = torch.tensor([[-128], [112]]), 0, 15
    if group:
        multipliers[0, 0] = 16
    values = (row_min + offsets).char()
    scales = (
        (torch.rand(out_features) + 0.5) / (values.float().square().mean(1) * in_features).sqrt() * (2 if group else 14)
    )
    int8_weight = Weight(
        values, scales, torch.randn(out_features) * 0.3, 3 * (not group) * values.sum(1, dtype=torch.int32)
    )
    x = Codes(pack_rows(nibbles, multipliers), make_codes(batch_size, token_count, 1, per_token=per_token).scale, group)
    return (x, pack_weight(int8_weight)), (Codes(unpack_rows(x.values, in_features, group), x.scale), int8_weight)


def make_activation(width, function="gelu", gated=False, mixed=False):
    return Activation(function, torch.rand(width) + 0.5, torch.randn(width) * 0.1, gated, mixed)


def make_softmax(batch_size, head_count, head_dim, kind="dithered", bits=8):
    logit_scale, code_count = (torch.rand(head_count) + 1) / head_dim**0.5, 2**bits
    levels = make_log_levels(bits, 0.6) if "log" in kind else None
    max_level, zero_point = (255, -128.0) if levels else (code_count - 1, -code_count / 2)
    relative = "sum" not in kind
    scale = make_scale(batch_size, 1 / max_level, 0) if relative else make_scale(batch_size, 0.5 / max_level)
    quantizer = Quantizer(scale, torch.tensor([zero_point]), bits, levels=levels)
    return Softmax(logit_scale, quantizer, relative, dithered=kind == "dithered")


def make_attention_operands(batch_size, token_count, head_count, head_dim, windows=None, kind="dithered", bits=8):
    """Return the arguments q, k, v and softmax of `attention`."""
    q, k, v = (make_codes(batch_size, token_count, head_count * head_dim) for _ in range(3))
    v = v if windows else v._replace(values=to_channel_major(v.values))
    return q, k, v, make_softmax(batch_size, head_count, head_dim, kind, bits)


def make_windows(batch_size, head_count, grid, size, shift):
    area = size[0] * size[1]
    padding = (
        [make_int8_tensor(batch_size, 1, head_count * 32) for _ in range(2)]
        if grid[0] % size[0] or grid[1] % size[1]
        else []
    )
    return Windows(grid, size, shift, torch.randn(head_count, area, round_up(area, 32)).half(), *padding)


def make_embedding_operands(channel_count, patch, width, prefix_count, patch_count):
    """Return the arguments of `embed_patches` from `patch` to `positions`, which is None if `patch_count` is 0."""
    k, positions = channel_count * patch[0] * patch[1], torch.randn(patch_count, width).half() if patch_count else None
    weight = (torch.randn(width, k) / k**0.5).half()
    return patch, weight, torch.randn(width), torch.randn(prefix_count, width).half(), positions


def make_mlp_operands(batch_size, token_count, width, hidden_features, kind="uniform"):
    fc1_operands = (
        make_codes(batch_size, token_count, width, per_token=kind == "token"),
        make_weight(hidden_features, width),
        make_activation(hidden_features),
    )
    residual = torch.randn(batch_size, token_count, width).half()
    return (
        *fc1_operands,
        make_quantizer(batch_size),
        make_weight(width, hidden_features),
        residual,
        make_norm(width),
        make_quantizer(batch_size, kind),
    )
