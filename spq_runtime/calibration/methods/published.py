"""The initialization and training schedules that BRECQ, QDrop, AdaLog and I&S-ViT share."""

from collections.abc import Callable
from dataclasses import replace

import torch

from spq_runtime.calibration import scale_search, transforms
from spq_runtime.calibration.fake_quant_model import Batch, FakeQuantLayer, get_leading_batches
from spq_runtime.calibration.high_precision import assign_high_precision
from spq_runtime.calibration.layerwise import CalibrationContext, LayerContext
from spq_runtime.calibration.reconstruction import ReconstructionConfig
from spq_runtime.calibration.statistics import collect_statistics
from spq_runtime.calibration.weight_rounding import search_weight_grid
from spq_runtime.config import Config
from spq_runtime.specs.architecture import QKV_SITES
from spq_runtime.specs.formats import get_weight_format

SEARCH_IMAGE_COUNT = 64
SHORT_ITERATIONS, SHORT_BATCH_SIZE = 600, 8


def apply_schedule(
    paper_settings: ReconstructionConfig, config: Config, budget_fraction: float = 1
) -> ReconstructionConfig:
    """Adapt `paper_settings` to `config.schedule` and `config.iterations`.

    In the short schedule this pass gets `budget_fraction` of the iterations, and higher learning rates compensate for
    the smaller number of steps.
    """
    paper_settings = replace(paper_settings, train_trends=config.predictor_fit == "paper")
    if config.schedule == "paper":
        return paper_settings if config.iterations is None else replace(paper_settings, iterations=config.iterations)
    iterations = round(budget_fraction * (SHORT_ITERATIONS if config.iterations is None else config.iterations))
    inverse_iterations = 1 / max(iterations, 50)
    return replace(
        paper_settings,
        iterations=iterations,
        batch_size=SHORT_BATCH_SIZE,
        rounding_lr=paper_settings.rounding_lr and max(paper_settings.rounding_lr, 10 * inverse_iterations),
        scale_lr=paper_settings.scale_lr and 0.1 * inverse_iterations**0.5,
        weight_lr=paper_settings.weight_lr and 0.1 * inverse_iterations**0.5,
        relative_lr=True,
    )


def prepare_model(context: CalibrationContext) -> None:
    transforms.transform_residual(context.network, context.residual_gain, unrotated_channels=None)
    context.network.embedding.fit_range_statistics(context.batches)
    if context.config.mixes_precision:
        assign_high_precision(
            context.network, collect_statistics(context.network, context.batches, context.config.seed), context.config
        )


def round_weights(layer: FakeQuantLayer, config: Config, power: float = 2) -> None:
    for name, linear in layer.linears.items():
        search_weight_grid(linear, get_weight_format(layer.get_input_site(name).format, config), power=power)


def search_uniform(layer: FakeQuantLayer, name: str, sample: scale_search.ActivationSample) -> None:
    if name not in QKV_SITES and layer.sites[name].format.kind == "uniform":
        scale_search.search_zero_point(layer.sites[name], sample)
    scale_search.search_scale(layer.sites[name], sample)


def search_uniform_softmax(layer: FakeQuantLayer, batches: list[Batch]) -> None:
    site = layer.sites["softmax"]
    code_count = 2**site.format.bits
    site.set_zero_point(-code_count // 2)
    scale_search.search_softmax(
        layer, batches, [2 ** (-octave / 2) / (code_count - 1) for octave in range(14)], site.static_scale.fill_
    )


def search_activations(
    layer_context: LayerContext,
    search_softmax: Callable[[FakeQuantLayer, list[Batch]], None] = search_uniform_softmax,
    search_site: Callable[[FakeQuantLayer, str, scale_search.ActivationSample], None] = search_uniform,
    power: float = 2,
    reparameterize: bool = True,
    use_output_error: bool = False,
) -> None:
    """Initialize each site in order from the layer's float inputs.

    The search minimizes the activation's error, or the linear layer's output error if `use_output_error` is set.
    """
    layer, batches = layer_context.layer, get_leading_batches(layer_context.float_inputs, SEARCH_IMAGE_COUNT)
    ranges = torch.cat([batch.ranges for batch in batches])
    for name, shape in layer.spec.linears.items():
        if shape.site in layer.spec.norms and reparameterize:
            _reparameterize(layer, name, batches)
        if name == "proj":
            for part in QKV_SITES:
                values = [layer.split_qkv(batch)[part] for batch in batches]
                search_site(layer, part, scale_search.draw_sample(values, ranges, power=power))
            search_softmax(layer, batches)
        values = [layer.get_linear_input(name, batch) for batch in batches]
        channel_weights = layer.linears[name].weight.square().sum(0) + 1e-30 if use_output_error else None
        search_site(layer, shape.site, scale_search.draw_sample(values, ranges, None, channel_weights, power))
        if name == "qkv":
            _equalize_heads(layer, [layer.run_linear(name, batch) for batch in batches[:4]])
        batches = [layer.run_linear(name, batch) for batch in batches]


def _reparameterize(layer: FakeQuantLayer, linear: str, batches: list[Batch]) -> None:
    """Fold each channel's range into the norm and the weight, as in RepQ-ViT, so that all channels share one scale."""
    rows = torch.cat([layer.get_linear_input(linear, batch).flatten(0, 1) for batch in batches])
    rank = max(1, len(rows) // 1000)
    high, low = rows.topk(rank, 0).values[-1], rows.topk(rank, 0, largest=False).values[-1]
    spans = (high - low).clamp_min((high - low).mean() / 100 + 1e-12)
    transforms.rescale_input(layer, linear, (high + low) / 2, spans.mean() / spans)


def _equalize_heads(layer: FakeQuantLayer, batches: list[Batch]) -> None:
    """Center k and v and apply per-head gains, because the kernels support no zero point for q, k and v."""
    parts = [layer.split_qkv(batch) for batch in batches]
    for name in QKV_SITES[: 2 if "attn_out" in layer.spec.norms else 3]:  # a norm before proj excludes v
        rows = torch.cat([qkv[name].flatten(0, 1) for qkv in parts])
        centered = name == "v" or (name == "k" and not layer.block.rope_heads)
        center = rows.mean(0) * centered
        deviation = (rows - center).square().mean(0).view(layer.block.heads, -1).mean(1).sqrt() + 1e-12
        transforms.scale_heads(layer, name, center, deviation.mean() / deviation)
