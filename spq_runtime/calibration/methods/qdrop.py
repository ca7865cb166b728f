"""QDrop (Wei et al., 2022): joint training of rounding and scales, leaving half the activations unquantized."""

from spq_runtime.calibration.layerwise import CalibrationContext, LayerContext
from spq_runtime.calibration.methods import published
from spq_runtime.calibration.reconstruction import ReconstructionConfig, reconstruct_layer

PAPER_CONFIG = ReconstructionConfig(
    20_000, batch_size=32, rounding_lr=1e-3, scale_lr=4e-5, inputs="mixed", drop_activations=True
)


def calibrate(context: CalibrationContext) -> None:
    def calibrate_layer(layer_context: LayerContext) -> None:
        published.search_activations(layer_context, power=2.4)
        published.round_weights(layer_context.layer, context.config, power=2.4)
        reconstruct_layer(layer_context, published.apply_schedule(PAPER_CONFIG, context.config))

    published.prepare_model(context)
    context.calibrate_layers("Reconstructing", calibrate_layer)
