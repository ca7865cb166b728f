"""The launchers of a block's integer matmuls. `reference.linear` documents their arguments."""

import operator
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from spq_kernels.gpu import normalization
from spq_kernels.gpu.epilogues import (
    ActivationOutput,
    QkvOutput,
    ResidualOutput,
    activation_epilogue,
    qkv_epilogue,
    residual_epilogue,
)
from spq_kernels.gpu.matmul import matmul_kernel
from spq_kernels.gpu.matmul_sm90_launcher import can_specialize, launch_specialized
from spq_kernels.gpu.matmul_unrolled import unrolled_kernel
from spq_kernels.gpu.normalization import NormPrologue, allocate_norm_output
from spq_kernels.gpu.rounding import allocate_codes, get_pitch
from spq_kernels.gpu.tile_layout import make_matmul_shape
from spq_kernels.operands import (
    HADAMARD_BLOCK_SIZE,
    HEAD_NORM_DIMS,
    Activation,
    Codes,
    HeadNorm,
    Norm,
    Quantizer,
    Scale,
    Weight,
    get_packed_width,
)
from spq_kernels.plans.matmul import LinearProblem, MatmulProblem, NormedQkvProblem, ResidualNormProblem
from spq_kernels.plans.plan import PROLOGUE, SPECIALIZED, UNFUSED, UNROLLED, describe_operands, describe_output
from spq_kernels.runtime.launch import LaunchCost, RuntimeInt, count_bytes
from spq_kernels.runtime.recorder import accept_fusion_offer, get_fusion_offer, launch, select_plan, toggle_tile_order

ResidualResults = tuple[Tensor, Tensor | None, Tensor | None]


def _get_problem_fields(
    x: Codes, weight: Weight, quantizer: Quantizer | None, section_count: int = 1
) -> tuple[int, int, int, str, str]:
    """Validate x against `weight`, and return the fields that every `MatmulProblem` starts with."""
    (batch, tokens, width), (n, k_bytes) = x.values.shape, weight.codes.shape
    if x.packed != (weight.offset is not None):
        raise ValueError(
            f"x and weight must both be packed or both be unpacked; got x.packed={x.packed} and "
            f"{'an unpacked' if x.packed else 'a packed'} weight. See pack_weight"
        )
    expected_width = get_packed_width(2 * k_bytes, x.group) if x.packed else k_bytes
    if width != expected_width:
        raise ValueError(
            f"x.values of shape {[batch, tokens, width]} does not fit weight.codes of shape {[n, k_bytes]}; "
            f"expected {expected_width} bytes per row"
        )
    return batch * tokens, n // section_count, k_bytes, describe_output(quantizer), describe_operands(x)


def _find_prologue(x: Codes) -> NormPrologue | None:
    """Return the norm that wrote x and its scale in the previous launch, or None."""
    if (prologue := get_fusion_offer()) is None or prologue.output.tensor is not x.values:
        return None
    norm_codes = prologue.output.quantizer.codes(x.values, prologue.output.extents)
    return prologue if all(map(operator.is_, norm_codes.scale, x.scale)) else None


def _launch_matmul(name: str, problem: MatmulProblem, x: Codes, weight: Weight, epilogue: Any, output: Any) -> None:
    prologue = _find_prologue(x)
    if isinstance(problem, LinearProblem):
        problem = replace(
            problem, is_specializable=can_specialize(x, weight, output), follows_norm=prologue is not None
        )
    plan, section_count = select_plan(problem), len(weight.codes) // problem.n
    shape = make_matmul_shape(x.values.shape[1], problem.n, section_count, problem.k_bytes, plan)
    cost = LaunchCost(count_bytes(x, weight, output), problem.m * weight.codes.numel() * (1 + x.packed), plan.mma_bits)
    if plan.variant == SPECIALIZED:
        launch_specialized(name, plan, cost, x, weight, output, shape, epilogue)
        return
    kernel: Any = matmul_kernel
    arguments = {"x": x, "weight": weight, "output": output, "row_count": RuntimeInt(problem.m), "shape": shape}
    if isinstance(problem, LinearProblem) and plan.variant in (UNROLLED, PROLOGUE):
        kernel, prologue = unrolled_kernel, prologue if plan.variant == PROLOGUE else None
        arguments |= {"prologue": prologue, "KIND": problem.epilogue}
        if prologue is not None:
            accept_fusion_offer()
            cost = cost._replace(bytes=cost.bytes + prologue.residual.nbytes)
    else:
        arguments |= {"reverse_order": toggle_tile_order(), "epilogue_tile": problem.get_epilogue_tile(plan.tile)}
    launch(name, kernel, plan, problem.count_programs(plan.tile), cost, **arguments, EPILOGUE=epilogue)


def _pad_scales(quantizers: tuple[Quantizer, ...]) -> tuple[Quantizer, ...]:
    """Pad the scales to a common degree and shape of `ranges`. The scales of a quantized model already match."""
    if len({(scale.coefficients.shape, scale.ranges.shape) for scale, *_ in quantizers}) == 1:
        return quantizers
    coefficient_count, range_count = (
        max(scale[field_index].shape[-1] for scale, *_ in quantizers) for field_index in (0, 1)
    )

    def pad_scale(coefficients: Tensor, ranges: Tensor) -> Scale:
        padded = (
            coefficients
            if len(coefficients) == coefficient_count
            else F.pad(coefficients, (0, coefficient_count - len(coefficients)))
        )
        return Scale(padded, ranges.expand(-1, range_count).contiguous())

    return tuple(quantizer._replace(scale=pad_scale(*quantizer.scale)) for quantizer in quantizers)


