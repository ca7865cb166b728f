"""Resolve a command's MODEL argument: a timm name and any checkpoint, a transformers model, or a saved model."""

import re
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
from torch import nn

import spq_runtime as spq
from spq_runtime.data.data_config import check_data_config
from spq_runtime.data.inputs import get_input_shape, update_input_size
from spq_runtime.errors import ConfigError, ModelFileError, UnsupportedModelError
from spq_runtime.hub import (
    HUB_PREFIXES,
    check_timm_config,
    is_file_address,
    is_quantized_config,
    read_config,
    read_transformers_config,
    wrap_download_errors,
)
from spq_runtime.models import get_family
from spq_runtime.modules.input_normalization import expand_to_channels
from spq_runtime.specs.provenance import compute_fingerprint, get_invariant_settings
from spq_runtime.tools.checkpoints.reader import read_checkpoint
from spq_runtime.tools.checkpoints.state_dict_matching import StateDictMatcher
from spq_runtime.tools.checkpoints.training_args import WEIGHT_LOADING_ARGUMENTS, get_options, read_training_args
from spq_runtime.tools.checkpoints.weight_search import find_weights
from spq_runtime.utils.extras import require_extra

_SOURCE_PREFIXES = (*HUB_PREFIXES, "local-dir:")


def is_saved_file(name: str) -> bool:
    """Return whether `name` refers to a saved quantized model, which may be missing, rather than a float model."""
    if (config := read_transformers_config(name)) is not None:
        return is_quantized_config(config)
    if name.startswith(HUB_PREFIXES):
        return is_file_address(name) or read_config(name) is None
    return not name.startswith(_SOURCE_PREFIXES) and (Path(name).exists() or name.endswith(".safetensors"))


def check_is_float(name: str) -> None:
    """Raise an `SpqError` if `name` refers to a saved file or a directory instead of a float timm model."""
    if not is_saved_file(name):
        return
    if read_transformers_config(name) is not None:
        raise ConfigError(f"{name} is already quantized; pass the float model")
    hint = "pass a timm name, and your float weights with --checkpoint"
    if name.startswith(HUB_PREFIXES):
        raise ModelFileError(f"found no timm config.json at {name}; check the name and the network, or {hint}")
    if (config := read_config(name)) is not None:
        check_timm_config(name, config)
        hint = f"write local-dir:{name}"
    raise ConfigError(f"{name} is a path; {hint}")


def open_model(
    name: str,
    checkpoint: Path | None = None,
    pretrained: bool = True,
    image_size: int | None = None,
    model_kwargs: dict[str, Any] | None = None,
    checkpoint_key: str | None = None,
    accepts_transformers: bool = False,
) -> nn.Module:
    """Return a saved quantized model or a float model, on the CPU and in evaluation mode.

    Args:
        name: A timm name, an `hf-hub:` or `local-dir:` address, or the path of a saved model.
        checkpoint: A file of float weights to load instead of the pretrained ones.
        pretrained: Whether to load timm's pretrained weights if there is no `checkpoint`.
        image_size: The height and width of the input, if not the model's default.
        model_kwargs: Arguments for `timm.create_model`.
        checkpoint_key: The dotted path of the state dict to use, if `checkpoint` has several.
        accepts_transformers: Whether a transformers model is returned, as a `TransformersModel`, or refused.

    Raises:
        ConfigError: If the arguments conflict, such as a `checkpoint` for a saved model.
        DataError: If a preprocessing setting, such as the interpolation, is invalid.
        ModelFileError: If the model cannot be found or downloaded, or `checkpoint` does not match it.
    """
    arguments = (model_kwargs or {}) | ({} if image_size is None else {"img_size": image_size})
    if (config := read_transformers_config(name)) is not None:
        if not accepts_transformers:
            raise UnsupportedModelError(
                f"{name} is a transformers model, which only quantize, eval, predict, bench and compile take"
            )
        if checkpoint is not None or checkpoint_key is not None or arguments or not pretrained:
            raise ConfigError(
                f"{name} is a transformers model, with its own weights and image processor; "
                "omit --checkpoint, --checkpoint-key, --image-size, --model-kwargs and --random-weights"
            )
        require_extra("transformers", name)
        from spq_runtime.tools.checkpoints.transformers_model import open_transformers_model

        return open_transformers_model(name, config)
    if not is_saved_file(name):
        return _build_float_model(name, checkpoint, checkpoint_key, arguments, pretrained)
    if checkpoint is not None or checkpoint_key is not None or arguments:
        raise ConfigError(
            f"{name} has its own weights, image size and arguments; to use --checkpoint, --checkpoint-key, "
            "--image-size or --model-kwargs, pass a timm name"
        )
    return spq.load(name)


def load_float_model(
    quantized: Any,
    checkpoint: Path | None = None,
    model_kwargs: dict[str, Any] | None = None,
    checkpoint_key: str | None = None,
) -> nn.Module:
    """Return the float model that `quantized` was calibrated from. The other arguments are as for `open_model`.

    Raises:
        ModelFileError: If the weights' fingerprint or the architecture differs from what `quantized` records.
    """
    config = quantized.pretrained_cfg
    name = _get_timm_name(config)
    channels, *size = get_input_shape(quantized)
    architecture = quantized.architecture
    arguments: dict[str, Any] = {"img_size": tuple(size)}
    if checkpoint is None and architecture.features is None:
        arguments |= {"in_chans": channels, "num_classes": quantized.num_classes}
    elif checkpoint is None:
        arguments |= {"in_chans": channels, "features_only": True, "out_indices": architecture.features.indices}
    model = _build_float_model(name, checkpoint, checkpoint_key, arguments | (model_kwargs or {}))
    if compute_fingerprint(model) != quantized.record.fingerprint:
        raise ModelFileError(
            f"the quantized model was not made from {checkpoint or f'the pretrained {name}'}; pass the float "
            "weights it was made from with --checkpoint, and the same --checkpoint-key and --model-kwargs"
        )
    with torch.no_grad():
        float_settings = get_invariant_settings(get_family(model).read(model).architecture)
    for setting, value in get_invariant_settings(architecture).items():
        if value != (float_value := float_settings[setting]):
            raise ModelFileError(
                f"the quantized model has {setting} {value!r} and {checkpoint or name} has {float_value!r}; "
                "pass the --model-kwargs it was made with, or compare it with its original in Python"
            )
    model.pretrained_cfg = config  # both must see the same preprocessing
    return model


