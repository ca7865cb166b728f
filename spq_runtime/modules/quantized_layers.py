"""Modules that hold the tensors of one activation quantizer and of one quantized linear layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import spq_kernels as ops
from spq_kernels import Codes, Levels, Norm, Quantizer, Scale, Weight
from spq_kernels.reference.packing import pack_weight, unpack_weight
from spq_runtime.modules.internal import InternalModule
from spq_runtime.modules.replayable import Replayable
from spq_runtime.specs.architecture import LayerSpec, LinearShape

MeasureScaleFunction = Callable[[Tensor, Quantizer, float], Tensor]

PERCENTILE = 99.99
_PERCENTILE_BY_SCALE_MODE = {"minmax": 100.0, "percentile": PERCENTILE}


class ActivationQuantizer(InternalModule, Replayable):
    """An activation quantizer, with the per-channel affine transform that precedes it if a kernel applies one."""

    def __init__(self, spec: LayerSpec, name: str, scales: str) -> None:
        super().__init__()
        self.set_format(spec, name)
        self.norm_spec = spec.norms.get(name)
        self.percentile = _PERCENTILE_BY_SCALE_MODE.get(scales)
        self.packed = False  # two codes per byte; set when the consumer's weight is packed
        self.measure_scale_override: MeasureScaleFunction | None = None  # replaces `measure_scale` in benchmarks
        self.coefficients = nn.Buffer(torch.empty(self.format.degree + 1))
        self.zero_point = nn.Buffer(torch.empty(1))
        self.identity: Tensor = nn.Buffer(torch.empty(2), persistent=False)
        if name in (*spec.norms, "hidden"):
            self.gain = nn.Buffer(torch.empty(spec.sites[name]))
            self.shift = nn.Buffer(torch.empty(spec.sites[name]))
        if self.format.kind == "log":
            self.curve = nn.Buffer(torch.empty(3))
            self.table = nn.Buffer(torch.empty(2**self.format.bits + 1, dtype=torch.int8))

    def set_format(self, spec: LayerSpec, name: str) -> None:
        self.format = spec.formats[name]
        self.group = spec.get_group_size(name) if spec.kind == "block" and self.format.kind == "grouped" else 0

    def update_derived_buffers(self) -> None:
        identity = torch.tensor([0, 1], device=self.coefficients.device)  # the polynomial of a measured scale
        self.identity = update_buffer(self.identity, identity)

    def get_norm(self) -> Norm:
        assert self.norm_spec is not None
        return Norm(self.gain, self.shift, self.norm_spec.eps, self.norm_spec.centered, self.norm_spec.padding)

    def get_quantizer(self, ranges: Tensor) -> Quantizer:
        kind = self.format.kind
        levels = Levels(self.curve, self.table) if kind == "log" else None
        scale = Scale(self.coefficients, ranges)
        return Quantizer(scale, self.zero_point, self.format.bits, kind == "token", self.group, levels, self.packed)

    def get_fused_quantizer(self, ranges: Tensor) -> Quantizer | None:
        """Return the quantizer for the producing kernel, or None if the scale is measured from its output."""
        return self.get_quantizer(ranges) if self.percentile is None else None

    def make_codes(
        self, ranges: Tensor, values: Tensor, min_scales: Tensor | None = None, channel_major: bool = False
    ) -> Codes:
        """Return the next op's operand from `values`, which a kernel wrote using `get_fused_quantizer(ranges)`.

        If that quantizer was None, `values` are floats: measure their scale and quantize them here.
        """
        quantizer = self.get_quantizer(ranges)
        if self.percentile is None:
            return quantizer.codes(values, min_scales)
        scale = Scale(
            self.identity, (self.measure_scale_override or ops.measure_scale)(values, quantizer, self.percentile)
        )
        return Codes(ops.quantize(values, Quantizer(scale, *quantizer[1:]), channel_major), scale)


def count_predicted_sites(model: nn.Module) -> tuple[int, int]:
    """Return the number of sites of `model` whose scale varies with the robust range, and the number of all sites."""
    sites = [module for module in model.modules() if isinstance(module, ActivationQuantizer)]
    return sum(site.format.kind != "token" and bool(site.coefficients[1:].any()) for site in sites), len(sites)


class QuantizedLinear(InternalModule, Replayable):
    """The integer weight of a linear layer.

    `codes` are packed int4 while `offset` is not None, but are always int8 in a state dict.
    """

    def __init__(self, shape: LinearShape) -> None:
        super().__init__()
        self.codes: Tensor = nn.Buffer(torch.empty(shape.out_features, shape.in_features, dtype=torch.int8))
        self.scale = nn.Buffer(torch.empty(shape.out_features))
        self.bias = nn.Buffer(torch.empty(shape.out_features))
        self.correction: Tensor = nn.Buffer(torch.empty(shape.out_features, dtype=torch.int32), persistent=False)
        self.offset: Tensor | None
        self.register_buffer("offset", None, persistent=False)

    def update_derived_buffers(self, site: ActivationQuantizer) -> None:
        row_sums = unpack_weight(self.get_weight()).codes.sum(1, dtype=torch.int32)
        self.correction = update_buffer(self.correction, row_sums * -site.zero_point.int())

    def get_weight(self) -> Weight:
        return Weight(self.codes, self.scale, self.bias, self.correction, self.offset)

    def set_packed(self, packed: bool) -> None:
        if packed != (self.offset is not None):
            weight = (pack_weight if packed else unpack_weight)(self.get_weight())
            self.codes, self.offset = weight.codes, weight.offset

    def _save_to_state_dict(self, state_dict: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state_dict, prefix, keep_vars)
        state_dict[prefix + "codes"] = unpack_weight(self.get_weight()).codes

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *arguments: Any) -> None:
        codes = state_dict.get(prefix + "codes")
        if self.offset is not None and codes is not None:
            packed = pack_weight(self.get_weight()._replace(codes=codes))
            assert packed.offset is not None
            state_dict[prefix + "codes"] = packed.codes
            if packed.codes.shape == self.codes.shape:  # otherwise PyTorch reports the mismatch
                is_assigned = arguments[0].get("assign_to_params_buffers")  # from the load's `local_metadata`
                offset = packed.offset if is_assigned else packed.offset.to(self.offset.device)
                self.offset = update_buffer(self.offset, offset)
        super()._load_from_state_dict(state_dict, prefix, *arguments)


def update_buffer(buffer: Tensor, value: Tensor) -> Tensor:
    """Return `buffer` set to `value`, in place if their devices are equal: a CUDA graph may hold its address."""
    return buffer.copy_(value) if buffer.device == value.device else value.to(buffer.dtype)