def _validate_head_norm(norm: HeadNorm, width: int) -> None:
    if norm.width not in HEAD_NORM_DIMS or width % norm.width:
        raise ValueError(f"norm.width must be one of {HEAD_NORM_DIMS} and divide {width} channels, got {norm.width}")
    if {norm.gain.shape, norm.shift.shape} != {(2, width)}:
        raise ValueError(
            f"norm.gain and norm.shift must have shape {[2, width]}, "
            f"got {list(norm.gain.shape)} and {list(norm.shift.shape)}"
        )


def _validate_rope(rope: Tensor, token_count: int, width: int) -> None:
    if rope.ndim != 3 or len(rope) != token_count or rope.shape[2] % 2 or width % (rope.shape[1] * rope.shape[2]):
        raise ValueError(
            f"rope must have shape [{token_count}, heads or 1, head_dim], with an even head_dim that divides "
            f"{width} channels; got {list(rope.shape)}"
        )


def validate_activation(activation: Activation, weight: Weight) -> None:
    """Raise ValueError unless `activation` has one gain and one shift for each output channel of `weight`."""
    width, remainder = divmod(len(weight.codes), 1 + activation.gated)
    if remainder or {activation.gain.shape, activation.shift.shape} != {(width,)}:
        raise ValueError(
            f"activation.gain and activation.shift must have one element per row of weight.codes, or per two rows if "
            f"gated; got {list(activation.gain.shape)} and {list(activation.shift.shape)} for {len(weight.codes)} rows "
            f"and gated={activation.gated}"
        )


def linear_qkv(
    x: Codes,
    weight: Weight,
    quantizers: tuple[Quantizer, Quantizer, Quantizer] | None,
    rope: Tensor | None = None,
    channel_major: bool = False,
    norm: HeadNorm | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    section_quantizers: Any = _pad_scales(quantizers) if quantizers else (None,) * 3
    if quantizers and any(quantizer.packed for quantizer in quantizers):
        raise ValueError(
            "q, k and v cannot be packed, because attention takes only int8 codes; "
            f"got quantizers with packed={[quantizer.packed for quantizer in quantizers]}"
        )
    if len(weight.codes) % 3:
        raise ValueError(f"the row count of weight.codes must be a multiple of 3, got {len(weight.codes)}")
    width, is_channel_major = len(weight.codes) // 3, (False, False, channel_major)
    if rope is not None:
        _validate_rope(rope, x.values.shape[1], width)
    q, k, v = (
        allocate_codes(x.values, width, *output_format)
        for output_format in zip(section_quantizers, is_channel_major, strict=True)
    )
    min_subtile_n = max(16, *(quantizer.group for quantizer in quantizers)) if quantizers else 16
    problem = LinearProblem(*_get_problem_fields(x, weight, section_quantizers[0], 3), "qkv", 3, min_subtile_n)
    if norm is not None:
        _validate_head_norm(norm, width)
        problem = NormedQkvProblem(**vars(problem), head_dim=norm.width)
    output = QkvOutput(
        section_quantizers, (q, k, v), get_pitch(v), rope, 0 if rope is None else rope.shape[1] * rope.shape[2], norm
    )
    _launch_matmul("qkv", problem, x, weight, qkv_epilogue, output)
    return q, k, v


def linear_activation(x: Codes, weight: Weight, activation: Activation, quantizer: Quantizer | None) -> Tensor:
    validate_activation(activation, weight)
    out = allocate_codes(x.values, len(activation.gain), quantizer)
    min_subtile_n = max(16, HADAMARD_BLOCK_SIZE * activation.mixed, quantizer.group if quantizer else 0) * (
        1 + activation.gated
    )
    problem = LinearProblem(*_get_problem_fields(x, weight, quantizer), "fc1", min_subtile_n=min_subtile_n)
    output = ActivationOutput((quantizer,), out, activation)
    _launch_matmul("fc1", problem, x, weight, activation_epilogue, output)
    return out


def allocate_residual_output(
    x: Codes, width: int, residual: Tensor | None, norm: Norm | None, quantizer: Quantizer | None
) -> tuple[ResidualOutput, ResidualResults]:
    """Allocate the outputs of `residual_epilogue`. Return its `output` argument, and the op's results."""
    shape = (x.values.shape[0], x.values.shape[1], width)
    if residual is not None and (residual.shape[::2] != shape[::2] or residual.shape[1] < shape[1]):
        raise ValueError(
            f"stream must have shape [{shape[0]}, at least {shape[1]}, {width}], got {list(residual.shape)}"
        )
    out = torch.empty(shape, dtype=torch.float16, device=x.values.device)
    normalized = allocate_norm_output(shape, norm, quantizer) if norm else None
    residual_tokens = None if residual is None or residual.shape == shape else RuntimeInt(residual.shape[1])
    output = ResidualOutput((None,), out, residual, residual_tokens, normalized)
    return output, (out, normalized.tensor, normalized.extents) if normalized else (out, None, None)


def linear_residual(
    x: Codes, weight: Weight, stream: Tensor | None, norm: Norm | None = None, quantizer: Quantizer | None = None
) -> ResidualResults:
    problem = (
        ResidualNormProblem(*_get_problem_fields(x, weight, quantizer))
        if norm
        else LinearProblem(*_get_problem_fields(x, weight, None), "residual")
    )
    if norm and select_plan(problem).variant == UNFUSED.variant:
        out = linear_residual(x, weight, stream)[0]
        return out, *normalization.norm(out, norm, quantizer)
    output, results = allocate_residual_output(x, len(weight.codes), stream, norm, quantizer)
    _launch_matmul("residual_norm" if norm else "residual", problem, x, weight, residual_epilogue, output)
    return results
