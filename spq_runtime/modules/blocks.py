"""Transformer blocks and patch merging, implemented with the integer ops."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self, cast

import torch
import torch.nn.functional as F
from timm.models.swin_transformer import get_relative_position_index
from torch import Tensor, nn

import spq_kernels as ops
from spq_kernels import Activation, Codes, HeadNorm, RelativeBias, Softmax, Windows
from spq_kernels.operands import PACKED_CHANNEL_MULTIPLE, IntPair, round_up
from spq_kernels.runtime.program_cache import prefers_packed
from spq_runtime.config import Config
from spq_runtime.modules.quantized_layers import ActivationQuantizer, QuantizedLinear, update_buffer
from spq_runtime.modules.relative_position import build_relative_bias
from spq_runtime.modules.replayable import Replayable
from spq_runtime.modules.rotary import get_rotary_table
from spq_runtime.specs.architecture import QKV_SITES, BlockSpec, LayerSpec, MergeSpec, RelativeBiasSpec
from spq_runtime.specs.formats import get_weight_format
from spq_runtime.specs.stored_names import STORED_LINEARS

_BIAS_COLUMN_MULTIPLE = 32  # `Windows.bias` is padded to a multiple of this
_RELATIVE_BIAS_BUFFERS = tuple(f"relative_{name}" for name in RelativeBias._fields)


class EncoderState(NamedTuple):
    """The values that each layer passes to the next."""

    residual: Tensor  # fp16 [B, T, C]
    codes: Codes | None  # the next block's quantized input, if the previous kernel fused that norm
    ranges: Tensor  # fp32 [B, 1]: each image's standardized robust range
    grid: IntPair


def build_window_bias(table: Tensor, size: IntPair) -> Tensor:
    """Expand Swin's relative-position `table` [offsets, heads] to `Windows.bias` for windows of `size`."""
    bias = table[get_relative_position_index(*size, device=table.device)].permute(2, 0, 1)
    return F.pad(bias, (0, -math.prod(size) % _BIAS_COLUMN_MULTIPLE)).contiguous()


def get_head_norm(block: Any) -> HeadNorm | None:
    """Return the q/k norm operand of a quantized or fake-quantized block, or None if it has no q/k norms."""
    eps = block.spec.head_norm_eps
    return None if eps is None else HeadNorm(block.head_gain, block.head_shift, eps, block.spec.head_width)


class QuantizedLayer(nn.Module):
    """The base class of blocks and patch-merging layers. It holds their quantizers (`sites`) and linear layers."""

    def __init__(self, spec: LayerSpec, config: Config) -> None:
        super().__init__()
        self.spec, self.shapes = spec, spec.linears
        self.encoder_settings: object = None  # Only layers with equal settings can be chained.
        self.config = config
        sites = {name: ActivationQuantizer(spec, name, config.scales) for name in spec.sites}
        linears = {name: QuantizedLinear(shape) for name, shape in spec.linears.items()}
        self.sites = cast(dict[str, ActivationQuantizer], nn.ModuleDict(sites))
        self.add_module(STORED_LINEARS, nn.ModuleDict(linears))
        self.register_load_state_dict_post_hook(_update_buffers_after_load)

    @property
    def linears(self) -> dict[str, QuantizedLinear]:
        return getattr(self, STORED_LINEARS)

    def update_derived_buffers(self) -> None:
        """Recompute the non-persistent buffers from the stored tensors."""
        self.update_packing()  # `load_state_dict(assign=True)` may have changed the device
        for site in self.sites.values():
            site.update_derived_buffers()
        for name, linear in self.linears.items():
            linear.update_derived_buffers(self.sites[self.shapes[name].site])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """On a move to a device with int4 tensor cores, pack four-bit weights and mark their inputs as packed."""
        super()._apply(fn, recurse)
        self.update_packing()
        return self

    def update_packing(self) -> None:
        for name, linear in self.linears.items():
            shape, site = self.shapes[name], self.sites[self.shapes[name].site]
            bits = max(site.format.bits, get_weight_format(site.format, self.config).bits)
            fits_int4 = bits <= 4 and site.format.kind != "log" and site.percentile is None
            is_aligned = shape.in_features % PACKED_CHANNEL_MULTIPLE == site.group % PACKED_CHANNEL_MULTIPLE == 0
            site.packed = fits_int4 and is_aligned and prefers_packed(linear.codes.device)
            linear.set_packed(site.packed)

    def apply_formats(self, spec: LayerSpec) -> None:
        """Switch to the formats of `spec`, and zero the weight codes, which may be out of the new formats' range."""
        self.spec = spec
        for name, site in self.sites.items():
            site.set_format(spec, name)
        for linear in self.linears.values():
            linear.codes = torch.zeros_like(linear.codes)
        self.update_packing()

    def _normalize_and_quantize(self, name: str, x: Tensor, ranges: Tensor, merge: IntPair | None = None) -> Codes:
        site = self.sites[name]
        return site.make_codes(ranges, *ops.norm(x, site.get_norm(), site.get_fused_quantizer(ranges), merge))

    def _run_residual_op(
        self, op: Callable[..., Any], operands: tuple[Any, ...], ranges: Tensor, consumer: ActivationQuantizer | None
    ) -> tuple[Tensor, Codes | None]:
        """Run `op` and return the new residual, with its normalized codes for `consumer` unless that is None."""
        if consumer is None:
            return op(*operands)[0], None
        residual, values, min_scales = op(*operands, consumer.get_norm(), consumer.get_fused_quantizer(ranges))
        return residual, consumer.make_codes(ranges, values, min_scales)


