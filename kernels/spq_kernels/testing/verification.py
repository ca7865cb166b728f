"""Element-wise verification of an op's results against its reference, on the same inputs.

Each check takes the results, followed by the op's arguments. It bounds the error that fp32 rounding and the kernels'
known approximations cause in each value. A code may differ only if its value is that close to a rounding boundary.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from spq_kernels import reference
from spq_kernels.operands import (
    HADAMARD_BLOCK_SIZE,
    Activation,
    Codes,
    HeadNorm,
    IntPair,
    Norm,
    Pixels,
    Quantizer,
    Scale,
    Softmax,
    Weight,
    Windows,
)
from spq_kernels.ops import OpCall, intercept_ops
from spq_kernels.reference.attention import (
    compute_logit_bias,
    compute_scaled_weights,
    get_weight_scale,
    merge_heads,
    round_weights,
    split_operands,
)
from spq_kernels.reference.embedding import compute_chunked_range, gather_patches, normalize_pixels
from spq_kernels.reference.linear import apply_activation, apply_hadamard, normalize_heads, rotate_pairs, scaled_matmul
from spq_kernels.reference.normalization import compute_moments, merge_patches, normalize
from spq_kernels.reference.packing import unpack_operands
from spq_kernels.reference.rounding import compute_min_scale, evaluate_scale, from_channel_major, to_channel_major
from spq_kernels.runtime.launch import iter_leaves, map_leaves
from spq_kernels.runtime.program_cache import ProgramCache
from spq_kernels.testing.batch_splitting import split_call_by_batch
from spq_kernels.testing.tolerances import (
    TIE_TOLERANCE,
    MismatchError,
    assert_codes_close,
    assert_floats_close,
    assert_shape_and_dtype,
)

__all__ = ["MismatchError", "verify_all_calls", "verify_call", "verify_pass"]

FP32_TOLERANCE = 2**-20  # error of a few fp32 operations, relative to their largest term
GELU_FIT_ERROR = 2.9e-4  # absolute error of the kernels' GELU approximation
TANH_ERROR = 2**-11  # relative error of the hardware's tanh
TF32_ERROR = 2**-10  # relative error of an fp32 operand converted to tf32


def verify_call(call: OpCall, results: Any) -> None:
    """Verify the `results` of `call`. Raises MismatchError with the index and values of the first mismatch."""
    with torch.no_grad(), torch.autocast(call.device.type, enabled=False):
        for chunk, actual in split_call_by_batch(call, results):
            _CHECKS[call.name](actual, *chunk.arguments, **chunk.keywords)


@contextmanager
def verify_all_calls() -> Iterator[list[str]]:
    """Verify every op call inside the context. Yields a list that collects the names of the verified ops."""
    names: list[str] = []

    def run_call(call: OpCall) -> Any:
        results = call.run()
        verify_call(call, results)
        names.append(call.name)
        return results

    with intercept_ops(run_call):
        yield names


def verify_pass(function: Callable[[], Any], device: torch.device) -> None:
    """Run `function` on `device` as one program, with its fusions across ops.

    The first call of each op and shape is verified, and MismatchError is raised if one fails.
    """

    def run_and_copy() -> tuple[Any, ...]:
        calls: dict[Any, Any] = {}

        def run_call(call: OpCall) -> Any:
            operands, results = (call.name, call.arguments, tuple(call.keywords.items())), call.run()
            shapes = tuple(leaf.shape if isinstance(leaf, Tensor) else leaf for leaf in iter_leaves(operands))
            calls.setdefault(shapes, (*operands, results))
            return results

        with intercept_ops(run_call):
            function()
        return map_leaves(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, tuple(calls.values()))

    for name, arguments, keywords, results in ProgramCache(1)(run_and_copy, device):
        verify_call(OpCall(name, arguments, dict(keywords)), results)


def _compute_matmul_with_error(x: Codes, weight: Weight) -> tuple[Tensor, Tensor]:
    y = scaled_matmul(x, weight)
    return y, FP32_TOLERANCE * (y.abs() + weight.bias.abs())


def _to_row_major(name: str, actual: Tensor, like: Tensor) -> Tensor:
    assert_shape_and_dtype(name, actual, to_channel_major(like.to("meta")).shape, actual.dtype)
    return from_channel_major(actual, *like.shape[:2])


def _check_quantize(actual: Tensor, x: Tensor, quantizer: Quantizer, channel_major: bool = False) -> None:
    assert_codes_close(
        "quantize", _to_row_major("quantize", actual, x) if channel_major else actual, x.float(), 0.0, quantizer
    )


def _check_measure_scale(actual: Tensor, x: Tensor, quantizer: Quantizer, percentile: float = 100.0) -> None:
    assert_floats_close("measure_scale", actual, reference.measure_scale(x, quantizer, percentile), 0.0, torch.float32)


def _check_norm(
    actual: tuple[Any, ...],
    x: Tensor,
    norm: Norm,
    quantizer: Quantizer | None = None,
    merge: IntPair | None = None,
    dtype: torch.dtype = torch.float16,
) -> None:
    x = (x if merge is None else merge_patches(x, merge)).float()
    y, (mean, variance) = normalize(x, norm), compute_moments(x, norm)
    # The kernels compute the variance as E[x**2] - E[x]**2, which suffers cancellation if the mean is large.
    cancellation = (variance + mean.square()) / (variance + norm.eps) if norm.centered else 1.0
    error = (
        FP32_TOLERANCE
        * (1 + cancellation)
        * (y.abs() + norm.gain.abs() + (0 if norm.shift is None else norm.shift.abs()))
    )
    if quantizer is not None and quantizer.per_token:
        expected = compute_min_scale(y, quantizer)
        extent_error = compute_min_scale(error, quantizer) + FP32_TOLERANCE * expected
        assert_floats_close("norm extents", actual[1], expected, extent_error, torch.float32)
        quantizer = quantizer._replace(scale=Scale(quantizer.scale.coefficients, actual[1]))
    elif actual[1] is not None:
        raise MismatchError("norm: expected extents=None without a per-token quantizer, got a tensor")
    if quantizer is None:
        assert_floats_close("norm", actual[0], y, error, dtype)
    else:
        assert_codes_close("norm", actual[0], y, error, quantizer)


def _normalize_heads_with_error(y: Tensor, error: Tensor, norm: HeadNorm, section: int) -> tuple[Tensor, Tensor]:
    """Return the head norm of `y` and its error bound. A channel's error affects its entire head through the RMS."""
    heads, errors = (x.unflatten(-1, (-1, norm.width)) for x in (y, error))
    inverse_rms = (heads.square().mean(-1, keepdim=True) + norm.eps).rsqrt()
    relative_error = FP32_TOLERANCE + errors.amax(-1, keepdim=True) * inverse_rms
    error = ((errors + relative_error * heads.abs()) * inverse_rms).flatten(-2) * norm.gain[section].abs()
    return normalize_heads(y, norm, section), error + FP32_TOLERANCE * norm.shift[section].abs()


