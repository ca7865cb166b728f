"""Quantizing the models of transformers, torchvision and open_clip in place."""

import inspect
import pickle
from copy import deepcopy
from dataclasses import asdict

import open_clip
import pytest
import torch
import transformers
from PIL import Image
from torch import nn
from torchvision.models import swin_transformer
from torchvision.models.vision_transformer import ConvStemConfig

import spq_runtime as spq
from bench.libraries import compare_launches
from bench.small_library_models import (
    MODEL_FACTORIES,
    make_open_clip_vit,
    make_pixel_values,
    make_torchvision_swin,
    make_torchvision_vit,
    make_transformers_model,
    measure_simulation_error,
)
from spq_kernels.runtime.program_cache import override_executor
from spq_kernels.runtime.recorder import collect_launches
from spq_kernels.testing.fake_device import create_null_executor
from spq_kernels.torch_compat import tree_leaves
from spq_runtime.data.samples import CALIBRATION_PHOTOGRAPHS, get_photograph_path
from tests.kernel_runner import RTX_3090
from tests.runtime.test_compile import stub_compiler  # noqa: F401
from tests.small_models import compute_relative_error, make_swin, make_vit

pytestmark = pytest.mark.usefixtures("no_gradients")

W8A8_TOLERANCE = 0.03


def quantize_copy(model, images=None):
    return spq.quantize(deepcopy(model), make_pixel_values() if images is None else images)


def assert_outputs_close(actual, expected, tolerance=W8A8_TOLERANCE):
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
    for actual_leaf, expected_leaf in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        assert (actual_leaf is None) == (expected_leaf is None)
        assert expected_leaf is None or compute_relative_error(actual_leaf, expected_leaf) <= tolerance


@pytest.mark.parametrize("name", MODEL_FACTORIES)
def test_quantized_model_keeps_class_signature_and_outputs(name):
    float_model, images = MODEL_FACTORIES[name](), make_pixel_values()
    assert measure_simulation_error(float_model, images) < 1e-4
    model = quantize_copy(float_model)
    assert type(model) is type(float_model)
    assert inspect.signature(model.forward) == inspect.signature(float_model.forward)
    assert any(tensor.dtype == torch.int8 for tensor in model.state_dict().values())
    assert sum(map(torch.numel, model.parameters())) < sum(map(torch.numel, float_model.parameters())) * 0.6
    assert_outputs_close(model(images), float_model(images))
    if hasattr(model, "config"):
        for options in ({"output_hidden_states": True}, {"output_hidden_states": [0, -1]}, {"return_dict": False}):
            assert_outputs_close(model(pixel_values=images, **options), float_model(images, **options))


@pytest.mark.parametrize(
    "class_name",
    [
        "DeiTForImageClassificationWithTeacher",
        "Dinov2WithRegistersForImageClassification",
        "CLIPVisionModelWithProjection",
    ],
)
def test_task_model_runs_its_own_head(class_name):
    # With the default of 2 labels, the logits' norm, and so their relative error, varies twofold with the seed.
    float_model, images = make_transformers_model(class_name, num_labels=32), make_pixel_values()
    assert_outputs_close(quantize_copy(float_model)(images), float_model(images))


@pytest.mark.parametrize("class_name", ["CLIPModel", "SiglipModel"])
def test_dual_encoder_is_calibrated_without_text(class_name):
    float_model, images, text = make_transformers_model(class_name), make_pixel_values(), torch.tensor([[2, 3, 1]])
    actual, expected = quantize_copy(float_model)(text, images), float_model(text, images)
    assert torch.equal(actual.text_embeds, expected.text_embeds)
    assert 0 < compute_relative_error(actual.image_embeds, expected.image_embeds) < W8A8_TOLERANCE


@pytest.mark.parametrize(
    "class_name", ["ViTForImageClassification", "CLIPVisionModel", "SiglipVisionModel", "Dinov2WithRegistersModel"]
)
def test_other_image_sizes_resample_positions_as_the_library_does(class_name):
    float_model = make_transformers_model(class_name)
    for name, parameter in float_model.named_parameters():
        if "position_embedding" in name:
            parameter.normal_(std=3)  # so that another resampling filter exceeds the tolerance
    model = quantize_copy(float_model)
    options = {"output_hidden_states": True} | ({} if "Dino" in class_name else {"interpolate_pos_encoding": True})
    for images in (make_pixel_values(2, 51, 40), make_pixel_values(2, 16, 24)):
        actual, expected = (candidate(images, **options).hidden_states for candidate in (model, float_model))
        assert_outputs_close(actual[0], expected[0], 2e-3)
        assert_outputs_close(actual[-1], expected[-1])
    if "Dino" not in class_name:
        with pytest.raises(spq.DataError, match="32x32 images, not 16x24.*interpolate_pos_encoding=True"):
            model(images)