def _update_buffers_after_load(layer: QuantizedLayer, _: Any) -> None:
    layer.update_derived_buffers()


class QuantizedMerge(QuantizedLayer, Replayable):
    def forward(
        self,
        state: EncoderState,
        consumer: ActivationQuantizer | None,
        query_count: int | None = None,
        rope: Tensor | None = None,
    ) -> EncoderState:
        x = self._normalize_and_quantize("merge_in", state.residual, state.ranges, merge=state.grid)
        residual, codes = self._run_residual_op(
            ops.linear_residual, (x, self.linears["reduction"].get_weight(), None), state.ranges, consumer
        )
        return EncoderState(residual, codes, state.ranges, MergeSpec.get_output_grid(state.grid))


class QuantizedBlock(QuantizedLayer, Replayable):
    spec: BlockSpec

    def __init__(self, spec: BlockSpec, config: Config, token_count: int) -> None:
        super().__init__(spec, config)
        self.logit_scale = nn.Buffer(torch.empty(spec.heads))
        if spec.rope_heads:
            self.rope = nn.Buffer(torch.empty(token_count, spec.rope_heads, spec.head_width, dtype=torch.float16))
        if spec.rotary is not None:
            self.rope_frequencies = nn.Buffer(torch.empty(2, spec.rope_heads, spec.head_width // 2))
        if spec.window is not None:
            offset_count, area = RelativeBiasSpec(spec.window.size, False).offset_count, math.prod(spec.window.size)
            self.padding = nn.Buffer(torch.empty(3, spec.heads * spec.head_width))  # qkv of a padded token
            self.bias_table = nn.Buffer(torch.empty(offset_count, spec.heads, dtype=torch.float16))
            bias = torch.empty(spec.heads, area, round_up(area, _BIAS_COLUMN_MULTIPLE), dtype=torch.float16)
            self.bias: Tensor = nn.Buffer(bias, persistent=False)
        if spec.relative_bias is not None:
            self.bias_table = nn.Buffer(torch.empty(spec.relative_bias.entry_count, spec.heads, dtype=torch.float16))
            relative_bias = build_relative_bias(self.bias_table, spec.relative_bias)
            for name, tensor in zip(_RELATIVE_BIAS_BUFFERS, relative_bias, strict=True):
                self.register_buffer(name, tensor, persistent=False)
        if spec.head_norm_eps is not None:
            self.head_gain, self.head_shift = (nn.Buffer(torch.empty(2, spec.sites["q"])) for _ in range(2))
        if "hidden" in spec.norms:  # applied before the norm, whose own gain and shift are the site's
            self.hidden_gain, self.hidden_shift = (nn.Buffer(torch.empty(spec.hidden_features)) for _ in range(2))

    def update_derived_buffers(self) -> None:
        super().update_derived_buffers()
        if self.spec.relative_bias is not None:
            relative_bias = build_relative_bias(self.bias_table, self.spec.relative_bias)
            for name, tensor in zip(_RELATIVE_BIAS_BUFFERS, relative_bias, strict=True):
                setattr(self, name, update_buffer(getattr(self, name), tensor))
        if self.spec.window is not None:
            self.bias = update_buffer(self.bias, build_window_bias(self.bias_table, self.spec.window.size))

    def forward(
        self,
        state: EncoderState,
        consumer: ActivationQuantizer | None,
        query_count: int | None = None,
        rope: Tensor | None = None,
    ) -> EncoderState:
        """Run the block on `state`.

        `consumer` is the next block's input quantizer, whose norm is fused into this block's last kernel. If
        `query_count` is given, only that many leading tokens are computed. `rope` is the block's rotary table for
        `state.grid`, if the caller has it.
        """
        residual, codes, ranges, grid = state
        x = self._normalize_and_quantize("attn_in", residual, ranges) if codes is None else codes
        x = self._run_attention(x, ranges, grid, query_count, get_rotary_table(self, grid) if rope is None else rope)
        residual, codes = self._run_residual_op(
            ops.linear_residual, (x, self.linears["proj"].get_weight(), residual), ranges, self.sites["mlp_in"]
        )
        assert codes is not None
        site, has_hidden_norm = self.sites["hidden"], "hidden" in self.spec.norms
        affine = (self.hidden_gain, self.hidden_shift) if has_hidden_norm else (site.gain, site.shift)
        activation = Activation(self.spec.activation, *affine, self.spec.gated, site.format.hadamard)
        fc1, fc2 = self.linears["fc1"].get_weight(), self.linears["fc2"].get_weight()
        hidden_quantizer = site.get_fused_quantizer(ranges)
        if hidden_quantizer is not None and not has_hidden_norm:
            residual, codes = self._run_residual_op(
                ops.mlp, (codes, fc1, activation, hidden_quantizer, fc2, residual), ranges, consumer
            )
        else:
            y = ops.linear_activation(codes, fc1, activation, None)
            x = self._normalize_and_quantize("hidden", y, ranges) if has_hidden_norm else site.make_codes(ranges, y)
            residual, codes = self._run_residual_op(ops.linear_residual, (x, fc2, residual), ranges, consumer)
        return EncoderState(residual, codes, ranges, grid)

    def _run_attention(
        self, x: Codes, ranges: Tensor, grid: IntPair, query_count: int | None, rope: Tensor | None
    ) -> Codes:
        sites = [self.sites[name] for name in QKV_SITES]
        is_global, is_fused = self.spec.window is None, sites[0].percentile is None
        quantizers: Any = tuple(site.get_quantizer(ranges) for site in sites) if is_fused else None
        outputs = ops.linear_qkv(
            x, self.linears["qkv"].get_weight(), quantizers, rope, is_global and is_fused, get_head_norm(self)
        )
        q, k = sites[0].make_codes(ranges, outputs[0]), sites[1].make_codes(ranges, outputs[1])
        v = sites[2].make_codes(ranges, outputs[2], channel_major=is_global)
        softmax_site, output_site = self.sites["softmax"], self.sites["attn_out"]
        bias = None
        if self.spec.relative_bias is not None:
            bias = RelativeBias(*[getattr(self, name) for name in _RELATIVE_BIAS_BUFFERS])
        softmax = Softmax(
            self.logit_scale,
            softmax_site.get_quantizer(ranges),
            softmax_site.format.relative,
            bias,
            softmax_site.format.dithered,
        )
        windows = self._build_windows(grid, ranges, k, v)
        if "attn_out" in self.spec.norms:  # Not fused: the norm spans all heads, but a program computes only one.
            return self._normalize_and_quantize(
                "attn_out", ops.attention(q, k, v, softmax, None, windows, query_count), ranges
            )
        return output_site.make_codes(
            ranges, ops.attention(q, k, v, softmax, output_site.get_fused_quantizer(ranges), windows, query_count)
        )

    def _build_windows(self, grid: IntPair, ranges: Tensor, k: Codes, v: Codes) -> Windows | None:
        window = self.spec.window
        if window is None:
            return None
        if grid[0] % window.size[0] == 0 and grid[1] % window.size[1] == 0:
            return Windows(grid, window.size, window.shift, self.bias)
        padding = []
        for name, row, codes in (("k", self.padding[1], k), ("v", self.padding[2], v)):
            quantizer = ops.Quantizer(codes.scale, *self.sites[name].get_quantizer(ranges)[1:])
            padding.append(ops.quantize(row.expand(ranges.shape[0], 1, -1), quantizer))
        return Windows(grid, window.size, window.shift, self.bias, *padding)
