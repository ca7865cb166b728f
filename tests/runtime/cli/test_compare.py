import os
import shutil
from pathlib import Path
from unittest import mock

import pytest
import torch
from PIL import Image, ImageOps

import spq_runtime as spq
from spq_runtime.cli import main
from spq_runtime.metrics import Scores
from spq_runtime.tools.evaluation import comparison


@pytest.fixture
def compare_arguments(pretrained_name, image_directory, tmp_path, monkeypatch):
    shutil.copytree(image_directory, tmp_path / "val")
    monkeypatch.chdir(tmp_path)
    return [
        "compare",
        pretrained_name,
        "--images",
        str(image_directory),
        "--val",
        "val",
        "--count",
        "8",
        "--device",
        "cpu",
    ]


@pytest.fixture
def calibration_spy():
    with mock.patch.object(comparison, "quantize_with_method", wraps=comparison.quantize_with_method) as spy:
        yield spy


def test_grid_reports_paired_changes_and_writes_no_files(compare_arguments, run_cli_json, calibration_spy):
    before = sorted(Path().rglob("*"))
    grid = "--bits w4a4,W2A3 --attention-bits same --method fast,is-vit --iterations 0 --scales static,minmax"
    settings = run_cli_json(*compare_arguments, *grid.split())["settings"]
    assert list(settings) == [f"{x} {y}" for x in ("W4A4 attention-4", "W2A3 attention-3") for y in ("fast", "is-vit")]
    for static, measured in settings.values():
        assert (static["change"], static["float_top1"], measured["config"]["scales"]) == (None, 75, "minmax")
        assert measured["change"]["kl"][0] == pytest.approx(measured["kl"] - static["kl"], abs=1e-7)
    assert calibration_spy.call_count == 4 and sorted(Path().rglob("*")) == before


def test_scores_match_eval_and_are_averaged_over_seeds(compare_arguments, run_cli_json):
    (rows,) = run_cli_json(*compare_arguments, "--scales", "predicted", "--degree", "0,2", "--seeds", 2, "--work", "w")[
        "settings"
    ].values()
    assert [row["label"] for row in rows] == ["predicted, degree 0", "predicted"]
    first, second = (seed["kl"] for seed in rows[1]["seeds"])
    assert first != second and rows[1]["kl"] == pytest.approx((first + second) / 2)
    assert run_cli_json("eval", Path("w", rows[1]["file"]), "--images", "val")["kl"] == pytest.approx(first, rel=1e-3)


def test_cache_recomputes_only_changed_or_damaged_entries(compare_arguments, run_cli_json, calibration_spy):
    initial = run_cli_json(*compare_arguments, "--work", "kept/here")
    for path in (*Path("kept/here").glob("*.scores"), next(Path("kept/here").glob("*.safetensors"))):
        path.write_bytes(path.read_bytes()[:-9])
    resumed = run_cli_json(*compare_arguments, "--work", "kept/here")
    assert [row["kl"] for row in resumed["settings"]["W4A4 fast"]] == [
        x["kl"] for x in initial["settings"]["W4A4 fast"]
    ]
    assert run_cli_json(*compare_arguments, "--work", "kept/here") == resumed and calibration_spy.call_count == 3
    Path("val/cat/0.png").unlink()
    after_removal = run_cli_json(*compare_arguments, "--work", "kept/here")
    assert after_removal["settings"]["W4A4 fast"][0]["images"] == 39 and calibration_spy.call_count == 3


def test_dynamic_modes_reuse_static_calibration(compare_arguments, run_cli_json, calibration_spy):
    extra_options = "--scales static,predicted,minmax,percentile --degree 0,2 --seeds 2"
    (rows,) = run_cli_json(*compare_arguments, *extra_options.split())["settings"].values()
    assert [row["label"] for row in rows] == ["static", "predicted", "minmax", "percentile"]
    assert calibration_spy.call_count == 4


def test_cache_key_includes_model_kwargs(compare_arguments, run_cli_json, calibration_spy):
    for prefix in (False, True):
        pooling = "global_pool=avg", "fc_norm=False", f"pool_include_prefix={prefix}"
        run_cli_json(*compare_arguments, "--scales", "static", "--work", "kept", "--model-kwargs", *pooling)
    assert calibration_spy.call_count == 2


def test_backbone_table_shows_cosine(compare_arguments, capsys):
    assert main([*compare_arguments, "--model-kwargs", "num_classes=0", "--every", "4"]) == 0
    header, static, predicted, note, _ = capsys.readouterr().out.splitlines()
    assert "Δ Cosine" in header and "KL" not in header and "±" in predicted and "±" not in static
    assert note.startswith("10 images.")