def test_classifier_honors_labels_hooks_and_a_replaced_head():
    float_model, images = make_transformers_model("ViTForImageClassification"), make_pixel_values()
    model, labels = quantize_copy(float_model), torch.arange(8) % 2
    assert_outputs_close(model(images, labels), float_model(images, labels))
    model.classifier = float_model.classifier = nn.Sequential(nn.Linear(64, 5), nn.Tanh())
    assert_outputs_close(model(images), float_model(images))
    model.classifier, outputs = nn.Linear(64, 5), []
    model.vit.register_forward_hook(lambda _, __, output: outputs.append(output))
    assert torch.equal(model(images).logits, model.classifier(outputs[0].last_hidden_state[:, 0]))
    with torch.enable_grad():
        model.train()(images).logits.sum().backward()
    assert model.classifier.weight.grad.any()


def test_options_that_the_kernels_cannot_honor_raise():
    model, images = quantize_copy(make_transformers_model("ViTForImageClassification")), make_pixel_values()
    for name, value in {"output_attentions": True, "attention_mask": torch.ones(8, 17), "is_causal": True}.items():
        with pytest.raises(spq.UnsupportedModelError, match=f"cannot honor {name}"):
            model(images, **{name: value})
    with pytest.raises(spq.UnsupportedModelError, match="cannot honor bool_masked_pos"):
        model.vit(images, torch.ones(8, 16, dtype=torch.bool))
    with pytest.raises(spq.UnsupportedModelError, match="already quantized"):
        spq.quantize(model, images)


@pytest.mark.parametrize("output_fmt", ["NCHW", "NLC"])
def test_open_clip_intermediates_match(output_fmt):
    float_model, images = make_open_clip_vit(), make_pixel_values()
    model = quantize_copy(float_model)
    for options in (
        {"normalize_intermediates": True, "output_extra_tokens": True},
        {"indices": [0], "stop_early": True},
        {"indices": 1, "intermediates_only": True},
    ):
        outputs = (x.forward_intermediates(images, output_fmt=output_fmt, **options) for x in (model, float_model))
        assert_outputs_close(*outputs)


def test_open_clip_model_is_calibrated_with_its_own_preprocessing():
    vision = {"image_size": 32, "patch_size": 8, "width": 64, "layers": 1}
    float_model = open_clip.CLIP(16, vision, {"vocab_size": 8, "width": 16, "heads": 1, "layers": 1}).eval()
    config = open_clip.transform.PreprocessCfg(size=32, mean=(0.2,) * 3, std=(0.3,) * 3, resize_mode="squash")
    open_clip.set_model_preprocess_cfg(float_model, asdict(config))
    transform = open_clip.transform.image_transform_v2(config, is_train=False)
    paths = list(map(get_photograph_path, CALIBRATION_PHOTOGRAPHS))
    model = quantize_copy(float_model, paths)
    expected = spq.quantize(deepcopy(float_model), paths, transform=transform)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    images = torch.stack([transform(Image.open(path)) for path in paths])
    assert_outputs_close(model.encode_image(images), float_model.encode_image(images))


class Ensemble(nn.Module):
    def __init__(self):
        super().__init__()
        self.dino, self.swin, self.vit = make_transformers_model("Dinov2Model"), make_torchvision_swin(), make_vit()

    def forward(self, images):
        embeddings = self.dino(pixel_values=images[:, :, :24] * 2).pooler_output
        return embeddings, self.swin(images), self.vit(images)


def test_backbones_of_several_libraries_are_quantized_saved_and_loaded(tmp_path):
    float_model, images = Ensemble(), make_pixel_values()
    model = quantize_copy(float_model)
    assert model.dino.quantized.patch_embed.img_size == (24, 32)
    assert hasattr(model.vit, "record")
    assert_outputs_close(model(images), float_model(images))
    spq.save(model, tmp_path / "model.safetensors")
    assert_outputs_close(spq.load(tmp_path / "model.safetensors", into=Ensemble())(images), model(images), 0)


@pytest.mark.parametrize("name", ["torchvision ViT", "open_clip", "SwinForImageClassification"])
def test_copies_and_loaded_models_give_equal_outputs(name, tmp_path):
    model, images = quantize_copy(MODEL_FACTORIES[name]()), make_pixel_values()
    spq.save(model, tmp_path / "model.safetensors")
    copies = deepcopy(model), pickle.loads(pickle.dumps(model))
    loaded, expected = spq.load(tmp_path / "model.safetensors", into=MODEL_FACTORIES[name]()), model(images)
    for parameter in model.parameters():
        parameter.zero_()
    for candidate in (*copies, loaded):
        assert_outputs_close(candidate(images), expected, 0)


def test_load_into_another_architecture_leaves_it_unchanged(tmp_path):
    spq.save(quantize_copy(make_transformers_model("ViTModel")), tmp_path / "model.safetensors")
    model, images = make_transformers_model("ViTModel", hidden_act="silu"), make_pixel_values()
    expected = model(images)
    with pytest.raises(spq.ModelFileError, match="activation"):
        spq.load(tmp_path / "model.safetensors", into=model)
    assert_outputs_close(model(images), expected, 0)


