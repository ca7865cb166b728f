import pytest

from bench.model_names import ATTENTION, VIT_S
from bench.speed.targets import evaluate_targets
from spq_runtime.tools.benchmark.baselines import AUTOTUNE_MODE

SPEEDUP, TORCHAO = "Speedup, DeiT-T/S and ViT-S", "Speedup on torchao at its best"


def get_target_result(goal, gpu, *benchmarks, mode=AUTOTUNE_MODE):
    """Return (target, measured, met) for `goal` on ViT-S. Each benchmark maps variant names to rows."""
    common = {"model": VIT_S, "weights": "random", "backend": "triton", "compile": {"mode": mode}}
    stages = {
        index: {"result": common | {"latency": [{"contender": name, "batch_size": 64} | rows[name] for name in rows]}}
        for index, rows in enumerate(benchmarks)
    }
    (result,) = (
        target for target in evaluate_targets({"gpu": gpu, "stages": stages}) if target["name"] == f"{goal}: {VIT_S}"
    )
    return result["target"], result["measured"], result["met"]


@pytest.mark.parametrize(
    "gpu, baselines, expected",
    [
        ("NVIDIA H100", {"timm-compiled": {}}, (2.5, 2.2, False)),
        ("NVIDIA GeForce RTX 3090", {"timm-compiled": {}}, (2, 2.2, True)),
        ("NVIDIA A100", {"timm-compiled": {}}, (None, 2.2, None)),
        ("NVIDIA H100", {"timm": {}}, (2.5, None, None)),
        ("NVIDIA H100", {"timm-compiled": {}, "timm-compiled-unfused": {"error": "no compiler"}}, (2.5, None, None)),
    ],
)
def test_target_depends_on_gpu_and_requires_every_compiled_baseline(gpu, baselines, expected):
    spq_rows = {"predicted": {"speedup": {"ratio": 9}}, "plain": {"speedup": {"ratio": 2.2}}}
    later = {"plain": {}, "torchao": {}}  # its `plain` has no speedup, and must not replace the first
    assert get_target_result(SPEEDUP, gpu, spq_rows | baselines, later) == expected


def test_torchao_target_uses_fastest_autotuned_variant():
    int8, float8 = (
        {name: {"milliseconds": ratio * plain}, "plain": {"milliseconds": plain}, "predicted": {"milliseconds": 0.1}}
        for name, ratio, plain in (("torchao", 2.4, 1), ("torchao-float8", 1.8, 2))
    )
    assert get_target_result(TORCHAO, "H100", int8, float8) == (2, 1.8, False)
    assert get_target_result(TORCHAO, "H100", int8, {"torchao-float8": {"error": "no compiler"}}) == (2, None, None)
    assert get_target_result(TORCHAO, "H100", int8, mode="default") == (2, None, None)


@pytest.mark.parametrize("gpu, expected", [("H100", (650, 400, False)), ("RTX 3090", (170, 400, True))])
def test_attention_target_uses_default_plan(gpu, expected):
    rows = [{"batch_size": 16, "default": default, "tops": tops} for default, tops in ((True, 400), (False, 700))]
    stages = {"attention": {"result": {"model": ATTENTION, "backend": "triton", "attention": rows}}}
    (result,) = (
        target for target in evaluate_targets({"gpu": gpu, "stages": stages}) if target["name"].startswith("Attention")
    )
    assert (result["target"], result["measured"], result["met"]) == expected
