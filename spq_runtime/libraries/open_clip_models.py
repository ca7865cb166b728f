"""The adapter for open_clip's own `VisionTransformer`."""

from collections.abc import Callable
from typing import Any

from open_clip import layers, transformer
from open_clip.transform import PreprocessCfg, image_transform_v2
from timm.layers import LayerNorm
from torch import Tensor, nn

from spq_kernels.operands import IntPair
from spq_runtime.libraries.adapter import LibraryAdapter, compute_logits, compute_tokens
from spq_runtime.libraries.conversion import BlockLayers, build_vit
from spq_runtime.models.adapter import read_activation, read_linear
from spq_runtime.models.heads import IDENTITY
from spq_runtime.utils.module_copy import copy_module


def _convert_norm(norm: Any) -> nn.Module:
    if type(norm) is nn.Identity:
        return norm
    converted = LayerNorm(norm.normalized_shape[0], norm.eps, device="meta")
    converted.weight, converted.bias = norm.weight, norm.bias
    return converted


def _read_block(block: Any) -> BlockLayers:
    attn, mlp = block.attn, block.mlp
    return BlockLayers(
        attn.num_heads,
        _convert_norm(block.ln_1),
        (attn.in_proj_weight, attn.in_proj_bias),
        read_linear(attn.out_proj, getattr(block.ls_1, "gamma", None)),
        _convert_norm(block.ln_2),
        read_linear(mlp.c_fc),
        "quick_gelu" if type(mlp.gelu) is layers.QuickGELU else read_activation(mlp.gelu),
        read_linear(mlp.c_proj, getattr(block.ls_2, "gamma", None)),
    )


def _pool_and_project(model: Any, tokens: Tensor) -> tuple[Tensor, Tensor]:
    pooled, tokens = model._pool(tokens)
    return pooled if model.proj is None else pooled @ model.proj, tokens


def _forward(model: Any, x: Tensor) -> Any:
    if model.pool_type == "tok" and model.attn_pool is None and not model.output_tokens:  # only the class token is read
        return _pool_and_project(model, compute_logits(model.quantized, x, IDENTITY, "token", IDENTITY)[:, None])[0]
    outputs = _pool_and_project(model, compute_tokens(model.quantized, x))
    return outputs if model.output_tokens else outputs[0]


def _forward_intermediates(
    model: Any,
    x: Tensor,
    indices: int | list[int] | None = None,
    stop_early: bool = False,
    normalize_intermediates: bool = False,
    intermediates_only: bool = False,
    output_fmt: str = "NCHW",
    output_extra_tokens: bool = False,
) -> dict[str, Any]:
    options = {"stop_early": stop_early, "intermediates_only": intermediates_only, "output_fmt": output_fmt}
    outputs = model.quantized.forward_intermediates(x, indices, output_extra_tokens, output_dict=True, **options)
    if normalize_intermediates and (model.attn_pool is None or model.attn_pool_contrastive is not None):
        for key in outputs.keys() - {"image_features"}:
            axis = 1 if key == "image_intermediates" and output_fmt == "NCHW" else -1
            outputs[key] = [model.ln_post(y.movedim(axis, -1)).movedim(-1, axis).contiguous() for y in outputs[key]]
    if not intermediates_only:
        outputs["image_features"] = _pool_and_project(model, outputs["image_features"])[0]
    return outputs


class _Pooling(nn.Module):
    """The modules of `model` that follow its last block, as timm's `attn_pool`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = copy_module(model)
        ViTAdapter(self.model).remove_body()

    def forward(self, tokens: Tensor) -> Tensor:
        return _pool_and_project(self.model, tokens)[0]


class ViTAdapter(LibraryAdapter):
    body = ("conv1", "class_embedding", "positional_embedding", "patch_dropout", "ln_pre", "transformer")
    layer_types = (
        *(transformer.Transformer, transformer.ResidualAttentionBlock, transformer.Attention, transformer.PatchDropout),
        *(layers.LayerNorm, layers.LayerNormFp32, layers.LayerScale, layers.QuickGELU, nn.GELU),
    )

    def get_input_shape(self) -> tuple[int, int, int]:
        return self.model.conv1.in_channels, *self.model.image_size

    def build_timm_model(self, image_size: IntPair) -> Any:
        model, positions = self.model, self.model.positional_embedding
        prefix, blocks = model.class_embedding + positions[:1], list(map(_read_block, model.transformer.resblocks))
        timm_model = build_vit(model.conv1, image_size, prefix, positions[1:].unflatten(0, model.grid_size), blocks)
        timm_model.norm_pre = _convert_norm(model.ln_pre)
        timm_model.attn_pool, timm_model.global_pool = _Pooling(model), "map"
        return timm_model

    def compute_paired_outputs(self, timm_model: Any, images: Tensor) -> tuple[Tensor, Tensor]:
        outputs = self.model(images)
        return outputs[0] if self.model.output_tokens else outputs, timm_model(images)

    def get_replacement_methods(self) -> list[tuple[nn.Module, str, Callable[..., Any]]]:
        return [(self.model, "forward", _forward), (self.model, "forward_intermediates", _forward_intermediates)]


def load_transform(model: nn.Module) -> Callable[..., Any] | None:
    """Return the evaluation transform that `open_clip.create_model` recorded in `model`, if any."""
    config = getattr(getattr(model, "visual", model), "preprocess_cfg", None)
    return image_transform_v2(PreprocessCfg(**config), is_train=False) if config else None


ADAPTERS = {f"{transformer.__name__}.VisionTransformer": ViTAdapter}
