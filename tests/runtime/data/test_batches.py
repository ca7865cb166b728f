import itertools

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

import spq_runtime as spq
from spq_runtime import DataError
from spq_runtime.data import preprocessing
from spq_runtime.data.batches import sample_calibration_images

INDEXED_IMAGES = torch.arange(400.0).view(-1, 1, 1, 1).expand(-1, 3, 32, 32)  # image i is filled with i
VALID_BATCH = INDEXED_IMAGES[:4]
SOURCES = {
    "tensor": lambda: INDEXED_IMAGES,
    "half": lambda: INDEXED_IMAGES.half(),
    "list": lambda: list(INDEXED_IMAGES.split(7)),
    "generator": lambda: ((batch, None) for batch in INDEXED_IMAGES.split(7)),
    "loader": lambda: DataLoader(TensorDataset(INDEXED_IMAGES, torch.zeros(400)), batch_size=16),
    "array": lambda: INDEXED_IMAGES.numpy(),
    "arrays": lambda: [batch.numpy() for batch in INDEXED_IMAGES.split(7)],
    "dict": lambda: {"pixel_values": INDEXED_IMAGES},
    "dicts": lambda: DataLoader([{"label": 0, "image": image} for image in INDEXED_IMAGES], batch_size=16),
    "dataset": lambda: TensorDataset(INDEXED_IMAGES, torch.zeros(400)),
    "dataset of batches": lambda: TensorDataset(INDEXED_IMAGES.view(-1, 4, 3, 32, 32)),
    "images": lambda: list(INDEXED_IMAGES),
}


def get_indices(images):
    return images[:, 0, 0, 0].long()


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_sorted_images_are_sampled_uniformly_and_shuffled(model, source):
    images = sample_calibration_images(model, source(), 100, seed=0)
    assert images.shape == (100, 3, 32, 32) and images.dtype == torch.float32
    assert len(get_indices(images).unique()) == 100
    assert torch.bincount(get_indices(images) // 100, minlength=4).min() >= 15
    assert torch.equal(images, sample_calibration_images(model, source(), 100, seed=0))
    assert not torch.equal(images, sample_calibration_images(model, source(), 100, seed=1))


@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_small_source_is_used_entirely_and_shuffled(model, source):
    indices = get_indices(sample_calibration_images(model, source(), 1000, seed=0))
    assert sorted(indices.tolist()) == list(range(400))
    assert len((indices[:32] // 100).unique()) == 4


def test_directory_sampling_is_stratified_and_reads_only_sample(model, tmp_path, monkeypatch):
    for label, index in itertools.product(range(8), range(20)):
        (tmp_path / f"{label}_{index}.png").touch()
    read_paths = []
    monkeypatch.setattr(preprocessing, "read_image", lambda path: read_paths.append(path) or Image.new("RGB", (8, 8)))
    assert len(sample_calibration_images(model, tmp_path, 8, seed=0)) == 8
    assert sorted(path.name[0] for path in read_paths) == list("01234567")


def test_sample_for_given_seed_is_stable(model):
    assert get_indices(sample_calibration_images(model, INDEXED_IMAGES, 4, seed=0)).tolist() == [49, 197, 305, 253]
    assert get_indices(sample_calibration_images(model, SOURCES["list"](), 4, seed=0)).tolist() == [239, 2, 302, 283]


def test_image_source_types_match_directory_sample(model, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (6, 40, 50, 3), np.uint8)
    paths = [tmp_path / f"{index}.png" for index in range(6)]
    pil_images = [Image.fromarray(image) for image in pixels]
    for pil_image, path in zip(pil_images, paths, strict=True):
        pil_image.save(path)
    expected = sample_calibration_images(model, tmp_path, 4, seed=0)
    rows = [{"image": pil_image, "label": 0} for pil_image in pil_images]
    for source in (paths, np.array([*map(str, paths)]), [(path, "cat") for path in paths], pil_images, rows, pixels):
        assert torch.equal(sample_calibration_images(model, source, 4, seed=0), expected)
    streamed = sample_calibration_images(model, iter(paths), 4, seed=0)
    assert torch.equal(
        sample_calibration_images(model, [{"image": pil_images[:2]}, pil_images[2:]], 4, seed=0), streamed
    )


def test_only_unsized_iterable_is_truncated(model, monkeypatch):
    monkeypatch.setattr("spq_runtime.data.reservoir.MAX_UNSIZED_IMAGE_COUNT", 40)
    with pytest.warns(UserWarning, match="first 40 images"):
        assert len(sample_calibration_images(model, itertools.cycle([VALID_BATCH]), 8, seed=0)) == 8
    assert get_indices(sample_calibration_images(model, SOURCES["loader"](), 8, seed=0)).max() > 100


def test_generator_may_reuse_its_buffer(model):
    buffer = torch.empty(1, 3, 32, 32)
    images = sample_calibration_images(model, (buffer.fill_(i) for i in range(3)), 8, seed=0)
    assert sorted(get_indices(images).tolist()) == [0, 1, 2]


@pytest.mark.parametrize("in_list", [False, True])
@pytest.mark.parametrize(
    "batch, message",
    [
        (VALID_BATCH[:0], "no images"),
        (VALID_BATCH[:1], "at least 2"),
        (VALID_BATCH / VALID_BATCH, "NaN"),
        (VALID_BATCH.log(), "infinite"),
        (VALID_BATCH[0, 0], r"shape \[32, 32\]"),
        (VALID_BATCH.permute(0, 2, 3, 1), r"shape \[4, 32, 32, 3\]"),
        (VALID_BATCH.int(), "unnormalized torch.int32"),
        (VALID_BATCH.numpy()[:0], "no images"),
        (VALID_BATCH.numpy() > 0, "bool"),
        ({"photo": VALID_BATCH}, "keys .*photo.* pixel_values"),
        (None, "NoneType"),
    ],
)
def test_invalid_batches_are_rejected(model, batch, message, in_list):
    with pytest.raises(DataError, match=message):
        sample_calibration_images(model, [batch] if in_list else batch, 8, seed=0)


def test_exhausted_generator_is_rejected(model):
    generator = SOURCES["generator"]()
    sample_calibration_images(model, generator, 8, seed=0)
    with pytest.raises(DataError, match="exhausted"):
        sample_calibration_images(model, generator, 8, seed=0)


def test_mixed_sizes_cannot_be_returned_as_one_tensor():
    model = timm.create_model("test_vit", dynamic_img_size=True)
    assert sample_calibration_images(model, VALID_BATCH, 8, seed=0).shape == VALID_BATCH.shape
    with pytest.raises(DataError, match="mix"):
        sample_calibration_images(model, [VALID_BATCH, VALID_BATCH[..., :16]], 8, seed=0)


@pytest.mark.parametrize(
    ("dynamic_size", "width", "message"), [(False, 16, "not 32x16"), (True, 20, "32x20 .* not whole")]
)
def test_calibration_rejects_same_sizes_as_forward(dynamic_size, width, message):
    model = timm.create_model("test_vit", img_size=32, dynamic_img_size=dynamic_size)
    with pytest.raises(DataError, match=message):
        spq.quantize(model, torch.randn(4, 3, 32, width))
