"""Read a checkpoint without executing any of its code, and list the state dicts in it."""

import pickle
import re
from argparse import Namespace
from collections import Counter, deque
from pathlib import Path, PurePath
from typing import Any
from zipfile import BadZipFile, ZipFile

import safetensors.torch
import torch
from torch import Tensor

from spq_runtime.errors import ModelFileError
from spq_runtime.tools.checkpoints.legacy_checkpoint import convert_to_zip, is_legacy_checkpoint
from spq_runtime.utils.files import is_saved_model
from spq_runtime.utils.warning_filters import ignore_warnings

RESAVE_HINT = "save the model's state_dict() with torch.save or safetensors"


class _Placeholder:
    """Replaces each class or function that a checkpoint refers to. Calling it returns an empty mapping."""

    def __new__(cls, *arguments: Any) -> Any:
        # A pickled dict subclass sets both items and state, and torch's unpickler allows both on a Counter.
        placeholder: Any = Counter()
        placeholder.__setstate__ = lambda state: None
        return placeholder


def _get_placeholder_type(name: str) -> type:
    if name == "argparse.Namespace":
        return Namespace
    return PurePath if name.startswith("pathlib.") else _Placeholder


def _unpickle(path: Path) -> Any:
    with convert_to_zip(path) if is_legacy_checkpoint(path) else path.open("rb") as file:
        with ZipFile(file) as archive:  # torch.load checks no CRC, and torch.save can be set to write them as 0
            if any(member.CRC for member in archive.infolist()) and (member_name := archive.testzip()):
                raise BadZipFile(f"the CRC of {member_name} does not match")
        file.seek(0)
        names = torch.serialization.get_unsafe_globals_in_checkpoint(file)
        allowed: list[Any] = [(_get_placeholder_type(name), name) for name in {*names, "argparse.Namespace"}]
        file.seek(0)
        with torch.serialization.safe_globals(allowed), ignore_warnings():
            return torch.load(file, map_location="cpu", weights_only=True)


def read_checkpoint(path: Path) -> Any:
    """Return the content of a `torch.save` or safetensors file, with its tensors on the CPU.

    Objects other than tensors, plain values, paths and an `argparse.Namespace` are replaced by empty mappings.

    Raises:
        ModelFileError: If the file is missing, damaged or already quantized, or cannot be read without running code.
    """
    if not path.is_file():
        raise ModelFileError(f"there is no checkpoint at {path}; check the path")
    if is_saved_model(path):
        raise ModelFileError(f"{path} is already quantized; pass it as MODEL, and float weights with --checkpoint")
    try:
        return safetensors.torch.load_file(path) if path.suffix == ".safetensors" else _unpickle(path)
    except Exception as error:  # unpickling a damaged file can raise anything
        raise ModelFileError(f"{path} {_describe_read_error(error)}") from error


def _describe_read_error(error: Exception) -> str:
    if match := re.search(r"GLOBAL (\S+)", str(error)):
        return f"refers to {match[1]}, which could run code; {RESAVE_HINT}"
    if "torchscript" in str(error).lower():
        return f"is a TorchScript program, which could run code; {RESAVE_HINT}"
    if isinstance(error, pickle.UnpicklingError):
        return f"uses a pickle protocol or a container that cannot be read safely; {RESAVE_HINT}, with default settings"
    cause = f" ({error})" if isinstance(error, BadZipFile) else ""
    return f"is damaged, truncated, or not from torch.save or safetensors{cause}; copy or download it again"


def find_state_dicts(content: Any) -> dict[str, dict[str, Tensor]]:
    """Return the string-keyed tensors of each dict by its dotted path, such as "teacher.". The root's path is ""."""
    state_dicts, queue, visited_ids = {}, deque([("", content)]), set()
    while queue:
        key_path, value = queue.popleft()
        if isinstance(value, dict | list | tuple) and id(value) not in visited_ids:
            visited_ids.add(id(value))
            members = list(value.items() if isinstance(value, dict) else enumerate(value))
            queue.extend((f"{key_path}{key}.", member) for key, member in members)
            state_dicts[key_path] = {k: v for k, v in members if isinstance(k, str) and isinstance(v, Tensor)}
    return state_dicts
