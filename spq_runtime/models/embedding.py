"""Read a patch embedding, including the convolutional stem of a hybrid model."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import timm.layers as layers
import torch
from timm.layers.pool2d_same import MaxPool2dSame
from timm.models import FeatureListNet, resnet, resnetv2
from timm.models.vision_transformer_hybrid import ConvStem
from torch import Tensor, nn

from spq_runtime.models.layers import (
    NOOP_TYPES,
    Tensors,
    make_unsupported_error,
    read_norm,
    read_norm_tensors,
    require_noop_modules,
    require_type,
)
from spq_runtime.specs.architecture import EmbeddingSpec
from spq_runtime.specs.stems import StemLayerSpec, StemUnitSpec

LayerSequence = list[tuple[StemLayerSpec, Tensors]]

# Modules whose forward only calls the listed members, in order. None means all children.
_SEQUENTIAL_MEMBERS: dict[type[nn.Module], tuple[str, ...] | None] = {
    nn.Sequential: None,
    ConvStem: None,
    FeatureListNet: None,
    layers.ConvNormAct: ("conv", "bn", "aa"),
    resnetv2.ResNetV2: ("stem", "stages", "norm"),
    resnetv2.ResNetStage: ("blocks",),
    resnetv2.DownsampleConv: ("conv", "norm"),
}
# The main branches of blocks that end in act3(branch + downsample).
_MAIN_BRANCH_MEMBERS: dict[type[nn.Module], tuple[str, ...]] = {
    resnetv2.Bottleneck: ("conv1", "norm1", "conv2", "norm2", "conv3", "norm3", "drop_path"),
    resnet.Bottleneck: (
        *("conv1", "bn1", "act1", "conv2", "bn2", "drop_block", "act2", "aa"),
        *("conv3", "bn3", "se", "drop_path"),
    ),
}
_ACTIVATION_NAMES: dict[type[nn.Module], Any] = {nn.ReLU: "relu", nn.GELU: "gelu", nn.SiLU: "silu"}
_STANDARDIZED_CONV_TYPES = (layers.StdConv2d, layers.StdConv2dSame)


def _iter_leaves(*modules: Any) -> Iterator[Any]:
    """Yield the layers and residual blocks that `modules` call, in order."""
    for module in modules:
        if type(module) in _SEQUENTIAL_MEMBERS:
            names = _SEQUENTIAL_MEMBERS[type(module)]
            yield from _iter_leaves(
                *(module._modules.values() if names is None else (getattr(module, x) for x in names))
            )
        elif module is not None and type(module) not in NOOP_TYPES:
            yield module
            if type(module) in (layers.BatchNormAct2d, layers.GroupNormAct):
                yield from _iter_leaves(module.drop, module.act)


def _read_window_geometry(kind: Any, module: Any, same_padding: bool) -> StemLayerSpec:
    if layers.to_2tuple(getattr(module, "dilation", 1)) != (1, 1) or isinstance(module.padding, str):
        raise make_unsupported_error(f"{module} in a stem")
    kernel, stride, padding = map(layers.to_2tuple, (module.kernel_size, module.stride, module.padding))
    return StemLayerSpec(kind, kernel=kernel, stride=stride, padding="same" if same_padding else padding)


def _read_conv(conv: Any) -> tuple[StemLayerSpec, Tensors]:
    if conv.padding_mode != "zeros":
        raise make_unsupported_error(f"padding_mode {conv.padding_mode!r} in a stem, only 'zeros'")
    weight, bias = conv.weight, torch.zeros(conv.out_channels) if conv.bias is None else conv.bias
    if type(conv) in _STANDARDIZED_CONV_TYPES:
        variance, mean = torch.var_mean(weight, (1, 2, 3), correction=0, keepdim=True)
        weight = (weight - mean) * (variance + conv.eps).rsqrt()
    layer_spec = _read_window_geometry("conv", conv, getattr(conv, "same_pad", False))
    return replace(layer_spec, channels=conv.out_channels, groups=conv.groups), {"weight": weight, "bias": bias}


def _get_affine_params(norm: Any, channels: int) -> tuple[Tensor, Tensor]:
    return (norm.weight, norm.bias) if norm.affine else (torch.ones(channels), torch.zeros(channels))


def _fold_batch_norm(norm: Any, sequence: LayerSequence) -> None:
    if not sequence or sequence[-1][0].kind != "conv" or norm.running_var is None:
        raise make_unsupported_error("a stem's batch norm that follows no convolution, or has no running statistics")
    (gain, shift), conv = _get_affine_params(norm, norm.num_features), sequence[-1][1]
    gain = gain * (norm.running_var + norm.eps).rsqrt()
    conv.update(
        weight=conv["weight"] * gain[:, None, None, None], bias=(conv["bias"] - norm.running_mean) * gain + shift
    )


def _append_layer(sequence: LayerSequence, module: Any) -> None:
    module_type = type(module)
    if module_type in (nn.Conv2d, *_STANDARDIZED_CONV_TYPES):
        sequence.append(_read_conv(module))
    elif module_type in (nn.BatchNorm2d, layers.BatchNormAct2d):
        _fold_batch_norm(module, sequence)
    elif module_type in (nn.GroupNorm, layers.GroupNormAct):
        gain, shift = _get_affine_params(module, module.num_channels)
        sequence.append(
            (StemLayerSpec("group_norm", groups=module.num_groups, eps=module.eps), {"weight": gain, "bias": shift})
        )
    elif module_type in (nn.MaxPool2d, MaxPool2dSame) and not module.ceil_mode:
        sequence.append((_read_window_geometry("max_pool", module, module_type is MaxPool2dSame), {}))
    elif (
        module_type is nn.AvgPool2d and module.ceil_mode and module.kernel_size == module.stride and not module.padding
    ):
        sequence.append((StemLayerSpec("avg_pool", stride=layers.to_2tuple(module.stride)), {}))
    elif module_type in _ACTIVATION_NAMES and getattr(module, "approximate", "none") == "none":
        sequence.append((StemLayerSpec(_ACTIVATION_NAMES[module_type]), {}))
    else:
        raise make_unsupported_error(f"{module_type.__name__} in a stem")


def _read_sequence(*modules: Any) -> LayerSequence:
    sequence: LayerSequence = []
    for module in _iter_leaves(*modules):
        _append_layer(sequence, module)
    return sequence


def _read_stem(backbone: Any) -> tuple[tuple[StemUnitSpec, ...], Tensors]:
    if type(backbone) is resnetv2.ResNetV2:
        require_noop_modules(backbone.head, "fc", "flatten")
    unit_branches: list[dict[str, LayerSequence]] = [{"main": []}]
    for module in _iter_leaves(backbone):
        if type(module) in _MAIN_BRANCH_MEMBERS:
            branch = _read_sequence(*(getattr(module, name) for name in _MAIN_BRANCH_MEMBERS[type(module)]))
            unit_branches += [
                {"main": branch, "shortcut": _read_sequence(module.downsample)},
                {"main": _read_sequence(module.act3)},
            ]
        else:
            _append_layer(unit_branches[-1]["main"], module)
    units = []
    tensors: Tensors = {}
    for index, branches in enumerate(unit_branches):
        units.append(
            StemUnitSpec(
                **{name: tuple(layer_spec for layer_spec, _ in sequence) for name, sequence in branches.items()}
            )
        )
        for name, sequence in branches.items():
            for layer_index, (_, layer_tensors) in enumerate(sequence):
                tensors |= {f"stem.{index}.{name}.{layer_index}.{key}": tensor for key, tensor in layer_tensors.items()}
    return tuple(units), tensors


def _check_patch_projection(conv: nn.Conv2d, patch: tuple[int, ...]) -> None:
    """Raise UnsupportedModelError unless `conv` is one dense matmul on non-overlapping patches of size `patch`."""
    supported = {"kernel_size": patch, "stride": patch, "padding": (0, 0), "dilation": (1, 1), "groups": 1}
    for name, expected in supported.items():
        actual = getattr(conv, name)
        if actual != "valid" and layers.to_2tuple(actual) != layers.to_2tuple(expected):
            raise make_unsupported_error(f"patch_embed.proj.{name} = {actual!r}, only {expected} with {patch} patches")


def read_embedding(module: nn.Module, norm: nn.Module, **fields: Any) -> tuple[EmbeddingSpec, Tensors]:
    """Return the spec and float tensors of the patch embedding `module`.

    `norm` is the norm before the first block, or an identity. `fields` are passed to `EmbeddingSpec`.

    Raises:
        UnsupportedModelError: `module`, its stem or `norm` is not supported.
    """
    embed = require_type(module, "the patch embedding", layers.PatchEmbed, layers.HybridEmbed)
    if embed.img_size is None:
        raise make_unsupported_error("a patch embedding without img_size")
    is_hybrid = type(embed) is layers.HybridEmbed
    stem, tensors = _read_stem(embed.backbone) if is_hybrid else ((), {})
    if is_hybrid and type(embed.proj) is nn.Identity:  # the residual rotation needs a matrix to be folded into
        weight, bias, patch = torch.eye(embed.feature_dim), None, (1, 1)
    else:
        conv = require_type(embed.proj, "the patch projection", nn.Conv2d)
        weight, bias, patch = conv.weight.flatten(1), conv.bias, tuple(embed.patch_size)
        _check_patch_projection(conv, patch)
    fields = {
        "dynamic_size": not embed.strict_img_size,
        "dynamic_padding": embed.dynamic_img_pad,
        "stem": stem,
        **fields,
    }
    channels, width = embed.in_chans if is_hybrid else embed.proj.in_channels, len(weight)
    spec = EmbeddingSpec(tuple(embed.img_size), patch, channels, width, norm=read_norm(norm), **fields)
    tensors |= {"weight": weight, "bias": torch.zeros(width) if bias is None else bias, "prefix": torch.zeros(0, width)}
    return spec, tensors | (read_norm_tensors(norm) if spec.norm else {})
