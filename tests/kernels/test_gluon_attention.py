"""Attention in Gluon: compiled for a GPU or the PTX executor, and with `wgmma` on an emulated Hopper."""

from contextlib import contextmanager
from importlib import import_module

import pytest
import torch

import spq_kernels as ops
from spq_kernels.plans.attention import GLUON
from spq_kernels.plans.cache import use_runtime_shapes
from spq_kernels.runtime.program_cache import override_executor
from spq_kernels.testing.fake_device import DryRunExecutor
from spq_kernels.testing.random_operands import make_quantizer
from tests.emulators.hopper import EmulatedHopper, HardwareFault
from tests.kernel_runner import H100, MODE, RTX_3090, check_plans, list_plans, make_call, use_kernels
from tests.kernels.operands import make_attention_operands, make_windows

LAUNCHER_MODULE = import_module("spq_kernels.gpu.attention")  # `gpu.attention` is the function, not the module


@contextmanager
def use_gluon_kernels(monkeypatch, **options):
    if MODE == "interpreter":
        monkeypatch.setattr(LAUNCHER_MODULE, "INTERPRETED", False)
    with override_executor(EmulatedHopper(H100, **options)) if MODE == "interpreter" else use_kernels():
        yield


def make_attention_call(
    batch_size, token_count, head_dim=64, head_count=1, queries=None, output_kind="uniform", **options
):
    operands = make_attention_operands(batch_size, token_count, head_count, head_dim, **options)
    quantizer = make_quantizer(
        batch_size, output_kind.removesuffix(" packed"), 4 if "packed" in output_kind else 8, group=head_dim
    )
    return make_call(
        ops.attention,
        *operands,
        quantizer._replace(packed=True) if "packed" in output_kind else quantizer,
        None,
        queries,
    )


def list_gluon_plans(call):
    return [plan for plan in list_plans(call) if plan.variant == GLUON]


def check_gluon_plans(call, last_only=False):
    plans = list_gluon_plans(call)
    assert plans
    check_plans(call, plans[-1:] if last_only else plans)


@pytest.mark.parametrize("token_count", [33, 197, 256, 257, pytest.param(391, marks=pytest.mark.slow)])
def test_all_plans_match_reference_at_unaligned_lengths(token_count, monkeypatch):
    with use_gluon_kernels(monkeypatch):
        check_gluon_plans(make_attention_call(2, token_count))


@pytest.mark.parametrize("token_count", [50, 113, 241, 242, 321])
def test_runtime_shapes_match_reference_at_bucket_edges(token_count, monkeypatch):
    with use_gluon_kernels(monkeypatch), use_runtime_shapes():
        check_gluon_plans(make_attention_call(2, token_count), last_only=token_count != 242)


@pytest.mark.parametrize("token_count", [70, 260])
@pytest.mark.parametrize(
    "options",
    [
        {"head_dim": 32, "head_count": 2, "output_kind": "float"},
        {"head_dim": 128, "kind": "relative", "bits": 3, "output_kind": "static"},
        {"kind": "relative log", "bits": 4, "output_kind": "grouped"},
        {"bits": 6, "queries": 40, "output_kind": "grouped packed"},
        {"head_dim": 32, "head_count": 2, "output_kind": "uniform packed"},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_head_dims_and_quantizers_match_reference(token_count, options, monkeypatch):
    with use_gluon_kernels(monkeypatch):
        check_gluon_plans(make_attention_call(2, token_count, **options), last_only=True)


@pytest.mark.parametrize("token_count", [49, 289])
def test_extreme_logit_scales_match_reference(token_count, monkeypatch):
    call = make_attention_call(1, token_count, 32, 6, queries=40)
    call.arguments[3].logit_scale.copy_(torch.logspace(-12, 8, 6))
    with use_gluon_kernels(monkeypatch):
        check_gluon_plans(call, last_only=True)


@pytest.mark.gpu
@pytest.mark.parametrize(("batch_size", "token_count", "head_count"), [(64, 197, 12), (3, 577, 16), (2, 1370, 6)])
def test_all_plans_match_reference_at_full_size(batch_size, token_count, head_count, monkeypatch):
    with use_gluon_kernels(monkeypatch):
        check_gluon_plans(make_attention_call(batch_size, token_count, head_count=head_count))


INJECTED_BUGS = {
    "too many pending copy groups": (
        "async_copy.wait_group(PENDING)",
        "async_copy.wait_group(PENDING + 1)",
        "before it arrived",
    ),
    "missing proxy fence": (
        "hopper.fence_async_shared()\n    sync_warps",
        "pass\n    sync_warps",
        "before its writers fenced",
    ),
    "stage overwritten early": ("step + STAGES - 1, True", "step + STAGES, True", "overwritten in flight"),
    "missing final copy wait": ("wait_for_copies(0, tile)  # the compiler", "# ", "load in flight"),
}


@pytest.mark.skipif(MODE != "interpreter", reason="the emulator runs on Triton's interpreter")
@pytest.mark.parametrize("bug", INJECTED_BUGS)
def test_emulator_detects_injected_bug(bug, monkeypatch):
    *edit, fault = INJECTED_BUGS[bug]
    with use_gluon_kernels(monkeypatch, edit=edit), pytest.raises(HardwareFault, match=fault):
        check_gluon_plans(make_attention_call(1, 300, queries=40), last_only=True)


@pytest.mark.skipif(MODE == "gpu", reason="lists the plans of CPU tensors")
def test_gluon_plans_exclude_unsupported_calls(monkeypatch):
    monkeypatch.setattr(LAUNCHER_MODULE, "INTERPRETED", False)
    supported = make_attention_call(1, 70)
    q, *others = supported.arguments
    unaligned = torch.cat([q.values.new_zeros(8), q.values.flatten()])[8:].view(q.values.shape)
    windows = make_windows(1, 1, (7, 7), (7, 7), (0, 0))
    unsupported = [
        make_attention_call(1, 70, head_dim=48),
        make_attention_call(1, 70, kind="sum"),
        supported._replace(arguments=(q._replace(values=unaligned), *others)),
        make_call(ops.attention, *make_attention_operands(1, 49, 1, 32, windows), None, windows),
    ]
    with override_executor(DryRunExecutor(RTX_3090)):
        assert list_gluon_plans(supported) and not any(list_gluon_plans(call) for call in unsupported)
