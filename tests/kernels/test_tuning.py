"""The autotuner, the plan cache, plan serialization, timing and the roofline model."""

import json
from functools import partial
from importlib import import_module

import pytest
import torch
from triton.runtime.errors import OutOfResources

import spq_kernels as ops
from spq_kernels import autotune
from spq_kernels.analysis.roofline import compute_occupancy, compute_roofline
from spq_kernels.analysis.timing import KernelEvent, Timer, compute_kernel_times, time_calls
from spq_kernels.autotune import Tuner
from spq_kernels.gpu.primitives import INTERPRETED
from spq_kernels.plans import cache
from spq_kernels.plans.matmul import LinearProblem, NormedQkvProblem, ResidualNormProblem
from spq_kernels.plans.plan import PROLOGUE, UNFUSED, Plan, TileConfig
from spq_kernels.plans.serialization import describe_plan, describe_problem
from spq_kernels.plans.targets import TARGETS
from spq_kernels.runtime.launch import LaunchCost
from spq_kernels.runtime.program_cache import get_executor, override_executor
from spq_kernels.runtime.recorder import record_launches
from spq_kernels.testing.fake_device import DryRunExecutor
from spq_kernels.testing.random_operands import make_weight
from spq_kernels.testing.tolerances import MismatchError
from tests.kernel_runner import DEVICE, H100, RTX_3090, move_to_device
from tests.kernels.operands import make_attention_operands, make_mlp_operands

CPU = torch.device("cpu")
PROJECTION = ResidualNormProblem(5, 96, 96, "uniform", "bytes")


def create_forward(device="cpu"):
    """Return a function that runs a projection with its norm, then an MLP."""
    x, *mlp, residual, norm, quantizer = move_to_device(make_mlp_operands(1, 5, 96, 128), device)
    weight = move_to_device(make_weight(96, 96), device)

    def forward():
        out, codes, _ = ops.linear_residual(x, weight, residual, norm, quantizer)
        return ops.mlp(quantizer.codes(codes), *mlp, out)

    return forward


class FakeTimer:
    """Reports `cost(launch)` for each launch. A program's rounds are its total cost times each of `noise(program)`."""

    def __init__(self, cost, noise=lambda program: [1.0] * 5):
        self.cost, self.noise = cost, noise

    def time_launches(self, programs):
        return [list(map(self.cost, program.launches)) for program in programs]

    def time_programs(self, programs):
        return [
            [sum(map(self.cost, program.launches)) * factor for factor in self.noise(program)] for program in programs
        ]


@pytest.fixture
def plan_errors(monkeypatch):
    """Tune without running kernels. Yield a dict from a plan to the error that verifying a pass with it raises."""
    errors = {}

    def verify_pass(function, device):
        for launch in list_launches(function):
            if launch.plan in errors:
                raise errors[launch.plan]

    monkeypatch.setattr(autotune, "verify_pass", verify_pass)
    with override_executor(DryRunExecutor(RTX_3090)):
        yield errors


def list_launches(forward):
    return record_launches(forward, (), CPU, get_executor(CPU).target).launches


def run_tuner(cost, forward=None, **options):
    forward = forward or create_forward()
    result = Tuner(forward, CPU, FakeTimer(cost, **options)).tune()
    cache.clear_plan_cache()
    return result, list_launches(forward)


def penalize_mlp(cost):
    return lambda launch: 10.0 if launch.name == "mlp" else cost(launch)


def list_non_default_plans():
    return [
        plan
        for plan in PROJECTION.list_plans(RTX_3090)
        if plan not in (UNFUSED, PROJECTION.select_default_plan(RTX_3090))
    ]


def test_fastest_plan_is_cached_and_used(plan_errors):
    winner = list_non_default_plans()[1]
    assert Tuner(create_forward(), CPU, None).list_untuned_problems()
    result, launches = run_tuner(lambda launch: 0.5 if launch.plan == winner else 1.0)
    assert [launch.name for launch in launches] == ["residual_norm", "mlp"] and launches[0].plan == winner
    assert (result.previous_milliseconds, result.milliseconds) == (3.0, 1.5)
    fused_plans = PROJECTION.list_plans(RTX_3090)[:-1]
    assert result.candidates[PROJECTION].milliseconds == dict.fromkeys(fused_plans, 1.0) | {winner: 0.5}
    assert not Tuner(create_forward(), CPU, None).list_untuned_problems()


