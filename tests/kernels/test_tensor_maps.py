"""The TMA tensor maps that launches pass to the CUDA driver."""

import ctypes
import re
from typing import NamedTuple

import pytest
import torch
from cuda.bindings import driver as cuda

import spq_kernels as ops
from spq_kernels.runtime.driver import Driver, TensorMapLayout
from spq_kernels.runtime.program import Program
from spq_kernels.runtime.program_cache import get_executor, override_executor
from spq_kernels.runtime.recorder import record_launches
from spq_kernels.testing.random_operands import make_codes, make_quantizer, make_weight
from tests.emulators.driver import EmulatedDriverApi, EmulatedExecutor
from tests.kernel_runner import H100, MODE, override_plan
from tests.kernels.specialized_calls import list_specialized_plans, make_qkv_call, make_residual_call

pytestmark = pytest.mark.compiled

ELEMENT_BYTES = {
    cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8: 1,
    cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_FLOAT16: 2,
}
SWIZZLE_BYTES = {getattr(cuda.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{span}B"): span for span in (32, 64, 128)}
FLAGS = 2**64 - 1


class EncodedMap(NamedTuple):
    """The emulated driver's encoding of a tensor map. Sizes are in elements, and innermost first."""

    address: int
    flags: int
    element_bytes: int
    columns: int
    rows: int
    row_bytes: int
    box_columns: int
    box_rows: int
    swizzle: int


class TensorMapDriverApi(EmulatedDriverApi):
    """Records each launch's parameters, decoded as its PTX declares them."""

    def __init__(self, version=13020):
        super().__init__()
        self.version, self.launch_parameters = version, []

    def _cuDriverGetVersion(self):
        return self.version

    def _cuTensorMapEncodeTiled(
        self, element, rank, address, sizes, strides, box, element_strides, interleave, swizzle, _, fill
    ):
        assert set(map(type, sizes + strides)) == {cuda.cuuint64_t}
        assert set(map(type, box + element_strides)) == {cuda.cuuint32_t}
        sizes, strides, box, element_strides = (
            list(map(int, values)) for values in (sizes, strides, box, element_strides)
        )
        assert rank == len(sizes) == len(box) == len(strides) + 1 and element_strides == [1] * rank
        assert address % 16 == 0 and all(0 < size <= 2**32 for size in sizes)
        assert strides[0] % 16 == 0 and sizes[0] * ELEMENT_BYTES[element] <= strides[0] < 2**40
        assert all(0 < size <= 256 for size in box) and box[0] * ELEMENT_BYTES[element] % 16 == 0
        assert box[0] * ELEMENT_BYTES[element] <= SWIZZLE_BYTES[swizzle]
        assert interleave.name.endswith("_NONE") and fill.name.endswith("_NONE")
        encoded = cuda.CUtensorMap()
        fields = EncodedMap(address, FLAGS, ELEMENT_BYTES[element], *sizes, *strides, *box, SWIZZLE_BYTES[swizzle])
        (ctypes.c_uint64 * len(fields)).from_address(encoded.getPtr())[:] = fields
        return encoded

    def _bind_launch(self, function, program_count, thread_count, shared_bytes, parameters):
        ptx, _ = self.functions[int(function)]
        assert f".reqntid {thread_count}" in ptx
        declarations = re.findall(
            r"\.param (\.align 64 \.b8 \w+\[128\]|\.[ub]32|\.[ub]64)", ptx.partition(".reqntid")[0]
        )
        assert len(declarations) == ptx.partition(".reqntid")[0].count(".param")
        addresses = (ctypes.c_uint64 * len(declarations)).from_address(parameters)
        return [
            _read_parameter(declaration, address) for declaration, address in zip(declarations, addresses, strict=True)
        ]

    def _submit(self, launches):
        self.launch_parameters += launches


def _read_parameter(declaration, address):
    if declaration.endswith("[128]"):
        assert address % 64 == 0, "CUDA requires a 64-byte-aligned CUtensorMap"
        return EncodedMap(*(ctypes.c_uint64 * len(EncodedMap._fields)).from_address(address))
    return (ctypes.c_uint32 if declaration.endswith("32") else ctypes.c_uint64).from_address(address).value


@pytest.fixture
def api():
    if MODE == "gpu":
        pytest.skip("CUDA tensors go to the real driver")
    with override_executor(EmulatedExecutor(H100, api := TensorMapDriverApi())):
        yield api


def make_expected_parameters(tensor, box_rows, box_columns):
    """Return the parameters that describe `tensor`: its tensor map, then its shape and strides."""
    rows, columns, size = tensor.numel() // tensor.shape[-1], tensor.shape[-1], tensor.itemsize
    sizes = columns, rows, columns * size, box_columns, box_rows, box_columns * size
    return [EncodedMap(tensor.data_ptr(), FLAGS, size, *sizes), rows, columns, columns, 1]


def get_small_tile_plan(call):
    return next(plan for plan in list_specialized_plans(call) if plan.tile[:3] == (64, 128, 1))


def run_with_small_tile(call, api):
    with override_plan(call, get_small_tile_plan(call)):
        return call.run(), api.launch_parameters[-1]


def test_parameter_layout_matches_ptx_declaration(api):
    call = make_qkv_call(2, 9, 128, 128, "static", degree=0)
    (q, k, v), actual = run_with_small_tile(call, api)
    x, weight = call.arguments[:2]
    expected_maps = make_expected_parameters(x.values, 64, 128) + make_expected_parameters(weight.codes, 128, 128)
    expected_maps += (
        make_expected_parameters(q, 64, 128)
        + make_expected_parameters(k, 64, 128)
        + make_expected_parameters(v, 128, 64)
    )
    assert actual[: len(expected_maps) + 6] == expected_maps + [tensor.data_ptr() for tensor in (*x.scale, *weight[:4])]
    row_count, _, token_count, _, _, *scratch_pointers = actual[-7:]
    assert (row_count, token_count, scratch_pointers) == (18, 9, [0, 0])


def test_wide_box_is_encoded_with_compiler_box_size(api):
    call = make_residual_call(2, 9, 128, 128)
    (out, *_), actual = run_with_small_tile(call, api)
    assert actual[10:20] == make_expected_parameters(out, 64, 64) + make_expected_parameters(call.arguments[2], 64, 64)


def test_tensor_maps_in_graph_point_into_its_workspace(api):
    x, weight, quantizer = make_codes(2, 9, 128), make_weight(128, 128), make_quantizer(2)

    def run_chain(values):
        for _ in range(3):
            residual = ops.linear_residual(x._replace(values=values), weight, None)[0]
            values = ops.quantize(residual, quantizer)
        return values

    call = make_residual_call(2, 9, 128, 128, has_residual=False)
    with override_plan(call, get_small_tile_plan(call)):
        program = Program(record_launches(run_chain, [x.values], x.values.device, H100), get_executor(x.values.device))
    workspaces = [torch.empty(program.workspace_bytes, dtype=torch.uint8) for _ in range(2)]
    for workspace in workspaces * 2:  # the second use of each workspace launches a graph
        api.launch_parameters.clear()
        program._steps[0]([workspace, x.values, torch.empty_like(x.values)])
        quantize, matmul, next_quantize = api.launch_parameters[1:4]
        assert (matmul[0].address, matmul[10].address) == (quantize[1], next_quantize[0])
        assert matmul[0].address != matmul[10].address
        assert all(0 <= matmul[index].address - workspace.data_ptr() < len(workspace) for index in (0, 10))
    assert api.calls["cuGraphLaunch"] == 2


@pytest.mark.parametrize(
    ("version", "rows", "is_cleared"), [(13010, 1023, True), (13010, 1024, False), (13020, 8, False)]
)
def test_tensor_map_bit_cleared_for_old_driver(version, rows, is_cleared):
    driver = Driver(0, TensorMapDriverApi(version))
    with driver.use_context():
        words = driver.encode_tensor_map(TensorMapLayout(0, (rows, 128), 128, (64, 128), 3), 4096)
    assert len(words) == 16 and int(words[1]) == FLAGS - is_cleared * 2**21
