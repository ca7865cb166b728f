"""The fake-quantized model: differentiable floating point, with a quantizer wherever the kernels have one."""

import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import accumulate, groupby
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spq_kernels import Activation, Norm, Windows
from spq_kernels.operands import LOG2_E, IntPair, cdiv
from spq_kernels.reference.attention import compute_logit_bias, dither_weights, merge_heads, split_heads
from spq_kernels.reference.embedding import compute_chunked_range, gather_patches
from spq_kernels.reference.linear import apply_activation, apply_hadamard, split_qkv
from spq_kernels.reference.normalization import merge_patches, normalize
from spq_runtime.calibration.fake_quantizers import FakeQuantizer, FakeQuantLinear
from spq_runtime.config import Config
from spq_runtime.data.image_lists import batch_images
from spq_runtime.models.adapter import FloatModel, Tensors
from spq_runtime.modules.blocks import build_window_bias, get_head_norm
from spq_runtime.modules.embedding import check_images, compute_percentile_extrema, crop_to_patches, resample_positions
from spq_runtime.modules.relative_position import build_relative_bias
from spq_runtime.modules.rotary import get_rotary_table
from spq_runtime.modules.stem import Stem
from spq_runtime.specs.architecture import QKV_SITES, Architecture, BlockSpec, EmbeddingSpec, LayerSpec, ResidualBasis
from spq_runtime.specs.rotation import make_residual_rotation
from spq_runtime.utils.torch_modes import use_bf16_autocast, use_exact_matmuls

_BATCH_ELEMENTS = {"cpu": 2**18, "cuda": 2**22}  # residual elements; a CPU batch should fit in the cache
_MIN_BATCH_TOKENS = 768  # with fewer tokens, reading the weight dominates a matmul's time


class Batch(NamedTuple):
    """The activations of a batch of images at one point in the model."""

    residual: Tensor  # [B, T, C]
    ranges: Tensor  # [B, 1]: each image's robust range, standardized
    grid: IntPair
    intermediate: Tensor | None = None  # the output of qkv or fc1, until proj or fc2 reads it

    def select(self, index: Tensor | slice) -> "Batch":
        return Batch(
            self.residual[index],
            self.ranges[index],
            self.grid,
            None if self.intermediate is None else self.intermediate[index],
        )


def concatenate_batches(batches: Iterable[Batch]) -> Batch:
    residuals, ranges, grids, intermediates = zip(*batches, strict=True)
    return Batch(
        torch.cat(residuals),
        torch.cat(ranges),
        grids[0],
        None if intermediates[0] is None else torch.cat(intermediates),
    )


def get_leading_batches(batches: list[Batch], image_count: int) -> list[Batch]:
    """Return the first `batches` that hold at most `image_count` images in total, but at least one batch."""
    totals = accumulate(len(batch.ranges) for batch in batches)
    return batches[: max(1, sum(total <= image_count for total in totals))]


def concatenate_padded(parts: list[Tensor]) -> Tensor:
    """Concatenate per-token values [B, T] of different token counts, with zeros after each image's last token."""
    token_count = max(part.shape[1] for part in parts)
    return torch.cat([F.pad(part, (0, token_count - part.shape[1])) for part in parts])


def _dither_weights(steps: Tensor) -> tuple[Tensor, Tensor]:
    levels, fine = dither_weights(steps.detach().clone())
    return levels, fine / 256


