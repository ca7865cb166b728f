import copy
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import spq_runtime as spq
from spq_runtime.calibration import transforms
from spq_runtime.serialization.packing import pack_codes, unpack_codes
from spq_runtime.specs import formats
from spq_runtime.specs.formats import WeightFormat
from spq_runtime.utils import files
from tests.small_models import compute_relative_error, make_images, make_vit, quantize_with_random_images

GOLDEN_DIRECTORY = Path(__file__).parent / "golden"


@pytest.fixture(scope="module")
def model():
    return quantize_with_random_images(make_vit(), weight_bits=3)


@pytest.fixture
def saved_path(model, tmp_path):
    spq.save(model, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize(
    "weight_format", [*map(WeightFormat, range(2, 9)), WeightFormat(2, True), WeightFormat(3, True)], ids=str
)
def test_codes_round_trip_at_their_bit_width(weight_format):
    codes = (
        torch.randint(2**weight_format.bits, (5, 61))
        - (128 if weight_format.bits == 8 else torch.randint(2**weight_format.bits, (5, 1)))
    ).char()
    codes = 2 * codes + 1 if weight_format.odd else codes
    stored = pack_codes("w", codes, weight_format)
    assert (
        torch.equal(unpack_codes("w", stored, 61, weight_format), codes)
        and stored["w"].nbytes <= 5 * 8 * weight_format.bits
    )


@pytest.mark.parametrize(("row", "odd"), [([0, 4], False), ([-3, 5], True), ([-3, 0], True)])
def test_packing_rejects_codes_off_grid(row, odd):
    with pytest.raises(ValueError, match="2 bits"):
        pack_codes("w", torch.tensor([row]).char(), WeightFormat(2, odd))


def test_new_process_gives_identical_logits_without_importing_calibration(model, saved_path, tmp_path):
    images = make_images(model, 2)
    save_file({"images": images, "logits": model(images)}, tmp_path / "expected")
    program = f"""
import sys, torch, spq_runtime as spq
from safetensors.torch import load_file
sys.modules["triton"] = None  # as on macOS
expected = load_file({str(tmp_path / "expected")!r})
assert torch.equal(spq.load({str(saved_path)!r})(expected["images"]), expected["logits"])
assert "spq_runtime.calibration" not in sys.modules
import timm
spq.quantize(timm.create_model("vit_tiny_patch16_224", depth=1, img_size=32), expected["images"])(expected["images"])
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("name", ["vit-1", "swin-1", "head-2", "mixed-3"])
def test_golden_files_of_every_format_load(name):
    """These files are never regenerated: they represent the files that users have."""
    expected = load_file(GOLDEN_DIRECTORY / f"{name}.logits")
    actual = spq.load(GOLDEN_DIRECTORY / f"{name}.safetensors")(expected["images"])
    # Another CPU may round a near-tie the other way, so most images must match closely and all roughly.
    assert (actual - expected["logits"]).abs().amax(1).median() < 5e-3 and compute_relative_error(
        actual, expected["logits"]
    ) < 0.03


def modify_file(path, change):
    """Apply `change` to the file at `path` and recompute its checksum, so that only the other checks can fail."""
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
    stored, tensors = (
        json.loads(metadata["spq"]),
        {name: tensor.clone() for name, tensor in load_file(path).items()},
    )
    change(stored["architecture"], tensors, metadata)
    metadata["spq"] = json.dumps(stored)
    save_file(tensors, path, metadata | {"checksum": files.compute_checksum(metadata["spq"], tensors)})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda architecture, tensors, metadata: metadata.update(spq_format="5"), "upgrade spq"),
        (lambda architecture, tensors, metadata: metadata.pop("spq_format"), "not saved by spq"),
        (lambda architecture, tensors, metadata: architecture.update(family="resnet"), "unknown family"),
        (lambda architecture, tensors, metadata: architecture["embedding"].update(width=10**9), "embedding.width"),
        (
            lambda architecture, tensors, metadata: architecture["embedding"].update(image_size=[8000, 8000]),
            "token count must be at most",
        ),
        (
            lambda architecture, tensors, metadata: architecture["embedding"].update(image_size=[800, 800]),
            "positions has shape",
        ),
        (
            lambda architecture, tensors, metadata: architecture["layers"][1].update(width=64),
            r"layers\[1\].width must be .*48, got 64",
        ),
        (lambda architecture, tensors, metadata: architecture["layers"][0].update(heads=6), "has shape"),
        (lambda architecture, tensors, metadata: architecture["layers"][0].update(head_width=24), "head_width"),
        (
            lambda architecture, tensors, metadata: architecture["layers"][0]["formats"]["q"].update(kind="token"),
            r"formats\['q'\].kind .* got 'token'",
        ),
        (
            lambda architecture, tensors, metadata: architecture.update(
                features={"indices": [7], "norm": False, "layout": "NLC"}
            ),
            "features.indices",
        ),
        (lambda architecture, tensors, metadata: tensors.pop("head.bias"), "head.bias"),
        (
            lambda architecture, tensors, metadata: tensors.update(
                {"encoder.layers.0.products.fc1.scale": torch.ones(3)}
            ),
            "fc1.scale",
        ),
    ],
)
def test_load_rejects_inconsistent_file(saved_path, change, message):
    modify_file(saved_path, change)
    with pytest.raises(spq.ModelFileError, match=message):
        spq.load(saved_path)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: b"",
        lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:],
        lambda data: data.replace(b'chunks\\":14', b'chunks\\":15'),
    ],
)
def test_load_rejects_corrupt_file(saved_path, damage):
    saved_path.write_bytes(damage(saved_path.read_bytes()))
    with pytest.raises(spq.ModelFileError, match="damaged"):
        spq.load(saved_path)


@pytest.mark.parametrize(("old", "new"), [(b"F32", b"I32"), (b"F16", b"I16"), (b'"I8', b'"U8')])
@pytest.mark.parametrize("name", [None, "vit-1", "swin-1", "head-2", "mixed-3"])
def test_load_rejects_changed_dtype_in_header(saved_path, name, old, new):
    data = (GOLDEN_DIRECTORY / f"{name}.safetensors" if name else saved_path).read_bytes()
    saved_path.write_bytes(data.replace(old + b'"', new + b'"', 1))
    with pytest.raises(spq.ModelFileError, match="has dtype" if name else "checksum"):
        spq.load(saved_path)


def test_full_disk_leaves_existing_file_intact(model, saved_path):
    before = saved_path.read_bytes()

    def raise_disk_full(tensors, path, metadata):
        Path(path).write_bytes(b"half")
        raise OSError(28, "No space left on device")

    with (
        mock.patch.object(files, "save_file", raise_disk_full),
        pytest.raises(spq.ModelFileError, match="No space"),
    ):
        spq.save(model, saved_path)
    assert saved_path.read_bytes() == before and list(saved_path.parent.iterdir()) == [saved_path]


def test_float_model_and_missing_file_are_rejected(tmp_path):
    with pytest.raises(spq.UnsupportedModelError, match="spq.quantize first"):
        spq.save(make_vit(), tmp_path / "model")
    with pytest.raises(spq.ModelFileError, match="cannot read"):
        spq.load(tmp_path / "absent")


@pytest.mark.parametrize(("name", "signature"), [("vit", 3494282171), ("swin", 3943103550)])
def test_state_dict_of_release_0_1_loads(name, signature):
    """Such a state dict has the tensors of a format-1 file and a signature of one checksum."""
    model = spq.load(GOLDEN_DIRECTORY / f"{name}-1.safetensors")
    state = {key: tensor.clone() for key, tensor in model.tensors().items()}
    model.patch_embed.bias.zero_()
    model.load_state_dict(state | {"signature": torch.tensor(signature)})
    assert model.patch_embed.bias.any()
    with pytest.raises(spq.ModelFileError, match="quantized differently"):
        model.load_state_dict(state | {"signature": torch.tensor(signature + 1)})


@pytest.mark.parametrize("prefers_packed", [False, True])
@pytest.mark.parametrize("checksum_count", [1, 2])
@pytest.mark.parametrize("bits", [8, 3])
def test_state_dict_from_before_format_3_loads_into_new_calibration(bits, checksum_count, prefers_packed, monkeypatch):
    """Such a state dict has no dithering, odd codes or unrotated channels, and no flags in its signature."""
    original, config = make_vit(embed_dim=64, num_heads=2), spq.Config(bits, bits)
    images = make_images(original)
    with monkeypatch.context() as patch:
        select_format = formats.select_site_format
        patch.setattr(formats, "MAX_ODD_WEIGHT_BITS", 0)
        patch.setattr(
            formats, "select_site_format", lambda *arguments: replace(select_format(*arguments), dithered=False)
        )
        old = spq.quantize(copy.deepcopy(original), images, config)
    monkeypatch.setattr(transforms, "MASSIVE_RATIO", 0)
    monkeypatch.setattr("spq_runtime.modules.blocks.prefers_packed", lambda _: prefers_packed)
    fresh, state = spq.quantize(original, images, config), old.state_dict()
    assert fresh.architecture.bases[0].unrotated_channels and not torch.equal(fresh(images), old(images))
    fresh.load_state_dict(state | {"signature": state["signature"][:checksum_count]})
    assert fresh.architecture == old.architecture and torch.equal(fresh(images), old(images))


@pytest.mark.parametrize("prefers_packed", [False, True])
def test_state_dict_restores_its_high_precision_layers(prefers_packed, monkeypatch, tmp_path):
    monkeypatch.setattr("spq_runtime.modules.blocks.prefers_packed", lambda _: prefers_packed)
    originals = [make_vit(embed_dim=64, num_heads=2) for _ in range(2)]
    for index, original in enumerate(originals):
        for linear in (original.blocks[index].attn.proj, original.blocks[index].mlp.fc2):
            linear.weight.data /= 100
    source, target = (
        quantize_with_random_images(x, weight_bits=4, activation_bits=4, scales="token", high_precision=0.5)
        for x in originals
    )
    images, state = make_images(source, 3), source.state_dict()
    before = target(images)
    with pytest.raises(spq.ModelFileError, match="quantized differently"):  # a partial state cannot change the formats
        target.load_state_dict({name: x for name, x in state.items() if ".layers.1." not in name}, strict=False)
    assert torch.equal(target(images), before)
    target.load_state_dict(state)
    spq.save(target, tmp_path / "model")
    assert torch.equal(target(images), source(images)) and torch.equal(
        spq.load(tmp_path / "model")(images), source(images)
    )


@pytest.mark.parametrize(
    "options",
    [{"global_pool": "avg", "fc_norm": False}, {"act_layer": "quick_gelu"}, {"name": "deit_tiny_patch16_224"}],
)
def test_state_dict_of_different_model_is_rejected(model, options):
    with pytest.raises(spq.ModelFileError, match="the state dict is from"):
        quantize_with_random_images(make_vit(**options), weight_bits=3).load_state_dict(model.state_dict())


@pytest.mark.parametrize(
    "write", [lambda path: save_file({"w": torch.ones(2)}, path), lambda path: path.write_text("notes")]
)
def test_save_replaces_other_files_only_with_overwrite(model, tmp_path, write):
    path = tmp_path / "existing"
    write(path)
    before = path.read_bytes()
    with pytest.raises(spq.ModelFileError, match="not an spq model.*overwrite=True"):
        spq.save(model, path)
    assert path.read_bytes() == before
    spq.save(model, path, overwrite=True)
    spq.save(model, path)
    path.write_bytes(b"")
    spq.save(model, path)
    assert spq.load(path).quantization == model.quantization


def test_save_keeps_symlink_and_permissions(model, tmp_path):
    target, link = tmp_path / "target", tmp_path / "link"
    target.touch(0o600)
    link.symlink_to(target)
    spq.save(model, link)
    assert link.is_symlink() and target.stat().st_mode & 0o777 == 0o600
    assert spq.load(target).quantization == model.quantization


def test_save_never_replaces_pipe(model, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(spq.ModelFileError, match="is a pipe"):
        spq.save(model, tmp_path / "pipe", overwrite=True)
    assert (tmp_path / "pipe").is_fifo()


def test_round_trip_with_many_registers_and_no_pretrained_cfg(tmp_path):
    model = make_vit(reg_tokens=300, depth=1)
    model.pretrained_cfg, images = None, make_images(model, 4)
    spq.save(spq.quantize(model, images), tmp_path / "model")
    assert torch.equal(spq.load(tmp_path / "model")(images), model(images))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("torch.nn.modules.dropout.Dropout", "subprocess.Popen", "not a layer"),
        ("torch.nn.modules.dropout.Dropout", "torch.nn.modules.dropout.Tensor", "not a layer"),
        ('"inplace"', '"forward"', "replaces head.3.forward"),
        ('"inplace"', '"_forward_hooks"', "replaces head.3._forward_hooks"),
    ],
)
def test_extra_modules_are_limited_to_library_layers(tmp_path, old, new, message):
    with safe_open(GOLDEN_DIRECTORY / "head-2.safetensors", "pt") as file:
        metadata = file.metadata()
    text, tensors = metadata["spq"].replace(old, new), load_file(GOLDEN_DIRECTORY / "head-2.safetensors")
    save_file(tensors, tmp_path / "model", metadata | {"spq": text, "checksum": files.compute_checksum(text, tensors)})
    with pytest.raises(spq.ModelFileError, match=message):
        spq.load(tmp_path / "model")
