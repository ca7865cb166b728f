"""The verification that every kernel test uses must accept the reference's results and reject corrupted ones."""

import pytest
import torch

import spq_kernels as ops
from spq_kernels.ops import OpCall
from spq_kernels.runtime.launch import iter_leaves, map_leaves
from spq_kernels.testing.random_operands import make_codes, make_norm, make_quantizer, make_weight
from spq_kernels.testing.verification import MismatchError, verify_call
from tests.kernels.operands import (
    make_activation,
    make_attention_operands,
    make_embedding_operands,
    make_mlp_operands,
    make_windows,
)


def make_linear_operands(out_features):
    return make_codes(2, 9, 64), make_weight(out_features, 64)


def make_fc1_arguments(kind, **options):
    return (
        ops.linear_activation,
        *make_linear_operands(128),
        make_activation(128, **options),
        make_quantizer(2, kind, group=64),
    )


def make_attention_arguments(kind="relative", bits=8, output_kind="uniform", windowed=False):
    windows = make_windows(2, 2, (7, 7), (4, 4), (2, 2)) if windowed else None
    return (
        ops.attention,
        *make_attention_operands(2, 49, 2, 32, windows, kind, bits),
        make_quantizer(2, output_kind),
        windows,
    )


CALLS = {
    "quantize": lambda: (ops.quantize, torch.randn(2, 9, 64), make_quantizer(2)),
    "packed": lambda: (ops.quantize, torch.randn(2, 9, 64), make_quantizer(2, bits=4)._replace(packed=True)),
    "qkv": lambda: (ops.linear_qkv, *make_linear_operands(96), (make_quantizer(2),) * 3, torch.randn(9, 1, 16).half()),
    "transposed v": lambda: (ops.linear_qkv, *make_linear_operands(96), (make_quantizer(2),) * 3, None, True),
    "fc1": lambda: make_fc1_arguments("uniform"),
    "fc1 grouped": lambda: make_fc1_arguments("grouped", mixed=True),
    "fc1 log": lambda: make_fc1_arguments("log"),
    "fc1 float": lambda: make_fc1_arguments("float"),
    "residual": lambda: (
        ops.linear_residual,
        *make_linear_operands(96),
        None,
        make_norm(96),
        make_quantizer(2, "token"),
    ),
    "mlp": lambda: (ops.mlp, *make_mlp_operands(2, 9, 96, 128)),
    "attention": make_attention_arguments,
    "attention grouped": lambda: make_attention_arguments("relative log", 4, "grouped"),
    "attention windows": lambda: make_attention_arguments("sum", windowed=True),
    "embedding": lambda: (ops.embed_patches, torch.randn(2, 3, 16, 16), *make_embedding_operands(3, (4, 4), 48, 1, 16)),
    "range": lambda: (ops.robust_range, torch.rand(9, 16, 2, 1), 4, torch.tensor([1.0, 1, -9, 9])),
    "scale": lambda: (ops.measure_scale, torch.randn(9, 9, 64), make_quantizer(9), 99.0),
    "dense": lambda: (ops.dense, torch.randn(9, 1, 64).half(), (torch.randn(20, 64).half(),), (), torch.float32),
    "mean": lambda: (ops.mean_tokens, torch.randn(2, 9, 64)),
}


def make_named_call(name):
    op, *arguments = CALLS[name]()
    return OpCall(op.__name__, tuple(arguments), {})


def is_rejected(call, results):
    try:
        verify_call(call, results)
    except MismatchError:
        return True
    return False


@pytest.mark.parametrize("name", [name for name in CALLS if name != "transposed v"])  # that output is mostly padding
def test_verify_rejects_small_error_in_one_element(name):
    """The error is one code, or 1% of the mean float magnitude. Only an error at a near-tie may be accepted."""
    expected = (call := make_named_call(name)).run_reference()
    assert not is_rejected(call, expected)
    for output in (leaf for leaf in iter_leaves(expected) if leaf is not None):
        rejected_count = 0
        for index in torch.randint(output.numel(), (20,)):
            corrupted = output.clone()
            value = corrupted.view(-1)[index]
            corrupted.view(-1)[index] = (
                value + 0.01 * output.float().abs().mean() if corrupted.is_floating_point() else value ^ 1
            )
            results = map_leaves(lambda leaf: corrupted if leaf is output else leaf, expected)  # noqa: B023
            rejected_count += is_rejected(call, results)
        assert rejected_count >= 17


@pytest.mark.parametrize("name", CALLS)
def test_chunked_verification_covers_last_image(name, monkeypatch):
    monkeypatch.setattr("spq_kernels.testing.batch_splitting.MAX_VALUES_PER_CHUNK", 1)
    results = (call := make_named_call(name)).run_reference()
    assert not is_rejected(call, results)
    last = [leaf for leaf in iter_leaves(results) if leaf is not None][-1]
    last[(-1, 17) if last.ndim == 2 and last.dtype == torch.int8 else -1] += 3  # in the last image
    assert is_rejected(call, results)


def test_verify_rejects_group_with_offset_codes():
    op, *arguments = make_fc1_arguments("grouped")
    call = OpCall(op.__name__, tuple(arguments), {})
    corrupted = call.run_reference()
    corrupted[0, 0, :2] += 96  # divisible by most group multipliers
    with pytest.raises(MismatchError, match=r"64 of 2304 elements mismatch; at \[0, 0, 0\]"):
        verify_call(call, corrupted)


def test_verify_rejects_oversized_group_multiplier():
    x, quantizer = torch.randn(1, 4, 64) * 0.3, make_quantizer(1, "grouped")
    coarser = quantizer._replace(scale=ops.Scale(quantizer.scale.coefficients * 2, quantizer.scale.ranges))
    assert is_rejected(OpCall("quantize", (x, quantizer), {}), ops.quantize(x, coarser) * 2)


@pytest.mark.parametrize(
    ("name", "index", "perturb"),
    [
        ("fc1", 2, lambda activation: activation._replace(function="quick_gelu")),
        ("fc1 grouped", 1, lambda weight: weight._replace(bias=weight.bias * 0.9)),
        ("qkv", 0, lambda x: x._replace(scale=x.scale._replace(ranges=x.scale.ranges.flip(0)))),
        ("residual", 3, lambda norm: norm._replace(eps=1e-2)),
        ("mlp", 3, lambda hidden: hidden._replace(zero_point=hidden.zero_point + 1)),
        ("attention", 3, lambda softmax: softmax._replace(logit_scale=softmax.logit_scale * 1.01)),
        ("attention grouped", 2, lambda v: v._replace(values=v.values.roll(1, 1))),
        ("attention windows", 5, lambda windows: windows._replace(shift=(2, 1))),
    ],
)
def test_verify_rejects_result_of_perturbed_operand(name, index, perturb):
    op, *arguments = CALLS[name]()
    perturbed = [*arguments[:index], perturb(arguments[index]), *arguments[index + 1 :]]
    assert is_rejected(OpCall(op.__name__, tuple(arguments), {}), op(*perturbed))


def test_verify_rejects_nan_and_mismatched_shape_or_dtype():
    call = OpCall("mean_tokens", (torch.randn(2, 3, 4),), {})
    expected = call.run_reference()
    assert all(
        is_rejected(call, corrupted) for corrupted in (expected * torch.nan, expected.double(), expected[:1], None)
    )
