"""Ahead-of-time compilation. Most tests replace the compiler, since they check only which kernels are used."""

import os
import random
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from copy import deepcopy
from types import SimpleNamespace

import pytest
import timm
import torch
from torch import nn

import spq_runtime as spq
from spq_kernels import DeviceError
from spq_kernels.plans import cache
from spq_kernels.plans.targets import TARGETS
from spq_kernels.runtime import compiler, cuda_executor
from spq_kernels.runtime.bundle import get_member_name
from spq_kernels.runtime.program_cache import get_executor, override_executor
from spq_kernels.runtime.recorder import collect_launches
from spq_kernels.runtime.specialization import Binary, specialize_launch
from spq_kernels.testing.fake_device import DryRunExecutor, create_null_executor
from spq_runtime import cli, compilation
from spq_runtime.tools.benchmark.launch_listing import build_meta_model
from tests.emulators.driver import EmulatedExecutor
from tests.kernel_runner import DEVICE, H100, MODE, RTX_3090, use_kernels
from tests.runtime.models.test_block_variants import make_resnet_v2_hybrid
from tests.small_models import make_images, make_vit, quantize_with_random_images

pytestmark = pytest.mark.usefixtures("no_gradients")
requires_jit_functions = pytest.mark.compiled  # the interpreter's kernels have no Gluon variants or stable names
LIMITS = {"arch": "sm_86", "max_batch_size": 2, "max_image_size": 40}


def make_model(**options):
    return make_vit(**{"dynamic_img_size": True, "depth": 1, "embed_dim": 32, "num_heads": 1} | options)


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    torch.manual_seed(0)
    path = tmp_path_factory.mktemp("model") / "model.safetensors"
    spq.save(quantize_with_random_images(make_model()), path)
    return path


@pytest.fixture
def stub_compiler(monkeypatch):
    """Give `compile` placeholder binaries, and fail any compilation at run time."""
    sizes = dict.fromkeys(("shared", "tmem_size", "global_scratch_size", "profile_scratch_size"), 0)
    metadata = SimpleNamespace(name="kernel", num_warps=4, tensordesc_meta=None, **sizes)
    binary = Binary("", metadata, {"cubin": b"machine code"})
    monkeypatch.setattr(compiler, "compile_launches", lambda launches, target: [binary] * len(launches))
    monkeypatch.setattr(cuda_executor, "compile_launches", lambda *_: pytest.fail("a kernel was compiled at run time"))


@pytest.fixture
def kernel_directory(model_path, stub_compiler, tmp_path):
    return spq.compile(model_path, tmp_path / "kernels", **LIMITS).parent


def list_kernel_names(model, images, target):
    with collect_launches() as launches:
        model(images)
    return {get_member_name(specialize_launch(launch, target)) for launch in launches}