def test_fused_kernel_is_compared_with_tuned_unfused_launches(plan_errors):
    """Unfused, the default plans take 3 against 2.5, and the best ones 2."""
    part = LinearProblem(5, 96, 96, "float", "bytes", "residual", is_specializable=not INTERPRETED)
    fastest_plan = next(plan for plan in part.list_plans(RTX_3090) if plan != part.select_default_plan(RTX_3090))

    def cost(launch):
        costs = {"residual_norm": 2.5, "norm": 1.0, "fc1": 1.0 + (launch.plan.variant == PROLOGUE) * 5}
        return costs.get(launch.name, 1.0 if (launch.problem, launch.plan) == (part, fastest_plan) else 2.0)

    _, launches = run_tuner(penalize_mlp(cost))
    assert [launch.name for launch in launches] == ["residual", "norm", "fc1", "residual"] and launches[
        0
    ].plan == fastest_plan


def test_prologue_plan_is_credited_with_replaced_norm_launch(plan_errors):
    costs = {"residual_norm": 3.0, "norm": 1.0}
    _, launches = run_tuner(
        penalize_mlp(lambda launch: costs.get(launch.name, 1.5 if launch.plan.variant == PROLOGUE else 1.0))
    )
    assert [launch.name for launch in launches] == ["residual", "fc1", "residual"]
    assert launches[1].plan.variant == PROLOGUE


@pytest.mark.parametrize(("time", "noise"), [(0.999, [1.0] * 5), (0.9, [1.0, 1.0, 1.0, 1.2, 1.2])])
def test_gain_within_noise_keeps_default_plan(plan_errors, time, noise):
    challenger = list_non_default_plans()[0]
    _, launches = run_tuner(
        penalize_mlp(lambda launch: time if launch.plan == challenger else 1.0),
        noise=lambda program: noise if program.launches[0].plan == challenger else [1.0] * 5,
    )
    assert launches[0].plan == PROJECTION.select_default_plan(RTX_3090)


def test_oversized_and_mismatched_plans_are_rejected(plan_errors):
    oversized, mismatched, *_ = list_non_default_plans()
    plan_errors |= {oversized: OutOfResources(2, 1, "shared memory"), mismatched: MismatchError("injected")}
    result, launches = run_tuner(lambda launch: 0.5 if launch.plan in plan_errors else 1.0)
    assert launches[0].plan == PROJECTION.select_default_plan(RTX_3090)
    assert (result.candidates[PROJECTION].oversized, result.candidates[PROJECTION].mismatched) == (
        [oversized],
        [mismatched],
    )


def test_mismatched_default_plan_raises_and_caches_nothing(plan_errors):
    plan_errors[PROJECTION.select_default_plan(RTX_3090)] = MismatchError("injected")
    with pytest.raises(MismatchError, match="injected"):
        run_tuner(lambda launch: 1.0)
    assert not cache.get_cache_path(RTX_3090).exists()


@pytest.mark.parametrize(("time", "kept"), [(0.5, True), (1.0, True), (1.5, False)])
def test_pdl_is_kept_on_hopper_unless_slower(plan_errors, time, kept):
    with override_executor(DryRunExecutor(H100)):
        result, launches = run_tuner(lambda launch: time if launch.plan.use_pdl else 1.0)
    assert {result.pdl_report["kept"], *(launch.plan.use_pdl for launch in launches)} == {kept}


def test_unproven_plan_is_timed_only_on_request(plan_errors, monkeypatch):
    monkeypatch.setattr(import_module("spq_kernels.gpu.attention"), "INTERPRETED", False)
    forward = partial(ops.attention, *make_attention_operands(64, 70, 6, 32), None)
    timer = FakeTimer(lambda launch: 1.0 if launch.plan.is_proven else 0.5)
    with override_executor(DryRunExecutor(H100)):
        for unproven in (False, True):
            tuner = Tuner(forward, CPU, timer, unproven)
            assert tuner.list_untuned_problems() and list_launches(forward)[0].plan.is_proven
            tuner.tune()
            assert not tuner.list_untuned_problems() and list_launches(forward)[0].plan.is_proven != unproven


@pytest.mark.filterwarnings("ignore:.*is damaged")
@pytest.mark.parametrize("content", [b"", b'{"a": [1', b"\xff\xfe", b"7", [16, 16, 1, 32, 4, 3, None], "fast", [{}]])
def test_corrupt_cache_falls_back_to_default_plan(content):
    cache.save_tuned_plans({PROJECTION: list_non_default_plans()[0]}, RTX_3090)
    assert cache.get_plan(PROJECTION, RTX_3090) == list_non_default_plans()[0]
    path = cache.get_cache_path(RTX_3090)
    entries = dict.fromkeys(json.loads(path.read_text()), content)
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(entries).encode())
    cache.clear_plan_cache()
    assert cache.get_plan(PROJECTION, RTX_3090) == PROJECTION.select_default_plan(RTX_3090)


