"""Fusion of a norm into the prologue of the following matmul, which the recorder performs across two ops."""

import pytest
import timm
import torch

import spq_kernels as ops
from spq_kernels.plans.cache import override_plans
from spq_kernels.plans.plan import PROLOGUE
from spq_kernels.plans.targets import TARGETS
from spq_kernels.runtime.program_cache import get_executor
from spq_kernels.runtime.recorder import record_launches
from spq_kernels.testing.random_operands import make_norm, make_quantizer, make_weight
from spq_kernels.testing.tolerances import MismatchError
from spq_kernels.testing.verification import verify_pass
from spq_runtime import Config
from spq_runtime.tools.benchmark.launch_listing import list_launches
from tests.kernel_runner import DEVICE, move_to_device, use_kernels
from tests.kernels.operands import make_activation, make_packed_operands

BATCH, TOKENS = 2, 21  # gives a partial last tile, and a tile that spans both images


def create_forward(consumer="fc1", width=96, kind="uniform", packed=False, centered=True, edit_codes=lambda x: x):
    """Return a function that runs a norm, then `edit_codes` on its codes, then the `consumer` matmul."""
    n = 3 * 64 if consumer == "qkv" else 144 * (1 + (consumer == "gated"))
    weight = make_packed_operands(1, 1, n, width)[0][1] if packed else make_weight(n, width)
    quantizer = make_quantizer(BATCH, kind, 4 if packed else 8)._replace(packed=packed)
    output_quantizers = tuple(make_quantizer(BATCH) for _ in "qkv")
    operands = (
        torch.randn(BATCH, TOKENS, width).half(),
        make_norm(width, centered),
        quantizer,
        weight,
        output_quantizers,
    )
    residual, norm, quantizer, weight, output_quantizers = move_to_device(operands)
    activation = move_to_device(make_activation(144, gated=consumer == "gated"))

    def forward():
        x = edit_codes(quantizer.codes(*ops.norm(residual, norm if centered else norm._replace(shift=None), quantizer)))
        if consumer == "qkv":
            return ops.linear_qkv(x, weight, output_quantizers, None, True)
        if consumer == "residual":
            return ops.linear_residual(x, weight, None)
        return ops.linear_activation(x, weight, activation, output_quantizers[0])

    return forward


def get_device():
    return torch.empty(0, device=DEVICE).device


def list_prologue_overrides(forward):
    target = get_executor(get_device()).target
    *_, problem = record_launches(forward, (), get_device(), target).plans
    return [{problem: plan} for plan in problem.list_plans(target) if plan.variant == PROLOGUE]


def check_prologues(forward, limit=None):
    with use_kernels() as launches:
        overrides = list_prologue_overrides(forward)[:limit]
        for override in overrides:
            with override_plans(override):
                verify_pass(forward, get_device())
    assert [launch.plan.variant for launch in launches] == [PROLOGUE] * len(overrides)


@pytest.mark.parametrize("consumer", ["qkv", "fc1"])
def test_every_prologue_plan_matches_reference(consumer):
    check_prologues(create_forward(consumer, 384))


@pytest.mark.parametrize(
    "options",
    [
        {"kind": "token", "consumer": "qkv"},
        {"kind": "static", "width": 208, "centered": False},
        {"consumer": "gated", "width": 32},
        {"consumer": "residual", "width": 768},
        {"packed": True},
        {"packed": True, "kind": "token", "width": 384, "consumer": "qkv"},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_prologue_supports_scales_widths_and_formats(options):
    check_prologues(create_forward(**options), 1)


@pytest.mark.parametrize(
    "edit_codes",
    [
        lambda x: x._replace(values=x.values.neg_()),
        lambda x: x._replace(scale=x.scale._replace(coefficients=x.scale.coefficients[:1])),
    ],
    ids=["values", "scale"],
)
def test_codes_modified_after_norm_are_not_fused(edit_codes):
    with use_kernels():
        forward = create_forward(edit_codes=edit_codes)
        forward()
        assert not list_prologue_overrides(forward)


def test_verify_pass_detects_incorrect_prologue(monkeypatch):
    from spq_kernels.gpu import normalization

    def offer_incorrect_norm(prologue, offer=normalization.offer_fusion):
        offer(prologue._replace(output=prologue.output._replace(norm=prologue.output.norm._replace(eps=1.0))))

    monkeypatch.setattr(normalization, "offer_fusion", offer_incorrect_norm)
    with pytest.raises(MismatchError, match="norm"):
        check_prologues(create_forward(), 1)


@pytest.mark.parametrize("arch", ["sm_86", "sm_90"])
@pytest.mark.parametrize("scales", ["static", "predicted", "token"])
@pytest.mark.parametrize("name", ["deit_tiny_patch16_224", "vit_small_patch16_224"])
def test_block_has_five_launches_at_batch_1(name, scales, arch):
    def count_launches(depth):
        model = timm.create_model(name, depth=depth, device="meta")
        return len(list_launches(model, 1, TARGETS[arch], Config(scales=scales)))

    assert count_launches(3) - count_launches(2) == 5
