"""Training of the scale polynomials on top of a finished static calibration, validated on the model's output.

A block's own error is no guide: a smaller scale can lower it on holdout images and still raise the model's KL.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from spq_runtime.calibration.fake_quant_model import FakeQuantModel
from spq_runtime.calibration.fake_quantizers import MIN_CONSTANT_TERM
from spq_runtime.calibration.layerwise import CalibrationContext, LayerContext
from spq_runtime.calibration.output_error import compute_task_errors
from spq_runtime.calibration.predictor import MIN_IMAGE_COUNT, make_polynomial_features, select_shrinkage_factor
from spq_runtime.calibration.reconstruction import ReconstructionConfig, reconstruct_layer
from spq_runtime.specs.architecture import iter_sites
from spq_runtime.utils.torch_modes import use_fast_matmuls

MAX_ITERATIONS, BUDGET_FRACTION = 150, 0.25  # the fraction is of `Config.iterations`
BATCH_SIZE, RELATIVE_LR = 8, 0.01


@contextmanager
def suspend_trends(network: FakeQuantModel) -> Iterator[None]:
    """Evaluate each scale as a constant, so that training is bitwise equal to training with static scales.

    A polynomial with zero trend has the same values, but its gradient is summed in another order.
    """
    sites = [site for _, site in iter_sites(network.layers)]
    for site in sites:
        site.applies_trend = False
    yield
    for site in sites:
        site.applies_trend = True


def train_trends(context: CalibrationContext) -> None:
    """Learn how each scale varies around its static value, and keep as much of that as lowers the output's error.

    Half of the images train the polynomials, and the other half select one shrinkage factor for the whole model. If
    that is 0, every scale stays static.
    """
    network, iterations = context.network, context.config.iterations
    sites = [site for _, site in iter_sites(network.layers) if site.has_trend]
    images = context.list_images()
    if not sites or iterations == 0 or len(images) < MIN_IMAGE_COUNT:
        return
    steps = MAX_ITERATIONS if iterations is None else min(MAX_ITERATIONS, max(1, round(BUDGET_FRACTION * iterations)))
    settings = ReconstructionConfig(steps, BATCH_SIZE, scale_lr=RELATIVE_LR, relative_lr=True, train_trends=True)
    static_constants = {site: site.constant_term.clone() for _, site in iter_sites(network.layers)}

    def train_layer(layer_context: LayerContext) -> None:
        reconstruct_layer(layer_context, settings)
        ranges = torch.cat([batch.ranges for batch in layer_context.inputs])
        mean_powers = make_polynomial_features(ranges, 3).mean(0)[1:]
        for site in layer_context.layer.sites.values():  # restore the mean scale, and keep only relative changes
            site.trend.mul_(
                static_constants[site] / (site.constant_term + site.trend @ mean_powers).clamp_min(MIN_CONSTANT_TERM)
            )
            site.constant_term.copy_(static_constants[site] - site.trend @ mean_powers)

    training_context = copy.copy(context)  # shares the float network
    training_context.batches = network.split_images(images[::2])
    training_context.calibrate_layers("Learning trends", train_layer)
    trained = [(site, site.constant_term.clone(), site.trend.clone()) for site in sites]
    holdout = network.split_images(images[1::2])

    def apply_factor(factor: float) -> None:
        for site, constant, trend in trained:
            site.constant_term.copy_(static_constants[site].lerp(constant, factor))
            site.trend.copy_(trend * factor)

    def compute_errors(factor: float) -> Tensor:
        apply_factor(factor)
        outputs = map(network, holdout)
        return torch.cat([compute_task_errors(network, *pair) for pair in zip(outputs, expected, strict=True)])

    with use_fast_matmuls():
        expected = [context.float_network(batch) for batch in holdout]
        apply_factor(select_shrinkage_factor(compute_errors, standard_errors=1.5))
