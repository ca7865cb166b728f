"""The ViT and DeiT families: timm's `VisionTransformer` and `VisionTransformerDistilled`."""

from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

import torch
from timm.layers import Attention, AttentionFlex, AttentionPoolLatent, AttentionPoolPrr, LayerScale, Mlp
from timm.models.deit import VisionTransformerDistilled
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn

from spq_runtime.models import adapter
from spq_runtime.models.adapter import (
    FloatModel,
    Tensors,
    make_unsupported_error,
    read_known_norm,
    require_noop_modules,
    require_type,
    unwrap_model,
)
from spq_runtime.models.base import QuantizedModel
from spq_runtime.models.heads import IDENTITY, build_norm, is_noop, is_plain_linear, is_plain_norm
from spq_runtime.modules.encoder import QuantizedLayerList
from spq_runtime.specs.architecture import Architecture, AttentionPoolSpec, BlockSpec, FeatureSpec, HeadSpec
from spq_runtime.utils.timm_compat import feature_take_indices

_HEAD_KEY_PREFIXES = ("norm.", "attn_pool.", "fc_norm.", "head.", "head_dist.")


def read_layer_scales(block: Any) -> tuple[Tensor | None, Tensor | None]:
    """Return the LayerScale vectors [width] of the attention and MLP branches, or None for an identity."""
    first, second = (require_type(module, "LayerScale", LayerScale, nn.Identity) for module in (block.ls1, block.ls2))
    return getattr(first, "gamma", None), getattr(second, "gamma", None)


def _read_attention_pool(pool: Any) -> AttentionPoolSpec | None:
    if type(pool) is not AttentionPoolLatent or type(pool.mlp) is not Mlp:
        return None
    norm = read_known_norm(pool.norm)
    if norm is None or type(pool.mlp.act) not in adapter.ACTIVATION_NAMES:
        return None
    return AttentionPoolSpec(pool.num_heads, pool.mlp.fc1.out_features, adapter.read_activation(pool.mlp.act), norm)


def _reject_masks(attn_mask: Tensor | None, is_causal: bool) -> None:
    if attn_mask is not None or is_causal:
        raise make_unsupported_error("attn_mask or is_causal")


class ViTReader(adapter.Reader):
    float_type: ClassVar[type[nn.Module]] = VisionTransformer

    @classmethod
    def accepts(cls, model: nn.Module) -> bool:
        return type(unwrap_model(model)) is cls.float_type

    @classmethod
    def read(cls, model: Any) -> FloatModel:
        vit = unwrap_model(model)
        require_noop_modules(vit, "pos_drop", "patch_drop")
        positions = getattr(vit, "pos_embed", None) is not None
        spec, embedding = adapter.read_embedding(
            vit.patch_embed, getattr(vit, "norm_pre", IDENTITY), positions=positions
        )
        require_noop_modules(vit.patch_embed, "norm")
        tokens = [getattr(vit, name, None) for name in ("cls_token", "dist_token", "reg_token")]
        prefix = torch.cat([embedding["prefix"]] + [token[0] for token in tokens if token is not None])
        if spec.positions:
            positioned_count = 0 if getattr(vit, "no_embed_class", False) else len(prefix)
            prefix = prefix + vit.pos_embed[0, :positioned_count] if positioned_count else prefix
            embedding["positions"] = vit.pos_embed[0, positioned_count:]
        specs, layers = zip(*cls.read_blocks(vit), strict=True)
        has_fixed_grid = any(block.relative_bias or (block.rope_heads and not block.rotary) for block in specs)
        spec = replace(spec, prefix_tokens=len(prefix), dynamic_size=spec.dynamic_size and not has_fixed_grid)
        features = None
        if model is not vit:
            indices, _ = feature_take_indices(len(specs), model.out_indices)
            features = FeatureSpec(tuple(indices), model.norm, model.output_fmt.value)
        architecture = Architecture(cls.family, spec, specs, cls.read_head(vit), features=features)
        head = {name: tensor for name, tensor in vit.state_dict().items() if name.startswith(_HEAD_KEY_PREFIXES)}
        return FloatModel(architecture, embedding | {"prefix": prefix}, list(layers), head)

    @classmethod
    def read_blocks(cls, vit: Any) -> list[tuple[BlockSpec, Tensors]]:
        """Return the spec and tensors of each block of the float model `vit`, in order."""
        blocks = []
        for block in require_type(vit.blocks, "the blocks", nn.Sequential):
            attn = require_type(require_type(block, "a block", Block).attn, "attention", Attention, AttentionFlex)
            blocks.append(adapter.read_block(block, adapter.read_qkv(attn), read_layer_scales(block)))
        return blocks

    @classmethod
    def read_head(cls, model: Any) -> HeadSpec:
        pool = getattr(model, "attn_pool", None)
        return HeadSpec(
            pool=model.global_pool,
            classes=adapter.read_class_count(model.head),
            norm=read_known_norm(model.norm),
            fc_norm=read_known_norm(model.fc_norm),
            pool_include_prefix=getattr(model, "pool_include_prefix", pool is not None),
            class_token=model.has_class_token if hasattr(model, "has_class_token") else model.cls_token is not None,
            attention_pool=_read_attention_pool(pool),
        )


