"""The convolutional stem of a hybrid model. It is not quantized, and runs in PyTorch."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from timm.layers import pad_same
from torch import Tensor, nn

from spq_runtime.modules.replayable import Replayable
from spq_runtime.specs.stems import FeatureShape, StemLayerSpec, StemUnitSpec, compute_stem_shape

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"relu": F.relu, "gelu": F.gelu, "silu": F.silu}


class StemLayer(nn.Module, Replayable):
    def __init__(self, spec: StemLayerSpec, channels: int) -> None:
        super().__init__()
        self.spec = spec
        if spec.kind in ("conv", "group_norm"):
            shape = (spec.channels, channels // spec.groups, *spec.kernel) if spec.kind == "conv" else (channels,)
            self.weight = nn.Buffer(torch.empty(shape, dtype=torch.float16))
            self.bias = nn.Buffer(torch.empty(shape[0], dtype=torch.float16))

    def forward(self, x: Tensor) -> Tensor:
        spec = self.spec
        if spec.kind in _ACTIVATIONS:
            return _ACTIVATIONS[spec.kind](x)
        if spec.kind == "group_norm":
            return torch.group_norm(x, spec.groups, self.weight.to(x.dtype), self.bias.to(x.dtype), spec.eps)
        if spec.kind == "avg_pool":
            return F.avg_pool2d(x, spec.stride, ceil_mode=True)
        padding = (0, 0) if spec.padding == "same" else spec.padding
        if spec.padding == "same":
            x = pad_same(x, list(spec.kernel), list(spec.stride), value=0 if spec.kind == "conv" else -math.inf)
        if spec.kind == "max_pool":
            return F.max_pool2d(x, spec.kernel, spec.stride, padding)
        return F.conv2d(x, self.weight.to(x.dtype), self.bias.to(x.dtype), spec.stride, padding, 1, spec.groups)


class StemBranch(nn.Sequential, Replayable):
    def __init__(self, layer_specs: tuple[StemLayerSpec, ...], shape: FeatureShape) -> None:
        super().__init__()
        for layer_spec in layer_specs:
            self.append(StemLayer(layer_spec, shape[0]))
            shape = layer_spec.compute_output_shape(shape)


class StemUnit(nn.Module, Replayable):
    def __init__(self, spec: StemUnitSpec, shape: FeatureShape) -> None:
        super().__init__()
        self.main = StemBranch(spec.main, shape)
        self.shortcut = None if spec.shortcut is None else StemBranch(spec.shortcut, shape)

    def forward(self, x: Tensor) -> Tensor:
        return self.main(x) if self.shortcut is None else self.main(x) + self.shortcut(x)


class Stem(nn.ModuleList, Replayable):
    """A sequence of stem units. `shape` is the (channels, height, width) of the input."""

    def __init__(self, units: tuple[StemUnitSpec, ...], shape: FeatureShape) -> None:
        super().__init__(StemUnit(unit, compute_stem_shape(units[:index], shape)) for index, unit in enumerate(units))
        # Tensor cores convolve NHWC, but CUDA's group norm reads NCHW.
        has_group_norm = any(layer_spec.kind == "group_norm" for unit in units for layer_spec in unit.main)
        self.layout = torch.contiguous_format if has_group_norm else torch.channels_last

    def forward(self, images: Tensor) -> Tensor:
        """Map `images` [B, C, H, W] to feature maps, computing in the dtype of `images` even under autocast."""
        x = images.contiguous(memory_format=self.layout)
        with torch.autocast("cuda" if images.is_cuda else "cpu", enabled=False):
            for unit in self:
                x = unit(x)
        return x
