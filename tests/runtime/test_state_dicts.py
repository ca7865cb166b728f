"""PyTorch's and timm's utilities that work through a quantized model's state dict or buffers."""

from copy import deepcopy
from functools import partial

import pytest
import torch
from timm.utils import ModelEmaV2, ModelEmaV3
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_avg_fn, get_ema_multi_avg_fn

import spq_runtime as spq
from tests.small_models import make_images, make_swin, make_vit, quantize_with_random_images

MODEL_BUILDERS = {
    "vit": lambda: quantize_with_random_images(make_vit(depth=1)),
    "swin": lambda: quantize_with_random_images(make_swin(depths=(1, 1)), scales="minmax"),
    "beit": lambda: quantize_with_random_images(
        make_vit("beit_base_patch16_224", depth=1, embed_dim=64, num_heads=2), weight_bits=4, activation_bits=4
    ),
}


@pytest.fixture(scope="module", params=MODEL_BUILDERS)
def model_case(request):
    torch.manual_seed(0)
    model = MODEL_BUILDERS[request.param]()
    images = make_images(model, 3)
    return model, images, model(images)


def assert_same_encoder(actual, expected):
    torch.testing.assert_close(*(dict(x.encoder.named_buffers()) for x in (actual, expected)), rtol=0, atol=0)


@pytest.mark.parametrize("assign", [True, False])
def test_state_dict_restores_model_from_meta_device(model_case, assign):
    model, images, expected = model_case
    restored = deepcopy(model).to("meta")
    if not assign:
        for buffer in restored.to_empty(device="cpu").buffers():
            buffer.fill_(3)
    restored.load_state_dict(model.state_dict(), assign=assign)
    assert_same_encoder(restored, model)
    assert torch.equal(restored(images), expected)


@pytest.mark.parametrize(
    "cast",
    [
        torch.Tensor.half,
        torch.Tensor.float,
        lambda x: x.half() if x.is_floating_point() else x,
        lambda x: x.bfloat16() if x.is_floating_point() else x,
    ],
    ids=["all half", "all float", "floats half", "floats bfloat16"],
)
def test_lossy_cast_of_state_dict_is_rejected(model_case, cast):
    model, images, expected = deepcopy(model_case)
    with pytest.raises(spq.ModelFileError, match="in the state dict, but must be"):
        model.load_state_dict({key: cast(tensor) for key, tensor in model.state_dict().items()})
    assert torch.equal(model(images), expected)


def test_record_is_reset_only_by_another_calibration(model_case):
    model = deepcopy(model_case[0])
    state = model.state_dict()
    model.load_state_dict(state)
    assert model.record.error is not None
    state["encoder.embedding.bias"] += 1
    model.load_state_dict(state)
    assert model.record.error is None


def test_lossless_cast_of_state_dict_loads(model_case):
    model = deepcopy(model_case[0])
    state = {key: x.float() if x.is_floating_point() else x for key, x in model.state_dict().items()}
    model.load_state_dict(state, assign=True)
    assert_same_encoder(model, model_case[0])


@pytest.mark.parametrize(
    "make_average",
    [
        ModelEmaV2,
        ModelEmaV3,
        partial(ModelEmaV3, exclude_buffers=True),
        AveragedModel,
        partial(AveragedModel, multi_avg_fn=get_ema_multi_avg_fn()),
    ],
    ids=["v2", "v3", "v3 without buffers", "swa", "ema"],
)
def test_weight_averaging_leaves_encoder_unchanged(model_case, make_average):
    model, images, expected = model_case
    container = nn.Sequential(model)
    average = make_average(container)
    for _ in range(3):
        (average.update_parameters if isinstance(average, AveragedModel) else average.update)(container)
    assert_same_encoder(average.module[0], model)
    torch.testing.assert_close(average(images), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("options", [{"multi_avg_fn": get_ema_multi_avg_fn()}, {"avg_fn": get_ema_avg_fn()}])
def test_averaged_buffers_are_rejected_until_state_dict_is_loaded(model_case, options, tmp_path):
    model, images, expected = model_case
    average = AveragedModel(model, use_buffers=True, **options)
    average.update_parameters(model)  # the first update copies
    assert torch.equal(average(images), expected)
    average.update_parameters(model)
    for action in (partial(average, images), average.state_dict, partial(spq.save, average.module, tmp_path / "model")):
        with pytest.raises(spq.UnsupportedModelError, match="use_buffers=False"):
            action()
    average.module.load_state_dict(model.state_dict())
    assert torch.equal(average(images), expected)
