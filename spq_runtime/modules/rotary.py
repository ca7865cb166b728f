"""Rotary position tables for any patch grid."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from spq_kernels.operands import IntPair
from spq_runtime.specs.architecture import RotarySpec


def build_rotary_table(frequencies: Tensor, spec: RotarySpec, grid: IntPair, prefix_count: int) -> Tensor:
    """Return the table [..., T, heads, D] of (cos, sin) pairs for `grid`. The prefix tokens are not rotated.

    `frequencies` is fp32 [..., 2, heads, D / 2]: each pair's angle per unit of the y and of the x coordinate.
    """
    divisors = {"none": (1, 1), "separate": grid, "min": (min(grid),) * 2, "max": (max(grid),) * 2}[spec.normalization]
    y, x = (
        (torch.arange(length, dtype=torch.float32, device=frequencies.device) + spec.offset) / divisor - spec.origin
        for length, divisor in zip(grid, divisors, strict=True)
    )
    y_frequencies, x_frequencies = frequencies[..., None, None, :, :].unbind(-5)
    angles = (y[:, None, None, None] * y_frequencies + x[:, None, None] * x_frequencies).flatten(-4, -3)
    angles = F.pad(angles, (0, 0, 0, 0, prefix_count, 0))
    return torch.stack([angles.cos(), angles.sin()], -1).flatten(-2)


def count_prefix_tokens(block: Any) -> int:
    """Return the number of tokens that precede the patches in a rotary block."""
    return len(block.rope) - math.prod(block.spec.rotary.grid)


def get_rotary_table(block: Any, grid: IntPair) -> Tensor | None:
    """Return the rotary table of a quantized or fake-quantized block for `grid`, or None if it has no such table."""
    spec = block.spec
    if spec.rotary is None or grid == spec.rotary.grid:
        return block.rope if spec.rope_heads else None
    return build_rotary_table(block.rope_frequencies, spec.rotary, grid, count_prefix_tokens(block)).to(block.rope)
