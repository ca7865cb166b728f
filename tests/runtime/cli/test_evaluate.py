import shutil

import pytest
import torch

import spq_runtime as spq
from spq_runtime.cli import main

MODEL_NAME = "vit_tiny_patch16_224"


@pytest.fixture(scope="module")
def saved_path(tmp_path_factory, pretrained_name, image_directory):
    path = tmp_path_factory.mktemp("saved") / "model.safetensors"
    assert main(["quantize", pretrained_name, "--images", str(image_directory), "-o", str(path)]) == 0
    return path


def test_saved_model_is_scored_against_float_model(run_cli_json, saved_path, image_directory):
    results = run_cli_json("eval", saved_path, "--images", image_directory)
    expected = {"images": 40, "top1": 75, "top5": 100, "agreement": 100, "float_top1": 75}
    assert {key: results[key] for key in expected} == expected
    assert 0 < results["kl"] < 0.005


def test_flat_directory_gives_agreement_without_accuracy(run_cli_json, saved_path, image_directory):
    results = run_cli_json("eval", saved_path, "--images", image_directory / "dog")
    assert (results["images"], results["top1"], results["top5"], results["agreement"]) == (
        10,
        None,
        None,
        100,
    )


def test_ambiguous_labels_are_reported_and_not_scored(capsys, saved_path, image_directory, tmp_path):
    shutil.copytree(image_directory / "dog", tmp_path / "dog")
    assert main(["eval", str(saved_path), "--images", str(tmp_path)]) == 0
    out, err = capsys.readouterr()
    assert "W8A8" in out and "agreement" in out and "top-1" not in out
    assert "give every class a directory" in err


def test_eval_rejects_different_checkpoint(
    run_cli_json, run_cli_expecting_error, checkpoint_paths, image_directory, tmp_path
):
    original, other = checkpoint_paths
    path = tmp_path / "model.safetensors"
    run_cli_json("quantize", MODEL_NAME, "--checkpoint", original, "--images", image_directory, "-o", path)
    assert run_cli_json("eval", path, "--checkpoint", original, "--images", image_directory)["kl"] < 0.005
    assert "not made from" in run_cli_expecting_error("eval", path, "--checkpoint", other, "--images", image_directory)


def test_float_model_is_scored_on_labels_only(run_cli_json, run_cli_expecting_error, checkpoint_paths, image_directory):
    command = ["eval", MODEL_NAME, "--checkpoint", checkpoint_paths[0], "--images"]
    results = run_cli_json(*command, image_directory)
    assert (results["top1"], results["agreement"], results["kl"]) == (75, None, None)
    assert "no class directories" in run_cli_expecting_error(*command, image_directory / "dog")


def test_error_names_missing_model_file(run_cli_expecting_error, image_directory):
    assert "missing.safetensors" in run_cli_expecting_error("eval", "missing.safetensors", "--images", image_directory)


def write_modified_checkpoint(checkpoint, path, drop=(), **arguments):
    """Copy `checkpoint` to `path` with its `args` updated by `arguments`, and without the keys in `drop`."""
    content = torch.load(checkpoint, weights_only=False)
    vars(content["args"]).update(arguments)
    content["state_dict"] = {key: value for key, value in content["state_dict"].items() if key not in drop}
    torch.save(content, path)
    return path


def test_eval_rejects_same_weights_in_different_architecture(
    run_cli_json, run_cli_expecting_error, checkpoint_paths, image_directory, tmp_path
):
    path = tmp_path / "model.safetensors"
    run_cli_json(
        "quantize",
        MODEL_NAME,
        "--checkpoint",
        checkpoint_paths[0],
        "--images",
        image_directory,
        "-o",
        path,
        "--count",
        4,
    )
    for arguments, message in [
        ({"gp": "avg", "model_kwargs": {"depth": 1, "fc_norm": False}}, "pooling 'token'"),
        ({"model_kwargs": {"depth": 1, "act_layer": "quick_gelu"}}, "activation ['gelu']"),
        ({"model": "deit_tiny_patch16_224"}, "was trained as deit_tiny"),
    ]:
        other = write_modified_checkpoint(checkpoint_paths[0], tmp_path / "other.pth", **arguments)
        assert message in run_cli_expecting_error("eval", path, "--checkpoint", other, "--images", image_directory)


