"""Element-wise comparisons of floats and codes with expected values, within a given error bound."""

import torch
from torch import Tensor

from spq_kernels.operands import Quantizer, get_packed_width
from spq_kernels.reference.packing import unpack_rows
from spq_kernels.reference.rounding import compute_group_multipliers, evaluate_scale, round_to_levels

TIE_TOLERANCE = 1e-3  # floating-point error of the quantizer itself, in units of its scale


class MismatchError(AssertionError):
    """A kernel's result differs from the reference by more than the error bound."""


def assert_shape_and_dtype(name: str, actual: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Return `actual`, or raise MismatchError if it is None or has another shape or dtype."""
    if actual is None or actual.shape != shape or actual.dtype != dtype:
        description = "None" if actual is None else f"{actual.dtype} {list(actual.shape)}"
        raise MismatchError(f"{name}: expected {dtype} {list(shape)}, got {description}")
    return actual


def _assert_all_valid(name: str, is_valid: Tensor, actual: Tensor, expected: Tensor) -> None:
    if not is_valid.all():
        index = tuple((~is_valid).nonzero()[0].tolist())
        summary = f"{int((~is_valid).sum())} of {is_valid.numel()} elements mismatch"
        values = f"got {actual[index].item():.6g}, expected {expected[index].item():.6g}"
        raise MismatchError(f"{name}: {summary}; at {list(index)}, {values}")


def assert_floats_close(
    name: str, actual: Tensor | None, expected: Tensor, error: Tensor | float, dtype: torch.dtype
) -> None:
    """Raise MismatchError unless `actual` has `dtype` and is within `error` plus one ULP of `expected`."""
    actual, finfo = assert_shape_and_dtype(name, actual, expected.shape, dtype), torch.finfo(dtype)
    is_close = (actual - expected).abs() <= error + finfo.eps * expected.abs().clamp_min(finfo.smallest_normal)
    _assert_all_valid(
        name, is_close | (actual == expected.to(dtype)) | (actual.isnan() & expected.isnan()), actual, expected
    )


def assert_codes_close(
    name: str, actual: Tensor | None, expected: Tensor, error: Tensor | float, quantizer: Quantizer | None
) -> None:
    """Raise MismatchError unless each code in `actual` quantizes some value within `error` of the floats `expected`.

    If `quantizer` is None, `actual` is compared as fp16.
    """
    if quantizer is None:
        return assert_floats_close(name, actual, expected, error, torch.float16)
    if quantizer.packed:
        shape = *expected.shape[:-1], get_packed_width(expected.shape[-1], quantizer.group)
        actual = unpack_rows(
            assert_shape_and_dtype(name, actual, shape, torch.uint8), expected.shape[-1], quantizer.group
        )
    levels = assert_shape_and_dtype(name, actual, expected.shape, torch.int8) - quantizer.zero_point
    inverse_scale = 1 / evaluate_scale(quantizer.scale)
    scaled, tolerance = expected * inverse_scale, (error + 2**-21 * expected.abs()) * inverse_scale + TIE_TOLERANCE
    if quantizer.group:
        is_valid = _check_grouped_codes(levels, scaled, tolerance, quantizer)
    else:  # uniform and logarithmic quantizers are both monotonic
        low, high = round_to_levels(scaled - tolerance, quantizer), round_to_levels(scaled + tolerance, quantizer)
        is_valid = (low <= levels) & (levels <= high)
    is_valid = is_valid | scaled.isnan()  # codes cannot represent NaN
    return _assert_all_valid(f"{name}, in units of the scale", is_valid, levels, scaled)


def _check_grouped_codes(levels: Tensor, scaled: Tensor, tolerance: Tensor, quantizer: Quantizer) -> Tensor:
    """Return a mask of valid codes. A near-tie may change a group's multiplier, but all its codes must share one."""
    levels, scaled, tolerance = (x.unflatten(-1, (-1, quantizer.group)) for x in (levels, scaled, tolerance))
    min_multiplier, max_multiplier = (
        compute_group_multipliers(scaled + sign * scaled.sign() * tolerance, quantizer) for sign in (-1, 1)
    )
    is_valid = torch.zeros_like(min_multiplier, dtype=torch.bool)
    for increment in range(
        int((max_multiplier - min_multiplier).nan_to_num().max()) + 1 if min_multiplier.numel() else 0
    ):
        multiplier = torch.minimum(min_multiplier + increment, max_multiplier)
        low, high = (
            (x / multiplier).round().clamp(*quantizer.bounds) for x in (scaled - tolerance, scaled + tolerance)
        )
        codes = levels / multiplier
        is_valid |= ((low <= codes) & (codes <= high) & (levels % multiplier == 0)).all(-1, keepdim=True)
    return is_valid.expand_as(scaled).flatten(-2)
