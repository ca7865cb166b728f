"""Backbones inside a larger model: quantizing, training, saving and loading it."""

import itertools
import subprocess
import sys
from copy import deepcopy
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import TensorDataset

import spq_runtime as spq
from spq_runtime.calibration.methods import fast
from spq_runtime.data.samples import CALIBRATION_PHOTOGRAPHS, get_photograph_path
from spq_runtime.models.base import QuantizedModel
from tests.small_models import compute_relative_error, make_swin, make_vit, quantize_with_random_images


def make_small_vit(**options):
    return make_vit(**{"depth": 1, "img_size": 16} | options)


class MultiBackboneModel(nn.Module):
    """A model with its own preprocessing, two backbones with different inputs, an alias of one, and a head."""

    def __init__(self, class_count=3, **options):
        super().__init__()
        self.stem = nn.BatchNorm2d(3).requires_grad_(False)
        self.trunk = self.alias = make_small_vit(num_classes=0, **options)
        self.pyramid = make_swin(img_size=16, window_size=2, depths=(1, 1), features_only=True, out_indices=(0, 1))
        self.head, self.calls = nn.Linear(48 + 32, class_count), nn.Buffer(torch.zeros((), dtype=torch.int64))

    def forward(self, pixels, labels=None):
        self.calls.add_(1)
        x = self.stem(pixels) / 50 - 2
        tokens, maps = self.trunk.forward_features(x), self.pyramid(-3 * x)
        return self.head(torch.cat([self.trunk.forward_head(tokens), maps[-1].mean((1, 2))], 1))


class BackboneWrapper(nn.Module):
    def __init__(self, function, backbone=None):
        super().__init__()
        self.function, self.trunk = function, backbone or make_small_vit()

    def forward(self, pixel_values, gain=1, **_):
        return self.function(self.trunk, pixel_values * gain)


def make_pixels(count=12):
    return 100 + 50 * torch.randn(count, 3, 16, 16) * (0.3 + torch.rand(count, 1, 1, 1))


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_fails_without_changes(net, error_type, message, action):
    """Assert that `action` raises `error_type` and leaves `net` unchanged."""

    def describe_modules():
        return [(m, type(m), m.training, set(vars(m)), len(m._forward_pre_hooks)) for m in net.modules()]

    before, state = describe_modules(), deepcopy(net.state_dict())
    with pytest.raises(error_type, match=message):
        action()
    assert describe_modules() == before
    assert_equal(net.state_dict(), state)


@pytest.fixture(scope="module")
def saved_container(tmp_path_factory):
    torch.manual_seed(0)
    original, images, path = MultiBackboneModel().train(), make_pixels(), tmp_path_factory.mktemp("net") / "net"
    net = spq.quantize(deepcopy(original), [(part, torch.zeros(len(part))) for part in images.split(5)])
    spq.save(net, path)
    return original, net, images, path


@pytest.fixture
def disable_augmentation(monkeypatch):
    """Which images get a plain background depends on the order in which they were sampled."""
    monkeypatch.setattr(fast, "add_plain_backgrounds", lambda images, _: images)


def test_backbones_are_calibrated_on_their_own_inputs(saved_container, disable_augmentation):
    original, _, images, _ = deepcopy(saved_container)
    net = spq.quantize(deepcopy(original), list(images.split(5)))
    x = original.eval().stem(images) / 50 - 2
    for name, received in (("trunk", x), ("pyramid", -3 * x)):
        standalone = spq.quantize(deepcopy(getattr(original, name)), received)
        torch.testing.assert_close(getattr(net, name).patch_embed.statistics, standalone.patch_embed.statistics)
    assert compute_relative_error(net.eval()(images), original(images)) < 0.06


def test_other_modules_are_unchanged(saved_container):
    original, net, _, _ = saved_container
    assert net.training and net.stem.training and net.head.weight.requires_grad and net.alias is net.trunk
    assert net.calls == 0
    for name in ("stem", "head"):
        assert_equal(getattr(net, name).state_dict(), getattr(original, name).state_dict())


@pytest.mark.parametrize(
    "make_batches",
    [
        lambda x: x.numpy(),
        lambda x: TensorDataset(x, torch.zeros(len(x))),
        lambda x: ({"image": part, "label": torch.zeros(len(part))} for part in x.split(5)),
        lambda x: [{"pixel_values": part / 2, "gain": 2, "name": "a"} for part in x.split(5)],
        lambda x: {"pixel_values": x / 2, "gain": torch.full((len(x), 1, 1, 1), 2.0)},
    ],
)
def test_batch_formats_reach_backbone(make_batches):
    received, images = [], make_pixels()
    spq.quantize(
        BackboneWrapper(lambda trunk, x: (isinstance(trunk, QuantizedModel) or received.extend(x), trunk(x))),
        make_batches(images),
    )
    assert sorted(image.sum() for image in received) == sorted(image.sum() for image in images)


