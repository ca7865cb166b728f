"""Runs the source of the warp-specialized matmul on the Hopper emulator."""

import pytest
import torch

from spq_kernels.backends import DeviceError
from spq_kernels.gpu.primitives import INTERPRETED
from spq_kernels.ops import OpCall
from spq_kernels.plans.matmul import LinearProblem
from spq_kernels.plans.plan import SPECIALIZED, Plan, TileConfig
from spq_kernels.runtime.launch import RuntimeInt
from spq_kernels.runtime.program_cache import override_executor
from spq_kernels.testing.fake_device import DryRunExecutor
from tests.emulators.hopper import EmulatedHopper, HardwareFault
from tests.kernel_runner import H100, MODE, RTX_3090, override_plan, run_and_verify
from tests.kernels.operands import make_packed_operands
from tests.kernels.specialized_calls import list_specialized_plans, make_fc1_call, make_qkv_call, make_residual_call

pytestmark = pytest.mark.skipif(MODE != "interpreter", reason="the emulator runs over Triton's interpreter")

# Every tile shape that the planner offers, with few stages so that the ring buffers wrap around.
TILES = {
    plan.tile._replace(block_k=64, num_stages=3)
    for m in (197, 12608)
    for n in (192, 768)
    for k in (192, 3072)
    for plan in LinearProblem(m, n, k, "float", "bytes", "residual", is_specializable=True).list_specialized_plans(H100)
}
RESIDENT = TileConfig(64, 64, block_k=64, num_stages=4, is_resident=True)
STREAMING = RESIDENT._replace(is_resident=False)
WIDE = TileConfig(128, 64, 3, 64, 8, 3)


@pytest.fixture(autouse=True)
def disable_interpreter_check(monkeypatch):
    monkeypatch.setattr("spq_kernels.gpu.matmul_sm90_launcher.INTERPRETED", False)


def run_emulated(call, tile, multiprocessors=2, **options):
    executor = EmulatedHopper(H100._replace(multiprocessors=multiprocessors), **options)
    with override_executor(executor), override_plan(call, Plan(SPECIALIZED, tile)):
        run_and_verify(call, call.run)


