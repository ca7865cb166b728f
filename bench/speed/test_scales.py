"""Benchmarks of the scale modes in a whole model."""

import pytest

from bench.model_names import DEIT_S, DRY_RUN_MODEL
from bench.speed.workloads import select_cases
from spq_runtime.tools.benchmark.variants import SCALE_MODES


@pytest.mark.parametrize("mode", SCALE_MODES)
@pytest.mark.parametrize("batch_size", select_cases([1, 24], 3))
@pytest.mark.parametrize("name", select_cases([DEIT_S], DRY_RUN_MODEL))
def test_whole_model(benchmark_variant, name, batch_size, mode):
    benchmark_variant(name, batch_size, mode)
