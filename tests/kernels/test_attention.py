"""The Triton attention kernel and the attention reference. `run_op` verifies each result against the reference."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import spq_kernels as ops
from spq_kernels import reference
from spq_kernels.plans.cache import use_runtime_shapes
from spq_kernels.reference.rounding import evaluate_scale
from spq_kernels.testing.random_operands import make_quantizer
from tests.kernel_runner import RTX_3090, SINGLE_SM_3090, run_op
from tests.kernels.operands import HYPOTHESIS_SETTINGS, make_attention_operands, make_windows


def check_attention(
    batch_size,
    token_count,
    head_count,
    head_dim,
    windows=None,
    queries=None,
    output_kind="uniform",
    target=RTX_3090,
    **options,
):
    arguments = make_attention_operands(batch_size, token_count, head_count, head_dim, windows, **options)
    run_op(ops.attention, *arguments, make_quantizer(batch_size, output_kind), windows, queries, target=target)


@HYPOTHESIS_SETTINGS
@given(st.integers(1, 3), st.integers(1, 90), st.integers(1, 2), st.sampled_from([16, 32, 48, 64, 80]), st.randoms())
def test_attention_matches_reference_at_random_shapes(batch_size, token_count, head_count, head_dim, random):
    torch.manual_seed(random.getrandbits(32))
    check_attention(batch_size, token_count, head_count, head_dim)


@pytest.mark.parametrize("token_count", [197, 256, 300])
def test_large_tiles_match_reference_at_model_lengths(token_count):
    check_attention(2, token_count, 1, 64, target=SINGLE_SM_3090)


@pytest.mark.parametrize("target", [RTX_3090, SINGLE_SM_3090], ids=["small tiles", "large tiles"])
@pytest.mark.parametrize("token_count", [1, 49, 50, 113, 178, 241, 242, 289, 290])
def test_runtime_shapes_match_reference_at_bucket_edges(token_count, target):
    with use_runtime_shapes():
        check_attention(2, token_count, 1, 32, target=target)


@pytest.mark.parametrize(
    ("token_count", "head_dim", "options"),
    [(3, 144, {}), (70, 48, {"queries": 2}), (260, 32, {"queries": 1}), (260, 32, {"queries": 20, "kind": "sum"})],
    ids=str,
)
def test_runtime_shapes_match_reference_with_options(token_count, head_dim, options):
    with use_runtime_shapes():
        check_attention(3, token_count, 1, head_dim, **options)


@pytest.mark.parametrize("token_count", [21, 260])
@pytest.mark.parametrize(
    ("kind", "bits"),
    [("dithered", 6), ("relative", 8), ("relative", 3), ("relative log", 4), ("sum", 8), ("sum", 4), ("sum log", 3)],
)
def test_softmax_quantizers_match_reference(token_count, kind, bits):
    check_attention(2, token_count, 1, 32, queries=16, kind=kind, bits=bits)


@pytest.mark.parametrize(
    "options", [{"output_kind": "float"}, {"output_kind": "grouped"}, {"queries": 1}, {"queries": 2}], ids=str
)
def test_output_formats_and_query_counts_match_reference(options):
    check_attention(3, 20, 2, 32, **options)


@pytest.mark.parametrize(
    ("batch_size", "head_count", "grid", "size", "shift"),
    [
        (2, 2, (7, 7), (7, 7), (0, 0)),
        (1, 1, (14, 14), (7, 7), (3, 3)),
        (2, 1, (5, 9), (4, 3), (2, 1)),
        (2, 1, (1, 2), (7, 7), (3, 3)),
        (1, 1, (4, 16), (4, 7), (0, 3)),
        (1, 1, (12, 24), (12, 12), (6, 6)),
        (1, 1, (17, 17), (17, 17), (0, 0)),
    ],
)
def test_windowed_attention_matches_reference(batch_size, head_count, grid, size, shift):
    check_attention(
        batch_size,
        math.prod(grid),
        head_count,
        32,
        make_windows(batch_size, head_count, grid, size, shift),
        target=SINGLE_SM_3090,
    )


@pytest.mark.parametrize(
    ("token_count", "head_count", "queries", "kind"),
    [(37, 2, None, "dithered"), (197, 1, 1, "sum"), (290, 1, 20, "relative")],
)
def test_relative_bias_matches_reference_and_validates_shape(token_count, head_count, queries, kind):
    q, k, v, softmax = make_attention_operands(2, token_count, head_count, 32, kind=kind)
    bias = ops.RelativeBias(3 * torch.randn(head_count, 99), *torch.randint(50, (2, token_count), dtype=torch.int32))
    run_op(ops.attention, q, k, v, softmax._replace(bias=bias), make_quantizer(2), None, queries)
    with pytest.raises(ValueError, match=f"{token_count} tokens"):
        run_op(ops.attention, q, k, v, softmax._replace(bias=bias._replace(keys=bias.keys[1:])), None)


@pytest.mark.parametrize("token_count", [49, 289])
@pytest.mark.parametrize("windowed", [False, True])
def test_large_logits_select_argmax_key(token_count, windowed):
    side = math.isqrt(token_count)
    windows = make_windows(1, 8, (side, side), (side, side), (0, 0)) if windowed else None
    q, k, v, softmax = make_attention_operands(1, token_count, 8, 32, windows)
    softmax.logit_scale.copy_(torch.logspace(3, 8, 8))  # the largest logits are about 20 times this
    actual = run_op(ops.attention, q, k, v, softmax, None, windows, None if windowed else 16)
    values = (v.values if windowed else v.values[None, :, :token_count].mT).view(token_count, 8, 32).transpose(0, 1)
    scores = torch.einsum("qhc,khc->hqk", *(x.values.view(token_count, 8, 32).double() for x in (q, k)))
    top = scores[:, : actual.shape[1]].topk(2)
    expected = values.gather(1, top.indices[..., :1].expand(-1, -1, 32)) * evaluate_scale(v.scale)
    has_margin = top.values[..., 0] - top.values[..., 1] > 200  # all other weights round to 0
    assert has_margin.float().mean() > 0.9
    torch.testing.assert_close(actual.view(-1, 8, 32).transpose(0, 1)[has_margin], expected[has_margin].half())


def test_max_head_dim_handles_extreme_scores_and_larger_is_rejected():
    q, k, v, softmax = make_attention_operands(1, 20, 1, 256)
    q.values[0, :2], k.values[0, 3], k.values[0, 4] = torch.tensor([-128, 127])[:, None], -128, 127
    run_op(ops.attention, q, k, v, softmax, None)
    with pytest.raises(ValueError, match="272 channels"):
        run_op(ops.attention, *make_attention_operands(1, 20, 1, 272), None)


def test_reference_matches_scaled_dot_product_attention():
    q, k, v, softmax = make_attention_operands(2, 30, 2, 32, kind="relative")
    v_rows = v.values[:, :60].T.reshape(2, 30, 64)
    floats = [
        (x * evaluate_scale(s.scale)).view(2, 30, 2, 32).transpose(1, 2)
        for x, s in ((q.values, q), (k.values, k), (v_rows, v))
    ]
    expected = torch.nn.functional.scaled_dot_product_attention(
        floats[0] * softmax.logit_scale[:, None, None], *floats[1:], scale=1
    )
    torch.testing.assert_close(
        reference.attention(q, k, v, softmax, None).float(), expected.transpose(1, 2).flatten(2), atol=0.02, rtol=0
    )


def test_dithering_preserves_weights_below_half_level():
    """One key has level 255 and 240 keys have level 0.4, which together are 27% of the row sum."""
    q, k, v, softmax = make_attention_operands(1, 241, 1, 32)
    q.values.zero_()[..., 0], k.values.zero_()[0, 0, 0], v.values.fill_(100)[:, 0] = 1, 1, 0
    softmax.logit_scale.copy_(math.log(255 / 0.4) / (evaluate_scale(q.scale) * evaluate_scale(k.scale)).flatten())
    dithered, nearest = (
        run_op(ops.attention, q, k, v, softmax._replace(dithered=is_dithered), None, None, 1) / evaluate_scale(v.scale)
        for is_dithered in (True, False)
    )
    assert (nearest == 0).all() and ((dithered - 27.35).abs() < 2).all()  # thresholds are 1/8 level apart
    with pytest.raises(ValueError, match="relative, uniform"):
        run_op(ops.attention, q, k, v, softmax._replace(relative=False), None)


def test_dither_thresholds_are_independent_of_batch_index():
    q, k, v, softmax = make_attention_operands(3, 21, 1, 32)
    for codes in (q, k, v):
        codes.scale.ranges.zero_()
    q.values[1:], k.values[1:], v.values[:, 21:63] = q.values[0], k.values[0], v.values[:, :21].repeat(1, 2)
    first, *others = run_op(ops.attention, q, k, v, softmax, None)
    assert all(torch.equal(first, other) for other in others)


def test_adjacent_images_stay_masked_at_tiny_scales():
    q, k, v, softmax = make_attention_operands(3, 21, 1, 32)
    q.scale.coefficients.mul_(1e-12)
    before = run_op(ops.attention, q, k, v, softmax, None)
    v.values[:, :21], v.values[:, 42:], k.values[0], k.values[2] = 127, -128, 127, 127
    assert torch.equal(run_op(ops.attention, q, k, v, softmax, None)[1], before[1])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("batch_size", "token_count", "head_count", "head_dim"),
    [(1, 197, 3, 64), (64, 197, 12, 64), (2, 1370, 6, 64), (4, 257, 16, 80)],
)
def test_attention_matches_reference_at_full_size(batch_size, token_count, head_count, head_dim):
    check_attention(batch_size, token_count, head_count, head_dim)


@pytest.mark.gpu
def test_windowed_attention_matches_reference_at_full_size():
    check_attention(8, 56 * 56, 3, 32, make_windows(8, 3, (56, 56), (7, 7), (3, 3)))


@pytest.mark.parametrize("queries", [0, -1, 21])
def test_query_count_outside_sequence_is_rejected(queries):
    with pytest.raises(ValueError, match=f"from 1 to 20 .* got queries={queries}"):
        check_attention(1, 20, 1, 32, queries=queries)


def test_key_count_that_could_overflow_accumulator_is_rejected():
    with pytest.raises(ValueError, match="at most 65536 tokens, got 65537"):
        check_attention(1, 2**16 + 1, 1, 16, queries=1)
