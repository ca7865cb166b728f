"""Helpers that run ops on the kernels, with the executor that this machine supports.

With no GPU the kernels run in Triton's interpreter or, under TEST_KERNELS=ptx, as sm_86 PTX in a CPU emulator.
"""

import os
from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch.overrides import TorchFunctionMode

from spq_kernels.ops import OpCall
from spq_kernels.plans.cache import override_plans
from spq_kernels.plans.targets import TARGETS
from spq_kernels.runtime.program_cache import get_executor, override_executor
from spq_kernels.runtime.recorder import collect_launches
from spq_kernels.testing.verification import verify_call
from spq_kernels.torch_compat import tree_map_only

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MODE = "gpu" if DEVICE == "cuda" else os.environ.get("TEST_KERNELS", "interpreter")
GUARD_BYTES, GUARD_VALUE = 4096, 0x5A

RTX_3090, H100 = TARGETS["sm_86"], TARGETS["sm_90"]
# A small input fills a single multiprocessor, so with these targets it gets the plans of a large input.
SINGLE_SM_3090, SINGLE_SM_H100 = (target._replace(multiprocessors=1) for target in (RTX_3090, H100))


def _get_cpu_executor(target):
    if MODE == "interpreter":
        from spq_kernels.runtime.interpreter import InterpreterExecutor

        return InterpreterExecutor(target)
    from tests.emulators.driver import get_emulated_executor

    return get_emulated_executor(RTX_3090._replace(multiprocessors=1 if target.multiprocessors == 1 else 82))


@contextmanager
def use_kernels(target=RTX_3090):
    """Run ops on the kernels. Yield the list of launches, and fail if it stays empty. A real GPU ignores `target`."""
    pytest.importorskip("triton")
    with (
        nullcontext() if MODE == "gpu" else override_executor(_get_cpu_executor(target)),
        collect_launches() as launches,
    ):
        yield launches
    assert launches, "no kernel was launched"


class GuardedOutputs(TorchFunctionMode):
    """Allocates each output between guard bytes, to detect out-of-bounds writes."""

    def __init__(self):
        super().__init__()
        self.allocations = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function is not torch.empty_strided or result.numel() == 0:
            return result
        allocation = torch.full(
            (result.nbytes + 2 * GUARD_BYTES,), GUARD_VALUE, dtype=torch.uint8, device=result.device
        )
        self.allocations.append(allocation)
        return allocation[GUARD_BYTES:-GUARD_BYTES].view(result.dtype).view(result.shape)

    def check_guard_bytes(self):
        assert self.allocations
        for allocation in self.allocations:
            guards = torch.cat([allocation[:GUARD_BYTES], allocation[-GUARD_BYTES:]])
            assert (guards == GUARD_VALUE).all(), "a kernel wrote out of bounds"


def move_to_device(value, device=DEVICE):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), value)


def make_call(op, *args, **kwargs):
    return OpCall(op.__name__, *move_to_device((args, kwargs)))


def run_and_verify(call, run):
    """Return `run()` on the CPU, after checking its guard bytes and comparing it with the reference for `call`."""
    with GuardedOutputs() as guarded:
        results = run()
    guarded.check_guard_bytes()
    verify_call(call, results)
    return move_to_device(results, "cpu")


def run_op(op, *args, target=RTX_3090, **kwargs):
    """Run `op` on the kernels, from and to CPU tensors. It must match its reference and write only its outputs."""
    call = make_call(op, *args, **kwargs)
    with use_kernels(target):
        return run_and_verify(call, call.run)


def get_problem(call):
    """Return the outermost problem of `call`, whose plan determines what is fused."""
    return next(iter(call.record_launches().plans))


def list_plans(call):
    return get_problem(call).list_plans(get_executor(call.device).target)


def override_plan(call, plan):
    return override_plans({get_problem(call): plan})


def check_plans(call, plans):
    """Compile `call` under all `plans` in parallel, then verify it under each. Return the results."""
    launches, results = [], []
    for plan in plans:
        with override_plan(call, plan):
            launches += call.record_launches().launches
    get_executor(call.device).load(launches)
    for plan in plans:
        with override_plan(call, plan):
            results.append(run_and_verify(call, call.run))
    return results
