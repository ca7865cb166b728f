"""Convert `torch.save`'s format from before PyTorch 1.6 to the zip format, the only one that `weights_only` reads.

A legacy file holds five pickles (magic number, format version, system information, content, storage keys), then each
storage as an int64 element count and its bytes. The pickles are only disassembled here, never executed.
"""

import io
import pickle
import pickletools
from pathlib import Path
from typing import Any, BinaryIO
from zipfile import ZipFile

import torch

_MAGIC = pickle.encode_long(torch.serialization.MAGIC_NUMBER)
_HEADER_PICKLE_COUNT = 3


def is_legacy_checkpoint(path: Path) -> bool:
    with path.open("rb") as file:
        header = file.read(32)
    return header.startswith(pickle.PROTO) and _MAGIC in header


def convert_to_zip(path: Path) -> BinaryIO:
    """Return the legacy checkpoint at `path` as an in-memory zip checkpoint. Raises if it is truncated or malformed."""
    output = io.BytesIO()
    with path.open("rb") as file, ZipFile(output, "w") as archive:
        for _ in range(_HEADER_PICKLE_COUNT):
            list(pickletools.genops(file))
        content, storage_types = _convert_content(file)
        archive.writestr("archive/data.pkl", content)
        archive.writestr("archive/version", "3\n")
        for key in [value for _, value, _ in pickletools.genops(file) if isinstance(value, str)]:
            byte_count = int.from_bytes(file.read(8), "little") * _get_element_size(storage_types[key])
            if byte_count > path.stat().st_size - file.tell():
                raise EOFError(f"storage {key} has fewer than its {byte_count} bytes")
            archive.writestr(f"archive/data/{key}", file.read(byte_count))
    output.seek(0)
    return output


def _convert_content(file: BinaryIO) -> tuple[bytes, dict[str, str]]:
    """Read the content pickle. Returns it in the zip format's form, and each storage's type name by its key.

    A legacy persistent ID is ("storage", type, key, device, element count, None). The zip format's lacks the None.
    """
    start = file.tell()
    instructions: list[Any] = list(pickletools.genops(file))
    length = file.tell() - start
    file.seek(start)
    content = bytearray(file.read(length))
    memo: dict[int, Any] = {}
    operands: list[tuple[Any, int]] = []  # each instruction's value and offset, with memo references resolved
    storage_types, none_offsets = {}, []
    for opcode, value, position in instructions:
        if opcode.proto > 3:
            raise pickle.UnpicklingError(f"{opcode.name} needs pickle protocol {opcode.proto}")
        if opcode.name.endswith("BINPUT"):
            memo[value] = operands[-1][0]
            continue
        if opcode.name == "BINPERSID":
            (type_name, _), (key, _), _device, _count, (_, offset), _tuple = operands[-6:]
            if content[offset : offset + 1] != pickle.NONE:
                raise pickle.UnpicklingError("a persistent ID is a storage view or a module's source code")
            storage_types[key] = type_name
            none_offsets.append(offset)
        operands.append((memo[value] if opcode.name.endswith("BINGET") else value, position - start))
    for offset in reversed(none_offsets):
        del content[offset]
    return bytes(content), storage_types


def _get_element_size(type_name: str) -> int:
    """Return the bytes per element of `type_name`, a pickled global such as "torch FloatStorage"."""
    name = type_name.split()[-1]
    return 1 if name == "UntypedStorage" else torch.serialization.StorageType(name).dtype.itemsize
