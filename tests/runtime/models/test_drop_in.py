"""Code written for the float model works unchanged on a quantized model and on a loaded one."""

import copy
from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter

import pytest
import timm
import torch
from timm.models._features import FeatureGetterNet
from torch.utils._pytree import tree_flatten

import spq_runtime as spq
from tests.small_models import compute_relative_error, make_images, make_swin, make_vit, quantize_with_random_images


@pytest.fixture(scope="module", params=["vit", "swin", "vit loaded", "swin loaded"])
def model_case(request, tmp_path_factory):
    torch.manual_seed(0)
    float_model = (make_vit(reg_tokens=2) if "vit" in request.param else make_swin()).requires_grad_(False)
    float_model.pretrained_cfg["input_size"] = (3, 32, 32)  # as `load` would correct it
    model = quantize_with_random_images(copy.deepcopy(float_model))
    if "loaded" in request.param:
        path = tmp_path_factory.mktemp("saved") / "model"
        spq.save(model, path)
        model = spq.load(path)
    return float_model, model, make_images(float_model, 4)


def assert_outputs_close(actual, expected):
    (actual, actual_structure), (expected, expected_structure) = tree_flatten(actual), tree_flatten(expected)
    assert actual_structure == expected_structure and expected
    for y, x in zip(actual, expected, strict=True):
        assert y.dtype == x.dtype and compute_relative_error(y, x) < 0.06


@pytest.mark.parametrize(
    "call",
    [
        lambda model, x: model.forward_head(model.forward_features(x)),
        lambda model, x: model.forward_head(model.forward_features(x), pre_logits=True),
        lambda model, x: model.forward_intermediates(x),
        lambda model, x: model.forward_intermediates(x, [0], stop_early=True),
        lambda model, x: model.forward_intermediates(x, [-1, 0], norm=True, intermediates_only=True),
        lambda model, x: FeatureGetterNet(copy.deepcopy(model), (0,))(x),
    ],
)
def test_features_match_float_model(model_case, call):
    float_model, model, images = model_case
    assert_outputs_close(call(model, images), call(float_model, images))


def test_vit_intermediate_output_formats_match_float_model():
    float_model = make_vit(reg_tokens=2).requires_grad_(False)
    model, images = quantize_with_random_images(copy.deepcopy(float_model)), make_images(float_model, 2)
    for options in ({"output_fmt": "NLC"}, {"output_dict": True}):
        assert_outputs_close(
            *(m.forward_intermediates(images, return_prefix_tokens=True, **options) for m in (model, float_model))
        )
    with pytest.raises(spq.UnsupportedModelError, match="attn_mask"):
        model(images, is_causal=True)


@pytest.mark.parametrize("make_model", [make_vit, make_swin])
@pytest.mark.parametrize("indices", [(0, 1), (0,), (-1,)])
def test_features_only_matches_float_model(make_model, indices, tmp_path):
    float_model = make_model(features_only=True, out_indices=indices).requires_grad_(False)
    model, images = quantize_with_random_images(copy.deepcopy(float_model)), make_images(float_model, 2)
    spq.save(model, tmp_path / "model")
    for candidate in (model, spq.load(tmp_path / "model")):
        assert_outputs_close(candidate(images), float_model(images))
        assert candidate.feature_info.channels() == float_model.feature_info.channels()
        assert candidate.feature_info.reduction() == float_model.feature_info.reduction()


def test_timm_attributes_match_float_model(model_case):
    float_model, model, _ = model_case
    assert isinstance(model, type(float_model))
    assert timm.data.resolve_model_data_config(model) == timm.data.resolve_model_data_config(float_model)
    for name in ("pretrained_cfg", "num_features", "num_classes", "head_hidden_size", "global_pool", "feature_info"):
        assert getattr(model, name) == getattr(float_model, name)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_folded_parameters_report_dtype_and_device(model_case, dtype):
    float_model, model = (copy.deepcopy(candidate).to(dtype) for candidate in model_case[:2])
    for name in ("pos_embed", "cls_token"):
        assert hasattr(model, name) == hasattr(float_model, name)
    names = ["patch_embed.proj.weight", *(name for name in ("pos_embed", "cls_token") if hasattr(float_model, name))]
    for name in names:
        parameter = attrgetter(name)(model)
        assert (parameter.dtype, parameter.device) == (dtype, torch.device("cpu"))
        with pytest.raises(AttributeError, match="folded into the quantized encoder"):
            parameter.sum()


def test_set_grad_checkpointing_does_not_change_output(model_case):
    _, model, images = model_case
    model_copy = copy.deepcopy(model)
    model_copy.set_grad_checkpointing(True)
    assert torch.equal(model_copy(images), model(images))


