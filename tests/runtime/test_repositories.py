import json
from unittest import mock

import pytest
import timm.data
from huggingface_hub.errors import RemoteEntryNotFoundError
from PIL import Image
from safetensors.torch import save_file

import spq_runtime as spq
from spq_runtime import hub
from spq_runtime.tools.checkpoints.model_factory import check_is_float, is_saved_file, open_model
from tests.small_models import make_vit, quantize_with_random_images

DINOV2 = {"architectures": ["Dinov2Model"], "model_type": "dinov2"}


@pytest.fixture(scope="module")
def model():
    return quantize_with_random_images(make_vit(depth=1))


@pytest.fixture
def fake_hub(tmp_path, monkeypatch):
    """Resolve every repository to `tmp_path`."""

    def download(repository, file, **options):
        if not (tmp_path / file).exists():
            raise RemoteEntryNotFoundError(file, response=mock.Mock(headers={}))
        return tmp_path / file

    snapshot = mock.Mock(return_value=tmp_path)
    monkeypatch.setattr("timm.models._hub.hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot)
    hub._download_config.cache_clear()
    yield snapshot
    hub._download_config.cache_clear()


def test_directory_or_repository_resolves_to_its_only_spq_model(model, tmp_path, fake_hub):
    save_file(make_vit().state_dict(), tmp_path / "model.safetensors")
    with pytest.raises(spq.ModelFileError, match="no .safetensors file saved by spq"):
        spq.load(tmp_path)
    spq.save(model, tmp_path / "a.safetensors")
    assert spq.load(tmp_path).record == open_model("hf-hub:me/mine@v2").record == model.record
    fake_hub.assert_called_once_with("me/mine", revision="v2", allow_patterns="*.safetensors")
    spq.save(model, tmp_path / "b.safetensors")
    with pytest.raises(spq.ModelFileError, match="a.safetensors, b.safetensors"):
        spq.load("hf-hub:me/mine")
    assert open_model("hf-hub:me/mine/b.safetensors").record == model.record


def test_timm_transform_matches_loaded_model(model, tmp_path):
    spq.save(model, tmp_path / "a.safetensors")
    loaded = spq.load(tmp_path)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(loaded))
    assert loaded(transform(Image.new("RGB", (50, 50)))[None]).shape == (1, 10)


@pytest.mark.parametrize("name", ["hf-hub:facebook/dinov2-small", "local-dir:{}", "{}"])
def test_transformers_model_is_float_and_refused_by_other_commands(tmp_path, fake_hub, name):
    (tmp_path / "config.json").write_text(json.dumps(DINOV2))
    check_is_float(name.format(tmp_path))
    with pytest.raises(spq.UnsupportedModelError, match="transformers model, which only quantize, eval"):
        open_model(name.format(tmp_path))


@pytest.fixture
def offline_snapshot(tmp_path, monkeypatch):
    """Put the real hub client in offline mode, and yield its empty cache directory for me/mine."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository, commit = tmp_path / "models--me--mine", "a" * 40
    (repository / "snapshots" / commit).mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    hub._download_config.cache_clear()
    yield repository / "snapshots" / commit
    hub._download_config.cache_clear()


def test_uncached_repository_fails_offline_and_is_looked_up_again(offline_snapshot):
    save_file(make_vit().state_dict(), offline_snapshot / "model.safetensors")
    for name in ("hf-hub:me/mine", "hf-hub:me/absent"):
        with pytest.raises(spq.ModelFileError, match=f"cannot get {name}: .*network"):
            is_saved_file(name)
    (offline_snapshot / "config.json").write_text(json.dumps({"architecture": "vit_tiny_patch16_224"}))
    assert not is_saved_file("hf-hub:me/mine")


def test_cached_spq_model_opens_offline(model, offline_snapshot):
    spq.save(model, offline_snapshot / "model.safetensors")
    assert open_model("hf-hub:me/mine").record == model.record
