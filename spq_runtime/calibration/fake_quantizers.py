"""Fake quantizers, which reproduce the kernels' rounding in floating point with straight-through gradients."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spq_kernels import Levels, Quantizer, Scale
from spq_kernels.reference.rounding import compute_min_scale, evaluate_scale, round_to_levels
from spq_runtime.specs.architecture import QuantizerSpec

MIN_CONSTANT_TERM = 1 / 64  # training keeps a scale above this multiple of its initial value


class _StraightThroughRound(torch.autograd.Function):
    """Rounds `x` to multiples of `scale`. One backward pass computes both gradients, as in LSQ."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, scale: Tensor, quantizer: Quantizer, zero_point: int, drop_mask: Tensor | None
    ) -> Tensor:
        steps = x * (1 / scale)
        if not any(ctx.needs_input_grad):
            return round_to_levels(steps, quantizer).mul_(scale)
        rounded = round_to_levels(steps.clone(), quantizer)
        if drop_mask is not None:  # QDrop: where the mask is 1 the value is not quantized, and counts as unclipped
            rounded.lerp_(steps, drop_mask)
        ctx.save_for_backward(steps, rounded, drop_mask)
        low, high = (-128, 127) if quantizer.group else quantizer.bounds
        ctx.limits = low - zero_point - 0.5, high - zero_point + 0.5
        ctx.scale_shape = scale.shape
        return rounded * scale

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None, None, None]:
        steps, rounded, drop_mask = ctx.saved_tensors
        input_gradient = torch.ops.aten.hardtanh_backward(gradient, steps, *ctx.limits)
        if drop_mask is not None:
            input_gradient.lerp_(gradient, drop_mask)
        if not ctx.needs_input_grad[1]:
            return input_gradient, None, None, None, None
        scale_gradient = (gradient * rounded).addcmul_(input_gradient, steps, value=-1).sum_to_size(ctx.scale_shape)
        return input_gradient, scale_gradient, None, None, None


def round_to_grid(steps: Tensor, low: Tensor) -> Tensor:
    """Round `steps` to the unit-spaced grid that contains `low`, which is an integer or a half-integer."""
    return (steps - low).round_().add_(low)


class _SwitchableQuantizer(nn.Module):
    """Stores the state that Python branches on as host values, because reading a tensor synchronizes with the GPU."""

    active = False
    host_zero_point = 0  # used only by activation quantizers

    def get_extra_state(self) -> Tensor:
        return torch.tensor([self.active, self.host_zero_point])

    def set_extra_state(self, state: Tensor) -> None:
        self.active, self.host_zero_point = bool(state[0]), int(state[1])