def _check_linear_qkv(
    actual: tuple[Tensor, ...],
    x: Codes,
    weight: Weight,
    quantizers: tuple[Quantizer, Quantizer, Quantizer] | None,
    rope: Tensor | None = None,
    channel_major: bool = False,
    norm: HeadNorm | None = None,
) -> None:
    values, errors = (concatenated.chunk(3, -1) for concatenated in _compute_matmul_with_error(x, weight))
    for name, output, y, error, quantizer in zip("qkv", actual, values, errors, quantizers or (None,) * 3, strict=True):
        if norm is not None and name != "v":
            y, error = _normalize_heads_with_error(y, error, norm, "qk".index(name))
        if rope is not None and name != "v":
            y, error = rotate_pairs(y, rope), 2 * error.amax(-1, keepdim=True) * rope.abs().max()
        assert_codes_close(
            name, _to_row_major(name, output, y) if channel_major and name == "v" else output, y, error, quantizer
        )


def _check_linear_activation(
    actual: Tensor, x: Codes, weight: Weight, activation: Activation, quantizer: Quantizer | None
) -> None:
    pre_activation, error = _compute_matmul_with_error(x, weight)
    y = apply_activation(pre_activation, activation)
    error = 2 * error + TANH_ERROR * pre_activation.abs() / 2 + GELU_FIT_ERROR * (activation.function == "gelu")
    if activation.gated:
        error = error[..., 0::2] * pre_activation[..., 1::2].abs() + FP32_TOLERANCE * pre_activation[..., 0::2].abs()
    error = error * activation.gain.abs() + FP32_TOLERANCE * (y.abs() + activation.shift.abs())
    if activation.mixed:  # the Hadamard transform's inputs are rounded to fp16
        blocks = (error + 2**-11 * y.abs()).unflatten(-1, (-1, HADAMARD_BLOCK_SIZE))
        y = apply_hadamard(y)
        error = (blocks.sum(-1) * HADAMARD_BLOCK_SIZE**-0.5).repeat_interleave(HADAMARD_BLOCK_SIZE, -1)
    assert_codes_close("linear_activation", actual, y, error, quantizer)


