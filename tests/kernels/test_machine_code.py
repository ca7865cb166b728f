"""Properties of the machine code of real models' launches, for sm_86 and sm_90, with the installed Triton."""

import re

import pytest
import timm
from torch import Tensor

from spq_kernels.analysis.roofline import compute_occupancy
from spq_kernels.analysis.sass import count_instructions, count_mma_multiply_adds, read_machine_code
from spq_kernels.plans import cache
from spq_kernels.plans.attention import GLUON
from spq_kernels.plans.plan import PROLOGUE, UNROLLED
from spq_kernels.plans.targets import TARGETS
from spq_kernels.runtime import recorder
from spq_kernels.runtime.compiler import compile_launches
from spq_kernels.runtime.launch import RuntimeInt, View, iter_leaves
from spq_runtime import Config
from spq_runtime.tools.benchmark.launch_listing import list_launches

pytestmark = pytest.mark.compiled

W4A4, TOKEN = Config(4, 4), Config(4, 4, 4, scales="token")
# DeiT-S has ViT-S's launches, DeiT-B ViT-B's and Swin-S Swin-T's.
CASES = [
    ("deit_tiny_distilled_patch16_224", 1, None, {}),
    ("deit_tiny_patch16_224", 64, None, {}),
    ("vit_small_patch16_224", 64, None, {}),
    ("vit_small_patch16_224", 1, None, {}),
    ("vit_base_patch16_224", 64, None, {}),
    ("vit_base_patch16_224", 64, W4A4, {}),
    ("vit_base_patch16_224", 24, TOKEN, {}),
    ("vit_large_patch14_clip_336", 16, None, {"depth": 2}),
    ("swin_tiny_patch4_window7_224", 64, None, {}),
    ("swin_base_patch4_window12_384", 16, None, {"depths": (2,)}),  # for its windows and its width
]
MATMULS = ("qkv", "fc1", "residual", "residual_norm")


def compile_model(name, batch_size, arch, config=None, **options):
    launches = list_launches(timm.create_model(name, device="meta", **options), batch_size, TARGETS[arch], config)
    return list(zip(launches, read_machine_code(launches, TARGETS[arch]), strict=True))


@pytest.mark.parametrize("arch", ["sm_86", "sm_90"])
@pytest.mark.parametrize(
    ("name", "batch_size", "config", "options"),
    [
        pytest.param(*case, id=f"{index}-{case[0]}", marks=[pytest.mark.slow] * ("vit_small" not in case[0]))
        for index, case in enumerate(CASES)
    ],
)
def test_default_launches_meet_register_and_instruction_limits(name, batch_size, config, options, arch):
    for launch, code in compile_model(name, batch_size, arch, config, **options):  # raises if shared memory overflows
        label, tile = f"{launch.name} {launch.plan}", launch.tile
        assert code.spill_bytes == 0, label
        if launch.name in (*MATMULS, "mlp", "attention"):
            assert count_mma_multiply_adds(code.instructions) > 0, label
        if launch.name in MATMULS:
            is_int4 = config is not None and arch == "sm_86"
            assert launch.cost.operand_bits == (4 if is_int4 else 8), label
            int4_mma_count = count_instructions(code.instructions, r"IMMA\.16864\.S4")
            assert int4_mma_count == is_int4 * count_instructions(code.instructions, "IMMA"), label
            if launch.plan.variant in ("tiled", "fused"):
                check_main_loop(launch, code, label)
        if launch.name == "attention" and config is None and batch_size > 1 and launch.problem.query_count > 196:
            occupancy = compute_occupancy(TARGETS[arch], code.num_warps, code.registers, code.shared_bytes)
            assert occupancy.blocks * code.num_warps >= 12, label
        if launch.name == "fc1" and tile.block_m * tile.block_n >= 64 * 128 and config is None and arch == "sm_86":
            assert code.epilogue.total() * 32 * tile.num_warps <= 16 * tile.block_m * tile.block_n, label
        if launch.name in ("fc1", "residual") and tile.store_vector_width and config is None:
            # Accumulators do not pass through shared memory. Only the rows' scales do, if a tile spans many images.
            row_scale_count = {"fc1": 2, "residual": 1}[launch.name]  # fc1 has an input and an output scale
            spans_many_images = launch.arguments[launch.kernel.arg_names.index("shape")].has_short_images
            assert count_instructions(code.epilogue, "STS|LDSM") <= row_scale_count * spans_many_images, label
        if launch.name == "norm" and tile.subtile_n <= 256 and config is not TOKEN:
            assert count_instructions(code.instructions, "BAR") == 0, label


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_86", "sm_90"])
@pytest.mark.parametrize(("batch_size", "image_size"), [(1, 224), (64, 224), (16, 592)])
def test_gluon_and_unrolled_candidates_do_not_spill(batch_size, image_size, arch):
    model = timm.create_model("vit_small_patch16_224", depth=1, img_size=image_size, global_pool="avg", device="meta")
    target, launches = TARGETS[arch], []
    for problem in {launch.problem for launch in list_launches(model, batch_size, target)}:
        for plan in problem.list_candidates(target):
            if plan.variant in (GLUON, UNROLLED, PROLOGUE):
                with cache.override_plans({problem: plan}):
                    launches += [
                        launch for launch in list_launches(model, batch_size, target) if launch.problem == problem
                    ]
    codes = read_machine_code(launches, target)
    spilling_plans = [launch.plan for launch, code in zip(launches, codes, strict=True) if code.spill_bytes]
    assert launches and not spilling_plans


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["beit_base_patch16_224", "eva02_large_patch14_224", "vit_base_patch16_sapiens2", "vit_small_r26_s32_224"]
)
def test_inner_norms_relative_positions_and_stems_do_not_spill(name):
    options = {"img_size": 224, "num_kv_heads": 6} if "sapiens2" in name else {}
    for launch, code in compile_model(name, 64, "sm_86", depth=1, **options):
        assert code.spill_bytes == 0, f"{launch.name} {launch.plan}"


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_86", "sm_90"])
@pytest.mark.parametrize(("batch_size", "image_size"), [(1, 240), (32, 160), (32, 208), (32, 240), (1, 320), (16, 512)])
def test_attention_with_runtime_shapes_does_not_spill(batch_size, image_size, arch):
    model = timm.create_model("vit_small_patch16_224", depth=2, dynamic_img_size=True, device="meta")
    launches = list_launches(model, batch_size, TARGETS[arch], image_size=image_size)
    codes = read_machine_code([launch for launch in launches if launch.name == "attention"], TARGETS[arch])
    assert [code.spill_bytes for code in codes] == [0, 0]


