"""The rewriting of int8 MMAs to uint8 x int8 in PTX."""

import re

import pytest
import timm

from spq_kernels import DeviceError
from spq_kernels.analysis.sass import count_instructions, read_machine_code
from spq_kernels.plans.cache import override_plans
from spq_kernels.plans.targets import TARGETS
from spq_kernels.runtime.compiler import compile_launches
from spq_kernels.runtime.mma_rewriting import UNSIGNED_MARKER, rewrite_mma_to_unsigned
from spq_runtime.tools.benchmark.launch_listing import list_launches

MMA = "mma.sync.aligned.m16n8k32.row.col.satfinite.s32.{}.s8.s32 {{ {} }}, {{ %r90 }}, {{ %r91 }}, {{ {} }};"


def test_accumulators_are_traced_through_moves_and_earlier_mmas():
    def create_ptx(operand_type):
        scores = MMA.format("s8", "%r1, %r2", "%r1, %r2")
        first, second = (
            MMA.format(operand_type, "%r3, %r4", "%r3, %r4"),
            MMA.format(operand_type, "%r7, %r8", "%r5, %r6"),
        )
        moves = "mov.b32 %r5, %r3;\nmov.b32 %r6, %r4;"
        return "\n".join([scores, first, moves, second, f"cvt.rn.f32.s32 %r9, %r7; {UNSIGNED_MARKER}"])

    assert rewrite_mma_to_unsigned(create_ptx("s8")) == create_ptx("u8")


def test_marked_register_without_mma_raises():
    with pytest.raises(DeviceError, match="no int8 MMA writes %r7"):
        rewrite_mma_to_unsigned(f"ld.shared.b32 %r7, [%r1];\ncvt.rn.f32.s32 %r9, %r7; {UNSIGNED_MARKER}")


@pytest.mark.compiled
@pytest.mark.parametrize("image_size", [224, 384])
def test_only_attention_weights_are_unsigned_on_sm_90(image_size):
    """No emulator runs `wgmma`. q is always in shared memory, and the attention weights are always in registers."""
    model = timm.create_model("vit_small_patch16_224", depth=1, img_size=image_size, global_pool="avg", device="meta")
    target = TARGETS["sm_90"]

    def get_attention_launch():
        return next(launch for launch in list_launches(model, 64, target) if launch.name == "attention")

    problem, launches = get_attention_launch().problem, []
    plans = [plan for plan in problem.list_plans(target) if (plan.tile.block_m, plan.tile.num_warps) == (64, 4)]
    for plan in {plan.variant: plan for plan in plans}.values():
        with override_plans({problem: plan}):
            launches.append(get_attention_launch())
    assert len(launches) == 2
    for binary, code in zip(compile_launches(launches, target), read_machine_code(launches, target), strict=True):
        forms = set(re.findall(r"wgmma\S*\.s32\.([su])8\.s8\S*\s+\{[^}]*\},\s*(.)", binary.asm["ptx"]))
        assert forms == {("s", "%"), ("u", "{")} and count_instructions(code.instructions, r"IGMMA.*U8\.S8") > 0
