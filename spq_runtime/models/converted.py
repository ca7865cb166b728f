"""The family for ViTs that were converted from another library, which may resample positions differently from timm."""

from dataclasses import replace
from typing import Any

import torch
from timm.layers import resample_abs_pos_embed
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor

from spq_runtime.models.adapter import FloatModel
from spq_runtime.models.vit import QuantizedViT


class ConvertedViT(VisionTransformer):
    """A ViT whose `pos_embed` covers `position_grid`, whatever its image size. Prefix tokens have no positions."""

    position_grid: tuple[int, int]
    antialias: bool

    def _pos_embed(self, x: Tensor) -> Tensor:
        grid = list(x.shape[1:3] if self.dynamic_img_size else self.position_grid)
        positions = resample_abs_pos_embed(self.pos_embed, grid, list(self.position_grid), 0, antialias=self.antialias)
        prefix = [token.expand(len(x), -1, -1) for token in (self.cls_token, self.reg_token) if token is not None]
        return torch.cat([*prefix, x.flatten(1, -2) + positions], 1)


class QuantizedConvertedViT(QuantizedViT, family="vit_converted"):
    float_type = ConvertedViT

    @classmethod
    def read(cls, model: Any) -> FloatModel:
        source = super().read(model)
        embedding = source.architecture.embedding
        position_grid = None if model.position_grid == embedding.grid else model.position_grid
        embedding = replace(embedding, position_grid=position_grid, antialias=model.antialias)
        return replace(source, architecture=replace(source.architecture, embedding=embedding))
