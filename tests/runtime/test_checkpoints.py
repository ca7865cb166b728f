"""Loading checkpoints in the layouts that training code saves."""

import copy
import pickle
import re
from argparse import Namespace
from collections import defaultdict
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest
import timm
import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from spq_runtime import ConfigError, DataError, ModelFileError
from spq_runtime.data.inputs import get_input_shape
from spq_runtime.tools.checkpoints.model_factory import open_model
from spq_runtime.tools.checkpoints.reader import read_checkpoint
from tests.small_models import SWIN_OPTIONS, make_swin, make_vit

MODEL_NAME = "vit_tiny_patch16_224"
MODEL_KWARGS = {"patch_size": 8, "embed_dim": 48, "depth": 2}  # the image size and class count must be inferred
pytestmark = pytest.mark.usefixtures("no_gradients")


class ConfigDict(dict):
    """A dict subclass, like the configs of yacs and Lightning."""


class FileCreatingObject:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.fixture
def save_and_open(tmp_path):
    def run(
        content, name=MODEL_NAME, key=None, image_size=None, model_kwargs=MODEL_KWARGS, save_options=None, **arguments
    ):
        torch.save(content, tmp_path / "last.pth", **save_options or {})
        return open_model(name, tmp_path / "last.pth", True, image_size, model_kwargs | arguments, key)

    return run


def prefix_state_dict(prefix, model):
    return {prefix + key: tensor for key, tensor in model.state_dict().items()}


def make_timm_args(**options):
    return Namespace(**{"model": MODEL_NAME, "gp": None, "mean": None, "interpolation": "", "class_map": ""} | options)


def assert_same_outputs(model, trained):
    images = torch.randn(2, *get_input_shape(trained))
    assert torch.equal(model(images), trained(images))


LAYOUTS = {
    "tutorial": lambda m: {"model_state_dict": m.state_dict(), "loss": np.float32(1), "output_directory": Path("runs")},
    "lightning": lambda m: {
        "state_dict": prefix_state_dict("model.", m) | {"loss.weight": torch.ones(3)},
        "hp": ConfigDict(a=1),
    },
    "deep": lambda m: [
        {"run": ConfigDict(net=prefix_state_dict("module.a.b.", m))},
        np.arange(3),
        defaultdict(list, a=[1]),
    ],
    "open_clip": lambda m: prefix_state_dict("visual.trunk.", m) | {"text.proj": torch.ones(4, 4)},
    "mask": lambda m: m.state_dict() | {"mask_token": torch.ones(1, 1, 48), "decoder_norm.bias": torch.ones(4)},
    "copies": lambda m: {"best": m.state_dict(), "last": m.state_dict()},
}


LEGACY_FORMAT = {"_use_new_zipfile_serialization": False}
parametrize_formats = pytest.mark.parametrize("save_options", [{}, LEGACY_FORMAT], ids=["zip", "legacy"])


@parametrize_formats
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_weights_are_found_at_any_depth_and_prefix(save_and_open, layout, save_options):
    trained = make_vit()
    assert_same_outputs(save_and_open(layout(trained), save_options=save_options), trained)


def test_legacy_format_keeps_dtypes_views_and_empty_tensors(tmp_path):
    base = torch.arange(12.0).view(3, 4)
    dtypes = torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.uint8, torch.bool
    expected = {str(dtype): base.to(dtype) for dtype in dtypes} | {"view": base.T[1:], "base": base}
    expected |= {"empty": torch.empty(0), "parameter": torch.nn.Parameter(base + 1)}
    torch.save(expected, tmp_path / "legacy.pth", **LEGACY_FORMAT)
    torch.testing.assert_close(read_checkpoint(tmp_path / "legacy.pth"), expected, rtol=0, atol=0)


@pytest.mark.parametrize("length", [20, 200, -1, -4000, -4004])
def test_truncated_legacy_checkpoint_is_reported_as_damaged(tmp_path, length):
    torch.save({"weight": torch.ones(1000)}, path := tmp_path / "legacy.pth", **LEGACY_FORMAT)
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(ModelFileError, match="damaged, truncated"):
        read_checkpoint(path)


def test_unused_tensors_are_reported(save_and_open, capsys):
    trained = make_vit(num_classes=0)
    assert_same_outputs(
        save_and_open(prefix_state_dict("backbone.", trained) | {"head.weight": torch.ones(3, 48)}), trained
    )
    assert "also holds head.weight; ignored" in capsys.readouterr().err


def test_foreign_head_is_dropped_only_with_zero_classes(save_and_open):
    trained = make_vit(num_classes=0)
    content = trained.state_dict() | {"head.1.weight": torch.ones(3, 48)}
    with pytest.raises(ModelFileError, match="head.1.weight .* num_classes=0"):
        save_and_open(content)
    assert_same_outputs(save_and_open(content, num_classes=0), trained)


