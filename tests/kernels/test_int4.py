"""Packed four-bit operands give exactly the same results as the same codes in int8."""

import pytest
import torch

import spq_kernels as ops
from spq_kernels import reference
from spq_kernels.plans.plan import UNFUSED
from spq_kernels.reference.packing import unpack_rows, unpack_weight
from spq_kernels.runtime.mma_rewriting import rewrite_mma_to_int4
from spq_kernels.testing.random_operands import make_norm, make_quantizer
from tests.kernel_runner import (
    RTX_3090,
    SINGLE_SM_3090,
    check_plans,
    get_problem,
    list_plans,
    make_call,
    run_op,
    use_kernels,
)
from tests.kernels.operands import make_activation, make_attention_operands, make_packed_operands

pytestmark = pytest.mark.filterwarnings("ignore:overflow")


def run_with_mma_bits(bits, op, *arguments, target=RTX_3090):
    """Run `op` with its default fused plan, on MMAs with `bits`-bit operands.

    An H100 also executes int4 MMAs, slowly, so it can run these tests.
    """
    call = make_call(op, *arguments)
    with use_kernels(target) as launches:
        plan = next(x for x in (get_problem(call).select_default_plan(target), *list_plans(call)) if x != UNFUSED)
        (results,) = check_plans(call, [plan._replace(mma_bits=bits)])
    assert [launch.cost.operand_bits for launch in launches] == [bits]
    return results


def make_four_bit_quantizers(batch, kind, group=64):
    """Return a packed four-bit quantizer and its unpacked equivalent."""
    unpacked = make_quantizer(batch, kind, 4, group=group)
    return unpacked._replace(packed=True), unpacked


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    ("token_count", "width", "k", "group", "target"),
    [
        (1, 23, 32, 0, RTX_3090),
        (67, 128, 96, 32, SINGLE_SM_3090),
        (45, 100, 448, 64, RTX_3090),
        (70, 128, 1056, 0, SINGLE_SM_3090),
    ],
    ids=lambda value: getattr(value, "multiprocessors", value),
)
def test_packed_accumulation_matches_int8_accumulation(token_count, width, k, group, target, bits):
    packed, (x, weight) = make_packed_operands(2, token_count, width, k, group)
    actual = run_with_mma_bits(bits, ops.linear_residual, *packed, None, target=target)[0]
    assert torch.equal(actual, run_op(ops.linear_residual, x, weight, None, target=target)[0])

    # fp16 hides small errors in large sums, so adjust the correction to make the sums of each extreme row equal 5.
    exact, unit_scale = x.values.long() @ weight.codes.long().T, ops.Scale(torch.ones(1), torch.zeros(2, 1))
    for image, token in ((0, 0), (-1, -1)):
        shifted_weight = packed[1]._replace(
            scale=torch.ones(width), bias=torch.zeros(width), correction=(5 - exact[image, token]).int()
        )
        actual = run_with_mma_bits(
            bits, ops.linear_residual, packed[0]._replace(scale=unit_scale), shifted_weight, None, target=target
        )
        assert (actual[0][image, token] == 5).all()


@pytest.mark.parametrize("per_token", [False, True])
def test_packed_qkv_matches_int8_qkv(per_token):
    packed, unpacked = make_packed_operands(2, 70, 3 * 96, 96, per_token=per_token)
    quantizers = tuple(make_quantizer(2, "grouped" if per_token else "uniform", group=32) for _ in "qkv")
    actual = run_with_mma_bits(4, ops.linear_qkv, *packed, quantizers, target=SINGLE_SM_3090)
    assert all(map(torch.equal, actual, run_op(ops.linear_qkv, *unpacked, quantizers, target=SINGLE_SM_3090)))


