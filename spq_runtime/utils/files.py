"""Atomic file writes, checksums, and the checks that prevent overwriting an unrelated file."""

import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from spq_runtime.errors import ModelFileError

FORMAT_KEY = "spq_format"
CONTAINER_KEY = "spq_container"  # the metadata key of a container's class name
RESUME_FILE_SUFFIX = ".spq-resume"


def compute_checksum(description: str, tensors: dict[str, Tensor]) -> str:
    """Return the CRC-32 of `description` and the bytes of the CPU `tensors` in name order, as 8 hex digits."""
    crc = zlib.crc32(description.encode())
    for name in sorted(tensors):
        if tensors[name].numel():
            crc = zlib.crc32(tensors[name].flatten().contiguous().view(torch.uint8).numpy().data, crc)
    return f"{crc:08x}"


def is_saved_model(path: Path, metadata_key: str = FORMAT_KEY) -> bool:
    """Return whether `path` is a safetensors file with `metadata_key`. Raises ModelFileError if it is unreadable."""
    try:
        with safe_open(path, "pt") as file:
            return metadata_key in (file.metadata() or {})
    except SafetensorError:
        return False
    except OSError as error:
        raise ModelFileError(f"cannot read {path}: {error}; check its permissions") from error


def check_writable(path: Path, example_name: str) -> bool:
    """Raise ModelFileError unless `path` is writable, and return whether it holds a non-empty file.

    If `path` is a directory, the error suggests the file `example_name` inside it.
    """
    try:
        if path.is_dir():
            raise ModelFileError(f"{path} is a directory; name a file, such as {path / example_name}")
        TemporaryFile(dir=Path(os.path.realpath(path)).parent).close()
        with suppress(FileNotFoundError):
            size = path.stat().st_size
            if not path.is_file():
                raise ModelFileError(f"{path} is a pipe, socket or device; name a regular file")
            if not os.access(path, os.W_OK):
                raise ModelFileError(f"{path} is read-only; choose another name")
            return size > 0
    except OSError as error:
        raise ModelFileError(f"cannot write {path}: {error.strerror or error}; choose another path") from error
    return False


def check_destination(path: Path, overwrite: bool, is_container: bool = False) -> None:
    """Raise ModelFileError unless `path` is writable and, without `overwrite`, absent, empty or an spq model.

    A single model does not replace a container, which has weights that no calibration restores.
    """
    if not check_writable(path, "quantized.safetensors") or overwrite:
        return
    advice = "choose another name, or replace it with --overwrite (in Python, overwrite=True)"
    if not is_saved_model(path):
        raise ModelFileError(f"{path} exists and is not an spq model; {advice}")
    if not is_container and is_saved_model(path, CONTAINER_KEY):
        raise ModelFileError(f"{path} holds a module with other weights beside its quantized backbones; {advice}")


@contextmanager
def replace_file_atomically(path: Path, overwrite: bool = True) -> Iterator[Path]:
    """Yield a temporary path to write to. If the block succeeds, that file atomically replaces `path`.

    A symlink is followed, and an existing file keeps its permissions. Raises ModelFileError if the write fails, or
    if `overwrite` is False and `path` is by then a non-empty file; the new contents are then kept under another name.
    """
    target = Path(os.path.realpath(path))
    try:
        with TemporaryDirectory(prefix=".spq.", dir=target.parent) as directory:
            temporary_path, empty_path = Path(directory, "contents"), Path(directory, "empty")
            empty_path.touch()  # gets the umask's permissions; safetensors makes its files private
            yield temporary_path
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            _copy_permissions(target if target.exists() else empty_path, temporary_path)
            if not overwrite and target.exists() and target.stat().st_size:
                kept_path = temporary_path.replace(
                    target.with_name(f"{target.stem}{Path(directory).name}{path.suffix}")
                )
                raise ModelFileError(f"{path} appeared during the run and is unchanged; the results are in {kept_path}")
            temporary_path.replace(target)
    except (OSError, SafetensorError) as error:
        raise ModelFileError(f"cannot write {path}: {error}; choose a writable directory with free space") from error


def save_tensors_atomically(tensors: dict[str, Tensor], metadata: dict[str, str], path: Path) -> None:
    """Write `tensors` and `metadata` to the safetensors file `path`. Raises ModelFileError if the write fails."""
    with replace_file_atomically(path) as temporary_path:
        save_file(tensors, temporary_path, metadata)


def _copy_permissions(source: Path, temporary_path: Path) -> None:
    if os.name == "posix":
        for owner_ids in ((-1, source.stat().st_gid), (source.stat().st_uid, -1)):
            with suppress(PermissionError):  # only root can change a file's owner
                os.chown(temporary_path, *owner_ids)
    shutil.copystat(source, temporary_path)
    temporary_path.touch()


def delete_resume_files(directory: Path) -> None:
    """Delete the layer checkpoints in `directory`, and then the directory itself if it is empty."""
    for path in directory.glob(f"*{RESUME_FILE_SUFFIX}"):
        path.unlink(missing_ok=True)
    with suppress(OSError):  # the directory is absent or holds other files
        directory.rmdir()
