"""List the kernel launches of one forward pass, with no GPU, weights or calibration."""

import torch
from torch import Tensor, nn

from spq_kernels.plans.targets import Target
from spq_kernels.runtime.launch import Launch
from spq_kernels.runtime.program_cache import override_executor
from spq_kernels.runtime.recorder import collect_launches
from spq_kernels.testing.fake_device import DryRunExecutor
from spq_runtime import models
from spq_runtime.config import Config
from spq_runtime.models.base import QuantizedModel
from spq_runtime.specs.formats import assign_formats


def build_meta_model(model: nn.Module, config: Config | None = None) -> QuantizedModel:
    """Return a quantized fp16 model on meta tensors, with the architecture of `model`.

    `model` is a quantized model, which keeps its config, or a float model on any device, to which `config` applies.
    """
    if isinstance(model, QuantizedModel):
        architecture, config = model.architecture, model.quantization
    else:
        config = config or Config()
        with torch.device(next(model.parameters()).device), torch.no_grad():
            architecture = assign_formats(models.get_family(model).read(model).architecture, config)
    return models.create_empty_model(architecture, config).to("meta").half()


def make_meta_images(model: QuantizedModel, batch_size: int, image_size: int | None = None) -> Tensor:
    """Return an fp16 meta tensor [batch_size, C, H, W] of `image_size`, or else of the model's input size."""
    embedding = model.patch_embed.spec
    size = embedding.image_size if image_size is None else (image_size, image_size)
    return torch.empty(batch_size, embedding.channels, *size, dtype=torch.float16, device="meta")


def list_launches(
    model: nn.Module, batch_size: int, target: Target, config: Config | None = None, image_size: int | None = None
) -> list[Launch]:
    """Return the launches of one forward pass on `target`, in order. See `build_meta_model` for `config`."""
    with override_executor(DryRunExecutor(target)), collect_launches() as launches:
        meta_model = build_meta_model(model, config)
        meta_model(make_meta_images(meta_model, batch_size, image_size))
    return launches
