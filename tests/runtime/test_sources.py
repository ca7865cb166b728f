import os
from argparse import Namespace

import pytest
import timm
import torch
from safetensors.torch import save_file

from spq_runtime import ConfigError, ModelFileError, UnsupportedModelError
from spq_runtime.data.inputs import get_input_shape
from spq_runtime.tools.checkpoints.model_factory import open_model


def assert_same_outputs(model, trained):
    assert get_input_shape(model) == get_input_shape(trained)
    images = torch.randn(2, *get_input_shape(trained))
    assert torch.equal(model(images), trained.eval()(images))


def test_model_name_accepts_tag_and_image_size():
    model = open_model("test_vit.r160_in1k", pretrained=False, image_size=32)
    assert get_input_shape(model) == (3, 32, 32) and not model.training


@pytest.mark.parametrize(
    "name, message",
    [
        ("deit_tiny_patch16_244", "did you mean deit_tiny_patch16_224"),
        ("deit_tiny_patch16_224.fb_in1", "did you mean deit_tiny_patch16_224.fb_in1k"),
        ("facebook/dinov2-small", "write hf-hub:facebook/dinov2-small"),
        ("?", "hf-hub:OWNER/NAME"),
    ],
)
def test_misspelled_name_gets_suggestion(name, message):
    with pytest.raises(ModelFileError, match=message):
        open_model(name)


@pytest.mark.parametrize("name", ["test_vit", "hf-hub:timm/test_vit.r160_in1k"])
def test_network_failure_is_one_line(name, monkeypatch):
    def raise_connection_error(*arguments, **keywords):
        raise ConnectionError("unreachable\nand a second line")

    monkeypatch.setattr("timm.models._hub.hf_hub_download", raise_connection_error)
    with pytest.raises(ModelFileError, match=f"^cannot get {name}: unreachable; check .* network.*$"):
        open_model(name)


@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod."])
@pytest.mark.parametrize("suffix, save", [(".safetensors", save_file), (".pth", torch.save)])
def test_classes_channels_and_size_are_inferred_from_weights(tmp_path, prefix, suffix, save):
    trained = timm.create_model("test_vit", num_classes=3, in_chans=1, img_size=48)
    path = tmp_path / f"weights{suffix}"
    save({prefix + key: value for key, value in trained.state_dict().items()}, path)
    assert_same_outputs(open_model("test_vit", path), trained)


@pytest.mark.parametrize(
    "name, arguments",
    [
        ("deit_tiny_distilled_patch16_224", {"depth": 1}),
        ("swin_tiny_patch4_window7_224", {"depths": (1, 1), "num_heads": (1, 2), "embed_dim": 32}),
    ],
)
def test_training_checkpoint_sets_ema_size_and_preprocessing(tmp_path, name, arguments):
    last, ema = (timm.create_model(name, num_classes=3, img_size=(32, 64), **arguments) for _ in range(2))
    args = Namespace(model=name, input_size=[3, 32, 64], mean=[0.1], crop_pct=None, model_kwargs=arguments)
    path = tmp_path / "model_best.pth.tar"
    torch.save({"args": args, "state_dict": last.state_dict(), "state_dict_ema": ema.state_dict()}, path)
    model = open_model(name, path)
    assert_same_outputs(model, ema)
    assert model.pretrained_cfg["mean"] == (0.1, 0.1, 0.1)
    assert model.pretrained_cfg["crop_pct"] == 0.9


def test_training_args_set_pretrained_tag(tmp_path):
    name, path = "vit_tiny_patch16_224", tmp_path / "last.pth.tar"
    args = Namespace(model=f"{name}.augreg_in21k", model_kwargs={"depth": 1})
    torch.save({"args": args, "state_dict": timm.create_model(name, depth=1).state_dict()}, path)
    assert open_model(name, path).pretrained_cfg["tag"] == "augreg_in21k"


def test_checkpoint_cannot_run_code(tmp_path):
    class DirectoryCreatingObject:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"state_dict": {}, "extra": DirectoryCreatingObject()}, tmp_path / "code.pth")
    with pytest.raises(ModelFileError, match="could run code"):
        open_model("test_vit", tmp_path / "code.pth")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("name", ["weights.pth", "weights.safetensors"])
def test_error_names_missing_or_damaged_checkpoint(tmp_path, name):
    with pytest.raises(ModelFileError, match=f"no checkpoint at .*{name}"):
        open_model("test_vit", tmp_path / name)
    (tmp_path / name).write_text("not weights")
    with pytest.raises(ModelFileError, match=f"{name} is damaged"):
        open_model("test_vit", tmp_path / name)


def test_checkpoint_of_different_architecture_is_rejected(tmp_path):
    save_file(timm.create_model("test_vit", depth=1).state_dict(), tmp_path / "shallow.safetensors")
    with pytest.raises(ModelFileError, match="blocks.1.* is absent in the file"):
        open_model("test_vit", tmp_path / "shallow.safetensors")
    with pytest.raises(UnsupportedModelError, match="ResNet"):
        open_model("test_resnet", tmp_path / "shallow.safetensors")


def test_saved_model_rejects_checkpoint(tmp_path):
    with pytest.raises(ConfigError, match="its own weights"):
        open_model("quantized.safetensors", tmp_path / "weights.pth")
