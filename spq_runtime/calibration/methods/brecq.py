"""BRECQ (Li et al., 2021): block-wise AdaRound with float activations, then training of the activation scales."""

from spq_runtime.calibration.layerwise import CalibrationContext, LayerContext
from spq_runtime.calibration.methods import published
from spq_runtime.calibration.reconstruction import ReconstructionConfig, reconstruct_layer

ROUNDING_CONFIG = ReconstructionConfig(20_000, batch_size=32, rounding_lr=1e-3)
SCALE_CONFIG = ReconstructionConfig(5_000, batch_size=32, scale_lr=4e-4, inputs="float", power=2.4)


def calibrate(context: CalibrationContext) -> None:
    def learn_rounding(layer_context: LayerContext) -> None:
        # The search runs first because it reparameterizes the weights. Its quantizers are inactive during AdaRound.
        published.search_activations(layer_context, power=2.4)
        for site in layer_context.layer.sites.values():
            site.active = False
        published.round_weights(layer_context.layer, context.config, power=2.4)
        reconstruct_layer(layer_context, published.apply_schedule(ROUNDING_CONFIG, context.config, budget_fraction=0.6))

    def learn_scales(layer_context: LayerContext) -> None:
        for site in layer_context.layer.sites.values():
            site.active = True
        reconstruct_layer(layer_context, published.apply_schedule(SCALE_CONFIG, context.config, budget_fraction=0.4))
        layer_context.outputs = layer_context.float_outputs  # this pass reads float inputs only

    published.prepare_model(context)
    context.calibrate_layers("Learning rounding", learn_rounding)
    context.calibrate_layers("Learning scales", learn_scales)
