"""Tests that a study changes the published results and docs only with `--publish`."""

import json
import shutil
from pathlib import Path

import pytest
import typer

from bench.accuracy import __main__, architectures, signals
from bench.report import pages

RUNS = {
    "accuracy-fast": lambda **options: __main__.main("fast", Path("train"), Path("val"), ["DeiT-T"], **options),
    "signals": lambda **options: signals.main(Path("train"), **options),
    "sweep": lambda **options: architectures.main(["deit_tiny_patch16_224"], **options),
}


@pytest.mark.parametrize(
    "name, changed_suffixes", [("accuracy-fast", [".json", ".md"]), ("signals", [".json"]), ("sweep", [".json", ".md"])]
)
def test_only_publishing_changes_repository(name, changed_suffixes, tmp_path, monkeypatch):
    for directory in ("docs", "bench/results"):
        shutil.copytree(pages.ROOT / directory, tmp_path / directory)
    shutil.copy(pages.ROOT / "README.md", tmp_path)
    for module in (pages, __main__, architectures):
        monkeypatch.setattr(module, "ROOT", tmp_path)
    monkeypatch.chdir(tmp_path)
    published = json.loads((tmp_path / "bench/results/accuracy-fast.json").read_text())
    monkeypatch.setattr(__main__, "evaluate_group", lambda *_: [published["DeiT-T W8A8 token"][0] | {"kl": 9.0}])
    monkeypatch.setattr(
        signals, "measure_error_reduction", lambda *_: {"removed": {"Robust range": {"step": 0, "zero point": 0}}}
    )
    monkeypatch.setattr(architectures, "check_architecture", lambda _: {"outcome": "wrong"})
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}

    def list_changed_suffixes():
        return sorted(path.suffix for path, content in before.items() if path.read_bytes() != content)

    RUNS[name]()
    assert not list_changed_suffixes() and (tmp_path / f"build/results/{name}.json").exists()
    RUNS[name](publish=True)
    assert list_changed_suffixes() == changed_suffixes


def test_unknown_skip_label_is_refused_before_any_output(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(typer.BadParameter, match="'statik' is not a label of paper.*'static'"):
        __main__.main("paper", Path("train"), Path("val"), skip=["predicted", "statik"])
    assert not list(tmp_path.iterdir())
