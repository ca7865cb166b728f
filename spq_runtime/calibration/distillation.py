"""Optional training after the `fast` method: the whole model learns the float model's outputs, with fixed codes."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from spq_runtime.calibration.fake_quant_model import FakeQuantLayer, FakeQuantModel
from spq_runtime.calibration.fake_quantizers import MIN_CONSTANT_TERM
from spq_runtime.calibration.layerwise import CalibrationContext
from spq_runtime.calibration.output_error import compute_relative_errors, compute_task_errors
from spq_runtime.calibration.training_data import BatchSampler, group_indices
from spq_runtime.calibration.training_loop import ParameterGroup, ScheduledAdam, run_steps
from spq_runtime.specs.architecture import iter_sites
from spq_runtime.utils.torch_modes import use_fast_matmuls

BATCH_SIZE = 8
BIAS_LR = 0.003  # in weight steps
RELATIVE_LR = 0.006  # of scales and gains, divided by 2**bits, since the errors to correct shrink with the step size


def _build_parameter_groups(layer: FakeQuantLayer, rate: float) -> list[ParameterGroup]:
    groups: list[ParameterGroup] = []
    for linear in layer.linears.values():
        weight_step = linear.scale.median().item()
        groups += [([linear.bias], BIAS_LR * weight_step), ([linear.scale], rate * weight_step)]
    for name, site in layer.sites.items():
        if site.has_scale and not site.scale_is_fixed:
            groups.append(([site.constant_term], rate))
            if name in (*layer.spec.norms, "hidden"):
                groups += [([site.gain], rate * site.gain.abs().median().item()), ([site.shift], rate)]
    return groups


class _Outputs(NamedTuple):
    head: Tensor
    tokens: Tensor  # [B, T, C], after the final norm


def _compute_outputs(network: FakeQuantModel, images: Tensor) -> _Outputs:
    batch = network.run_layers_in_bf16(network.embedding(images))
    return _Outputs(network.apply_head(batch), network.compute_features(batch))


def distill_model(context: CalibrationContext) -> None:
    """Train every bias, scale and gain for `config.iterations` steps. Every second batch is flipped horizontally."""
    network, config, steps = context.network, context.config, context.config.iterations or 0
    batches, device = context.batches, network.embedding.weight.device
    indices_by_size = group_indices(batch.shape[1:] for batch in batches)
    image_groups = [torch.cat([batches[index] for index in indices]).to(device) for indices in indices_by_size]
    generator = torch.Generator().manual_seed(config.seed)
    sampler = BatchSampler([*map(len, image_groups)], steps, BATCH_SIZE, generator, device)
    rate = RELATIVE_LR / 2 ** min(config.weight_bits, config.activation_bits)
    groups = [group for layer in network.layers for group in _build_parameter_groups(layer, rate)]
    linears = [linear for layer in network.layers for linear in layer.linears.values()]
    for linear in linears:
        linear.codes_override = partial(Tensor.detach, linear.compute_codes())
    trained = [tensor for tensors, _ in groups for tensor in tensors]  # excludes the head's parameters
    optimizer = ScheduledAdam(groups, ([], 0), steps, device)

    def step() -> None:
        group_index, indices = sampler.take_next_batch()
        images = image_groups[group_index][indices]
        images = torch.where(optimizer.step_index % 2 == 1, images.flip(-1), images)
        for part in network.split_images(images):
            expected = _compute_outputs(context.float_network, part)
            with torch.enable_grad():
                actual = _compute_outputs(network, part)
                errors = sum(map(compute_relative_errors, actual, expected))
                (errors + compute_task_errors(network, actual.head, expected.head)).sum().backward(inputs=trained)
        optimizer.step()
        for linear in linears:
            linear.scale.clamp_(min=1e-20)
        for _, site in iter_sites(network.layers):
            site.constant_term.clamp_(min=MIN_CONSTANT_TERM)

    with use_fast_matmuls():
        run_steps(step, steps, device, "Distilling", can_replay=len(image_groups) == 1)
    optimizer.release()
    for linear in linears:
        linear.weight.copy_(linear.compute_codes() * linear.scale)
        linear.codes_override = None