def test_confidence_interval_is_paired():
    baseline_kl = torch.linspace(0, 100, 400)
    changes = comparison.compute_paired_changes(
        Scores(400, kl=baseline_kl + torch.tensor([0, 2.0] * 200)), Scores(400, kl=baseline_kl)
    )
    assert changes == {"kl": pytest.approx((1, 1.96593 / 399**0.5), rel=1e-4)}
    small_sample_changes = comparison.compute_paired_changes(
        Scores(5, kl=torch.arange(5.0)), Scores(5, kl=torch.zeros(5))
    )
    assert small_sample_changes == {"kl": pytest.approx((2, 2.7764 * 0.5**0.5), rel=2e-3)}  # Student's t from a table


@pytest.mark.parametrize(
    ("extra_options", "message"),
    [
        ("--bits w4a4,w9a4", "weight_bits"),
        ("--bits 4", "--bits"),
        ("--method fast,brek", "brek"),
        ("--scales static,", "scales"),
        ("--degree 0,x", "degree"),
        ("--attention-bits many", "--attention-bits"),
        ("--images val/cat", "both"),
        ("--val val/cat --class-map classes.txt", "--class-map"),
        ("--chunks 14,0", "chunks"),
        ("--statistic median", "median"),
        ("--predictor-fit paper", "method='fast'"),
        ("--plot gains.txt", "gains.txt"),
        ("--plot gains.png --scales static", "at least 2 runs"),
        ("absent_model", "absent_model"),
        ("vit_tiny_patch16_224 --checkpoint weights.pth", "one model"),
        ("--val absent", "absent"),
        ("--work val/cat/0.png", "cannot cache"),
    ],
)
def test_invalid_input_is_rejected_before_calibration(
    extra_options, message, compare_arguments, run_cli_expecting_error, calibration_spy
):
    assert message in run_cli_expecting_error(*compare_arguments, *extra_options.split()) and not calibration_spy.called


@pytest.mark.parametrize("changed_directory, calibration_count", [("val", 1), ("train", 2)])
def test_cache_is_keyed_by_image_content(
    pretrained_name, image_directory, tmp_path, run_cli_json, calibration_spy, changed_directory, calibration_count
):
    def write_images(name, transform):
        (tmp_path / name).mkdir(exist_ok=True)
        for source in sorted((image_directory / {"train": "cat", "val": "dog"}[name]).iterdir())[:4]:
            transform(Image.open(source)).save(path := tmp_path / name / f"{source.stem}.bmp")
            os.utime(path, (0, 0))

    def compute_kl():
        options = "--images", tmp_path / "train", "--val", tmp_path / "val", "--work", tmp_path / "work"
        return run_cli_json("compare", pretrained_name, *options, "--scales", "static")["settings"]["W4A4 fast"][0][
            "kl"
        ]

    for name in ("train", "val"):
        write_images(name, Image.Image.copy)
    initial_kl = compute_kl()
    write_images(changed_directory, ImageOps.invert)
    assert compute_kl() != initial_kl and calibration_spy.call_count == calibration_count


def test_several_models_are_plotted_and_their_files_named(compare_arguments, pretrained_name, capsys):
    shutil.copytree(pretrained_name.removeprefix("local-dir:"), "[b]$second$")
    arguments = [*compare_arguments, "local-dir:[b]$second$", "--work", "w", "--plot", "gains.svg"]
    assert main(arguments) == 0
    header, *lines = capsys.readouterr().out.splitlines()
    assert header.split()[-1] == "File" and lines[2].startswith("local-dir:[b]$second$ W4A4 fast")
    for line, scales in zip(lines, ["static", "predicted"] * 2, strict=False):
        path = Path(line.split()[-1])
        assert path.name.startswith(f"vit_tiny_patch16_224-w4a4-fast-{scales}-seed0-")
        assert spq.load(path).quantization.scales == scales
    assert Path("gains.svg").read_text().count("W4A4 fast: predicted vs static") == 2


def test_predictor_settings_without_effect_are_not_repeated(compare_arguments, run_cli_json):
    grid = "--method is-vit --iterations 0 --degree 0,2 --chunks 14,4 --statistic chunked,percentile --every 8"
    (rows,) = run_cli_json(*compare_arguments, *grid.split(), "--predictor-fit", "paper")["settings"].values()
    assert [row["label"].removesuffix(", paper fit") for row in rows] == [
        *("static", "predicted, degree 0", "predicted", "predicted, from percentile", "predicted, chunks 4")
    ]
