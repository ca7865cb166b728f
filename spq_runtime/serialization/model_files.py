"""Metadata, tensor encoding and validation, shared by the files of single models and of containers."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError, with_config
from safetensors import SafetensorError, safe_open
from torch import Tensor

from spq_runtime.config import Config
from spq_runtime.errors import ModelFileError, UnsupportedModelError
from spq_runtime.models.base import QuantizedModel
from spq_runtime.models.registry import FAMILIES
from spq_runtime.serialization.extra_modules import ModuleSpec, from_json
from spq_runtime.serialization.packing import get_packed_shapes, pack_codes, unpack_codes
from spq_runtime.specs.architecture import Architecture, format_validation_error
from spq_runtime.specs.formats import WeightFormat, get_weight_format
from spq_runtime.specs.provenance import CalibrationReport
from spq_runtime.specs.stored_names import JSON_CONFIG, STORED_LINEARS
from spq_runtime.utils.files import FORMAT_KEY, compute_checksum, save_tensors_atomically

FORMAT_VERSION = 4  # fields that a version adds have defaults, so older files need no migration
STRUCTURE_KEY = "spq_structure"  # the metadata key of a container's `ContainerStructure`

Tensors = dict[str, Tensor]


@with_config(JSON_CONFIG)
@dataclass(frozen=True)
class ModelMetadata:
    """The JSON that a file stores for one backbone. `stored_names.py` defines its keys."""

    architecture: Architecture
    config: Config
    record: CalibrationReport
    pretrained_cfg: dict[str, Any]  # timm's config, which includes the preprocessing
    extra_modules: ModuleSpec = field(default_factory=ModuleSpec)

    def check(self, path: Path) -> None:
        """Raise ModelFileError for an unknown family, and ValueError for an inconsistent architecture."""
        if self.architecture.family not in FAMILIES:
            raise ModelFileError(f"{path} holds the unknown family {self.architecture.family!r}; upgrade spq")
        self.architecture.check()

    def get_pretrained_cfg(self) -> dict[str, Any]:
        """Return `pretrained_cfg` with tuples for JSON's lists."""
        return {key: from_json(value) for key, value in self.pretrained_cfg.items()}

    @property
    def weight_formats(self) -> dict[str, WeightFormat]:
        """The format of each tensor of weight codes, by tensor key."""
        return {
            f"encoder.layers.{index}.{STORED_LINEARS}.{name}.codes": get_weight_format(
                spec.formats[shape.site], self.config
            )
            for index, spec in enumerate(self.architecture.layers)
            for name, shape in spec.linears.items()
        }


def get_validated_architecture(model: QuantizedModel) -> Architecture:
    """Return `model.architecture`. Raise UnsupportedModelError if `load` would reject it."""
    try:
        model.architecture.check()
    except ValueError as error:
        raise UnsupportedModelError(
            f"cannot save this model ({format_validation_error(error)}); undo that change"
        ) from error
    return model.architecture


def encode_tensors(tensors: Tensors, declared: Tensors, weight_formats: dict[str, WeightFormat]) -> Tensors:
    """Return the `tensors` named in `declared`, with codes packed, and float32 as float16 where that is lossless."""
    stored: Tensors = {}
    for name, template in declared.items():
        tensor = tensors[name].detach().to("cpu", template.dtype).contiguous()
        if name in weight_formats:
            stored |= pack_codes(name, tensor, weight_formats[name])
        else:
            lossless = tensor.dtype == torch.float32 and torch.equal(tensor.half().float(), tensor)
            stored[name] = tensor.half() if lossless else tensor.clone()
    return stored


def decode_tensors(stored: Tensors, declared: Tensors, weight_formats: dict[str, WeightFormat]) -> Tensors:
    """Invert `encode_tensors`. Raise ValueError for a dtype that it cannot produce."""
    for name, tensor in stored.items():
        is_packed = name in weight_formats and weight_formats[name].bits < 8
        dtype = torch.uint8 if is_packed else declared[name].dtype if name in declared else torch.int8  # a row minimum
        if tensor.dtype != dtype and (tensor.dtype, dtype) != (torch.float16, torch.float32):
            raise ValueError(f"{name} has dtype {tensor.dtype} where its metadata implies {dtype}")
    return {
        name: unpack_codes(name, stored, tensor.shape[1], weight_formats[name])
        if name in weight_formats
        else stored[name]
        for name, tensor in declared.items()
    }