def check_main_loop(launch, code, label):
    """Assert that the loop repeats no MMA, and that its operands come from asynchronous loads with no repacking."""
    x, shape, tile = *(launch.arguments[launch.kernel.arg_names.index(name)] for name in ("x", "shape")), launch.tile
    k_per_loop = tile.block_k * (-(-shape.k_bytes // tile.block_k) if code.unrolled else 1) * 8 // shape.bits
    expected, actual = tile.block_m * tile.block_n * k_per_loop, count_mma_multiply_adds(code.loop) * tile.num_warps
    if shape.bits == 8:
        assert actual == expected, label
    else:  # plus the 8-column dot that sums x's rows, which every warp may repeat
        assert expected < actual <= expected + max(tile.block_m, 16 * tile.num_warps) * 8 * k_per_loop, label
    if not x.group:
        has_narrow_copy = tile.block_m * tile.block_k < 16 * 32 * tile.num_warps  # x has under 16 bytes per thread
        wide_copy_count = count_instructions(code.loop, r"LDGSTS.*\.128")
        assert wide_copy_count == count_instructions(code.loop, "LDGSTS") - has_narrow_copy > 0, label
        assert count_instructions(code.loop, r"PRMT|LDG\.") == 0, label


@pytest.mark.parametrize(
    ("name", "config", "options"),
    [
        ("deit_tiny_patch16_224", None, {"depth": 2, "img_size": 32}),
        ("swin_tiny_patch4_window7_224", Config(scales="percentile"), {"depths": (1,), "img_size": 28}),
    ],
)
def test_pdl_launch_accesses_only_weights_before_wait(name, config, options, monkeypatch):
    get_plan = cache.get_plan
    monkeypatch.setattr(recorder, "get_plan", lambda *problem: get_plan(*problem)._replace(use_pdl=True))
    launches = list_launches(timm.create_model(name, device="meta", **options), 1, TARGETS["sm_90"], config)
    for launch, binary in zip(launches, compile_launches(launches, TARGETS["sm_90"]), strict=True):
        before, wait, after = binary.asm["ptx"].partition("griddepcontrol.wait")
        assert wait and "griddepcontrol.launch_dependents" in after, launch.name
        assert not re.search(r"\b(st\.global|cp\.async|atom|red\.|ret;)", before), launch.name
        is_unrolled = launch.plan.variant in (UNROLLED, PROLOGUE)
        assert "ld.global" not in before or is_unrolled or launch.name == "embed_patches", launch.name  # its bias
        assert ("prefetch.global.L2" in before) == (launch.name in MATMULS and not is_unrolled), launch.name
        used_indices = {int(index) for index in re.findall(r"_param_(\d+)\]", get_load_sources(before))}
        parameters = [leaf for leaf in iter_leaves(launch.arguments) if isinstance(leaf, (View, Tensor, RuntimeInt))]
        assert not any(isinstance(parameters[index], View) for index in used_indices), launch.name
        assert used_indices or not is_unrolled, launch.name


def get_load_sources(ptx):
    """Return the operands of all instructions that the global load addresses in straight-line `ptx` depend on."""
    required_registers, sources = set(re.findall(r"ld\.global[^;]*\[\s*(%rd\d+)", ptx)), []
    for destination, operands in reversed(re.findall(r"\s(%rd\d+),([^;]*);", ptx)):
        if destination in required_registers:
            required_registers.update(re.findall(r"%rd\d+", operands))
            sources.append(operands)
    return " ".join(sources)


# The interpreter runs only the branch it takes, and accepts much that the compiler does not.
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "config", "options", "arch"),
    [
        ("deit_tiny_patch16_224", Config(4, 4, 4, scales="token"), {"depth": 2, "img_size": 64}, "sm_86"),
        (
            "deit_tiny_patch16_224",
            Config(3, 3, 3, method="adalog"),
            {"depth": 1, "img_size": 384, "global_pool": "avg"},
            "sm_90",
        ),
        ("vit_small_plus_patch16_dinov3", Config(scales="percentile"), {"depth": 1, "img_size": 64}, "sm_86"),
        ("swin_tiny_patch4_window7_224", Config(scales="minmax"), {"depths": (2,), "img_size": 60}, "sm_90"),
    ],
    ids=["token", "adalog", "percentile", "minmax"],
)
def test_non_default_quantization_modes_compile(name, config, options, arch):
    launches = compile_model(name, 64, arch, config, **options)
    assert all(count_mma_multiply_adds(code.instructions) > 0 for launch, code in launches if launch.name in MATMULS)
    assert {"qkv", "attention"} <= {launch.name for launch, _ in launches}
