"""The NVIDIA driver's version, and the version that PyTorch and the compiled kernels need.

Under CUDA's minor-version compatibility a driver loads the cubins of any toolkit of its own major version, or of an
earlier one. The launcher loads cubins and never PTX, so only major versions are compared.
"""

import torch

_FIRST_DRIVER_RELEASES = {12: 525, 13: 580}  # by CUDA major version


def get_driver_version() -> tuple[int, int] | None:
    """Return the (major, minor) CUDA version of the installed driver, or None without a driver or cuda-bindings."""
    try:
        from cuda.bindings import driver

        status, version = driver.cuDriverGetVersion()
    except (ImportError, RuntimeError):  # RuntimeError: there is no libcuda
        return None
    return (version // 1000, version % 1000 // 10) if status == driver.CUresult.CUDA_SUCCESS and version else None


def describe_driver_mismatch(capability: int | None) -> str | None:
    """Return an error message if the installed driver is too old, else None.

    The driver is checked against the kernels for `capability` (90 is sm_90) or, if that is None, against PyTorch.
    """
    driver_version = get_driver_version()
    if driver_version is None:
        return None
    if capability is None:
        toolkit_version, requirement = torch.version.cuda, f"this PyTorch is built for CUDA {torch.version.cuda}"
    else:
        from triton.backends.nvidia.compiler import get_ptxas

        toolkit_version = get_ptxas(capability).version
        requirement = f"the sm_{capability} kernels are built by ptxas {toolkit_version}"
    if toolkit_version is None or driver_version[0] >= (major := int(toolkit_version.partition(".")[0])):
        return None
    release_hint = f" (release {_FIRST_DRIVER_RELEASES[major]} or newer)" if major in _FIRST_DRIVER_RELEASES else ""
    return (
        f"{requirement}, which needs an NVIDIA driver for CUDA {major}.0{release_hint}, and the installed driver "
        f"supports CUDA {driver_version[0]}.{driver_version[1]}; update the driver, or use the CPU"
    )
