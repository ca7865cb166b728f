"""CudaExecutor must handle a binary's metadata as Triton's launcher does."""

from types import SimpleNamespace

import pytest
import torch
from cuda.bindings import driver as cuda
from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST
from triton.runtime.errors import OutOfResources

from spq_kernels.runtime.cuda_executor import _make_tensor_map_layout
from spq_kernels.testing.fake_device import create_null_executor
from tests.kernel_runner import H100


def test_tma_element_types_are_remapped_for_the_host():
    def get_host_type(device_type):
        metadata = {"elem_type": device_type, "block_size": [8, 64], "swizzle": 3}
        return _make_tensor_map_layout(torch.empty(8, 64), metadata).element_type

    assert {device_type: get_host_type(device_type) for device_type in range(16)} == TMA_DTYPE_DEVICE_TO_HOST
    assert get_host_type(10) == cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_BFLOAT16


def test_kernel_exceeding_tensor_memory_is_rejected():
    executor = create_null_executor(H100._replace(capability=100))
    launch = SimpleNamespace(program_count=3, plan=SimpleNamespace(use_pdl=False))
    metadata = SimpleNamespace(name="kernel", num_warps=4, shared=0, global_scratch_size=0, profile_scratch_size=0)
    binary = SimpleNamespace(metadata=metadata, hash="hash", asm={"cubin": b""})
    metadata.tmem_size = 512
    assert executor._load_kernel(launch, binary).program_count == 3
    metadata.tmem_size = 513
    with pytest.raises(OutOfResources, match="tensor memory"):
        executor._load_kernel(launch, binary)
