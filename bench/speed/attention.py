"""Measure the TOPS of the attention op alone, on a long sequence."""

from statistics import median

import torch

from bench.report.pages import Json
from spq_kernels import Quantizer, Softmax
from spq_kernels.analysis.timing import Timer
from spq_kernels.autotune import Tuner
from spq_kernels.ops import OpCall
from spq_kernels.plans.cache import override_plans
from spq_kernels.plans.serialization import describe_plan
from spq_kernels.reference.rounding import to_channel_major
from spq_kernels.runtime.program import Program
from spq_kernels.runtime.program_cache import get_executor
from spq_kernels.testing import random_operands
from spq_kernels.testing.verification import MismatchError, verify_call
from spq_kernels.torch_compat import tree_map_only

HEAD_DIM = 64
TOKEN_COUNT, HEAD_COUNT = (1370, 12) if torch.cuda.is_available() else (17, 1)  # DINOv2-B at 518 px, or a dry run


def create_attention_call(batch_size: int, device: torch.device) -> OpCall:
    """Return an attention call on random codes, with the formats of a W8A8 model with predicted scales."""
    torch.manual_seed(0)
    q, k, v = (random_operands.make_codes(batch_size, TOKEN_COUNT, HEAD_COUNT * HEAD_DIM) for _ in range(3))
    weights = Quantizer(random_operands.make_scale(batch_size, 1 / 255, 0), torch.tensor([-128.0]))
    softmax = Softmax(torch.full((HEAD_COUNT,), HEAD_DIM**-0.5), weights, dithered=True)
    arguments = q, k, v._replace(values=to_channel_major(v.values)), softmax, random_operands.make_quantizer(batch_size)
    return OpCall("attention", tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), arguments), {})


def measure_attention(batch_size: int, device: torch.device, timer: Timer, all_plans: bool) -> list[Json]:
    """Return a row for the default plan, or for every plan if `all_plans`. A mismatch has an `error` and no time."""
    call = create_attention_call(batch_size, device)
    executor, tuner = get_executor(call.device), Tuner(call.run, call.device, timer)
    ((problem, default),) = tuner.record_pass({}).plans.items()
    others = (
        [plan._replace(use_pdl=default.use_pdl) for plan in problem.list_plans(executor.target)] if all_plans else []
    )
    recordings = {plan: tuner.record_pass({problem: plan}) for plan in dict.fromkeys([default, *others])}
    executor.load([launch for recording in recordings.values() for launch in recording.launches])
    rows = {plan: {"batch_size": batch_size, "default": plan == default} | describe_plan(plan) for plan in recordings}
    programs = {}
    for plan, recording in recordings.items():
        try:
            with override_plans({problem: plan}):
                verify_call(call, call.run())
            programs[plan] = Program(recording, executor)
        except MismatchError as error:
            rows[plan]["error"] = str(error)
    operation_count = 4 * batch_size * HEAD_COUNT * TOKEN_COUNT**2 * HEAD_DIM
    for plan, samples in zip(programs, timer.time_programs([*programs.values()]) if programs else [], strict=True):
        rows[plan] |= {"milliseconds": median(samples), "tops": operation_count / median(samples) / 1e9}
    return list(rows.values())
