"""Synchronization between the concurrent stages of the GPU report."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from filelock import FileLock

CHANNEL_VARIABLE = "SPQ_REPORT_CHANNEL"  # environment variable with the file descriptor of the pipe to the scheduler


@cache
def _connect_to_scheduler() -> Connection:
    return Connection(int(os.environ[CHANNEL_VARIABLE]))


@contextmanager
def acquire_exclusive_use() -> Iterator[None]:
    """Pause every other stage while the block runs. Outside a GPU report this does nothing."""
    if CHANNEL_VARIABLE not in os.environ:
        yield
        return
    _connect_to_scheduler().send("begin")
    _connect_to_scheduler().recv()
    try:
        yield
    finally:
        _connect_to_scheduler().send("end")


def serialize_autotuning(path: Path) -> None:
    """Make Inductor's autotuner hold the lock at `path` while it times a candidate kernel.

    It keeps the shortest of up to 100 runs, so occasional GPU work from other processes does no harm, but a second
    autotuner would. `exclusive` would cost too much here: it also pauses the processes that are only compiling.
    """
    from torch._inductor.runtime.benchmarking import benchmarker  # noqa: TID251 (no public hook exists)

    lock, benchmark = FileLock(path), benchmarker.benchmark_gpu

    def benchmark_with_lock(*arguments: Any, **keywords: Any) -> Any:
        with lock.acquire(poll_interval=0.005):
            return benchmark(*arguments, **keywords)

    benchmarker.benchmark_gpu = benchmark_with_lock  # type: ignore[method-assign]