def _get_timm_name(config: dict[str, Any]) -> str:
    if config.get("source") == "hf-hub":
        return f"hf-hub:{config['hf_hub_id']}"
    if config.get("source") == "local-dir":
        return f"local-dir:{config['file']}"
    if not config.get("architecture"):
        raise ModelFileError("the model was not made by timm.create_model; compare it with its original in Python")
    return ".".join(filter(None, (config["architecture"], config.get("tag"))))


def _build_float_model(
    name: str, checkpoint: Path | None, key: str | None, arguments: dict[str, Any], pretrained: bool = True
) -> Any:
    for argument in arguments.keys() & set(WEIGHT_LOADING_ARGUMENTS):
        raise ConfigError(f"--model-kwargs cannot set {argument}; pass weights with --checkpoint")
    if checkpoint is None and key is not None:
        raise ConfigError(f"--checkpoint-key {key} selects weights in a checkpoint, so it needs --checkpoint")
    _check_model_name(name)
    if checkpoint is not None:
        return _build_from_checkpoint(name, checkpoint, key, arguments)
    model = _create_timm_model(name, pretrained=pretrained, **arguments)
    num_classes, pretrained_num_classes = arguments.get("num_classes"), model.pretrained_cfg.get("num_classes")
    if pretrained and num_classes and pretrained_num_classes is not None and num_classes != pretrained_num_classes:
        raise ModelFileError(
            f"the pretrained {name} has {pretrained_num_classes} classes, so a head of {num_classes} would be random; "
            "pass the trained weights with --checkpoint"
        )
    update_input_size(model)
    check_data_config(model.pretrained_cfg)
    return model


def _create_timm_model(name: str, /, **arguments: Any) -> Any:
    settings = " ".join(f"{key}={value}" for key, value in arguments.items() if key != "pretrained")
    hint = "check the name and the network, or pass weights with --checkpoint"
    if settings:
        hint = f"check the arguments ({settings}), the name and the network"
    with wrap_download_errors(name, hint):
        return timm.create_model(name, **arguments).eval()


def _check_model_name(name: str) -> None:
    if name.startswith(_SOURCE_PREFIXES):
        check_timm_config(name, read_config(name))
        return
    known_names = {*timm.list_models(), *timm.list_models(include_tags=True)}
    if name in known_names:
        return
    matches = " or ".join(get_close_matches(name, known_names))
    hint = f"did you mean {matches}?" if matches else "try deit_small_patch16_224, or hf-hub:OWNER/NAME"
    if re.fullmatch(r"[\w-]+/[\w.-]+", name) and not Path(name).parent.is_dir():
        hint = f"for a model on the hub, write hf-hub:{name}"
    raise ModelFileError(f"{name} is neither a timm model nor a file; {hint}")


def _build_from_checkpoint(name: str, path: Path, key: str | None, user_arguments: dict[str, Any]) -> nn.Module:
    if user_arguments.get("features_only"):
        raise ConfigError(
            "--model-kwargs features_only cannot be used with --checkpoint; load and quantize that model in Python"
        )
    content = read_checkpoint(path)
    options = get_options(content)
    training_arguments, training_config = read_training_args(options)
    trained_name = str(options.get("model"))
    if trained_name.startswith(f"{name}."):  # the tag determines the preprocessing
        name = trained_name
    if timm.is_model(trained_name) and timm.is_model(name) and trained_name.partition(".")[0] != name.partition(".")[0]:
        raise ModelFileError(
            f"{path} was trained as {trained_name}, not {name}; name the architecture that was trained"
        )
    matcher = StateDictMatcher(partial(_create_timm_model, name), training_arguments, user_arguments)
    match = find_weights(content, path, name, matcher, key)
    model = _create_timm_model(name, **match.arguments)
    model.load_state_dict(match.weights)
    config, overlay = model.pretrained_cfg, user_arguments.get("pretrained_cfg_overlay", {})
    config |= training_config | overlay | {"num_classes": model.num_classes}
    update_input_size(model)
    check_data_config(config)
    for config_key in ("label_names", "label_descriptions"):  # they describe the pretrained head
        config.pop(config_key, None)
    # Another script's options have no known meaning, so they are never applied; a likely conflict is an error.
    channels, *size = config["input_size"]
    for option in ("mean", "std"):
        recorded = expand_to_channels(options.get(option), channels)
        if recorded and option not in overlay and recorded != expand_to_channels(config[option], channels):
            raise ModelFileError(
                f"{path} has args.{option}={options[option]} from an unknown script, and {name} has {config[option]}; "
                "set mean and std with --model-kwargs pretrained_cfg_overlay"
            )
        config[option] = tuple(config[option]) * (channels if len(config[option]) == 1 else 1)
    is_size_known = "img_size" in match.arguments or "pos_embed" in match.weights
    if not is_size_known and options.get("img_size") not in (None, size[0], size, tuple(size)):
        raise ModelFileError(f"{path} has args.img_size={options['img_size']} from an unknown script; set --image-size")
    return model