def to_json_value(value: Any) -> Any:
    """Convert an entry of `pretrained_cfg` that JSON cannot hold, such as a `mean` that is a NumPy array."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def compute_file_checksum(metadata: dict[str, str], tensors: Tensors) -> str:
    """Return the checksum of a file's contents, as its format version defines it."""
    text = metadata["spq"]
    if int(metadata[FORMAT_KEY]) >= 4:
        header = [[name, str(tensors[name].dtype), list(tensors[name].shape)] for name in sorted(tensors)]
        text += metadata.get(STRUCTURE_KEY, "") + json.dumps(header)
    return compute_checksum(text, tensors)


def build_file_metadata(metadata_json: bytes, tensors: Tensors, **metadata: str) -> dict[str, str]:
    metadata |= {FORMAT_KEY: str(FORMAT_VERSION), "spq": metadata_json.decode()}
    return metadata | {"checksum": compute_file_checksum(metadata, tensors)}


def write_model_file(path: Path, metadata_json: bytes, tensors: Tensors, **metadata: str) -> None:
    save_tensors_atomically(tensors, build_file_metadata(metadata_json, tensors, **metadata), path)


@contextmanager
def open_model_file(path: Path) -> Iterator[Any]:
    """Open a safetensors file of a known format version.

    I/O and validation errors, including any ValueError in the `with` block, are raised as ModelFileError.
    """
    try:
        with safe_open(path, "pt") as file:
            version = (file.metadata() or {}).get(FORMAT_KEY)
            if version is None:
                raise ModelFileError(f"{path} was not saved by spq; pass float weights to `spq quantize --checkpoint`")
            if not 1 <= int(version) <= FORMAT_VERSION:
                raise ModelFileError(
                    f"{path} has format {version}, but this release reads formats 1 to {FORMAT_VERSION}; upgrade spq"
                )
            yield file
    except OSError as error:
        raise ModelFileError(f"cannot read {path}: {error}; give the path of a saved model") from error
    except ModelFileError:
        raise
    except ValidationError as error:
        raise ModelFileError(
            f"{path} has invalid metadata ({format_validation_error(error)}); upgrade spq, or quantize it again"
        ) from error
    except (SafetensorError, ValueError, AssertionError) as error:
        raise ModelFileError(f"{path} is damaged or not an spq model ({error}); copy or quantize it again") from error


def check_shapes(
    file: Any, declared: Tensors, weight_formats: dict[str, WeightFormat], prefix: str = "", scope: str = ""
) -> None:
    """Raise ValueError unless the tensors under `prefix + scope` have exactly the names and shapes of `declared`.

    The keys of `declared` omit `prefix`.
    """
    expected: dict[str, tuple[int, ...]] = {}
    for name, tensor in declared.items():
        expected |= (
            get_packed_shapes(name, tensor, weight_formats[name])
            if name in weight_formats
            else {name: tuple(tensor.shape)}
        )
    names = [name for name in file.keys() if name.startswith(prefix + scope)]  # noqa: SIM118
    actual = {name.removeprefix(prefix): tuple(file.get_slice(name).get_shape()) for name in names}
    for name in sorted(expected.keys() | actual.keys()):
        if expected.get(name) != actual.get(name):
            raise ValueError(
                f"{prefix}{name} has shape {actual.get(name)} where its metadata implies {expected.get(name)}"
            )


def read_tensors(file: Any) -> Tensors:
    """Read every tensor of `file`. Raise ValueError if the checksum does not match."""
    stored, metadata = {name: file.get_tensor(name).clone() for name in file.keys()}, file.metadata()  # noqa: SIM118
    if (checksum := compute_file_checksum(metadata, stored)) != metadata.get("checksum"):
        raise ValueError(f"its checksum does not match: stored {metadata.get('checksum')}, computed {checksum}")
    return stored