@pytest.mark.parametrize(
    ("kind", "options"), [("uniform", {}), ("grouped", {"mixed": True}), ("grouped", {"gated": True})]
)
def test_packed_fc1_output_matches_int8_output(kind, options):
    activation, quantizers = make_activation(128, **options), make_four_bit_quantizers(2, kind)
    packed, unpacked = make_packed_operands(2, 70, 128 * (1 + activation.gated), 64)
    actual = run_with_mma_bits(4, ops.linear_activation, *packed, activation, quantizers[0], target=SINGLE_SM_3090)
    expected = run_op(ops.linear_activation, *unpacked, activation, quantizers[1], target=SINGLE_SM_3090)
    assert torch.equal(unpack_rows(actual, 128, quantizers[0].group), expected)


@pytest.mark.parametrize(
    ("op", "kind", "group", "make_operands", "width"),
    [
        (ops.attention, "uniform", 0, lambda: make_attention_operands(2, 21, 2, 48), 96),
        (ops.attention, "grouped", 32, lambda: make_attention_operands(2, 21, 3, 32), 96),
        (ops.attention, "grouped", 64, lambda: make_attention_operands(2, 21, 2, 64), 128),
        (ops.norm, "uniform", 0, lambda: (torch.randn(2, 5, 160).half(), make_norm(160)), 160),
        (ops.norm, "token", 0, lambda: (torch.randn(2, 5, 96).half(), make_norm(96)), 96),
        (ops.quantize, "grouped", 32, lambda: (torch.randn(2, 5, 96) * 2,), 96),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_packed_output_matches_int8_output(op, kind, group, make_operands, width):
    arguments, quantizers = make_operands(), make_four_bit_quantizers(2, kind, group)
    for implementation in (lambda *x: run_op(op, *x), getattr(reference, op.__name__)):
        actual, expected = (implementation(*arguments, quantizer) for quantizer in quantizers)
        actual, expected = (actual[0], expected[0]) if op is ops.norm else (actual, expected)
        assert actual.dtype == torch.uint8 and torch.equal(unpack_rows(actual, width, group), expected)


def test_pack_weight_accepts_any_row_offset_and_rejects_wide_rows():
    (_, packed), (_, unpacked) = make_packed_operands(1, 1, 9, 64)
    assert packed.codes.nbytes == unpacked.codes.nbytes // 2 and torch.equal(
        unpack_weight(packed).codes, unpacked.codes
    )
    assert (unpacked.codes.min(), unpacked.codes.max()) == (-128, 127)
    unpacked.codes[3, :2] = torch.tensor([-8, 8])
    with pytest.raises(ValueError, match="row 3 .* more than four bits"):
        ops.pack_weight(unpacked)


def test_ops_reject_unsupported_packing():
    (x, weight), (_, unpacked) = make_packed_operands(1, 3, 96, 64)
    with pytest.raises(ValueError, match="pack_weight"):
        run_op(ops.linear_residual, x, unpacked, None)
    with pytest.raises(ValueError, match="cannot be packed"):
        run_op(ops.linear_qkv, x, weight, make_four_bit_quantizers(1, "uniform")[:1] * 3)
    with pytest.raises(ValueError, match="at most 4 bits"):
        run_op(ops.quantize, torch.randn(1, 3, 64), make_quantizer(1)._replace(packed=True))


@pytest.mark.parametrize(
    "instruction",
    [
        "mma.sync.aligned.m16n8k16.row.col.satfinite.s32.s8.s8.s32",
        "wgmma.mma_async.sync.aligned.m64n8k32.s32.s8.s8",
        "dp4a.s32.s32",
    ],
)
def test_int4_rewrite_rejects_unknown_integer_mma(instruction):
    int8_mma = "mma.sync.aligned.m16n8k32.row.col.satfinite.s32.s8.s8.s32 {%r1};"
    fp16_mma = "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%r1};"
    assert (
        rewrite_mma_to_int4(f"{int8_mma}\n{fp16_mma}")
        == f"{int8_mma.replace('k32', 'k64').replace('s8', 's4')}\n{fp16_mma}"
    )
    for ptx in (f"{int8_mma}\n{instruction} %r1;", f"{instruction} %r1;", fp16_mma):
        with pytest.raises(ops.DeviceError, match="has no int4 form"):
            rewrite_mma_to_int4(ptx)