def _check_linear_residual(
    actual: tuple[Any, ...],
    x: Codes,
    weight: Weight,
    stream: Tensor | None,
    norm: Norm | None = None,
    quantizer: Quantizer | None = None,
    tie_error: Tensor | float = 0.0,
) -> None:
    """Check the residual, then check the norm against the stored fp16 residual, whose rounding thus adds no error."""
    y, error = _compute_matmul_with_error(x, weight)
    y = y if stream is None else y + stream[:, : y.shape[1]]
    assert_floats_close("residual", actual[0], y, error + tie_error, torch.float16)
    if norm is not None:
        _check_norm(actual[1:], actual[0], norm, quantizer)


def _check_mlp(
    actual: tuple[Any, ...],
    x: Codes,
    fc1: Weight,
    activation: Activation,
    hidden: Quantizer,
    fc2: Weight,
    stream: Tensor,
    norm: Norm | None = None,
    quantizer: Quantizer | None = None,
) -> None:
    """Rerun fc1 to obtain the hidden codes, which are never stored. Codes at a near-tie widen the tolerance."""
    calls = [
        OpCall("linear_activation", (x, fc1, activation._replace(shift=activation.shift + offset), hidden), {})
        for offset in (sign * TIE_TOLERANCE * hidden.scale.coefficients[0] for sign in (0, -1, 1))
    ]
    codes, *perturbed = (call.run() for call in calls)
    verify_call(calls[0], codes)
    (below, weights), (above, _) = (unpack_operands(hidden.codes(values), fc2) for values in perturbed)
    tie_error = (above.float() - below).abs() @ weights.float().abs().T * evaluate_scale(hidden.scale) * fc2.scale.abs()
    _check_linear_residual(actual, hidden.codes(codes), fc2, stream, norm, quantizer, tie_error)


def _check_attention(
    actual: Tensor,
    q: Codes,
    k: Codes,
    v: Codes,
    softmax: Softmax,
    quantizer: Quantizer | None,
    windows: Windows | None = None,
    queries: int | None = None,
) -> None:
    """Allow a weight at a near-tie to take either level, and widen the tolerance of its query's outputs accordingly."""
    query, key, value, logit_scale = split_operands(q, k, v, softmax, windows, queries)
    weight_scale, bias = get_weight_scale(softmax), compute_logit_bias(windows, softmax.bias)
    scaled_weights = compute_scaled_weights(query, key, logit_scale, weight_scale, softmax.relative, bias)
    # With a bias, the logits are rounded before the row maximum is subtracted.
    max_logit = 16 + (
        0 if bias is None else (query.float() @ key.float().mT * logit_scale).abs().amax(-1, keepdim=True)
    )
    (low, min_sum), (levels, row_sum), (high, max_sum) = (
        round_weights(scaled_weights * math.e ** (x * FP32_TOLERANCE * max_logit), softmax) for x in (-1, 0, 1)
    )
    output_scales = [1 / x.clamp_min(1) if softmax.relative else weight_scale for x in (row_sum, min_sum)]
    y = (levels.double() @ value.double()).float() * output_scales[0]
    tie_error = (high - low) @ value.float().abs() + softmax.relative * (max_sum - min_sum) * y.abs()
    y, error = (
        merge_heads(x, windows) * evaluate_scale(v.scale)
        for x in (y, tie_error * output_scales[1] + FP32_TOLERANCE * y.abs())
    )
    assert_codes_close("attention", actual, y, error, quantizer)


