"""Properties of the warp-specialized matmul's machine code, as compiled by the installed Triton."""

import re

import pytest

from spq_kernels.analysis.sass import count_instructions, count_mma_multiply_adds, read_machine_code
from spq_kernels.gpu.matmul_sm90 import CONSUMER_REGISTERS, PRODUCER_REGISTERS
from spq_kernels.plans.cache import override_plans
from spq_kernels.runtime.compiler import compile_launches
from spq_kernels.runtime.program_cache import override_executor
from spq_kernels.testing.fake_device import DryRunExecutor
from tests.kernel_runner import H100, move_to_device
from tests.kernels.specialized_calls import list_specialized_plans, make_fc1_call, make_qkv_call, make_residual_call

pytestmark = pytest.mark.compiled

# For each case: the call factory, N, K, the factory's options, and the (block_m, block_n) of the tile to compile.
CASES = {
    "vit_base-qkv": (make_qkv_call, 768, 768, {}, (128, 128)),
    "vit_base-fc1": (make_fc1_call, 3072, 768, {}, (128, 128)),
    "vit_base-fc2": (make_residual_call, 768, 3072, {}, (128, 256)),
    "vit_small-proj": (make_residual_call, 384, 384, {"degree": 0}, (128, 128)),
    "vit_small-fc2": (make_residual_call, 384, 1536, {}, (128, 192)),
    "deit_tiny-qkv": (make_qkv_call, 192, 192, {"per_token": True}, (64, 192)),
    "swin-qkv": (make_qkv_call, 96, 96, {"channel_major": False}, (64, 128)),
    "swin-merge": (make_residual_call, 192, 384, {"has_residual": False}, (64, 128)),
    "rotary-float": (make_qkv_call, 384, 384, {"rope": True, "kind": "float"}, (64, 128)),
    "hadamard": (make_fc1_call, 3072, 768, {"mixed": True, "kind": "grouped"}, (128, 128)),
    "head-norms": (make_qkv_call, 768, 768, {"head_dim": 64, "rope": True}, (64, 128)),
    "gated-grouped": (make_fc1_call, 1536, 384, {"gated": True, "kind": "grouped"}, (64, 128)),
}


@pytest.fixture(scope="module", params=CASES)
def launch(request):
    make_matmul_call, n, k, options, tile_shape = CASES[request.param]
    call = make_matmul_call(32, 197, n, k, **options)
    # Meta tensors use the H100's plans even if another GPU is present.
    call = call._replace(arguments=move_to_device(call.arguments, "meta"))
    with override_executor(DryRunExecutor(H100)):
        plan = next(
            plan for plan in list_specialized_plans(call) if (plan.tile.block_m, plan.tile.block_n) == tile_shape
        )
        with override_plans(dict.fromkeys(call.record_launches().plans, plan._replace(use_pdl=True))):
            return call.record_launches().launches[0]


def test_kernel_has_no_spills_and_only_asynchronous_mmas_in_k_loop(launch):
    (code,), tile = read_machine_code([launch], H100), launch.tile  # raises if it overflows shared memory
    assert code.spill_bytes == 0
    assert count_mma_multiply_adds(code.loop) * tile.num_warps == tile.block_m * tile.block_n * tile.block_k
    assert count_instructions(code.loop, r"LDG|LDS|STS|PRMT") == 0
    assert code.loop_waits == [tile.subtile_count]  # the most recently issued K step stays in flight
    assert count_instructions(code.epilogue, "UTMASTG") > 0 == count_instructions(code.instructions, "STG")
    if launch.name == "fc1" and tile.block_m == 128 and launch.problem.output == "uniform":
        assert code.epilogue.total() * 32 * tile.num_warps <= 18 * tile.block_m * tile.block_n


def test_setmaxnreg_requests_fit_register_allocation(launch):
    """`setmaxnreg` blocks forever if it requests registers that no other warp group releases."""
    (code,), ptx = read_machine_code([launch], H100), compile_launches([launch], H100)[0].asm["ptx"]
    assert (code.num_warps, code.registers) == (12, 168)
    requested, consumer_groups = {int(n) for n in re.findall(r"setmaxnreg\S+\s+(\d+)", ptx)}, launch.tile.num_warps // 4
    consumer, producer = CONSUMER_REGISTERS.value, PRODUCER_REGISTERS.value
    assert {consumer, producer} <= requested and 2 * consumer + producer <= 3 * code.registers
    # Outside the partitions, the first consumer has the most registers.
    minimum, maximum = sorted(requested - {consumer, producer} or requested)
    assert consumer_groups * maximum + (3 - consumer_groups) * minimum <= 3 * code.registers


def test_barriers_do_not_overlap_other_allocations(launch):
    """Triton reuses shared memory that it considers dead. Buffers are allocated first, in whole kilobytes."""
    (binary,) = compile_launches([launch], H100)
    offsets = dict(re.findall(r"add\.s32\s+(%r\d+), %r\d+, (\d+);", binary.asm["ptx"]))
    barriers = [int(offsets[name]) for name in re.findall(r"mbarrier\.init\S+ \[(%r\d+)\]", binary.asm["ptx"])]
    assert len(set(barriers)) == len(barriers) > 2 * launch.tile.num_stages
    assert min(barriers) >= binary.metadata.shared // 1024 * 1024
