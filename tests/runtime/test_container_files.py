"""`load(into=)` reproduces the saved container, or refuses the difference."""

from copy import deepcopy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

import spq_runtime as spq
from tests.runtime.test_containers import assert_equal, assert_fails_without_changes, make_small_vit
from tests.runtime.test_storage import GOLDEN_DIRECTORY
from tests.small_models import compute_relative_error, make_swin


class Tagger(nn.Module):
    """The class of the golden container files, which must keep loading into it."""

    exponent = 1

    def __init__(self, pretrained=False):
        super().__init__()
        self.trunk = make_small_vit(num_classes=0, embed_dim=16, num_heads=1)
        self.head = nn.Sequential(nn.Linear(16, 16), nn.LeakyReLU(0.1), nn.Dropout(0.1), nn.Linear(16, 16))
        self.head[3].weight = self.head[0].weight
        self.offset = nn.Buffer(torch.randn(16), persistent=False)
        self.function, self.temperature, self.gains = F.softsign, 2.0, torch.ones(16, device="cpu")
        self.config = SimpleNamespace(shift=0, pretrained=pretrained)
        self.pretrained, self.call_count = pretrained, 0

    def scale_logits(self, logits):
        return (logits * self.gains / self.temperature + self.config.shift) ** self.exponent

    def add_hook(self):
        self.head.register_forward_hook(lambda _, __, output: -output)
        return self

    def forward(self, images):
        self.call_count += 1
        return self.function(self.scale_logits(self.head(self.trunk(images)) + self.offset))


@pytest.fixture(scope="module")
def saved_tagger(tmp_path_factory):
    torch.manual_seed(0)
    net, path = Tagger(pretrained=True).eval(), tmp_path_factory.mktemp("tagger") / "net"
    net.trunk.pretrained_cfg.update(mean=(0.1, 0.2, 0.3), std=(0.25, 0.5, 0.75))
    pixels = torch.randint(256, (8, 3, 16, 16), dtype=torch.uint8)
    mean, std = (torch.tensor(net.trunk.pretrained_cfg[key])[:, None, None] for key in ("mean", "std"))
    spq.save(spq.quantize(net, (pixels / 255 - mean) / std), path)
    return net, pixels, path


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_load_restores_normalization_and_non_persistent_buffers(saved_tagger, device):
    net, pixels, path = saved_tagger
    with torch.device(device):
        fresh = Tagger()
    assert_equal(spq.load(path, "cpu", into=fresh)(pixels), net(pixels))
    assert fresh.trunk.pretrained_cfg == net.trunk.pretrained_cfg
    assert fresh.head[3].weight is fresh.head[0].weight and fresh.head[0].weight.requires_grad


@pytest.mark.parametrize(
    "make_backbone",
    [
        lambda: make_swin(img_size=16, window_size=2, depths=(1, 1)),
        lambda: make_small_vit(name="eva02_tiny_patch14_224"),
        lambda: make_small_vit(name="beit_base_patch16_224"),
        lambda: make_small_vit(global_pool="map"),
    ],
    ids=["swin", "eva", "beit", "map"],
)
def test_container_of_loaded_backbone_loads_into_meta_module(make_backbone, tmp_path):
    images = torch.randn(4, 3, 16, 16)
    spq.save(spq.quantize(make_backbone(), images), tmp_path / "backbone")
    spq.save(net := nn.Sequential(spq.load(tmp_path / "backbone")), tmp_path / "net")
    assert_equal(spq.load(tmp_path / "net", into=nn.Sequential(make_backbone()).to("meta"))(images), net(images))


