"""Resumable layer-by-layer calibration, which keeps only one layer's activations in memory."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from spq_kernels.progress import track_progress
from spq_runtime.calibration.fake_quant_model import Batch, FakeQuantLayer, FakeQuantModel
from spq_runtime.calibration.layer_checkpoints import LayerCheckpoints
from spq_runtime.config import Config


@dataclass
class LayerContext:
    """The state for calibrating one layer. A method that already has the outputs may assign the cached properties."""

    index: int
    layer: FakeQuantLayer
    float_network: FakeQuantModel  # all of its quantizers are inactive
    float_inputs: list[Batch]
    inputs: list[Batch]  # the outputs of the preceding quantized layers
    generator: torch.Generator

    @cached_property
    def float_outputs(self) -> list[Batch]:
        return [self.float_network.layers[self.index](batch) for batch in self.float_inputs]

    @cached_property
    def outputs(self) -> list[Batch]:
        return [self.layer(batch) for batch in self.inputs]


@dataclass
class CalibrationContext:
    """The model, images and settings that a calibration method receives."""

    network: FakeQuantModel
    batches: list[Tensor]  # the images, split by `FakeQuantModel.split_images`
    config: Config
    checkpoints: LayerCheckpoints
    residual_gain: float

    def list_images(self) -> list[Tensor]:
        """Return a view [C, H, W] of each image in `batches`."""
        return [image for batch in self.batches for image in batch]

    @cached_property
    def float_network(self) -> FakeQuantModel:
        """An unquantized copy of `network`, in the basis that it has at the first access."""
        return copy.deepcopy(self.network)

    def calibrate_layers(self, title: str, calibrate: Callable[[LayerContext], None]) -> None:
        """Call `calibrate` on each layer that has no checkpoint. `title` names the progress bar and the checkpoints."""
        float_network = self.float_network
        float_inputs = inputs = [self.network.embedding(images) for images in self.batches]
        for index in track_progress(range(len(self.network.layers)), title):
            # Each layer has its own seed, so that a resumed run draws the same values as an uninterrupted run.
            generator = torch.Generator().manual_seed(self.config.seed * 1000 + index)
            layer_context = LayerContext(
                index, self.network.layers[index], float_network, float_inputs, inputs, generator
            )
            if not self.checkpoints.restore(title, index, layer_context.layer):
                calibrate(layer_context)
                self.checkpoints.store(title, index, layer_context.layer)
            if index + 1 < len(self.network.layers):
                float_inputs, inputs = layer_context.float_outputs, layer_context.outputs
