"""The warp-specialized matmul on a real Hopper GPU.

An incorrect barrier hangs the GPU, so the GPU report runs these tests separately.
"""

import pytest
import torch

import spq_kernels as ops
from spq_kernels.plans.cache import override_plans
from spq_kernels.plans.matmul import LinearProblem
from spq_kernels.plans.plan import SPECIALIZED
from spq_kernels.runtime.launch import iter_leaves
from spq_kernels.runtime.program_cache import ProgramCache, get_executor
from spq_kernels.runtime.recorder import collect_launches, record_launches
from spq_kernels.testing.verification import verify_all_calls
from tests.kernel_runner import DEVICE, move_to_device, override_plan, run_and_verify
from tests.kernels.operands import make_mlp_operands
from tests.kernels.specialized_calls import list_specialized_plans, make_fc1_call, make_qkv_call, make_residual_call

pytestmark = [pytest.mark.gpu, pytest.mark.unproven]

REPLAY_COUNT = 200


@pytest.fixture(autouse=True)
def hopper_executor():
    executor = get_executor(torch.empty(0, device=DEVICE).device)
    if not executor.target.has_wgmma:
        pytest.skip("needs sm_90")
    return executor


def assert_deterministic_under_load(function, expected):
    """Assert that `function` returns `expected` on every replay.

    A side stream competes for multiprocessors and bandwidth, so that the timing differs between replays.
    """
    side_stream, noise = torch.cuda.Stream(), torch.randn(2048, 2048, device=DEVICE).half()
    mismatch_count = torch.zeros((), dtype=torch.int64, device=DEVICE)
    torch.cuda.synchronize()
    for replay in range(REPLAY_COUNT):
        with torch.cuda.stream(side_stream):
            torch.mm(noise[: 64 << replay % 6], noise)
        for actual, expected_tensor in zip(function(), expected, strict=True):
            mismatch_count += (actual != expected_tensor).sum()
    torch.cuda.synchronize()
    assert mismatch_count == 0


def get_unpadded_results(call, results):
    """Return the result tensors without the padding of a channel-major v, which may be uninitialized."""
    row_count = call.arguments[0].values.shape[:2].numel()
    return [x[:, :row_count] if x.ndim == 2 else x for x in iter_leaves(results) if x is not None]


@pytest.mark.parametrize(
    ("make_matmul_call", "sizes", "options"),
    [
        (make_residual_call, (1, 197, 128, 128), {"has_residual": False}),
        (make_qkv_call, (64, 197, 768, 768), {}),
        (make_fc1_call, (64, 197, 3072, 768), {}),
        (make_residual_call, (64, 197, 768, 3072), {}),
        (make_qkv_call, (61, 197, 192, 192), {"per_token": True}),
        (make_qkv_call, (7, 3136, 96, 96), {"channel_major": False, "kind": "static", "degree": 0}),
        (make_qkv_call, (3, 50, 208, 80), {"rope": True, "kind": "float"}),
        (make_fc1_call, (3, 197, 400, 208), {"gated": True, "kind": "grouped"}),
        (make_fc1_call, (3, 197, 256, 64), {"kind": "log"}),
        (make_fc1_call, (24, 197, 1536, 384), {"kind": "grouped", "mixed": True}),
        (make_qkv_call, (24, 197, 384, 384), {"rope": True, "head_dim": 64}),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_every_plan_is_correct_under_load(make_matmul_call, sizes, options, hopper_executor):
    call = make_matmul_call(*sizes, **options)
    plans, launches = list_specialized_plans(call), []
    assert plans
    for plan in plans:
        with override_plan(call, plan):
            launches += call.record_launches().launches
    hopper_executor.load(launches)
    for plan in plans:
        with override_plan(call, plan):
            expected = get_unpadded_results(call, move_to_device(run_and_verify(call, call.run)))
            assert_deterministic_under_load(lambda: get_unpadded_results(call, call.run()), expected)


@pytest.mark.parametrize("batch", [1, 64])
def test_graph_of_dependent_launches_is_correct_under_load(batch, hopper_executor):
    x, fc1, activation, hidden, fc2, residual, norm, quantizer = move_to_device(
        make_mlp_operands(batch, 197, 384, 1536)
    )

    def run_blocks(values, residual):
        for _ in range(3):
            hidden_codes = ops.linear_activation(x._replace(values=values), fc1, activation, hidden)
            residual = ops.linear_residual(hidden.codes(hidden_codes), fc2, residual)[0]
            values = ops.norm(residual, norm, quantizer)[0]
        return values, residual

    problems = record_launches(run_blocks, (x.values, residual), residual.device, hopper_executor.target).plans
    plans = {
        problem: problem.list_specialized_plans(hopper_executor.target)[0]
        if isinstance(problem, LinearProblem)
        else plan
        for problem, plan in problems.items()
    }
    with override_plans(plans), verify_all_calls():
        expected = run_blocks(x.values, residual)
    program_cache = ProgramCache(1)
    with (
        override_plans({problem: plan._replace(use_pdl=True) for problem, plan in plans.items()}),
        collect_launches() as launches,
    ):
        assert_deterministic_under_load(
            lambda: program_cache(run_blocks, residual.device, x.values, residual), expected
        )
    assert sum(launch.plan.variant == SPECIALIZED for launch in launches) == 6 * REPLAY_COUNT
