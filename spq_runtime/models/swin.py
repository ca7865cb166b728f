"""The family for timm's `SwinTransformer` (version 1)."""

import re
from typing import Any

from timm.layers import ClassifierHead, SelectAdaptivePool2d
from timm.layers.adaptive_avgmax_pool import FastAdaptiveAvgPool
from timm.models import FeatureListNet
from timm.models import swin_transformer as swin
from torch import Tensor, nn

from spq_runtime.models import adapter
from spq_runtime.models.adapter import FloatModel, Tensors, make_unsupported_error, read_linear, require_type
from spq_runtime.models.base import QuantizedModel
from spq_runtime.models.heads import IDENTITY, build_norm, is_noop, is_plain_linear, is_plain_norm
from spq_runtime.modules.replay import is_hooked_or_patched
from spq_runtime.specs.architecture import Architecture, FeatureSpec, HeadSpec, LayerSpec, MergeSpec, WindowSpec
from spq_runtime.utils.timm_compat import feature_take_indices


def _read_merge(module: nn.Module) -> tuple[LayerSpec, Tensors]:
    merge = require_type(module, "patch merging", swin.PatchMerging)
    norms, tensors = adapter.read_site_norms(merge_in=merge.norm)
    tensors |= adapter.name_linear_tensors(reduction=read_linear(merge.reduction))
    return MergeSpec(merge.dim, merge.out_dim, norms), tensors


def _read_block(module: nn.Module) -> tuple[LayerSpec, Tensors]:
    block = require_type(module, "a block", swin.SwinTransformerBlock)
    attn = require_type(block.attn, "attention", swin.WindowAttention)
    window = WindowSpec(tuple(block.window_size), tuple(block.shift_size))
    return adapter.read_block(block, adapter.read_qkv(attn), window=window)


def _is_plain_average_head(head: Any) -> bool:
    """Return whether `head` is timm's default with no hooks: average pooling followed by a linear layer."""
    if type(head) is not ClassifierHead or type(pooling := head.global_pool) is not SelectAdaptivePool2d:
        return False
    mean = pooling.pool
    return (
        type(mean) is FastAdaptiveAvgPool
        and mean.flatten
        and tuple(mean.dim) == (1, 2)
        and not any(map(is_hooked_or_patched, (head, pooling, mean)))
        and all(map(is_noop, (pooling.flatten, head.drop, head.flatten)))
        and is_plain_linear(head.fc)
    )


class SwinReader(adapter.Reader):
    body = ("patch_embed", "layers")

    @classmethod
    def is_in_body(cls, name: str) -> bool:
        return super().is_in_body(re.sub(r"^layers_\d+", "layers", name))  # features_only flattens the stages

    @classmethod
    def accepts(cls, model: nn.Module) -> bool:
        if type(model) is FeatureListNet:  # features_only keeps the stages and drops the model
            return type(getattr(model, "layers_0", None)) is swin.SwinTransformerStage
        return type(model) is swin.SwinTransformer

    @classmethod
    def read(cls, model: Any) -> FloatModel:
        spec, embedding = adapter.read_embedding(model.patch_embed, getattr(model.patch_embed, "norm", nn.Identity()))
        if type(model) is FeatureListNet:
            stages, head, head_tensors = list(model.values())[1:], HeadSpec(), {}
            features = FeatureSpec(
                tuple(sorted(index % len(model.feature_info) for index in model.feature_info.out_indices)),
                False,
                "NHWC",
            )
        else:
            stages, head, features = list(model.layers), cls.read_head(model), None
            head_tensors = {
                key: value for key, value in model.state_dict().items() if key.startswith(("norm.", "head."))
            }
        specs_and_tensors: list[tuple[LayerSpec, Tensors]] = []
        for stage in stages:
            if type(require_type(stage, "a stage", swin.SwinTransformerStage).downsample) is not nn.Identity:
                specs_and_tensors.append(_read_merge(stage.downsample))
            specs_and_tensors += map(_read_block, stage.blocks)
        specs, layers = zip(*specs_and_tensors, strict=True)
        architecture = Architecture(cls.family, spec, specs, head, features=features)
        return FloatModel(architecture, embedding, list(layers), head_tensors)

    @classmethod
    def read_head(cls, model: Any) -> HeadSpec:
        pooling: Any = getattr(model.head, "global_pool", None)
        pool: Any = pooling.pool_type.removeprefix("fast") if type(pooling) is SelectAdaptivePool2d else "avg"
        return HeadSpec(pool, adapter.read_class_count(model.head), adapter.read_known_norm(model.norm))


