import json
from argparse import Namespace

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file

from spq_runtime.cli import main

MODEL_NAME = "vit_tiny_patch16_224"
TINY_MODEL_KWARGS = {"depth": 1, "img_size": 32, "num_classes": 2}


@pytest.fixture
def run_cli_json(capsys):
    """Run a command that must succeed, and return what it prints as JSON."""

    def run(*arguments):
        assert main([*map(str, arguments), "--json"]) == 0, capsys.readouterr().err
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def run_cli_expecting_error(capsys):
    """Run a command that must fail with one line, and return the line."""

    def run(*arguments):
        assert main(list(map(str, arguments))) != 0
        out, err = capsys.readouterr()
        assert not out and len(err.splitlines()) == 1
        return err

    return run


@pytest.fixture(scope="session")
def image_directory(tmp_path_factory):
    """A directory with 30 images of class 0 and 10 of class 1."""
    directory, random = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    for index, label in enumerate(["cat"] * 30 + ["dog"] * 10):
        (directory / label).mkdir(exist_ok=True)
        Image.fromarray(random.integers(0, 256, (8, 8, 3), np.uint8)).save(directory / label / f"{index}.png")
    return directory


def make_class_zero_model(seed):
    torch.manual_seed(seed)
    model = timm.create_model(MODEL_NAME, **TINY_MODEL_KWARGS)
    model.head.bias.data[0] = 3
    return model


@pytest.fixture(scope="session")
def checkpoint_paths(tmp_path_factory):
    """Two checkpoints of one architecture with different weights, in the format of timm's training script."""
    paths = [tmp_path_factory.mktemp("run") / "model_best.pth.tar" for _ in range(2)]
    args = Namespace(model=MODEL_NAME, img_size=32, model_kwargs={"depth": 1})
    for seed, path in enumerate(paths):
        torch.save({"args": args, "state_dict": make_class_zero_model(seed).state_dict()}, path)
    return paths


@pytest.fixture(scope="session")
def pretrained_name(tmp_path_factory):
    """The name of a model that timm loads as pretrained, with no network."""
    directory, model = tmp_path_factory.mktemp("pretrained"), make_class_zero_model(2)
    save_file(model.state_dict(), directory / "model.safetensors")
    config = {"architecture": MODEL_NAME, "num_classes": 2, "model_args": TINY_MODEL_KWARGS}
    config["pretrained_cfg"] = {"first_conv": "patch_embed.proj", "classifier": "head"}
    (directory / "config.json").write_text(json.dumps(config))
    return f"local-dir:{directory}"