class FakeQuantEmbedding(nn.Module):
    """The stem and the patch embedding. `statistics` holds the robust range's mean, 1 / deviation, and clamp bounds."""

    weight: Tensor
    bias: Tensor
    prefix: Tensor
    positions: Tensor
    gain: Tensor
    shift: Tensor

    def __init__(self, spec: EmbeddingSpec, tensors: Tensors, config: Config) -> None:
        super().__init__()
        self.spec, self.chunks, self.statistic = spec, config.chunk_count, config.statistic
        self.statistics = nn.Buffer(torch.tensor([0.0, 1, 0, 0]))
        self.stem = Stem(spec.stem, (spec.channels, *spec.image_size))
        for name, tensor in tensors.items():
            owner, _, leaf = name.rpartition(".")
            self.get_submodule(owner).register_buffer(leaf, tensor.clone())

    def apply_stem(self, images: Tensor) -> Tensor:
        """Validate `images` and return the feature map from which patches are extracted."""
        check_images(self.spec, images)
        return self.stem(images.to(self.weight)) if self.spec.stem else images

    def project_patches(self, images: Tensor) -> tuple[Tensor, Tensor, IntPair]:
        """Return the patch tokens [B, patches, C] without position embeddings, the robust ranges [B], and the grid."""
        images, grid = crop_to_patches(self.spec, self.apply_stem(images))
        tokens = F.linear(gather_patches(images.to(self.weight), self.spec.patch), self.weight, self.bias)
        return tokens, self.compute_robust_range(tokens), grid

    def compute_robust_range(self, tokens: Tensor) -> Tensor:
        """Return each image's robust range [B] from `tokens` [B, patches, C]."""
        if self.statistic == "percentile":
            return compute_chunked_range(compute_percentile_extrema(tokens), 1)
        return compute_chunked_range(torch.stack([tokens.amax(-1), -tokens.amin(-1)], -1)[..., None], self.chunks)

    def fit_range_statistics(self, batches: Iterable[Tensor]) -> None:
        """Standardize the robust ranges of `batches`, and set the clamp bounds to their 1st and 99th percentiles."""
        raw_ranges = torch.cat([self.project_patches(images)[1] for images in batches])
        mean, deviation = raw_ranges.mean(), raw_ranges.std().clamp_min(1e-6)
        low, high = ((raw_ranges - mean) / deviation).quantile(raw_ranges.new_tensor([0.01, 0.99]))
        self.statistics.copy_(torch.stack([mean, 1 / deviation, low, high]))

    def forward(self, images: Tensor) -> Batch:
        spec, (mean, inverse_deviation, low, high) = self.spec, self.statistics
        tokens, raw_ranges, grid = self.project_patches(images)
        if spec.positions:
            tokens = tokens + resample_positions(self.positions, spec, grid)
        residual = torch.cat([self.prefix.expand(len(tokens), -1, -1), tokens], 1)
        if spec.norm is not None:
            residual = normalize(residual, Norm(self.gain, self.shift, spec.norm.eps, spec.norm.centered))
        return Batch(residual, ((raw_ranges - mean) * inverse_deviation).clamp(low, high)[:, None], grid)


