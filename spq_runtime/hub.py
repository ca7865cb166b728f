"""Resolve local directories and Hugging Face repositories to their configs and saved model files."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

from spq_runtime.errors import ModelFileError
from spq_runtime.utils.files import is_saved_model
from spq_runtime.utils.timm_compat import download_from_hf

HUB_PREFIXES = ("hf-hub:", "hf_hub:")
_ADDRESS_PATTERN = re.compile(r"hf[-_]hub:(?P<repository>[^/@]+/[^/@]+)(/(?P<file>[^@]+))?(@(?P<revision>.+))?")


@contextmanager
def wrap_download_errors(name: str, hint: str = "check the name and the network") -> Iterator[None]:
    """Raise any exception in the `with` block as a ModelFileError that mentions `name` and `hint`."""
    try:
        yield
    except Exception as error:  # timm, the hub and its HTTP client share no base class
        cause = str(error).partition("\n")[0].rstrip(".:") or type(error).__name__
        raise ModelFileError(f"cannot get {name}: {cause}; {hint}") from error


def is_file_address(name: str) -> bool:
    """Return whether `name` has the form hf-hub:OWNER/NAME/FILE."""
    return bool((address := _ADDRESS_PATTERN.fullmatch(name)) and address["file"])


@cache  # one request per repository and process
def _download_config(repository: str) -> Path | None:
    try:
        return Path(download_from_hf(repository, "config.json"))
    except RemoteEntryNotFoundError:
        return None


def _has_cached_spq_model(name: str) -> bool:
    try:
        path = _download_model(name, local_files_only=True)
    except ModelFileError:
        return False
    return any(map(is_saved_model, path.glob("*.safetensors")))


def _find_config(name: str) -> Path | None:
    if not name.startswith(HUB_PREFIXES):
        return Path(name.removeprefix("local-dir:"), "config.json")
    try:
        return _download_config(name.partition(":")[2])
    except LocalEntryNotFoundError:  # the hub is unreachable, so it is unknown whether the file exists
        if _has_cached_spq_model(name):
            return None
        raise


def read_config(name: str) -> dict[str, Any] | None:
    """Return the config.json of the repository or directory `name`, or None if it has none.

    Raise ModelFileError if it cannot be downloaded or parsed.
    """
    with wrap_download_errors(name):
        file = _find_config(name)
        return dict(json.loads(file.read_bytes())) if file is not None and file.is_file() else None


def read_transformers_config(name: str) -> dict[str, Any] | None:
    """Return the config.json of `name` if it is a transformers repository or directory, and otherwise None.

    A float timm model that transformers saved counts as timm's. Raise ModelFileError if the config is unreadable.
    """
    is_source = name.startswith((*HUB_PREFIXES, "local-dir:")) or Path(name).is_dir()
    config = read_config(name) if is_source and not is_file_address(name) else None
    if config is None or "model_type" not in config or ("architecture" in config and not is_quantized_config(config)):
        return None
    return config


def is_quantized_config(config: dict[str, Any]) -> bool:
    """Return whether transformers' `config` is of a model that spq quantized."""
    return (config.get("quantization_config") or {}).get("quant_method") == "spq"


def check_timm_config(name: str, config: dict[str, Any] | None) -> None:
    """Raise ModelFileError unless `config`, the result of `read_config(name)`, is None or timm's."""
    if config is not None and "architecture" not in config:
        raise ModelFileError(
            f"the config.json of {name} is not timm's or transformers'; pass a timm name, and weights with --checkpoint"
        )


def resolve_model_path(source: str | os.PathLike[str]) -> Path:
    """Return the local path of `source`, or of the only spq model in that directory or repository.

    Raise ModelFileError if the download fails, or if there are no or several spq models.
    """
    path = _download_model(source) if isinstance(source, str) and source.startswith(HUB_PREFIXES) else Path(source)
    if not path.is_dir():
        return path
    model_paths = sorted(file for file in path.glob("*.safetensors") if file.is_file() and is_saved_model(file))
    if not model_paths:
        raise ModelFileError(
            f"{source} holds no .safetensors file saved by spq; "
            "run `spq quantize` on a float timm model first, naming a directory as local-dir:DIRECTORY"
        )
    if len(model_paths) > 1:
        names = ", ".join(file.name for file in model_paths)
        raise ModelFileError(f"{source} holds {len(model_paths)} spq models ({names}); add /FILE to name one")
    return model_paths[0]


def _download_model(name: str, **options: Any) -> Path:
    address = _ADDRESS_PATTERN.fullmatch(name)
    if address is None:
        raise ModelFileError(f"{name} is not a hub address; write hf-hub:OWNER/NAME, then /FILE or @REVISION if needed")
    repository, file, revision = address.group("repository", "file", "revision")
    options["revision"] = revision
    with wrap_download_errors(name):
        if file:
            return Path(huggingface_hub.hf_hub_download(repository, file, **options))
        return Path(huggingface_hub.snapshot_download(repository, allow_patterns="*.safetensors", **options))