@requires_jit_functions
@pytest.mark.parametrize("name", ["vit_small_patch14_dinov2", "deit_tiny_patch16_224"])
def test_twenty_resolutions_need_at_most_thirty_kernels(name):
    with override_executor(DryRunExecutor(RTX_3090)):
        model = build_meta_model(timm.create_model(name, device="meta", dynamic_img_size=True, depth=3))
        patch, names = model.patch_embed.patch_size[0], set()
        for side in torch.linspace(112 // patch, 518 // patch, 20).round().int().tolist():
            names |= list_kernel_names(model, torch.empty(1, 3, side * patch, side * patch, device="meta"), RTX_3090)
    assert len(names) <= 30


@requires_jit_functions
@pytest.mark.parametrize(
    ("name", "options", "config", "target"),
    [
        ("deit_tiny_distilled_patch16_224", {"dynamic_img_size": True, "dynamic_img_pad": True}, {}, RTX_3090),
        ("vit_small_patch16_dinov3", {}, {"scales": "token"}, H100),
        (
            "swin_tiny_patch4_window7_224",
            {"strict_img_size": False},
            {"weight_bits": 4, "activation_bits": 4},
            RTX_3090,
        ),
        ("vit_small_patch14_dinov2", {"dynamic_img_size": True, "img_size": 112}, {"scales": "percentile"}, RTX_3090),
    ],
    ids=["padded", "rotary", "swin", "percentile"],
)
def test_listed_kernels_cover_random_shapes(name, options, config, target):
    depth = {"depths": (2, 2)} if "swin" in name else {"depth": 2}
    generator, max_batch_size, max_side = random.Random(0), 11, 330
    with override_executor(DryRunExecutor(target)):
        model = build_meta_model(timm.create_model(name, device="meta", **options | depth), spq.Config(**config))
        listed = compilation._collect_kernels(model, cache.PlanSource(target, {}), max_batch_size, max_side)
        step = 1 if model.patch_embed.dynamic_img_pad else model.patch_embed.patch_size[0]
        for _ in range(60):
            size = [step * round((max_side // step) ** generator.random() ** 0.5) for _ in range(2)]
            shape = generator.randint(1, max_batch_size), 3, *size
            images = torch.empty(shape, dtype=generator.choice([torch.float32, torch.bfloat16]), device="meta")
            for call in (model, model.forward_features):
                assert list_kernel_names(call, images, target) <= listed.keys(), shape


def test_loaded_model_compiles_nothing_for_any_input_form(model_path, kernel_directory):
    model = spq.load(model_path, kernels=kernel_directory)
    batches = [
        torch.zeros(2, 3, 32, 32),
        torch.zeros(2, 40, 8, 3, dtype=torch.uint8).permute(0, 3, 1, 2),
        torch.zeros(1, 3, 8, 8, dtype=torch.float64),
        torch.zeros(1 + 3 * 24 * 40, dtype=torch.float16)[1:].view(1, 3, 24, 40),
        torch.zeros(0, 3, 16, 16),
    ]
    # Another GPU of the same architecture would select other plans by itself.
    with override_executor(create_null_executor(RTX_3090._replace(name="small", multiprocessors=1))):
        for variant in (model, deepcopy(model).half()):
            for images in batches:
                assert variant(images).shape == (len(images), 10)
                assert len(variant.forward_features(images)) == len(images)


@pytest.mark.parametrize(
    ("shape", "message"),
    [((3, 3, 32, 32), "3 images, .* max_batch_size=2"), ((1, 3, 8, 48), "8x48, .* max_image_size=40")],
)
def test_input_beyond_limits_is_rejected(model_path, kernel_directory, shape, message):
    with pytest.raises(spq.DataError, match=message):
        spq.load(model_path, kernels=kernel_directory)(torch.zeros(shape))


def test_changed_model_is_rejected_at_call(model_path, kernel_directory):
    model = spq.load(model_path, kernels=kernel_directory)
    model.reset_classifier(7)
    with override_executor(create_null_executor(RTX_3090)), pytest.raises(DeviceError, match="have no dense kernel"):
        model.eval()(torch.zeros(1, 3, 32, 32))


def test_other_architecture_is_rejected(model_path, kernel_directory):
    with override_executor(create_null_executor(H100)):
        with pytest.raises(DeviceError, match="kernels for sm_86, but this GPU is sm_90"):
            spq.load(model_path, "cpu", kernels=kernel_directory)
        spq.compile(model_path, kernel_directory, **LIMITS | {"arch": "sm_90"})
        assert spq.load(model_path, "cpu", kernels=kernel_directory)(torch.zeros(1, 3, 8, 8)).shape == (1, 10)


def test_other_structure_is_rejected(kernel_directory, tmp_path):
    spq.save(quantize_with_random_images(make_model(depth=2)), tmp_path / "other.safetensors")
    with pytest.raises(spq.ModelFileError, match="another model structure: its depth is 1, and the model's is 2"):
        spq.load(tmp_path / "other.safetensors", kernels=kernel_directory)


def test_other_version_is_rejected(model_path, kernel_directory, monkeypatch):
    compiled_version = spq.__version__
    monkeypatch.setattr(spq, "__version__", "9.9")
    with pytest.raises(spq.ModelFileError, match=f"is from spq {compiled_version} .* but this is spq 9.9"):
        spq.load(model_path, kernels=kernel_directory)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data.replace(b"machine code", b"machine cone", 1),
        lambda data: data.replace(b'"num_warps": 4', b'"num_warps": 8', 1),
        lambda data: data[: len(data) // 2],
    ],
    ids=["cubin", "manifest", "truncated"],
)
def test_damaged_kernels_are_rejected(model_path, kernel_directory, damage):
    (path,) = kernel_directory.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(spq.ModelFileError, match=r"spq-sm_86.zip is damaged"):
        spq.load(model_path, kernels=kernel_directory)


def test_directory_without_kernels_is_rejected(model_path, tmp_path):
    with pytest.raises(spq.ModelFileError, match="is not a directory that `spq compile` has written"):
        spq.load(model_path, kernels=tmp_path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"arch": "sm_75"}, "sm_80, .* got 'sm_75'"),
        ({"max_batch_size": 0}, "got 0"),
        ({"plans": __file__}, "cannot read"),
    ],
)
def test_invalid_argument_writes_nothing(model_path, tmp_path, arguments, message):
    with pytest.raises(spq.ConfigError, match=message):
        spq.compile(model_path, tmp_path / "kernels", **LIMITS | arguments)
    assert not list(tmp_path.iterdir())


