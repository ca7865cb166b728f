import io
import pickle

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import spq_runtime as spq
from tests.small_models import make_vit, quantize_with_random_images

IMAGE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 56, 3), dtype=np.uint8))


@pytest.fixture(scope="module", params=[False, True], ids=["float", "quantized"])
def models(request):
    """A model that takes only 32x32 images, and one that takes any multiple of 8."""
    torch.manual_seed(0)
    float_models = make_vit(depth=1), make_vit(depth=1, dynamic_img_size=True)
    return [quantize_with_random_images(model) if request.param else model for model in float_models]


def test_bytes_and_binary_files_match_path(model, tmp_path):
    IMAGE.save(path := tmp_path / "a.png")
    preprocess, data = spq.Preprocessor(model), path.read_bytes()
    with path.open("rb") as file:
        for source in (data, bytearray(data), memoryview(data), io.BytesIO(data), file):
            assert torch.equal(preprocess(source), preprocess(path))
        assert not file.closed


@pytest.mark.parametrize(
    "source, message",
    [(b"junk" * 999, "in memory: cannot identify"), (io.StringIO("a"), "StringIO"), (None, "NoneType")],
    ids=["bytes", "text", "none"],
)
def test_invalid_source_is_rejected(model, source, message):
    with pytest.raises(spq.DataError, match=message) as caught:
        spq.Preprocessor(model)(source)
    assert len(str(caught.value)) < 200


@pytest.mark.parametrize("image_size, shape", [(48, (3, 48, 48)), ((16, 40), (3, 16, 40))])
def test_image_size_matches_timm_transform(models, image_size, shape):
    model = models[1]
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model, {"input_size": shape}))
    image = pickle.loads(pickle.dumps(spq.Preprocessor(model, image_size)))(IMAGE)
    assert image.shape == shape and torch.equal(image, transform(IMAGE))
    assert model(image[None]).shape == (1, 10)


def test_unsupported_image_size_is_rejected(models):
    fixed_model, dynamic_model = models
    assert spq.Preprocessor(fixed_model, 32).shape == (3, 32, 32)
    with pytest.raises(spq.ConfigError, match="image_size 48 .*32x32.*dynamic_img_size=True"):
        spq.Preprocessor(fixed_model, 48)
    for image_size in (44, 4, 0, -8, 32.0, True, "32", (3, 32, 32), 80_000):
        with pytest.raises(spq.ConfigError, match="image_size"):
            spq.Preprocessor(dynamic_model, image_size)
