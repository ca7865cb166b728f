"""The calibration pipeline: build the fake-quantized model, run a method, and convert the result."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from spq_runtime import models
from spq_runtime.calibration.convert import export_quantized_tensors
from spq_runtime.calibration.fake_quant_model import FakeQuantModel
from spq_runtime.calibration.layer_checkpoints import LayerCheckpoints
from spq_runtime.calibration.layerwise import CalibrationContext
from spq_runtime.calibration.methods import adalog, brecq, fast, is_vit, qdrop
from spq_runtime.calibration.transforms import compute_residual_gain, fit_embedding_to_fp16, fit_inner_norms_to_fp16
from spq_runtime.calibration.trend_training import suspend_trends, train_trends
from spq_runtime.config import Config, Method
from spq_runtime.data.image_lists import batch_images
from spq_runtime.models.adapter import FloatModel, unwrap_model
from spq_runtime.models.base import QuantizedModel
from spq_runtime.models.swap import swap_encoder
from spq_runtime.specs.formats import assign_formats
from spq_runtime.utils.module_copy import copy_module

METHODS: dict[Method, Callable[[CalibrationContext], None]] = {
    "fast": fast.calibrate,
    "brecq": brecq.calibrate,
    "qdrop": qdrop.calibrate,
    "adalog": adalog.calibrate,
    "is-vit": is_vit.calibrate,
}


def prepare_fake_quant_model(
    float_model: nn.Module, source: FloatModel, config: Config, device: torch.device
) -> FakeQuantModel:
    """Build the fake-quantized form of `float_model` on `device`, with every quantizer inactive."""
    source = replace(source, architecture=assign_formats(source.architecture, config))
    head_model = swap_encoder(copy_module(float_model), models.create_empty_model(source.architecture, config), {})
    del head_model.encoder
    return FakeQuantModel(source, config, head_model.to(device)).to(device)


def calibrate_model(
    network: FakeQuantModel,
    images: Sequence[Tensor],
    config: Config,
    checkpoints: LayerCheckpoints,
    method: Callable[[CalibrationContext], None] | None = None,
) -> None:
    """Calibrate `network` on `images`, each [C, H, W], with `method`, or with `config.method` if `method` is None."""
    method = method or METHODS[config.method]
    peak_index = int(torch.stack([image.abs().max() for image in images]).argmax())
    probe_indices = sorted({*range(min(8, len(images))), peak_index})
    probe_batches = list(batch_images((images[index] for index in probe_indices), len(probe_indices)))
    fit_embedding_to_fp16(network.embedding, probe_batches)
    fit_inner_norms_to_fp16(network, probe_batches)
    batches, residual_gain = network.split_images(images), compute_residual_gain(network, probe_batches)
    context = CalibrationContext(network, batches, config, checkpoints, residual_gain)
    if config.method != "fast" and config.predictor_fit == "validated":
        with suspend_trends(network):
            method(context)
        train_trends(context)
    else:
        method(context)


def build_quantized_model(
    float_model: nn.Module, source: FloatModel, network: FakeQuantModel, config: Config
) -> QuantizedModel:
    """Convert the calibrated `network` to a quantized model on the CPU. `float_model` is not modified."""
    quantized_model = models.create_empty_model(network.architecture, config)
    tensors = export_quantized_tensors(network)
    models.load_tensors(quantized_model.encoder, {name: tensors[name] for name in quantized_model.encoder.state_dict()})
    model = copy_module(float_model)
    for name, parameter in unwrap_model(model).named_parameters():
        if name in source.head:
            parameter.data = parameter.clone()  # `swap_encoder` rounds it in place
    return swap_encoder(model, quantized_model, source.head)