def test_max_image_size_is_rejected_for_fixed_size_model(tmp_path):
    with pytest.raises(spq.ConfigError, match="takes only its calibrated size"):
        spq.compile(quantize_with_random_images(make_model(dynamic_img_size=False)), tmp_path, **LIMITS)


def test_tuned_plans_travel_with_kernels(model_path, stub_compiler, tmp_path):
    target, images = RTX_3090._replace(name="NVIDIA GeForce RTX 3090"), torch.zeros(2, 3, 32, 32)
    with override_executor(DryRunExecutor(target)), collect_launches() as launches:
        spq.load(model_path)(images)
    problem, tuned_plan = launches[0].problem, launches[0].problem.list_plans(target)[1]
    assert tuned_plan != launches[0].plan
    cache.save_tuned_plans({problem: tuned_plan}, target)
    spq.compile(model_path, tmp_path, **LIMITS)
    shutil.rmtree(cache.get_cache_directory())
    cache.clear_plan_cache()
    with override_executor(create_null_executor(target)), collect_launches() as launches:
        spq.load(model_path, kernels=tmp_path)(images)
    assert launches[0].plan == tuned_plan


def test_command_compiles_container_file(stub_compiler, tmp_path):
    def build_network():
        return nn.Sequential(make_model(num_classes=0), nn.Linear(32, 2))

    network, path = build_network(), tmp_path / "network.safetensors"
    spq.save(spq.quantize(network, make_images(network[0])), path)
    assert cli.main(["compile", str(path), "--arch", "sm_86", "--max-batch-size", "1", "-o", str(tmp_path)]) == 0
    network = spq.load(path, into=build_network(), kernels=tmp_path)
    with override_executor(create_null_executor(RTX_3090)):
        assert network(torch.zeros(1, 3, 32, 32)).shape == (1, 2)


def test_classifier_without_bias_is_covered(stub_compiler, tmp_path):
    def build_network():
        backbone = make_model()
        backbone.head = nn.Linear(32, 3, bias=False)
        return nn.Sequential(backbone)

    network, path = build_network(), tmp_path / "network.safetensors"
    spq.save(spq.quantize(network, make_images(network[0])), path)
    spq.compile(path, tmp_path, arch="sm_86", max_batch_size=1)
    with override_executor(create_null_executor(RTX_3090)):
        assert spq.load(path, into=build_network(), kernels=tmp_path)(torch.zeros(1, 3, 32, 32)).shape == (1, 3)


