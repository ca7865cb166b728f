"""Measure how well the robust range predicts each site's optimal scale, and each site's rounding error."""

from collections import defaultdict
from dataclasses import dataclass, replace
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn

from spq_kernels import Scale
from spq_kernels.reference.rounding import evaluate_scale
from spq_runtime import models
from spq_runtime.calibration import pipeline, predictor, scale_search, validation
from spq_runtime.calibration.fake_quant_model import FakeQuantModel
from spq_runtime.calibration.layer_checkpoints import LayerCheckpoints
from spq_runtime.calibration.layerwise import CalibrationContext, LayerContext
from spq_runtime.calibration.methods import published
from spq_runtime.calibration.statistics import probe_sites
from spq_runtime.config import Config
from spq_runtime.errors import DataError
from spq_runtime.specs.architecture import iter_sites
from spq_runtime.utils.module_copy import copy_module_as_float32
from spq_runtime.utils.torch_modes import use_exact_arithmetic

MIN_PREDICTABLE_R2 = 0.25


@dataclass(frozen=True)
class SiteAnalysis:
    """The results for one activation site. Each tensor has shape [N], with one value per image."""

    layer: int
    site: str
    ranges: Tensor  # the robust range, clamped as the model clamps it
    optimal_scales: Tensor  # the scale with the least error in the output
    model_scales: Tensor  # from the model's polynomial
    fitted_scales: Tensor  # from a polynomial fitted to `optimal_scales`
    r2: float  # the cross-validated R² of that fit
    error_fraction: float  # this site's fraction of the KL that activation rounding adds, to first order


def _initialize_float_sites(context: CalibrationContext) -> None:
    """Search each site's static scale as the published methods do, and leave the model in floating point."""

    def search_layer(layer_context: LayerContext) -> None:
        published.search_activations(layer_context)
        layer_context.outputs = layer_context.float_outputs
        for site in layer_context.layer.sites.values():
            site.active = False

    published.prepare_model(context)
    context.calibrate_layers("Searching scales", search_layer)


def prepare_float_network(model: nn.Module, images: Tensor, config: Config) -> FakeQuantModel:
    """Return the float timm `model` with a uniform static quantizer at each site, fitted on `images` but inactive.

    Raises:
        UnsupportedModelError: If `quantize` would refuse `model`.
    """
    config, device = replace(config, method="brecq", scales="static"), torch.device("cpu")
    with use_exact_arithmetic(device):
        family = models.get_family(model := copy_module_as_float32(model))
        validation.check_weights(model)
        network = pipeline.prepare_fake_quant_model(model, family.read(model), config, device)
        validation.check_equivalence(family, model, network, images[:1])
        pipeline.calibrate_model(network, list(images), config, LayerCheckpoints(None, ""), _initialize_float_sites)
    return network


@torch.no_grad()
def analyze_scales(fake_quant_model: FakeQuantModel, images: Tensor, degree: int) -> list[SiteAnalysis]:
    """Analyze the inactive sites of `fake_quant_model` on preprocessed `images` [N, C, H, W].

    The softmax site is skipped, because the float attention used here never materializes its input.

    Raises:
        DataError: If there are fewer than `predictor.MIN_IMAGE_COUNT` images.
    """
    if len(images) < predictor.MIN_IMAGE_COUNT:
        raise DataError(f"scale analysis needs at least {predictor.MIN_IMAGE_COUNT} images, got {len(images)}")
    sites, measurements = dict(iter_sites(fake_quant_model.layers)), defaultdict(list)

    def record_site(key: tuple[int, str], x: Tensor, gradient: Tensor, ranges: Tensor) -> None:
        sample = scale_search.sample_by_gradient(x, gradient, ranges)
        measurements[key].append(
            (scale_search.compute_error_curves(sites[key], sample), sample.compute_errors(sites[key]), ranges)
        )

    probe_sites(fake_quant_model, fake_quant_model.split_images(images), 0, record_site)
    concatenated = {
        key: [*map(torch.cat, zip(*measurements[key], strict=True))] for key in sites if key in measurements
    }
    total_error, analyses = sum(errors.sum().item() for _, errors, _ in concatenated.values()), []
    mean, inverse_deviation = fake_quant_model.embedding.statistics[:2]
    for key, (curves, errors, ranges) in concatenated.items():
        site, features = sites[key], predictor.make_polynomial_features(ranges, max(1, degree))
        optimal_scales = predictor.estimate_best_scales(curves) * site.static_scale
        relative = optimal_scales / optimal_scales.mean() - 1
        unexplained = (relative - predictor.predict_out_of_fold(features, optimal_scales)).square().sum()
        model_scales = evaluate_scale(Scale(site.compute_polynomial(), ranges))
        analyses.append(
            SiteAnalysis(
                *key,
                ranges=ranges[:, 0] / inverse_deviation + mean,
                optimal_scales=optimal_scales,
                model_scales=model_scales.flatten().expand_as(optimal_scales),
                fitted_scales=features @ predictor.fit_ridge(features, optimal_scales),
                r2=1 - (unexplained / relative.square().sum().clamp_min(1e-12)).item(),
                error_fraction=errors.sum().item() / total_error,
            )
        )
    return analyses


def tabulate_r2(analyses: list[SiteAnalysis]) -> dict[str, list[float | None]]:
    """Return each site name's R² by layer, with None where a layer has no such site."""
    r2_by_site: dict[str, list[float | None]] = defaultdict(lambda: [None] * (analyses[-1].layer + 1))
    for analysis in analyses:
        r2_by_site[analysis.site][analysis.layer] = analysis.r2
    return dict(r2_by_site)


def summarize_by_depth(analyses: list[SiteAnalysis]) -> list[dict[str, Any]]:
    """Summarize R² in each third of the layers."""
    thirds = defaultdict(list)
    for analysis in analyses:
        thirds[3 * analysis.layer // (analyses[-1].layer + 1)].append(analysis)
    return [
        {
            "layers": [third[0].layer, third[-1].layer],
            "sites": len(third),
            "predictable_sites": sum(analysis.r2 >= MIN_PREDICTABLE_R2 for analysis in third),
            "median_r2": median(analysis.r2 for analysis in third),
            "max_r2": max(analysis.r2 for analysis in third),
            "error_share": sum(analysis.error_fraction for analysis in third),
        }
        for third in thirds.values()
    ]