@pytest.mark.parametrize(
    "script, pool, crop_pct",
    [({"train_interpolation": "bicubic"}, "token", 1.0), ({"blr": 1e-3, "global_pool": True}, "avg", 0.875)],
)
def test_deit_and_mae_args_set_pooling_and_preprocessing(save_and_open, script, pool, crop_pct):
    trained = make_vit(global_pool=pool)
    args = Namespace(model="vit_tiny_patch16", input_size=32, output_dir=Path("out"), **script)
    model = save_and_open({"model": trained.state_dict(), "model_ema": None, "args": args})
    assert_same_outputs(model, trained)
    assert (model.pretrained_cfg["mean"], model.pretrained_cfg["crop_pct"]) == (IMAGENET_DEFAULT_MEAN, crop_pct)


def test_fork_without_imagenet_statistics_keeps_statistics_of_tag(save_and_open):
    name = "vit_base_patch16_clip_224"
    args = Namespace(input_size=32, train_interpolation="bicubic", imagenet_default_mean_and_std=False)
    model = save_and_open({"model": make_vit(name).state_dict(), "args": args}, name)
    assert model.pretrained_cfg["mean"] == timm.data.OPENAI_CLIP_MEAN


@pytest.mark.parametrize("convert", [lambda args: args, vars], ids=["namespace", "dict"])
def test_timm_args_are_read_from_namespace_or_dict(save_and_open, convert):
    trained = make_vit(global_pool="max")
    args = make_timm_args(gp="max", mean=[0.1], std=[0.2, 0.3, 0.4], crop_pct=0.7, interpolation="nearest")
    model = save_and_open({"state_dict": trained.state_dict(), "args": convert(args)})
    assert_same_outputs(model, trained)
    expected = {"mean": (0.1,) * 3, "std": (0.2, 0.3, 0.4), "crop_pct": 0.7, "interpolation": "nearest"}
    assert {name: model.pretrained_cfg[name] for name in expected} == expected


@pytest.mark.parametrize(
    "options",
    [
        {"mean": 0, "std": 0.05},
        {"model": MODEL_NAME, "mean": 0.0, "std": 0.05, "interpolation": "cubic", "crop_pct": 0.3, "class_map": "a"},
        {"input_size": 784, "img_size": 256, "gp": 10.0, "std": "wide"},
        {"mean": [0.5, 0.5, 0.5]},
    ],
)
def test_args_of_other_scripts_are_not_read(save_and_open, options):
    weights = make_vit().state_dict()
    model = save_and_open({"model": weights, "args": Namespace(**options)})
    assert model.pretrained_cfg == save_and_open(weights).pretrained_cfg


def test_conflicting_statistics_of_other_script_require_overlay(save_and_open):
    overlay = {"mean": IMAGENET_DEFAULT_MEAN, "std": IMAGENET_DEFAULT_STD}
    content = {"model": make_vit().state_dict(), "args": Namespace(**overlay)}
    with pytest.raises(ModelFileError, match=r"args.mean=\(0.485, .* pretrained_cfg_overlay"):
        save_and_open(content)
    assert save_and_open(content, pretrained_cfg_overlay=overlay).pretrained_cfg["std"] == IMAGENET_DEFAULT_STD


def test_conflicting_swin_size_of_other_script_requires_image_size(save_and_open):
    trained, name = make_swin(), "swin_tiny_patch4_window7_224"
    content = {"model": trained.state_dict(), "args": Namespace(img_size=32)}
    model_kwargs = {key: value for key, value in SWIN_OPTIONS.items() if key != "img_size"}
    with pytest.raises(ModelFileError, match="args.img_size=32.* --image-size"):
        save_and_open(content, name, model_kwargs=model_kwargs)
    assert_same_outputs(save_and_open(content, name, image_size=32, model_kwargs=model_kwargs), trained)


@pytest.mark.parametrize(
    "name, value",
    [
        ("interpolation", "cubic"),
        ("crop_mode", "centre"),
        ("crop_pct", -1),
        ("std", [0.0]),
        ("std", "wide"),
        ("mean", 0.5),
    ],
)
def test_invalid_preprocessing_is_rejected(save_and_open, name, value):
    weights, overlay = make_vit().state_dict(), {"pretrained_cfg_overlay": {name: value}}
    with pytest.raises(DataError, match=f"{name}="):
        save_and_open({"state_dict": weights, "args": make_timm_args(**{name: value})})
    with pytest.raises(DataError, match=f"{name}="):
        open_model(MODEL_NAME, pretrained=False, model_kwargs=MODEL_KWARGS | overlay)


def test_overlay_replaces_invalid_training_option(save_and_open):
    content = {"state_dict": make_vit().state_dict(), "args": make_timm_args(interpolation="cubic")}
    model = save_and_open(content, pretrained_cfg_overlay={"interpolation": "box"})
    assert model.pretrained_cfg["interpolation"] == "box"