def test_mixed_precision_model_is_covered_up_to_any_block(stub_compiler, tmp_path):
    settings = {"weight_bits": 4, "activation_bits": 4, "scales": "token", "high_precision": 0.25}
    spq.save(quantize_with_random_images(make_model(depth=4), **settings), path := tmp_path / "model.safetensors")
    spq.compile(path, tmp_path, arch="sm_86", max_batch_size=1)
    with override_executor(create_null_executor(RTX_3090)):
        model = spq.load(path, kernels=tmp_path)
        for index in range(4):
            assert len(model.forward_intermediates(torch.zeros(1, 3, 32, 32), [index], stop_early=True)[1]) == 1


def test_hybrid_is_covered_at_sizes_with_the_calibrated_grid(stub_compiler, tmp_path):
    model = quantize_with_random_images(make_resnet_v2_hybrid(dynamic_img_size=True))
    side = model.patch_embed.img_size[0]
    spq.save(model, path := tmp_path / "model.safetensors")
    spq.compile(path, tmp_path, arch="sm_86", max_batch_size=2, max_image_size=side)
    with override_executor(create_null_executor(RTX_3090)):
        model = spq.load(path, kernels=tmp_path).to("meta")
        assert len(model(torch.zeros(2, 3, side - 1, side - 1, device="meta"))) == 2


class BundleEmulator(EmulatedExecutor):
    """Runs a bundle's cubins as the PTX that this process compiled them from."""

    def _load_kernel(self, launch, binary):
        (compiled,) = compiler.compile_launches([launch], self.target)
        assert binary.asm == {"cubin": compiled.asm["cubin"]}
        return super()._load_kernel(launch, Binary(binary.hash, binary.metadata, compiled.asm))


@pytest.mark.slow
@pytest.mark.compiled
def test_precompiled_kernels_give_same_outputs_from_threads(model_path, tmp_path, monkeypatch):
    batches = [torch.randn(1, 3, *size, device=DEVICE) for size in ((32, 32), (8, 8), (24, 40))]
    with use_kernels():
        expected = list(map(spq.load(model_path, DEVICE), batches))
        capability = get_executor(batches[0].device).target.capability
    spq.compile(model_path, tmp_path, **LIMITS | {"arch": f"sm_{capability}", "max_batch_size": 1})
    monkeypatch.setattr(cuda_executor, "compile_launches", lambda *_: pytest.fail("a kernel was compiled at run time"))
    with override_executor(None if MODE == "gpu" else BundleEmulator(TARGETS["sm_86"])), ThreadPoolExecutor(3) as pool:
        model = spq.load(model_path, DEVICE, kernels=tmp_path)
        futures = [pool.submit(copy_context().run, model, images) for images in batches]
    assert all(torch.equal(future.result(), logits) for future, logits in zip(futures, expected, strict=True))


NEW_PROCESS_SCRIPT = """
import sys, torch, spq_runtime as spq
from spq_kernels.plans.targets import TARGETS
from spq_kernels.runtime.program_cache import override_executor
from spq_kernels.testing.fake_device import create_null_executor

with override_executor(create_null_executor(TARGETS["sm_86"])):
    model = spq.load(sys.argv[1], kernels=sys.argv[2])
    print([len(model(torch.zeros(1, 3, side, side))) for side in (8, 32, 40)])
"""


@pytest.mark.slow
@pytest.mark.compiled
def test_new_process_runs_without_writable_directory(model_path, tmp_path):
    spq.compile(model_path, tmp_path, **LIMITS | {"max_batch_size": 1})
    unwritable = str(model_path / "directory")  # below a file, which stops root too
    environment = os.environ | dict.fromkeys(("HOME", "SPQ_CACHE", "TRITON_CACHE_DIR", "XDG_CACHE_HOME"), unwritable)
    command = [sys.executable, "-c", NEW_PROCESS_SCRIPT, model_path, tmp_path]
    assert subprocess.check_output(command, env=environment, text=True) == "[1, 1, 1]\n"