class FakeQuantizer(_SwitchableQuantizer):
    """The quantizer of one activation site. It is the identity until `active` is set."""

    gain: Tensor
    shift: Tensor

    def __init__(self, format: QuantizerSpec, channels: int, group_size: int) -> None:
        super().__init__()
        # `apply_hidden_hadamard` sets `hadamard` when it transforms the weight.
        self.format, self.group_size = replace(format, hadamard=False), group_size
        self.has_scale = True  # False if the method fixes the levels, so that no scale is trained or predicted
        self.scale_is_fixed = False  # True if a transform has set the scale, so that the search is skipped
        self.applies_trend = True  # False under `suspend_trends`
        self.draw_drop_mask: Callable[[Tensor], Tensor] | None = None  # set while QDrop trains
        self.gain, self.shift = nn.Buffer(torch.ones(channels)), nn.Buffer(torch.zeros(channels))
        self.static_scale = nn.Buffer(torch.tensor(1.0))
        # The scale polynomial's constant and higher-order coefficients, as multiples of `static_scale`.
        self.constant_term, self.trend = nn.Buffer(torch.ones(1)), nn.Buffer(torch.zeros(3))
        self.zero_point = nn.Buffer(torch.zeros(1))
        self.curve, self.table = nn.Buffer(torch.zeros(3)), nn.Buffer(torch.zeros(257, dtype=torch.int8))

    @property
    def has_trend(self) -> bool:
        """Whether the scale may vary with the robust range."""
        return self.format.degree > 0 and self.format.kind != "token" and self.has_scale and not self.scale_is_fixed

    def compute_polynomial(self) -> Tensor:
        """Return the scale polynomial's coefficients [degree + 1], lowest order first."""
        return torch.cat([self.constant_term, self.trend[: self.format.degree]]) * self.static_scale

    def compute_coefficients(self) -> Tensor:
        if self.format.kind == "token":  # the scale is a fraction of each token's smallest non-clipping scale
            return F.pad(self.constant_term * self.static_scale, (1, 0))
        return self.compute_polynomial()[: None if self.applies_trend else 1]

    def get_quantizer(self, ranges: Tensor) -> Quantizer:
        kind, bits = self.format.kind, self.format.bits
        levels = Levels(self.curve, self.table[: 2**bits + 1]) if kind == "log" else None
        group_size = self.group_size if kind == "grouped" else 0
        return Quantizer(
            Scale(self.compute_coefficients(), ranges), self.zero_point, bits, kind == "token", group_size, levels
        )

    def set_zero_point(self, zero_point: int) -> None:
        self.host_zero_point = zero_point
        self.zero_point.fill_(zero_point)

    def set_levels(self, slope: float, intercept: float, offset: float, levels: Tensor) -> None:
        """Set a logarithmic quantizer's curve and `levels`, rounded to 0..255 as the int8 matmul requires."""
        self.curve.copy_(torch.tensor([slope, intercept, offset]))
        self.table[: len(levels)] = (levels.round().clamp(0, 255) - 128).to(self.table)
        self.set_zero_point(-128)

    def set_log_levels(self, octaves: float) -> None:
        """Set levels that descend from 255 in steps of `octaves`, followed by zero."""
        levels = 255 * 2 ** (-octaves * torch.arange(2**self.format.bits))
        self.set_levels(-1 / octaves, math.log2(255) / octaves, 0, F.pad(levels, (0, 1)))

    def fake_quantize(self, x: Tensor, ranges: Tensor) -> Tensor:
        """Quantize and dequantize `x` [B, rows, C], given the standardized robust `ranges` [B, 1]."""
        quantizer, x = self.get_quantizer(ranges), x.float()
        min_scales = compute_min_scale(x.detach(), quantizer) if quantizer.per_token else None
        drop_mask = None if self.draw_drop_mask is None else self.draw_drop_mask(x)
        scale = evaluate_scale(quantizer.codes(x, min_scales).scale)
        return _StraightThroughRound.apply(x, scale, quantizer, self.host_zero_point, drop_mask)

    def forward(self, x: Tensor, ranges: Tensor) -> Tensor:
        return self.fake_quantize(x, ranges) if self.active else x


class FakeQuantLinear(_SwitchableQuantizer):
    """A linear layer. When `active`, each weight row is rounded to `scale` times a code in `min_code`..`max_code`."""

    weight: Tensor
    bias: Tensor
    input_shift: Tensor

    def __init__(self, weight: Tensor, bias: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight.clone(), requires_grad=False)
        self.bias = nn.Parameter(bias.clone(), requires_grad=False)
        self.scale, self.min_code, self.max_code = (nn.Buffer(torch.ones(len(weight), 1)) for _ in range(3))
        self.input_shift = nn.Buffer(torch.zeros(weight.shape[1]))  # the bias cancels it, using the rounded weight
        self.codes_override: Callable[[], Tensor] | None = None  # set during training

    def compute_codes(self) -> Tensor:
        if self.codes_override is not None:
            return self.codes_override()
        steps = (self.weight / self.scale).clamp(self.min_code, self.max_code)
        rounded = round_to_grid(steps.detach(), self.min_code)
        return steps + (rounded - steps).detach() if steps.requires_grad else rounded

    def get_effective_parameters(self) -> tuple[Tensor, Tensor]:
        weight = self.compute_codes() * self.scale if self.active else self.weight
        return weight, self.bias - weight @ self.input_shift

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, *self.get_effective_parameters())
