"""Weight quantization: a per-row grid search, a refit to the quantized input, and error-compensating rounding."""

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from spq_kernels.operands import cdiv
from spq_runtime.calibration.fake_quantizers import FakeQuantLinear, round_to_grid
from spq_runtime.calibration.scale_search import compute_abs_power
from spq_runtime.specs.formats import WeightFormat
from spq_runtime.utils.torch_modes import use_exact_matmuls

DAMPING = 0.01  # relative to the mean input variance
# With few weight bits, large compensation updates would be clipped and would overfit the calibration images.
_DAMPING_BY_BITS = {2: 1.0, 3: 0.3, 4: 0.1}
OUTPUT_DAMPING = 1.0  # relative to the mean output sensitivity
COARSE_BITS, COARSE_WIDENING = 3, 1.13  # at COARSE_BITS or fewer, a wider grid leaves room for the updates
_RIDGE_STRENGTHS = (64, 16, 4, 1, 1 / 4, 1 / 16, 1 / 64)
MAX_ERROR_RATIO, _SKETCH_WIDTH = 2.0, 16
_PANEL_WIDTH = 64  # columns rounded between two matrix updates
_ROW_BLOCK_COUNT = 8
_DESCENT_SWEEP_COUNT = 2
MAX_DESCENT_BITS = 4  # each sweep takes as long as GPTQ, so it runs only where the weights' error is large


def search_weight_grid(
    linear: FakeQuantLinear, weight_format: WeightFormat, importance: Tensor | None = None, power: float = 2
) -> None:
    """Set each row's scale and code range to minimize its error, and activate `linear`.

    `importance` [K] weights the input channels, and `power` is the error's exponent. Below 8 bits the range is
    asymmetric, because a code minus its zero point still fits in int8.
    """
    weight, bits, code_count = linear.weight, weight_format.bits, 2**weight_format.bits
    minimum, maximum = weight.amin(1, keepdim=True).clamp_max(0), weight.amax(1, keepdim=True).clamp_min(0)
    if bits == 8:
        span, low = 2 * torch.maximum(maximum, -minimum) * 255 / 254, torch.full_like(minimum, -128)
    elif weight_format.odd:
        span, low = 2 * torch.maximum(maximum, -minimum), torch.full_like(minimum, (1 - code_count) / 2)
    else:
        span = maximum - minimum
        low = (minimum / span.clamp_min(1e-30) * (code_count - 1)).round()
    importance = torch.ones_like(weight[0]) if importance is None else importance
    high, max_scale = low + code_count - 1, (span / (code_count - 1)).clamp_min(1e-20)
    min_error = torch.full_like(max_scale, torch.inf)
    for shrink in torch.arange(1, 0.24, -0.04)[: 1 + 4 * (8 - bits)].tolist():
        scale = max_scale * shrink
        error = round_to_grid(weight / scale, low).clamp_(low, high).mul_(scale).sub_(weight)
        error = compute_abs_power(error / max_scale, power) @ importance[:, None]
        linear.scale.copy_(torch.where(error < min_error, scale, linear.scale))
        min_error = torch.minimum(min_error, error)
    linear.min_code.copy_(low)
    linear.max_code.copy_(high)
    linear.active = True


class Moments(NamedTuple):
    """Weighted sums of a linear layer's inputs `x`, its float weight's output errors `e`, and their products."""

    total: Tensor
    x: Tensor
    e: Tensor
    xx: Tensor  # [K, K]
    ex: Tensor  # [N, K]

    def center(self, overall: "Moments") -> tuple[Tensor, Tensor]:
        """Return `xx` and `ex` centered on the means of `overall`, and divided by `overall.total`."""
        x_mean, e_mean = overall.x / overall.total, overall.e / overall.total
        x_excess = self.x - self.total * x_mean
        xx = self.xx.addr(self.x, x_mean, alpha=-1).addr_(x_mean, x_excess, alpha=-1)
        ex = self.ex.addr(self.e, x_mean, alpha=-1).addr_(e_mean, x_excess, alpha=-1)
        return xx.div_(overall.total), ex.div_(overall.total)