def test_half_precision_model_keeps_its_dtype():
    float_model, images = make_transformers_model("DINOv3ViTModel").bfloat16(), make_pixel_values()
    output = quantize_copy(float_model)(images).pooler_output
    assert output.dtype == torch.bfloat16
    assert compute_relative_error(output, float_model.float()(images).pooler_output) < W8A8_TOLERANCE


def test_model_that_has_returned_hidden_states_is_accepted():
    model, images = make_transformers_model("ViTModel"), make_pixel_values()
    expected = model(images, output_hidden_states=True)  # transformers leaves hooks on the blocks
    assert_outputs_close(spq.quantize(model, images)(images, output_hidden_states=True), expected)


class CustomViT(transformers.ViTModel):
    pass


def make_modified_vit(modify):
    model = make_transformers_model("ViTForImageClassification")
    modify(model)
    return model


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: CustomViT(make_transformers_model("ViTModel").config), "CustomViT"),
        (lambda: make_modified_vit(lambda x: setattr(x, "vit", CustomViT(x.config))), "CustomViT as vit"),
        (lambda: make_modified_vit(lambda x: x.vit.layers[1].register_forward_hook(print)), "layers.1.*hooks"),
        (lambda: make_modified_vit(lambda x: setattr(x.vit.layers[0].attention, "scaling", 1.0)), "does not compute"),
        (lambda: make_transformers_model("ViTModel", hidden_act="relu"), "ReLU as layers.0.mlp.activation_fn"),
        (lambda: make_transformers_model("CLIPVisionModel", is_causal=True), "is_causal"),
        (lambda: make_transformers_model("SwinModel", use_absolute_embeddings=True), "use_absolute_embeddings"),
        (lambda: make_transformers_model("SwinBackbone"), "always_partition"),
        (lambda: make_transformers_model("Dinov2Backbone"), "Dinov2Backbone"),
        (lambda: make_torchvision_swin(window_size=3), r"shifted windows of \(3, 3\)"),
        (lambda: make_torchvision_swin(block=swin_transformer.SwinTransformerBlockV2), "SwinTransformerBlockV2"),
        (lambda: make_torchvision_vit(conv_stem_configs=[ConvStemConfig(8, 8, 8)]), "Conv2dNormActivation"),
        (lambda: make_open_clip_vit(qk_norm=True), "CustomResidualAttentionBlock"),
    ],
)
def test_unsupported_model_is_refused_by_name_and_unchanged(build, message):
    model = build()
    keys = list(model.state_dict())
    with pytest.raises(spq.UnsupportedModelError, match=message):
        spq.quantize(model, make_pixel_values())
    assert list(model.state_dict()) == keys
    assert not any("forward" in vars(module) for module in model.modules())


def test_images_of_the_wrong_size_are_refused():
    with pytest.raises(spq.DataError, match=r"\[3, 40, 40\].*\[3, 32, 32\]"):
        spq.quantize(make_torchvision_vit(), make_pixel_values(height=40))


@pytest.mark.parametrize("name", ["ViTForImageClassification", "torchvision ViT", "torchvision Swin"])
def test_classifier_launches_the_kernels_of_the_timm_model(name):
    if "Swin" in name:
        timm_model = make_swin(embed_dim=32)
    else:
        timm_model = make_vit(embed_dim=64, num_heads=2, mlp_ratio=1.5, num_classes=10 if "torchvision" in name else 2)
    model = MODEL_FACTORIES[name]() if "torchvision" in name else make_transformers_model(name, layer_norm_eps=1e-6)
    launch_count, timm_launch_count, equal_count = compare_launches(model, timm_model, "forward")
    assert launch_count == timm_launch_count == equal_count > 10


@pytest.mark.usefixtures("stub_compiler")
@pytest.mark.parametrize(
    "name", ["ViTForImageClassification", "Dinov2Model image_size", "SwinForImageClassification", "open_clip"]
)
def test_compiled_kernels_cover_every_call(name, tmp_path):
    path, takes_any_size = tmp_path / "model.safetensors", name.startswith(("ViT", "Dino"))
    spq.save(quantize_copy(MODEL_FACTORIES[name]()), path)
    spq.compile(path, tmp_path, arch="sm_86", max_batch_size=2, max_image_size=32 if takes_any_size else None)
    model = spq.load(path, into=MODEL_FACTORIES[name](), kernels=tmp_path)
    with override_executor(create_null_executor(RTX_3090)), collect_launches() as launches:
        model(images := make_pixel_values(2))
        if name == "open_clip":
            model.forward_intermediates(images)
        else:
            model(images, output_hidden_states=True)
            model.base_model(images)
        if takes_any_size:
            model(make_pixel_values(1, 16, 24), interpolate_pos_encoding=True)
    assert launches


@pytest.mark.slow
def test_quantized_model_can_be_exported_and_compiled():
    model, images = quantize_copy(MODEL_FACTORIES["Dinov2Model image_size"]()), make_pixel_values(2)
    for traced in (
        torch.export.export(model, (images,)).module(),
        torch.compile(model, backend="eager", fullgraph=True),
    ):
        assert_outputs_close(traced(images), model(images), 1e-6)
