"""CUDA-graph capture, for inference, calibration steps and benchmarks."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Lock
from typing import Any, NamedTuple

import torch

_CAPTURE_LOCK = Lock()  # PyTorch allows one capture at a time in a process


class CapturedGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    function: Callable[[], Any]  # keeps alive the tensors that the graph reads
    outputs: Any  # overwritten by each replay
    stream: torch.cuda.Stream


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Collecting an old graph during a capture would invalidate the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def capture_graph(
    function: Callable[[], Any],
    device: torch.device,
    share_with: CapturedGraph | None = None,
    *,
    warmup_count: int = 2,
    stream_priority: int = -1,
) -> CapturedGraph:
    """Warm up `function` on a side stream, then capture one call of it in a CUDA graph.

    Args:
        function: The work to capture. The captured call does not execute until the graph is replayed.
        device: The CUDA device on which `function` launches its kernels.
        share_with: An earlier capture whose stream and memory pool to reuse. The graphs must never run concurrently.
        warmup_count: The number of eager calls. Compiling or loading a kernel would invalidate the capture.
        stream_priority: The priority of a new side stream. PyTorch takes streams from a small pool, in which
            those of high priority (-1) are the least likely to be in use.
    """
    with _CAPTURE_LOCK, torch.cuda.device(device):
        caller_stream = torch.cuda.current_stream()
        side_stream = share_with.stream if share_with else torch.cuda.Stream(priority=stream_priority)
        side_stream.wait_stream(caller_stream)
        graph, pool = torch.cuda.CUDAGraph(), share_with.graph.pool() if share_with else None
        with torch.cuda.stream(side_stream):
            for _ in range(warmup_count):
                function()
            caller_stream.wait_stream(side_stream)
            with (
                _disable_garbage_collection(),
                torch.cuda.graph(graph, pool, side_stream, capture_error_mode="thread_local"),
            ):
                return CapturedGraph(graph, function, function(), side_stream)
