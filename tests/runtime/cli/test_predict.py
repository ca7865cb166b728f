import json
import multiprocessing
import os
import shutil
import signal
import time

import numpy as np
import pytest
import torch

import spq_runtime as spq
from spq_runtime.data.image_io import list_image_paths
from spq_runtime.metrics import compute_logits
from spq_runtime.tools import prediction
from spq_runtime.tools.checkpoints.model_factory import open_model
from tests.small_models import make_vit, quantize_with_random_images


def test_written_classes_and_outputs_match_model(run_cli_json, pretrained_name, image_directory, tmp_path):
    paths = list_image_paths(image_directory)
    expected = compute_logits(open_model(pretrained_name), paths, batch_size=16)
    command = ["predict", pretrained_name, "--images", image_directory, "--batch-size", 16]
    assert run_cli_json(*command, "-o", tmp_path / "out.npz", "--workers", 2)["images"] == 40
    with np.load(tmp_path / "out.npz") as saved:
        assert saved["paths"].tolist() == list(map(str, paths))
        np.testing.assert_array_equal(saved["outputs"], expected)
    (tmp_path / "names.txt").write_text("cat\ndog\n")
    run_cli_json(*command, "-o", tmp_path / "out.jsonl", "--top", 1, "--class-map", tmp_path / "names.txt")
    assert [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()] == [
        {"path": str(path), "top": [{"index": 0, "name": "cat", "probability": probability}]}
        for path, probability in zip(paths, expected.softmax(1)[:, 0].tolist(), strict=True)
    ]


def test_backbone_writes_embeddings_but_not_classes(
    run_cli_json, run_cli_expecting_error, pretrained_name, image_directory, tmp_path
):
    command = [
        "predict",
        "--model-kwargs",
        "num_classes=0",
        "img_size=16",
        pretrained_name,
        "--images",
        image_directory,
    ]
    assert ".npz" in run_cli_expecting_error(*command, "-o", tmp_path / "out.jsonl")
    run_cli_json(*command, "-o", tmp_path / "out.npz")
    assert np.load(tmp_path / "out.npz")["outputs"].shape == (40, 192)
    assert "KEY=VALUE" in run_cli_expecting_error(*command, "-o", tmp_path / "other.npz", "--model-kwargs", "depth")
    assert "random" in run_cli_expecting_error(
        *command, "-o", tmp_path / "other.npz", "--model-kwargs", "num_classes=7"
    )


@pytest.mark.parametrize("workers", [0, 2])
def test_unreadable_image_is_reported_or_skipped(
    run_cli_json, run_cli_expecting_error, pretrained_name, image_directory, tmp_path, workers
):
    directory, output = shutil.copytree(image_directory / "dog", tmp_path / "dog"), tmp_path / "out.npz"
    for name in ("32.png", "33.png", "36.png"):  # one whole batch, and half of another
        (directory / name).write_text("not an image")
    command = ["predict", pretrained_name, "--images", directory, "-o", output, "--batch-size", 2, "--workers", workers]
    assert run_cli_expecting_error(*command).startswith(f"spq: cannot read the image {directory / '32.png'}")
    assert list(tmp_path.iterdir()) == [directory]
    assert run_cli_json(*command, "--skip-unreadable")["skipped"] == 3
    readable_paths = [directory / f"{number}.png" for number in (30, 31, 34, 35, 37, 38, 39)]
    assert np.load(output)["paths"].tolist() == list(map(str, readable_paths))
    torch.testing.assert_close(
        torch.tensor(np.load(output)["outputs"]), compute_logits(open_model(pretrained_name), readable_paths)
    )


@pytest.mark.parametrize("name, signal_number", [("out.jsonl", signal.SIGINT), ("out.npz", signal.SIGTERM)])
def test_interrupted_run_keeps_existing_file(
    run_cli_expecting_error, pretrained_name, image_directory, tmp_path, monkeypatch, name, signal_number
):
    def interrupt_after_first_batch(results):
        yield next(results)
        os.kill(os.getpid(), signal_number)
        yield from results

    (tmp_path / name).write_text("earlier")
    command = ["predict", pretrained_name, "--images", image_directory, "-o", tmp_path / name, "--batch-size", 4]
    assert "--overwrite" in run_cli_expecting_error(*command)
    monkeypatch.setattr(prediction, "copy_to_host", interrupt_after_first_batch)
    assert "interrupted" in run_cli_expecting_error(*command, "--overwrite")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_output_suffix_is_checked_before_model_is_opened(run_cli_expecting_error, image_directory):
    assert ".jsonl" in run_cli_expecting_error("predict", "no_such_model", "--images", image_directory, "-o", "out.csv")


@pytest.mark.parametrize("name", ["out.jsonl", "out.npz"])
def test_file_that_appears_during_run_is_kept(
    run_cli_expecting_error, pretrained_name, image_directory, tmp_path, monkeypatch, name
):
    monkeypatch.setattr(prediction, "copy_to_host", lambda results: (tmp_path / name).write_text("other") and results)
    message = run_cli_expecting_error("predict", pretrained_name, "--images", image_directory, "-o", tmp_path / name)
    (kept_path,) = set(tmp_path.iterdir()) - {tmp_path / name}
    assert (tmp_path / name).read_text() == "other" and str(kept_path) in message
    assert len(np.load(kept_path)["paths"] if name == "out.npz" else kept_path.read_text().splitlines()) == 40


def test_symlink_loop_is_skipped(run_cli_json, run_cli_expecting_error, pretrained_name, image_directory, tmp_path):
    directory = shutil.copytree(image_directory / "dog", tmp_path / "dog")
    for name in ("loop.png", "loop"):
        (directory / name).symlink_to(name)
    command = ["predict", pretrained_name, "--images", directory, "-o", tmp_path / "out.npz"]
    assert "loop.png" in run_cli_expecting_error(*command)
    results = run_cli_json(*command, "--skip-unreadable")
    assert (results["images"], results["skipped"]) == (10, 1)


def test_killed_worker_is_reported(run_cli_expecting_error, pretrained_name, image_directory, tmp_path, monkeypatch):
    other_children = set(multiprocessing.active_children())

    def kill_worker_after_first_batch(results):
        yield next(results)
        (set(multiprocessing.active_children()) - other_children).pop().kill()
        time.sleep(10)  # DataLoader's SIGCHLD handler raises here, outside the loader

    monkeypatch.setattr(prediction, "copy_to_host", kill_worker_after_first_batch)
    command = ["predict", pretrained_name, "--images", image_directory, "-o", tmp_path / "out.npz", "--batch-size", 2]
    assert "lower --workers" in run_cli_expecting_error(*command, "--workers", 2)
    assert not list(tmp_path.iterdir())


def test_image_size_applies_to_saved_model(run_cli_json, run_cli_expecting_error, image_directory, tmp_path):
    torch.manual_seed(0)
    model = quantize_with_random_images(make_vit(depth=1, dynamic_img_size=True))
    spq.save(model, tmp_path / "model")
    command = ["predict", tmp_path / "model", "--images", image_directory, "-o", tmp_path / "out.npz", "--image-size"]
    assert "8x8 patches" in run_cli_expecting_error(*command, 44)
    assert "HEIGHTxWIDTH" in run_cli_expecting_error(*command, "0x8")
    run_cli_json(*command, "16x40")
    images = torch.stack([*map(spq.Preprocessor(model, (16, 40)), list_image_paths(image_directory))])
    torch.testing.assert_close(torch.tensor(np.load(tmp_path / "out.npz")["outputs"]), model(images))
