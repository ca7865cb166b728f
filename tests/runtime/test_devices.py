"""Tests of which GPUs and installations are rejected, and of what the kernels require from the machine."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path
from unittest import mock

import pytest
import torch
from packaging.requirements import Requirement

import spq_runtime as spq
from spq_kernels import DeviceError, backend, backends
from spq_runtime.calibration import pipeline
from tests.small_models import make_images, make_vit


@pytest.fixture
def set_gpu_capability(monkeypatch):
    """Return a function that simulates a GPU with the given compute capability."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    backends._check_gpu.cache_clear()
    yield lambda *capability: monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    backends._check_gpu.cache_clear()


def test_backend_rejects_rocm(set_gpu_capability, monkeypatch):
    set_gpu_capability(9, 4)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    with pytest.raises(DeviceError, match="ROCm"):
        backend("cuda")


@pytest.mark.parametrize(("module", "name"), [("triton", "Triton"), ("cuda.bindings", "cuda-bindings")])
def test_backend_error_names_missing_package(set_gpu_capability, monkeypatch, module, name):
    set_gpu_capability(8, 6)
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(DeviceError, match=f"{name} is not installed"):
        backend("cuda")


def test_unsupported_gpu_calibrates_on_cpu_with_warning(set_gpu_capability):
    set_gpu_capability(7, 5)
    model = make_vit(depth=1)
    with (
        mock.patch.object(pipeline, "prepare_fake_quant_model", wraps=pipeline.prepare_fake_quant_model) as simulate,
        pytest.warns(UserWarning, match="calibrating on the CPU: this GPU is sm_75"),
    ):
        spq.quantize(model, make_images(model, 2))
    assert simulate.call_args.args[-1].type == "cpu"


def test_quantize_rejects_unknown_device():
    with pytest.raises(spq.ConfigError, match="cpu or cuda, not 'gpu'"):
        spq.quantize(make_vit(depth=1), "photos", device="gpu")


@pytest.fixture
def set_driver_version(monkeypatch):
    """Return a function that sets the result of cuDriverGetVersion, such as 13000 for CUDA 13.0."""
    driver = pytest.importorskip("cuda.bindings.driver")
    success = driver.CUresult.CUDA_SUCCESS
    return lambda version: monkeypatch.setattr(driver, "cuDriverGetVersion", lambda: (success, version))


@pytest.mark.parametrize(("capability", "version"), [((8, 6), 12000), ((9, 0), 13000), ((12, 0), 13000)])
def test_driver_with_ptxas_major_version_is_accepted(set_gpu_capability, set_driver_version, capability, version):
    set_gpu_capability(*capability)
    set_driver_version(version)
    assert backend("cuda") == "triton"


@pytest.mark.parametrize(
    ("capability", "version", "message"),
    [
        ((8, 6), 11080, r"sm_86 .* ptxas 12\.9.* CUDA 12\.0 \(release 525 or newer\).* supports CUDA 11\.8"),
        ((9, 0), 12080, r"sm_90 .* ptxas 13\.4.* CUDA 13\.0 \(release 580 or newer\).* supports CUDA 12\.8"),
    ],
)
def test_old_driver_is_reported_before_calibration(
    set_gpu_capability, set_driver_version, capability, version, message
):
    pytest.importorskip("triton", minversion="3.9", reason="the expected messages name the ptxas of Triton 3.9")
    set_gpu_capability(*capability)
    set_driver_version(version)
    model = make_vit(depth=1)
    with mock.patch.object(pipeline, "prepare_fake_quant_model", side_effect=InterruptedError):
        with pytest.raises(DeviceError, match=message):
            spq.quantize(model, make_images(model, 2), device="cuda")
        with pytest.warns(UserWarning, match=f"on the CPU: .*{message}"), pytest.raises(InterruptedError):
            spq.quantize(model, make_images(model, 2))


def test_driver_too_old_for_pytorch_is_reported(set_gpu_capability, set_driver_version, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", "13.2")
    set_driver_version(12080)
    with pytest.raises(DeviceError, match=r"PyTorch is built for CUDA 13\.2.*release 580"):
        backend("cuda")
    set_driver_version(13000)
    with pytest.raises(DeviceError, match="sees no CUDA GPU"):
        backend("cuda")


@pytest.mark.parametrize(("python", "missing"), [("3.14", set()), ("3.15", {"ray"})])
def test_only_ray_depends_on_python_version(python, missing):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    requirements = map(Requirement, sum(project["optional-dependencies"].values(), project["dependencies"]))
    environment = {"python_version": python, "sys_platform": "linux"}
    assert {
        requirement.name
        for requirement in requirements
        if requirement.marker and not requirement.marker.evaluate(environment)
    } == missing


def test_kernels_run_without_c_compiler(tmp_path):
    """Compile from an empty cache, and launch through a mock driver."""
    pytest.importorskip("triton")
    program = """
import torch, spq_kernels
from spq_kernels.runtime.cuda_executor import CudaExecutor
from spq_kernels.runtime.driver import Driver, cuda
from spq_kernels.runtime.program_cache import override_executor
from spq_kernels.plans.targets import TARGETS
from unittest.mock import Mock

api = Mock(**{f"{name}.return_value": (cuda.CUresult.CUDA_SUCCESS, 0) for name in dir(cuda) if name.startswith("cu")})
with override_executor(CudaExecutor(TARGETS["sm_86"], Driver(0, api), lambda: 0)):
    spq_kernels.mean_tokens(torch.zeros(1, 4, 64))
assert api.cuModuleLoadData.call_args.args[0].startswith(b"\\x7fELF") and api.cuLaunchKernel.called
"""
    variables = os.environ | {"CC": str(tmp_path / "no-cc"), "PATH": str(tmp_path), "TRITON_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", program], env=variables, check=True)
    assert not list(tmp_path.rglob("*.so"))
