"""Plan selection, and agreement with the reference for every plan that can be a default or a tuning result."""

import itertools
import math

import pytest
import torch

import spq_kernels as ops
from spq_kernels.operands import HEAD_NORM_DIMS
from spq_kernels.plans.cache import override_plans
from spq_kernels.plans.matmul import LinearProblem, NormedQkvProblem, ResidualNormProblem
from spq_kernels.plans.plan import UNFUSED
from spq_kernels.plans.targets import TARGETS
from spq_kernels.runtime.program_cache import get_executor
from spq_kernels.testing.random_operands import make_codes, make_norm, make_quantizer, make_weight
from tests.kernel_runner import (
    H100,
    MODE,
    RTX_3090,
    SINGLE_SM_H100,
    check_plans,
    get_problem,
    list_plans,
    make_call,
    move_to_device,
    override_plan,
    run_and_verify,
    use_kernels,
)
from tests.kernels.operands import (
    make_activation,
    make_attention_operands,
    make_embedding_operands,
    make_mlp_operands,
    make_packed_operands,
)

# Two images of 133 tokens leave a partial last tile, and a tile that spans both. Every tile's width divides 384.
BATCH, TOKENS, WIDTH = 2, 133, 384


def make_residual(width=WIDTH):
    return torch.randn(BATCH, TOKENS, width).half()


def make_packed_quantizer(kind="uniform"):
    return make_quantizer(BATCH, kind, 4, group=64)._replace(packed=True)


def make_qkv_call(x, weight):
    return make_call(ops.linear_qkv, x, weight, tuple(make_quantizer(BATCH) for _ in "qkv"), None, True)


def make_fc1_call(x, weight, quantizer, mixed=False):
    return make_call(ops.linear_activation, x, weight, make_activation(WIDTH, mixed=mixed), quantizer)


def make_int8_operands(n, k=WIDTH):
    return make_codes(BATCH, TOKENS, k), make_weight(n, k)


def make_int4_operands(n, group=0):
    return make_packed_operands(BATCH, TOKENS, n, WIDTH, group)[0]


