"""The patch embedding, which maps images to the residual and to each image's robust range."""

import math
from dataclasses import dataclass
from typing import NoReturn

import torch
from timm.layers import resample_abs_pos_embed
from torch import Tensor, nn

import spq_kernels as ops
from spq_kernels.operands import IntPair, Pixels
from spq_kernels.reference.embedding import normalize_pixels
from spq_kernels.reference.rounding import compute_percentile_rank
from spq_runtime.config import Config
from spq_runtime.errors import DataError
from spq_runtime.modules.blocks import EncoderState
from spq_runtime.modules.internal import InternalModule
from spq_runtime.modules.replayable import Replayable
from spq_runtime.modules.stem import Stem
from spq_runtime.specs.architecture import EmbeddingSpec

RANGE_PERCENTILE = 99.9


def check_tensor(images: object) -> None:
    """Raise DataError unless `images` is a tensor."""
    if not isinstance(images, Tensor):
        raise DataError(f"the images are of type {type(images).__name__}; pass one tensor")


def check_images(spec: EmbeddingSpec, images: Tensor, pixels: Pixels | None = None) -> None:
    """Raise DataError unless the shape and dtype of `images` are valid for `spec`.

    uint8 images are valid only with `pixels`, their normalization.
    """
    if images.ndim != 4 or images.shape[1] != spec.channels:
        raise DataError(f"images must be [batch, {spec.channels}, height, width], not {list(images.shape)}")
    if pixels is None and images.dtype not in (torch.float32, torch.float16, torch.bfloat16, torch.float64):
        raise DataError(f"images are {images.dtype}; pass uint8 images, or normalized floating-point ones")
    height, width = images.shape[2:]
    if not spec.dynamic_size and (height, width) != spec.image_size:
        raise DataError(
            f"the model takes {spec.image_size[0]}x{spec.image_size[1]} images, not {height}x{width}; "
            "resize them, or quantize a model created with that img_size"
        )
    _, rows, columns = spec.get_stem_output_shape(height, width)
    has_partial_patch = (
        spec.dynamic_size and not spec.dynamic_padding and (rows % spec.patch[0] or columns % spec.patch[1])
    )
    if has_partial_patch or min(spec.get_patch_grid(rows, columns)) <= 0:
        raise DataError(f"{height}x{width} images are not whole {spec.patch[0]}x{spec.patch[1]} patches; resize them")


def crop_to_patches(spec: EmbeddingSpec, x: Tensor) -> tuple[Tensor, IntPair]:
    """Crop `x` [B, C, H, W] to whole patches, as a strided convolution does, and return it with the patch grid.

    `x` holds images or a stem's output. Floating-point values are multiplied by `spec.pixel_gain`.
    """
    grid = spec.get_patch_grid(*x.shape[2:])
    if spec.pixel_gain != 1 and x.is_floating_point():
        x = x.float() * spec.pixel_gain
    return x[:, :, : grid[0] * spec.patch[0], : grid[1] * spec.patch[1]], grid


def resample_positions(positions: Tensor, spec: EmbeddingSpec, grid: IntPair) -> Tensor:
    """Resample the position embedding `positions` [patches, width] from its stored grid to `grid`."""
    if grid == (stored_grid := spec.position_grid or spec.grid):
        return positions
    resampled = resample_abs_pos_embed(positions[None], list(grid), list(stored_grid), 0, antialias=spec.antialias)
    return resampled[0].contiguous()


def compute_percentile_extrema(tokens: Tensor) -> Tensor:
    """Return each image's upper and negated lower percentile of `tokens` [B, P, C], as the extrema of one patch."""
    values = tokens.flatten(1).float()
    count = compute_percentile_rank(values.shape[1], RANGE_PERCENTILE) + 1
    return torch.stack([values, -values], 1).topk(count).values[:, None, :, -1:]


@dataclass(frozen=True)
class FoldedTensorInfo:
    """The dtype and device of a timm parameter that has been folded into the encoder, and so has no values."""

    dtype: torch.dtype
    device: torch.device

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"this parameter is folded into the quantized encoder: it has dtype and device, not {name}"
        )


