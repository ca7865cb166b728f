"""The executor that runs launches on a GPU.

Most of a model's launches access only its constants and the workspace, and PyTorch's allocator tends to give each
stream the same workspace address again. So these launches are kept as one CUDA graph for each address that recurs.
Such a graph owns no memory and copies no input, and only the call that holds the workspace can launch it.
"""

import math
import os
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import groupby
from threading import Lock
from typing import Any

import numpy as np
import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources

from spq_kernels.plans.targets import Target
from spq_kernels.runtime.bundle import get_current_bundle
from spq_kernels.runtime.compiler import compile_launches
from spq_kernels.runtime.driver import Driver, KernelConfig, TensorMapLayout, get_stream_handle
from spq_kernels.runtime.launch import WORKSPACE_INDEX, Launch, RuntimeInt, TensorMap, View
from spq_kernels.runtime.program import Step
from spq_kernels.runtime.specialization import Binary

_MIN_GRAPH_LAUNCHES = 4  # fewer launches are faster without a graph
_MAX_GRAPHS_PER_GROUP = 8  # one for each workspace address
_TENSOR_MAP_CACHE_SIZE = 4096  # per GPU
_SCRATCH_POINTER_COUNT = 2  # Triton appends these parameters to every kernel; spq's kernels do not use them
_NO_BASE = -1  # the base index of an absolute value: it selects the zero that is appended to the base addresses
_TENSOR_MEMORY_COLUMNS = 512  # per multiprocessor, from sm_100
# The compiler numbers bf16, fp32 and fp64 as PTX's `tensormap.replace` does, which differs from CUtensorMapDataType.
_HOST_ELEMENT_TYPES = {8: 10, 9: 8, 10: 9}


class CudaExecutor:
    """Runs launches through `driver`, on the stream whose raw handle `get_current_stream()` returns."""

    def __init__(self, target: Target, driver: Driver, get_current_stream: Callable[[], int]) -> None:
        self.target, self.driver, self._get_current_stream = target, driver, get_current_stream
        self._graphs_to_destroy: list[Any] = []  # released during a stream capture
        self.get_tensor_map = lru_cache(_TENSOR_MAP_CACHE_SIZE)(driver.encode_tensor_map)
        self._functions: dict[str, Any] = {}  # by `Binary.hash`
        self._process_id = os.getpid()

    @classmethod
    def open(cls, device: torch.device) -> "CudaExecutor":
        """Return an executor that follows PyTorch's current stream on `device`, which must have an index."""
        properties: Any = torch.cuda.get_device_properties(device)
        target = Target(
            properties.name,
            10 * properties.major + properties.minor,
            properties.multi_processor_count,
            properties.shared_memory_per_block_optin,
            properties.L2_cache_size,
        )
        return cls(target, Driver(device.index), lambda: torch.cuda.current_stream(device).cuda_stream)

    def load(self, launches: Sequence[Launch]) -> None:
        if get_current_bundle() is None:
            compile_launches(launches, self.target)

    def is_capturing(self) -> bool:
        with self.driver.use_context():
            return self.driver.is_capturing(get_stream_handle(self._get_current_stream()))

    def prepare(self, launches: Sequence[Launch]) -> Step:
        bundle = get_current_bundle()
        binaries = (compile_launches if bundle is None else bundle.get_binaries)(launches, self.target)
        with self.driver.use_context():
            kernels = list(map(self._load_kernel, launches, binaries))
        kernels[0] = kernels[0]._replace(use_pdl=False)  # the preceding work may have written the weights
        entries = zip(launches, binaries, kernels, strict=True)
        groups: list[_LaunchGroup] = []
        for is_graphable, grouped_entries in groupby(entries, lambda entry: _is_graphable(entry[0])):
            members = list(grouped_entries)
            groups.append(_LaunchGroup(self, members, is_graphable and len(members) >= _MIN_GRAPH_LAUNCHES))

        def run_launches(base_tensors: list[Tensor]) -> None:
            base_addresses = [*map(Tensor.data_ptr, base_tensors), 0]
            stream = get_stream_handle(self._get_current_stream())
            with self.driver.use_context():
                for group in groups:
                    group.run(base_addresses, stream)
            if self._graphs_to_destroy:
                self._destroy_released_graphs()

        return run_launches

    def release_graph(self, graph: Any) -> None:
        """Destroy the executable `graph` now or, during a stream capture, at the next call outside one."""
        if os.getpid() == self._process_id:  # a forked child must not call the driver
            self._graphs_to_destroy.append(graph)
            self._destroy_released_graphs()

    def _destroy_released_graphs(self) -> None:
        """This takes no lock, since the garbage collector may reenter it at any point."""
        if self.is_capturing():
            return
        with self.driver.use_context(), suppress(IndexError):
            while True:
                self.driver.destroy_graph(self._graphs_to_destroy.pop())

    def _load_kernel(self, launch: Launch, binary: Binary) -> KernelConfig:
        metadata = binary.metadata
        assert metadata.global_scratch_size == metadata.profile_scratch_size == 0
        if metadata.shared > self.target.shared_bytes:
            raise OutOfResources(metadata.shared, self.target.shared_bytes, "shared memory")
        if (metadata.tmem_size or 0) > _TENSOR_MEMORY_COLUMNS:
            raise OutOfResources(metadata.tmem_size, _TENSOR_MEMORY_COLUMNS, "tensor memory")
        if binary.hash not in self._functions:
            cubin = binary.asm["cubin"]
            self._functions[binary.hash] = self.driver.load_function(cubin, metadata.name, metadata.shared)
        function, thread_count = self._functions[binary.hash], 32 * metadata.num_warps
        return KernelConfig(function, launch.program_count, thread_count, metadata.shared, launch.plan.use_pdl)