class QuantizedSwin(SwinReader, QuantizedModel, swin.SwinTransformer, family="swin"):
    output_fmt = "NHWC"

    def build_head(self, spec: HeadSpec) -> None:
        self.num_layers = len(self._architecture.stage_widths)
        self.norm = build_norm(spec.norm, self.num_features)
        self.head = ClassifierHead(self.num_features, spec.classes, spec.pool, input_fmt="NHWC")
        self.head_hidden_size = self.head.num_features

    def describe_stages(self) -> list[dict[str, Any]]:
        patch = self.patch_embed.spec.reduction
        return [
            {"module": f"layers.{index}", "num_chs": width, "reduction": patch << index}
            for index, width in enumerate(self._architecture.stage_widths)
        ]

    def readout(self, residual: Tensor, grid: tuple[int, int]) -> Tensor:
        return self.head(self.norm(residual.unflatten(1, grid)))

    def _get_stage_ends(self) -> list[int]:
        """Return the index of the last layer of each stage."""
        layers = self._architecture.layers
        return [index - 1 for index, spec in enumerate(layers) if spec.kind == "merge"] + [len(layers) - 1]

    def _compute_feature_maps(self, x: Tensor, stages: list[int], apply_norm: bool = False) -> list[Tensor]:
        """Return the NHWC outputs of `stages`. `apply_norm` applies the final norm to the model's last stage."""
        stage_ends = self._get_stage_ends()
        taps = [
            (stage_ends[stage], self.norm if apply_norm and stage == len(stage_ends) - 1 else None) for stage in stages
        ]
        outputs, grids = self._compute_features(x, taps), [self.patch_embed.spec.get_image_grid(*x.shape[-2:])]
        for _ in stage_ends[1:]:
            grids.append(MergeSpec.get_output_grid(grids[-1]))
        return [tokens.unflatten(1, grids[stage]) for stage, tokens in zip(stages, outputs, strict=True)]

    def forward(self, x: Tensor) -> Any:
        if (features := self._architecture.features) is not None:
            return self._compute_feature_maps(x, list(features.indices))
        head = self.head
        if not (_is_plain_average_head(head) and is_plain_norm(self.norm) and self._can_fuse_head()):
            return self.forward_head(self.forward_features(x))
        return self._compute_logits(x, "avg", 0, (self.norm, IDENTITY), [head.fc])

    def forward_features(self, x: Tensor) -> Tensor:
        return self._compute_feature_maps(x, [len(self._get_stage_ends()) - 1], apply_norm=True)[0]

    def forward_intermediates(
        self,
        x: Tensor,
        indices: int | list[int] | None = None,
        norm: bool = False,
        stop_early: bool = False,
        output_fmt: str = "NCHW",
        intermediates_only: bool = False,
    ) -> Any:
        if output_fmt != "NCHW":
            raise make_unsupported_error(f"output_fmt {output_fmt!r}, only 'NCHW'")
        final_index = len(self._get_stage_ends()) - 1
        stage_indices, last_index = feature_take_indices(final_index + 1, indices)
        stages = sorted({*stage_indices, last_index if stop_early or intermediates_only else final_index})
        outputs = self._compute_feature_maps(x, stages, apply_norm=norm)
        maps = [
            y.permute(0, 3, 1, 2).contiguous()
            for stage, y in zip(stages, outputs, strict=True)
            if stage in stage_indices
        ]
        if intermediates_only:
            return maps
        return self.norm(outputs[-1]) if stages[-1] == final_index and not norm else outputs[-1], maps

    def prune_intermediate_layers(
        self, indices: int | list[int] = 1, prune_norm: bool = False, prune_head: bool = True
    ) -> list[int]:
        stage_ends = self._get_stage_ends()
        stage_indices, last_index = feature_take_indices(len(stage_ends), indices)
        is_truncated = last_index < len(stage_ends) - 1
        self._truncate_layers(stage_ends[last_index] + 1)
        self.num_features = self._architecture.stage_widths[-1]
        if prune_norm or is_truncated:
            self.norm = nn.Identity()
        if prune_head or is_truncated:
            self.reset_classifier(0, "")
        return stage_indices
