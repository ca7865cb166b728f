"""Build timm models from the layers and tensors of another library's model."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from timm.layers import Mlp, SwiGLU
from timm.models.eva import Eva
from timm.models.swin_transformer import SwinTransformer, get_relative_position_index
from torch import Tensor, nn

from spq_kernels.operands import ActivationName, IntPair, cdiv
from spq_runtime.models.adapter import ACTIVATION_NAMES, LinearParams, make_unsupported_error
from spq_runtime.models.converted import ConvertedViT


class BlockLayers(NamedTuple):
    """The layers of a pre-norm block. Any LayerScale is folded into `proj` and `fc2`."""

    heads: int
    norm1: nn.Module
    qkv: LinearParams
    proj: LinearParams
    norm2: nn.Module
    fc1: LinearParams
    activation: ActivationName
    fc2: LinearParams
    gate: LinearParams | None = None  # a gated MLP computes fc2(activation(gate(x)) * fc1(x))
    bias_table: Tensor | None = None  # Swin's relative-position bias, [offsets, heads]


class SwinStage(NamedTuple):
    blocks: Sequence[BlockLayers]
    merge: Any  # the patch merging that follows the blocks, with `norm` and `reduction`; None in the last stage


def _freeze(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


def _build_linear(params: LinearParams) -> nn.Linear:
    linear = nn.Linear(params[0].shape[1], len(params[0]), device="meta")
    linear.weight, linear.bias = map(_freeze, params)
    return linear


def _assign_block(block: Any, layers: BlockLayers) -> None:
    attn, inner_width = block.attn, len(layers.qkv[0]) // 3
    attn.num_heads, attn.attn_dim, attn.head_dim = layers.heads, inner_width, inner_width // layers.heads
    attn.qkv, attn.proj, attn.scale = _build_linear(layers.qkv), _build_linear(layers.proj), attn.head_dim**-0.5
    block.norm1, block.norm2 = layers.norm1, layers.norm2
    block.mlp = mlp = (Mlp if layers.gate is None else SwiGLU)(1, device="meta")
    mlp.act = next(module_type for module_type, name in ACTIVATION_NAMES.items() if name == layers.activation)()
    mlp.fc2 = _build_linear(layers.fc2)
    if layers.gate is None:
        mlp.fc1 = _build_linear(layers.fc1)
    else:
        mlp.fc1_x, mlp.fc1_g = _build_linear(layers.fc1), _build_linear(layers.gate)


def _create_model(model_type: Any, projection: Any, image_size: IntPair, **options: Any) -> Any:
    """Return a `model_type` with the patch `projection`. Its other tensors are on the meta device."""
    channels, width = projection.in_channels, projection.out_channels
    with torch.device("meta"):
        model = model_type(image_size, projection.kernel_size, channels, num_classes=0, embed_dim=width, **options)
    model.patch_embed.proj = projection
    return model


def _build_global_attention_model(
    model_type: Any, projection: Any, image_size: IntPair, prefix: Tensor, blocks: Sequence[BlockLayers], **options: Any
) -> Any:
    options |= {"depth": len(blocks), "no_embed_class": True, "global_pool": "token" if len(prefix) else ""}
    model = _create_model(model_type, projection, image_size, **options)
    model.cls_token, model.reg_token = (_freeze(part[None]) if len(part) else None for part in (prefix[:1], prefix[1:]))
    model.norm = nn.Identity()
    for block, layers in zip(model.blocks, blocks, strict=True):
        _assign_block(block, layers)
    return model


def build_vit(
    projection: Any,
    image_size: IntPair,
    prefix: Tensor,
    positions: Tensor,
    blocks: Sequence[BlockLayers],
    antialias: bool | None = None,
) -> Any:
    """Return a ViT with learned positions, and with no final norm or classifier.

    Args:
        projection: The convolution that embeds patches.
        image_size: The (height, width) of the calibration images.
        prefix: The class token and then any other prefix tokens, [tokens, width], with their positions added.
        positions: The position embedding of the patches, [rows, columns, width].
        blocks: The blocks, in order.
        antialias: Whether the bicubic resampling of `positions` is antialiased. None fixes the image size.
    """
    options = {"class_token": len(prefix) > 0, "reg_tokens": len(prefix[1:]), "dynamic_img_size": antialias is not None}
    model = _build_global_attention_model(ConvertedViT, projection, image_size, prefix, blocks, num_heads=1, **options)
    model.pos_embed = _freeze(positions.flatten(0, 1)[None])
    model.position_grid, model.antialias = tuple(positions.shape[:2]), bool(antialias)
    model.pool_include_prefix = True
    return model


def build_dinov3(
    projection: Any, image_size: IntPair, prefix: Tensor, periods: Tensor, blocks: Sequence[BlockLayers]
) -> Any:
    """Return a ViT with DINOv3's rotary positions, of `periods` [head width / 4]. The rest is as in `build_vit`."""
    options = {"use_abs_pos_emb": False, "use_rot_pos_emb": True, "rope_type": "dinov3", "rope_rotate_half": True}
    options |= {"num_heads": blocks[0].heads, "num_reg_tokens": len(prefix) - 1, "qkv_bias": False}
    model = _build_global_attention_model(Eva, projection, image_size, prefix, blocks, dynamic_img_size=True, **options)
    model.rope.periods = periods
    return model


def build_swin(projection: Any, norm: nn.Module, image_size: IntPair, window: IntPair, stages: list[SwinStage]) -> Any:
    """Return a Swin with no final norm or classifier, whose odd blocks shift their windows.

    Raises:
        UnsupportedModelError: At `image_size`, shifted windows need padding. timm and the kernels pad after the shift,
            and the other libraries before it.
    """
    depths = [len(stage.blocks) for stage in stages]
    options = {"depths": depths, "num_heads": [1] * len(stages), "window_size": window, "always_partition": True}
    model = _create_model(SwinTransformer, projection, image_size, **options)
    model.patch_embed.norm, model.norm, grid = norm, nn.Identity(), model.patch_embed.grid_size
    for index, (stage, source) in enumerate(zip(model.layers, stages, strict=True)):
        if index:
            stage.downsample.norm = stages[index - 1].merge.norm
            stage.downsample.reduction = stages[index - 1].merge.reduction
            grid = cdiv(grid[0], 2), cdiv(grid[1], 2)
        for block, layers in zip(stage.blocks, source.blocks, strict=True):
            _assign_block(block, layers)
            block.attn.relative_position_bias_table = layers.bias_table
            block.attn.relative_position_index = get_relative_position_index(*window)
            axes = list(zip(grid, window, block.shift_size, strict=True))
            block.shift_size = tuple(shift if side > size else 0 for side, size, shift in axes)
            block.attn_mask, block.dynamic_mask = None, True
            if any(shift and side > size and side % size for side, size, shift in axes):
                raise make_unsupported_error(
                    f"this Swin at image size {image_size}, where shifted windows of {window} do not divide the grid "
                    f"{grid} of stage {index}"
                )
    return model
