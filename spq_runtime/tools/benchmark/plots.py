"""Bar charts of benchmark results."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from spq_runtime.tools.figures import save_figure

Bar = tuple[str, int, float]  # (variant name, batch size, value)

DPI = 200
_COLORS = ("#1f5fa8", "#9cc3e6", "#e08a2e", "#5aa469", "#8e6bb0", "#999999")


def plot_bars(bars: Iterable[Bar], title: str, path: Path, baseline: str | None) -> None:
    """Write a chart to `path` with a group of bars per name and a color per batch size.

    Values are speedups over `baseline`, or images per second if `baseline` is None. The file's metadata repeats them.
    """
    groups: dict[str, dict[int, float]] = {}
    for name, batch_size, value in bars:
        groups.setdefault(name, {})[batch_size] = value
    batch_sizes = sorted({batch_size for group in groups.values() for batch_size in group}, reverse=True)
    bar_height, template = 0.8 / max(map(len, groups.values())), "{:.2f}×" if baseline else "{:,.0f}"
    figure = Figure((6.4, 0.95 + 0.145 * len(groups) / bar_height), dpi=DPI, layout="constrained")
    axes = figure.subplots()
    for index, batch_size in enumerate(batch_sizes):
        values_by_position = {
            row - bar_height * (sorted(group).index(batch_size) - (len(group) - 1) / 2): group[batch_size]
            for row, group in enumerate(groups.values())
            if batch_size in group
        }
        color = _COLORS[index % len(_COLORS)]
        positions, values = list(values_by_position), list(values_by_position.values())
        container = axes.barh(positions, values, bar_height, color=color, label=f"batch {batch_size}")
        axes.bar_label(container, [template.format(value) for value in values], padding=3, fontsize=9)
    if baseline:
        axes.axvline(1, color="black", linewidth=0.8, linestyle="--")
        axes.xaxis.set_major_formatter("{x:g}×")
    label = f"speedup over {baseline}" if baseline else "images per second"
    axes.set_yticks(range(len(groups)), list(groups))
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
    axes.set_xlabel(label, fontsize=9)
    axes.tick_params(left=False, labelsize=9)
    axes.invert_yaxis()
    axes.margins(x=0.12, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False, fontsize=9, handlelength=1)
    save_figure(figure, path, f"{title}; {label}: {groups}")


def plot_benchmark(results: dict[str, Any], path: Path) -> None:
    """Plot each variant's speedup from the results of `spq bench`, or its throughput if no float variant ran."""
    rows = [row for row in results["latency"] if "error" not in row]
    has_speedups = all("speedup" in row for row in rows)
    bars = [
        (row["contender"], row["batch_size"], row["speedup"]["ratio"] if has_speedups else row["images_per_second"])
        for row in rows
    ]
    title = "{model}\n{device}, {backend} backend".format(**results)
    plot_bars(bars, title, path, "the fastest float contender" if has_speedups else None)
