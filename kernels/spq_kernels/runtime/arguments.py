"""Conversion of the ops' operand types to the named tuples that Triton kernels take."""

from typing import Any, NamedTuple

from spq_kernels.operands import Codes, Quantizer, Scale


class _KernelCodes(NamedTuple):
    codes: Any  # not `values`, which is an attribute of Triton's tuples
    scale: Any
    group: int


class KernelScale(NamedTuple):
    """A Scale, with the properties of its shapes as compile-time constants."""

    coefficients: Any
    ranges: Any
    degree: int
    per_token: bool


class _KernelQuantizer(NamedTuple):
    scale: Any
    zero_point: Any
    bits: int
    group: int
    levels: Any
    packed: bool


def to_kernel_argument(value: Any) -> Any:
    """Convert `value` if it is a Codes, Scale or Quantizer. Operands that are nested inside it are not converted."""
    if isinstance(value, Codes):
        return _KernelCodes(*value)
    if isinstance(value, Scale):
        return KernelScale(*value, value.coefficients.shape[0] - 1, value.ranges.shape[1] > 1)
    if isinstance(value, Quantizer):
        return _KernelQuantizer(value.scale, value.zero_point, value.bits, value.group, value.levels, value.packed)
    return value
