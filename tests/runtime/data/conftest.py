import pytest
import timm


@pytest.fixture(scope="module")
def model():
    return timm.create_model("vit_tiny_patch16_224", depth=1, img_size=32)
