"""The kernels without an integer matmul. `run_op` verifies each result against the reference."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import spq_kernels as ops
from spq_kernels import reference
from spq_kernels.gpu.division import make_divisor
from spq_kernels.testing.random_operands import make_norm, make_quantizer
from spq_kernels.testing.verification import verify_all_calls
from tests.kernel_runner import move_to_device, run_op, use_kernels
from tests.kernels.operands import HYPOTHESIS_SETTINGS, make_embedding_operands


def check_norm(x, width, kind, centered=True, merge=None):
    run_op(ops.norm, x, make_norm(width, centered), make_quantizer(len(x), kind), merge)


@HYPOTHESIS_SETTINGS
@given(
    st.integers(1, 3), st.integers(1, 20), st.integers(8, 1700), st.sampled_from(["uniform", "token"]), st.booleans()
)
def test_norm_matches_reference_at_random_shapes(batch_size, token_count, width, kind, centered):
    check_norm((torch.randn(batch_size, token_count, width) * 300 + 100).half(), width, kind, centered)


@pytest.mark.parametrize("grid", [(4, 4), (5, 3), (1, 6)])
def test_norm_with_patch_merging_matches_reference(grid):
    check_norm(torch.randn(2, grid[0] * grid[1], 24).half(), 96, "uniform", merge=grid)


@pytest.mark.parametrize("centered", [True, False])
def test_norm_statistics_exclude_padding_channels(centered):
    x, norm, channel_mask = torch.randn(2, 3, 64) + 1, make_norm(64, centered), torch.arange(64) % 16 < 11
    actual = run_op(ops.norm, x * channel_mask, norm._replace(padding=20), dtype=torch.float32)[0]
    unpadded = norm._replace(gain=norm.gain[channel_mask], shift=norm.shift[channel_mask])
    torch.testing.assert_close(
        actual[..., channel_mask], reference.norm(x[..., channel_mask], unpadded, dtype=torch.float32)[0]
    )


@pytest.mark.parametrize("has_shift", [True, False])
def test_float_norm_matches_layer_norm(has_shift):
    x, norm = torch.randn(2, 3, 50), make_norm(50)
    norm = norm if has_shift else norm._replace(shift=None)
    actual = run_op(ops.norm, x, norm, dtype=torch.float32)[0]
    torch.testing.assert_close(actual, torch.nn.functional.layer_norm(x, [50], norm.gain, norm.shift))


@pytest.mark.parametrize("kind", ["uniform", "static", "grouped", "log"])
@pytest.mark.parametrize("channel_major", [False, True])
def test_quantize_matches_reference(kind, channel_major):
    x, quantizer = (torch.randn(3, 23, 80) * 2).half(), make_quantizer(3, kind)
    x[0, 0, :2] = torch.tensor([60000, -60000])
    run_op(ops.quantize, x, quantizer, channel_major)


@pytest.mark.parametrize("view", [lambda x: x[:1, :1].expand(3, 1, -1), lambda x: x.mT, lambda x: x[:, :, 1:]])
def test_quantize_accepts_strided_input(view):
    run_op(ops.quantize, view(torch.randn(3, 5, 20)), make_quantizer(3))


def test_negative_scale_polynomial_is_clamped():
    scale = ops.Scale(torch.tensor([1.0, -5.0]), torch.ones(1, 1))
    assert run_op(ops.quantize, torch.ones(1, 1, 1), ops.Quantizer(scale, torch.zeros(1))).item() == 16


@pytest.mark.parametrize("percentile", [100.0, 99.99, 99.0, 50.0])
@pytest.mark.parametrize("zero_point", [0.0, -100.0, -128.0])
def test_measure_scale_clips_at_percentile(percentile, zero_point):
    x = (torch.randn(3, 37, 300) * torch.tensor([1.0, 40, 0])[:, None, None]).half()
    quantizer = make_quantizer(3)._replace(zero_point=torch.tensor([zero_point]))
    actual = run_op(ops.measure_scale, x, quantizer, percentile)
    assert torch.equal(actual, reference.measure_scale(x, quantizer, percentile))
    is_clipped = (
        (x / actual[..., None] > (127 - zero_point) * 1.001) | (x / actual[..., None] < (-128 - zero_point) * 1.001)
    )[:2]
    assert zero_point == -128 or is_clipped.float().mean().item() * 100 == pytest.approx(100 - percentile, abs=0.1)


@pytest.mark.parametrize(
    ("shape", "patch", "width", "prefix_count", "patch_count"),
    [
        ((1, 3, 32, 48), (16, 16), 192, 1, 6),
        ((3, 1, 28, 14), (14, 14), 400, 5, 2),
        ((2, 3, 18, 13), (4, 4), 96, 0, 0),
        ((2, 5, 8, 8), (8, 2), 20, 2, 4),
    ],
)
@pytest.mark.parametrize(
    "convert_images",
    [torch.Tensor.float, torch.Tensor.bfloat16, lambda x: x.half().to(memory_format=torch.channels_last)],
)
def test_embed_patches_matches_reference(shape, patch, width, prefix_count, patch_count, convert_images):
    run_op(
        ops.embed_patches,
        convert_images(torch.randn(shape)),
        *make_embedding_operands(shape[1], patch, width, prefix_count, patch_count),
    )


@pytest.mark.parametrize(
    ("shape", "patch", "layout"),
    [
        ((2, 3, 32, 16), (16, 16), torch.contiguous_format),
        ((2, 3, 18, 15), (14, 14), torch.channels_last),  # padded
        ((1, 3, 9, 8), (4, 2), torch.contiguous_format),  # one K block spans several channels
        ((1, 1, 9, 8), (4, 4), torch.contiguous_format),
    ],
)
def test_embed_patches_normalizes_uint8_images(shape, patch, layout):
    images = torch.randint(256, shape, dtype=torch.uint8).contiguous(memory_format=layout)
    pixels = ops.Pixels((0.017, 0.011, 0.023)[: shape[1]], (-2.1, -0.7, -3.3)[: shape[1]])
    weights = make_embedding_operands(shape[1], patch, 48, 1, 0)
    run_op(ops.embed_patches, images, *weights, pixels)
    with pytest.raises(ValueError, match="one gain and one shift"):
        run_op(ops.embed_patches, images, *weights, ops.Pixels((1.0, 1.0), (0.0, 0.0)))


@pytest.mark.parametrize("chunks", [1, 3, 7, 14, 500])
def test_robust_range_matches_paper_formula(chunks):
    images, weights = (
        torch.randn(3, 3, 28, 24) * torch.tensor([1, 1e-3, 9]).view(3, 1, 1, 1),
        make_embedding_operands(3, (4, 4), 200, 0, 0),
    )
    residual, extrema = reference.embed_patches(images, *weights)
    chunked = residual.float().view(3, min(chunks, 42), -1)
    expected = ((chunked.amax(2).mean(1) - chunked.amin(2).mean(1) - 2) / 4).clamp(-1, 3)[:, None]
    arguments = extrema, chunks, torch.tensor([2, 0.25, -1, 3])
    for actual in (run_op(ops.robust_range, *arguments), reference.robust_range(*arguments)):
        torch.testing.assert_close(actual, expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("non_finite_value", [torch.nan, torch.inf])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_non_finite_pixel_affects_only_its_image(non_finite_value):
    def run_model(images, statistics, *weights):
        residual, extrema = ops.embed_patches(images, *weights)
        ranges, identity = ops.robust_range(extrema, 2, statistics), torch.eye(48, device=residual.device)
        return ops.dense(residual.view(-1, 1, 48), (identity,), (), torch.float32, ranges).view(residual.shape), ranges

    images = torch.randn(3, 3, 8, 8)
    images[1, 2, 5, 5] = non_finite_value
    with use_kernels(), verify_all_calls():
        residual, ranges = run_model(
            *move_to_device((images, torch.tensor([0.0, 1, -9, 9]), *make_embedding_operands(3, (4, 4), 48, 1, 4)))
        )
    assert residual[1].isnan().all() and residual[0::2].isfinite().all() and ranges[0::2].isfinite().all()


@pytest.mark.parametrize(
    ("row_count", "head_count", "width", "in_features"), [(1, 1, 100, 192), (5, 2, 1, 70), (300, 1, 37, 40)]
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_dense_matches_reference(row_count, head_count, width, in_features, dtype):
    weights = tuple((torch.randn(width, in_features) / in_features**0.5).to(dtype) for _ in range(head_count))
    arguments = (
        torch.randn(row_count, head_count, in_features).to(dtype),
        weights,
        tuple(torch.randn(head_count, width).clone()),
        torch.float32,
    )
    torch.testing.assert_close(run_op(ops.dense, *arguments), reference.dense(*arguments), atol=5e-3, rtol=0)


def test_dense_accepts_strided_weight():
    x, weight = torch.randn(3, 1, 20), torch.randn(20, 7).T
    torch.testing.assert_close(
        run_op(ops.dense, x, (weight,), (), torch.float32), x[:, 0] @ weight.T, atol=0.02, rtol=0
    )


def test_dense_and_norm_reject_mismatched_width():
    x = torch.randn(3, 1, 20)
    with pytest.raises(ValueError, match=r"x must have shape \[rows, 1, 40\]"):
        run_op(ops.dense, x, (torch.randn(7, 40),), (), torch.float32)
    with pytest.raises(ValueError, match="does not fit"):
        run_op(ops.norm, x, make_norm(10))


@pytest.mark.parametrize(("token_count", "first"), [(1, 0), (49, 0), (200, 5)])
def test_mean_tokens_matches_reference(token_count, first):
    x = (torch.randn(2, token_count, 70) * 1e4).half()
    torch.testing.assert_close(run_op(ops.mean_tokens, x, first), reference.mean_tokens(x, first))


@given(st.integers(0, 2**31 - 1), st.integers(1, 2**31 - 1) | st.integers(1, 5000))
def test_divisor_gives_exact_quotient(dividend, size):
    divisor = make_divisor(size)
    for x in (dividend, 2**31 - 1, max(0, (2**31 - 1) // size * size - 1)):
        assert x * (divisor.multiplier.value % 2**32) >> 31 + divisor.shift.value == x // size
