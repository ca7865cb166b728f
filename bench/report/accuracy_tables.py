"""Generate the accuracy tables of docs/results.md, docs/paper.md and the README.

python -m bench.report.accuracy_tables
"""

import json
from collections import defaultdict
from pathlib import Path

from bench.accuracy.unusual_images import IMITATED_KINDS
from bench.report.pages import ROOT, Json, format_markdown_table, replace_section
from spq_runtime.tools.evaluation.comparison_tables import build_comparison_table, format_score

Groups = dict[str, list[Json]]

HEADLINES = {
    "ViT-S W8A8 predicted": "The defaults, W8A8",
    "Swin-T W8A8 predicted": "The defaults, W8A8",
    "DINOv2-S W8A8 predicted": "The defaults, W8A8",
    "ViT-S W4A4 token": "W4A4, `token` scales",
    "DINOv2-S W4A4 token quarter-W8A8": "The same, with a quarter at W8A8",
}
PAPER_STUDIES = ("paper", "predictor", "predicted", "scales")  # tabulated in docs/paper.md


def _format_budget(row: Json) -> str:
    config = row["config"]
    steps = f", {config['iterations']} steps" if config["iterations"] else ""
    return f"{config['images']}{steps}" + (", paper's schedule" if config["schedule"] == "paper" else "")


def _format_score_table(groups: Groups, titles: dict[str, str]) -> str:
    """Tabulate the runs that have every score in `titles`, which maps score names to column titles."""
    rows = [
        [
            title,
            *(format_score(row, name) for name in titles),
            f"{row['bytes'] / 1e6:.1f}",
            _format_budget(row),
            str(row["images"]),
        ]
        for title, (row,) in groups.items()
        if all(row.get(name) is not None for name in titles)
    ]
    return format_markdown_table(["Setting", *titles.values(), "MB", "Calibration", "Evaluated"], rows)


def _format_comparison_table(groups: Groups) -> str:
    header, cells = build_comparison_table(groups)
    budgets = [
        [_format_budget(row), str(row["images"])] if index == 0 else ["", ""]
        for group in groups.values()
        for index, row in enumerate(group)
    ]
    return format_markdown_table([*header, "Calibration", "Evaluated"], map(list.__add__, cells, budgets))


def _format_unusual_table(groups: Groups) -> str:
    kinds: dict[str, list[str]] = {}
    for title, (row,) in groups.items():
        names = ["kl"] if row["kl"] is not None else ["cosine", "patch_cosine"]
        kind = title.partition(" ")[2]
        kinds.setdefault(kind, ["yes" if kind in IMITATED_KINDS else "no"]).extend(
            format_score(row, name) for name in names
        )
    header = ["Images", "Imitated in calibration", "DeiT-T: KL", "DINOv2-S: cosine", "DINOv2-S: patch cosine"]
    return format_markdown_table(header, [[kind.capitalize(), *cells] for kind, cells in kinds.items()])


def _format_ablation_table(groups: Groups) -> str:
    """Tabulate how much `1 - cosine` rises without each step, with a column for each model and bit width."""
    cells: dict[str, dict[str, str]] = defaultdict(dict)
    for title, (baseline, *runs) in groups.items():
        model, bits, _, *image_kind = title.split()
        for row in runs:
            change, interval = (100 * value / (1 - baseline["cosine"]) for value in row["change"]["cosine"])
            label = ", on ".join([row["label"].removeprefix("no ").capitalize(), *image_kind])
            cells[label][f"{model} {bits}"] = f"{round(-change):+d} ± {interval:.0f}%"
    columns = list(dict.fromkeys(column for row in cells.values() for column in row))
    rows = [[label, *(row.get(column, "") for column in columns)] for label, row in cells.items()]
    return format_markdown_table(["Step", *columns], rows)


def _format_headline_table(groups: Groups) -> str:
    rows = []
    for title, setting in HEADLINES.items():
        (row,) = groups[title]
        if row["kl"] is None:
            result = f"Cosine {row['cosine']:.3f}; of patches, {row['patch_cosine']:.3f}"
        else:
            result = f"Top-1 {row['top1']:.1f}, from {row['float_top1']:.1f}; KL {format_score(row, 'kl')}"
        rows.append([title.split()[0], setting, result])
    return format_markdown_table(["Model", "Setting", "Against the float model"], rows)


def write_tables(results: Path, root: Path) -> None:
    """Rewrite the sections of the pages under `root` from the accuracy files in `results`."""
    page = root / "docs/results.md"
    for path in sorted(results.glob("accuracy-*.json")):
        study, groups = path.stem.removeprefix("accuracy-"), json.loads(path.read_text())
        if study == "fast":
            classifiers = {"kl": "KL", "agreement": "Agreement", "top1": "Top-1", "float_top1": "Float top-1"}
            backbones = {"cosine": "Cosine", "patch_cosine": "Patch cosine", "neighbour_agreement": "Same neighbor"}
            replace_section(page, "classifiers", _format_score_table(groups, classifiers))
            replace_section(page, "backbones", _format_score_table(groups, backbones))
            replace_section(root / "README.md", "accuracy", _format_headline_table(groups))
        else:
            formatters = {"unusual": _format_unusual_table, "ablation": _format_ablation_table}
            table = formatters.get(study, _format_comparison_table)(groups)
            replace_section(root / "docs/paper.md" if study in PAPER_STUDIES else page, study, table)


if __name__ == "__main__":
    write_tables(ROOT / "bench/results", ROOT)
