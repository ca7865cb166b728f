"""Image processors, `save_pretrained`, pipelines and the commands, for transformers models."""

import json
import subprocess
import sys
from copy import deepcopy

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from torchvision import transforms

import spq_runtime as spq
from bench.accuracy.architectures import randomize
from bench.small_library_models import make_pixel_values, make_torchvision_vit, make_transformers_model
from spq_runtime.cli import main
from spq_runtime.data.samples import CALIBRATION_PHOTOGRAPHS, get_photograph_path
from tests.small_models import compute_relative_error, make_vit

pytestmark = pytest.mark.usefixtures("no_gradients")

PATHS = [get_photograph_path(name) for name in CALIBRATION_PHOTOGRAPHS]
PROCESSOR = transformers.BitImageProcessor(size={"shortest_edge": 40}, crop_size=32, image_mean=0.3, image_std=0.4)
TRANSFORM = transforms.Compose([transforms.Resize((32, 32)), transforms.ToTensor()])


def preprocess(paths):
    return torch.cat([PROCESSOR(Image.open(path), return_tensors="pt").pixel_values for path in paths])


def save_float_model(directory, class_name, **options):
    model = make_transformers_model(class_name, **options)
    model.save_pretrained(directory)
    PROCESSOR.save_pretrained(directory)
    return model


def make_timm_wrapper():
    model_args = {"img_size": 32, "patch_size": 8, "embed_dim": 48, "depth": 1}
    config = transformers.TimmWrapperConfig(architecture="vit_tiny_patch16_224", model_args=model_args, num_labels=4)
    config.pretrained_cfg = {"input_size": [3, 32, 32], "mean": [0.1] * 3, "std": [0.2] * 3}
    return randomize(transformers.TimmWrapperForImageClassification(config).eval())


