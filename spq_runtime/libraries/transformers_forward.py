"""The `forward` methods of quantized transformers models, which keep the library's arguments and output types."""

import inspect
from typing import Any, NamedTuple

from timm.layers import to_2tuple
from torch import Tensor, nn
from transformers.modeling_outputs import BaseModelOutputWithPooling, ImageClassifierOutput
from transformers.models.swin.modeling_swin import SwinImageClassifierOutput, SwinModelOutput
from transformers.utils.output_capturing import selected_hidden_states

from spq_runtime.errors import DataError, UnsupportedModelError
from spq_runtime.libraries.adapter import can_fuse_head, compute_logits
from spq_runtime.modules.block_hooks import has_forward_hooks
from spq_runtime.modules.embedding import check_tensor
from spq_runtime.modules.replay import is_hooked_or_patched
from spq_runtime.specs.architecture import MergeSpec

_UNSUPPORTED_OPTIONS = (
    *("attention_mask", "bool_masked_pos", "is_causal", "output_attentions", "tie_last_hidden_states"),
    *("always_partition", "output_hidden_states_before_downsampling"),
)


class Layout(NamedTuple):
    """The members of one transformers class."""

    body: tuple[str, ...]
    blocks: str  # the list of blocks, or of Swin's stages
    norm: str  # the final norm
    needs_interpolation_flag: bool = True  # other image sizes need `interpolate_pos_encoding=True`
    antialias: bool = False  # in the resampling of positions


LAYOUTS = {  # by `config.model_type`
    "vit": Layout(("embeddings", "layers"), "layers", "layernorm"),
    "deit": Layout(("embeddings", "layers"), "layers", "layernorm"),
    "dinov2": Layout(("embeddings", "encoder"), "encoder.layer", "layernorm", False),
    "dinov2_with_registers": Layout(("embeddings", "encoder"), "encoder.layer", "layernorm", False, antialias=True),
    "dinov3_vit": Layout(("embeddings", "rotary_emb", "model"), "model.layer", "norm", False),
    "clip_vision_model": Layout(("embeddings", "pre_layrnorm", "encoder"), "encoder.layers", "post_layernorm"),
    "siglip_vision_model": Layout(("embeddings", "encoder"), "encoder.layers", "post_layernorm"),
    "swin": Layout(("embeddings", "encoder"), "encoder.layers", "layernorm", False),
}


def check_options(options: dict[str, Any], config: Any) -> None:
    """Raise UnsupportedModelError for an option that the kernels cannot honor, in `options` or else in `config`."""
    for name in _UNSUPPORTED_OPTIONS:
        value = getattr(config, name, None) if options.get(name) is None else options[name]
        if value is not None and value is not False:
            value = "a tensor" if isinstance(value, Tensor) else repr(value)
            raise UnsupportedModelError(f"a quantized model cannot honor {name}, got {value}; omit it")


def crop_images(config: Any, images: Tensor) -> Tensor:
    """Drop partial patches, as the library's strided convolution does. Swin pads them instead."""
    sides = zip(images.shape[2:], to_2tuple(config.patch_size), strict=False)
    excess = [side % patch for side, patch in sides]
    if images.ndim != 4 or config.model_type == "swin" or not any(excess):
        return images
    return images[:, :, : images.shape[2] - excess[0], : images.shape[3] - excess[1]]