CALLS = {
    "qkv": lambda: make_qkv_call(*make_int8_operands(3 * WIDTH)),
    "fc1": lambda: make_fc1_call(*make_int8_operands(WIDTH), make_quantizer(BATCH)),
    "mlp": lambda: make_call(ops.mlp, *make_mlp_operands(BATCH, TOKENS, WIDTH, 128)),
    "residual": lambda: make_call(ops.linear_residual, *make_int8_operands(WIDTH, 768), make_residual()),
    "residual_norm": lambda: make_call(
        ops.linear_residual, *make_int8_operands(192), make_residual(192), make_norm(192), make_packed_quantizer()
    ),
    "norm": lambda: make_call(ops.norm, make_residual(), make_norm(WIDTH), make_quantizer(BATCH, "token")),
    "attention": lambda: make_call(
        ops.attention, *make_attention_operands(BATCH, TOKENS, 1, 64), make_quantizer(BATCH)
    ),
    "long attention": lambda: make_call(
        ops.attention, *make_attention_operands(BATCH, 301, 1, 32), make_quantizer(BATCH)
    ),
    "embedding": lambda: make_call(
        ops.embed_patches, torch.randn(3, 3, 56, 56), *make_embedding_operands(3, (8, 8), 200, 1, 49)
    ),
    "dense": lambda: make_call(
        ops.dense, make_residual()[0, :, None], (torch.randn(70, WIDTH).half(),), (), torch.float16
    ),
    "int4 fc1": lambda: make_fc1_call(*make_int4_operands(WIDTH), make_packed_quantizer("grouped"), mixed=True),
    "int4 groups": lambda: make_call(ops.linear_residual, *make_int4_operands(WIDTH, 64), make_residual()),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
def test_every_plan_matches_reference(name):
    """A GPU runs its own plans, the PTX emulator an RTX 3090's, and the interpreter those that only an H100 has."""
    call = CALLS[name]()
    if MODE == "interpreter" and name.startswith("int4"):
        pytest.skip("an H100 does not use packed operands")
    with use_kernels(SINGLE_SM_H100 if MODE == "interpreter" else RTX_3090):
        plans = list_plans(call)
        assert len(plans) > 1 and get_problem(call).select_default_plan(get_executor(call.device).target) in plans
        if MODE == "interpreter":
            rtx_3090_plans = get_problem(call).list_plans(RTX_3090)
            plans = plans[:1] + [plan for plan in plans[1:] if plan not in rtx_3090_plans and plan.tile.block_m > 32]
        check_plans(call, plans)


@pytest.mark.parametrize("group_count", [3, 9])
def test_n_groups_cover_every_tile(group_count):
    call = CALLS["qkv"]()
    with use_kernels():
        plan = list_plans(call)[0]
        check_plans(call, [plan._replace(tile=plan.tile._replace(n_group_count=group_count))])


@pytest.mark.parametrize("name", ["fc1", "norm", "attention"])
def test_result_is_independent_of_tile_order(name, monkeypatch):
    call = CALLS[name]()
    with (
        use_kernels() as launches,
        override_plan(call, next(plan for plan in list_plans(call) if plan.variant == "tiled")),
    ):
        reversed_result = call.run()
        with override_plans({LinearProblem(0, 0, 0, "", "", "qkv"): UNFUSED}):  # invalidates the program
            monkeypatch.setattr("spq_kernels.runtime.recorder._Recorder.reverse_order", True)
            forward_result = run_and_verify(call, call.run)
    first, second = (launch.arguments[launch.kernel.arg_names.index("reverse_order")].value for launch in launches)
    assert (first, second) == (1, 0)
    torch.testing.assert_close(forward_result, move_to_device(reversed_result, "cpu"), atol=0, rtol=0)


@pytest.mark.parametrize("target", [RTX_3090, H100], ids=lambda target: target.name)
@pytest.mark.parametrize("m", [1, 197, 591, 4728, 12608, 39400])
@pytest.mark.parametrize("operands", ["bytes", "nibbles", "groups of 64"])
def test_default_plan_is_listed_and_rounding_m_keeps_plan_list(target, m, operands):
    problems = [
        LinearProblem(m, width, 768, "uniform", operands, "fc1", min_subtile_n=min_subtile_n)
        for width in (384, 4096)
        for min_subtile_n in (16, 64, 128)
    ]
    for problem in problems + [ResidualNormProblem(m, width, 384, "uniform", operands) for width in (96, 384, 768)]:
        assert problem.select_default_plan(target) in problem.list_plans(target)
        assert problem.list_plans(target) == problem.rounded.list_plans(target)


def test_norm_fusion_depends_on_target_and_shape():
    def is_fused(target, m, width, k_ratio=4):
        problem = ResidualNormProblem(m, width, k_ratio * width, "uniform", "bytes")
        return problem.select_default_plan(target) != UNFUSED

    assert is_fused(RTX_3090, 12608, 384, 1) and is_fused(H100, 12608, 192) and is_fused(RTX_3090, 3136, 96)
    assert not (is_fused(H100, 12608, 384, 1) or is_fused(RTX_3090, 197, 384, 1) or is_fused(RTX_3090, 12608, 384))


def test_wave_quantization_determines_tile_width():
    """594 tiles of 128 x 128 take 8 waves on 82 multiprocessors, while 792 of 128 x 96 take 10 shorter ones."""
    widths = [
        LinearProblem(m, 768, 3072, "float", "bytes", "residual").select_default_plan(RTX_3090).tile.block_n
        for m in (12608, 13952)
    ]
    assert widths == [96, 128]


@pytest.mark.parametrize("head_dim", HEAD_NORM_DIMS)
@pytest.mark.parametrize("output", ["uniform", "grouped", "float"])
def test_qk_norm_tiles_hold_whole_heads(head_dim, output):
    min_subtile_n = math.gcd(head_dim, 64) if output == "grouped" else 16
    for target, head_count, operands in itertools.product(TARGETS.values(), (1, 3, 8), ("bytes", "nibbles")):
        problem = NormedQkvProblem(
            4096, head_count * head_dim, 256, output, operands, "qkv", 3, min_subtile_n, head_dim=head_dim
        )
        for plan in (problem.select_default_plan(target), *problem.list_plans(target)):
            tile = problem.get_epilogue_tile(plan.tile)
            assert tile.block_n % head_dim == 0 and (
                head_dim % tile.subtile_n == 0 or tile.subtile_n % head_dim == 0
            ), plan
