"""Fixtures of the pytest-benchmark suites. Without a GPU, the suites do a dry run on tiny sizes."""

from functools import cache

import pytest
import torch

from bench.speed.exclusive import acquire_exclusive_use
from bench.speed.workloads import DEVICE, load_benchmark_model
from spq_runtime.cuda_graph import graphed
from spq_runtime.tools.benchmark.checks import check_variant
from spq_runtime.tools.benchmark.variants import VARIANTS
from spq_runtime.utils.graph_capture import capture_graph


@pytest.fixture
def benchmark_call(benchmark):
    """Benchmark `call_count` calls as one CUDA graph. A round includes launching the graph and waiting for it."""

    def run(call, group, call_count=1):
        def run_calls():
            for _ in range(call_count):
                call()

        def replay_graph():
            captured.graph.replay()
            torch.cuda.synchronize()

        benchmark.group, benchmark.extra_info["calls"] = group, call_count
        with torch.no_grad():
            captured = capture_graph(run_calls, DEVICE) if DEVICE.type == "cuda" else None
            with acquire_exclusive_use():
                benchmark.pedantic(
                    replay_graph if captured else run_calls, rounds=20 if captured else 1, warmup_rounds=1
                )

    return run


@pytest.fixture(scope="module")
def get_benchmark_model():
    return cache(lambda name: load_benchmark_model(name, pretrained=False)[0])


@pytest.fixture
def benchmark_variant(benchmark_call, get_benchmark_model):
    """Check the output of one of `spq bench`'s variants, then benchmark it."""

    def run(name, batch_size, variant_name):
        benchmark_model, variant = get_benchmark_model(name), VARIANTS[variant_name]
        model, images = variant.build(benchmark_model, {}), variant.prepare_input(benchmark_model.get_batch(batch_size))
        check_variant(benchmark_model, variant, graphed(model), model, batch_size)
        benchmark_call(lambda: model(images), f"{name}, batch {batch_size}")

    return run
