import re

import timm

from spq_runtime.cli import main
from spq_runtime.data.samples import CALIBRATION_PHOTOGRAPHS, PREDICTION_PHOTOGRAPHS, get_photograph_path


def test_demo_prints_float_and_quantized_predictions(run_cli_json, capsys, monkeypatch):
    tiny = timm.create_model("deit_tiny_patch16_224", depth=1, img_size=32).eval()
    tiny.head.bias.data[281] = 20
    monkeypatch.setattr("spq_runtime.tools.checkpoints.model_factory.open_model", lambda name: tiny)

    results = run_cli_json("demo", "--device", "cpu")
    assert [row["quantized"]["label"] for row in results["predictions"]] == ["tabby"] * 3
    assert results["megabytes"] < results["float_megabytes"] / 2

    assert main(["demo"]) == 0
    out = capsys.readouterr().out
    assert out.count("tabby") == 6 and "backend" in out and "a few hundred images" in out


def test_shipped_photographs_are_used_and_credited():
    directory = get_photograph_path(PREDICTION_PHOTOGRAPHS[0]).parent
    credited = re.findall(r"^\| `(\S+)` .* (?:CC0|Public domain) \|$", (directory / "CREDITS.md").read_text(), re.M)
    assert (
        sorted(path.name for path in directory.glob("*.jpg"))
        == credited
        == sorted(CALIBRATION_PHOTOGRAPHS + PREDICTION_PHOTOGRAPHS)
    )