def test_stale_cache_entry_is_ignored():
    cache.save_tuned_plans({PROJECTION: list_non_default_plans()[0]}, RTX_3090)
    path = cache.get_cache_path(RTX_3090)
    path.write_text(path.read_text().replace("subtile_count=", "unknown_field="))
    cache.clear_plan_cache()
    assert cache.get_tuned_plan(PROJECTION, RTX_3090) is None


def test_tuned_plan_takes_precedence_over_measured_plan(tmp_path, monkeypatch):
    measured_plan, tuned_plan, *_ = list_non_default_plans()
    (path := tmp_path / "measured.json").write_text(json.dumps({repr(PROJECTION.rounded): repr(measured_plan)}))
    monkeypatch.setattr(cache, "get_measured_path", lambda target: path)
    cache.clear_plan_cache()
    assert cache.get_plan(PROJECTION, RTX_3090) == measured_plan and cache.get_tuned_plan(PROJECTION, RTX_3090) is None
    cache.save_tuned_plans({PROJECTION: tuned_plan}, RTX_3090)
    assert cache.get_plan(PROJECTION, RTX_3090) == tuned_plan


def test_kernel_time_starts_at_end_of_previous_kernel():
    """The second kernel starts early, as under dependent launch, and the third after a gap."""
    one_pass = [("a", 0, 4), ("b", 1, 7), ("a", 9, 12)]
    events = [
        KernelEvent(name, start + offset, end + offset) for offset in (0, 100, 250) for name, start, end in one_pass
    ]
    assert compute_kernel_times(["a", "b", "a"], events) == [4, 3, 5]
    with pytest.raises(RuntimeError, match="8 kernels"):
        compute_kernel_times(["a", "b", "a"], events[:-1])


@pytest.mark.parametrize("lead_in", [False, True])
def test_time_calls_returns_mean_milliseconds_of_timed_calls(lead_in, monkeypatch):
    durations = [100.0] * lead_in + [0.001, 0.002, 0.006]  # seconds
    elapsed = []
    monkeypatch.setattr("spq_kernels.analysis.timing.perf_counter", lambda: sum(elapsed))
    mean = time_calls(lambda: elapsed.append(durations.pop(0)), CPU, 3, lead_in=lead_in)
    assert mean == pytest.approx(3) and not durations


def test_plans_and_problems_keep_their_json_keys():
    plan = Plan("tiled", TileConfig(128, 32, 3, 64, 8, 4, 168, 16, 2, is_resident=True), mma_bits=4)
    assert describe_plan(plan) == {
        "variant": "tiled",
        "tile": {"rows": 128, "columns": 32, "subtiles": 3, "depth": 64, "warps": 8, "stages": 4, "registers": 168}
        | {"vec": 16, "bands": 2, "resident": True, "wgmma": False},
        "bits": 4,
        "dependent": False,
    }
    assert describe_problem(NormedQkvProblem(5, 384, 192, "uniform", "bytes", "qkv", 3, 16, True, False, 64)) == (
        {"name": "NormedQkv", "rows": 5, "columns": 384, "depth": 192, "output": "uniform", "operands": "bytes"}
        | {"epilogue": "qkv", "sections": 3, "unit": 16, "specializable": True, "follows_norm": False, "head": 64}
    )


@pytest.mark.gpu
def test_tuning_with_cuda_timer():
    device = torch.empty(0, device=DEVICE).device
    result = Tuner(create_forward(device), device, Timer()).tune()
    assert not any(candidate.mismatched for candidate in result.candidates.values())
    assert min(result.candidates[PROJECTION].milliseconds.values()) > 0 and result.milliseconds > 0


@pytest.mark.parametrize(
    ("arch", "num_warps", "registers", "shared_bytes", "expected"),
    [
        ("sm_86", 8, 126, 32768, (2, 1 / 3)),  # registers
        ("sm_86", 4, 170, 0, (2, 1 / 6)),  # 170 rounds up to 176
        ("sm_86", 4, 32, 50176, (2, 1 / 6)),  # shared memory
        ("sm_86", 4, 32, 50177, (1, 1 / 12)),
        ("sm_86", 1, 32, 0, (16, 1 / 3)),  # block slots
        ("sm_90", 4, 24, 0, (16, 1.0)),  # warp slots
    ],
)
def test_occupancy_respects_each_hardware_limit(arch, num_warps, registers, shared_bytes, expected):
    assert compute_occupancy(TARGETS[arch], num_warps, registers, shared_bytes) == pytest.approx(expected)


def test_roofline_reports_slower_bound():
    target = TARGETS["sm_86"]
    assert compute_roofline(target, LaunchCost(936_000, 71_000_000, 8)) == (pytest.approx(1), "memory")
    assert compute_roofline(target, LaunchCost(936_000, 71_000_000, 16)) == (pytest.approx(2), "arithmetic")