def test_normalization_given_as_array_is_saved_as_numbers(saved_tagger, tmp_path):
    net = deepcopy(saved_tagger[0])
    net.trunk.pretrained_cfg["mean"] = np.full(3, 0.25, np.float32)
    spq.save(net, tmp_path / "net")
    assert spq.load(tmp_path / "net", into=Tagger()).trunk.pretrained_cfg["mean"] == (0.25, 0.25, 0.25)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda net: net.head.__setitem__(1, nn.Tanh()), "module head.1 is LeakyReLU in .* and Tanh"),
        (lambda net: net.head.append(nn.Softmax(1)), "module head.4 is absent"),
        (lambda net: setattr(net.trunk, "head_drop", nn.ReLU()), "module trunk.head_drop is absent"),
        (lambda net: net.head._modules.update({"1": net.head._modules.pop("1")}), r"head.\(order\)"),
        (lambda net: setattr(net.head[1], "negative_slope", 0.2), "head.1.negative_slope is 0.1 in .* and 0.2"),
        (lambda net: setattr(net, "temperature", 1), "temperature is 2.0 in .* and 1 "),
        (lambda net: setattr(net, "exponent", 2), "exponent is 1 in .* and 2 "),
        (lambda net: setattr(net, "function", torch.tanh), "function is softsign in .* and tanh"),
        (lambda net: setattr(net.config, "shift", 1), "config.shift is 0 in .* and 1 "),
        (lambda net: net.gains.mul_(2), "gains is a tensor"),
        (lambda net: setattr(net.head[3], "bias", net.head[0].bias), "head.0.bias and head.3.bias differ"),
    ],
)
def test_difference_without_parameters_is_rejected(saved_tagger, change, message):
    change(net := Tagger())
    assert_fails_without_changes(net, spq.ModelFileError, message, lambda: spq.load(saved_tagger[2], into=net))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda net: net.register_forward_hook(lambda _, __, output: -output), "hook on the model"),
        (lambda net: net.trunk.register_forward_pre_hook(lambda *_: None), "hook on trunk"),
        (lambda net: net.trunk.blocks[0].register_forward_hook(net.add_hook), "hook on trunk.encoder.layers.0"),
        (lambda net: setattr(net.head, "forward", torch.tanh), "patched forward on head"),
    ],
)
def test_save_rejects_hooks_and_patches_from_outside(saved_tagger, change, message, tmp_path):
    change(net := deepcopy(saved_tagger[0]))
    with pytest.raises(spq.UnsupportedModelError, match=message):
        spq.save(net, tmp_path / "net")
    assert not list(tmp_path.iterdir())


def test_hook_of_container_class_is_required_at_load(saved_tagger, tmp_path):
    net, pixels, _ = deepcopy(saved_tagger)
    spq.save(net.add_hook(), tmp_path / "net")
    with pytest.raises(spq.ModelFileError, match="head has the hook Tagger.add_hook"):
        spq.load(tmp_path / "net", into=Tagger())
    assert_equal(spq.load(tmp_path / "net", into=Tagger().add_hook())(pixels), net(pixels))


@pytest.mark.parametrize(("version", "message"), [(3, "dtype of head.0.bias"), (4, "checksum")])
def test_changed_dtype_in_header_is_rejected(version, message, tmp_path):
    data = (GOLDEN_DIRECTORY / f"container-{version}.safetensors").read_bytes()
    (tmp_path / "net").write_bytes(data.replace(b'"head.0.bias":{"dtype":"F32"', b'"head.0.bias":{"dtype":"I32"'))
    with pytest.raises(spq.ModelFileError, match=message):
        spq.load(tmp_path / "net", into=Tagger())


@pytest.mark.parametrize("version", [3, 4])
def test_golden_container_files_load(version):
    expected, net = load_file(GOLDEN_DIRECTORY / f"container-{version}.logits"), Tagger()
    if version == 3:  # it holds no non-persistent buffers
        net.offset = expected["offset"]
    actual = spq.load(GOLDEN_DIRECTORY / f"container-{version}.safetensors", into=net)(expected["images"])
    assert compute_relative_error(actual, expected["logits"]) < 0.01


def test_meta_buffer_that_file_lacks_is_rejected():
    with pytest.raises(spq.UnsupportedModelError, match="offset is a meta tensor"):
        spq.load(GOLDEN_DIRECTORY / "container-3.safetensors", into=Tagger().to("meta"))
