"""A wrapper of the CUDA driver API, for loading cubins, launching kernels and building graphs."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from cuda.bindings import driver as cuda

from spq_kernels.backends import DeviceError

_DEFAULT_SHARED_BYTES = 48 * 1024  # more needs an opt-in per kernel
_TENSOR_MAP_BYTES, _TENSOR_MAP_ALIGNMENT = 128, 64


class KernelConfig(NamedTuple):
    """A loaded kernel and its launch configuration."""

    function: Any
    program_count: int
    thread_count: int
    shared_bytes: int
    use_pdl: bool


class TensorMapLayout(NamedTuple):
    """A TMA tensor map without its address. `shape` and `box` are (rows, columns)."""

    element_type: int  # a CUtensorMapDataType
    shape: tuple[int, int]
    row_bytes: int
    box: tuple[int, int]
    swizzle: int  # a CUtensorMapSwizzle


class Driver:
    """One GPU's primary context, which PyTorch also uses. `api` is `cuda.bindings.driver` or a substitute for it.

    A kernel's `parameters` is the address of an array of pointers to its argument values, which the driver copies.
    Every method raises DeviceError if a driver call fails.
    """

    def __init__(self, ordinal: int, api: Any = cuda) -> None:
        self._api = api
        self._call("cuInit", 0)
        self._context = self._call("cuDevicePrimaryCtxRetain", self._call("cuDeviceGet", ordinal))

    def _call(self, name: str, *arguments: Any) -> Any:
        status, *results = getattr(self._api, name)(*arguments)
        if status != cuda.CUresult.CUDA_SUCCESS:
            raise DeviceError(f"{name} failed with {cuda.CUresult(status).name}")
        return results[0] if results else None

    @contextmanager
    def use_context(self) -> Iterator[None]:
        """Make the context current. Every method below must be called inside this block.

        A new thread has no current context, and another thread may have that of a different GPU.
        """
        self._call("cuCtxPushCurrent", self._context)
        try:
            yield
        finally:
            self._call("cuCtxPopCurrent")

    def load_function(self, cubin: bytes, name: str, shared_bytes: int) -> Any:
        """Load `cubin` and return its kernel `name`, which may then use `shared_bytes` of shared memory."""
        function = self._call("cuModuleGetFunction", self._call("cuModuleLoadData", cubin), name.encode())
        if shared_bytes > _DEFAULT_SHARED_BYTES:
            self._call("cuFuncSetCacheConfig", function, cuda.CUfunc_cache.CU_FUNC_CACHE_PREFER_SHARED)
            attribute = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            self._call("cuFuncSetAttribute", function, attribute, shared_bytes)
        return function

    def encode_tensor_map(self, layout: TensorMapLayout, address: int) -> np.ndarray:
        """Return a CUtensorMap as 16 aligned uint64 words, which a kernel takes by value.

        Out-of-bounds loads through it return zeros, and out-of-bounds stores are dropped.
        """
        encoded = self._call(
            "cuTensorMapEncodeTiled",
            cuda.CUtensorMapDataType(layout.element_type),
            2,
            address,
            [cuda.cuuint64_t(size) for size in reversed(layout.shape)],
            [cuda.cuuint64_t(layout.row_bytes)],
            [cuda.cuuint32_t(size) for size in reversed(layout.box)],
            [cuda.cuuint32_t(1)] * 2,
            cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            cuda.CUtensorMapSwizzle(layout.swizzle),
            cuda.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        padded = np.empty(_TENSOR_MAP_BYTES + _TENSOR_MAP_ALIGNMENT, np.uint8)
        words = padded[-padded.ctypes.data % _TENSOR_MAP_ALIGNMENT :][:_TENSOR_MAP_BYTES].view(np.uint64)
        ctypes.memmove(words.ctypes.data, encoded.getPtr(), _TENSOR_MAP_BYTES)
        # Drivers up to CUDA 13.1 may wrongly set this bit for a tensor under 128 KiB. CUTLASS and Triton clear it too.
        if layout.shape[0] * layout.row_bytes < 128 * 1024 and self._call("cuDriverGetVersion") <= 13010:
            words[1] &= ~np.uint64(1 << 21)
        return words

    def is_capturing(self, stream: Any) -> bool:
        return self._call("cuStreamIsCapturing", stream) != cuda.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE

    def launch_kernel(self, kernel: KernelConfig, parameters: int, stream: Any) -> None:
        function, program_count, thread_count, shared_bytes, use_pdl = kernel
        if not use_pdl:
            self._call(
                "cuLaunchKernel", function, program_count, 1, 1, thread_count, 1, 1, shared_bytes, stream, parameters, 0
            )
            return
        attribute = cuda.CUlaunchAttribute()
        attribute.id = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        config = _set_dimensions(cuda.CUlaunchConfig(), kernel)
        config.hStream, config.attrs, config.numAttrs = stream, [attribute], 1
        self._call("cuLaunchKernelEx", config, function, parameters, 0)

    def build_graph(self, kernels: Sequence[KernelConfig], parameter_arrays: Sequence[int]) -> Any:
        """Return an executable graph that runs `kernels` in order.

        It is built node by node, since a stream capture would prohibit other threads from synchronizing.
        """
        graph, previous_node = self._call("cuGraphCreate", 0), None
        try:
            for kernel, parameters in zip(kernels, parameter_arrays, strict=True):
                description = _set_dimensions(cuda.CUDA_KERNEL_NODE_PARAMS(), kernel)
                description.func, description.kernelParams = kernel.function, parameters
                dependencies: list[Any] = [] if previous_node is None or kernel.use_pdl else [previous_node]
                node = self._call("cuGraphAddKernelNode", graph, dependencies, len(dependencies), description)
                if previous_node is not None and kernel.use_pdl:
                    self._add_programmatic_edge(graph, previous_node, node)
                previous_node = node
            return self._call("cuGraphInstantiate", graph, 0)
        finally:
            self._call("cuGraphDestroy", graph)

    def _add_programmatic_edge(self, graph: Any, source_node: Any, destination_node: Any) -> None:
        edge = cuda.CUgraphEdgeData()
        edge.type = int(cuda.CUgraphDependencyType.CU_GRAPH_DEPENDENCY_TYPE_PROGRAMMATIC)
        edge.from_port = cuda.CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC
        self._call("cuGraphAddDependencies", graph, [source_node], [destination_node], [edge], 1)

    def launch_graph(self, graph: Any, stream: Any) -> None:
        self._call("cuGraphLaunch", graph, stream)

    def destroy_graph(self, graph: Any) -> None:
        """Destroy `graph` once it has finished running. Relaxed mode keeps another stream's capture valid."""
        relaxed_mode = cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        previous_mode = self._call("cuThreadExchangeStreamCaptureMode", relaxed_mode)
        try:
            self._call("cuGraphExecDestroy", graph)
        finally:
            self._call("cuThreadExchangeStreamCaptureMode", previous_mode)


def _set_dimensions(description: Any, kernel: KernelConfig) -> Any:
    description.gridDimX, description.gridDimY, description.gridDimZ = kernel.program_count, 1, 1
    description.blockDimX, description.blockDimY, description.blockDimZ = kernel.thread_count, 1, 1
    description.sharedMemBytes = kernel.shared_bytes
    return description


def get_stream_handle(address: int) -> Any:
    """Return the CUstream at `address`. PyTorch's 0 is the legacy stream, even if cuda.bindings reads 0 otherwise."""
    return cuda.CUstream(address or cuda.CU_STREAM_LEGACY)