def assert_equal_state(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.fixture
def image_directory(tmp_path):
    for index, path in enumerate(PATHS):
        (directory := tmp_path / "images" / ("cat", "dog")[index // 3]).mkdir(parents=True, exist_ok=True)
        (directory / path.name).symlink_to(path)
    return tmp_path / "images"


def test_image_files_get_the_models_own_processor(tmp_path):
    float_model = save_float_model(tmp_path, "Dinov2Model")
    expected = spq.quantize(deepcopy(float_model), list(preprocess(PATHS)))
    assert_equal_state(spq.quantize(transformers.AutoModel.from_pretrained(tmp_path), PATHS), expected)
    assert_equal_state(spq.quantize(float_model, PATHS, transform=PROCESSOR), expected)


@pytest.mark.parametrize("build", [make_torchvision_vit, make_vit])
def test_image_files_get_the_given_transform(build):
    model, tensors = build(), [TRANSFORM(Image.open(path).convert("RGB")) for path in PATHS]
    assert_equal_state(spq.quantize(deepcopy(model), PATHS, transform=TRANSFORM), spq.quantize(model, tensors))


def test_preprocessing_is_never_guessed(tmp_path):
    for model in (make_torchvision_vit(), make_transformers_model("ViTModel")):
        with pytest.raises(spq.DataError, match="pass transform"):
            spq.quantize(model, PATHS)
        with pytest.raises(spq.DataError, match="uint8"):
            spq.quantize(model, torch.randint(256, (8, 3, 32, 32), dtype=torch.uint8))
    with pytest.raises(spq.DataError, match="transform must return .* got Image"):
        spq.quantize(model, PATHS, transform=transforms.Resize(32))
    with pytest.raises(spq.ConfigError, match="transform must be callable"):
        spq.quantize(model, PATHS, transform="imagenet")
    model.save_pretrained(tmp_path)
    with pytest.raises(spq.DataError, match="cannot load the image processor"):
        spq.quantize(transformers.AutoModel.from_pretrained(tmp_path), PATHS)


@pytest.mark.parametrize(
    "class_name",
    ["ViTForImageClassification", "SwinModel", "Dinov2Model", "DINOv3ViTModel", "CLIPModel", "TimmWrapper"],
)
def test_save_pretrained_round_trips(class_name, tmp_path):
    model = make_timm_wrapper() if class_name == "TimmWrapper" else make_transformers_model(class_name)
    inputs = {"pixel_values": make_pixel_values()}
    if class_name == "CLIPModel":
        inputs["input_ids"] = torch.tensor([[2, 1]])
    spq.quantize(model, inputs["pixel_values"], spq.Config(weight_bits=4))
    loaded = model
    for directory in (tmp_path / "first", tmp_path / "second"):
        loaded.save_pretrained(directory)
        loaded, report = type(model).from_pretrained(directory, output_loading_info=True)
        assert not any(report.values())
        assert torch.equal(loaded(**inputs)[0], model(**inputs)[0])


@pytest.mark.parametrize(
    ("class_name", "member"),
    [("TimmWrapper", "timm_model"), ("CLIPModel", "vision_model"), ("ViTForImageClassification", "vit")],
)
def test_save_pretrained_rejects_parent_of_quantized_submodule(class_name, member, tmp_path):
    model = make_timm_wrapper() if class_name == "TimmWrapper" else make_transformers_model(class_name)
    spq.quantize(getattr(model, member), make_pixel_values())
    with pytest.raises(spq.UnsupportedModelError, match=f"only a submodule of this {type(model).__name__}"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.glob("*.safetensors"))


def test_base_model_loads_from_a_classifiers_directory(tmp_path):
    model, images = make_transformers_model("SwinForImageClassification"), make_pixel_values()
    spq.quantize(model, images).save_pretrained(tmp_path)
    assert torch.equal(transformers.AutoModel.from_pretrained(tmp_path)(images)[0], model.swin(images)[0])
    assert transformers.AutoModel.from_pretrained(tmp_path, dtype="float16")(images)[0].dtype == torch.float16


def test_load_restores_a_saved_directory_into_a_meta_model(tmp_path):
    save_float_model(tmp_path / "float", "Dinov2Model")
    model, images = transformers.AutoModel.from_pretrained(tmp_path / "float"), make_pixel_values()
    spq.quantize(model, images).save_pretrained(tmp_path / "quantized")
    with torch.device("meta"):
        meta_model = transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(tmp_path / "quantized"))
    assert torch.equal(spq.load(tmp_path / "quantized", into=meta_model)(images)[0], model(images)[0])


def test_damaged_weights_file_is_refused(tmp_path):
    spq.quantize(make_transformers_model("ViTModel"), make_pixel_values()).save_pretrained(tmp_path)
    path = tmp_path / "model.spq.safetensors"
    path.write_bytes(path.read_bytes()[:-8] + b"\x01" * 8)
    with pytest.raises(spq.ModelFileError, match="checksum"):
        transformers.AutoModel.from_pretrained(tmp_path)


@pytest.mark.parametrize("is_timm", [False, True])
def test_pipeline_is_quantized_saved_and_loaded(is_timm, tmp_path):
    if is_timm:
        make_timm_wrapper().save_pretrained(tmp_path / "float")
    else:
        save_float_model(tmp_path / "float", "ViTForImageClassification")
    classify = transformers.pipeline("image-classification", str(tmp_path / "float"), device="cpu")
    expected = classify(str(PATHS[0]))
    assert spq.quantize(classify, PATHS) is classify
    actual = classify(str(PATHS[0]))
    assert actual != expected
    assert actual[0] == {"label": expected[0]["label"], "score": pytest.approx(expected[0]["score"], abs=0.02)}
    classify.save_pretrained(tmp_path / "quantized")
    loaded = transformers.pipeline("image-classification", str(tmp_path / "quantized"), device="cpu")
    assert loaded(str(PATHS[0])) == actual


IMPORT_SCRIPTS = {
    "spq first": """
import sys, timm, torch, spq_runtime as spq
spq.quantize(timm.create_model("test_vit", img_size=32, depth=1), torch.randn(4, 3, 32, 32))
assert not {"transformers", "open_clip"} & sys.modules.keys()
import transformers
assert transformers.AutoModel.from_pretrained(sys.argv[1]).quantized
""",
    "transformers first": """
import sys, pytest, transformers
with pytest.raises(OSError, match="no file named model.safetensors"):
    transformers.AutoModel.from_pretrained(sys.argv[1])
import spq_runtime
assert transformers.AutoModel.from_pretrained(sys.argv[1]).quantized
""",
}


@pytest.mark.slow
@pytest.mark.parametrize("order", IMPORT_SCRIPTS)
def test_loading_needs_spq_imported_in_either_order(order, tmp_path):
    spq.quantize(make_transformers_model("ViTModel"), make_pixel_values()).save_pretrained(tmp_path)
    process = subprocess.run([sys.executable, "-c", IMPORT_SCRIPTS[order], tmp_path], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert ("Unknown quantization type, got spq" in process.stderr) == (order == "transformers first")


@pytest.fixture
def run_command(capsys):
    def run(*arguments, status=0):
        capsys.readouterr()
        actual_status, output = main([*map(str, arguments), "--device", "cpu", "--json"]), capsys.readouterr()
        assert bool(actual_status) == bool(status), output.err
        return output.err if status else json.loads(output.out)

    return run


def test_commands_take_a_classifiers_directory(tmp_path, image_directory, run_command):
    source, output, images = tmp_path / "float", tmp_path / "quantized", ("--images", image_directory)
    float_model = save_float_model(source, "ViTForImageClassification", id2label={0: "dog", 1: "cat"})
    run_command("quantize", source, *images, "-o", output)
    logits = transformers.AutoModelForImageClassification.from_pretrained(output)(preprocess(PATHS)).logits
    float_logits = float_model(preprocess(PATHS)).logits
    scores = run_command("eval", output, *images)
    assert scores["error"] == pytest.approx(compute_relative_error(logits, float_logits), rel=1e-3)
    expected_top1 = 100 * (float_logits.argmax(1) == torch.tensor([1, 1, 1, 0, 0, 0])).double().mean().item()
    assert scores["float_top1"] == run_command("eval", source, *images)["top1"] == pytest.approx(expected_top1)

    run_command("predict", output, *images, "-o", tmp_path / "classes.jsonl")
    rows = map(json.loads, (tmp_path / "classes.jsonl").read_text().splitlines())
    assert [row["top"][0]["name"] for row in rows] == [("dog", "cat")[index] for index in logits.argmax(1)]

    contenders = [f"--contender={name}" for name in ("predicted", "minmax", "transformers")]
    for name in (source, output):
        rows = run_command("bench", name, "--batch-size", 2, "--rounds", 5, *contenders)["latency"]
        assert [row.get("error") for row in rows] == [None] * 3

    assert "is not empty" in run_command("quantize", source, *images, "-o", source, status=1)
    assert "already quantized" in run_command("quantize", output, *images, "-o", tmp_path / "twice", status=1)
    assert "--image-size" in run_command("eval", source, *images, "--image-size", 64, status=1)
    save_float_model(source, "ViTForImageClassification")
    assert "was not made from" in run_command("eval", output, *images, status=1)


@pytest.mark.parametrize("class_name", ["Dinov2Model", "CLIPModel"])
def test_commands_write_a_backbones_embeddings(class_name, tmp_path, image_directory, run_command):
    source, output, images = tmp_path / "float", tmp_path / "quantized", ("--images", image_directory)
    float_model = save_float_model(source, class_name)
    expected = getattr(float_model, "get_image_features", float_model)(preprocess(PATHS)).pooler_output
    run_command("quantize", f"local-dir:{source}", *images, "-o", output)
    run_command("predict", output, *images, "-o", tmp_path / "embeddings.npz")
    actual = torch.from_numpy(np.load(tmp_path / "embeddings.npz")["outputs"])
    assert 0 < (error := compute_relative_error(actual, expected)) < 0.03
    assert run_command("eval", output, *images)["error"] == pytest.approx(error, rel=1e-3)
