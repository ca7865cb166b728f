"""Conversion between the fake-quantized model and the quantized model's tensors.

Buffer names in the fake-quantized model become tensor keys in model files, wherever the encoder declares them.
"""

import torch
from torch import Tensor

from spq_runtime.calibration.fake_quant_model import FakeQuantModel
from spq_runtime.models.adapter import FloatModel
from spq_runtime.models.base import QuantizedModel
from spq_runtime.specs.stored_names import STORED_LINEARS
from spq_runtime.utils.module_copy import copy_module


def export_quantized_tensors(network: FakeQuantModel) -> dict[str, Tensor]:
    """Return CPU copies of every tensor that an encoder can declare, by state-dict key. An encoder loads a subset."""
    tensors = {f"embedding.{name}": tensor for name, tensor in network.embedding.named_buffers()}
    for index, layer in enumerate(network.layers):
        layer_tensors = dict(layer.named_buffers(recurse=False))
        for name, site in layer.sites.items():
            assert site.active, f"{name} of layer {index} was never calibrated"
            parts = dict(site.named_buffers()) | {"coefficients": site.compute_coefficients()}
            parts["table"] = site.table[: 2**site.format.bits + 1]
            layer_tensors |= {f"sites.{name}.{part}": tensor for part, tensor in parts.items()}
        for name, linear in layer.linears.items():
            code_multiplier = 2 if layer.get_input_site(name).format.odd_weights else 1
            codes, scale = (linear.compute_codes() * code_multiplier).round(), linear.scale[:, 0] / code_multiplier
            parts = {"codes": codes, "scale": scale, "bias": linear.get_effective_parameters()[1]}
            layer_tensors |= {f"{STORED_LINEARS}.{name}.{part}": tensor for part, tensor in parts.items()}
        tensors |= {f"layers.{index}.{name}": tensor for name, tensor in layer_tensors.items()}
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}


def build_fake_quant_model(model: QuantizedModel) -> FakeQuantModel:
    """Convert `model` to a float32 model on the CPU, with dequantized weights and configured but inactive sites."""
    model, layers = copy_module(model).to("cpu", torch.float32), []
    for quantized_layer in model.encoder.layers:
        weights = {
            f"linears.{name}.weight": part.codes * part.scale[:, None] for name, part in quantized_layer.linears.items()
        }
        biases = {f"linears.{name}.bias": part.bias for name, part in quantized_layer.linears.items()}
        layers.append(quantized_layer.state_dict() | weights | biases)
    embedding = {name: tensor.float() for name, tensor in model.patch_embed.state_dict().items()}
    network = FakeQuantModel(FloatModel(model.architecture, embedding, layers), model.quantization, model)
    network.set_bases(list(model.architecture.bases))
    for layer, quantized_layer in zip(network.layers, model.encoder.layers, strict=True):
        for name, site in layer.sites.items():
            source = quantized_layer.sites[name]
            coefficients = source.coefficients[1:] if source.format.kind == "token" else source.coefficients
            site.format = source.format
            site.static_scale.copy_(coefficients[0])
            site.trend[: len(coefficients) - 1] = coefficients[1:] / coefficients[0]
            site.set_zero_point(int(source.zero_point))
            for part in source.state_dict().keys() - {"coefficients", "zero_point"}:
                getattr(site, part)[: len(getattr(source, part))] = getattr(source, part)
    return network
