"""Dynamic scales computed with plain PyTorch ops, as a baseline for the `measure_scale` kernels."""

import torch
from torch import Tensor, nn

from spq_kernels import Quantizer
from spq_kernels.operands import MIN_SCALE
from spq_runtime.modules.quantized_layers import ActivationQuantizer, MeasureScaleFunction


def measure_scale_pytorch(x: Tensor, quantizer: Quantizer, percentile: float) -> Tensor:
    """Compute `measure_scale` with `aminmax`, or with `quantile`, which accepts at most 2**24 values per image."""
    min_code, max_code = (bound - quantizer.zero_point for bound in quantizer.bounds)
    inverse_min, inverse_max = (torch.where(code != 0, 1 / code, 0) for code in (min_code, max_code))
    x = x.flatten(1)
    x_min, x_max = x.aminmax(dim=1, keepdim=True) if percentile == 100 else (x, x)
    scales = torch.maximum(x_min * inverse_min, x_max * inverse_max)  # fp32, as `quantile` requires
    if percentile < 100:
        scales = scales.quantile(percentile / 100, dim=1, keepdim=True, interpolation="higher")
    return scales.clamp_min(MIN_SCALE)


def override_measure_scale(model: nn.Module, measure: MeasureScaleFunction) -> nn.Module:
    """Make a `minmax` or `percentile` model call `measure` in place of `measure_scale`."""
    for module in model.modules():
        if isinstance(module, ActivationQuantizer):
            module.measure_scale_override = measure
    return model
