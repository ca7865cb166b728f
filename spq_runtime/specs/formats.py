"""Select the quantization format of each site and weight for a `Config`."""

from dataclasses import replace
from typing import NamedTuple

from spq_runtime.config import Config
from spq_runtime.specs.architecture import QKV_SITES, Architecture, QuantizerSpec, ResidualBasis

MAX_GROUPED_BITS = 6  # up to here, a code times its group's multiplier fits in int8
MAX_HADAMARD_BITS = 6  # up to here, the hidden layer's Hadamard transform justifies its latency
MAX_ODD_WEIGHT_BITS = 3  # up to here, weights use odd codes, which are symmetric about zero and fit in int4
MAX_LOG_SOFTMAX_BITS = 5  # up to here, uniform levels would round most attention weights to zero


def select_site_format(name: str, follows_norm: bool, config: Config) -> QuantizerSpec:
    """Return the format of the site `name`.

    `follows_norm` marks a norm's output. The norm kernels support neither groups nor the Hadamard transform.
    """
    bits = config.attention_bits if name in (*QKV_SITES, "softmax") else config.activation_bits
    degree, method = config.scale_degree, config.method
    if name == "softmax":
        if method == "fast":
            uniform = bits > MAX_LOG_SOFTMAX_BITS
            return QuantizerSpec(bits, 0, "uniform" if uniform else "log", relative=True, dithered=uniform)
        return QuantizerSpec(
            bits, 0 if method == "is-vit" else degree, "log" if method in ("adalog", "is-vit") else "uniform"
        )
    if follows_norm:
        return QuantizerSpec(bits, 1, "token") if config.scales == "token" else QuantizerSpec(bits, degree)
    if name == "hidden" and method == "adalog":
        return QuantizerSpec(bits, degree, "log")
    grouped = config.scales == "token" and bits <= MAX_GROUPED_BITS and method == "fast"
    hadamard = name == "hidden" and bits <= MAX_HADAMARD_BITS and method == "fast"
    return QuantizerSpec(bits, degree, "grouped" if grouped else "uniform", hadamard)


def select_high_precision_format(name: str, follows_norm: bool, config: Config) -> QuantizerSpec:
    """Return the format of the site `name` if the linear layer that consumes it stays at W8A8."""
    return replace(select_site_format(name, follows_norm, replace(config, activation_bits=8)), weight_bits=8)


class WeightFormat(NamedTuple):
    bits: int
    odd: bool = False  # levels lie at ±0.5, ±1.5, ... steps


def get_weight_format(site: QuantizerSpec, config: Config) -> WeightFormat:
    """Return the weight format of the linear layer whose input has the format `site`."""
    return WeightFormat(site.weight_bits or config.weight_bits, site.odd_weights)


def assign_formats(architecture: Architecture, config: Config) -> Architecture:
    """Return a float model's `architecture` with a format for every site and the identity basis for every stage."""
    layers, odd_weights = [], config.method == "fast" and config.weight_bits <= MAX_ODD_WEIGHT_BITS
    for spec in architecture.layers:
        formats = {name: select_site_format(name, name in spec.norms, config) for name in spec.sites}
        formats |= {
            shape.site: replace(formats[shape.site], odd_weights=odd_weights) for shape in spec.linears.values()
        }
        layers.append(replace(spec, formats=formats))
    return replace(architecture, layers=tuple(layers), bases=(ResidualBasis(),) * len(architecture.stage_widths))
