"""AdaLog (Wu et al., 2024): log quantizers with a searched base after the softmax and the GELU."""

from dataclasses import replace

from spq_runtime.calibration import scale_search
from spq_runtime.calibration.fake_quant_model import Batch, FakeQuantLayer
from spq_runtime.calibration.layerwise import CalibrationContext, LayerContext
from spq_runtime.calibration.methods import published
from spq_runtime.calibration.reconstruction import ReconstructionConfig, reconstruct_layer

PAPER_CONFIG = ReconstructionConfig(
    20_000, batch_size=32, rounding_lr=1e-3, scale_lr=4e-5, inputs="float", loss_weight=0.1
)
BASES = range(10, 138)  # the paper's q: levels are q / 37 octaves apart
# The negated minimum of each activation function.
SHIFTS = {"gelu": 0.16997124, "gelu_tanh": 0.17004075, "quick_gelu": 0.16361, "silu": 0.27846454}


def _get_nearby_bases(base: int) -> list[int]:
    return [nearby for nearby in range(base - 4, base + 5) if nearby in BASES]


def _search_softmax(layer: FakeQuantLayer, batches: list[Batch]) -> None:
    site = layer.sites["softmax"]
    site.static_scale.fill_(1 / 255)

    def apply(base: int) -> None:
        site.set_log_levels(base / 37)

    coarse = scale_search.search_softmax(layer, batches, BASES[::8], apply)
    scale_search.search_softmax(
        layer, batches, [2 ** (-octave / 2) / 255 for octave in range(8)], site.static_scale.fill_
    )
    scale_search.search_softmax(layer, batches, _get_nearby_bases(coarse), apply)


def _search_site(layer: FakeQuantLayer, name: str, sample: scale_search.ActivationSample) -> None:
    site = layer.sites[name]
    if site.format.kind != "log":
        published.search_uniform(layer, name, sample)
        return
    # Shift the values to be positive for the logarithm. fc2's bias cancels the shift, using the rounded weight.
    shift = -sample.rows.min().item() if layer.block.gated else SHIFTS[layer.block.activation]
    site.shift += shift
    layer.linears["fc2"].input_shift += shift
    sample = replace(sample, rows=sample.rows + shift)

    def apply(candidate: tuple[int, float]) -> None:
        site.set_log_levels(candidate[0] / 37)
        site.static_scale.fill_(candidate[1])

    # Search (base, scale) from coarse to fine. Most values are near the shift, so the scale needs a fine grid.
    best = (BASES[0], sample.rows.max().item() / 255)
    for bases, octaves in (
        (BASES[:64:6], [-step / 2 for step in range(6)]),
        (None, [step / 16 for step in range(-4, 5)]),
    ):
        candidates = [
            (base, best[1] * 2**octave) for base in bases or _get_nearby_bases(best[0])[::2] for octave in octaves
        ]
        best = scale_search.apply_best_candidate(candidates, apply, lambda: sample.compute_errors(site, 16))
    site.active = True


def calibrate(context: CalibrationContext) -> None:
    config = context.config

    def calibrate_layer(layer_context: LayerContext) -> None:
        has_equal_bits = config.weight_bits == config.activation_bits
        published.search_activations(
            layer_context, _search_softmax, _search_site, reparameterize=has_equal_bits, use_output_error=True
        )
        published.round_weights(layer_context.layer, config)
        reconstruct_layer(layer_context, published.apply_schedule(PAPER_CONFIG, config))
        layer_context.outputs = layer_context.float_outputs  # every layer reads float inputs

    published.prepare_model(context)
    context.calibrate_layers("Reconstructing", calibrate_layer)