def test_only_sampled_images_are_run(monkeypatch):
    monkeypatch.setattr("spq_runtime.data.reservoir.MAX_UNSIZED_IMAGE_COUNT", 40)
    sizes = []
    net = BackboneWrapper(lambda trunk, x: (sizes.append(len(x)), trunk(x)))
    with pytest.warns(UserWarning, match="no length"):
        spq.quantize(net, (make_pixels(4) for _ in itertools.count()), spq.Config(images=10))
    assert sum(sizes[:-1]) == net.trunk.record.images == 10


def test_calibration_from_directory_with_resume(tmp_path):
    for name in CALIBRATION_PHOTOGRAPHS[:3]:
        (tmp_path / name).symlink_to(get_photograph_path(name))
    assert_fails_without_changes(
        net := MultiBackboneModel(img_size=24),
        spq.DataError,
        "preprocess images differently",
        lambda: spq.quantize(net, tmp_path),
    )
    net = BackboneWrapper(
        lambda pair, x: [module(x) for module in pair], nn.ModuleList([make_small_vit(), make_small_vit()])
    )
    spq.quantize(net, tmp_path, resume=tmp_path / "progress")
    second = list((tmp_path / "progress").glob("1-*"))
    assert second and len(list((tmp_path / "progress").iterdir())) == 2 * len(second)
    spq.save(net, tmp_path / "net")
    assert not (tmp_path / "progress").exists()


def test_every_input_size_is_used_for_calibration(disable_augmentation):
    trunk = make_small_vit(dynamic_img_size=True)
    net, images = (
        BackboneWrapper(lambda trunk, x: (trunk(x[..., :8, :8] * 9), trunk(x)), deepcopy(trunk)),
        make_pixels(4),
    )
    actual = spq.quantize(net, images).trunk.patch_embed.statistics
    torch.testing.assert_close(actual, spq.quantize(trunk, [images[..., :8, :8] * 9, images]).patch_embed.statistics)


@pytest.mark.parametrize(
    ("function", "error_type", "message"),
    [
        (lambda pair, x: pair[0](x), spq.UnsupportedModelError, "trunk.1 never runs"),
        (lambda pair, x: (pair[0](x), pair[1](x * 0)), spq.DataError, "trunk.1: .* blank"),
        (
            lambda pair, x: pair[0].blocks(pair[1].forward_features(x)),
            spq.UnsupportedModelError,
            "trunk.0.blocks itself",
        ),
        (
            lambda pair, x: (pair[0](x), pair[1](x), pair[1].cls_token.sum()),
            spq.UnsupportedModelError,
            "would fail.*folded into",
        ),
        (lambda pair, x: pair[0](x[0]), spq.DataError, "fails on a calibration batch"),
    ],
)
def test_failed_quantization_leaves_model_unchanged(function, error_type, message):
    net = BackboneWrapper(function, nn.ModuleList([make_small_vit(), make_small_vit()])).train()
    assert_fails_without_changes(net, error_type, message, lambda: spq.quantize(net, make_pixels()))


def make_foreign_module(full_name, **children):
    module_path, _, name = full_name.rpartition(".")
    module = type(name, (nn.Module,), {"__module__": module_path})()
    module._modules.update(children)
    return module


def make_peft_model():
    model = make_small_vit()
    model.blocks[0].attn.qkv = make_foreign_module("peft.tuners.lora.layer.Linear")
    return make_foreign_module("peft.peft_model.PeftModel", base_model=model)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda: make_foreign_module(
                "open_clip.model.CLIP", visual=make_foreign_module("open_clip.transformer.OtherVisionTower")
            ),
            r"open_clip.transformer.OtherVisionTower \(visual in open_clip.model.CLIP\); .*docs/models.md",
        ),
        (
            lambda: make_foreign_module("transformers.models.beit.BeitModel"),
            "transformers.models.beit.BeitModel; .*docs/models.md",
        ),
        (make_peft_model, "base_model: blocks.0.attn.qkv is a peft.tuners.lora.layer.Linear.*merge_and_unload"),
        (
            lambda: make_foreign_module(
                "open_clip.model.CLIP", trunk=make_foreign_module("timm.models.convnext.ConvNeXt")
            ),
            r"timm.models.convnext.ConvNeXt \(trunk in open_clip.model.CLIP\); .*docs/models.md",
        ),
        (lambda: nn.Linear(2, 2), "torch.nn.modules.linear.Linear; .*docs/models.md"),
    ],
)
def test_unsupported_classes_are_reported_by_qualified_name(build, message):
    with pytest.raises(spq.UnsupportedModelError, match=message):
        spq.quantize(build(), make_pixels())


