"""Benchmarks of each op and its closest PyTorch call, which has no epilogue and quantizes nothing."""

from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

import spq_kernels as ops
from bench.speed.workloads import DEVICE, select_cases
from spq_kernels import Activation, Softmax
from spq_kernels.reference.rounding import to_channel_major
from spq_kernels.testing.random_operands import make_codes, make_norm, make_quantizer, make_scale, make_weight

CALLS_PER_ROUND = 20  # amortizes the latency of launching the graph


class ProblemSize(NamedTuple):
    batch_size: int
    tokens: int
    width: int
    heads: int

    def __str__(self):
        return "x".join(map(str, self))


# DeiT-T, ViT-S and ViT-B, then two that no tile was chosen for.
SIZES = [(64, 197, 192, 3), (64, 197, 384, 6), (64, 197, 768, 12), (1, 197, 384, 6)]
SIZES += [(13, 577, 1024, 16), (37, 50, 320, 4)]
MATMULS = {
    "qkv": (3, 1),
    "proj": (1, 1),
    "fc1": (4, 1),
    "fc2": (1, 4),
}  # output and input features, in multiples of the width


@pytest.fixture(params=[ProblemSize(*size) for size in select_cases(SIZES, (2, 17, 32, 1))], ids=str)
def size(request):
    return request.param


@pytest.fixture
def benchmark_op(benchmark_call, size):
    def run(group, function, *arguments):
        arguments = tree_map_only(torch.Tensor, lambda tensor: tensor.to(DEVICE), arguments)
        benchmark_call(lambda: function(*arguments), f"{group} {size}", CALLS_PER_ROUND)

    return run


def make_fp16_tensor(*shape):
    return torch.randn(shape).half()


@pytest.mark.parametrize("variant", ["spq", "int_mm", "fp16"])
@pytest.mark.parametrize("matmul", MATMULS)
def test_matmul(benchmark_op, size, matmul, variant):
    batch_size, tokens, width, _ = size
    out_features, in_features = (width * factor for factor in MATMULS[matmul])
    x, weight, quantizer = (
        make_codes(batch_size, tokens, in_features),
        make_weight(out_features, in_features),
        make_quantizer(batch_size),
    )
    if variant == "int_mm":
        benchmark_op(matmul, lambda a, b: torch._int_mm(a, b.T), x.values.flatten(0, 1), weight.codes)
    elif variant == "fp16":
        benchmark_op(
            matmul,
            F.linear,
            make_fp16_tensor(batch_size, tokens, in_features),
            make_fp16_tensor(out_features, in_features),
            make_fp16_tensor(out_features),
        )
    elif matmul == "qkv":
        benchmark_op(matmul, ops.linear_qkv, x, weight, (quantizer,) * 3, None, True)
    elif matmul == "fc1":
        activation = Activation("gelu", torch.ones(out_features), torch.zeros(out_features))
        benchmark_op(matmul, ops.linear_activation, x, weight, activation, quantizer)
    else:
        residual = make_fp16_tensor(batch_size, tokens, width)
        benchmark_op(matmul, ops.linear_residual, x, weight, residual, make_norm(width), quantizer)


@pytest.mark.parametrize("variant", ["spq", "fp16"])
def test_attention(benchmark_op, size, variant):
    batch_size, tokens, width, heads = size
    if variant == "fp16":
        q, k, v = (make_fp16_tensor(batch_size, heads, tokens, width // heads) for _ in range(3))
        benchmark_op("attention", F.scaled_dot_product_attention, q, k, v)
        return
    q, k, v = (make_codes(batch_size, tokens, width) for _ in range(3))
    weights = ops.Quantizer(make_scale(batch_size, 1 / 255, 0), torch.tensor([-128.0]))
    softmax = Softmax(torch.full((heads,), (width // heads) ** -0.5), weights)
    v = v._replace(values=to_channel_major(v.values))
    benchmark_op("attention", ops.attention, q, k, v, softmax, make_quantizer(batch_size))


@pytest.mark.parametrize("variant", ["spq", "fp16"])
def test_norm(benchmark_op, size, variant):
    x, norm = make_fp16_tensor(*size[:3]), make_norm(size.width)
    if variant == "fp16":
        benchmark_op("norm", F.layer_norm, x, (size.width,), norm.gain.half(), norm.shift.half())
    else:
        benchmark_op("norm", ops.norm, x, norm, make_quantizer(size.batch_size))


@pytest.mark.parametrize("variant", ["spq", "fp16"])
def test_patch_embedding(benchmark_op, size, variant):
    side = 16 * int(size.tokens**0.5)
    images, weight, bias = (
        make_fp16_tensor(size.batch_size, 3, side, side),
        make_fp16_tensor(size.width, 3, 16, 16),
        make_fp16_tensor(size.width),
    )
    if variant == "fp16":
        benchmark_op("embedding", F.conv2d, images, weight, bias, 16)
    else:
        extras = make_fp16_tensor(1, size.width), make_fp16_tensor(size.tokens - 1, size.width)
        benchmark_op("embedding", ops.embed_patches, images, (16, 16), weight.flatten(1), bias.float(), *extras)


@pytest.mark.parametrize("variant", ["spq", "fp16"])
def test_classifier(benchmark_op, size, variant):
    x, weight, bias = (
        make_fp16_tensor(size.batch_size, 1, size.width),
        make_fp16_tensor(1000, size.width),
        make_fp16_tensor(1000),
    )
    if variant == "fp16":
        benchmark_op("classifier", F.linear, x, weight, bias)
    else:
        benchmark_op("classifier", ops.dense, x, (weight,), (bias,), torch.float16)
