"""The default method: function-preserving transforms, one closed-form pass, and optional training."""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from spq_runtime.calibration import scale_search, transforms
from spq_runtime.calibration.augmentation import add_plain_backgrounds, make_outline_images
from spq_runtime.calibration.balancing import balance_channels, balance_heads
from spq_runtime.calibration.distillation import distill_model
from spq_runtime.calibration.fake_quant_model import Batch, FakeQuantLayer, FakeQuantModel
from spq_runtime.calibration.hidden_ranges import fit_hidden_ranges
from spq_runtime.calibration.high_precision import assign_high_precision
from spq_runtime.calibration.layerwise import CalibrationContext, LayerContext
from spq_runtime.calibration.predictor import fit_predictor
from spq_runtime.calibration.statistics import SiteStatistics, collect_statistics, extend_hidden_extrema
from spq_runtime.calibration.weight_rounding import measure_moments, round_linear, search_weight_grid, winsorize_targets
from spq_runtime.config import Config
from spq_runtime.specs.architecture import QKV_SITES
from spq_runtime.specs.formats import get_weight_format
from spq_runtime.utils.torch_modes import use_exact_matmuls, use_fast_matmuls

MIN_REFIT_BITS = 6  # with fewer activation bits and per-image scales, input noise makes the refit harmful
TWO_BIT_TOKEN_WEIGHT_POWER = 0.75  # 2-bit weights would otherwise overfit the few most sensitive tokens
MAX_TWO_SIDED_BITS = 6  # with more weight bits, compensation between rows gains too little for its run time
MAX_FIT_STRIDE, MIN_FIT_IMAGE_COUNT = 3, 64
OUTLINE_MARGIN = 1.1  # the outline images are too few to reach the peaks of all line drawings


@dataclass(frozen=True)
class FastCalibrator:
    """The `fast` method. Each field enables one step; the field names are labels in the ablation study's results."""

    plain_backgrounds: bool = True
    rotate_stream: bool = True
    rotate_heads: bool = True
    balance: bool = True
    mix_hidden: bool = True
    weigh_tokens: bool = True
    refit: bool = True
    compensate: bool = True

    def __call__(self, context: CalibrationContext) -> None:
        network, config = context.network, context.config
        images = context.list_images()
        unrotated_channels = (
            transforms.find_massive_channels(network, network.split_images(images[:8])) if self.rotate_stream else None
        )
        transforms.transform_residual(network, context.residual_gain, unrotated_channels)
        if self.plain_backgrounds:
            images = add_plain_backgrounds(images, config.seed)
        context.batches, range_batches = map(network.split_images, _partition_images(images, network, config))
        outline_batches = network.split_images(make_outline_images(images))
        del images  # views that would keep the original batches in memory
        network.embedding.fit_range_statistics(context.batches + range_batches)
        statistics = collect_statistics(
            network, context.batches, config.seed, include_outputs=config.weight_bits <= MAX_TWO_SIDED_BITS
        )
        extend_hidden_extrema(network, range_batches, statistics)
        extend_hidden_extrema(network, outline_batches, statistics, OUTLINE_MARGIN)
        del range_batches, outline_batches
        if config.mixes_precision:
            assign_high_precision(network, statistics, config)
        sensitivities = [_transform_layer(*pair, config, self) for pair in zip(network.layers, statistics, strict=True)]

        def quantize(layer_context: LayerContext) -> None:
            layer_context.outputs = _quantize_layer(
                layer_context, config, statistics[layer_context.index], sensitivities[layer_context.index], self
            )

        with use_fast_matmuls():
            context.calibrate_layers("Quantizing", quantize)
        if config.iterations:
            distill_model(context)
        for layer in network.layers:
            # A dithered softmax has no bias to correct, so it stayed inactive to allow fused attention.
            if "softmax" in layer.sites:
                layer.sites["softmax"].active = True


calibrate = FastCalibrator()


def _is_8_bit_classifier(network: FakeQuantModel, config: Config) -> bool:
    """Return whether a winsorized fit on a subset suffices. For a backbone it degrades the tokens of unusual images."""
    min_bits = min(config.weight_bits, config.activation_bits, config.attention_bits)
    return min_bits == 8 and network.architecture.head.classes > 0


