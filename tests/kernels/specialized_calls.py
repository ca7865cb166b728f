"""Factories of matmul calls with random operands, for the tests of the warp-specialized kernel."""

import torch

import spq_kernels as ops
from spq_kernels.plans.plan import SPECIALIZED
from spq_kernels.testing.random_operands import make_codes, make_quantizer, make_weight
from tests.kernel_runner import list_plans, make_call
from tests.kernels.operands import make_activation


def make_qkv_call(batch, token_count, width, k, kind="uniform", rope=False, channel_major=True, head_dim=0, **scale):
    x, weight = make_codes(batch, token_count, k, **scale), make_weight(3 * width, k)
    quantizers = (
        None
        if kind == "float"
        else tuple(make_quantizer(batch, kind, max_value=max_value) for max_value in (2.0, 2.5, 3.0))
    )
    rope_table = torch.randn(token_count, 1, 16).half() if rope else None
    norm = ops.HeadNorm(torch.rand(2, width) + 0.5, torch.randn(2, width) * 0.2, 1e-5, head_dim) if head_dim else None
    return make_call(ops.linear_qkv, x, weight, quantizers, rope_table, channel_major, norm)


def make_fc1_call(batch, token_count, width, k, kind="uniform", bits=8, gated=False, mixed=False, **scale):
    x, weight = make_codes(batch, token_count, k, **scale), make_weight(width * (1 + gated), k)
    activation = make_activation(width, gated=gated, mixed=mixed)
    return make_call(ops.linear_activation, x, weight, activation, make_quantizer(batch, kind, bits))


def make_residual_call(batch, token_count, width, k, has_residual=True, **scale):
    residual = torch.randn(batch, token_count, width).half() if has_residual else None
    return make_call(ops.linear_residual, make_codes(batch, token_count, k, **scale), make_weight(width, k), residual)


def list_specialized_plans(call):
    return [plan for plan in list_plans(call) if plan.variant == SPECIALIZED]
