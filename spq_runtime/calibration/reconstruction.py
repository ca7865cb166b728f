"""Block-wise reconstruction, the gradient-based training loop that the published methods share."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from spq_kernels.operands import cdiv
from spq_runtime.calibration.fake_quant_model import FakeQuantLayer
from spq_runtime.calibration.fake_quantizers import MIN_CONSTANT_TERM, FakeQuantLinear
from spq_runtime.calibration.layerwise import LayerContext
from spq_runtime.calibration.scale_search import compute_abs_power
from spq_runtime.calibration.training_data import BatchSampler, TrainingGroup, group_indices
from spq_runtime.calibration.training_loop import ParameterGroup, ScheduledAdam, run_steps
from spq_runtime.utils.torch_modes import use_bf16_autocast, use_fast_matmuls

_MASK_POOL_SHAPE = 4099, 64  # the row count is prime, so that stepping through the pool visits every row


@dataclass(frozen=True)
class ReconstructionConfig:
    """The trained parameters and the training settings. A learning rate of zero freezes its parameters."""

    iterations: int
    batch_size: int
    rounding_lr: float = 0  # AdaRound
    weight_lr: float = 0  # weights and biases
    scale_lr: float = 0  # each site's constant term
    train_trends: bool = False  # `scale_lr` also applies to the polynomials' higher-order terms
    relative_lr: bool = False  # learning rates are fractions of each site's scale and of each weight's scale
    inputs: Literal["quantized", "float", "mixed"] = "quantized"
    drop_activations: bool = False  # QDrop: a random half of the activations is not quantized, redrawn at every step
    power: float = 2
    loss_weight: float = 1


class AdaRound:
    """Learns, for each weight, whether to round down or up."""

    def __init__(self, linear: FakeQuantLinear) -> None:
        self.linear = linear
        steps = linear.weight / linear.scale
        self.floor = steps.floor()
        self.alpha = torch.logit((steps - self.floor + 0.1) / 1.2).requires_grad_()
        linear.codes_override = self.compute_codes

    def compute_codes(self) -> Tensor:
        self.round_up_fraction = torch.nn.functional.hardtanh(torch.sigmoid(self.alpha) * 1.2 - 0.1, 0, 1)
        return (self.floor + self.round_up_fraction).clamp(self.linear.min_code, self.linear.max_code)

    def compute_regularizer(self, progress: Tensor) -> Tensor:
        """Return the rounding regularizer, up to a constant, for the last `compute_codes` call.

        It is zero while `progress`, the completed fraction of the steps, is below 0.2.
        """
        beta = (20 - 18 * (progress - 0.2) / 0.8).clamp_max(20)
        distance = (2 * self.round_up_fraction - 1).abs().clamp_min(0.02)
        return -0.01 * (progress >= 0.2) * (distance.log() * beta).exp().sum()

    def commit(self) -> None:
        linear = self.linear
        linear.codes_override = None
        linear.weight.copy_((self.floor + (self.alpha >= 0)).clamp(linear.min_code, linear.max_code) * linear.scale)


class DropMaskPool:
    """Assembles Bernoulli(0.5) masks from the rows of a fixed pool. Sampling each mask costs more than the block."""

    def __init__(self, generator: torch.Generator, device: torch.device) -> None:
        self.generator = generator
        self.pool = torch.randint(2, _MASK_POOL_SHAPE, generator=generator).float().to(device)
        self.row_indices: dict[int, Tensor] = {}  # by mask size; incremented at every call

    def __call__(self, template: Tensor) -> Tensor:
        size, (row_count, row_width) = template.numel(), _MASK_POOL_SHAPE
        if size not in self.row_indices:
            initial_rows = torch.randint(row_count, (cdiv(size, row_width),), generator=self.generator)
            self.row_indices[size] = initial_rows.to(template.device)
        rows = self.row_indices[size].add_(1).remainder_(row_count)
        return self.pool.index_select(0, rows).flatten()[:size].view(template.shape)


def _build_scheduled_groups(layer: FakeQuantLayer, settings: ReconstructionConfig) -> list[ParameterGroup]:
    """Return the parameter groups whose learning rates follow the cosine schedule."""
    groups: list[ParameterGroup] = []
    for site in (site for site in layer.sites.values() if settings.scale_lr and site.active and site.has_scale):
        scale = site.static_scale.item() * (255 if site.format.kind == "log" else 1)  # as the papers define it
        rate = settings.scale_lr if settings.relative_lr else settings.scale_lr / scale
        trains_trend = settings.train_trends and site.has_trend
        groups.append(([site.constant_term, site.trend] if trains_trend else [site.constant_term], rate))
    for linear in layer.linears.values():
        if settings.weight_lr:
            # Before the weight is quantized, a quarter of its standard deviation approximates a 4-bit scale.
            weight_scale = linear.scale.median() if linear.active else linear.weight.std() / 4
            rate = settings.weight_lr * (weight_scale.item() if settings.relative_lr else 1)
            groups.append(([linear.weight, linear.bias], rate))
    return groups


def reconstruct_layer(layer_context: LayerContext, settings: ReconstructionConfig) -> None:
    """Train one layer to match its float output under the papers' L_p loss, summed over tokens."""
    layer = layer_context.layer
    if settings.iterations == 0:
        return
    indices_by_grid = group_indices(batch.grid for batch in layer_context.inputs)
    groups = [TrainingGroup(layer_context, indices, settings.inputs) for indices in indices_by_grid]
    device = layer_context.inputs[0].residual.device
    drop_masks, gain = DropMaskPool(layer_context.generator, device), layer_context.float_network.bases[0].gain
    roundings = [AdaRound(linear) for linear in layer.linears.values() if settings.rounding_lr]
    constant_group = [rounding.alpha for rounding in roundings], settings.rounding_lr
    optimizer = ScheduledAdam(_build_scheduled_groups(layer, settings), constant_group, settings.iterations, device)
    group_sizes = [len(group.targets) for group in groups]
    sampler = BatchSampler(group_sizes, settings.iterations, settings.batch_size, layer_context.generator, device)

    def step() -> None:
        (group_index, indices), progress = sampler.take_next_batch(), optimizer.compute_progress()
        group = groups[group_index]
        batch = group.inputs.select(indices)
        if group.quantized_residual is not None:
            batch.residual.lerp_(group.quantized_residual[indices], drop_masks(batch.residual))
        with torch.enable_grad():
            with use_bf16_autocast(device):
                output = layer(batch)
            error = (output.residual - group.targets[indices]) / gain
            loss = compute_abs_power(error, settings.power).mean() * (error.shape[1] * settings.loss_weight)
            (loss + sum(rounding.compute_regularizer(progress) for rounding in roundings)).backward()
        optimizer.step()
        for site in layer.sites.values():
            site.constant_term.clamp_(min=MIN_CONSTANT_TERM)

    for site in layer.sites.values():
        site.draw_drop_mask = drop_masks if settings.drop_activations else None
    with use_fast_matmuls():
        run_steps(step, settings.iterations, device, f"  layer {layer_context.index}", can_replay=len(groups) == 1)

    optimizer.release()
    for site in layer.sites.values():
        site.draw_drop_mask = None
    for rounding in roundings:
        rounding.commit()