def _partition_images(
    images: list[Tensor], network: FakeQuantModel, config: Config
) -> tuple[list[Tensor], list[Tensor]]:
    """Return the images for the statistics and the fit, and those that only extend the hidden layers' ranges."""
    stride = min(MAX_FIT_STRIDE, len(images) // MIN_FIT_IMAGE_COUNT)
    if stride <= 1 or config.iterations or not _is_8_bit_classifier(network, config):
        return images, []
    return images[::stride], [image for index, image in enumerate(images) if index % stride]


def _transform_layer(
    layer: FakeQuantLayer, statistics: dict[str, SiteStatistics], config: Config, options: FastCalibrator
) -> dict[str, Tensor]:
    """Apply the function-preserving transforms to `layer`, and return each site's new channel sensitivities."""
    use_hadamard = layer.spec.kind == "block" and options.mix_hidden and layer.spec.formats["hidden"].hadamard
    sensitivities = {}
    for linear, (site, *_) in layer.spec.linears.items() if options.balance else ():
        if site in layer.spec.norms or (site == "hidden" and use_hadamard):
            sensitivities[site] = balance_channels(layer, linear, statistics[site])
        elif site == "hidden" and layer.sites[site].format.kind == "uniform":
            fit_hidden_ranges(layer, statistics[site], get_weight_format(layer.sites[site].format, config).bits)
    if layer.spec.kind == "block":
        sensitivities |= balance_heads(layer, statistics, options.rotate_heads)
        layer.sites["softmax"].has_scale = False  # the row's maximum is always the top level
    if use_hadamard:
        transforms.apply_hidden_hadamard(layer)
        sensitivities.pop("hidden", None)  # the transform equalizes the channels
    return sensitivities


def _quantize_layer(
    layer_context: LayerContext,
    config: Config,
    statistics: dict[str, SiteStatistics],
    sensitivities: dict[str, Tensor],
    options: FastCalibrator,
) -> list[Batch]:
    """Fit each linear layer in order to produce the float model's output from its quantized input."""
    layer, float_batches, batches = layer_context.layer, layer_context.float_inputs, layer_context.inputs
    float_layer = layer_context.float_network.layers[layer_context.index]
    ranges, sizes = torch.cat([batch.ranges for batch in batches]), [len(batch.ranges) for batch in batches]
    refit = options.refit and (config.activation_bits >= MIN_REFIT_BITS or config.scales == "token")

    def get_token_weights(name: str) -> Tensor:
        weights = statistics[name].token_weights
        if config.weight_bits == 2:
            weights = weights**TWO_BIT_TOKEN_WEIGHT_POWER
        return weights if options.weigh_tokens else weights.sign()

    def fit_site(name: str, values: list[Tensor]) -> None:
        site = layer.sites[name]
        site.active = True
        if site.scale_is_fixed:
            return
        sample = scale_search.draw_sample(values, ranges, get_token_weights(name), sensitivities.get(name))
        if name == "hidden" and site.format.kind == "uniform" and not site.format.hadamard:
            scale_search.search_zero_point(site, sample)
        fit_predictor(scale_search.search_scale(site, sample))

    for name, linear in layer.linears.items():
        site = layer.spec.linears[name].site
        weight_format = get_weight_format(layer.sites[site].format, config)
        if name == "proj":
            parts = [layer.split_qkv(batch) for batch in batches]
            for part in QKV_SITES:
                fit_site(part, [qkv[part] for qkv in parts])
            del parts
            _fit_softmax(layer, batches)
        float_batches = [float_layer.run_linear(name, batch) for batch in float_batches]
        inputs = [layer.get_linear_input(name, batch) for batch in batches]
        batches = [batch._replace(intermediate=None) for batch in batches]
        fit_site(site, inputs)
        for index, batch in enumerate(batches):
            inputs[index] = layer.sites[site](inputs[index], batch.ranges)
        if statistics[site].token_count > linear.weight.shape[1]:
            targets = map(partial(_compute_target, layer), float_batches, batches)
            if _is_8_bit_classifier(layer_context.float_network, config):
                targets = map(partial(winsorize_targets, linear), inputs, targets)
            weights = [
                part[:, : x.shape[1]] for part, x in zip(get_token_weights(site).split(sizes), inputs, strict=True)
            ]
            moments = measure_moments(linear, zip(inputs, targets, weights, strict=True))
            with use_exact_matmuls():
                round_linear(
                    linear, weight_format, moments, statistics[site].output_sensitivity, refit, options.compensate
                )
        else:  # with no more tokens than input channels, the input covariance is singular
            search_weight_grid(linear, weight_format)
        weight, bias = linear.get_effective_parameters()
        batches = [layer.apply_linear_output(name, batch, F.linear(inputs.pop(0), weight, bias)) for batch in batches]
    layer_context.float_outputs = float_batches
    return batches


def _compute_target(layer: FakeQuantLayer, float_batch: Batch, batch: Batch) -> Tensor:
    """Return a linear layer's target output. A layer that adds to the residual also cancels its accumulated error."""
    if float_batch.intermediate is not None:
        return float_batch.intermediate
    return float_batch.residual if layer.spec.kind == "merge" else float_batch.residual - batch.residual


def _fit_softmax(layer: FakeQuantLayer, batches: list[Batch]) -> None:
    site = layer.sites["softmax"]
    code_count = 2**site.format.bits
    if site.format.kind == "log":
        site.static_scale.fill_(1 / 255)
        scale_search.search_softmax(layer, batches, [span / code_count for span in range(4, 13)], site.set_log_levels)
    else:
        site.static_scale.fill_(1 / (code_count - 1))
        site.set_zero_point(-code_count // 2)
