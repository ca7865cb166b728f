"""Adapters for transformers' ViT, DeiT, DINOv2, DINOv3 and Swin, and for the vision towers of CLIP and SigLIP."""

import sys
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
import transformers
from timm.layers import to_2tuple
from torch import Tensor, nn
from transformers import activations

from spq_kernels.operands import ActivationName, IntPair
from spq_runtime.errors import DataError
from spq_runtime.libraries import transformers_forward as forwards
from spq_runtime.libraries.adapter import LibraryAdapter
from spq_runtime.libraries.conversion import BlockLayers, SwinStage, build_dinov3, build_swin, build_vit
from spq_runtime.models.adapter import make_unsupported_error, read_linear
from spq_runtime.utils.hooks import find_patched_methods, has_user_hooks

_ACTIVATION_NAMES: dict[type[nn.Module], ActivationName] = {
    activations.GELUActivation: "gelu",
    activations.GELUTanh: "gelu_tanh",
    activations.NewGELUActivation: "gelu_tanh",
    activations.FastGELUActivation: "gelu_tanh",
    activations.AccurateGELUActivation: "gelu_tanh",
    activations.QuickGELUActivation: "quick_gelu",
    activations.SiLUActivation: "silu",
    nn.SiLU: "silu",
}


def _get_member(module: Any, *names: str) -> Any:
    """Return the first member of `module` among `names`, or None. Each class has its own names."""
    return next((getattr(module, name) for name in names if hasattr(module, name)), None)


def _read_block(block: Any) -> BlockLayers:
    attn, mlp = _get_member(block, "attention", "self_attn"), block.mlp
    weight, bias = map(torch.cat, zip(*map(read_linear, (attn.q_proj, attn.k_proj, attn.v_proj)), strict=True))
    scale1, scale2 = (_get_member(_get_member(block, name), "lambda1") for name in ("layer_scale1", "layer_scale2"))
    return BlockLayers(
        len(attn.q_proj.weight) // attn.head_dim,
        _get_member(block, "layernorm_before", "norm1", "layer_norm1"),
        (weight, bias),
        read_linear(_get_member(attn, "o_proj", "out_proj"), scale1),
        _get_member(block, "layernorm_after", "norm2", "layer_norm2"),
        read_linear(_get_member(mlp, "fc1", "up_proj")),
        _ACTIVATION_NAMES[type(_get_member(mlp, "activation_fn", "act_fn"))],
        read_linear(_get_member(mlp, "fc2", "down_proj"), scale2),
        read_linear(mlp.gate_proj) if hasattr(mlp, "gate_proj") else None,
        _get_member(_get_member(attn, "relative_position_bias"), "relative_position_bias_table"),
    )


def _is_kernelized(module: nn.Module) -> bool:
    """Return whether `from_pretrained` may have patched `forward` with an equivalent kernel from the hub."""
    return hasattr(type(module), "kernel_layer_name")