class FakeQuantLayer(nn.Module):
    """A transformer block or a patch-merging layer, expressed as a sequence of linear layers.

    `get_linear_input` computes a linear layer's input, and `apply_linear_output` writes its output to the batch.
    `run_linear` does both, with the quantizer and the matmul between them.
    """

    logit_scale: Tensor
    bias_table: Tensor
    padding: Tensor
    head_gain: Tensor
    head_shift: Tensor
    hidden_gain: Tensor
    hidden_shift: Tensor

    def __init__(self, spec: LayerSpec, tensors: Tensors) -> None:
        super().__init__()
        self.spec = spec
        sites = {
            name: FakeQuantizer(spec.formats[name], width, spec.get_group_size(name) if spec.kind == "block" else 0)
            for name, width in spec.sites.items()
        }
        linears = {
            name: FakeQuantLinear(tensors[f"linears.{name}.weight"], tensors[f"linears.{name}.bias"])
            for name in spec.linears
        }
        self.sites = cast(dict[str, FakeQuantizer], nn.ModuleDict(sites))
        self.linears = cast(dict[str, FakeQuantLinear], nn.ModuleDict(linears))
        for name in spec.norms:
            sites[name].gain.copy_(tensors[f"sites.{name}.gain"])
            sites[name].shift.copy_(tensors[f"sites.{name}.shift"])
        for name, tensor in tensors.items():
            if "." not in name:
                self.register_buffer(name, tensor.clone())

    @property
    def block(self) -> BlockSpec:
        assert self.spec.kind == "block"
        return self.spec

    def get_input_site(self, linear: str) -> FakeQuantizer:
        return self.sites[self.spec.linears[linear].site]

    def get_linear_input(self, linear: str, batch: Batch) -> Tensor:
        """Return the input of the layer named `linear`, before quantization."""
        name, site = self.spec.linears[linear].site, self.get_input_site(linear)
        x, norm = self.get_pre_norm_input(name, batch), self.spec.norms.get(name)
        return x if norm is None else normalize(x, Norm(site.gain, site.shift, norm.eps, norm.centered, norm.padding))

    def get_pre_norm_input(self, name: str, batch: Batch) -> Tensor:
        """Return the input of site `name`, before its norm if it has one."""
        if name == "attn_out":
            return self._compute_attention(batch)
        if name != "hidden":
            return merge_patches(batch.residual, batch.grid) if name == "merge_in" else batch.residual
        assert batch.intermediate is not None
        site = self.sites[name]
        affine = (self.hidden_gain, self.hidden_shift) if name in self.spec.norms else (site.gain, site.shift)
        y = apply_activation(batch.intermediate, Activation(self.block.activation, *affine, self.block.gated))
        return apply_hadamard(y) if site.format.hadamard else y

    def apply_linear_output(self, linear: str, batch: Batch, y: Tensor) -> Batch:
        if self.spec.kind == "merge":
            return Batch(y, batch.ranges, self.spec.get_output_grid(batch.grid))
        if linear in ("qkv", "fc1"):
            return batch._replace(intermediate=y)
        return Batch(batch.residual + y, batch.ranges, batch.grid)

    def run_linear(self, linear: str, batch: Batch) -> Batch:
        x = self.get_input_site(linear)(self.get_linear_input(linear, batch), batch.ranges)
        return self.apply_linear_output(linear, batch, self.linears[linear](x))

    def forward(self, batch: Batch) -> Batch:
        for linear in self.linears:
            batch = self.run_linear(linear, batch)
        return batch

    def split_qkv(self, batch: Batch) -> dict[str, Tensor]:
        assert batch.intermediate is not None
        q, k, v = split_qkv(batch.intermediate, get_head_norm(self), get_rotary_table(self, batch.grid))
        return {"q": q, "k": k, "v": v}

    def compute_attention_inputs(self, batch: Batch) -> tuple[Tensor, Tensor, Tensor, Windows | None]:
        """Return quantized q (times the logit scale), k and v, each [B, windows, heads, tokens, D], and the windows."""
        window, windows, parts = self.block.window, None, []
        if window is not None:
            windows = Windows(batch.grid, window.size, window.shift, build_window_bias(self.bias_table, window.size))
        for name, x in self.split_qkv(batch).items():
            site, padding = self.sites[name], None
            if window is not None and (batch.grid[0] % window.size[0] or batch.grid[1] % window.size[1]):
                row = self.padding[QKV_SITES.index(name)].expand(len(x), 1, -1)
                padding = site.fake_quantize(row, batch.ranges) if site.active else row
            parts.append(split_heads(site(x, batch.ranges), self.block.heads, windows, padding))
        return parts[0] * self.logit_scale[:, None, None], parts[1], parts[2], windows

    def _compute_logit_bias(self, windows: Windows | None) -> Tensor | None:
        relative = self.block.relative_bias
        return compute_logit_bias(windows, None if relative is None else build_relative_bias(self.bias_table, relative))

    def compute_attention_weights(self, q: Tensor, k: Tensor, windows: Windows | None) -> Tensor:
        """Return the softmax site's input: probabilities, or weights relative to each row's maximum."""
        bias = self._compute_logit_bias(windows)
        logits = q @ k.mT if bias is None else q @ k.mT + bias
        if self.sites["softmax"].format.relative:
            return ((logits - logits.detach().amax(-1, keepdim=True)) * LOG2_E).clamp_min(-32).exp2()
        return logits.softmax(-1)

    def compute_weighted_values(self, weights: Tensor, v: Tensor, ranges: Tensor) -> Tensor:
        site = self.sites["softmax"]
        if site.active and site.format.dithered:
            steps = weights * (1 / site.static_scale)
            levels, fine = (steps + (rounded - steps).detach() for rounded in _dither_weights(steps))
            return levels @ v / fine.sum(-1, keepdim=True)
        weights = site(weights.flatten(1, -2), ranges).view(weights.shape)
        return weights @ v / weights.sum(-1, keepdim=True) if site.format.relative else weights @ v

    def _compute_attention(self, batch: Batch) -> Tensor:
        q, k, v, windows = self.compute_attention_inputs(batch)
        if self.sites["softmax"].active or windows is not None:
            return merge_heads(
                self.compute_weighted_values(self.compute_attention_weights(q, k, windows), v, batch.ranges), windows
            )
        with use_exact_matmuls():  # a CPU's fused attention is slower without
            y = F.scaled_dot_product_attention(q[:, 0], k[:, 0], v[:, 0], self._compute_logit_bias(None), scale=1.0)
        return merge_heads(y[:, None], None)


