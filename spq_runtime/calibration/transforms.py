"""Changes of basis that preserve the float model's function and reduce its quantization error."""

import math
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace

import torch
from torch import Tensor

from spq_kernels.reference.linear import apply_hadamard
from spq_runtime.calibration.fake_quant_model import FakeQuantEmbedding, FakeQuantLayer, FakeQuantModel
from spq_runtime.errors import UnsupportedModelError
from spq_runtime.specs.architecture import INNER_SITES, MAX_UNROTATED_CHANNELS, NORM_SITES, QKV_SITES, ResidualBasis
from spq_runtime.specs.rotation import make_residual_rotation

MAX_RESIDUAL_NORM = 2048.0  # on the calibration images; the fp16 maximum is 32 times larger
MAX_STEM_VALUE = 16384.0
MASSIVE_RATIO = 4.0  # a value is massive if it exceeds this multiple of the median token norm


def _compute_peak(tensors: Iterable[Tensor]) -> float:
    """Return the largest magnitude in `tensors`. NaN propagates."""
    return torch.stack([tensor.abs().max() for tensor in tensors]).max().item()


def _compute_fp16_gain(peak: float) -> float:
    """Return 1 if `peak` is well within fp16's range, and otherwise the power of two that scales it to about 1."""
    return 1.0 if peak == 0 or 1 / MAX_RESIDUAL_NORM < peak <= MAX_RESIDUAL_NORM else 2.0 ** -round(math.log2(peak))


def _check_stem_fits(embedding: FakeQuantEmbedding, batches: list[Tensor]) -> None:
    """Reject stem activations too large for fp16. A gain does not commute with the stem's norms and activations."""

    def check(_: object, inputs: tuple[Tensor], output: Tensor) -> None:
        for x in (*inputs, output):
            if not (peak := x.abs().max().item()) <= MAX_STEM_VALUE:
                raise UnsupportedModelError(
                    f"the stem's values are too large for fp16: the peak is {peak:g}, above {MAX_STEM_VALUE:g}; "
                    "check the images' preprocessing"
                )

    with ExitStack() as hooks:
        for module in embedding.stem.modules():
            hooks.enter_context(module.register_forward_hook(check))
        for images in batches:
            embedding.apply_stem(images)


def fit_embedding_to_fp16(embedding: FakeQuantEmbedding, batches: list[Tensor]) -> None:
    """Scale the pixels, and the input of the embedding's norm, into fp16's range."""
    _check_stem_fits(embedding, batches)
    pixel_gain = _compute_fp16_gain(_compute_peak(map(embedding.apply_stem, batches)))
    embedding.spec = replace(embedding.spec, pixel_gain=pixel_gain)
    embedding.weight /= pixel_gain
    if (norm := embedding.spec.norm) is not None:
        gain = min(1.0, _compute_fp16_gain(_compute_peak(embedding.project_patches(images)[0] for images in batches)))
        embedding.spec = replace(embedding.spec, norm=replace(norm, eps=norm.eps * gain**2))
        for name in ("weight", "bias", "prefix", "positions")[: 3 + embedding.spec.positions]:
            getattr(embedding, name).mul_(gain)


def fit_inner_norms_to_fp16(network: FakeQuantModel, batches: list[Tensor]) -> None:
    """Scale the input of each norm inside a block into fp16's range, because the kernels store it as fp16."""
    if not any(name in layer.spec.norms for layer in network.layers for name in INNER_SITES):
        return
    outputs = [network.embedding(images) for images in batches]
    for layer in network.layers:
        for linear, (site, *_) in layer.spec.linears.items():
            inputs, outputs = outputs, [layer.run_linear(linear, batch) for batch in outputs]
            if site not in INNER_SITES or (norm := layer.spec.norms.get(site)) is None:
                continue
            peak = _compute_peak(layer.get_pre_norm_input(site, batch) for batch in inputs)
            # `compute_residual_gain` raises an error for a peak that is not finite.
            gain = min(1.0, _compute_fp16_gain(peak)) if math.isfinite(peak) else 1.0
            layer.spec = replace(layer.spec, norms=layer.spec.norms | {site: replace(norm, eps=norm.eps * gain**2)})
            if site == "hidden":
                layer.hidden_gain *= gain
            else:
                for tensor in (layer.linears["qkv"].weight, layer.linears["qkv"].bias):
                    tensor.chunk(3)[2].mul_(gain)