class BackboneAdapter(LibraryAdapter):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.config, self.layout = model.config, forwards.LAYOUTS[model.config.model_type]
        self.body = self.layout.body
        module_name = type(model).__module__
        types = [value for value in vars(sys.modules[module_name]).values() if isinstance(value, type)]
        self.layer_types = [nn.Embedding, *_ACTIVATION_NAMES, *(x for x in types if x.__module__ == module_name)]

    def get_projection(self) -> nn.Conv2d:
        return next(module for module in self.backbone.embeddings.modules() if isinstance(module, nn.Conv2d))

    def get_input_shape(self) -> tuple[int, int, int]:
        return self.config.num_channels, *to_2tuple(self.config.image_size)

    def runs_user_code(self, module: nn.Module) -> bool:
        patched_methods = set(find_patched_methods(module)) - ({"forward"} if _is_kernelized(module) else set())
        return has_user_hooks(module) or bool(patched_methods)

    def check(self) -> None:
        forwards.check_options({}, self.config)
        if getattr(self.config, "use_absolute_embeddings", False):
            raise make_unsupported_error("a Swin with use_absolute_embeddings=True")
        super().check()

    def copy_model(self) -> Any:
        model, configs = super().copy_model(), dict[int, Any]()
        for module in model.modules():
            if _is_kernelized(module):
                vars(module).pop("forward", None)
            if "config" in vars(module):
                module.config = deepcopy(module.config, configs)
                module.config._attn_implementation = "eager"  # others may need a GPU
        return model

    def crop_images(self, images: Tensor) -> Tensor:
        return forwards.crop_images(self.config, images)

    def build_timm_model(self, image_size: IntPair) -> Any:
        backbone, blocks = self.backbone, self.backbone.get_submodule(self.layout.blocks)
        if self.config.model_type == "swin":
            stages = [SwinStage(list(map(_read_block, stage.blocks)), stage.downsample) for stage in blocks]
            window = to_2tuple(self.config.window_size)
            model = build_swin(self.get_projection(), backbone.embeddings.norm, image_size, window, stages)
        else:
            model = self._build_vit(image_size, list(map(_read_block, blocks)))
        model.norm = getattr(backbone, self.layout.norm)
        if getattr(backbone, "use_head", False):
            model.attn_pool, model.global_pool = backbone.head, "map"
        return model

    def _build_vit(self, image_size: IntPair, blocks: list[BlockLayers]) -> Any:
        embeddings, projection = self.backbone.embeddings, self.get_projection()

        def read_tokens(*names: str) -> Tensor:
            tokens = [getattr(embeddings, name).flatten() for name in names if hasattr(embeddings, name)]
            return torch.cat([torch.empty(0), *tokens]).view(-1, projection.out_channels)

        prefix = read_tokens("cls_token", "class_embedding", "distillation_token")
        registers = read_tokens("register_tokens")
        if self.config.model_type == "dinov3_vit":
            periods = 1 / self.backbone.rotary_emb.inv_freq
            return build_dinov3(projection, image_size, torch.cat([prefix, registers]), periods, blocks)
        table = _get_member(embeddings, "position_embeddings", "position_embedding")
        table = table.weight if isinstance(table, nn.Embedding) else table[0]
        grid = [side // patch for side, patch in zip(self.get_input_shape()[1:], projection.kernel_size, strict=True)]
        positions = table[len(prefix) :].unflatten(0, grid)
        prefix = torch.cat([prefix + table[: len(prefix)], registers])
        model = build_vit(projection, image_size, prefix, positions, blocks, self.layout.antialias)
        model.norm_pre = getattr(self.backbone, "pre_layrnorm", nn.Identity())
        return model

    def compute_paired_outputs(self, timm_model: Any, images: Tensor) -> tuple[Tensor, Tensor]:
        is_resized = self.layout.needs_interpolation_flag and images.shape[1:] != self.get_input_shape()
        expected = self.backbone(images, **{"interpolate_pos_encoding": True} if is_resized else {})[0]
        if self.config.model_type == "clip_vision_model":  # it normalizes only the pooled token
            expected = timm_model.norm(expected)
        return expected, timm_model.forward_features(self.crop_images(images)).flatten(1, -2)

    def get_replacement_methods(self) -> list[tuple[nn.Module, str, Callable[..., Any]]]:
        return [(self.backbone, "forward", forwards.forward_backbone)]


class ClassifierAdapter(BackboneAdapter):
    """A classifier with timm's kind of head, which can guide calibration and run on the kernels."""

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.backbone = model.base_model

    def check(self) -> None:
        self.check_type(self.model.base_model_prefix, self.backbone)
        super().check()

    def build_timm_model(self, image_size: IntPair) -> Any:
        model = super().build_timm_model(image_size)
        if self.config.model_type == "swin":
            model.head.fc = self.model.classifier
        else:
            model.head = self.model.classifier
        return model

    def get_replacement_methods(self) -> list[tuple[nn.Module, str, Callable[..., Any]]]:
        return [*super().get_replacement_methods(), (self.model, "forward", forwards.forward_classifier)]


def load_transform(model: Any, revision: str | None = None) -> Any:
    """Return the image processor of the repository or directory that `model` was loaded from, or None if there is none.

    Raises:
        DataError: The image processor cannot be loaded.
    """
    config = getattr(model, "config", None)
    if isinstance(config, transformers.TimmWrapperConfig):
        timm_config = getattr(config, "pretrained_cfg", None)
        return timm_config and transformers.TimmWrapperImageProcessor(timm_config)
    if not (source := getattr(config, "name_or_path", None)):
        return None
    try:
        return transformers.AutoImageProcessor.from_pretrained(source, revision=revision, trust_remote_code=False)
    except (OSError, ValueError) as error:
        cause = str(error).partition(". ")[0]
        raise DataError(
            f"cannot load the image processor of {source} ({cause}); save it there, or pass it as transform"
        ) from error


ADAPTERS = {
    f"transformers.models.{package}.modeling_{package}.{name}": (
        ClassifierAdapter if name.endswith("Classification") else BackboneAdapter
    )
    for package, names in {
        "vit": ("ViTModel", "ViTForImageClassification"),
        "deit": ("DeiTModel", "DeiTForImageClassification"),
        "swin": ("SwinModel", "SwinForImageClassification"),
        "dinov2": ("Dinov2Model",),
        "dinov2_with_registers": ("Dinov2WithRegistersModel",),
        "dinov3_vit": ("DINOv3ViTModel",),
        "clip": ("CLIPVisionModel",),
        "siglip": ("SiglipVisionModel",),
    }.items()
    for name in names
}
