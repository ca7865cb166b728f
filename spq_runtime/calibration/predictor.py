"""A closed-form fit of ScalePredictor's polynomial, with shrinkage selected by cross-validation."""

from collections.abc import Callable

import torch
from torch import Tensor

from spq_kernels.operands import MIN_SCALE_RATIO
from spq_runtime.calibration.scale_search import OCTAVE_OFFSETS, ErrorCurves

FOLD_COUNT = 4
MIN_IMAGE_COUNT = 16  # fewer images leave no holdout set, so the scale stays static
_SHRINKAGE_FACTORS = (1.0, 0.5, 0.25)


def estimate_best_scales(curves: Tensor) -> Tensor:
    """Return each image's best scale [N] as a multiple of the static scale, from error `curves` [N, offsets].

    A soft minimum interpolates between the points of `OCTAVE_OFFSETS`.
    """
    softmin_weights = (-20 * (curves / curves.amin(1, keepdim=True).clamp_min(1e-30))).softmax(1)
    return 2 ** (softmin_weights @ OCTAVE_OFFSETS.to(curves))


def make_polynomial_features(ranges: Tensor, degree: int) -> Tensor:
    """Return the powers 0..`degree` of `ranges` [N, 1], as [N, degree + 1]."""
    return ranges ** torch.arange(degree + 1, device=ranges.device)


def fit_ridge(features: Tensor, targets: Tensor) -> Tensor:
    """Regress `targets` [N] on `features` [N, F] with a unit ridge penalty on all coefficients but the first."""
    ridge = torch.diag((torch.arange(features.shape[1]) > 0).to(features))
    return torch.linalg.solve(features.T @ features + ridge, features.T @ targets)


def interpolate_errors(curves: Tensor, scale_ratios: Tensor) -> Tensor:
    """Return each image's error [N] at `scale_ratios` [N] times the static scale, from `curves` [N, offsets]."""
    position = (scale_ratios.clamp_min(MIN_SCALE_RATIO).log2() - OCTAVE_OFFSETS[0]) / (
        OCTAVE_OFFSETS[1] - OCTAVE_OFFSETS[0]
    )
    lower_index = position.floor().clamp(0, len(OCTAVE_OFFSETS) - 2).long()[:, None]
    return torch.lerp(
        curves.gather(1, lower_index)[:, 0], curves.gather(1, lower_index + 1)[:, 0], position - lower_index[:, 0]
    )


def _fit_trend(features: Tensor, targets: Tensor) -> Tensor:
    """Fit the relative change of scale.

    Only relative changes are fitted. The static scale sets the mean, because clipping costs more than unused range.
    """
    trend = fit_ridge(features, targets / targets.mean())
    trend[0] -= 1
    return trend


def predict_out_of_fold(features: Tensor, targets: Tensor) -> Tensor:
    """Predict each image's relative change of scale [N] with a polynomial that is fitted on the other folds."""
    fold, change = torch.arange(len(targets), device=targets.device) % FOLD_COUNT, torch.zeros_like(targets)
    for holdout_fold in range(FOLD_COUNT):
        change[fold == holdout_fold] = features[fold == holdout_fold] @ _fit_trend(
            features[fold != holdout_fold], targets[fold != holdout_fold]
        )
    return change


def select_shrinkage_factor(compute_errors: Callable[[float], Tensor], standard_errors: float) -> float:
    """Return the factor, 0, 0.25, 0.5 or 1, by which to multiply a fitted trend.

    `compute_errors(factor)` returns the holdout images' errors. The selected factor maximizes the mean error reduction
    minus `standard_errors` standard errors. The result is 0 if that bound is not positive for any factor.
    """
    static_errors, best = compute_errors(0.0), (0.0, 0.0)
    for factor in _SHRINKAGE_FACTORS:
        gains = static_errors - compute_errors(factor)
        lower_bound = (gains.mean() - standard_errors * gains.std() / len(gains) ** 0.5).item()
        best = (lower_bound, factor) if lower_bound > best[0] else best
    return best[1]


def fit_predictor(search: ErrorCurves) -> None:
    """Regress the best scales on the robust ranges, and shrink the fit by its cross-validated error reduction."""
    site, sample = search.site, search.sample
    if site.format.degree == 0 or site.format.kind == "token" or len(sample.ranges) < MIN_IMAGE_COUNT:
        return
    curves, features = search.get_curves_around_best(), make_polynomial_features(sample.ranges, site.format.degree)
    targets = estimate_best_scales(curves)
    change = predict_out_of_fold(features, targets)
    # Among a hundred sites, many would pass a threshold of one standard error by chance.
    if factor := select_shrinkage_factor(
        lambda factor: interpolate_errors(curves, 1 + factor * change), standard_errors=2
    ):
        change = factor * _fit_trend(features, targets)
        site.constant_term.add_(change[0])
        site.trend[: site.format.degree] = change[1:]
