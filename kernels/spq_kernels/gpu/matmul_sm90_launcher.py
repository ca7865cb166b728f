"""The launcher of the warp-specialized matmul: its support check and its tensor maps."""

from typing import Any

from torch import Tensor

from spq_kernels.backends import DeviceError
from spq_kernels.gpu.epilogues import ActivationOutput, QkvOutput, ResidualOutput
from spq_kernels.gpu.matmul_sm90 import EpilogueOperands, TensorMaps, specialized_kernel
from spq_kernels.gpu.primitives import INTERPRETED
from spq_kernels.gpu.tile_layout import MatmulShape
from spq_kernels.operands import Codes, Weight, cdiv
from spq_kernels.plans.matmul_sm90 import count_persistent_programs
from spq_kernels.plans.plan import Plan, TileConfig
from spq_kernels.runtime.launch import ALIGNMENT, LaunchCost, RuntimeInt, TensorMap
from spq_kernels.runtime.recorder import get_current_target, launch, toggle_tile_order

EpilogueOutput = QkvOutput | ActivationOutput | ResidualOutput


def _get_output_tensors(output: EpilogueOutput) -> tuple[Tensor, ...]:
    return output.tensors if isinstance(output, QkvOutput) else (output.tensor,)


def _get_residual(output: EpilogueOutput) -> Tensor | None:
    return output.residual if isinstance(output, ResidualOutput) else None


def can_specialize(x: Codes, weight: Weight, output: EpilogueOutput) -> bool:
    """Return whether the warp-specialized kernel supports these operands.

    Gluon has no interpreter, and the kernel has no packed format. The residual is loaded into the output's buffer, so
    it must have the output's shape and dtype. TMA requires 16-byte alignment of addresses and rows.
    """
    residual, outputs = _get_residual(output), _get_output_tensors(output)
    if INTERPRETED or x.packed or any(quantizer is not None and quantizer.packed for quantizer in output.quantizers):
        return False
    if residual is not None and (residual.shape, residual.dtype) != (outputs[0].shape, outputs[0].dtype):
        return False
    tma_tensors = (tensor for tensor in (x.values, weight.codes, residual, *outputs) if tensor is not None)
    return all(
        tensor.data_ptr() % ALIGNMENT == tensor.shape[-1] * tensor.itemsize % ALIGNMENT == 0 for tensor in tma_tensors
    )


def _make_tensor_maps(x: Codes, weight: Weight, output: EpilogueOutput, tile: TileConfig) -> TensorMaps:
    residual, outputs = _get_residual(output), _get_output_tensors(output)
    box_shape = tile.block_m, tile.subtile_n // (1 + (isinstance(output, ActivationOutput) and output.activation.gated))
    return TensorMaps(
        TensorMap(x.values, (tile.block_m, tile.block_k)),
        TensorMap(weight.codes, (tile.subtile_n, tile.block_k)),
        tuple(TensorMap(tensor, (box_shape[1], box_shape[0]) if tensor.ndim == 2 else box_shape) for tensor in outputs),
        outputs[-1].ndim == 2,
        None if residual is None else TensorMap(residual, box_shape),
    )


def launch_specialized(
    name: str,
    plan: Plan,
    cost: LaunchCost,
    x: Codes,
    weight: Weight,
    output: EpilogueOutput,
    shape: MatmulShape,
    epilogue: Any,
) -> None:
    """Launch the warp-specialized matmul. Raise DeviceError if the target or the operands do not support it."""
    target = get_current_target()
    if not can_specialize(x, weight, output) or not target.has_wgmma:
        raise DeviceError(
            f"the {name} matmul cannot be specialized: plan variant {plan.variant!r} requires compiled sm_90 kernels, "
            f"unpacked codes, addresses and rows aligned to {ALIGNMENT} bytes, and any residual in the output's shape "
            f"and dtype; got has_wgmma={target.has_wgmma}, x.packed={x.packed}, x.values of shape "
            f"{list(x.values.shape)} and weight.codes of shape {list(weight.codes.shape)}"
        )
    row_count, num_tiles_n = len(x.values) * x.values.shape[1], cdiv(shape.n, plan.tile.block_n) * shape.sections
    launch(
        name,
        specialized_kernel,
        plan,
        count_persistent_programs(plan.tile, row_count, num_tiles_n, target),
        cost,
        maps=_make_tensor_maps(x, weight, output, plan.tile),
        operands=EpilogueOperands(x.scale, weight, output),
        row_count=RuntimeInt(row_count),
        reverse_order=toggle_tile_order(),
        shape=shape,
        EPILOGUE=epilogue,
    )
