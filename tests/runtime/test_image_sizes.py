"""Models that take any image size: run-time shapes, rotary positions and the cache of position tables."""

from copy import deepcopy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import spq_runtime as spq
from spq_kernels.testing.verification import verify_all_calls
from spq_runtime.modules import grid_tables
from tests.kernel_runner import DEVICE, use_kernels
from tests.small_models import compute_relative_error, make_images, make_swin, make_vit, quantize_with_random_images

pytestmark = pytest.mark.usefixtures("no_gradients")

SIZES = [(8, 8), (24, 40), (16, 64), (200, 8), (8, 104), (56, 56)]  # 16x64 has the calibrated number of patches
ROTARY_MODELS = {
    "dinov3": {"name": "vit_small_patch16_dinov3"},
    "dinov3 with padded heads": {"name": "vit_small_patch16_dinov3", "embed_dim": 72, "rope_grid_offset": 1.0},
    "eva02": {"name": "eva02_base_patch16_clip_224", "ref_feat_shape": (3, 6)},
    "eva02 xy": {"name": "eva02_base_patch16_clip_224", "ref_feat_shape": (3, 6), "rope_grid_indexing": "xy"},
    "axial": {"name": "vit_small_patch16_rope_224"},
    "mixed": {"name": "vit_small_patch16_rope_mixed_ape_224"},
    "mrope": {"name": "vit_small_patch16_dinov3", "rope_type": "mrope", "rope_mrope_section": (2, 3, 3)},
}


def make_rotary_model(kind):
    return make_vit(dynamic_img_size=True, **ROTARY_MODELS[kind])


def remove_frequencies(state):
    """Return `state` as format 3 has it."""
    return {key: tensor for key, tensor in state.items() if not key.endswith("rope_frequencies")}


@pytest.mark.parametrize("kind", ROTARY_MODELS)
def test_saved_rotary_model_matches_float_model_at_any_size(kind, tmp_path):
    float_model = make_rotary_model(kind)
    spq.save(quantize_with_random_images(deepcopy(float_model)), tmp_path / "model.safetensors")
    model = spq.load(tmp_path / "model.safetensors")
    for size in SIZES:
        images = torch.randn(2, 3, *size)
        assert compute_relative_error(model.forward_features(images), float_model.forward_features(images)) < 0.05


@pytest.mark.parametrize("normalization", ["min", "max"])
def test_normalized_coordinates_match_float_model(normalization):
    float_model, images = make_rotary_model("dinov3"), torch.randn(2, 3, 16, 72)
    float_model.rope.normalize_coords = normalization
    model = quantize_with_random_images(deepcopy(float_model))
    assert compute_relative_error(model.forward_features(images), float_model.forward_features(images)) < 0.05


def test_unknown_rotary_coordinates_are_rejected():
    model = make_rotary_model("axial")
    model.rope.grid_type = "pixel"
    with pytest.raises(spq.UnsupportedModelError, match="coordinates of this RotaryEmbeddingCat"):
        quantize_with_random_images(model)


def test_rotary_model_calibrates_on_mixed_sizes():
    float_model, images = make_rotary_model("mixed"), torch.randn(2, 3, 24, 40)
    model = spq.quantize(deepcopy(float_model), [torch.randn(8, 3, *size) for size in SIZES[1:4]])
    assert compute_relative_error(model.forward_features(images), float_model.forward_features(images)) < 0.05


def test_rotary_state_dict_of_format_3_loads():
    state = load_file(Path(__file__).parent / "golden" / "rotary-3.state")
    images, logits = state.pop("images"), state.pop("logits")
    options = {"img_size": 16, "embed_dim": 16, "depth": 1, "num_heads": 1, "num_classes": 3}
    model = quantize_with_random_images(make_vit("vit_small_patch16_dinov3", **options))
    model.load_state_dict(state)
    assert compute_relative_error(model(images), logits) < 0.01
    assert model(torch.randn(1, 3, 24, 40)).isfinite().all()


def test_state_dict_without_learned_frequencies_serves_only_calibrated_size():
    model, other = (quantize_with_random_images(make_rotary_model("mixed")) for _ in range(2))
    other.load_state_dict(remove_frequencies(model.state_dict()))
    images = make_images(model, 2)
    assert torch.equal(other(images), model(images))
    with pytest.raises(spq.DataError, match=r"only for \(32, 32\) images"):
        other(torch.randn(1, 3, 24, 40))


def test_cached_tables_follow_state_dict_and_block_order():
    model, other = (quantize_with_random_images(make_rotary_model("mixed")) for _ in range(2))
    images = torch.randn(2, 3, 24, 40)
    other(images)
    other.load_state_dict(model.state_dict())
    assert torch.equal(other(images), model(images))
    model.blocks = list(model.blocks)[::-1]
    assert torch.equal(model(images), deepcopy(model)(images))


def test_table_cache_is_reused_and_bounded(monkeypatch):
    model = quantize_with_random_images(make_rotary_model("mixed"))
    monkeypatch.setattr(grid_tables, "MAX_CACHED_BYTES", 20_000)
    for width in range(8, 200, 8):
        images = torch.zeros(1, 3, 16, width)
        assert model.encoder.get_grid_tables(images, None) is model.encoder.get_grid_tables(images, None)
        assert 0 < model.encoder.table_cache.byte_count <= 20_000


def test_too_many_tokens_are_rejected():
    model = quantize_with_random_images(make_vit(dynamic_img_size=True))
    with pytest.raises(spq.DataError, match="2048x2048 images have 65537 tokens"):
        model(torch.zeros(1, 3, 1, 1).expand(-1, -1, 2048, 2048))


@pytest.mark.parametrize(
    ("make_model", "size"),
    [
        (lambda: make_vit(dynamic_img_size=True, dynamic_img_pad=True, depth=1, num_heads=1), (3, 5)),
        (lambda: make_vit(dynamic_img_size=True, depth=1, num_heads=1, global_pool="avg"), (8, 104)),
        (lambda: make_rotary_model("mixed"), (24, 40)),
        (lambda: make_swin(strict_img_size=False, num_heads=(1, 1)), (4, 36)),
    ],
    ids=["one padded patch", "one row", "rotary", "swin"],
)
def test_kernels_match_reference_with_runtime_shapes(make_model, size):
    model, images = quantize_with_random_images(make_model()).to(DEVICE), torch.randn(2, 3, *size, device=DEVICE)
    with use_kernels():
        replayed = model(images)
        with verify_all_calls() as verified_ops:
            assert compute_relative_error(replayed, model(images)) < 0.01
    assert "attention" in verified_ops