class FakeQuantModel(nn.Module):
    def __init__(self, model: FloatModel, config: Config, head: Any) -> None:
        """`head` is a quantized model; only its float modules after the last block are used."""
        super().__init__()
        self._architecture = model.architecture
        self._head = lambda: head  # a closure, so that deep copies of this model share the head
        self.bases = [ResidualBasis()] * len(model.architecture.stage_widths)
        self.embedding = FakeQuantEmbedding(model.architecture.embedding, model.embedding, config)
        self.layers = cast(
            list[FakeQuantLayer], nn.ModuleList(map(FakeQuantLayer, model.architecture.layers, model.layers))
        )
        self.inverse_basis = nn.Buffer(torch.eye(model.architecture.stage_widths[-1]))

    @property
    def architecture(self) -> Architecture:
        layers = tuple(
            replace(layer.spec, formats={name: site.format for name, site in layer.sites.items()})
            for layer in self.layers
        )
        return replace(self._architecture, embedding=self.embedding.spec, layers=layers, bases=tuple(self.bases))

    def set_bases(self, bases: list[ResidualBasis]) -> None:
        self.bases = bases
        self.inverse_basis.copy_(make_residual_rotation(len(self.inverse_basis), bases[-1]).T / bases[-1].gain)

    def split_images(self, images: Iterable[Tensor]) -> list[Tensor]:
        """Stack `images`, each [C, H, W], into batches that suit the model's device. Their order is preserved."""
        batches: list[Tensor] = []
        spec, max_elements = self.embedding.spec, _BATCH_ELEMENTS[self.embedding.weight.device.type]
        for shape, group in groupby(images, Tensor.size):
            token_count = spec.prefix_tokens + math.prod(spec.get_image_grid(*shape[1:]))
            batch_size = max(max_elements // (token_count * spec.width), cdiv(_MIN_BATCH_TOKENS, token_count))
            batches += batch_images(group, batch_size)
        return batches

    def run_layers(self, batch: Batch) -> Batch:
        for layer in self.layers:
            batch = layer(batch)
        return batch

    def run_layers_in_bf16(self, batch: Batch) -> Batch:
        """Run every layer under `use_bf16_autocast`, for a pass that yields gradients. The result is float32."""
        with use_bf16_autocast(batch.residual.device):
            batch = self.run_layers(batch)
        return batch._replace(residual=batch.residual.float())

    def restore_residual(self, batch: Batch) -> Tensor:
        """Return the residual in the float model's basis."""
        return batch.residual @ self.inverse_basis

    def apply_head(self, batch: Batch) -> Tensor:
        return self._head().readout(self.restore_residual(batch), batch.grid)

    def compute_features(self, batch: Batch) -> Tensor:
        """Apply the model's final norm to every token, or a LayerNorm without parameters if it has none."""
        tokens, head = self.restore_residual(batch), self._head()
        has_norm = self._architecture.head.norm is not None and hasattr(head, "norm")
        return head.norm(tokens) if has_norm else F.layer_norm(tokens, tokens.shape[-1:])

    def forward(self, images: Tensor) -> Tensor:
        return self.apply_head(self.run_layers(self.embedding(images)))
