"""The family for timm's `Eva` class: EVA, BEiT-3 and the ViTs with rotary positions, such as DINOv3 and Sapiens2."""

import math
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import (
    AttentionFlex,
    AttentionRope,
    RotaryEmbeddingCat,
    RotaryEmbeddingDinoV3,
    RotaryEmbeddingMixed,
    RotaryEmbeddingMRope,
)
from timm.models.eva import Eva, EvaAttention, EvaBlock
from torch import Tensor, nn

from spq_kernels.operands import IntPair
from spq_runtime.models import adapter
from spq_runtime.models.adapter import Tensors, make_unsupported_error, require_type
from spq_runtime.models.vit import QuantizedViT
from spq_runtime.modules.rotary import build_rotary_table
from spq_runtime.specs.architecture import BlockSpec, RotarySpec

_ROPE_TYPES = RotaryEmbeddingCat, RotaryEmbeddingDinoV3, RotaryEmbeddingMixed, RotaryEmbeddingMRope
_PROBE_GRID = 3, 5


def _build_rotary_table(embedding: Tensor, rotate_half: bool, prefix_tokens: int) -> Tensor:
    """Convert timm's (sin, cos) `embedding`, [P, 2D] or [heads, P, 2D], to the kernels' [T, 1 or heads, D].

    Prefix tokens are not rotated.
    """
    sin, cos = (
        part.chunk(2, -1)[0] if rotate_half else part[..., ::2]
        for part in embedding.reshape(-1, *embedding.shape[-2:]).transpose(0, 1).chunk(2, -1)
    )
    table = torch.stack([cos, sin], -1)
    identity = torch.tensor([1.0, 0.0]).expand(prefix_tokens, *table.shape[1:])
    return torch.cat([identity, table]).flatten(2)


def _read_rope_module(rope: Any, block_index: int, grid: IntPair) -> tuple[RotarySpec, Tensor]:
    """Return the coordinates of timm's `rope` module, and its frequencies [2, 1 or heads, D / 2] for y and for x."""
    require_type(rope, "rotary positions at any size", *_ROPE_TYPES)
    spec = RotarySpec(grid, offset=getattr(rope, "grid_offset", 0.0))
    if type(rope) is RotaryEmbeddingMixed:
        frequencies = rope.freqs[:, block_index]
    elif type(rope) is RotaryEmbeddingMRope:
        frequencies = torch.stack([rope.inv_freq * (rope.axis == axis) for axis in (1, 2)])[:, None]
    elif type(rope) is RotaryEmbeddingDinoV3:  # its coordinates, from -1 to 1, are twice the spec's
        spec = RotarySpec(grid, rope.normalize_coords, spec.offset + 0.5, 0.5)
        frequencies = torch.block_diag(*[4 * math.pi / rope.periods] * 2)[:, None]
    else:
        frequencies = torch.block_diag(rope.bands, rope.bands)[:, None]
    frequencies = frequencies.flip(0) if rope.grid_indexing == "xy" else frequencies
    if (reference_grid := getattr(rope, "ref_feat_shape", None)) is not None:
        return replace(spec, normalization="separate"), frequencies * torch.tensor(reference_grid)[:, None, None]
    return spec, frequencies


def _read_frequencies(vit: Any, block_index: int, rotate_half: bool, grid: Any) -> tuple[RotarySpec, Tensor]:
    """Return `_read_rope_module` for a block, after checking that it reproduces timm's table on another grid."""
    spec, frequencies = _read_rope_module(vit.rope, block_index, grid)
    embedding = vit.rope.get_embed(shape=_PROBE_GRID)
    expected = _build_rotary_table(embedding[block_index] if vit.rope_mixed else embedding, rotate_half, 0)
    actual = build_rotary_table(frequencies, spec, _PROBE_GRID, 0)
    if not expected.is_meta and not (actual.shape == expected.shape and torch.allclose(actual, expected, atol=1e-4)):
        raise make_unsupported_error(f"the coordinates of this {type(vit.rope).__name__} with dynamic_img_size=True")
    return spec, frequencies


class QuantizedEva(QuantizedViT, Eva, family="eva"):
    float_type = Eva

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        Eva.reset_classifier(self, num_classes, global_pool)
        self.pool_include_prefix = self.attn_pool is not None  # only attention pooling reads Eva's prefix tokens

    @classmethod
    def read_blocks(cls, vit: Any) -> list[tuple[BlockSpec, Tensors]]:
        patches = vit.patch_embed(torch.zeros(1, vit.patch_embed.proj.in_channels, *vit.patch_embed.img_size))
        _, rotary = vit._pos_embed(patches)
        blocks = []
        for index, block in enumerate(require_type(vit.blocks, "the blocks", nn.ModuleList)):
            require_type(block, "a block", EvaBlock)
            attn = require_type(block.attn, "attention", EvaAttention, AttentionRope, AttentionFlex)
            table = None
            if rotary is not None:
                embedding = rotary[index] if vit.rope_mixed else rotary
                table = _build_rotary_table(embedding, attn.rotate_half, vit.num_prefix_tokens)
            layer_scales, rotate_half = (block.gamma_1, block.gamma_2), table is not None and attn.rotate_half
            spec, tensors = adapter.read_block(
                block, adapter.read_qkv(attn), layer_scales, table, rotate_half=rotate_half
            )
            if table is not None and vit.dynamic_img_size:
                rotary_spec, frequencies = _read_frequencies(vit, index, attn.rotate_half, tuple(patches.shape[1:3]))
                spec = replace(spec, rotary=rotary_spec)
                tensors["rope_frequencies"] = F.pad(frequencies, (0, spec.head_width // 2 - frequencies.shape[2]))
            blocks.append((spec, tensors))
        return blocks
