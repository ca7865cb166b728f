"""Plot the paired changes of a comparison, with their confidence intervals."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from spq_runtime.tools.evaluation.comparison_tables import Row, get_primary_metric
from spq_runtime.tools.figures import save_figure

_AXIS_LABELS = {
    "kl": "Δ KL, % of the baseline's (lower is better)",
    "cosine": "Δ cosine (higher is better)",
    "top1": "Δ top-1, points (higher is better)",
}


def plot_paired_changes(groups: Mapping[str, Sequence[Row]], path: Path) -> None:
    """Draw one line for each run that has a baseline, and one panel for each metric, to `path`."""
    runs = [(title, rows[0], row) for title, rows in groups.items() for row in rows[1:]]
    shown_metrics = [{get_primary_metric(row), "top1"} & row["change"].keys() for *_, row in runs]
    metrics = [metric for metric in _AXIS_LABELS if any(metric in shown for shown in shown_metrics)]
    figure = Figure(figsize=(5 + 4 * len(metrics), 1.5 + 0.35 * len(runs)), layout="constrained")
    figure.suptitle("Paired change from each setting's first run, with its 95% interval over images")
    panels = figure.subplots(1, len(metrics), sharey=True, squeeze=False)[0]
    for axes, metric in zip(panels, metrics, strict=True):
        for index, (_, baseline, row) in enumerate(runs):
            if metric in shown_metrics[index]:
                unit = max(baseline["kl"], 1e-12) / 100 if metric == "kl" else 1
                mean, half_width = (value / unit for value in row["change"][metric])
                color = "gray" if abs(mean) <= half_width else "C0" if (mean < 0) == (metric == "kl") else "C3"
                axes.errorbar(mean, index, xerr=half_width, fmt="o", color=color, capsize=3)
        axes.axvline(0, color="black", linewidth=0.8)
        axes.grid(axis="y", alpha=0.3)
        axes.set_xlabel(_AXIS_LABELS[metric])
    labels = [f"{title}: {row['label']} vs {baseline['label']}" for title, baseline, row in runs]
    panels[0].set_yticks(range(len(runs)), labels, parse_math=False)
    panels[0].set_ylim(len(runs) - 0.5, -0.5)
    save_figure(figure, path)
