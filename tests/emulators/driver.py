"""A CudaExecutor whose driver API is emulated: it executes PTX on the CPU."""

import ctypes
import re
import threading
from collections import Counter
from contextlib import contextmanager
from functools import cache
from itertools import count

from cuda.bindings import driver as cuda
from torch import Tensor

from spq_kernels.runtime.cuda_executor import CudaExecutor
from spq_kernels.runtime.driver import Driver
from spq_kernels.runtime.launch import RuntimeInt, View, iter_leaves
from tests.emulators.ptx import execute

SUCCESS = cuda.CUresult.CUDA_SUCCESS
_PARAMETER_TYPES = {"32": ctypes.c_uint32, "64": ctypes.c_uint64}


def _count_accessible_bytes(leaf):
    """Return the number of bytes that a kernel may access through the parameter `leaf`."""
    if isinstance(leaf, RuntimeInt) or 0 in leaf.shape:
        return 0
    strides = leaf.strides if isinstance(leaf, View) else leaf.stride()
    return (
        1 + sum((size - 1) * stride for size, stride in zip(leaf.shape, strides, strict=True))
    ) * leaf.dtype.itemsize


class EmulatedDriverApi:
    """A substitute for `cuda.bindings.driver` that decodes arguments as the driver does, and asserts its rules."""

    def __init__(self):
        self.functions, self.graphs, self.calls = {}, {}, Counter()
        self._unlinked_nodes = []  # added with no dependency, which a programmatic edge must then supply
        self._handles, self._thread = count(1), threading.local()

    def __getattr__(self, name):
        def call(*arguments):
            self.calls[name] += 1
            needs_context = name not in ("cuInit", "cuDeviceGet", "cuDevicePrimaryCtxRetain")
            assert not needs_context or self._get_context_stack(), f"{name} was called with no current context"
            handler = getattr(type(self), f"_{name}", None)
            return SUCCESS, handler(self, *arguments) if handler else next(self._handles)

        return call

    def _get_context_stack(self):
        return vars(self._thread).setdefault("contexts", [])

    def cuCtxPushCurrent(self, context):
        self._get_context_stack().append(context)
        return (SUCCESS,)

    def _cuCtxPopCurrent(self):
        return self._get_context_stack().pop()

    def register_function(self, ptx, byte_counts):
        self.functions[handle := next(self._handles)] = ptx, byte_counts
        return cuda.CUfunction(handle)

    def _bind_launch(self, function, program_count, thread_count, shared_bytes, parameters):
        ptx, byte_counts = self.functions[int(function)]
        assert f".reqntid {thread_count}" in ptx
        widths = re.findall(r"\.param \.[ub](32|64)\b", ptx.partition(".reqntid")[0])
        addresses = (ctypes.c_uint64 * len(widths)).from_address(parameters)
        values = [
            _PARAMETER_TYPES[width].from_address(address).value
            for width, address in zip(widths, addresses, strict=True)
        ]
        return (
            ptx,
            values,
            program_count,
            shared_bytes,
            [pair for pair in zip(values, byte_counts, strict=False) if pair[1]],
        )

    def _submit(self, launches):
        captured = getattr(self._thread, "captured", None)
        if captured is not None:
            captured += launches
            return
        for launch in launches:
            execute(*launch)

    @contextmanager
    def capture_stream(self):
        """Emulate a stream capture, which stores launches and does not run them. Yield a function that replays them."""
        self._thread.captured = launches = []
        try:
            yield lambda: self._submit(launches)
        finally:
            self._thread.captured = None

    def _cuStreamIsCapturing(self, stream):
        return cuda.CUstreamCaptureStatus(int(getattr(self._thread, "captured", None) is not None))

    def _cuLaunchKernel(
        self, function, program_count, _y, _z, thread_count, _v, _w, shared_bytes, stream, parameters, extra
    ):
        self._submit([self._bind_launch(function, program_count, thread_count, shared_bytes, parameters)])

    def _cuLaunchKernelEx(self, config, function, parameters, extra):
        (attribute,) = config.attrs
        assert attribute.value.programmaticStreamSerializationAllowed == config.numAttrs == 1
        self._submit(
            [self._bind_launch(function, config.gridDimX, config.blockDimX, config.sharedMemBytes, parameters)]
        )

    def _cuGraphAddDependencies(self, graph, source_nodes, destination_nodes, edges, count):
        assert source_nodes + destination_nodes == list(self.graphs[graph])[-2:] and count == len(edges) == 1, (
            "the graph is not a linear chain"
        )
        self._unlinked_nodes.remove(*destination_nodes)

    def _cuGraphCreate(self, flags):
        self.graphs[handle := next(self._handles)] = {}
        return handle

    def _cuGraphAddKernelNode(self, graph, dependencies, count, node):
        assert dependencies in ([], list(self.graphs[graph])[-1:]) and count == len(dependencies), (
            "the graph is not a linear chain"
        )
        is_unlinked = bool(self.graphs[graph]) and not dependencies
        launch = self._bind_launch(node.func, node.gridDimX, node.blockDimX, node.sharedMemBytes, node.kernelParams)
        self.graphs[graph][handle := next(self._handles)] = launch
        self._unlinked_nodes += [handle] * is_unlinked
        return handle

    def _cuGraphInstantiate(self, graph, flags):
        assert not set(self._unlinked_nodes) & set(self.graphs[graph]), "the graph is not a linear chain"
        self.graphs[handle := next(self._handles)] = dict(self.graphs[graph])
        return handle

    def _cuGraphLaunch(self, graph, stream):
        assert getattr(self._thread, "captured", None) is None, "a graph cannot be launched into a capture"
        self._submit(list(self.graphs[graph].values()))

    def _cuGraphDestroy(self, graph):
        del self.graphs[graph]

    _cuGraphExecDestroy = _cuGraphDestroy


class EmulatedExecutor(CudaExecutor):
    def __init__(self, target, api=None):
        self.api = api or EmulatedDriverApi()
        super().__init__(target, Driver(0, self.api), lambda: 0)

    def _load_kernel(self, launch, binary):
        byte_counts = [
            _count_accessible_bytes(leaf)
            for leaf in iter_leaves(launch.parameters)
            if isinstance(leaf, (View, Tensor, RuntimeInt))
        ]
        return (
            super()
            ._load_kernel(launch, binary)
            ._replace(function=self.api.register_function(binary.asm["ptx"], byte_counts))
        )


get_emulated_executor = cache(EmulatedExecutor)