def _bind_arguments(model: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of a call by name, with the config's defaults, and with `pixel_values` cropped."""
    names = list(inspect.signature(type(model).forward).parameters)[1:] if len(arguments) > 1 else ["pixel_values"]
    options, config = dict(zip(names, arguments, strict=False)) | keywords, model.config
    check_options(options, config)
    images: Any = options.get("pixel_values")
    check_tensor(images)
    if LAYOUTS[config.model_type].needs_interpolation_flag and not options.get("interpolate_pos_encoding"):
        size = to_2tuple(config.image_size)
        if images.ndim == 4 and tuple(images.shape[2:]) != size:
            raise DataError(
                f"the model takes {size[0]}x{size[1]} images, not {images.shape[2]}x{images.shape[3]}; "
                "resize them, or pass interpolate_pos_encoding=True"
            )
    defaults = {
        name: getattr(config, name) for name in ("output_hidden_states", "return_dict") if options.get(name) is None
    }
    return options | defaults | {"pixel_values": crop_images(config, images)}


def _select_hidden_states(states: list[Tensor], selection: Any) -> tuple[Tensor | None, ...]:
    """Return `states`, with None for those that `selection`, the value of `output_hidden_states`, leaves out."""
    indices = selected_hidden_states(selection)
    return tuple(x if indices is None or {i, i - len(states)} & {*indices} else None for i, x in enumerate(states))


def _pool(model: Any, tokens: Tensor) -> Tensor | None:
    model_type = model.config.model_type
    if model_type == "clip_vision_model":
        return model.post_layernorm(tokens[:, 0])
    if model_type == "siglip_vision_model":
        return model.head(tokens) if model.use_head else None
    if model_type.startswith("dino"):
        return tokens[:, 0]
    if model.pooler is None:
        return None
    return model.pooler(tokens.mT).flatten(1) if model_type == "swin" else model.pooler(tokens)


def forward_backbone(model: Any, *arguments: Any, **keywords: Any) -> Any:
    """The `forward` of each class in `LAYOUTS`."""
    options, quantized, model_type = (
        _bind_arguments(model, arguments, keywords),
        model.quantized,
        model.config.model_type,
    )
    images, layers, selection = options["pixel_values"], quantized.encoder.layers, options["output_hidden_states"]
    norm = None if model_type == "clip_vision_model" else getattr(model, LAYOUTS[model_type].norm)
    last_index, taps = len(layers) - 1, []
    if selection:  # the embedding's output, then that of each block or, with its patch merging, of each stage
        indices = [i for i, layer in enumerate(layers) if model_type != "swin" or layer.spec.kind == "merge"]
        taps = [(index, None) for index in sorted({-1, *indices, last_index})]
    *states, tokens = quantized._compute_features(images, [*taps, (last_index, norm)])
    fields: dict[str, Any] = {"last_hidden_state": tokens, "pooler_output": _pool(model, tokens)}
    if selection:
        fields["hidden_states"] = _select_hidden_states(states, selection)
    if selection and model_type == "swin":
        grids = [quantized.patch_embed.spec.get_image_grid(*images.shape[2:])]
        for _ in states[2:]:
            grids.append(MergeSpec.get_output_grid(grids[-1]))
        maps = zip(states, [*grids, grids[-1]], strict=True)
        fields["reshaped_hidden_states"] = tuple(x.mT.unflatten(2, grid).contiguous() for x, grid in maps)
    output = (SwinModelOutput if model_type == "swin" else BaseModelOutputWithPooling)(**fields)
    return output if options["return_dict"] else output.to_tuple()


def forward_classifier(model: Any, *arguments: Any, **keywords: Any) -> Any:
    """The `forward` of a ViT, DeiT or Swin classifier. If only logits are needed, its head runs on the kernels too."""
    options, backbone = _bind_arguments(model, arguments, keywords), model.base_model
    quantized, norm, classifier = backbone.quantized, backbone.layernorm, model.classifier
    is_swin = model.config.model_type == "swin"
    if (
        options.get("labels") is not None
        or options["output_hidden_states"]
        or has_forward_hooks(backbone)
        or getattr(backbone.forward, "func", None) is not forward_backbone
        or (is_swin and (type(backbone.pooler) is not nn.AdaptiveAvgPool1d or is_hooked_or_patched(backbone.pooler)))
        or not can_fuse_head(quantized, norm, classifier)
    ):
        return type(model).forward(model, *arguments, **keywords)
    logits = compute_logits(quantized, options["pixel_values"], norm, "avg" if is_swin else "token", classifier)
    output_type: Any = SwinImageClassifierOutput if is_swin else ImageClassifierOutput
    return output_type(logits=logits) if options["return_dict"] else (logits,)
