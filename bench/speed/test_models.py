"""Benchmarks of whole models, including architectures and batch sizes that no tile was chosen for."""

import pytest

from bench.model_names import DRY_RUN_MODEL, SWIN_T, VIT_S
from bench.speed.workloads import select_cases

MODELS = [VIT_S, "vit_medium_patch16_gap_256", SWIN_T]


@pytest.mark.parametrize("variant", ["predicted", "timm-graphed"])
@pytest.mark.parametrize("batch_size", select_cases([3, 48], 3))
@pytest.mark.parametrize("name", select_cases(MODELS, DRY_RUN_MODEL))
def test_model(benchmark_variant, name, batch_size, variant):
    benchmark_variant(name, batch_size, variant)