@pytest.mark.parametrize("pool", ["avg", "max", "avgmax"])
def test_bare_weights_with_fc_norm_require_global_pool(save_and_open, pool):
    trained = make_vit(global_pool=pool)
    with pytest.raises(ModelFileError, match="--model-kwargs global_pool="):
        save_and_open(trained.state_dict())
    assert_same_outputs(save_and_open(trained.state_dict(), global_pool=pool), trained)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_weights_load_as_float32(save_and_open, dtype):
    trained = make_vit().to(dtype)
    assert_same_outputs(save_and_open(trained.state_dict()), trained.float())


def test_zeroed_bytes_fail_crc(tmp_path):
    torch.save({"weight": torch.ones(10_000)}, path := tmp_path / "modèle.pth")
    assert read_checkpoint(path)["weight"].sum() == 10_000
    content = bytearray(path.read_bytes())
    content[10_000:30_000] = bytes(20_000)
    path.write_bytes(content)
    with pytest.raises(ModelFileError, match="is damaged.*CRC"):
        read_checkpoint(path)


def test_checkpoint_saved_without_crc_is_read(tmp_path):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save({"weight": torch.ones(100)}, tmp_path / "last.pth")
    assert read_checkpoint(tmp_path / "last.pth")["weight"].sum() == 100


@pytest.mark.parametrize("shares_backbone", [False, True])
def test_teacher_does_not_replace_model_with_sequential_head(save_and_open, shares_backbone):
    teacher = make_vit()
    student = copy.deepcopy(teacher) if shares_backbone else make_vit()
    student.head = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(48, 3))
    content = {"model": student.state_dict(), "teacher": teacher.state_dict()}
    with pytest.raises(ModelFileError, match="model, teacher; .* --checkpoint-key"):
        save_and_open(content)
    assert_same_outputs(save_and_open(content, key="teacher"), teacher)


@pytest.mark.parametrize("options", [{"depth": 1}, {"global_pool": "max"}, {"patch_size": 4}, {}])
@pytest.mark.parametrize("other_key", ["teacher", "state_dict"])
def test_two_state_dicts_of_same_width_require_key(save_and_open, options, other_key):
    with pytest.raises(ModelFileError, match=f"model, {other_key}; .* --checkpoint-key"):
        save_and_open({"model": make_vit(**options).state_dict(), other_key: make_vit().state_dict()})


def test_teacher_of_different_width_is_ignored(save_and_open):
    student = make_vit()
    content = {"student": student.state_dict(), "teacher": make_vit(embed_dim=96).state_dict()}
    assert_same_outputs(save_and_open(content), student)


@pytest.mark.parametrize("in_features", [48, 10], ids=["on_features", "on_logits"])
def test_second_head_outside_prefix_requires_key(save_and_open, in_features):
    backbone = make_vit()
    content = prefix_state_dict("backbone.", backbone) | {"classifier.weight": torch.ones(3, in_features)}
    with pytest.raises(ModelFileError, match="classifier.weight.* --checkpoint-key backbone"):
        save_and_open(content)
    assert_same_outputs(save_and_open(content, key="backbone"), backbone)
    assert save_and_open(content, num_classes=0).num_classes == 0


def test_ema_under_sibling_prefix_is_selected(save_and_open):
    last, ema = make_vit(), make_vit()
    assert_same_outputs(save_and_open(prefix_state_dict("model.", last) | prefix_state_dict("model_ema.", ema)), ema)


def test_dynamic_size_model_uses_training_image_size(save_and_open):
    trained, images = make_vit(dynamic_img_size=True), torch.randn(2, 3, 48, 48)
    args = make_timm_args(img_size=48, model_kwargs={"dynamic_img_size": True})
    model = save_and_open({"state_dict": trained.state_dict(), "args": args})
    assert model.pretrained_cfg["input_size"] == (3, 48, 48)
    torch.testing.assert_close(model(images), trained(images))


def test_position_embedding_is_resized_from_training_grid(save_and_open):
    trained = make_vit(img_size=(16, 64))
    model = save_and_open(
        {"state_dict": trained.state_dict(), "args": make_timm_args(input_size=[3, 16, 64])}, image_size=32
    )
    trained.set_input_size(img_size=(32, 32))
    assert_same_outputs(model, trained)


def test_microsoft_swin_keys_are_converted(save_and_open):
    trained = make_swin()
    weights = {
        key.replace("layers.1.downsample", "layers.0.downsample").replace("head.fc", "head"): tensor
        for key, tensor in trained.state_dict().items()
    }
    weights["layers.0.blocks.1.attn_mask"] = torch.zeros(4, 16, 16)
    content, name = {"model": weights, "config": ConfigDict(MODEL=ConfigDict())}, "swin_tiny_patch4_window7_224"
    assert_same_outputs(save_and_open(content, name, model_kwargs=SWIN_OPTIONS), trained)
    with pytest.raises(ModelFileError, match=r"relative_position_bias_table is \[49, 1\]"):
        save_and_open(content, name, model_kwargs=SWIN_OPTIONS, window_size=2)


