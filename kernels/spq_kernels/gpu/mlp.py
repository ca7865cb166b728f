"""The fused MLP kernel. The hidden layer, which is most of a narrow model's memory traffic, stays in registers."""

import triton
import triton.language as tl
from torch import Tensor

from spq_kernels.gpu.activations import apply_activation
from spq_kernels.gpu.epilogues import dequantize, residual_epilogue
from spq_kernels.gpu.linear import (
    ResidualResults,
    allocate_residual_output,
    linear_activation,
    linear_residual,
    validate_activation,
)
from spq_kernels.gpu.primitives import get_program_index, load_columns, wait_for_previous_grid
from spq_kernels.gpu.rounding import quantize_tile
from spq_kernels.gpu.tile_layout import evaluate_tile_scale, get_tile_coordinates, make_matmul_shape, scale_accumulators
from spq_kernels.operands import Activation, Codes, Norm, Quantizer, Weight, cdiv
from spq_kernels.plans.matmul import MlpProblem
from spq_kernels.plans.plan import UNFUSED, describe_output
from spq_kernels.runtime.launch import LaunchCost, RuntimeInt, count_bytes
from spq_kernels.runtime.recorder import launch, select_plan, toggle_tile_order


@triton.jit
def _mlp_kernel(
    x: tl.tuple,
    fc1: tl.tuple,
    activation: tl.tuple,
    hidden: tl.tuple,
    fc2: tl.tuple,
    output: tl.tuple,
    row_count: tl.tensor,
    reverse_order: tl.tensor,
    shape: tl.tuple,
    tile: tl.tuple,
    DEPENDENT: tl.constexpr,
) -> None:
    """Compute fc1, the activation and fc2 for one tile of whole rows. `shape` describes fc2."""
    WIDTH: tl.constexpr = shape.n
    HIDDEN: tl.constexpr = shape.k_bytes
    coords = get_tile_coordinates(get_program_index(reverse_order), row_count, tile, shape)
    wait_for_previous_grid(DEPENDENT)
    input_scale, inverse_scale = (
        evaluate_tile_scale(x.scale, coords, shape),
        evaluate_tile_scale(hidden.scale, coords, shape, -1),
    )
    inputs, acc = (), ()
    for i in tl.static_range(tile.subtile_count):
        channels = tl.arange(0, tile.subtile_n) + i * tile.subtile_n
        inputs += (tl.load(x.codes + coords.row_indices.to(tl.int64) * WIDTH + channels[None, :]),)
        correction = load_columns(fc2.correction, i * tile.subtile_n, tile.subtile_n, WIDTH, False)
        acc += (tl.broadcast_to(correction, [tile.block_m, tile.subtile_n]),)
    for hidden_offset in range(0, HIDDEN, tile.block_k):
        hidden_channels = tl.arange(0, tile.block_k) + hidden_offset
        hidden_acc = tl.broadcast_to(
            load_columns(fc1.correction, hidden_offset, tile.block_k, HIDDEN, False), [tile.block_m, tile.block_k]
        )
        for i in tl.static_range(tile.subtile_count):
            channels = tl.arange(0, tile.subtile_n) + i * tile.subtile_n
            hidden_acc = tl.dot(
                inputs[i],
                tl.load(fc1.codes + hidden_channels[None, :] * WIDTH + channels[:, None]),
                hidden_acc,
                out_dtype=tl.int32,
            )
        y = dequantize(hidden_acc.to(tl.float32) * input_scale, fc1, hidden_offset, HIDDEN, False)
        codes = quantize_tile(apply_activation(y, activation, hidden_offset, HIDDEN, False), inverse_scale, hidden)
        updated = ()
        for i in tl.static_range(tile.subtile_count):
            channels = tl.arange(0, tile.subtile_n) + i * tile.subtile_n
            weight = tl.load(fc2.codes + channels[None, :] * HIDDEN + hidden_channels[:, None])
            updated += (tl.dot(codes, weight, acc[i], out_dtype=tl.int32),)
        acc = updated
    residual_epilogue(
        scale_accumulators(acc, evaluate_tile_scale(hidden.scale, coords, shape), tile),
        1.0,
        fc2,
        output,
        coords,
        shape,
        tile,
    )


def mlp(
    x: Codes,
    fc1: Weight,
    activation: Activation,
    hidden: Quantizer,
    fc2: Weight,
    stream: Tensor,
    norm: Norm | None = None,
    quantizer: Quantizer | None = None,
) -> ResidualResults:
    """Launch `reference.mlp` as one fused kernel, or as two matmuls if the operands or the plan require that."""
    (batch, tokens, width), hidden_features = x.values.shape, len(fc1.codes)
    is_fusible = (
        not (activation.gated or activation.mixed or hidden.group or hidden.packed or x.packed)
        and stream.shape == x.values.shape
    )
    plan = (
        select_plan(MlpProblem(batch * tokens, width, hidden_features, describe_output(quantizer) if norm else ""))
        if is_fusible
        else UNFUSED
    )
    if plan.variant == UNFUSED.variant:
        codes = hidden.codes(linear_activation(x, fc1, activation, hidden))
        return linear_residual(codes, fc2, stream, norm, quantizer)
    if fc1.codes.shape != (hidden_features, width) or fc2.codes.shape != (width, hidden_features):
        raise ValueError(
            f"fc1.codes and fc2.codes must have shapes {[hidden_features, width]} and {[width, hidden_features]}, "
            f"got {list(fc1.codes.shape)} and {list(fc2.codes.shape)}"
        )
    validate_activation(activation, fc1)
    output, results = allocate_residual_output(x, width, stream, norm, quantizer)
    launch(
        "mlp",
        _mlp_kernel,
        plan,
        cdiv(batch * tokens, plan.tile.block_m),
        LaunchCost(count_bytes(x, fc1, fc2, output), 2 * x.values.numel() * hidden_features, 8),
        x=x,
        fc1=fc1,
        activation=activation,
        hidden=hidden,
        fc2=fc2,
        output=output,
        row_count=RuntimeInt(batch * tokens),
        reverse_order=toggle_tile_order(),
        shape=make_matmul_shape(tokens, width, 1, hidden_features, plan),
    )
    return results