def test_class_map_is_required_and_applied(
    run_cli_json, run_cli_expecting_error, checkpoint_paths, image_directory, tmp_path
):
    checkpoint_path = write_modified_checkpoint(checkpoint_paths[0], tmp_path / "mapped.pth", class_map="map.txt")
    command = ["eval", MODEL_NAME, "--checkpoint", checkpoint_path, "--images", image_directory]
    assert "--class-map" in run_cli_expecting_error(*command)
    (tmp_path / "map.txt").write_text("dog\ncat\n")
    assert run_cli_json(*command, "--class-map", tmp_path / "map.txt")["top1"] == 25


def test_backbone_is_scored_on_features(run_cli_json, checkpoint_paths, image_directory, tmp_path):
    backbone = write_modified_checkpoint(
        checkpoint_paths[0], tmp_path / "backbone.pth", drop=("head.weight", "head.bias")
    )
    common = ["--checkpoint", backbone, "--images", image_directory]
    quantize_results = run_cli_json("quantize", MODEL_NAME, *common, "-o", tmp_path / "model")
    eval_results = run_cli_json("eval", tmp_path / "model", *common)
    for results in (quantize_results, eval_results):
        assert (results["kl"], results["agreement"]) == (None, None)
        assert 0 < results["error"] < 0.05 and 0.99 < results["cosine"] < 1 and 0.99 < results["patch_cosine"] < 1
    assert eval_results["neighbour_agreement"] > 75 and eval_results["top1"] is None


def test_flat_directory_is_scored_from_label_file(
    run_cli_json, run_cli_expecting_error, saved_path, image_directory, tmp_path
):
    command = ["eval", saved_path, "--images", image_directory / "dog", "--labels", tmp_path / "labels.csv"]
    (tmp_path / "labels.csv").write_text("".join(f"{30 + i}.png,{int(i < 2)}\n" for i in range(10)))
    assert run_cli_json(*command)["top1"] == 80
    (tmp_path / "labels.csv").write_text("30.png,1\n31.png,2\n" + "".join(f"{i}.png,1\n" for i in range(32, 40)))
    assert "line 2: '2'" in run_cli_expecting_error(*command)


def test_one_based_label_file_is_rejected(run_cli_expecting_error, saved_path, image_directory, tmp_path):
    (tmp_path / "labels.csv").write_text("".join(f"{index}.png,1\n" for index in range(30)))
    (tmp_path / "map.txt").write_text("cat\ndog\n")
    command = ["eval", saved_path, "--images", image_directory / "cat", "--labels", tmp_path / "labels.csv"]
    assert "numbered from 1" in run_cli_expecting_error(*command)
    assert "numbered from 1" in run_cli_expecting_error(*command, "--class-map", tmp_path / "map.txt")


@pytest.mark.parametrize("class_count", [0, 2, 7])
@pytest.mark.parametrize("has_checkpoint", [False, True])
def test_reset_classifier_is_scored_with_saved_head(
    run_cli_json, saved_path, pretrained_name, image_directory, tmp_path, class_count, has_checkpoint
):
    torch.manual_seed(0)
    model = spq.load(saved_path)
    model.reset_classifier(class_count)
    spq.save(model, tmp_path / "model")
    options = ["--checkpoint", pretrained_name.removeprefix("local-dir:") + "/model.safetensors"] * has_checkpoint
    assert 0 < run_cli_json("eval", tmp_path / "model", "--images", image_directory, *options)["error"] < 0.05


def test_unchanged_head_is_not_copied(capsys, saved_path, image_directory):
    assert main(["eval", str(saved_path), "--images", str(image_directory)]) == 0
    assert not capsys.readouterr().err
