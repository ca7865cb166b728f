"""Generate the speed sections and plots of README.md, docs/speed.md and bench/TARGETS.md from the GPU reports.

python -m bench.report.speed_page
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from bench.model_names import DRY_RUN_MODEL, OTHER_BATCH_SIZES, TITLES, get_batch_sizes
from bench.report.pages import ROOT, Json, format_markdown_table, replace_section
from bench.speed.stage_records import FAILURE_STATUSES
from bench.speed.targets import GOALS, GPUS, Goal, evaluate_goal, make_speedup_metric, merge_runs_by_model
from spq_runtime.tools.benchmark.added_latency import DYNAMIC_MODES, compute_added_latency
from spq_runtime.tools.benchmark.baselines import AUTOTUNE_MODE

README, SPEED_PAGE, TARGETS_PAGE = Path("README.md"), Path("docs/speed.md"), Path("bench/TARGETS.md")


class SpeedResult(NamedTuple):
    """The results of one model at one batch size."""

    title: str
    batch_size: int
    speedup: float  # of the ordinary call; release 0.1.0 timed only a graph
    rows: dict[str, Json]  # by variant name


def _get_title(model: str) -> str:
    return TITLES.get(model, model)


def _iter_results(report: Json, other_sizes: tuple[int, ...] = ()) -> Iterator[SpeedResult]:
    """Yield results at the reported batch sizes and `other_sizes`, except where a compiled baseline did not run."""
    runs, variant = merge_runs_by_model(report), "predicted" if _is_from_first_release(report) else "plain"
    for model in (name for name in (*TITLES, DRY_RUN_MODEL) if name in runs):
        rows = runs[model]["rows"]
        for size in (*get_batch_sizes(model), *other_sizes):
            by_variant = {name: row for (row_size, name), row in rows.items() if row_size == size}
            with suppress(KeyError):
                yield SpeedResult(_get_title(model), size, make_speedup_metric(size, variant)(rows), by_variant)


def _format_range(values: Iterable[float], template: str) -> str:
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(map(template.format, ordered[:1] + ordered[-1:])))


def _is_from_first_release(report: Json) -> bool:
    """Return whether release 0.1.0 wrote `report`. Later reports have a digest of their source code."""
    return "source" not in report


def _is_autotuned(report: Json) -> bool:
    return all(
        run["compile"].get("mode") == AUTOTUNE_MODE for run in merge_runs_by_model(report).values() if "compile" in run
    )


def _describe_revision(report: Json) -> str:
    if _is_from_first_release(report):
        return "release 0.1.0"
    digest, dash, dirty = (report["commit"] or "unknown").partition("-")
    return f"commit {digest[:7]}{dash}{dirty}"


def _describe_method(report: Json) -> str:
    baseline = (
        "the fastest fp16 timm, which includes `torch.compile` with max-autotune and CUDA graphs"
        if _is_autotuned(report)
        else "fp16 timm under `torch.compile` with CUDA graphs, but not autotuned, so the gain may be overstated"
    )
    call = "in a CUDA graph" if _is_from_first_release(report) else "through an ordinary call"
    return f"Measured with the kernels of {_describe_revision(report)}, {call},\nagainst {baseline}."


def _describe_setup(report: Json) -> str:
    versions = ", ".join(f"{package} {version}" for package, version in report["versions"].items())
    trained = [_get_title(model) for model, run in merge_runs_by_model(report).items() if run["weights"] == "trained"]
    weights = f"trained for {', '.join(trained)}, and otherwise random" if trained else "random"
    return f"{report.get('plans', 'default').capitalize()} plans; {versions}. Weights are {weights}."


def _get_plot_filename(name: str) -> str:
    return f"speed-{name}.png"


def _format_image_tag(name: str, report: Json, prefix: str = "") -> str:
    return f'<img src="{prefix}{_get_plot_filename(name)}" width="600" alt="Speedup by model on {report["gpu"]}">'


def _plot_speedups(report: Json, path: Path) -> None:
    from spq_runtime.tools.benchmark.plots import plot_bars  # lazy, so that a missing extra is reported first

    bars = [(result.title, result.batch_size, result.speedup) for result in _iter_results(report)]
    baseline = "the fastest fp16 timm" if _is_autotuned(report) else "fp16 torch.compile (not autotuned)"
    plot_bars(bars, f"W8A8 on {report['gpu']}, {_describe_revision(report)}", path, baseline)


def _format_nonempty_columns(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Format a table without the columns that are empty in every row."""
    columns = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    kept_header, *kept_rows = zip(*columns, strict=True)
    return format_markdown_table(kept_header, kept_rows)


