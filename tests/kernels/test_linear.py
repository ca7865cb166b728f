"""The matmul ops on the kernels. `run_op` compares each result with the reference, and checks for stray writes."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import spq_kernels as ops
from spq_kernels import Codes, Scale, Weight
from spq_kernels.reference.linear import exact_matmul
from spq_kernels.runtime.recorder import collect_launches
from spq_kernels.testing.random_operands import make_codes, make_int8_tensor, make_norm, make_quantizer, make_weight
from tests.kernel_runner import H100, MODE, RTX_3090, SINGLE_SM_3090, SINGLE_SM_H100, run_op
from tests.kernels.operands import HYPOTHESIS_SETTINGS, make_activation, make_mlp_operands

TARGETS = st.sampled_from([RTX_3090, H100, SINGLE_SM_3090, SINGLE_SM_H100])
BATCH_SIZES, TOKEN_COUNTS = st.integers(1, 3), st.integers(1, 50)


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize("k", [1, 40, 192, 4304])
@pytest.mark.parametrize("fill", [None, -128, 127])
def test_integer_accumulation_is_exact(k, fill, monkeypatch):
    x, weight = make_int8_tensor(16, k), make_weight(23, k, zero_point=127)
    if fill is not None:  # saturated codes give the largest sums
        x[1:], weight.codes[1:] = fill, -128
    exact = x.long() @ weight.codes.long().T + weight.correction

    # fp16 holds only small sums exactly, so adjust the correction to make one row's sums equal 5.
    unit_scale_x = Codes(x[None], Scale(torch.ones(1), torch.zeros(1, 1)))
    for row in (0, 15):
        shifted_weight = Weight(
            weight.codes, torch.ones(23), torch.zeros(23), (weight.correction - exact[row] + 5).int()
        )
        assert (run_op(ops.linear_residual, unit_scale_x, shifted_weight, None)[0][0, row] == 5).all()
    assert torch.equal(exact_matmul(x, weight.codes.T, weight.correction), exact.float())
    monkeypatch.setattr("spq_kernels.reference.linear.has_cpu_feature", lambda feature: False)
    assert torch.equal(exact_matmul(x, weight.codes.T, weight.correction), exact.float())


@pytest.mark.parametrize("shape", [(0, 3, 8), (1, 1, 8), (2, 1, 1), (2, 3, 8)])
@pytest.mark.parametrize("width", [1, 5])
def test_reference_matmul_accepts_arbitrary_strides(shape, width):
    x, codes = make_int8_tensor(1, 1, shape[2]).expand(shape), make_int8_tensor(width, shape[2])
    assert torch.equal(exact_matmul(x, codes.T), (x.long() @ codes.long().T).float())


def check_qkv(batch, token_count, width, k, kind="uniform", rope_heads=0, per_token=False, **options):
    x, weight = make_codes(batch, token_count, k, per_token=per_token), make_weight(3 * width, k)
    quantizers = tuple(make_quantizer(batch, kind, max_value=max_value) for max_value in (2.0, 2.5, 3.0))
    rope = torch.randn(token_count, rope_heads, 16).half() if rope_heads else None
    run_op(ops.linear_qkv, x, weight, None if kind == "float" else quantizers, rope, **options)


@HYPOTHESIS_SETTINGS
@given(BATCH_SIZES, TOKEN_COUNTS, st.integers(1, 13), st.integers(1, 200), st.booleans(), TARGETS, st.randoms())
def test_qkv_matches_reference_at_random_shapes(batch, token_count, width_factor, k, channel_major, target, random):
    torch.manual_seed(random.getrandbits(32))
    check_qkv(batch, token_count, 16 * width_factor, k, channel_major=channel_major, target=target)


@pytest.mark.parametrize(
    "options",
    [{"kind": "static"}, {"kind": "float"}, {"rope_heads": 1}, {"rope_heads": 3}]
    + [{"kind": "grouped", "channel_major": True, "per_token": True}],
    ids=str,
)
def test_qkv_options_match_reference(options):
    check_qkv(2, 9, 48, 64, **options)


@pytest.mark.parametrize(
    ("width", "head_dim", "options"),
    [
        (48, 16, {"rope_heads": 3, "channel_major": True}),
        (96, 32, {"kind": "float", "target": SINGLE_SM_3090}),
        (128, 64, {"channel_major": True, "target": SINGLE_SM_3090}),
        (192, 64, {"kind": "grouped", "target": SINGLE_SM_H100}),
        (128, 128, {"rope_heads": 1, "target": SINGLE_SM_3090}),
        (192, 96, {"rope_heads": 1, "target": SINGLE_SM_3090}),
        (96, 96, {}),
    ],
    ids=str,
)
def test_qkv_head_norm_matches_reference(width, head_dim, options):
    norm = ops.HeadNorm(torch.rand(2, width) + 0.5, torch.randn(2, width) * 0.2, 0.05, head_dim)
    check_qkv(2, 70, width, 64, norm=norm, **options)


@pytest.mark.parametrize(("width", "vector_width"), [(96, 8), (128, 16)])
def test_rope_matches_reference_with_permuted_columns(width, vector_width):
    x, rope = make_codes(2, 130, 64), torch.randn(130, width // 32, 32).half()
    with collect_launches() as launches:
        run_op(ops.linear_qkv, x, make_weight(3 * width, 64), (make_quantizer(2),) * 3, rope, target=SINGLE_SM_3090)
    assert MODE == "gpu" or launches[0].tile.store_vector_width == vector_width


def test_qkv_rejects_unsupported_head_norm_width():
    with pytest.raises(ValueError, match="norm.width must be one of .* got 48"):
        check_qkv(1, 5, 48, 64, norm=ops.HeadNorm(torch.ones(2, 48), torch.zeros(2, 48), 1e-6, 48))


def test_qkv_supports_different_quantizer_per_section():
    quantizers = make_quantizer(2, "static"), make_quantizer(2, bits=5), make_quantizer(2, "grouped")
    run_op(ops.linear_qkv, make_codes(2, 9, 64), make_weight(96, 64), quantizers)


def check_activation(batch, token_count, width, k, kind="uniform", bits=8, target=RTX_3090, **options):
    activation, quantizer = make_activation(width, **options), make_quantizer(batch, kind, bits, group=64)
    x, weight = make_codes(batch, token_count, k), make_weight(width * (1 + activation.gated), k)
    run_op(ops.linear_activation, x, weight, activation, quantizer, target=target)


@HYPOTHESIS_SETTINGS
@given(BATCH_SIZES, TOKEN_COUNTS, st.integers(1, 200), st.integers(1, 200), st.integers(2, 8), TARGETS, st.randoms())
def test_activation_matches_reference_at_random_shapes(batch, token_count, width, k, bits, target, random):
    torch.manual_seed(random.getrandbits(32))
    check_activation(batch, token_count, width, k, bits=bits, target=target)


@pytest.mark.parametrize(
    "options",
    [{"function": name} for name in ("gelu_tanh", "quick_gelu", "silu")]
    + [{"kind": kind} for kind in ("float", "log", "grouped")]
    + [{"gated": True, "function": "silu"}, {"mixed": True, "bits": 4}, {"mixed": True, "gated": True, "bits": 4}],
    ids=str,
)
def test_activation_options_match_reference(options):
    check_activation(2, 9, 128, 64, **options)


def check_residual(
    batch, token_count, width, k, kind="uniform", centered=True, extra_tokens=0, has_residual=True, **options
):
    x, weight, quantizer = (make_codes(batch, token_count, k), make_weight(width, k), make_quantizer(batch, kind))
    residual = (torch.randn(batch, token_count + extra_tokens, width) + 1).half() if has_residual else None
    run_op(ops.linear_residual, x, weight, residual, make_norm(width, centered), quantizer, **options)


@HYPOTHESIS_SETTINGS
@given(BATCH_SIZES, TOKEN_COUNTS, st.integers(8, 450), st.integers(1, 200), TARGETS, st.randoms())
def test_residual_matches_reference_at_random_shapes(batch, token_count, width, k, target, random):
    torch.manual_seed(random.getrandbits(32))
    check_residual(batch, token_count, width, k, target=target)


@pytest.mark.parametrize("width", [96, 100, 768])
@pytest.mark.parametrize(
    "options",
    [{"kind": "token"}, {"kind": "float"}, {"centered": False, "extra_tokens": 5}, {"has_residual": False}],
    ids=str,
)
def test_residual_options_match_reference(width, options):
    check_residual(2, 3, width, 32, **options)


@pytest.mark.parametrize(("width", "kind"), [(96, "uniform"), (128, "token"), (192, "static")])
def test_mlp_matches_reference(width, kind):
    run_op(ops.mlp, *make_mlp_operands(3, 49, width, 128, kind), target=SINGLE_SM_3090)


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 64])
@pytest.mark.parametrize("width", [96, 192, 384, 768])
def test_matmuls_match_reference_at_model_sizes(batch, width):
    check_qkv(batch, 197, width, width, channel_major=True)
    check_activation(batch, 197, 4 * width, width)
    check_residual(batch, 197, width, 4 * width)


@pytest.mark.parametrize(
    ("op", "row_count", "operands", "message"),
    [
        (ops.linear_qkv, 50, (None,), "multiple of 3, got 50"),
        (ops.linear_qkv, 48, (None, torch.zeros(4, 1, 16).half()), r"rope must have shape \[5, .* got \[4, 1, 16\]"),
        (ops.linear_qkv, 48, (None, torch.zeros(5, 1, 12).half()), r"divides 16 channels; got \[5, 1, 12\]"),
        (ops.linear_activation, 48, (make_activation(32), None), r"got \[32\] and \[32\] for 48 rows"),
        (ops.linear_activation, 48, (make_activation(48, gated=True), None), "for 48 rows and gated=True"),
        (ops.linear_residual, 48, (torch.zeros(2, 4, 48).half(),), r"\[2, at least 5, 48\], got \[2, 4, 48\]"),
        (ops.linear_residual, 48, (torch.zeros(1, 5, 48).half(),), r"got \[1, 5, 48\]"),
        (ops.linear_residual, 48, (torch.zeros(2, 5, 32).half(),), r"got \[2, 5, 32\]"),
    ],
)
def test_operand_that_would_be_read_out_of_bounds_is_rejected(op, row_count, operands, message):
    with pytest.raises(ValueError, match=message):
        run_op(op, make_codes(2, 5, 64), make_weight(row_count, 64), *operands)
