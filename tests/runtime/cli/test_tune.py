import os
import sys
from pathlib import Path

import pytest
import torch

from spq_kernels.autotune import Tuner
from spq_kernels.runtime.recorder import collect_launches
from spq_runtime.cli.benchmark_tables import print_tuning
from spq_runtime.errors import ConfigError
from spq_runtime.tools.benchmark.tuning import tune_model
from tests.kernel_runner import DEVICE, use_kernels
from tests.small_models import make_vit, quantize_with_random_images


class NonDefaultFavoringTimer:
    """A fake timer that reports 1 ms for the plans in `default_launches`, and 0.5 ms for all others."""

    def __init__(self, default_launches):
        self.defaults = {(launch.problem, launch.plan) for launch in default_launches}

    def time_launches(self, programs):
        return [[0.5 + 0.5 * ((x.problem, x.plan) in self.defaults) for x in program.launches] for program in programs]

    def time_programs(self, programs):
        return [[sum(times)] * 3 for times in self.time_launches(programs)]


def test_tune_requires_gpu(run_cli_expecting_error, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "CUDA GPU" in run_cli_expecting_error("tune", "vit_tiny_patch16_224")


def test_tune_counts_problems_of_each_batch_size(run_cli_json, pretrained_name, monkeypatch):
    monkeypatch.setattr(sys.modules["spq_runtime.cli.tune"], "_require_gpu", lambda: torch.device(DEVICE))
    with use_kernels():
        results = run_cli_json("tune", pretrained_name, "--batch-size", 1, "--batch-size", 2, "--minutes", 0)
        single_batch_results = run_cli_json("tune", pretrained_name, "--batch-size", 1, "--minutes", 0)
    assert results["tuned"] == [] and results["remaining"] == 2 * single_batch_results["remaining"] > 10


def test_tuning_stops_at_deadline_and_resumes(monkeypatch, capsys):
    model, list_plans = quantize_with_random_images(make_vit(depth=1, patch_size=16)).to(DEVICE), Tuner._list_plans
    monkeypatch.setattr(Tuner, "_list_plans", lambda *arguments: list_plans(*arguments)[:2])
    images, cache_directory = torch.randn(1, 3, 32, 32, device=DEVICE), Path(os.environ["SPQ_CACHE"])
    with use_kernels():
        with collect_launches() as default_launches:
            expected = model(images)
        timer = NonDefaultFavoringTimer(default_launches)
        timed_out = tune_model(model, [1], 0, timer)
        cache_directory.touch()
        with monkeypatch.context() as patch, pytest.raises(ConfigError, match="SPQ_CACHE"):
            patch.setattr("spq_kernels.autotune.verify_pass", lambda *_: None)
            tune_model(model, [1], 600, timer)
        cache_directory.unlink()
        completed = tune_model(model, [1, 1], 600, timer)
        with collect_launches() as tuned_launches:
            torch.testing.assert_close(model(images), expected, atol=0.05, rtol=0)
    assert tuned_launches[0].plan != default_launches[0].plan  # tuning invalidated the recorded program
    assert timed_out["remaining"] > 5 and (timed_out["tuned"], completed["remaining"]) == ([], 0)
    (timings,) = completed["passes"]
    assert timings["milliseconds"] < timings["default_milliseconds"] == len(default_launches)
    assert all(len(row["timed"]) == 2 and not row["wrong"] for row in completed["tuned"])
    print_tuning(timed_out)
    print_tuning(completed)
    out = capsys.readouterr().out
    assert f"{timed_out['remaining']} shapes left" in out
    assert f"{len(completed['tuned'])} new shapes" in out and "Attention" in out


@pytest.mark.gpu
def test_second_tune_run_reuses_cache(run_cli_json, pretrained_name):
    first, second = (run_cli_json("tune", pretrained_name, "--batch-size", 2) for _ in range(2))
    assert first["tuned"] and not any(row["wrong"] for row in first["tuned"]) and not second["tuned"]
