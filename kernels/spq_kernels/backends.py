"""Selection of the implementation for a device."""

import os
from contextvars import ContextVar
from functools import cache
from importlib.util import find_spec
from typing import Any, Literal

import torch

from spq_kernels.driver_version import describe_driver_mismatch

Backend = Literal["triton", "interpreter", "reference"]

# If set, a `runtime.program.Executor` that runs the launches for CPU and meta tensors, in tools and tests.
EXECUTOR_OVERRIDE: ContextVar[Any] = ContextVar("executor_override", default=None)


class DeviceError(RuntimeError):
    """The kernels cannot run on this device."""


class DriverVersionError(DeviceError):
    """The NVIDIA driver is too old."""


def backend(device: torch.device | str) -> Backend:
    """Return the name of the implementation that runs the ops for tensors on `device`.

    Returns:
        "triton" for a CUDA device, "interpreter" for the CPU under TRITON_INTERPRET=1, and otherwise "reference".

    Raises:
        DeviceError: If `device` is a CUDA device that cannot run the kernels: it is missing or below sm_80, its driver
            is too old, PyTorch is built for ROCm, or Triton or cuda-bindings is not installed.
    """
    device = torch.device(device)
    if device.type == "cuda":
        _check_gpu(device)
        return "triton"
    if EXECUTOR_OVERRIDE.get() is not None:
        return "triton"
    is_interpreted = device.type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    return "interpreter" if is_interpreted else "reference"


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:  # its parent package is missing
        return False


@cache
def _check_gpu(device: torch.device) -> None:
    if not torch.cuda.is_available():
        if mismatch := describe_driver_mismatch(None):
            raise DriverVersionError(mismatch)
        raise DeviceError("PyTorch sees no CUDA GPU; use the CPU")
    if torch.version.hip:
        raise DeviceError("this PyTorch is built for ROCm, and the kernels need an NVIDIA GPU; use the CPU")
    for package, module in (("Triton", "triton"), ("cuda-bindings", "cuda.bindings")):
        if not _is_installed(module):
            raise DeviceError(
                f"{package} is not installed, so the kernels cannot run on a GPU; install spq on Linux, or use the CPU"
            )
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        raise DeviceError(f"this GPU is sm_{major}{minor} and the kernels need sm_80 or newer; use the CPU")
    if mismatch := describe_driver_mismatch(10 * major + minor):
        raise DriverVersionError(mismatch)
