import pytest
from filelock import FileLock, Timeout
from torch._inductor.runtime.benchmarking import benchmarker

from bench.speed.exclusive import serialize_autotuning


def test_inductor_holds_lock_while_timing_kernel(tmp_path, monkeypatch):
    """This goes through Inductor's own entry point, so it fails if a release stops calling the wrapped method."""
    other_process = FileLock(tmp_path / "lock", blocking=False)

    def benchmark_gpu(kernel, **_):
        with pytest.raises(Timeout):
            other_process.acquire()
        return kernel()

    monkeypatch.setattr(benchmarker, "benchmark_gpu", benchmark_gpu)
    serialize_autotuning(tmp_path / "lock")
    assert benchmarker.benchmark(lambda: 1.5, device="cuda") == 1.5
    other_process.acquire()  # raises Timeout if the lock is still held
    other_process.release()
