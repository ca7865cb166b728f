"""Adapters for torchvision's `VisionTransformer` and `SwinTransformer` (version 1)."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear
from torchvision.models import swin_transformer as swin
from torchvision.models import vision_transformer as vit
from torchvision.ops import MLP, Permute, StochasticDepth

from spq_kernels.operands import IntPair
from spq_runtime.libraries.adapter import LibraryAdapter, can_fuse_head, compute_logits, compute_tokens
from spq_runtime.libraries.conversion import BlockLayers, SwinStage, build_swin, build_vit
from spq_runtime.models.adapter import read_activation, read_linear
from spq_runtime.modules.replay import is_hooked_or_patched


def _read_mlp(mlp: Any) -> dict[str, Any]:
    return {"fc1": read_linear(mlp[0]), "activation": read_activation(mlp[1]), "fc2": read_linear(mlp[3])}


def _read_vit_block(block: Any) -> BlockLayers:
    attn = block.self_attention
    qkv, proj = (attn.in_proj_weight, attn.in_proj_bias), (attn.out_proj.weight, attn.out_proj.bias)
    return BlockLayers(attn.num_heads, block.ln_1, qkv, proj, block.ln_2, **_read_mlp(block.mlp))


def _read_swin_block(block: Any) -> BlockLayers:
    attn, options = block.attn, _read_mlp(block.mlp) | {"bias_table": block.attn.relative_position_bias_table}
    return BlockLayers(
        attn.num_heads, block.norm1, read_linear(attn.qkv), read_linear(attn.proj), block.norm2, **options
    )


def _forward_vit(model: Any, x: Tensor) -> Tensor:
    norm, head = model.encoder.ln, model.heads
    if type(head) is nn.Sequential and len(head) == 1 and not is_hooked_or_patched(head):
        head = head[0]
    if can_fuse_head(model.quantized, norm, head):
        return compute_logits(model.quantized, x, norm, "token", head)
    return head(compute_tokens(model.quantized, x, norm)[:, 0])


def _forward_swin(model: Any, x: Tensor) -> Tensor:
    pooling = model.permute, model.avgpool, model.flatten
    has_default_pooling = (
        tuple(map(type, pooling)) == (Permute, nn.AdaptiveAvgPool2d, nn.Flatten)
        and model.avgpool.output_size in (1, (1, 1))
        and not any(map(is_hooked_or_patched, pooling))
    )
    if has_default_pooling and can_fuse_head(model.quantized, model.norm, model.head):
        return compute_logits(model.quantized, x, model.norm, "avg", model.head)
    return model.head(model.flatten(model.avgpool(model.permute(model.norm(model.quantized.forward_features(x))))))


class ViTAdapter(LibraryAdapter):
    body = ("conv_proj", "class_token", "encoder.pos_embedding", "encoder.dropout", "encoder.layers")
    layer_types = (
        *(vit.Encoder, vit.EncoderBlock, vit.MLPBlock),
        *(nn.MultiheadAttention, NonDynamicallyQuantizableLinear, nn.GELU),
    )

    def check(self) -> None:
        self.check_module("encoder", self.model.encoder)  # it remains, to hold its final norm, but is never called
        super().check()

    def get_input_shape(self) -> tuple[int, int, int]:
        return self.model.conv_proj.in_channels, self.model.image_size, self.model.image_size

    def build_timm_model(self, image_size: IntPair) -> Any:
        model, side = self.model, self.model.image_size // self.model.patch_size
        positions, blocks = model.encoder.pos_embedding[0], list(map(_read_vit_block, model.encoder.layers))
        prefix = model.class_token[0] + positions[:1]
        timm_model = build_vit(model.conv_proj, image_size, prefix, positions[1:].unflatten(0, (side, side)), blocks)
        timm_model.norm, timm_model.head = model.encoder.ln, model.heads
        return timm_model

    def get_replacement_methods(self) -> list[tuple[nn.Module, str, Callable[..., Any]]]:
        return [(self.model, "forward", _forward_vit)]


class SwinAdapter(LibraryAdapter):
    body = ("features",)
    layer_types = (
        *(swin.SwinTransformerBlock, swin.ShiftedWindowAttention, swin.PatchMerging),
        *(MLP, Permute, StochasticDepth, nn.GELU),
    )

    def get_input_shape(self) -> tuple[int, int, int]:
        return self.model.features[0][0].in_channels, 224, 224  # it stores no size; this is that of its weights

    def build_timm_model(self, image_size: IntPair) -> Any:
        (projection, _, norm), *layers = self.model.features
        stages = [
            SwinStage(list(map(_read_swin_block, blocks)), merge)
            for blocks, merge in zip(layers[::2], [*layers[1::2], None], strict=True)
        ]
        timm_model = build_swin(projection, norm, image_size, tuple(layers[0][0].attn.window_size), stages)
        timm_model.norm, timm_model.head.fc = self.model.norm, self.model.head
        return timm_model

    def get_replacement_methods(self) -> list[tuple[nn.Module, str, Callable[..., Any]]]:
        return [(self.model, "forward", _forward_swin)]


ADAPTERS = {f"{vit.__name__}.VisionTransformer": ViTAdapter, f"{swin.__name__}.SwinTransformer": SwinAdapter}