def _compute_gram(x: Tensor) -> Tensor:
    """Return `x.T @ x`, using symmetry to compute each off-diagonal block once."""
    if x.shape[1] < 512:
        return x.T @ x
    left, right = x.tensor_split([x.shape[1] // 128 * 64], 1)
    off_diagonal = right.T @ left
    return torch.cat(
        [torch.cat([_compute_gram(left), off_diagonal.T], 1), torch.cat([off_diagonal, _compute_gram(right)], 1)]
    )


def winsorize_targets(linear: FakeQuantLinear, inputs: Tensor, targets: Tensor) -> Tensor:
    """Return `targets` [B, T, N] with each token's error limited to `MAX_ERROR_RATIO` times its image's median error.

    The error is relative to the output of the inactive `linear` for `inputs` [B, T, K]. A few tokens with massive
    activations can hold most of the squared error, and a least-squares fit to them generalizes poorly.
    """
    # A random projection estimates the errors' norms, so that only the outliers need the full matmul.
    projection = torch.randn(targets.shape[-1], _SKETCH_WIDTH, generator=torch.Generator().manual_seed(0)).to(targets)
    with use_exact_matmuls():
        sketch = targets @ projection - inputs @ (linear.weight.T @ projection) - linear.bias @ projection
        norms = sketch.norm(dim=-1)
        limits = MAX_ERROR_RATIO * norms.median(1, keepdim=True).values
        outliers = (norms > limits).nonzero(as_tuple=True)
        limited = torch.lerp(linear(inputs[outliers]), targets[outliers], (limits / norms)[outliers][:, None])
    return targets.index_put(outliers, limited)


def measure_moments(linear: FakeQuantLinear, parts: Iterable[tuple[Tensor, Tensor, Tensor]]) -> list[Moments]:
    """Return the moments of the even-indexed images and of the odd-indexed images.

    Each element of `parts` is `(inputs [B, T, K], target outputs [B, T, N], token weights [B, T])`.
    """
    halves: list[list[Tensor]] = [[], []]
    image_count = 0
    for inputs, outputs, token_weights in parts:
        for half, totals in enumerate(halves):
            x, y, weights = (tensor[(image_count + half) % 2 :: 2] for tensor in (inputs, outputs, token_weights))
            # A column of ones yields the first-order sums from the same operands, even if the matmul rounds them.
            roots = weights.sqrt()[..., None]
            x, y = torch.cat([x * roots, roots], -1).flatten(0, 1), (y * roots).flatten(0, 1)
            new = [_compute_gram(x), y.T @ x]
            totals[:] = map(Tensor.add_, totals, new) if totals else new
        image_count += len(inputs)
    with use_exact_matmuls():
        errors = [(xx, yx.addmm_(linear.weight, xx[:-1], alpha=-1)) for xx, yx in halves]
    return [Moments(xx[-1, -1], xx[-1, :-1], ex[:, -1], xx[:-1, :-1], ex[:, :-1]) for xx, ex in errors]


def _add_damping(gram: Tensor, damping: float, floor: Tensor) -> Tensor:
    damped = gram.clone()
    damped.diagonal().add_(damping * gram.diagonal().mean().abs() + floor)
    return damped


def _solve_ridge(xx: Tensor, ex: Tensor, damping: float, floor: Tensor) -> Tensor:
    return torch.cholesky_solve(ex.T, torch.linalg.cholesky(_add_damping(xx, damping, floor))).T


def _fit_weight_correction(halves: list[tuple[Tensor, Tensor]], floor: Tensor) -> Tensor | float:
    """Return the ridge correction to a weight. The ridge strength is fitted on one half and validated on the other.

    The class token contributes one row per image, so an unregularized fit overfits it.
    """
    (xx, ex), (holdout_xx, holdout_ex) = halves
    best, strength = 0.0, None
    for damping in _RIDGE_STRENGTHS:
        change = _solve_ridge(xx, ex, damping, floor)
        gain = (change * (2 * holdout_ex - change @ holdout_xx)).sum().item()
        if gain < best and strength is not None:
            break
        best, strength = (gain, damping) if gain > best else (best, strength)
    if strength is None:
        return 0.0
    return _solve_ridge(xx + holdout_xx, ex + holdout_ex, strength / 2, floor)


def round_linear(
    linear: FakeQuantLinear,
    weight_format: WeightFormat,
    moments: list[Moments],
    output_sensitivity: Tensor | None,
    refit: bool,
    compensate: bool,
) -> None:
    """Quantize the weight of `linear`, and set its bias so that the mean output error is zero.

    Args:
        linear: The layer, which is modified in place.
        weight_format: The bit width and the kind of codes.
        moments: The result of `measure_moments`.
        output_sensitivity: The outputs' sensitivity [N, N], or None to compensate errors only between columns.
        refit: Whether to fit the weight to the quantized input before rounding.
        compensate: Whether to use GPTQ error compensation instead of rounding to nearest.
    """
    overall = Moments(*map(torch.add, *moments))
    x_mean, halves = overall.x / overall.total, [half.center(overall) for half in moments]
    y_mean = overall.e / overall.total + linear.weight @ x_mean
    floor = 1e-5 * x_mean.square().sum() + 1e-12  # bounds the rounding error of centering a nearly constant input
    gram, coarse = halves[0][0] + halves[1][0], weight_format.bits <= COARSE_BITS
    # Regression and clipping both shrink the outputs, which compounds over layers, so each is followed by a rescale.
    # At 8 bits the shrinkage is smaller than the error of its estimate.
    measure_deviations = partial(_compute_output_deviations, gram=gram, floor=floor)
    initial_deviations = measure_deviations(linear.weight) if weight_format.bits < 8 else None
    if refit:
        linear.weight += _fit_weight_correction(halves, floor)
        if initial_deviations is not None:
            linear.weight *= initial_deviations / measure_deviations(linear.weight)
    search_weight_grid(linear, weight_format, gram.diagonal().clamp_min(0) + 1e-12)
    if compensate:
        linear.scale.mul_(COARSE_WIDENING if coarse else 1)
        order = gram.diagonal().argsort()  # rounded in reverse, so the largest inputs are compensated most
        # The second term is the covariance's sampling error, without which GPTQ overfits a wide layer.
        damping = _DAMPING_BY_BITS.get(weight_format.bits, DAMPING) + len(gram) / overall.total.item()
        damped = _add_damping(gram[order][:, order], damping, floor)
        feedback = _make_feedback(damped, use_descent=weight_format.bits <= MAX_DESCENT_BITS)
        grid = _WeightGrid(linear.scale, linear.min_code, linear.max_code)
        weight = linear.weight[:, order]
        if output_sensitivity is None:
            linear.weight[:, order] = _compensate_columns(weight, feedback, grid)
        else:
            linear.weight[:, order] = _compensate_rows_and_columns(weight, feedback, grid, output_sensitivity)
    codes = linear.compute_codes()
    if initial_deviations is not None:  # the limit is for a row whose useful weights all round to zero
        linear.scale.mul_((initial_deviations / measure_deviations(codes * linear.scale)).clamp_max(2))
    linear.weight.copy_(codes * linear.scale.clamp_(min=1e-20))
    linear.bias.copy_(y_mean - linear.weight @ x_mean)


def _compute_output_deviations(weight: Tensor, gram: Tensor, floor: Tensor) -> Tensor:
    """Return the standard deviation of each output [N, 1] for the input covariance `gram`."""
    variances = (weight @ gram * weight).sum(1).clamp_min(0) + floor * weight.square().sum(1)
    return variances[:, None].sqrt() + 1e-30


class _Feedback(NamedTuple):
    """Row k of each matrix [K, K] maps the other columns' rounding errors to the best change of column k."""

    triangular: Tensor  # for GPTQ, in which only the later columns are already rounded
    full: Tensor | None  # for coordinate descent, in which all are; None disables it


def _make_feedback(gram: Tensor, use_descent: bool) -> _Feedback:
    factor = torch.linalg.cholesky(gram)
    full = (gram / gram.diagonal()[:, None]).fill_diagonal_(0) if use_descent else None
    return _Feedback((factor / factor.diagonal()).T.contiguous(), full)


class _WeightGrid(NamedTuple):
    """The quantization grid of each weight row. Each tensor is [N, 1]."""

    scale: Tensor
    min_code: Tensor
    max_code: Tensor


def _compensate_columns(weight: Tensor, feedback: _Feedback, grid: _WeightGrid) -> Tensor:
    """Return `weight` rounded by GPTQ in LDL form, then by coordinate descent on the same objective.

    Each sweep rounds the columns from last to first, after updating each by the errors of the others.
    """
    original = (weight / grid.scale - grid.min_code).T.contiguous()
    errors, top_code = torch.zeros_like(original), (grid.max_code - grid.min_code)[0].item()
    for matrix in [feedback.triangular] + ([] if feedback.full is None else [feedback.full] * _DESCENT_SWEEP_COUNT):
        for end in range(len(original), 0, -_PANEL_WIDTH):
            start = max(0, end - _PANEL_WIDTH)
            panel_errors = errors[start:end]
            updated = original[start:end].addmm(matrix[start:end, end:], errors[end:])
            if matrix is feedback.full:
                updated.addmm_(matrix[start:end, :start], errors[:start])
            columns = zip(original[start:end], updated, matrix[start:end, start:end], panel_errors, strict=True)
            for column, value, coefficients, error in reversed(list(columns)):
                torch.sub(column, value.addmv_(panel_errors.T, coefficients).round_().clamp_(0, top_code), out=error)
    return ((original - errors).round_().T + grid.min_code) * grid.scale


def _compensate_rows_and_columns(
    weight: Tensor, feedback: _Feedback, grid: _WeightGrid, output_sensitivity: Tensor
) -> Tensor:
    """Run `_compensate_columns` on each block of rows. The remaining rows cancel its error in sensitive directions."""
    sensitivity = output_sensitivity.double() / output_sensitivity.diagonal().mean().clamp_min(1e-30)
    sensitivity.diagonal().add_(OUTPUT_DAMPING)
    weight, size = weight.clone(), cdiv(len(weight), _ROW_BLOCK_COUNT)
    for start in range(0, len(weight), size):
        rows, remaining_rows = slice(start, start + size), slice(start + size, None)
        rounded = _compensate_columns(weight[rows], feedback, _WeightGrid(*(part[rows] for part in grid)))
        correction = torch.linalg.solve(sensitivity[remaining_rows, remaining_rows], sensitivity[remaining_rows, rows])
        weight[remaining_rows] += correction.float() @ (weight[rows] - rounded)
        weight[rows] = rounded
    return weight
