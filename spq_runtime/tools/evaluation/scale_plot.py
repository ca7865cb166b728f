"""Plot the results of `analyze_scales`."""

from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from spq_runtime.tools.evaluation.scale_study import SiteAnalysis, tabulate_r2
from spq_runtime.tools.figures import save_figure

_BAR_COUNT = 10


def _plot_site(axes: Axes, analysis: SiteAnalysis, label: str) -> None:
    order = analysis.ranges.argsort()
    axes.scatter(analysis.ranges, analysis.optimal_scales, s=8, alpha=0.5, color="grey", label="an image's best scale")
    axes.plot(analysis.ranges[order], analysis.fitted_scales[order], label="fitted to these images")
    axes.plot(analysis.ranges[order], analysis.model_scales[order], linestyle="--", label="calibrated")
    title = f"{label}: layer {analysis.layer} {analysis.site}, R² {analysis.r2:.2f}"
    axes.set(title=title, xlabel="robust range", ylabel="scale")


def _plot_r2_grid(axes: Axes, analyses: list[SiteAnalysis]) -> None:
    r2_by_site = tabulate_r2(analyses)
    values = np.array(list(r2_by_site.values()), dtype=float).clip(0)  # a missing site becomes NaN
    axes.imshow(values, cmap="Blues", vmin=0, vmax=1, aspect="auto")
    for (row, column), value in np.ndenumerate(values):
        if value >= 0.005:
            color = "white" if value > 0.6 else "black"
            axes.text(column, row, f"{100 * value:.0f}", ha="center", va="center", color=color, fontsize=9)
    axes.set_xticks(range(values.shape[1]))
    axes.set_yticks(range(len(values)), list(r2_by_site))
    axes.set(title="Percent of the best scale's variance that the range explains, out of sample", xlabel="layer")


def plot_scale_study(analyses: list[SiteAnalysis], title: str, path: Path) -> None:
    """Plot scale against range for three sites, every site's R², and the sites with the largest errors, to `path`."""
    figure = Figure(figsize=(14, 8), layout="constrained")
    axes = figure.subplot_mosaic("abc;dde")
    figure.suptitle(title, parse_math=False)
    largest_errors = sorted(analyses, key=lambda analysis: -analysis.error_fraction)[:_BAR_COUNT]
    _plot_site(axes["a"], max(analyses, key=lambda analysis: analysis.r2), "Best predicted")
    _plot_site(axes["b"], sorted(analyses, key=lambda analysis: analysis.r2)[len(analyses) // 2], "Median")
    _plot_site(axes["c"], largest_errors[0], "Most error")
    axes["a"].legend()
    _plot_r2_grid(axes["d"], analyses)
    axes["e"].barh(
        [f"layer {analysis.layer} {analysis.site}" for analysis in largest_errors],
        [100 * analysis.error_fraction for analysis in largest_errors],
    )
    axes["e"].invert_yaxis()
    axes["e"].set(title="Sites that cause the most error", xlabel="% of the activations' error (excluding softmax)")
    save_figure(figure, path)
