"""Specs of a convolutional stem: a sequence of units, each with a main branch and an optional shortcut."""

from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from spq_kernels.operands import cdiv

KernelExtent = Annotated[int, Field(ge=1, le=64)]
Padding = Annotated[int, Field(ge=0, le=64)]
FeatureShape = tuple[int, int, int]  # channels, height, width


@dataclass(frozen=True)
class StemLayerSpec:
    """One layer of a stem. Batch norms and weight standardization are folded into the convolutions."""

    kind: Literal["conv", "max_pool", "avg_pool", "group_norm", "relu", "gelu", "silu"]
    channels: Annotated[int, Field(ge=0, le=2**13)] = 0  # a convolution's output channels; otherwise 0
    kernel: tuple[KernelExtent, KernelExtent] = (1, 1)
    stride: tuple[KernelExtent, KernelExtent] = (1, 1)
    padding: tuple[Padding, Padding] | Literal["same"] = (0, 0)  # "same" as in TensorFlow; avg_pool has none
    groups: Annotated[int, Field(ge=1, le=2**13)] = 1
    eps: Annotated[float, Field(ge=0, le=1)] = 0.0

    def compute_output_shape(self, shape: FeatureShape) -> FeatureShape:
        if shape[0] % self.groups or self.channels % self.groups or (self.kind == "conv") != (self.channels > 0):
            raise ValueError(
                f"inconsistent {self.kind} in the stem: groups must divide the input and output channels, and only a "
                f"conv has channels > 0; got groups={self.groups}, channels={self.channels}, input channels={shape[0]}"
            )
        pointwise = self.kind not in ("conv", "max_pool", "avg_pool")
        if pointwise and (self.kernel, self.stride, self.padding) != ((1, 1), (1, 1), (0, 0)):
            raise ValueError(
                f"inconsistent {self.kind} in the stem: a pointwise layer needs kernel=(1, 1), stride=(1, 1) and "
                f"padding=(0, 0); got kernel={self.kernel}, stride={self.stride}, padding={self.padding}"
            )
        return self.channels or shape[0], self._compute_output_size(shape[1], 0), self._compute_output_size(shape[2], 1)

    def _compute_output_size(self, size: int, axis: int) -> int:
        if self.padding == "same" or self.kind == "avg_pool":  # avg_pool keeps a partial window at the edge
            return cdiv(size, self.stride[axis])
        return (size + 2 * self.padding[axis] - self.kernel[axis]) // self.stride[axis] + 1


StemLayers = Annotated[tuple[StemLayerSpec, ...], Field(max_length=64)]


@dataclass(frozen=True)
class StemUnitSpec:
    main: StemLayers
    shortcut: StemLayers | None = None  # added to the output of `main`; () is the identity, None is no shortcut


def _compute_branch_shape(layers: tuple[StemLayerSpec, ...], shape: FeatureShape) -> FeatureShape:
    for layer in layers:
        shape = layer.compute_output_shape(shape)
    return shape


def compute_stem_shape(stem: tuple[StemUnitSpec, ...], shape: FeatureShape) -> FeatureShape:
    """Return the output shape of `stem` for an input of `shape`. Raise ValueError if its layers are inconsistent."""
    for unit in stem:
        input_shape, shape = shape, _compute_branch_shape(unit.main, shape)
        if unit.shortcut is not None and (shortcut_shape := _compute_branch_shape(unit.shortcut, input_shape)) != shape:
            raise ValueError(
                f"inconsistent shortcut in the stem: its output shape must be {shape}, got {shortcut_shape}"
            )
    return shape
