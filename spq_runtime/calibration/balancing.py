"""Selection of each site's center and gains from its statistics.

Output error is proportional to `sum(variance) * sum(sensitivity)`: rounding noise grows with a site's total variance,
and its cost grows with the total sensitivity. The product is minimal when variance equals sensitivity in every
direction, which scaling each channel by `(sensitivity / variance) ** 0.25` achieves.
"""

import torch
from torch import Tensor

from spq_runtime.calibration import transforms
from spq_runtime.calibration.fake_quant_model import FakeQuantLayer
from spq_runtime.calibration.statistics import SiteStatistics
from spq_runtime.specs.rotation import make_hadamard_hartley_matrix

DAMPING = 0.01
# The class token dominates a head's output sensitivity, so that matrix is estimated from about one sample per image.
SENSITIVITY_DAMPING = 0.2
# The limit on a channel's peak, as a multiple of the median peak. A rare outlier barely changes the variance, but it
# determines the range.
PEAK_LIMIT = 1.5
VARIANCE_FLOOR = 1e-5  # relative to the second moment; a smaller variance is floating-point cancellation error


def _add_damping(values: Tensor) -> Tensor:
    return values.clamp_min(0) + DAMPING * values.clamp_min(0).mean() + 1e-30


def _compute_gains(variance: Tensor, sensitivity: Tensor) -> Tensor:
    """Return the balancing gains, normalized so that the mean variance after scaling is 1."""
    variance, sensitivity = _add_damping(variance.double()), _add_damping(sensitivity.double())
    gains = (sensitivity / variance) ** 0.25
    return (gains / (gains.square() * variance).mean().sqrt()).clamp(1e-8, 1e8).float()


def _compute_matrix_power(matrices: Tensor, exponent: float) -> Tensor:
    values, vectors = torch.linalg.eigh(matrices)
    return vectors * values.clamp_min(1e-300)[:, None] ** exponent @ vectors.mT


def _compute_mean_diagonal(matrices: Tensor) -> Tensor:
    return matrices.diagonal(dim1=1, dim2=2).mean(1)


def _compute_balancing_matrices(covariance: Tensor, sensitivity: Tensor, sensitivity_damping: float) -> Tensor:
    """Return T [heads, D, D] such that T^T covariance T is proportional to T^-1 sensitivity T^-T.

    T includes an orthogonal factor that spreads the variance over all channels.
    """
    identity = torch.eye(covariance.shape[-1], device=covariance.device)
    covariance, sensitivity = (
        matrices.double() / _compute_mean_diagonal(matrices).clamp_min(1e-30)[:, None, None] + damping * identity
        for matrices, damping in ((covariance, DAMPING), (sensitivity, sensitivity_damping))
    )
    root, inverse_root = _compute_matrix_power(covariance, 0.5), _compute_matrix_power(covariance, -0.5)
    square = inverse_root @ _compute_matrix_power(root @ sensitivity @ root, 0.5) @ inverse_root
    return (_compute_matrix_power(square, 0.5) @ make_hadamard_hartley_matrix(len(identity)).to(square)).float()


def _compute_centered_moment(statistics: SiteStatistics, center: Tensor) -> Tensor:
    """Return each head's second moment about `center`, [heads, D, D]."""
    mean, center = (vector.view(len(statistics.moment), -1, 1) for vector in (statistics.mean, center))
    moment = statistics.moment - mean @ center.mT - center @ mean.mT + center @ center.mT
    floor = VARIANCE_FLOOR * _compute_mean_diagonal(statistics.moment)[:, None].expand(moment.shape[:2])
    # The floor keeps the result positive definite even for a constant site.
    return _compute_matrix_power(moment.double(), 1).float() + torch.diag_embed(floor)


def balance_channels(layer: FakeQuantLayer, linear: str, statistics: SiteStatistics) -> Tensor:
    """Center and balance the input of `linear`, a norm's output or the hidden layer. Return its new sensitivity [C]."""
    center, variance, sensitivity = (
        statistics.mean,
        (statistics.moment - statistics.mean.square()).clamp_min(VARIANCE_FLOOR * statistics.moment),
        statistics.sensitivity,
    )
    if linear != "fc2":
        gains = _compute_gains(variance, sensitivity)
        assert statistics.minimum is not None and statistics.maximum is not None
        peaks = torch.maximum(statistics.maximum.amax(0) - center, center - statistics.minimum.amin(0)) * gains + 1e-30
        gains = gains * (PEAK_LIMIT * peaks.median() / peaks).clamp(1e-3, 1)
    else:  # a hidden channel with a small variance in calibration may have a larger one on other images
        gains = _compute_gains(variance + variance.median() / 10, sensitivity + sensitivity.median() / 10)
    transforms.rescale_input(layer, linear, center, gains)
    return _add_damping(statistics.sensitivity) / gains.square()


def balance_heads(layer: FakeQuantLayer, statistics: dict[str, SiteStatistics], rotate: bool) -> dict[str, Tensor]:
    """Balance q against k, and v against proj, within and across heads. Return each site's new sensitivity [C]."""
    q, k, v, out = (statistics[name] for name in ("q", "k", "v", "attn_out"))
    zero, has_rope = torch.zeros_like(q.mean), layer.block.rope_heads > 0
    can_rotate_qk = not has_rope and layer.block.head_norm_eps is None  # RoPE and head norms depend on the basis
    identity = torch.eye(layer.block.head_width, device=zero.device).expand_as(q.moment)
    # Softmax is invariant to a constant added to every key, unless RoPE rotates the keys.
    centers = {"q": zero, "k": zero if has_rope else k.mean, "v": out.mean}
    moments = {"q": q.moment, "k": _compute_centered_moment(k, centers["k"])}
    query_transform = (
        _compute_balancing_matrices(moments["q"], moments["k"], DAMPING) if rotate and can_rotate_qk else identity
    )
    head_transforms, sensitivities = {"q": query_transform, "k": torch.linalg.inv(query_transform).mT}, {}
    if "attn_out" not in layer.spec.norms:  # proj cannot invert a transform of v through a norm
        moments["v"] = (_compute_centered_moment(out, out.mean) + _compute_centered_moment(v, out.mean)) / 2
        head_transforms["v"] = (
            _compute_balancing_matrices(moments["v"], out.sensitivity, SENSITIVITY_DAMPING) if rotate else identity
        )
    for name, matrices in head_transforms.items():
        inverse = torch.linalg.inv(matrices)
        sensitivity = _compute_mean_diagonal(
            inverse @ (out if name == "v" else statistics[name]).sensitivity @ inverse.mT
        )
        gains = _compute_gains(_compute_mean_diagonal(matrices.mT @ moments[name] @ matrices), sensitivity)
        transforms.transform_heads(layer, name, centers[name], matrices)
        transforms.scale_heads(layer, name, zero, gains)
        sensitivities[name] = (_add_damping(sensitivity) / gains.square()).repeat_interleave(layer.block.head_width)
    return sensitivities | {"attn_out": sensitivities["v"]} if "v" in sensitivities else sensitivities
