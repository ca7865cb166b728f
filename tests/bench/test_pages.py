"""Tests that the committed pages equal those generated from the committed results."""

import json
import re
import shutil

import pytest
from PIL import Image

from bench.accuracy import architectures
from bench.model_names import VIT_B
from bench.report import accuracy_tables
from bench.report.pages import ROOT
from bench.report.speed_page import README, SPEED_PAGE, TARGETS_PAGE, copy_pages, write_pages
from bench.speed import host, serving
from spq_runtime.tools.benchmark.baselines import AUTOTUNE_MODE

RESULTS = ROOT / "bench" / "results"


def read_plot_titles(root):
    """Return the values in each plot's metadata, since its pixels vary with matplotlib's version."""
    return {path.name: Image.open(path).info["Title"] for path in root.glob("docs/speed-*.png")}


@pytest.fixture
def root(tmp_path):
    copy_pages(tmp_path)
    return tmp_path


def test_speed_pages_and_plots_are_current(root):
    write_pages(root, RESULTS)
    for page in (README, SPEED_PAGE, TARGETS_PAGE):
        assert (root / page).read_text() == (ROOT / page).read_text(), "run python -m bench.report.speed_page"
    for page in (README, SPEED_PAGE):
        images = re.findall(r'<img src="(.*?)"', (ROOT / page).read_text())
        assert images and all((ROOT / page.parent / image).exists() for image in images)
    assert read_plot_titles(root) == read_plot_titles(ROOT)


def make_report_json(compiled, batch_sizes=(64,), **header):
    """Return a report in which ViT-B's speedup over `timm-graphed` is 2 in a graph and 1.6 in an ordinary call."""
    rows = {
        "predicted": {"milliseconds": 1, "peak_megabytes": 1, "speedup": {"ratio": 2, "over": "timm-graphed"}},
        "plain": {"milliseconds": 1.25, "peak_megabytes": 1, "speedup": {"ratio": 1.6, "over": "timm-graphed"}},
        "timm-graphed": {"milliseconds": 2},
        "timm-compiled": compiled,
    }
    run = {"model": VIT_B, "weights": "random", "backend": "triton", "compile": {"mode": AUTOTUNE_MODE}}
    run["latency"] = [
        {"contender": name, "batch_size": size, "images_per_second": 1} | rows[name]
        for name in rows
        for size in batch_sizes
    ]
    return json.dumps({"gpu": "GPU", "versions": {}, "stages": {"race": {"status": "passed", "result": run}}} | header)


@pytest.mark.parametrize(
    "compiled, shown, speedup, code",
    [
        ({"milliseconds": 3}, "newer", 1.6, "commit abc1234-dirty, through an ordinary call"),
        ({"error": "no compiler"}, "earlier", 2.0, "release 0.1.0, in a CUDA graph"),
    ],
)
def test_readme_shows_newest_report_with_compiled_baseline(root, compiled, shown, speedup, code):
    (root / "earlier.json").write_text(make_report_json({"milliseconds": 3}))
    (root / "newer.json").write_text(make_report_json(compiled, source="a", commit="abc1234def-dirty"))
    write_pages(root, root)
    readme = (root / README).read_text()
    assert (
        f"speed-{shown}.png" in readme
        and f"**{speedup}× as fast at batch 64.** Measured with the kernels of {code}" in readme
    )
    assert ("have no GPU timings" in readme) == (shown == "earlier")


def test_latency_table_has_graphed_speedup_and_other_batch_sizes(root):
    (root / "gpu.json").write_text(make_report_json({"milliseconds": 3}, (64, 3, 24, 200), source="a", commit=None))
    write_pages(root, root)
    for size in (64, 3, 24, 200):
        assert (
            f"| ViT-B | {size} | **1.60×** | 2.00× | 1.25 ms | 1.00 ms | 2.00 ms |" in (root / SPEED_PAGE).read_text()
        )
    assert "Eager fp16" not in (root / SPEED_PAGE).read_text()  # the column is empty in every row
    assert "at batch 64.**" in (root / README).read_text()


@pytest.mark.parametrize(("module", "file_name"), [(host, "host.json"), (serving, "serving.json")])
def test_host_tables_are_current(module, file_name):
    assert module.format_table(json.loads((RESULTS / file_name).read_text())) in (ROOT / SPEED_PAGE).read_text()


def test_architecture_counts_are_current():
    page, results = (ROOT / "docs/architectures.md").read_text(), json.loads((RESULTS / "sweep.json").read_text())
    assert architectures.format_table(results, re.search(r"In timm (\S+),", page)[1]) in page
    matched, names = architectures.count_matches(results, architectures.PATTERN_GROUPS[0])
    assert f"{matched} of timm's {names} " in (ROOT / README).read_text()


def test_accuracy_tables_are_current(root):
    pages = ["docs/results.md", "docs/paper.md"]
    for page in pages:
        shutil.copy(ROOT / page, root / "docs")
    accuracy_tables.write_tables(RESULTS, root)
    for page in (README, *pages):
        assert (root / page).read_text() == (ROOT / page).read_text(), "run python -m bench.report.accuracy_tables"
