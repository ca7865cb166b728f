import json

import pytest
import torch
from PIL import Image

import spq_runtime as spq
from spq_runtime.cli import main
from tests.small_models import make_vit, quantize_with_random_images


@pytest.fixture
def saved_model(tmp_path):
    model = quantize_with_random_images(make_vit(), activation_bits=5)
    spq.save(model, tmp_path / "model")
    return model, str(tmp_path / "model")


def test_inspect_lists_every_site(saved_model, capsys):
    assert main(["inspect", saved_model[1], "--json"]) == 0
    sites = json.loads(capsys.readouterr().out)["sites"]
    assert len(sites) == 16 and {(site["site"], site["bits"]) for site in sites} >= {("hidden", 5), ("q", 8)}
    assert sites[0]["polynomial"] == saved_model[0].blocks[0].sites["attn_in"].coefficients.tolist()


def test_inspect_analyzes_scales_on_images(saved_model, tmp_path, capsys):
    (tmp_path / "images").mkdir()
    for index in range(16):
        Image.fromarray(torch.randint(16 * index + 8, (32, 32, 3)).byte().numpy()).save(
            tmp_path / "images" / f"{index}.png"
        )
    arguments = ["inspect", saved_model[1], "--images", str(tmp_path / "images")]
    assert main([*arguments, "--json", "--plot", str(tmp_path / "plot.png")]) == 0
    error_fractions = {
        (site["layer"], site["site"]): site.get("error_share", 0)
        for site in json.loads(capsys.readouterr().out)["sites"]
    }
    assert (
        sum(error_fractions.values()) == pytest.approx(1)
        and error_fractions[0, "attn_in"] > 10 * error_fractions[0, "q"]
    )  # 5 bits against 8
    assert Image.open(tmp_path / "plot.png").size == (1400, 800)
    assert main(arguments) == 0 and "R²" in capsys.readouterr().out


def test_plot_requires_images(saved_model, capsys):
    assert main(["inspect", saved_model[1], "--plot", "plot.png"]) == 1 and "--images" in capsys.readouterr().err


def test_inspect_lists_high_precision_layers(pretrained_name, image_directory, run_cli_json, capsys, tmp_path):
    path = tmp_path / "mixed"
    run_cli_json(
        "quantize", pretrained_name, "--images", image_directory, "-o", path, "--bits", "w4a4", "--high-precision", 0.45
    )
    results = run_cli_json("inspect", path)
    w8_sites = [site for site in results["sites"] if site.get("weight_bits") == 8]
    assert results["high_precision"]["linears"] == [f"0.{site['linear']}" for site in w8_sites]
    assert 0.3 < results["high_precision"]["share"] <= 0.45 and all(site["bits"] == 8 for site in w8_sites)
    assert main(["inspect", str(path)]) == 0 and f"0.{w8_sites[0]['linear']}" in capsys.readouterr().out


def test_inspect_analyzes_a_float_model(pretrained_name, image_directory, run_cli_json, capsys, tmp_path):
    arguments = ["inspect", pretrained_name, "--images", str(image_directory), "--bits", "w4a4"]
    results = run_cli_json(*arguments, "--plot", tmp_path / "plot.png")
    (summary,) = results["summary"]
    assert summary["sites"] == 7 and summary["max_r2"] == max(site["r2"] for site in results["sites"])
    assert summary["error_share"] == pytest.approx(1) and (tmp_path / "plot.png").exists()
    assert main(arguments) == 0 and len(capsys.readouterr().out.splitlines()) == 5


def test_float_model_requires_images(pretrained_name, run_cli_expecting_error):
    assert "--images" in run_cli_expecting_error("inspect", pretrained_name)


def test_predicted_scales_are_counted(saved_model, run_cli_json, capsys):
    model, path = saved_model
    for block in model.blocks:
        for site in block.sites.values():
            site.coefficients[1:] = 0
    model.blocks[1].sites["q"].coefficients[2] = 1e-3
    spq.save(model, path)
    assert run_cli_json("inspect", path)["predicted_sites"] == 1
    assert main(["inspect", path]) == 0 and "1 of 16 scales vary" in capsys.readouterr().out