def test_head_trains_on_frozen_backbones(saved_container):
    _, net, images, _ = deepcopy(saved_container)
    frozen, labels, losses = deepcopy(net.trunk.state_dict()), torch.arange(len(images)) % 3, []
    optimizer = torch.optim.AdamW(net.train().parameters(), 0.03)
    net.stem.eval()  # or it would normalize the pixels twice
    for _ in range(20):
        optimizer.zero_grad()
        losses.append(nn.functional.cross_entropy(net(images), labels))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2
    assert_equal(net.trunk.state_dict(), frozen)
    net.stem.requires_grad_()
    with pytest.raises(spq.UnsupportedModelError, match="no gradients"):
        net(images)


def test_timm_head_gradients_match_float_model():
    original, images = make_small_vit(), torch.randn(4, 3, 16, 16)
    model = quantize_with_random_images(deepcopy(original))
    for module in (model, original):
        module.requires_grad_().train()(images).square().sum().backward()
    for name in ("norm.weight", "head.weight"):
        assert compute_relative_error(model.get_parameter(name).grad, original.get_parameter(name).grad) < 0.06


def test_new_process_restores_container(saved_container, tmp_path):
    _, net, images, path = deepcopy(saved_container)
    torch.save((images, net.eval()(images), net.trunk.record.fingerprint), tmp_path / "expected")
    script = """
import sys, torch, spq_runtime as spq
from tests.runtime.test_containers import MultiBackboneModel
images, logits, fingerprint = torch.load(sys.argv[2])
net = MultiBackboneModel()
assert spq.load(sys.argv[1], into=net) is net and torch.equal(net(images), logits)
assert net.trunk.record.fingerprint == fingerprint and net.head.weight.requires_grad
"""
    subprocess.run(
        [sys.executable, "-c", script, path, tmp_path / "expected"], check=True, cwd=Path(__file__).parents[2]
    )
    assert not any(name.startswith("alias.encoder") for name in load_file(path))


def test_container_exports(saved_container):
    _, net, images, _ = deepcopy(saved_container)
    assert_equal(torch.export.export(net.eval(), (images,)).module()(images), net(images))


def make_vit_with_custom_head():
    model = make_small_vit()
    model.head = BackboneWrapper(lambda linear, x: linear(x), nn.Linear(48, 2))
    return model


@pytest.mark.parametrize(
    "backbone", [lambda: make_small_vit(features_only=True, out_indices=(0,)), make_vit_with_custom_head]
)
def test_round_trip_at_four_bits_in_bfloat16(backbone, tmp_path):
    net, fresh = (nn.Sequential(backbone()).bfloat16() for _ in range(2))
    images = torch.randn(8, 3, 16, 16)
    spq.save(spq.quantize(net, images, spq.Config(weight_bits=4)), tmp_path / "net")
    assert_equal(spq.load(tmp_path / "net", into=fresh)(images), net(images))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: MultiBackboneModel(class_count=4), r"head.bias is \[3\] in .* and \[4\]"),
        (lambda: MultiBackboneModel(depth=2), "trunk: depth is 1 in .* and 2"),
        (lambda: MultiBackboneModel(img_size=24), "trunk: image size"),
        (lambda: MultiBackboneModel(global_pool="avg"), "trunk: pooling"),
        (lambda: nn.Sequential(make_small_vit()), "backbone at trunk"),
    ],
)
def test_mismatched_model_is_rejected_and_unchanged(saved_container, build, message):
    assert_fails_without_changes(
        net := build(), spq.ModelFileError, message, lambda: spq.load(saved_container[3], into=net)
    )


def test_load_rejects_mismatched_into_argument_and_corrupt_file(saved_container, tmp_path):
    _, net, _, path = saved_container
    with pytest.raises(spq.ModelFileError, match="test_containers.MultiBackboneModel.*into="):
        spq.load(path)
    spq.save(net.trunk, tmp_path / "trunk")
    assert_fails_without_changes(
        fresh := MultiBackboneModel(),
        spq.ModelFileError,
        "without into",
        lambda: spq.load(tmp_path / "trunk", into=fresh),
    )
    with safe_open(path, "pt") as file:
        save_file(load_file(path) | {"head.bias": torch.ones(3)}, tmp_path / "changed", file.metadata())
    assert_fails_without_changes(
        fresh, spq.ModelFileError, "checksum", lambda: spq.load(tmp_path / "changed", into=fresh)
    )