def test_block_hook_requiring_grad_is_rejected():
    model, prompt = quantize_with_random_images(make_vit()), torch.zeros(1, requires_grad=True)
    images = make_images(model, 2)
    model.blocks[0].register_forward_hook(lambda module, inputs, output: output + prompt)
    with pytest.raises(spq.UnsupportedModelError, match="no gradients"):
        model(images)
    with torch.no_grad():
        assert model(images).isfinite().all()


def test_deepcopy_and_state_dict_preserve_output(model_case):
    float_model, model, images = model_case
    other = quantize_with_random_images(copy.deepcopy(float_model), seed=1)
    assert not torch.equal(other(images), model(images))
    other.load_state_dict(model.state_dict())
    assert torch.equal(other(images), model(images)) and torch.equal(copy.deepcopy(model)(images), model(images))


def test_state_dict_with_different_config_is_rejected(model_case):
    float_model, model, images = model_case
    other = quantize_with_random_images(copy.deepcopy(float_model), activation_bits=4)
    before = other(images)
    with pytest.raises(spq.ModelFileError, match="quantized differently"):
        other.load_state_dict(model.state_dict())
    assert torch.equal(other(images), before)


def test_reset_classifier_is_used_and_saved(model_case, tmp_path):
    model, images = copy.deepcopy(model_case[1]), model_case[2]
    model.reset_classifier(3)
    assert compute_relative_error(model(images), model.forward_head(model.forward_features(images))) < 1e-4
    spq.save(model, tmp_path / "model")
    assert torch.equal(spq.load(tmp_path / "model")(images), model(images))


def test_head_hook_is_called(model_case):
    model, observed = copy.deepcopy(model_case[1]), []
    model.get_classifier().register_forward_hook(lambda _, inputs, __: observed.append(inputs[0].shape))
    model(model_case[2])
    assert observed == [(4, model.num_features)]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_dtype_cast_preserves_scales_and_codes(model_case, dtype):
    _, model, images = model_case
    cast = copy.deepcopy(model).to(dtype)
    torch.testing.assert_close(cast.encoder.state_dict(), model.encoder.state_dict(), rtol=0, atol=0)
    assert (
        cast(images.to(dtype)).dtype == dtype and compute_relative_error(cast(images.to(dtype)), model(images)) < 0.05
    )
    assert cast.forward_head(cast.forward_features(images)).dtype == dtype


def test_output_is_independent_of_autocast_layout_and_thread(model_case):
    _, model, images = model_case
    expected = model(images)
    with torch.autocast("cpu", torch.bfloat16), torch.inference_mode():
        assert torch.equal(model(images), expected)
    for other in (
        images.to(memory_format=torch.channels_last),
        images.repeat_interleave(2, 3)[..., ::2],
        images.half(),
    ):
        assert torch.equal(model(other), expected)
    with ThreadPoolExecutor(4) as threads:
        assert all(torch.equal(actual, expected) for actual in threads.map(model, [images] * 8))


def test_output_is_independent_of_other_images_in_batch(model_case):
    _, model, images = model_case
    corrupted = images.clone()
    corrupted[1], corrupted[2, 0, 5, 5] = torch.nan, torch.nan
    assert model(corrupted)[1:3].isnan().all() and model.forward_features(corrupted)[1:3].isnan().all()
    assert torch.equal(model(corrupted)[[0, 3]], model(images)[[0, 3]])
    torch.testing.assert_close(model(images[:1]), model(images)[:1], atol=1e-4, rtol=0)
    assert model(images[:0]).shape == (0, 10)


@pytest.mark.slow
def test_model_compiles_without_graph_breaks(model_case):
    _, model, images = model_case
    graphs = []

    def backend(graph, inputs):
        graphs.append(str(graph.graph))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    for batch in (images, images[:3], images[:2]):
        assert torch.equal(compiled(batch), model(batch))
    assert "spq.linear_qkv" in graphs[0] and len(graphs) <= 2


@pytest.mark.parametrize(
    ("misuse", "expected_type", "hint"),
    [
        (lambda model, x: model(x.clone().requires_grad_()), spq.UnsupportedModelError, "detach"),
        (lambda model, x: spq.quantize(model, x), spq.UnsupportedModelError, "already quantized"),
        (lambda model, x: model.set_input_size(64), spq.UnsupportedModelError, "before quantize"),
        (lambda model, x: model(x[..., :16]), spq.DataError, "resize"),
        (lambda model, x: model(x[0]), spq.DataError, "batch, 3"),
        (lambda model, x: model(x.int()), spq.DataError, "normalized"),
        (lambda model, x: model(x.to("meta")), spq.DataError, "move"),
    ],
)
def test_misuse_raises_error_with_hint(model_case, misuse, expected_type, hint):
    with pytest.raises(expected_type, match=hint):
        misuse(*model_case[1:])