@dataclass(frozen=True)
class FoldedProjectionInfo:
    """The replacement of timm's `patch_embed.proj`."""

    weight: FoldedTensorInfo


class EncoderEmbedding(InternalModule, Replayable):
    def __init__(self, spec: EmbeddingSpec, config: Config) -> None:
        super().__init__()
        self.spec, self.chunks, self.statistic = spec, config.chunk_count, config.statistic
        # timm's names, for code that reads `model.patch_embed`.
        self.img_size, self.patch_size, self.grid_size = spec.image_size, spec.patch, spec.grid
        self.num_patches, self.strict_img_size = math.prod(spec.grid), not spec.dynamic_size
        self.dynamic_img_pad = spec.dynamic_padding
        self.model_dtype = torch.float32  # set by `QuantizedModel.patch_embed`

        half = torch.float16
        self.weight = nn.Buffer(torch.empty(spec.width, spec.patch_features, dtype=half))
        self.bias = nn.Buffer(torch.empty(spec.width))
        self.prefix = nn.Buffer(torch.empty(spec.prefix_tokens, spec.width, dtype=half))
        self.statistics = nn.Buffer(torch.empty(4))  # the robust range's mean, 1 / std and clamp bounds
        if spec.positions:
            self.positions = nn.Buffer(torch.empty(math.prod(spec.position_grid or spec.grid), spec.width, dtype=half))
        if spec.norm is not None:
            self.gain, self.shift = nn.Buffer(torch.empty(spec.width)), nn.Buffer(torch.empty(spec.width))
        if spec.stem:
            self.stem = Stem(spec.stem, (spec.channels, *spec.image_size))

    @property
    def proj(self) -> FoldedProjectionInfo:
        return FoldedProjectionInfo(FoldedTensorInfo(self.model_dtype, self.weight.device))

    def check_input(self, images: Tensor, pixels: Pixels | None) -> None:
        check_images(self.spec, images, pixels)
        if images.device != self.weight.device:
            raise DataError(f"the images are on {images.device} but the model is on {self.weight.device}; move one")

    def apply_stem(self, images: Tensor, pixels: Pixels | None) -> tuple[Tensor, Pixels | None]:
        """Return the arguments for `forward`, after running the stem if there is one.

        The stem runs outside the recording, which would copy each of its intermediate results.
        """
        if not self.spec.stem:
            return images, pixels
        self.check_input(images, pixels)
        images = images if pixels is None else normalize_pixels(images, pixels)
        features = self.stem(images.float() if images.is_cpu else images.half())
        layout = torch.channels_last if self.spec.patch == (1, 1) else torch.contiguous_format  # for wide loads
        return features.contiguous(memory_format=layout), None

    def forward(self, images: Tensor, pixels: Pixels | None = None, positions: Tensor | None = None) -> EncoderState:
        """Embed the result of `apply_stem`. `positions` are those for its grid, if the caller has them."""
        spec = self.spec
        if not spec.stem:
            self.check_input(images, pixels)
        images, grid = crop_to_patches(spec, images)
        if spec.positions and positions is None:
            positions = resample_positions(self.positions, spec, grid)
        if pixels is not None:
            pixels = Pixels(*[tuple([value * spec.pixel_gain for value in values]) for values in pixels])
        residual, extrema = ops.embed_patches(
            images, spec.patch, self.weight, self.bias, self.prefix, positions, pixels
        )
        if self.statistic == "percentile":  # a baseline for studies, so it has no kernel of its own
            tokens, _ = ops.embed_patches(images, spec.patch, self.weight, self.bias, self.prefix[:0], None, pixels)
            # The product is NaN for an image with a non-finite pixel.
            extrema = compute_percentile_extrema(tokens) + 0 * extrema.amax((1, 2, 3), keepdim=True)
        ranges = ops.robust_range(extrema, self.chunks, self.statistics)
        if spec.norm is not None:
            residual, _ = ops.norm(residual, ops.Norm(self.gain, self.shift, spec.norm.eps, spec.norm.centered))
        return EncoderState(residual, None, ranges, grid)
