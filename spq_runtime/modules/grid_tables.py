"""The position tables for a patch grid other than the calibrated one, and their cache."""

from collections import OrderedDict
from itertools import groupby
from threading import Lock
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spq_kernels.operands import IntPair
from spq_kernels.runtime.recorder import is_recording
from spq_kernels.torch_compat import get_tensor_version
from spq_runtime.errors import DataError
from spq_runtime.modules.embedding import resample_positions
from spq_runtime.modules.rotary import build_rotary_table, count_prefix_tokens

MAX_CACHED_BYTES = 64 * 2**20  # per encoder. The most recent grid is kept whatever its size
MAX_CACHED_GRIDS = 1024


class GridTables(NamedTuple):
    """A call's position tables. They are inputs of its recorded program, which therefore does not keep them alive."""

    positions: Tensor | None  # fp16 [patches, width]
    ropes: Tensor | None  # the flattened fp16 tables of all rotary blocks, in order

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in self if tensor is not None]

    def split_ropes(self, encoder: Any, token_count: int) -> dict[Any, Tensor]:
        """Return each rotary block's table, from a copy: only launches that read no input can join a CUDA graph."""
        if self.ropes is None:
            return {}
        blocks = _list_rotary_blocks(encoder)
        shapes = [torch.Size([token_count, *block.rope.shape[1:]]) for block in blocks]
        tables = self.ropes.clone().split([shape.numel() for shape in shapes])
        return {block: table.view(shape) for block, table, shape in zip(blocks, tables, shapes, strict=True)}


def _list_rotary_blocks(encoder: Any) -> list[Any]:
    return [layer for layer in encoder.layers if "rope_frequencies" in layer._buffers]


@torch.no_grad()
def _build_tables(encoder: Any, grid: IntPair) -> GridTables:
    embedding, ropes = encoder.embedding, []
    for _, group in groupby(_list_rotary_blocks(encoder), lambda block: (block.spec.rotary, block.rope.shape)):
        blocks = list(group)
        frequencies = torch.stack([block.rope_frequencies for block in blocks])
        ropes.append(build_rotary_table(frequencies, blocks[0].spec.rotary, grid, count_prefix_tokens(blocks[0])))
    return GridTables(
        resample_positions(embedding.positions, embedding.spec, grid) if embedding.spec.positions else None,
        torch.cat([table.flatten() for table in ropes]).half() if ropes else None,
    )


class GridTableCache:
    """An LRU cache of one encoder's `GridTables`. Deep-copying or pickling it yields an empty one."""

    def __init__(self) -> None:
        self._entries: OrderedDict[tuple[Any, ...], GridTables] = OrderedDict()
        self._lock = Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    @property
    def byte_count(self) -> int:
        return sum(tensor.nbytes for tables in self._entries.values() for tensor in tables.tensors)

    def get_tables(self, encoder: Any, grid: IntPair, device: torch.device) -> GridTables:
        """Return the tables of `encoder`, which is on `device`, for `grid`. Any stream may use them.

        Raises:
            DataError: The encoder's rotary frequencies are unknown.
        """
        # A CUDA graph, or the tuner's recording of a whole call, must own the tables that it reads.
        if is_recording() or (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
            return _build_tables(encoder, grid)
        blocks = _list_rotary_blocks(encoder)
        sources = [encoder.embedding._buffers.get("positions"), *(x._buffers["rope_frequencies"] for x in blocks)]
        key = grid, device, *blocks, *((x.data_ptr(), get_tensor_version(x)) for x in sources if x is not None)
        with self._lock:
            if key not in self._entries:
                self._entries[key] = self._build_entry(encoder, grid, device)
                while len(self._entries) > (1 if self.byte_count > MAX_CACHED_BYTES else MAX_CACHED_GRIDS):
                    self._entries.popitem(last=False)
            self._entries.move_to_end(key)
            tables = self._entries[key]
        if device.type == "cuda":  # after an eviction, the allocator must wait for this stream
            for tensor in tables.tensors:
                tensor.record_stream(torch.cuda.current_stream(device))
        return tables

    @staticmethod
    def _build_entry(encoder: Any, grid: IntPair, device: torch.device) -> GridTables:
        with torch.inference_mode(False):
            tables = _build_tables(encoder, grid)
        if device.type == "cuda" and tables.tensors:
            torch.cuda.current_stream(device).synchronize()
        if tables.ropes is not None and device.type != "meta" and tables.ropes.isnan().any():
            raise DataError(
                "the model's state dict is from an earlier release, and has rotary positions only for "
                f"{encoder.embedding.spec.image_size} images; resize the images, or quantize the model again"
            )
        return tables
