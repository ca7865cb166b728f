"""The accuracy studies. A study is a set of titled groups, whose runs are compared with the group's first run."""

from dataclasses import fields
from typing import Any, NamedTuple

from torch import nn

from bench.accuracy.unusual_images import KINDS
from bench.model_names import DEIT_B, DEIT_S, DEIT_T, DINOV2_S, SWIN_B, SWIN_S, SWIN_T, TITLES, VIT_B, VIT_S
from spq_runtime import Config
from spq_runtime.calibration.methods.fast import FastCalibrator
from spq_runtime.tools.checkpoints.model_factory import open_model
from spq_runtime.tools.evaluation.comparison import Experiment

MODELS = {TITLES[name]: name for name in (DEIT_T, DEIT_S, DEIT_B, VIT_S, VIT_B, SWIN_T, SWIN_S, SWIN_B, DINOV2_S)}
PUBLISHED_METHODS = ("brecq", "qdrop", "adalog", "is-vit")


class ExperimentGroup(NamedTuple):
    model: str  # a key of MODELS
    runs: list[Experiment]
    image_kind: str | None = None  # a key of KINDS; evaluate on such images instead of the photographs


def open_study_model(title: str) -> nn.Module:
    return open_model(MODELS[title], image_size=224 if MODELS[title] == DINOV2_S else None)


def _make_experiment(label: str, bits: str, steps: FastCalibrator | None = None, **settings: Any) -> Experiment:
    """`bits` has one digit each for the weights, activations and attention, as in "448"."""
    weights, activations, attention = map(int, bits)
    return Experiment(label, Config(weights, activations, attention, **settings), steps)


def _make_runs(bits: str, method: str, *variants: dict[str, Any]) -> list[Experiment]:
    """Return a run for each dict of settings in `variants`, labeled as `spq compare` labels it."""
    runs = (_make_experiment("", bits, method=method, **settings) for settings in variants)
    return [run._replace(label=run.config.describe_scales()) for run in runs]


def _make_ablation_runs(bits: str, scales: str, image_kind: str | None) -> list[Experiment]:
    """Return a run with all steps, then one without each. For an `image_kind`, only the augmentation is omitted."""
    steps = [field.name for field in fields(FastCalibrator)] if image_kind is None else ["plain_backgrounds"]
    return [_make_experiment("all steps", bits, scales=scales)] + [
        _make_experiment(f"no {step.replace('_', ' ')}", bits, FastCalibrator(**{step: False}), scales=scales)
        for step in steps
        if step != "mix_hidden" or bits != "888"  # 8-bit activations are never mixed
    ]


def _format_title(model: str, bits: str) -> str:
    return f"{model} W{bits[0]}A{bits[1]}" + (f" attention-{bits[2]}" if bits[2] != "8" else "")


_VARIANTS: dict[str, dict[str, Any]] = {
    "": {},
    " distilled": {"iterations": 300},
    " quarter-W8A8": {"high_precision": 0.25},
}

_PREDICTOR_VARIANTS: list[dict[str, Any]] = [
    {},
    {"scales": "static", "predictor_fit": "validated"},
    *({"statistic": statistic} for statistic in ("minmax", "percentile")),
    *({"chunks": chunks} for chunks in (4, 196)),
    *({"degree": degree} for degree in (1, 3)),
]

STUDIES = {
    "fast": {
        f"{_format_title(model, bits)} {scales}{variant}": ExperimentGroup(
            model, [_make_experiment("", bits, scales=scales, **_VARIANTS[variant])]
        )
        for model in MODELS
        for bits, scales, variant in [
            ("888", "predicted", ""),
            ("888", "token", ""),
            ("448", "predicted", ""),
            ("448", "token", ""),
            ("448", "token", " distilled"),
            ("448", "token", " quarter-W8A8"),
            ("444", "token", ""),
            ("338", "token", ""),
            ("338", "token", " distilled"),
            ("233", "token", ""),
            ("233", "token", " distilled"),
        ]
    },
    "unusual": {
        f"{model} {kind}": ExperimentGroup(model, [_make_experiment("", "888")], kind)
        for model in ("DeiT-T", "DINOv2-S")
        for kind in KINDS
    },
    "paper": {
        f"{_format_title(model, bits)} {method}": ExperimentGroup(
            model, _make_runs(bits, method, {"scales": "static"}, {}, {"predictor_fit": "paper"})
        )
        for model in MODELS
        for bits in ("444", "333", "233")
        for method in PUBLISHED_METHODS
    },
    "predicted": {
        f"{_format_title(model, '448')} fast": ExperimentGroup(
            model, [_make_experiment(x, "448", scales=x) for x in ("static", "predicted")]
        )
        for model in MODELS
    },
    "scales": {
        f"{_format_title('DeiT-T', bits)} {method}": ExperimentGroup(
            "DeiT-T", [_make_experiment(x, bits, method=method, scales=x) for x in ("static", "minmax", "percentile")]
        )
        for bits, method in (("888", "fast"), ("444", "qdrop"))
    },
    "predictor": {
        f"{_format_title(model, bits)} {method}": ExperimentGroup(
            model, _make_runs(bits, method, *({"predictor_fit": fit} | change for change in _PREDICTOR_VARIANTS))
        )
        for model in ("DeiT-T", "ViT-S", "DINOv2-S")
        for bits, method, fit in (("444", "brecq", "paper"), ("448", "fast", "validated"))
    },
    "ablation": {
        f"{_format_title(model, bits)} {scales} {kind or ''}".strip(): ExperimentGroup(
            model, _make_ablation_runs(bits, scales, kind), kind
        )
        for model in ("DeiT-T", "DINOv2-S")
        for bits, scales in (("888", "predicted"), ("448", "token"))
        for kind in (None, "invoices")
    },
}