def _format_latency_table(results: list[SpeedResult]) -> str:
    def format_row(result: SpeedResult) -> list[str]:
        plain, graphed, eager = (result.rows.get(name, {}) for name in ("plain", "predicted", "timm"))
        spq = plain or graphed
        times = (row.get("milliseconds") for row in (plain, graphed, result.rows[spq["speedup"]["over"]], eager))
        peaks = spq["peak_megabytes"], eager.get("peak_megabytes")
        return [
            *(result.title, str(result.batch_size), f"**{result.speedup:.2f}×**" if plain else ""),
            f"{graphed['speedup']['ratio']:.2f}×" if "speedup" in graphed else "",
            *("" if time is None else f"{time:#.3g}".rstrip(".") + " ms" for time in times),
            "{:,.0f} against {:,.0f} MB".format(*peaks) if all(peaks) else "",
        ]

    header = ["Model", "Batch", "Speedup", "Speedup, graphed", "spq", "spq, graphed", "Fastest fp16", "Eager fp16"]
    header.append("Peak memory, against eager")
    return _format_nonempty_columns(header, map(format_row, sorted(results, key=lambda result: -result.batch_size)))


def _format_speed_section(name: str, report: Json) -> str:
    parts = [f"### {report['gpu']}"]
    if results := list(_iter_results(report)):
        parts += [
            _format_image_tag(name, report),
            _describe_method(report),
            _format_latency_table(results),
            _describe_setup(report),
        ]
    if others := [result for result in _iter_results(report, OTHER_BATCH_SIZES) if result not in results]:
        parts += ["At batch sizes that no plan was chosen for:", _format_latency_table(others)]
    stages = [stage.get("result", {}) for stage in report["stages"].values()]
    parts += [_describe_startup(stage) for stage in stages if "startup" in stage]
    return "\n\n".join(parts if _is_from_first_release(report) else [*parts, *_describe_unfinished_stages(report)])


def _describe_startup(result: Json) -> str:
    first, *rest = (row["first_milliseconds"] / 1e3 for row in result["startup"])
    return (
        f"{_get_title(result['model'])}'s first call, on an empty Triton cache, takes {first:.1f} s. The first calls at"
        f" batch sizes 2 to {len(rest) + 1} then take {sum(rest):.1f} s together, and the longest {max(rest):.1f} s."
    )


def _describe_unfinished_stages(report: Json) -> list[str]:
    by_status: dict[str, list[str]] = {}
    for name, stage in report["stages"].items():
        by_status.setdefault(stage["status"], []).append(f"`{name}`")
    parts = [f"Stages that {key}: {', '.join(by_status[key])}." for key in FAILURE_STATUSES if key in by_status]
    return parts + ([f"{len(by_status['not run'])} stages have not run."] if "not run" in by_status else [])


def _format_scales_section(report: Json) -> str:
    """Format each scale mode's added latency as a range over the models. Return "" if `static` was not timed."""
    timed = [(result, added) for result in _iter_results(report) if (added := compute_added_latency(result.rows))]
    sizes = sorted({result.batch_size for result, _ in timed}, reverse=True)

    def format_row(mode: str) -> list[str]:
        mode_results = [(result, added[mode]) for result, added in timed if mode in added]
        overheads = [
            (result.batch_size, result.rows[mode]["time_over_static"]["ratio"] - 1) for result, _ in mode_results
        ]
        template = "{:+,.0%}" if mode in DYNAMIC_MODES else "{:+.1%}"
        return [
            f"`{mode}`",
            *(
                _format_range((overhead for size, overhead in overheads if size == column), template)
                for column in sizes
            ),
            _format_range(
                (added["over_predicted"] for _, added in mode_results if "over_predicted" in added), "{:,.0f}×"
            ),
        ]

    header = "Scale mode", *(f"Added at batch {size}" for size in sizes), "Over what `predicted` adds"
    table = _format_nonempty_columns(header, map(format_row, ("predicted", "token", *DYNAMIC_MODES)))
    return f"Measured on {report['gpu']}, with the kernels of {_describe_revision(report)}:\n\n{table}" if timed else ""


