"""The speed targets, and their evaluation against a GPU report."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from bench.model_names import (
    ATTENTION,
    ATTENTION_BATCH_SIZE,
    DEIT_B,
    DEIT_S,
    DEIT_T,
    LONG_MODELS,
    MODELS,
    SWIN_B,
    SWIN_S,
    VIT_B,
    VIT_S,
)
from bench.report.pages import Json
from spq_runtime.tools.benchmark.baselines import AUTOTUNE_MODE
from spq_runtime.tools.benchmark.variants import FLOAT_VARIANT_NAMES, TORCH_VARIANTS, TORCHAO_VARIANT_NAMES

GPUS = ("RTX 3090", "H100")

Targets = tuple[float | None, float | None]  # for each of GPUS
Rows = dict[tuple[int, str], Json]  # one model's rows, by batch size and variant name
Metric = Callable[[Rows], float]  # raises KeyError if a row is missing


class Goal(NamedTuple):
    name: str
    targets: Targets
    template: str
    is_minimum: bool
    metric: Metric
    models: tuple[str, ...] = MODELS

    def get_target(self, gpu: str) -> float | None:
        return next((target for name, target in zip(GPUS, self.targets, strict=True) if name in gpu), None)


def _select_rows(run: Json) -> list[Json]:
    """Several stages time `predicted` and `plain`. Keep those rows only from a stage that also timed float models."""
    rows = run["latency"]
    if (
        run["compile"].get("mode") != AUTOTUNE_MODE
    ):  # torchao recommends max-autotune, so other timings are unfair to it
        rows = [row for row in rows if row["contender"] not in TORCHAO_VARIANT_NAMES]
    times = {(row["batch_size"], row["contender"]): row["milliseconds"] for row in rows if "milliseconds" in row}
    selected, has_float = [], any(row["contender"] in FLOAT_VARIANT_NAMES for row in rows)
    for row in rows:
        if "milliseconds" in row and (plain := times.get((row["batch_size"], "plain"))):
            row = row | {"time_over_plain": row["milliseconds"] / plain}
        if has_float or row["contender"] not in ("predicted", "plain"):
            selected.append(row)
    return selected


def merge_runs_by_model(results: Json) -> dict[str, Json]:
    """Return each model's `weights`, `backend`, `compile` settings and `rows`, merged from all of its stages."""
    merged: dict[str, Json] = {}
    for stage in results["stages"].values():
        run = stage.get("result", {})
        if "latency" in run:
            rows = {(row["batch_size"], row["contender"]): row for row in _select_rows(run)}
        elif "attention" in run:
            rows = {(row["batch_size"], ATTENTION): row for row in run["attention"] if row["default"]}
        else:
            continue
        model_run = merged.setdefault(run["model"], {"rows": {}})
        model_run |= {key: run[key] for key in ("weights", "backend", "compile") if key in run}
        model_run["rows"] |= rows
    return merged


def _require_compiled_baselines(rows: Rows, size: int, baselines: Iterable[str]) -> None:
    """Raise KeyError if a compiled baseline failed, since a speedup over the remaining ones would be overstated."""
    for name in baselines:
        if TORCH_VARIANTS[name].options is not None and "error" in rows.get((size, name), ()):
            raise KeyError(name)


def make_speedup_metric(size: int, variant: str = "plain", key: str = "speedup") -> Metric:
    def compute_speedup(rows: Rows) -> float:
        _require_compiled_baselines(rows, size, FLOAT_VARIANT_NAMES)
        if (size, "timm-compiled") not in rows:
            raise KeyError("timm-compiled")
        return rows[size, variant][key]["ratio"]

    return compute_speedup


def _compute_torchao_speedup(rows: Rows) -> float:
    _require_compiled_baselines(rows, 64, TORCHAO_VARIANT_NAMES)
    return min(
        rows[64, name]["time_over_plain"] for name in TORCHAO_VARIANT_NAMES if (64, name) in rows or name == "torchao"
    )


def _get_attention_tops(rows: Rows) -> float:
    return rows[ATTENTION_BATCH_SIZE, ATTENTION]["tops"]


def _make_field_metric(key: str) -> Metric:
    return lambda rows: rows[64, "plain"][key]


def _make_ratio_metric(key: str, variant: str, baseline: str) -> Metric:
    return lambda rows: rows[64, variant][key] / rows[64, baseline][key]


def _make_time_ratio_metric(baseline: str, variant: str, size: int = 64) -> Metric:
    return lambda rows: rows[size, variant][f"time_over_{baseline}"]["ratio"]


def _make_overhead_metric(baseline: str, variant: str) -> Metric:
    return lambda rows: 100 * (_make_time_ratio_metric(baseline, variant)(rows) - 1)


def _compute_w4a4_speedup(rows: Rows) -> float:
    return 1 / _make_time_ratio_metric("predicted", "w4a4")(rows)


