"""The families with a relative-position bias over the whole image: BEiT and timm's `VisionTransformerRelPos`."""

from dataclasses import replace
from typing import Any

from timm.layers import RelPosBias, RelPosMlp
from timm.models import beit
from timm.models.vision_transformer_relpos import RelPosAttention, RelPosBlock, VisionTransformerRelPos
from torch import Tensor, nn

from spq_runtime.models import adapter
from spq_runtime.models.adapter import Tensors, make_unsupported_error, require_type
from spq_runtime.models.vit import QuantizedViT, read_layer_scales
from spq_runtime.specs.architecture import BlockSpec, RelativeBiasSpec


def _add_bias_table(vit: Any, block: tuple[BlockSpec, Tensors], biases: list[Tensor]) -> tuple[BlockSpec, Tensors]:
    """Return `block` with a `bias_table`: the sum of `biases`, each [heads, T, T], as one entry per offset."""
    if not biases:
        return block
    dense, spec = (
        sum(biases[1:], biases[0]),
        RelativeBiasSpec(tuple(vit.patch_embed.grid_size), vit.cls_token is not None),
    )
    start = 1 - spec.class_token
    index = beit.gen_relative_position_index(spec.grid, device=dense.device)[start:, start:]
    if dense.shape[1:] != index.shape:
        raise make_unsupported_error(
            f"a relative-position bias of shape {list(dense.shape[1:])}; the patch grid {spec.grid} "
            f"requires {list(index.shape)}"
        )
    table = dense.new_zeros(spec.entry_count, len(dense))
    table[index] = dense.permute(1, 2, 0)
    return replace(block[0], relative_bias=spec), block[1] | {"bias_table": table}


class QuantizedBeit(QuantizedViT, beit.Beit, family="beit"):
    float_type = beit.Beit
    body = (*QuantizedViT.body, "rel_pos_bias")

    @classmethod
    def read_blocks(cls, vit: Any) -> list[tuple[BlockSpec, Tensors]]:
        shared = vit.rel_pos_bias
        biases = [] if shared is None else [require_type(shared, "relative positions", beit.RelativePositionBias)()]
        blocks = []
        for block in require_type(vit.blocks, "the blocks", nn.ModuleList):
            attn = require_type(require_type(block, "a block", beit.Block).attn, "attention", beit.Attention)
            block_biases = [] if attn.relative_position_bias_table is None else [attn._get_rel_pos_bias()[0]]
            spec_and_tensors = adapter.read_block(block, adapter.read_qkv(attn), (block.gamma_1, block.gamma_2))
            blocks.append(_add_bias_table(vit, spec_and_tensors, block_biases + biases))
        return blocks


class QuantizedRelPos(QuantizedViT, VisionTransformerRelPos, family="vit_relpos"):
    float_type = VisionTransformerRelPos
    body = (*QuantizedViT.body, "shared_rel_pos")

    @classmethod
    def read_blocks(cls, vit: Any) -> list[tuple[BlockSpec, Tensors]]:
        blocks = []
        for block in require_type(vit.blocks, "the blocks", nn.ModuleList):
            attn = require_type(require_type(block, "a block", RelPosBlock).attn, "attention", RelPosAttention)
            source = vit.shared_rel_pos if attn.rel_pos is None else attn.rel_pos
            biases = (
                []
                if source is None
                else [require_type(source, "relative positions", RelPosBias, RelPosMlp).get_bias()[0]]
            )
            spec_and_tensors = adapter.read_block(block, adapter.read_qkv(attn), read_layer_scales(block))
            blocks.append(_add_bias_table(vit, spec_and_tensors, biases))
        return blocks