@pytest.mark.parametrize("tile", sorted(TILES), ids=lambda tile: "-".join(map(str, tile)))
@pytest.mark.parametrize("make_matmul_call", [make_qkv_call, make_fc1_call, make_residual_call])
def test_every_tile_matches_reference_at_ragged_sizes(make_matmul_call, tile):
    """Each program has several tiles, and some programs have one more than others."""
    width = tile.block_n - 16 if make_matmul_call is make_qkv_call else tile.block_n + 48
    num_tiles_n = 3 if make_matmul_call is make_qkv_call else 2
    run_emulated(
        make_matmul_call(3, tile.block_m * 3 // 4 + 1, width, 112),
        tile,
        num_tiles_n if tile.is_resident else num_tiles_n + 2,
    )


@pytest.mark.parametrize(
    ("make_matmul_call", "options"),
    [
        (make_qkv_call, {"kind": "float", "rope": True}),
        (make_qkv_call, {"kind": "static", "degree": 0, "channel_major": False}),
    ]
    + [
        (make_qkv_call, {"kind": "grouped", "per_token": True}),
        (make_residual_call, {"has_residual": False, "per_token": True}),
    ]
    + [(make_fc1_call, {"kind": kind}) for kind in ("float", "log", "grouped")]
    + [(make_fc1_call, {"gated": True, "bits": 4})],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_epilogue_options_match_reference(make_matmul_call, options):
    run_emulated(make_matmul_call(2, 70, 80, 48, **options), TileConfig(64, 64, 2, 64, 4, 3))


@pytest.mark.parametrize("kind", ["uniform", "grouped"])
@pytest.mark.parametrize("gated", [False, True])
def test_hadamard_transform_matches_reference(kind, gated):
    call = make_fc1_call(2, 70, 192, 48, kind, 4, gated, mixed=True)
    run_emulated(call, TileConfig(64, 128, 1, 64, 4, 3))


@pytest.mark.parametrize(("head_dim", "subtile_n", "subtile_count"), [(32, 128, 1), (64, 64, 3), (128, 64, 2)])
def test_head_norm_matches_reference(head_dim, subtile_n, subtile_count):
    run_emulated(
        make_qkv_call(2, 70, 384, 48, rope=True, head_dim=head_dim), TileConfig(64, subtile_n, subtile_count, 64, 4, 3)
    )


@pytest.mark.parametrize("tile", [RESIDENT, STREAMING, WIDE], ids=["resident", "streaming", "wide"])
@pytest.mark.parametrize("num_k_steps", [1, 3, 9])
def test_result_is_correct_under_random_interleavings(tile, num_k_steps):
    for seed in range(3):
        run_emulated(make_residual_call(5, tile.block_m - 1, tile.block_n, 64 * num_k_steps), tile, 1, seed=seed)


@pytest.mark.parametrize("tile", [RESIDENT, STREAMING], ids=["resident", "streaming"])
def test_result_is_correct_in_both_tile_orders(tile, monkeypatch):
    for reverse_order in (0, 1):
        monkeypatch.setattr(
            "spq_kernels.gpu.matmul_sm90_launcher.toggle_tile_order", lambda value=reverse_order: RuntimeInt(value)
        )
        run_emulated(make_fc1_call(5, 60, 128, 64), tile, 5)


# For each bug: a fragment of the kernel's source, its replacement, and a pattern for the expected fault.
INJECTED_BUGS = {
    "wrong initial phase": ("(k_index // STAGES + 1) & 1", "k_index // STAGES & 1", "deadlock"),
    "last slot not released": ("schedule.num_k_steps - 1, True)", "schedule.num_k_steps - 1, False)", "deadlock"),
    "too many bytes expected": ("SUBTILE_COUNT * ROWS * BLOCK_K)", "SUBTILE_COUNT * ROWS * BLOCK_K + 1)", "deadlock"),
    "no ordering arrival": ("mbarrier.arrive(pipeline.mma_order)", "pass", "deadlock"),
    "no ordering wait": (
        "mbarrier.wait(pipeline.mma_order, 1 - CONSUMER)",
        "pass",
        "in flight|before it arrived|too many|deadlock",
    ),
    "slot released early": (
        "_wait_for_mmas(issued, len(acc))",
        "_wait_for_mmas(issued, 2 * len(acc))",
        "overwritten in flight",
    ),
    "no barrier before release": ("_sync_warps()  # each warp has", "# ", "overwritten in flight"),
    "no barrier before residual load": ("_sync_warps()  # several warps issued", "# ", "overwritten in flight"),
    "wrong residual phase": ("i // NUM_CONSUMERS & 1", "i // NUM_CONSUMERS + 1 & 1", "before it arrived|deadlock"),
    "no proxy fence": ("hopper.fence_async_shared()  # TMA sees", "# ", "before its writers fenced"),
    "exit before stores complete": ("tma.store_wait(0)  # shared memory must", "# ", "ended with a store in flight"),
    "x loaded before grid dependency": (
        "wait_for_previous_grid(DEPENDENT)\n    for i in range(schedule",
        "for i in range(schedule",
        "before wait_for_previous_grid",
    ),
}


@pytest.mark.parametrize("bug", INJECTED_BUGS)
def test_emulator_detects_injected_bug(bug):
    *edit, message = INJECTED_BUGS[bug]
    with pytest.raises(HardwareFault, match=message):
        for seed in range(8):
            run_emulated(make_residual_call(5, 63, 64, 384), STREAMING, 1, seed=seed, edit=edit)


def misalign_tensor(tensor):
    """Return a copy of `tensor` that starts 8 bytes past an aligned address."""
    padding = 8 // tensor.itemsize
    return torch.cat([tensor.new_zeros(padding), tensor.flatten()])[padding:].view(tensor.shape)


def iter_unsupported_calls():
    call = make_residual_call(2, 9, 64, 64)
    x, weight, residual = call.arguments
    for arguments in (
        (x._replace(values=misalign_tensor(x.values)), weight, residual),
        (x, weight._replace(codes=misalign_tensor(weight.codes)), residual),
        (x, weight, misalign_tensor(residual)),
        (x, weight, residual.repeat(1, 2, 1)),
    ):
        yield OpCall(call.name, arguments, {})
    yield OpCall(call.name, (*make_packed_operands(2, 9, 64, 128)[0], residual), {})
    x, weight, activation, quantizer = make_fc1_call(2, 9, 128, 64, bits=4).arguments
    yield OpCall("linear_activation", (x, weight, activation, quantizer._replace(packed=True)), {})
    yield from (make_residual_call(2, 9, 64, 72), make_residual_call(2, 9, 68, 64), make_fc1_call(2, 9, 72, 64))


def test_specialized_plans_require_sm90_and_supported_operands():
    with override_executor(DryRunExecutor(RTX_3090)):
        assert not list_specialized_plans(make_residual_call(2, 9, 64, 64))
    with override_executor(DryRunExecutor(H100)):
        assert list_specialized_plans(make_residual_call(2, 9, 64, 64))
        for call in iter_unsupported_calls():
            assert not list_specialized_plans(call)
            with (
                override_plan(call, Plan(SPECIALIZED, STREAMING)),
                pytest.raises(DeviceError, match="cannot be specialized"),
            ):
                call.run()


def test_interpreter_has_no_specialized_plans(monkeypatch):
    monkeypatch.setattr("spq_kernels.gpu.matmul_sm90_launcher.INTERPRETED", INTERPRETED)
    with override_executor(DryRunExecutor(H100)):
        assert not list_specialized_plans(make_residual_call(2, 9, 64, 64))


@pytest.mark.parametrize("output", ["uniform", "grouped", "float"])
def test_specialized_plan_is_default_on_hopper_for_large_m(output):
    def get_variant(m, target):
        return (
            LinearProblem(m, 768, 768, output, "bytes", "qkv", 3, is_specializable=True)
            .select_default_plan(target)
            .variant
        )

    assert get_variant(12608, H100) == SPECIALIZED
    assert SPECIALIZED not in (get_variant(197, H100), get_variant(12608, RTX_3090))
