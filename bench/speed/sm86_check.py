"""Verify the RTX 3090's plans and PTX on a newer GPU, whose driver JIT-compiles that PTX."""

from dataclasses import replace
from functools import partial
from unittest import mock

import torch
from torch import Tensor, nn

from bench.report.pages import Json
from spq_kernels.plans.targets import TARGETS
from spq_kernels.runtime.cuda_executor import CudaExecutor
from spq_kernels.runtime.driver import Driver, KernelConfig
from spq_kernels.runtime.launch import Launch
from spq_kernels.runtime.program_cache import get_executor
from spq_kernels.runtime.recorder import collect_launches
from spq_kernels.runtime.specialization import Binary
from spq_kernels.testing.verification import MismatchError, verify_pass

RTX_3090 = TARGETS["sm_86"]
REPLAY_COUNT = 5  # from the third call on, the launches run as a CUDA graph


class PtxExecutor(CudaExecutor):
    """Loads each kernel from its PTX, since a cubin runs only on its own architecture."""

    def _load_kernel(self, launch: Launch, binary: Binary) -> KernelConfig:
        image = binary.asm["ptx"].encode() + b"\0"  # cuModuleLoadData takes PTX as a C string
        return super()._load_kernel(launch, replace(binary, asm={"cubin": image}))


def install_sm86_executor(device: torch.device) -> None:
    """Make `device`, which has an index, run as an RTX 3090 for the rest of this process."""
    executor = PtxExecutor(RTX_3090, Driver(device.index), lambda: torch.cuda.current_stream(device).cuda_stream)
    # `override_executor` does not apply to CUDA devices, but `get_executor` caches the result of `open`.
    with mock.patch.object(CudaExecutor, "open", return_value=executor):
        if get_executor(device) is not executor:
            raise RuntimeError(f"{device} already has an executor; call install_sm86_executor before any launch")


def verify_model(model: nn.Module, images: Tensor) -> Json:
    """Check a pass against the reference, and its replays against each other. The row has an `error` if one fails."""
    with collect_launches() as launches:
        expected = model(images)
    row: Json = {"batch_size": len(images), "launch_count": len(launches)}
    row["int4_launch_count"] = sum(launch.plan.mma_bits == 4 for launch in launches)
    try:
        verify_pass(partial(model, images), images.device)
    except MismatchError as error:
        return row | {"error": str(error)}
    if not all(torch.equal(model(images), expected) for _ in range(REPLAY_COUNT)):
        return row | {"error": "a replay's output differs from the first call's"}
    return row