def _format_goal_result(goal: Goal, report: Json) -> str:
    runs = merge_runs_by_model(report)
    evaluations = [evaluate_goal(goal, report["gpu"], runs.get(model, {})) for model in goal.models]
    values = [evaluation["measured"] for evaluation in evaluations if evaluation["measured"] is not None]
    if not values:
        return "unmeasured"
    text, missing_count = _format_range(values, goal.template), len(evaluations) - len(values)
    if goal.get_target(report["gpu"]) is not None:
        text += f"; met on {sum(bool(evaluation['met']) for evaluation in evaluations)} of {len(values)}"
    return text + (f"; {missing_count} unmeasured" if missing_count else "")


def format_target_table(reports: list[Json]) -> str:
    """Format a table with a column for each GPU that has targets, then a column for each report."""

    def format_row(goal: Goal) -> list[str]:
        sign = "≥ " if goal.is_minimum else "≤ "
        target_cells = ("" if target is None else sign + goal.template.format(target) for target in goal.targets)
        return [goal.name, *target_cells, *(_format_goal_result(goal, report) for report in reports)]

    header = "", *(f"{gpu} target" for gpu in GPUS), *(f"Measured on {report['gpu']}" for report in reports)
    return format_markdown_table(header, map(format_row, GOALS))


def _format_headline(reports: dict[str, Json]) -> str:
    """Format the README's section for one GPU, preferring a report that is newer than release 0.1.0."""
    if not reports:
        return "No GPU has measured a speedup yet."
    name, report = min(reports.items(), key=lambda item: _is_from_first_release(item[1]))
    results = list(_iter_results(report))
    size = max(result.batch_size for result in results)
    speedups = _format_range((result.speedup for result in results if result.batch_size == size), "{:.1f}×")
    return (
        f"{_format_image_tag(name, report, 'docs/')}\n\n"
        + f"**{speedups} as fast at batch {size}.** {_describe_method(report)}"
        + "\nToday's kernels have no GPU timings." * _is_from_first_release(report)
        + f" [Speed]({SPEED_PAGE}) has more."
    )


def read_reports(directory: Path) -> dict[str, Json]:
    """Return the GPU reports among the JSON files in `directory`, by file stem."""
    files = {path.stem: json.loads(path.read_text()) for path in sorted(directory.glob("*.json"))}
    return {name: file for name, file in files.items() if isinstance(file, dict) and "gpu" in file and "stages" in file}


def write_pages(root: Path, directory: Path) -> None:
    """Rewrite the sections of the pages under `root` from the reports in `directory`."""
    reports = read_reports(directory)
    with_speedups = {name: report for name, report in reports.items() if any(_iter_results(report))}
    for name, report in with_speedups.items():
        _plot_speedups(report, root / SPEED_PAGE.with_name(_get_plot_filename(name)))
    replace_section(root / README, "speed", _format_headline(with_speedups))
    replace_section(root / SPEED_PAGE, "speed", "\n\n".join(_format_speed_section(*item) for item in reports.items()))
    replace_section(
        root / SPEED_PAGE, "scales", "\n\n".join(filter(None, map(_format_scales_section, reports.values())))
    )
    replace_section(root / TARGETS_PAGE, "targets", format_target_table(list(reports.values())))


def copy_pages(root: Path) -> None:
    """Copy the pages to `root`, so that `write_pages` can change them there."""
    for page in (README, SPEED_PAGE, TARGETS_PAGE):
        (root / page).parent.mkdir(exist_ok=True)
        (root / page).write_text((ROOT / page).read_text())


if __name__ == "__main__":
    write_pages(ROOT, ROOT / "bench" / "results")
