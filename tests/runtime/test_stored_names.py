"""Stored names must never change. The checksums here were computed by release 0.2.0: do not update them."""

import json
import zlib
from dataclasses import dataclass, fields, is_dataclass
from pathlib import Path
from typing import get_args, get_type_hints

import pytest
from pydantic import TypeAdapter
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import spq_runtime as spq
from spq_runtime.serialization.extra_modules import ModuleSpec, TensorSpec
from spq_runtime.serialization.model_files import ModelMetadata
from spq_runtime.specs import architecture as specs
from spq_runtime.specs.provenance import CalibrationReport, compute_signature
from spq_runtime.specs.stems import StemLayerSpec, StemUnitSpec
from spq_runtime.specs.stored_names import STORED_CLASSES, format_stored
from spq_runtime.utils.files import compute_checksum
from tests.small_models import make_vit

GOLDEN_DIRECTORY = Path(__file__).parent / "golden"


def make_full_architecture():
    """Return an architecture with every spec class and optional field. It is not consistent, and is never run."""
    norm, site = specs.NormSpec(1e-6, True, 18), specs.QuantizerSpec(4, 2, "log", True, True, True, 8, True)
    window, bias = specs.WindowSpec((7, 7), (3, 3)), specs.RelativeBiasSpec((4, 3), True)
    block = specs.BlockSpec(48, 3, 16, 192, {"hidden": norm}, "gelu", True, 1, window, {"q": site}, "block", 1e-5, bias)
    merge = specs.MergeSpec(48, 96, {"merge_in": norm}, {"merge_in": specs.QuantizerSpec()})
    stem = (StemUnitSpec((StemLayerSpec("conv", 8, (3, 3), (2, 2), "same"), StemLayerSpec("relu")), ()),)
    embedding = specs.EmbeddingSpec((32, 24), (8, 8), 3, 48, 1, True, True, False, norm, 0.5, stem)
    head = specs.HeadSpec("map", 10, norm, None, True, False, specs.AttentionPoolSpec(3, 192, "gelu", norm))
    bases = specs.ResidualBasis(True, 0.25, (5,)), specs.ResidualBasis()
    return specs.Architecture("vit", embedding, (block, merge), head, bases, specs.FeatureSpec((0,), True, "NLC"))


def find_dataclasses(annotation, classes):
    """Add the dataclasses that are reachable from the type `annotation` to the set `classes`, and return it."""
    if isinstance(annotation, type) and is_dataclass(annotation) and annotation not in classes:
        classes.add(annotation)
        for field_annotation in get_type_hints(annotation).values():
            find_dataclasses(field_annotation, classes)
    for argument in get_args(annotation):
        find_dataclasses(argument, classes)
    return classes


def copy_with_json_edit(source, destination, old, new):
    """Copy a model file with the first `old` in its JSON replaced by `new`, and with a valid checksum."""
    with safe_open(source, "pt") as file:
        metadata = file.metadata()
    assert old in metadata["spq"]
    text, tensors = metadata["spq"].replace(old, new, 1), load_file(source)
    save_file(tensors, destination, metadata | {"spq": text, "checksum": compute_checksum(text, tensors)})
    return destination


@pytest.mark.parametrize(
    ("name", "checksums"),
    [
        ("vit-1", [3494282171, 2947343740]),
        ("swin-1", [3943103550, 2536676762]),
        ("head-2", [1582776128, 1041856276]),
        ("mixed-3", [2454216956, 2947343740]),
    ],
)
def test_golden_file_signatures_are_unchanged(name, checksums):
    assert spq.load(GOLDEN_DIRECTORY / f"{name}.safetensors").state_dict()["signature"][:2].tolist() == checksums


def test_signature_and_json_of_every_spec_class_are_unchanged():
    architecture, config = make_full_architecture(), spq.Config()
    extra_modules = ModuleSpec(tensors={"gain": TensorSpec("buffer", (3,), "float32")})
    metadata = ModelMetadata(architecture, config, CalibrationReport(), {}, extra_modules)
    adapter = TypeAdapter(ModelMetadata)
    text = adapter.dump_json(metadata)
    assert compute_signature(architecture, config, "name") == [3448765723, 4104353842]
    stored = json.loads(text)
    assert [stored["config"].pop(key) for key in ("statistic", "predictor_fit")] == ["chunked", "validated"]
    assert zlib.crc32(json.dumps(stored, sort_keys=True).encode()) == 3979657575
    assert adapter.validate_json(text) == metadata


def test_table_lists_every_stored_class_and_field():
    actual = {cls.__name__: {field.name for field in fields(cls)} for cls in find_dataclasses(ModelMetadata, set())}
    assert actual == {name: set(stored.field_keys) for name, stored in STORED_CLASSES.items()}


def test_field_name_has_same_key_in_every_class():
    keys = {}
    for stored in STORED_CLASSES.values():
        for name, key in stored.field_keys.items():
            assert keys.setdefault(name, key) == key


def test_signature_rejects_unlisted_class_or_field():
    @dataclass
    class UnlistedSpec:
        size: int = 0

    @dataclass
    class WindowSpec:
        dilation: int = 1

    for spec, name in ((UnlistedSpec(), "UnlistedSpec"), (WindowSpec(), "dilation")):
        with pytest.raises(KeyError, match=name):
            format_stored((spec,))


@pytest.mark.parametrize(
    ("old", "new", "location"),
    [
        ('"mixed":', '"hadamard":', r"architecture\.layers\.0\..*formats\.\w+\.hadamard"),  # the Python name
        ('"spared":', '"skipped":', r"architecture\.bases\.0\.skipped"),
        ('"chunks":', '"chunk_count":', r"config\.chunk_count"),
        ('"held_back":', '"holdout":', r"record\.holdout"),
        ('"children":', '"modules":', r"attached\.modules"),
        ('"attached":', '"extras":', "extras"),
    ],
)
def test_load_rejects_unknown_key(tmp_path, old, new, location):
    path = copy_with_json_edit(GOLDEN_DIRECTORY / "mixed-3.safetensors", tmp_path / "model", old, new)
    with pytest.raises(spq.ModelFileError, match=f"unknown key {location}.*upgrade spq"):
        spq.load(path)


def test_load_rejects_unknown_key_in_container(tmp_path):
    spq.save(nn.Sequential(spq.load(GOLDEN_DIRECTORY / "vit-1.safetensors")), tmp_path / "container")
    path = copy_with_json_edit(tmp_path / "container", tmp_path / "edited", '"pads":', '"pad":')
    with pytest.raises(spq.ModelFileError, match=r"unknown key 0\.architecture\.embedding\.pad\b"):
        spq.load(path, into=nn.Sequential(make_vit()))