class QuantizedViT(ViTReader, QuantizedModel, VisionTransformer, family="vit"):
    head_names: tuple[str, ...] = ("head",)  # with token pooling, head i reads token i

    def build_head(self, spec: HeadSpec) -> None:
        width, is_distilled = self.embed_dim, len(self.head_names) > 1
        if len(self._architecture.bases) > 1 or (is_distilled and spec.pool not in ("", "token")):
            raise make_unsupported_error("a ViT with patch merging, or a distilled one without token pooling")
        self.num_prefix_tokens = self._architecture.embedding.prefix_tokens
        self.has_class_token, self.pool_include_prefix = spec.class_token, spec.pool_include_prefix
        self.num_reg_tokens = self.num_prefix_tokens - spec.class_token * len(self.head_names)
        self.norm, self.fc_norm = build_norm(spec.norm, width), build_norm(spec.fc_norm, width)
        self.head_drop = nn.Identity()
        self.attn_pool: nn.Module | None = None
        if spec.pool == "prr":
            first = self._architecture.layers[0]
            assert first.kind == "block"
            self.attn_pool = AttentionPoolPrr(width, first.heads, "token" if spec.class_token else "avg")
        elif (pool := spec.attention_pool) is not None:
            self.attn_pool = AttentionPoolLatent(
                width,
                num_heads=pool.heads,
                mlp_ratio=(pool.hidden_features + 0.5) / width,  # timm truncates width * mlp_ratio
                norm_layer=lambda width, **_: build_norm(pool.norm, width),
                act_layer=partial(
                    next(
                        activation_type
                        for activation_type, name in adapter.ACTIVATION_NAMES.items()
                        if name == pool.activation
                    )
                ),
            )
        for name in self.head_names:
            setattr(self, name, nn.Linear(width, spec.classes) if spec.classes else nn.Identity())

    def describe_stages(self) -> list[dict[str, Any]]:
        stage = {"num_chs": self.embed_dim, "reduction": self.patch_embed.spec.reduction}
        return [{"module": f"blocks.{index}", **stage} for index in range(len(self.blocks))]

    @property
    def blocks(self) -> nn.ModuleList:
        return self.encoder.layers

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "blocks":
            first_block = self.blocks[:1]  # `QuantizedLayerList` compares new blocks with its first
            self.encoder.layers = QuantizedLayerList([*first_block, *value])[len(first_block) :]
        else:
            super().__setattr__(name, value)

    def readout(self, residual: Tensor, grid: tuple[int, int]) -> Tensor:
        return self.forward_head(self.norm(residual))

    def forward(self, x: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False) -> Any:
        _reject_masks(attn_mask, is_causal)
        if (features := self._architecture.features) is not None:
            layout, indices = features.layout, list(features.indices)
            return self.forward_intermediates(
                x, indices, norm=features.norm, output_fmt=layout, intermediates_only=True
            )
        modules: Any = self._modules  # `nn.Module.__getattr__` takes a microsecond per access
        heads = [modules[name] for name in self.head_names]
        norms = modules["norm"], modules["fc_norm"] if len(heads) == 1 else IDENTITY  # as in timm
        if len(heads) > 1:
            can_fuse_pooling = self.global_pool == "token" and all(type(head) is nn.Linear for head in heads)
            can_fuse_pooling = can_fuse_pooling and len({head.bias is None for head in heads}) == 1
        else:
            can_fuse_pooling = self.global_pool in ("token", "avg") and modules.get("attn_pool") is None
        has_plain_modules = (
            all(map(is_plain_norm, norms)) and all(map(is_plain_linear, heads)) and is_noop(modules["head_drop"])
        )
        if not (can_fuse_pooling and has_plain_modules and self._can_fuse_head()):
            return self.forward_head(self.forward_features(x))
        return self._compute_logits(
            x, self.global_pool, 0 if self.pool_include_prefix else self.num_prefix_tokens, norms, heads
        )

    def forward_features(self, x: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False) -> Tensor:
        _reject_masks(attn_mask, is_causal)
        return self._compute_features(x, [(len(self.blocks) - 1, self.norm)])[0]

    def forward_intermediates(
        self,
        x: Tensor,
        indices: int | list[int] | None = None,
        return_prefix_tokens: bool = False,
        norm: bool = False,
        stop_early: bool = False,
        output_fmt: str = "NCHW",
        intermediates_only: bool = False,
        output_dict: bool = False,
        attn_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Any:
        _reject_masks(attn_mask, is_causal)
        if output_fmt not in ("NCHW", "NLC"):
            raise make_unsupported_error(f"output_fmt {output_fmt!r}, only 'NCHW' and 'NLC'")
        layer_indices, last_index = feature_take_indices(len(self.blocks), indices)
        taps = [(layer, self.norm if norm else None) for layer in sorted(set(layer_indices))]
        if not intermediates_only:
            taps.append((last_index if stop_early else len(self.blocks) - 1, self.norm))
        outputs = self._compute_features(x, taps)
        final = None if intermediates_only else outputs.pop()
        prefixes = [output[:, : self.num_prefix_tokens] for output in outputs]
        maps: list[Any] = [output[:, self.num_prefix_tokens :] for output in outputs]
        if output_fmt == "NCHW":
            grid = self.patch_embed.spec.get_image_grid(*x.shape[2:])
            maps = [tokens.unflatten(1, grid).permute(0, 3, 1, 2).contiguous() for tokens in maps]
        with_prefixes = return_prefix_tokens and self.num_prefix_tokens > 0
        if output_dict:
            optional_outputs = {
                "image_intermediates_prefix": prefixes if with_prefixes else None,
                "image_features": final,
            }
            return {"image_intermediates": maps} | {
                key: value for key, value in optional_outputs.items() if value is not None
            }
        maps = list(zip(maps, prefixes, strict=True)) if with_prefixes else maps
        return maps if intermediates_only else (final, maps)

    def prune_intermediate_layers(
        self, indices: int | list[int] = 1, prune_norm: bool = False, prune_head: bool = True
    ) -> list[int]:
        layer_indices, last_index = feature_take_indices(len(self.blocks), indices)
        self._truncate_layers(last_index + 1)
        if prune_norm:
            self.norm = nn.Identity()
        if prune_head:
            self.fc_norm = nn.Identity()
            self.reset_classifier(0, "")
        return layer_indices


class QuantizedDistilledViT(QuantizedViT, VisionTransformerDistilled, family="deit_distilled"):
    float_type = VisionTransformerDistilled
    head_names = ("head", "head_dist")
    distilled_training = False
