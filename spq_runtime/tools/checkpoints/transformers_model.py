"""Load a transformers repository or directory for the commands, which expect a model from images to one tensor."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import transformers
from PIL import Image
from timm.data import ImageNetInfo
from torch import Tensor

from spq_runtime.data.transforms import TransformedInput, apply_transform
from spq_runtime.errors import DataError, ModelFileError, UnsupportedModelError
from spq_runtime.hub import HUB_PREFIXES, wrap_download_errors
from spq_runtime.libraries import find_adapters
from spq_runtime.libraries.transformers_models import load_transform
from spq_runtime.models.base import QuantizedModel
from spq_runtime.models.registry import find_backbones
from spq_runtime.serialization.pretrained import WEIGHTS_NAME
from spq_runtime.serialization.save_load import find_quantized_backbones
from spq_runtime.specs.architecture import Architecture, HeadSpec
from spq_runtime.specs.provenance import compute_fingerprint

_PROBE_SIZE = 64, 48
_OUTPUT_FIELDS = ("logits", "image_embeds", "pooler_output")


def _read_label_names(config: Any) -> list[str] | None:
    """Return the class names, or None if they are placeholders or ImageNet's, whose directories are named by synset."""
    names = [config.id2label[index] for index in range(config.num_labels)]
    placeholders = [f"LABEL_{index}" for index in range(len(names))]
    return None if names in (placeholders, ImageNetInfo().label_descriptions()) else names


class TransformersModel(TransformedInput):
    """A transformers `model` and its image `processor`, with the attributes of a timm model that the commands read.

    It returns a classifier's logits. For any other model it returns the projected or pooled embedding, or else the
    class token.
    """

    def __init__(self, model: Any, processor: Any) -> None:
        channels, height, width = apply_transform(processor, Image.new("RGB", _PROBE_SIZE)).shape
        super().__init__((channels, height, width), lambda: processor)
        self.model, self.training = model, False
        self.num_classes = model.config.num_labels if "ForImageClassification" in type(model).__name__ else 0
        self.pretrained_cfg = {"label_names": _read_label_names(model.config) if self.num_classes else None}

    def forward(self, images: Tensor) -> Tensor:
        return self.compute_outputs(images)[0]

    def compute_outputs(self, images: Tensor) -> tuple[Tensor, Any]:
        """Return the result of `forward`, and the last hidden state unless the model is a classifier."""
        outputs = getattr(self.model, "get_image_features", self.model)(images, return_dict=True)
        tokens = getattr(outputs, "last_hidden_state", None)
        for name in _OUTPUT_FIELDS:
            if getattr(outputs, name, None) is not None:
                return getattr(outputs, name), tokens
        if self.model.config.model_type not in ("vit", "deit"):
            raise UnsupportedModelError(f"a {type(self.model).__name__} gives no logits or embedding; run it in Python")
        return outputs.last_hidden_state[:, 0], tokens

    @property
    def quantized_backbone(self) -> QuantizedModel:
        return next(iter(find_quantized_backbones(self.model).values()))

    @property
    def architecture(self) -> Architecture:
        return replace(self.quantized_backbone.architecture, head=HeadSpec("token", self.num_classes))

    @property
    def quantization(self) -> Any:
        return self.quantized_backbone.quantization

    @property
    def record(self) -> Any:
        return self.quantized_backbone.record

    @property
    def fused_attn(self) -> bool:
        """Whether attention uses SDPA, as in timm. Only for Swin may the alternative be faster."""
        return self.model.config._attn_implementation != "eager"

    @fused_attn.setter
    def fused_attn(self, value: bool) -> None:
        self.model.set_attn_implementation("sdpa" if value else "eager")

    def save(self, directory: Path) -> Path:
        """Write the quantized model and its image processor to `directory`, and return the weights file."""
        try:
            self.model.save_pretrained(directory)
            self.get_transform().save_pretrained(directory)  # type: ignore[attr-defined]
        except OSError as error:
            raise ModelFileError(f"cannot write {directory}: {error}; choose a writable directory") from error
        return directory / WEIGHTS_NAME

    def load_float_model(self, checkpoint: Path | None) -> "TransformersModel":
        """Return the float model that this one was quantized from, which is in the directory `checkpoint` if given.

        Raises:
            ModelFileError: It cannot be loaded, or has other weights.
        """
        hint = "pass the directory of its float model as --checkpoint"
        if not (source := str(checkpoint or self.model.config.quantization_config.float_model)):
            raise ModelFileError(f"the model does not record what it was quantized from; {hint}")
        model = _load_pretrained(type(self.model), source, hint)
        adapters, image_size = find_adapters(model), self.architecture.embedding.image_size
        name, backbone = next(iter(find_backbones(model, adapters).items()))
        timm_model = adapters[name].build_timm_model(image_size) if name in adapters else backbone
        if compute_fingerprint(timm_model) != self.record.fingerprint:
            raise ModelFileError(f"the quantized model was not made from {source}; {hint}")
        return _wrap_model(model, self.get_transform())


def _split_revision(source: str) -> tuple[str, str | None]:
    repository, _, revision = (source, "", "") if Path(source).is_dir() else source.partition("@")
    return repository, revision or None


def _load_pretrained(model_type: Any, source: str, hint: str) -> Any:
    """Load `source`, a directory or OWNER/NAME[@REVISION]. Raise ModelFileError if a weight would be random."""
    repository, revision = _split_revision(source)
    transformers.logging.disable_progress_bar()
    with wrap_download_errors(source, hint):
        model, report = model_type.from_pretrained(
            repository, revision=revision, dtype="float32", output_loading_info=True
        )
    missing_keys = set(report["missing_keys"])
    if pooler_keys := {key for key in missing_keys if key.startswith("pooler.")}:
        model.pooler = None  # a ViT that was saved without one
    if missing_keys - pooler_keys:
        raise ModelFileError(f"{source} lacks the weight {min(missing_keys - pooler_keys)} of {model_type.__name__}")
    return model


def _wrap_model(model: Any, processor: Any) -> TransformersModel:
    wrapper = TransformersModel(model, processor)
    if model.config.model_type == "swin":
        wrapper.fused_attn = False  # so that `spq bench` times both implementations
    return wrapper


def open_transformers_model(name: str, config: dict[str, Any]) -> TransformersModel:
    """Return the float or quantized model at `name`, whose config.json is `config`, as the class that saved it.

    Raises:
        DataError: It has no image processor.
        ModelFileError: It cannot be downloaded or read.
        UnsupportedModelError: transformers does not have its class.
    """
    class_name = str((config.get("architectures") or ["AutoModel"])[0])
    if not hasattr(transformers, class_name):
        raise UnsupportedModelError(
            f"{name} is a {class_name}, which is not a class of transformers; load it in Python"
        )
    source = name.partition(":")[2] if name.startswith((*HUB_PREFIXES, "local-dir:")) else name
    model = _load_pretrained(getattr(transformers, class_name), source, "check the name, its files and the network")
    if (processor := load_transform(model, _split_revision(source)[1])) is None:
        raise DataError(f"{name} does not record how its images are preprocessed; run it in Python")
    model.config.name_or_path = source  # with the revision, for `float_model`
    return _wrap_model(model, processor)
