"""`save_pretrained` and `from_pretrained` for quantized transformers models. Importing this registers the quantizer.

The weights file is spq's file for a container. It has a name of its own, because transformers only warns about an
unknown quantizer, and would otherwise load the file into a float model and initialize the blocks at random.
"""

import os
import re
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from spq_runtime import models
from spq_runtime.errors import ConfigError, ModelFileError
from spq_runtime.libraries import find_adapters
from spq_runtime.models.registry import find_backbones
from spq_runtime.models.swap import remove_body, swap_encoder
from spq_runtime.serialization import containers

METHOD_NAME = "spq"
WEIGHTS_NAME = f"model.{METHOD_NAME}.safetensors"


@register_quantization_config(METHOD_NAME)
class SpqQuantizationConfig(QuantizationConfigMixin):
    """The `quantization_config` in config.json. `float_model` is the repository or directory that was quantized."""

    def __init__(self, float_model: str = "", **_: Any) -> None:
        self.quant_method, self.float_model = METHOD_NAME, float_model


@register_quantizer(METHOD_NAME)
class SpqQuantizer(HfQuantizer):
    requires_calibration = True
    is_trainable = True  # what follows the backbone can train
    is_compileable = True

    def is_serializable(self) -> bool:
        return True

    def get_state_dict_and_metadata(self, model: nn.Module) -> tuple[dict[str, Any], dict[str, str]]:
        return containers.encode_container(model)

    def update_attn_implementation(self, config: Any) -> Any:
        config.transformers_weights = WEIGHTS_NAME  # this is the only hook that precedes the search for the file
        return config

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: list[str], **_: Any) -> None:
        """Remove the float embeddings and blocks, so that transformers loads only the remaining tensors."""
        self.path, adapters = Path(checkpoint_files[0]), find_adapters(model)
        self.backbones = [
            (backbone, adapters.get(name) or models.get_family(backbone))
            for name, backbone in find_backbones(model, adapters).items()
        ]
        patterns = {containers.TRANSIENT_PREFIX}
        patterns |= {f"{name.rpartition('.')[2]}.encoder." for name in containers.list_backbone_names(self.path)}
        model._keys_to_ignore_on_load_unexpected = {
            *model._keys_to_ignore_on_load_unexpected,
            *map(re.escape, patterns),
        }
        for backbone, reader in self.backbones:
            if isinstance(reader, type):
                remove_body(backbone, reader)
                vars(backbone)["_is_hf_initialized"] = True  # its `init_weights` would need the removed members
            else:
                reader.remove_body()

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        backbones, quantized_models = self.backbones, containers.read_container(self.path)[0]
        if len(quantized_models) != len(backbones):
            raise ModelFileError(
                f"{self.path} has backbones at {list(quantized_models)}, but a {type(model).__name__} has "
                f"{len(backbones)}; load it as the class that saved it"
            )
        # They are matched by order, because a task model and its base model may load each other's files.
        for (backbone, reader), quantized in zip(backbones, quantized_models.values(), strict=True):
            quantized.encoder.to(model.device)
            if isinstance(reader, type):
                swap_encoder(backbone, quantized, {}).pretrained_cfg = quantized.pretrained_cfg
            else:
                reader.attach(quantized)
        model.is_quantized = False  # or transformers forbids `half`, which casts only the float modules
        attach_quantizer(model, self.quantization_config)


def _save_pretrained(model: Any, save_directory: str | os.PathLike[str], *arguments: Any, **options: Any) -> None:
    if options.get("variant") is not None:
        raise ConfigError(f"a quantized model is saved as {WEIGHTS_NAME}; omit variant={options['variant']!r}")
    # The file's checksum covers all of its tensors, under their present names.
    options |= {"variant": METHOD_NAME, "save_original_format": False, "max_shard_size": 2**62}
    type(model).save_pretrained(model, save_directory, *arguments, **options)
    containers.delete_resume_directories(model)


def attach_quantizer(model: nn.Module, config: SpqQuantizationConfig | None = None) -> None:
    """Make `save_pretrained` work on each transformers model in `model` that holds a quantized backbone."""
    from transformers import PreTrainedModel  # its module imports this one, through the import hook

    for module in model.modules():
        if isinstance(module, PreTrainedModel) and containers.find_quantized_models(module):
            source = module.config.name_or_path or ""
            source = str(Path(source).absolute()) if source and Path(source).is_dir() else source
            module.config.quantization_config = config or SpqQuantizationConfig(source)
            module.hf_quantizer = SpqQuantizer(module.config.quantization_config)
            module.save_pretrained = partial(_save_pretrained, module)