def _make_speedup_goal(name: str, targets: Targets, metric: Metric, models: tuple[str, ...] = MODELS) -> Goal:
    return Goal(name, targets, "{:.2f}×", True, metric, models)


def _make_limit_goal(
    name: str, targets: Targets, template: str, metric: Metric, models: tuple[str, ...] = MODELS
) -> Goal:
    return Goal(name, targets, template, False, metric, models)


_FP32_SPEEDUP_KEY = "speedup_over_fp32_accumulation"
_compute_weight_ratio = _make_ratio_metric("weights_megabytes", "w4a4", "predicted")

GOALS = [
    _make_speedup_goal("Speedup, DeiT-T/S and ViT-S", (2, 2.5), make_speedup_metric(64), (VIT_S, DEIT_T, DEIT_S)),
    _make_speedup_goal("Speedup, DeiT-B and ViT-B", (2, 2.2), make_speedup_metric(64), (VIT_B, DEIT_B)),
    _make_speedup_goal("Speedup, Swin-S/B", (2, 3), make_speedup_metric(64), (SWIN_S, SWIN_B)),
    _make_speedup_goal("Speedup on fp32 accumulation", (3, None), make_speedup_metric(64, key=_FP32_SPEEDUP_KEY)),
    _make_speedup_goal("Speedup, batch 1", (2, 2), make_speedup_metric(1)),
    _make_speedup_goal("Speedup, ViT-L/14 and DINOv2-B, batch 16", (2.5, 2), make_speedup_metric(16), LONG_MODELS),
    _make_speedup_goal("Speedup on torchao at its best", (2, 2), _compute_torchao_speedup),
    Goal("Attention, head width 64, 1,370 tokens", (170, 650), "{:,.0f} TOPS", True, _get_attention_tops, (ATTENTION,)),
    Goal("ViT-B throughput", (5200, None), "{:,.0f} images/s", True, _make_field_metric("images_per_second"), (VIT_B,)),
    _make_limit_goal("ViT-S latency", (None, 1.1), "{:.3g} ms", _make_field_metric("milliseconds"), (VIT_S,)),
    _make_limit_goal("ViT-B latency", (None, 2.6), "{:.3g} ms", _make_field_metric("milliseconds"), (VIT_B,)),
    _make_limit_goal("Swin-S latency", (None, 2.9), "{:.3g} ms", _make_field_metric("milliseconds"), (SWIN_S,)),
    _make_limit_goal(
        "Plain call's time over graphed", (1.05, 1.05), "{:.2f}×", _make_time_ratio_metric("predicted", "plain")
    ),
    _make_limit_goal(
        "Plain call's time over graphed, batch 1",
        (1.5, 1.5),
        "{:.2f}×",
        _make_time_ratio_metric("predicted", "plain", 1),
    ),
    _make_limit_goal(
        "Peak memory against fp16", (0.6, 0.6), "{:.2f}×", _make_ratio_metric("peak_megabytes", "predicted", "timm")
    ),
    _make_limit_goal(
        "Predicted scales' time over static", (0.3, 0.3), "{:+.1f}%", _make_overhead_metric("static", "predicted")
    ),
    _make_limit_goal("Token scales' time over static", (3, 3), "{:+.1f}%", _make_overhead_metric("static", "token")),
    _make_speedup_goal("W4A4's speedup on W8A8, ViT-B", (1.45, None), _compute_w4a4_speedup, (VIT_B,)),
    _make_speedup_goal("W4A4's speedup on W8A8, ViT-S", (1.2, None), _compute_w4a4_speedup, (VIT_S,)),
    _make_speedup_goal("W4A4's speedup, ViT-B", (4, None), make_speedup_metric(64, "w4a4"), (VIT_B,)),
    _make_limit_goal("W4A4's weights in GPU memory against W8A8", (0.55, None), "{:.2f}×", _compute_weight_ratio),
    _make_limit_goal("W4A4's time over W8A8", (None, 5), "{:+.1f}%", _make_overhead_metric("predicted", "w4a4")),
]


def evaluate_metric(metric: Metric, run: Json) -> float | None:
    """Return `metric` of the run's rows, or None if a variant failed or has not run, or if the run was on a CPU."""
    try:
        return metric(run["rows"]) if run["backend"] == "triton" else None
    except KeyError:
        return None


def evaluate_goal(goal: Goal, gpu: str, run: Json) -> Json:
    """Return `target`, `measured` and `met`. `met` is None without a measurement, or if `gpu` has no target."""
    target, value, met = goal.get_target(gpu), evaluate_metric(goal.metric, run), None
    if target is not None and value is not None:
        met = value >= target if goal.is_minimum else value <= target
    return {"target": target, "measured": value, "met": met}


def evaluate_targets(results: Json) -> list[Json]:
    models = merge_runs_by_model(results)
    return [
        {"name": f"{goal.name}: {model}"} | evaluate_goal(goal, results["gpu"], models.get(model, {}))
        for goal in GOALS
        for model in goal.models
    ]
