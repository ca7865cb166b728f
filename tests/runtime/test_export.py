"""torch.compile with its default backend, torch.export and AOTInductor."""

import subprocess
import sys
from copy import deepcopy
from unittest import mock

import pytest
import torch
from torch._inductor import aoti_compile_and_package, aoti_load_package, config, lowering

import spq_kernels as ops
import spq_runtime as spq
from spq_kernels.custom_ops import register_operator
from tests.kernel_runner import DEVICE, use_kernels
from tests.small_models import make_images, make_swin, make_vit, quantize_with_random_images


def export_model(model, **options):
    batch, images = torch.export.Dim("batch", min=1, max=300), make_images(model, 2).to(model.anchor.device)
    return torch.export.export(model, (images,), dynamic_shapes=({0: batch},), **options)


def assert_outputs_equal(batch_sizes, function, model):
    for batch_size in batch_sizes:
        images = make_images(model, batch_size).to(model.anchor.device)
        torch.testing.assert_close(function(images), model(images), rtol=0, atol=0)


@pytest.fixture(scope="module")
def four_bit_model():
    model = make_vit(depth=1, embed_dim=64, num_heads=2, img_size=16)
    return quantize_with_random_images(model, weight_bits=4, activation_bits=4, scales="token")


@pytest.fixture
def packed_model(four_bit_model):
    with mock.patch("spq_runtime.modules.blocks.prefers_packed", return_value=True):
        model = deepcopy(four_bit_model).to("cpu")
    assert model.blocks[0].linears["fc2"].codes.dtype == torch.uint8
    return model


def test_schema_has_typed_argument_for_each_operand_field():
    assert str(torch.ops.spq.embed_patches.default._schema) == (
        "spq::embed_patches(Tensor images, SymInt patch_0, SymInt patch_1, Tensor weight, Tensor bias, Tensor prefix, "
        "Tensor? positions, float[]? pixels_gains, float[]? pixels_shifts) -> (Tensor, Tensor)"
    )


@pytest.mark.parametrize("annotation", [dict, tuple[int | None, int] | None])
def test_registration_rejects_annotation_without_schema_type(annotation):
    def reference(x: torch.Tensor, options: annotation) -> torch.Tensor: ...

    with pytest.raises(TypeError, match="options must be a schema type"):
        register_operator("unsupported", reference, reference)


def test_traced_op_binds_keywords_and_defaults():
    x, norm = torch.randn(1, 4, 32).half(), ops.Norm(torch.randn(128), None, 1e-5, centered=False)

    def normalize(x):
        return ops.norm(x, dtype=torch.float32, merge=(2, 2), norm=norm)

    compiled = torch.compile(normalize, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), normalize(x), rtol=0, atol=0)
    with mock.patch("torch.compiler.is_compiling", return_value=True), pytest.raises(TypeError, match="frist"):
        ops.mean_tokens(x, frist=1)


def test_inductor_has_fallback_for_every_operator(packed_model, monkeypatch):
    """Inductor logs an unknown operator with its whole input graph, which takes exponential time on torch 2.11."""
    for operator in [op for op in lowering.lowerings if str(op).startswith("spq.")]:
        monkeypatch.delitem(lowering.lowerings, operator)
    torch.compiler.reset()
    with config.patch(implicit_fallbacks=False, fx_graph_cache=False):
        assert_outputs_equal([2], torch.compile(packed_model, fullgraph=True), packed_model)


@pytest.mark.parametrize("strict", [False, True])
def test_exported_program_supports_dynamic_batch(packed_model, strict):
    assert_outputs_equal([1, 3, 256, 300], export_model(packed_model, strict=strict).module(), packed_model)


def test_export_supports_padded_windows_and_feature_lists():
    model = quantize_with_random_images(make_swin(img_size=24, depths=(1, 1), features_only=True, out_indices=(0, 1)))
    assert_outputs_equal([1, 5], export_model(model).module(), model)


def test_exported_program_launches_kernels(four_bit_model):
    with use_kernels() as launches:
        model = deepcopy(four_bit_model).to(DEVICE)
        images = make_images(model, 1).to(DEVICE)
        expected, eager_launch_count = model(images), len(launches)
        assert torch.equal(export_model(model).module()(images), expected) and len(launches) >= 2 * eager_launch_count


@pytest.mark.slow
def test_saved_program_loads_in_fresh_process(packed_model, tmp_path):
    images = make_images(packed_model, 3)
    torch.export.save(export_model(packed_model), tmp_path / "program.pt2")
    torch.save((images, packed_model(images)), tmp_path / "expected")
    script = """
import sys, spq_runtime, torch
images, logits = torch.load(sys.argv[1] + "/expected")
assert torch.equal(torch.export.load(sys.argv[1] + "/program.pt2").module()(images), logits)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path], check=True)
    subprocess.run([sys.executable, "-c", "import torch, spq_runtime; torch.ops.spq.mlp"], check=True)


@pytest.mark.slow
def test_aot_inductor_package_matches_eager_model(packed_model, tmp_path):
    packed_model.head.bias = None  # `dense` then takes an empty list
    inductor_configs = {"aot_inductor.precompile_headers": False, "aot_inductor.compile_wrapper_opt_level": "O0"}
    inductor_configs["cpp.vec_isa_ok"] = False  # the graph generates no C++ loops, and probing for SIMD support is slow
    path = aoti_compile_and_package(
        export_model(packed_model), package_path=str(tmp_path / "a.pt2"), inductor_configs=inductor_configs
    )
    assert_outputs_equal([1, 5], aoti_load_package(path), packed_model)


@pytest.mark.filterwarnings("ignore")
def test_torchscript_onnx_export_is_rejected(four_bit_model, tmp_path):
    for model in (four_bit_model, torch.nn.Sequential(four_bit_model)):
        with pytest.raises(spq.UnsupportedModelError, match="ONNX.*torch.export"):
            torch.onnx.export(model, (make_images(four_bit_model, 2),), tmp_path / "model.onnx", dynamo=False)


def test_dynamo_onnx_export_is_rejected(four_bit_model):
    """The exporter needs onnxscript, so imitate it: set its flag and call torch.export."""
    with (
        mock.patch("torch.onnx.is_in_onnx_export", return_value=True),
        pytest.raises(NotImplementedError, match="ONNX.*torch.export"),
    ):
        export_model(four_bit_model)