def _get_summation_error(term_count: int) -> float:
    """Return the error of an fp32 tensor-core sum, relative to the magnitudes of its terms."""
    # Tensor cores truncate instead of rounding, so the error grows linearly.
    return max(64, term_count) * 2**-24


def _check_embed_patches(
    actual: tuple[Tensor, Tensor],
    images: Tensor,
    patch: IntPair,
    weight: Tensor,
    bias: Tensor,
    prefix: Tensor,
    positions: Tensor | None,
    pixels: Pixels | None = None,
) -> None:
    tie_error: Tensor | float = 0.0
    if pixels is not None:  # with an FMA, a pixel at a near-tie may round to the other fp16 value
        tolerance = FP32_TOLERANCE * normalize_pixels(images, pixels._replace(shifts=(0.0,) * len(pixels.shifts))).abs()
        images = normalize_pixels(images, pixels)
        ties = (images + tolerance).half().float() - (images - tolerance).half().float()
        tie_error = F.linear(gather_patches(ties, patch), weight.float().abs())
    residual, extrema = reference.embed_patches(images, patch, weight, bias, prefix, positions)
    magnitudes = F.linear(gather_patches(images.half(), patch).float().abs(), weight.float().abs(), bias.abs())
    error = _get_summation_error(weight.shape[1]) * magnitudes + tie_error
    assert_floats_close("embedding", actual[0], residual.float(), F.pad(error, (0, 0, len(prefix), 0)), torch.float16)
    is_finite = extrema.isfinite().flatten(2).all(2)[..., None, None]  # any channel block may be infinite
    actual_extrema = torch.where(
        is_finite | actual[1].isfinite().flatten(2).all(2)[..., None, None], actual[1], extrema
    )
    assert_floats_close("extrema", actual_extrema, extrema, error.amax(-1)[..., None, None], torch.float32)


def _check_robust_range(actual: Tensor, extrema: Tensor, chunks: int, statistics: Tensor) -> None:
    error = (
        FP32_TOLERANCE * (compute_chunked_range(extrema.abs(), chunks)[:, None] + statistics[0].abs()) * statistics[1]
    )
    assert_floats_close(
        "robust_range", actual, reference.robust_range(extrema, chunks, statistics), error, torch.float32
    )


def _check_dense(
    actual: Tensor,
    x: Tensor,
    weights: tuple[Tensor, ...],
    biases: tuple[Tensor, ...],
    dtype: torch.dtype,
    ranges: Tensor | None = None,
) -> None:
    magnitudes = reference.dense(x.abs(), tuple(map(abs, weights)), tuple(map(abs, biases)), torch.float32)
    relative_error = _get_summation_error(x.shape[1] * x.shape[2]) + TF32_ERROR * (
        (x.dtype == torch.float32) + (weights[0].dtype == torch.float32)
    )
    assert_floats_close(
        "dense", actual, reference.dense(x, weights, biases, torch.float32, ranges), relative_error * magnitudes, dtype
    )


def _check_mean_tokens(actual: Tensor, x: Tensor, first: int = 0) -> None:
    expected, magnitudes = (reference.mean_tokens(values.float(), first) for values in (x, x.abs()))
    assert_floats_close("mean_tokens", actual, expected, FP32_TOLERANCE * magnitudes, x.dtype)


_CHECKS: dict[str, Callable[..., None]] = {
    "attention": _check_attention,
    "dense": _check_dense,
    "embed_patches": _check_embed_patches,
    "linear_activation": _check_linear_activation,
    "linear_qkv": _check_linear_qkv,
    "linear_residual": _check_linear_residual,
    "mean_tokens": _check_mean_tokens,
    "measure_scale": _check_measure_scale,
    "mlp": _check_mlp,
    "norm": _check_norm,
    "quantize": _check_quantize,
    "robust_range": _check_robust_range,
}
