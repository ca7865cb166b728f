"""Format the rows of a comparison as table cells."""

from collections.abc import Mapping, Sequence
from typing import Any

Row = Mapping[str, Any]

_TITLES = {"kl": "KL", "agreement": "Agreement", "top1": "Top-1", "cosine": "Cosine", "patch_cosine": "Patch cosine"}


def _get_decimal_count(metric: str, row: Row) -> int:
    if metric == "kl":
        return 5 if row["kl"] < 0.002 else 4 if row["kl"] < 0.1 else 3
    return 4 if "cosine" in metric else 1


def format_score(row: Row, metric: str) -> str:
    return "" if row.get(metric) is None else f"{row[metric]:.{_get_decimal_count(metric, row)}f}"


def format_change(row: Row, metric: str) -> str:
    if metric not in (row["change"] or {}):
        return ""
    (mean, interval), decimals = row["change"][metric], _get_decimal_count(metric, row)
    return f"{mean:+.{decimals}f} ± {interval:.{decimals}f}"


def get_primary_metric(row: Row) -> str:
    """Return the metric that best distinguishes settings: KL for a classifier, and cosine otherwise."""
    return "cosine" if row["kl"] is None else "kl"


def build_comparison_table(groups: Mapping[str, Sequence[Row]]) -> tuple[list[str], list[list[str]]]:
    """Return the header and cells for `groups` of rows by title. Changes are relative to each group's first row."""
    rows = [(title * (index == 0), row) for title, group in groups.items() for index, row in enumerate(group)]
    primary_metrics = {get_primary_metric(row) for _, row in rows}
    metrics = [metric for metric in _TITLES if any(row.get(metric) is not None for _, row in rows)]
    metrics = [metric for metric in metrics if metric != "cosine" or metric in primary_metrics]
    change_metrics = [
        metric for metric in metrics if metric in (*primary_metrics, "top1") and any(row["change"] for _, row in rows)
    ]
    has_several_seeds = any(len(row["seeds"]) > 1 for _, row in rows)
    has_trends = any(row["config"]["scales"] == "predicted" for _, row in rows)
    header = ["Setting", "Run", *map(_TITLES.get, metrics), *(f"Δ {_TITLES[metric]}" for metric in change_metrics)]
    cells = []
    for title, row in rows:
        visible_row = (
            row if get_primary_metric(row) == "cosine" else {**row, "cosine": None, "change": _drop_cosine_change(row)}
        )
        scores = [format_score(visible_row, metric) for metric in metrics]
        changes = [format_change(visible_row, metric) for metric in change_metrics]
        cells.append([title, row["label"], *scores, *changes])
        if has_several_seeds:
            cells[-1].append(", ".join(format_score(seed, get_primary_metric(row)) for seed in row["seeds"]))
        if has_trends:
            cells[-1].append(f"{row['predicted_sites']} of {row['sites']}" * (row["config"]["scales"] == "predicted"))
    return [*map(str, header), *["By seed"] * has_several_seeds, *["Predicted scales"] * has_trends], cells


def _drop_cosine_change(row: Row) -> dict[str, Any]:
    return {metric: value for metric, value in (row["change"] or {}).items() if metric != "cosine"}
