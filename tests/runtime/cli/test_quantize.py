import shutil
from unittest import mock

import pytest
import torch

import spq_runtime as spq
from spq_runtime import quantization
from spq_runtime.calibration import pipeline
from spq_runtime.cli import main
from tests.small_models import make_vit, quantize_with_random_images


def test_options_are_stored_in_saved_model(run_cli_json, pretrained_name, image_directory, tmp_path):
    output = tmp_path / "model.safetensors"
    options = "--bits W4A6 --attention-bits 7 --scales static --degree 1 --chunks 2 --seed 3 --count 12"
    results = run_cli_json("quantize", pretrained_name, "--images", image_directory, "-o", output, *options.split())
    config = spq.Config(4, 6, 7, scales="static", degree=1, chunks=2, seed=3, images=12)
    assert spq.load(output).quantization == config
    assert results["quantization"] == config.describe()
    assert results["images"] + results["held_back"] == 12
    assert list(tmp_path.iterdir()) == [output]


@pytest.mark.parametrize(
    "options, message",
    [
        ("--bits 4", "w8a8"),
        ("--bits w9a8", "from 2 to 8"),
        ("--method qdorp", "qdrop"),
        ("--schedule long", "short, paper"),
        ("--count 1", "from 2"),
        ("-o missing/model.safetensors", "cannot write"),
        ("-o .", "is a directory"),
        ("--checkpoint model.safetensors", "overwrite the checkpoint"),
        ("--images missing", "cannot list missing"),
    ],
)
def test_invalid_options_are_rejected_before_model_is_opened(
    run_cli_expecting_error, image_directory, tmp_path, monkeypatch, options, message
):
    monkeypatch.chdir(tmp_path)
    command = ["quantize", "no_such_model", "--images", image_directory, "-o", "model.safetensors"]
    assert message in run_cli_expecting_error(*command, *options.split())


def test_checkpoint_path_as_model_suggests_checkpoint_option(
    run_cli_expecting_error, checkpoint_paths, image_directory, tmp_path
):
    assert "--checkpoint" in run_cli_expecting_error(
        "quantize", checkpoint_paths[0], "--images", image_directory, "-o", tmp_path / "out"
    )


def test_overwriting_float_weights_requires_overwrite(
    run_cli_expecting_error, run_cli_json, pretrained_name, image_directory, tmp_path
):
    directory = shutil.copytree(pretrained_name.removeprefix("local-dir:"), tmp_path / "my_model")
    weights = directory / "model.safetensors"
    before, command = (
        weights.read_bytes(),
        ["quantize", f"local-dir:{directory}", "--images", image_directory, "-o", weights],
    )
    assert "--overwrite" in run_cli_expecting_error(*command) and weights.read_bytes() == before
    results = run_cli_json(*command, "--overwrite")
    assert 0 < results["error"] < 0.05 and results["cosine"] == spq.load(weights).record.cosine > 0.99


def test_report_escapes_control_characters(capsys, pretrained_name, image_directory, tmp_path):
    assert (
        main(
            [
                "quantize",
                pretrained_name,
                "--images",
                str(image_directory),
                "-o",
                str(tmp_path / "a\x1b[2J"),
                "--count",
                "2",
            ]
        )
        == 0
    )
    assert "a\\x1b[2J" in capsys.readouterr().out


def test_device_option_selects_calibration_device(
    run_cli_json, pretrained_name, image_directory, tmp_path, monkeypatch
):
    monkeypatch.setattr(quantization, "backend", lambda device: "triton")  # as if there were a usable GPU
    with mock.patch.object(pipeline, "prepare_fake_quant_model", wraps=pipeline.prepare_fake_quant_model) as simulate:
        run_cli_json(
            "quantize",
            pretrained_name,
            "--images",
            image_directory,
            "-o",
            tmp_path / "out",
            "--count",
            2,
            "--device",
            "cpu",
        )
    assert simulate.call_args.args[-1].type == "cpu"


def test_overwriting_container_requires_overwrite(
    run_cli_expecting_error, run_cli_json, pretrained_name, image_directory, tmp_path
):
    path, backbone = tmp_path / "model", quantize_with_random_images(make_vit(depth=1))
    spq.save(torch.nn.Sequential(backbone, torch.nn.Linear(10, 2)), path)
    contents, command = path.read_bytes(), ["quantize", pretrained_name, "--images", image_directory, "-o", path]
    assert "--overwrite" in run_cli_expecting_error(*command) and path.read_bytes() == contents
    run_cli_json(*command, "--count", 2, "--overwrite")
    assert spq.load(path).num_classes == 2