def test_deit3_layer_scale_keys_are_converted(save_and_open):
    trained = make_vit("deit3_small_patch16_224")
    weights = {re.sub(r"ls(\d)\.gamma", r"gamma_\1", key): tensor for key, tensor in trained.state_dict().items()}
    assert_same_outputs(save_and_open({"model": weights}, "deit3_small_patch16_224", num_heads=3), trained)


def test_checkpoint_key_selects_among_state_dicts(save_and_open):
    student, teacher = make_vit(), make_vit()
    content = {
        "student": prefix_state_dict("module.backbone.", student),
        "teacher": prefix_state_dict("backbone.", teacher),
    }
    with pytest.raises(ModelFileError, match="student.module.backbone, teacher.backbone; .* --checkpoint-key"):
        save_and_open(content)
    with pytest.raises(ModelFileError, match="no weights under teach; .*teacher"):
        save_and_open(content, key="teach")
    assert_same_outputs(save_and_open(content, key="teacher"), teacher)
    assert_same_outputs(save_and_open(content, key="student"), student)


def test_ema_weights_are_preferred_unless_key_is_set(save_and_open, capsys):
    last, ema = make_vit(), make_vit()
    content = {"model": last.state_dict(), "model_ema": ema.state_dict()}
    assert_same_outputs(save_and_open(content), ema)
    assert "using model_ema" in capsys.readouterr().err
    assert_same_outputs(save_and_open(content, key="model"), last)


@parametrize_formats
def test_pickled_object_is_never_constructed(save_and_open, tmp_path, save_options):
    trained = make_vit()
    assert_same_outputs(
        save_and_open(
            {"model": trained.state_dict(), "extra": FileCreatingObject(tmp_path / "ran")}, save_options=save_options
        ),
        trained,
    )
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "content, message",
    [
        (lambda: make_vit(), "whole pickled model"),
        (lambda: {"epoch": 3}, "holds no state dict"),
        (lambda: make_vit(patch_size=4).state_dict(), r"patch_embed.proj.weight is \[48, 3, 4, 4\]"),
        (lambda: make_vit(init_values=1.0).state_dict(), "ls1.gamma .* absent in the model"),
        (lambda: make_vit().state_dict() | {"pre_logits.fc.bias": torch.ones(48)}, "pre_logits"),
        (
            lambda: {"model": make_vit().state_dict(), "args": make_timm_args(img_size=48)},
            r"pos_embed is \[1, 17, 48\]",
        ),
        (lambda: timm.create_model("test_resnet").state_dict(), "names like conv1.0.weight"),
    ],
)
def test_error_names_reason_for_rejection(save_and_open, content, message):
    with pytest.raises(ModelFileError, match=message):
        save_and_open(content())


@parametrize_formats
def test_unsupported_pickle_protocol_is_reported(save_and_open, save_options):
    with pytest.raises(ModelFileError, match="pickle protocol"):
        save_and_open(make_vit().state_dict(), save_options=save_options | {"pickle_protocol": 4})


def test_torchscript_archive_is_rejected(tmp_path):
    """PyTorch no longer writes such an archive, but recognizes one by its constants.pkl."""
    torch.save({}, tmp_path / "clip.pt")
    with ZipFile(tmp_path / "clip.pt", "a") as archive:
        archive.writestr("clip/constants.pkl", pickle.dumps(()))
    with pytest.raises(ModelFileError, match="TorchScript"):
        open_model(MODEL_NAME, tmp_path / "clip.pt")


def test_error_names_invalid_model_kwargs(save_and_open):
    with pytest.raises(ModelFileError, match="unexpected keyword argument 'dept'"):
        save_and_open(make_vit().state_dict(), dept=2)
    with pytest.raises(ConfigError, match="cannot set checkpoint_path"):
        save_and_open({}, checkpoint_path="other.pth")


def test_hybrid_model_arguments_are_inferred(save_and_open):
    trained = timm.create_model("vit_tiny_r_s16_p8_224", img_size=64, num_classes=3).eval()
    assert_same_outputs(save_and_open(trained.state_dict(), name="vit_tiny_r_s16_p8_224", model_kwargs={}), trained)


def test_prefix_that_timm_filter_strips_is_not_second_state_dict(save_and_open):
    trained = make_vit(num_classes=0)
    content = prefix_state_dict("visual.trunk.", trained) | {"visual.head.proj.weight": torch.ones(4, 48)}
    assert_same_outputs(save_and_open(content), trained)
