"""Each activation's distribution and sensitivity, collected in one pass over the float model.

Sensitivity is the Fisher information of the model's own prediction, estimated from one random projection per image. It
needs a backward pass but no labels, and changes no weight.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from spq_kernels.operands import cdiv
from spq_kernels.progress import track_progress
from spq_runtime.calibration.fake_quant_model import Batch, FakeQuantModel, concatenate_padded
from spq_runtime.specs.architecture import QKV_SITES, iter_sites
from spq_runtime.utils.torch_modes import use_fast_matmuls

SiteKey = tuple[int, str]  # (layer index, site name)
Observer = Callable[[SiteKey, Tensor, Tensor, Tensor], None]

HEAD_SITES = (*QKV_SITES, "attn_out")
STEP_SIZES = [2.0**octave for octave in range(-14, 3, 2)]  # two octaves apart
_SAMPLED_CHANNEL_COUNT = 48
PATCH_FRACTION = 0.7  # the weight of a backbone's token error; its pooled output has the remainder
UNIFORM_FRACTION = 0.4  # the fraction of an image's weight shared equally by its tokens, to keep features accurate


@dataclass
class SiteStatistics:
    """The statistics of one site. Moments are weighted by `token_weights`; per-head matrices are [heads, D, D]."""

    mean: Tensor  # [C]
    moment: Tensor  # E[x x^T], or its diagonal [C]
    sensitivity: Tensor  # E[g g^T] for the gradient g, or its diagonal [C]
    token_weights: Tensor  # [images, T], with mean 1 over each image's tokens, then zeros up to the largest T
    minimum: Tensor | None = None  # [images, C]; minimum and maximum are set only if the moments are diagonal
    maximum: Tensor | None = None
    # Hidden site only, [images, C]: g^2 at the token of largest magnitude. `extend_hidden_extrema` adds no rows to it.
    peak_sensitivity: Tensor | None = None
    # Hidden site only, over sampled channels: g^2 times the squared rounding error at each of STEP_SIZES, and g^2.
    rounding_errors: Tensor | None = None
    sampled_sensitivity: Tensor | None = None
    output_sensitivity: Tensor | None = None  # [N, N], if the site's linear layer writes the residual

    @property
    def token_count(self) -> int:
        """The number of tokens in all images."""
        return int(self.token_weights.count_nonzero())


def _project_output(network: FakeQuantModel, batch: Batch, generator: torch.Generator) -> Tensor:
    """Project the output onto a random vector whose covariance is the Hessian of KL or of relative squared error."""

    def draw_signs(template: Tensor) -> Tensor:
        return torch.randn(template.shape, generator=generator).sign().to(template)

    def project_normalized(x: Tensor) -> Tensor:
        return (x * draw_signs(x)).sum() / x.detach().norm().clamp_min(1e-20)

    output, classes = network.apply_head(batch), network.architecture.head.classes
    if classes == 0:
        pooled_term = (1 - PATCH_FRACTION) ** 0.5 * project_normalized(output)
        return pooled_term + PATCH_FRACTION**0.5 * project_normalized(network.compute_features(batch))
    if classes == 1:
        return (output * draw_signs(output)).sum()
    probabilities = output.detach().softmax(-1)
    direction = draw_signs(output) * probabilities.sqrt()
    direction = (direction - probabilities * direction.sum(-1, keepdim=True)).flatten(1)
    return (output.flatten(1) * F.normalize(direction, eps=1e-20)).sum()


def probe_sites(network: FakeQuantModel, batches: Sequence[Tensor], seed: int, observe: Observer) -> None:
    """Call `observe(key, x, gradient, ranges)` for each of the image `batches` at every site except the softmax.

    `x` is the site's input, and `gradient` is the gradient of a random projection of the model's output with respect to
    it; both are float32 [B, T, C]. `ranges` is [B, 1]. `seed` determines the projections.
    """

    def hook(key: SiteKey, _: object, inputs: tuple[Tensor, Tensor]) -> None:
        x, ranges = inputs[0].detach(), inputs[1]
        inputs[0].register_hook(lambda gradient: observe(key, x.float(), gradient.float(), ranges))

    generator = torch.Generator().manual_seed(seed)
    with ExitStack() as hooks:
        for key, site in iter_sites(network.layers):
            if key[1] != "softmax":
                hooks.enter_context(site.register_forward_pre_hook(partial(hook, key)))
        for images in track_progress(batches, "Collecting statistics"):
            batch = network.embedding(images)
            with torch.enable_grad():
                batch.residual.requires_grad_()
                projection = _project_output(network, network.run_layers_in_bf16(batch), generator)
                torch.autograd.grad(projection, batch.residual)


def _compute_head_grams(rows: Tensor, heads: int) -> Tensor:
    rows = rows.unflatten(1, (heads, -1)).transpose(0, 1)
    return rows.mT @ rows


class _StatisticsAccumulator:
    """Accumulates the `SiteStatistics` of one site over batches."""

    def __init__(self) -> None:
        self.totals: dict[str, Tensor] = {}
        self.per_image: dict[str, list[Tensor]] = defaultdict(list)

    def add(self, **totals: Tensor) -> None:
        for name, value in totals.items():
            self.totals[name] = self.totals[name].add_(value) if name in self.totals else value

    def extend(self, **rows: Tensor) -> None:
        for name, value in rows.items():
            self.per_image[name].append(value)

    def record_output_gradient(self, _: object, __: object, output: Tensor) -> None:
        def add(gradient: Tensor) -> None:
            rows = gradient.flatten(0, 1)
            self.add(output_sensitivity=(rows.T @ rows).float())

        output.register_hook(add)

    def finalize(self) -> SiteStatistics:
        per_image = {name: concatenate_padded(parts) for name, parts in self.per_image.items()}
        count = per_image["token_weights"].sum()
        return SiteStatistics(**{name: total / count for name, total in self.totals.items()}, **per_image)


def collect_statistics(
    network: FakeQuantModel, batches: Sequence[Tensor], seed: int, include_outputs: bool = False
) -> list[dict[str, SiteStatistics]]:
    """Return each layer's statistics by site, omitting the softmax. `include_outputs` adds `output_sensitivity`."""
    accumulators: dict[SiteKey, _StatisticsAccumulator] = defaultdict(_StatisticsAccumulator)

    def accumulate(key: SiteKey, x: Tensor, gradient: Tensor, _: Tensor) -> None:
        accumulator, layer, squares = accumulators[key], network.layers[key[0]], gradient * gradient
        energy = squares.sum(-1)
        weights = UNIFORM_FRACTION + (1 - UNIFORM_FRACTION) * energy / energy.mean(1, keepdim=True).clamp_min(1e-30)
        accumulator.extend(token_weights=weights)
        rows, weights = x.flatten(0, 1), weights.flatten()
        accumulator.add(mean=weights @ rows)
        if key[1] in HEAD_SITES and key[1] not in layer.spec.norms:
            moment = _compute_head_grams(rows * weights.sqrt()[:, None], layer.block.heads)
            accumulator.add(moment=moment, sensitivity=_compute_head_grams(gradient.flatten(0, 1), layer.block.heads))
            return
        powers = x * x
        accumulator.add(moment=weights @ powers.flatten(0, 1), sensitivity=squares.sum((0, 1)))
        accumulator.extend(minimum=x.amin(1), maximum=x.amax(1))
        if key[1] == "hidden":  # on a CPU, max pooling finds the indices several times faster than `argmax`
            tokens = F.adaptive_max_pool2d(powers.mT[..., None], 1, return_indices=True)[1]
            accumulator.extend(peak_sensitivity=squares.gather(1, tokens.flatten(2).mT)[:, 0])
            sampled_channels = slice(None, None, cdiv(x.shape[-1], _SAMPLED_CHANNEL_COUNT))
            powers, squares = (tensor[..., sampled_channels].flatten() for tensor in (powers, squares))
            errors = torch.stack([squares @ powers.clamp_max(step**2 / 12) for step in STEP_SIZES])
            accumulator.add(rounding_errors=errors, sampled_sensitivity=squares.sum())

    with ExitStack() as hooks:
        for index, layer in enumerate(network.layers):
            for name, shape in layer.spec.linears.items():
                if include_outputs and name not in ("qkv", "fc1"):
                    hook = accumulators[index, shape.site].record_output_gradient
                    hooks.enter_context(layer.linears[name].register_forward_hook(hook))
        probe_sites(network, batches, seed, accumulate)
    statistics: list[dict[str, SiteStatistics]] = [{} for _ in network.layers]
    for (index, name), accumulator in accumulators.items():
        statistics[index][name] = accumulator.finalize()
    return statistics


def extend_hidden_extrema(
    network: FakeQuantModel, batches: Sequence[Tensor], statistics: list[dict[str, SiteStatistics]], margin: float = 1
) -> None:
    """Append `margin` times the extrema of the image `batches` to each hidden site's `statistics`."""
    extrema: dict[int, list[tuple[Tensor, Tensor]]] = defaultdict(list)

    def record_extrema(index: int, _: object, inputs: tuple[Tensor, Tensor]) -> None:
        extrema[index].append((margin * inputs[0].amin(1), margin * inputs[0].amax(1)))

    with ExitStack() as hooks, use_fast_matmuls():
        for (index, name), site in iter_sites(network.layers):
            if name == "hidden":
                hooks.enter_context(site.register_forward_pre_hook(partial(record_extrema, index)))
        for images in track_progress(batches, "Measuring ranges"):
            network.run_layers(network.embedding(images))
    for index, parts in extrema.items():
        hidden = statistics[index]["hidden"]
        hidden.minimum, hidden.maximum = map(torch.cat, zip((hidden.minimum, hidden.maximum), *parts, strict=True))