def compute_residual_gain(network: FakeQuantModel, batches: list[Tensor]) -> float:
    """Return a power of two that keeps the residual well within fp16's range under any rotation."""
    outputs, peak = [network.embedding(images) for images in batches], 0.0
    for layer in network.layers:
        for linear in layer.linears:
            outputs = [layer.run_linear(linear, batch) for batch in outputs]
            peak = max(peak, _compute_peak(batch.residual.norm(dim=-1) for batch in outputs))
    if not math.isfinite(peak):
        raise UnsupportedModelError("the float model overflows on the calibration images; check their preprocessing")
    return 2.0 ** -min(15, max(0, math.ceil(math.log2(peak / MAX_RESIDUAL_NORM + 1e-30))))


def fold_norm(layer: FakeQuantLayer, name: str) -> None:
    """Fold the gain and shift before the linear layer `name` into its weight and bias."""
    site, linear = layer.get_input_site(name), layer.linears[name]
    linear.bias += linear.weight @ site.shift
    linear.weight *= site.gain
    site.gain.fill_(1)
    site.shift.zero_()


def _select_largest_channels(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the largest of `values` [C] and their indices, as many as may be left unrotated."""
    return values.topk(min(MAX_UNROTATED_CHANNELS, len(values) // 8))


def _compute_median_norm(magnitudes: Tensor) -> Tensor:
    """Return the median norm of the rows of `magnitudes` [tokens, C], without channels that are massive in most rows.

    Such a channel would otherwise be the norm with which it is compared.
    """
    medians, channels = _select_largest_channels(magnitudes.median(0).values)
    remainder_norm = magnitudes.index_fill(1, channels, 0).norm(dim=1).median()
    return magnitudes.index_fill(1, channels[medians > MASSIVE_RATIO * remainder_norm], 0).norm(dim=1).median() + 1e-30


def find_massive_channels(network: FakeQuantModel, batches: list[Tensor]) -> list[tuple[int, ...]]:
    """Return each stage's residual channels in which some value exceeds `MASSIVE_RATIO` times the median token norm.

    A rotation would spread the weights that produce such a value into every row, where they would determine the scale.
    """
    outputs, architecture = [network.embedding(images) for images in batches], network.architecture
    ratios = [outputs[0].residual.new_zeros(width) for width in architecture.stage_widths]
    for index, layer in enumerate(network.layers):
        outputs, stage = [layer(batch) for batch in outputs], architecture.get_stage_index(index)
        tokens = torch.cat([batch.residual.flatten(0, 1) for batch in outputs]).abs()
        ratios[stage] = torch.maximum(ratios[stage], tokens.amax(0) / _compute_median_norm(tokens))
    largest = map(_select_largest_channels, ratios)
    return [tuple(sorted(channels[ratio > MASSIVE_RATIO].tolist())) for ratio, channels in largest]


def transform_residual(network: FakeQuantModel, gain: float, unrotated_channels: list[tuple[int, ...]] | None) -> None:
    """Store each stage's residual as `original @ rotation * gain`, without rotating its `unrotated_channels`.

    If `unrotated_channels` is None, only `gain` is applied. A residual that a norm produces is never rotated.
    """
    rotate = unrotated_channels is not None
    embedding, widths = network.embedding, network.architecture.stage_widths
    bases = [
        ResidualBasis(True, gain, unrotated_channels[stage])
        if unrotated_channels and (stage or embedding.spec.norm is None)
        else ResidualBasis(False, gain)
        for stage in range(len(widths))
    ]
    rotations = (make_residual_rotation(*stage).to(embedding.weight) for stage in zip(widths, bases, strict=True))
    rotation = next(rotations)
    if embedding.spec.norm is None:
        embedding.weight = rotation.T @ embedding.weight * gain
        for name in ("bias", "prefix", "positions")[: 2 + embedding.spec.positions]:
            setattr(embedding, name, getattr(embedding, name) @ rotation * gain)
    else:
        embedding.gain, embedding.shift = embedding.gain * gain, embedding.shift * gain
    for layer in network.layers:
        norms = {x: replace(norm, eps=norm.eps * gain**2) for x, norm in layer.spec.norms.items() if x in NORM_SITES}
        layer.spec = replace(layer.spec, norms=layer.spec.norms | norms)
        for name, linear in layer.linears.items():
            site = layer.spec.linears[name].site
            if site in norms and rotate:
                fold_norm(layer, name)
                linear.weight.copy_((linear.weight.unflatten(1, (-1, len(rotation))) @ rotation).flatten(1))
            if site == "merge_in":
                rotation = next(rotations)
            if site not in norms or site == "merge_in":
                linear.weight.copy_((rotation.T @ linear.weight if rotate else linear.weight) * gain)
                linear.bias.copy_(linear.bias @ rotation * gain)
    network.set_bases(bases)


def rescale_input(layer: FakeQuantLayer, name: str, center: Tensor, gain: Tensor) -> None:
    """Change the input of the linear layer `name` to `(x - center) * gain`, and fold the inverse into that layer.

    The input must be a norm's output or the hidden layer.
    """
    site, linear = layer.get_input_site(name), layer.linears[name]
    site.shift.sub_(center).mul_(gain)
    site.gain *= gain
    linear.bias += linear.weight @ center
    linear.weight /= gain


def apply_hidden_hadamard(layer: FakeQuantLayer) -> None:
    """Enable the Hadamard transform of the hidden layer, and apply its inverse to fc2's weight."""
    site, weight = layer.sites["hidden"], layer.linears["fc2"].weight
    site.format = replace(site.format, hadamard=True)
    weight.copy_(apply_hadamard(weight))


def transform_heads(layer: FakeQuantLayer, part: str, center: Tensor, matrices: Tensor) -> None:
    """Replace `part` (q, k or v) by `(x - center) @ matrices[head]`.

    proj inverts the transform of v; the caller must make the transforms of q and k cancel. With q/k norms the matrices
    must be diagonal. v cannot be transformed if there is a norm between it and proj.
    """
    index, qkv, heads = QKV_SITES.index(part), layer.linears["qkv"], layer.block.heads
    if part != "v" and layer.block.head_norm_eps is not None:
        gains = matrices.diagonal(dim1=1, dim2=2).flatten()
        layer.head_gain[index] *= gains
        layer.head_shift[index].sub_(center).mul_(gains)
        return
    weight = qkv.weight.view(3, heads, layer.block.head_width, -1)[index]
    weight.copy_(matrices.mT @ weight)
    for vector in [qkv.bias] + ([layer.padding] if layer.block.window else []):
        bias = vector.view(3, heads, 1, -1)[index]
        bias.copy_((bias - center.view(heads, 1, -1)) @ matrices)
    if part == "v":
        proj = layer.linears["proj"]
        proj.bias += proj.weight @ center
        columns = proj.weight.unflatten(1, (heads, -1)).transpose(0, 1)
        columns.copy_(columns @ torch.linalg.inv(matrices.double()).mT.float())


def scale_heads(layer: FakeQuantLayer, part: str, center: Tensor, gains: Tensor) -> None:
    """Center `part` (q, k or v) and multiply each head by its gain, which is equivalent to a per-head scale."""
    identity = torch.eye(layer.block.head_width, device=gains.device)
    transform_heads(layer, part, center, gains[:, None, None] * identity)
    if part != "v":
        layer.logit_scale /= gains