def _is_graphable(launch: Launch) -> bool:
    """Return whether `launch` accesses only constants and the workspace."""
    return all(view.buffer.base_index == WORKSPACE_INDEX for view in launch.list_views())


def _get_base_and_offset(leaf: View | Tensor | RuntimeInt) -> tuple[int, int]:
    """Return `(base_index, offset)`, such that the kernel parameter is `base_addresses[base_index] + offset`."""
    if isinstance(leaf, View):
        return leaf.buffer.base_index, leaf.buffer.offset + leaf.offset
    return _NO_BASE, leaf.value if isinstance(leaf, RuntimeInt) else leaf.data_ptr()


def _make_tensor_map_layout(tensor: View | Tensor, metadata: dict[str, Any]) -> TensorMapLayout:
    """The box in the compiler's `metadata` may be narrower than the kernel's, which is then copied in parts."""
    *leading_sizes, column_count = tensor.shape
    shape, box = (math.prod(leading_sizes), column_count), tuple(metadata["block_size"])
    element_type = _HOST_ELEMENT_TYPES.get(metadata["elem_type"], metadata["elem_type"])
    return TensorMapLayout(element_type, shape, column_count * tensor.dtype.itemsize, box, metadata["swizzle"])


class _Graph:
    """Owns an executable CUDA graph, and releases it when garbage-collected."""

    def __init__(self, executor: CudaExecutor, handle: Any) -> None:
        self.handle = handle
        weakref.finalize(self, executor.release_graph, handle).atexit = False


class _LaunchGroup:
    """Consecutive launches. Each of their parameters is 8 bytes: a base address plus an offset.

    A tensor map is encoded from such an address, and is followed by its tensor's shape and strides.
    """

    def __init__(
        self, executor: CudaExecutor, entries: Sequence[tuple[Launch, Binary, KernelConfig]], use_graph: bool
    ) -> None:
        self._executor, self._kernels, self._use_graph = executor, [kernel for *_, kernel in entries], use_graph
        self._graphs: dict[int, _Graph | None] = {}  # by workspace address, in LRU order; None if seen only once
        self._lock = Lock()
        self._array_offsets: list[int] = []  # the byte offset of each kernel's array of parameter pointers
        self._layouts: dict[int, TensorMapLayout] = {}  # by parameter index
        parameters: list[tuple[int, int]] = []
        for launch, binary, _ in entries:
            self._array_offsets.append(8 * len(parameters))
            map_metadata = iter(binary.metadata.tensordesc_meta or ())
            for leaf in launch.parameters:
                if isinstance(leaf, TensorMap):
                    layout = self._layouts[len(parameters)] = _make_tensor_map_layout(leaf.tensor, next(map_metadata))
                    parameters.append(_get_base_and_offset(leaf.tensor))
                    parameters += [(_NO_BASE, size) for size in (*layout.shape, layout.shape[1], 1)]
                else:
                    parameters.append(_get_base_and_offset(leaf))
            parameters += [(_NO_BASE, 0)] * _SCRATCH_POINTER_COUNT
        self._base_indices, self._offsets = np.array(parameters, np.int64).T.copy()
        self._value_offsets = 8 * np.arange(len(parameters), 2 * len(parameters))  # the values follow the pointers

    def _bind_parameters(self, base_addresses: list[int]) -> tuple[Any, list[int]]:
        """Build the driver's parameter arrays.

        Returns their memory, which the caller must keep alive, and the address of each kernel's array.
        """
        memory = np.empty((2, len(self._offsets)), np.int64)
        memory_address = memory.ctypes.data
        np.add(self._value_offsets, memory_address, out=memory[0])
        np.add(np.array(base_addresses, np.int64)[self._base_indices], self._offsets, out=memory[1])
        tensor_maps = [
            self._executor.get_tensor_map(layout, int(memory[1, index])) for index, layout in self._layouts.items()
        ]
        for index, tensor_map in zip(self._layouts, tensor_maps, strict=True):
            memory[0, index] = tensor_map.ctypes.data
        return (memory, tensor_maps), [memory_address + offset for offset in self._array_offsets]

    def run(self, base_addresses: list[int], stream: Any) -> None:
        driver = self._executor.driver
        if self._use_graph and not driver.is_capturing(stream) and (graph := self._get_graph(base_addresses)):
            driver.launch_graph(graph.handle, stream)
            return
        _memory, parameter_arrays = self._bind_parameters(base_addresses)
        for kernel, parameters in zip(self._kernels, parameter_arrays, strict=True):
            driver.launch_kernel(kernel, parameters, stream)

    def _get_graph(self, base_addresses: list[int]) -> _Graph | None:
        """Return the graph for this workspace address. It is None at the first use, and is built at the second."""
        executor, workspace_address = self._executor, base_addresses[WORKSPACE_INDEX]
        with self._lock:
            was_seen, graph = workspace_address in self._graphs, self._graphs.pop(workspace_address, None)
            if was_seen and graph is None:
                _memory, parameter_arrays = self._bind_parameters(base_addresses)
                graph = _Graph(executor, executor.driver.build_graph(self._kernels, parameter_arrays))
            self._graphs[workspace_address] = graph
            if len(self._graphs) > _MAX_GRAPHS_PER_GROUP:
                del self._graphs[next(iter(self._graphs))]
        return graph
