"""I&S-ViT (Zhong et al., 2023): the shift-uniform-log2 softmax quantizer, and training in three stages."""

import math
from dataclasses import replace

import torch

from spq_runtime.calibration import scale_search
from spq_runtime.calibration.fake_quant_model import Batch, FakeQuantLayer
from spq_runtime.calibration.fake_quantizers import FakeQuantizer
from spq_runtime.calibration.layerwise import CalibrationContext, LayerContext
from spq_runtime.calibration.methods import published
from spq_runtime.calibration.reconstruction import ReconstructionConfig, reconstruct_layer

PAPER_CONFIG = ReconstructionConfig(1_000, batch_size=64, weight_lr=4e-5)


def set_shift_uniform_log2(site: FakeQuantizer, shift: int) -> None:
    """Set uniform codes on `log2(x + shift / 256)`, each decoded to an integer power of two minus the shift.

    If `shift` is a power of two, zero maps to zero, so masked keys keep a weight of zero.
    """
    code_count, low = 2**site.format.bits, math.log2(shift)
    step = (math.log2(256 + shift) - low) / (code_count - 1)
    exponents = (low + step * torch.arange(code_count + 1).clamp_max(code_count - 1)).round()
    site.set_levels(1 / step, -low / step, shift, 2**exponents - shift)
    site.static_scale.fill_(1 / 256)


def _search_softmax(layer: FakeQuantLayer, batches: list[Batch]) -> None:
    site = layer.sites["softmax"]
    scale_search.search_softmax(
        layer, batches, [2**power for power in range(7)], lambda shift: set_shift_uniform_log2(site, shift)
    )


def calibrate(context: CalibrationContext) -> None:
    config = context.config
    # The method freezes its quantizers, but ScalePredictor's procedure trains every coefficient, the constant too.
    trains_scales = config.predictor_fit == "paper" and config.scales in ("predicted", "token")
    settings = replace(PAPER_CONFIG, scale_lr=4e-5 if trains_scales else 0)
    settings = published.apply_schedule(
        replace(settings, iterations=200 if config.weight_bits >= 6 else 1000), config, budget_fraction=0.5
    )

    def quantize_activations(layer_context: LayerContext) -> None:
        """Run stages one and two. The per-channel scales after the norms are folded into the weights from the start."""
        published.search_activations(
            layer_context, _search_softmax, reparameterize=layer_context.layer.spec.kind == "block"
        )
        reconstruct_layer(layer_context, replace(settings, inputs="float"))
        layer_context.outputs = layer_context.float_outputs  # this pass reads float inputs only

    def quantize_weights(layer_context: LayerContext) -> None:
        published.round_weights(layer_context.layer, config)
        reconstruct_layer(layer_context, settings)

    published.prepare_model(context)
    for layer in context.network.layers:
        if "softmax" in layer.sites:
            layer.sites["softmax"].has_scale = False
    context.calibrate_layers("Training with float weights", quantize_activations)
    context.calibrate_layers("Training with rounded weights", quantize_weights)
