"""The unrolled integer matmul for small M, where a launch is bound by latency and not by throughput.

It has no K loop. A program loads all of its weights before it waits for the previous launch, and then all of x at once.
It can also compute x itself, as the norm of the residual stream, which saves that norm's launch.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from spq_kernels.gpu.epilogues import ActivationOutput, ResidualOutput, evaluate_inverse_output_scale, load_residual
from spq_kernels.gpu.matmul import (
    finalize_accumulators,
    get_weight_pointers,
    init_accumulators,
    load_k_tile,
    load_subtile_vector,
)
from spq_kernels.gpu.normalization import load_affine, store_normalized
from spq_kernels.gpu.packing import dot_packed, get_accumulator_shift
from spq_kernels.gpu.primitives import compute_offsets, is_present, load_columns, prefetch_to_l1, wait_for_previous_grid
from spq_kernels.gpu.rounding import prefetch_quantizer, prefetch_scale
from spq_kernels.gpu.tile_layout import evaluate_tile_scale, get_tile_coordinates, scale_accumulators
from spq_kernels.operands import Activation
from spq_kernels.plans import matmul_unrolled

MAX_PRELOADED_VALUES = tl.constexpr(matmul_unrolled.MAX_PRELOADED_VALUES)


class _LoadedWeight(NamedTuple):
    """The fields of `Weight` that an epilogue reads, preloaded for one tile."""

    scale: Any
    bias: Any


@triton.jit
def _normalize_residual(
    prologue: tl.tuple,
    affines: tl.tuple,
    coords: tl.tuple,
    shape: tl.tuple,
    WIDTH: tl.constexpr,
    CHUNK_WIDTH: tl.constexpr,
) -> tl.tuple:
    """Compute the codes and scale of x from the residual stream.

    The first tile along N also stores them, as a separate norm launch would.
    """
    chunks = ()
    for column_offset in tl.static_range(0, WIDTH, CHUNK_WIDTH):
        columns = column_offset + tl.arange(0, CHUNK_WIDTH)[None, :]
        chunks += (
            tl.load(prologue.residual + compute_offsets(coords.row_indices * WIDTH, columns, 8), columns < WIDTH, 0),
        )
    rows = coords.row_indices, tl.where(coords.section + coords.column_offset == 0, coords.row_mask, False)
    return store_normalized(prologue.output, chunks, rows, shape.tokens, WIDTH, 8, True, affines)


@triton.jit
def unrolled_kernel(
    x: tl.tuple,
    prologue: tl.tuple,
    weight: tl.tuple,
    output: tl.tuple,
    row_count: tl.tensor,
    shape: tl.tuple,
    tile: tl.tuple,
    KIND: tl.constexpr,
    EPILOGUE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Compute one output tile, of one subtile, and pass it to EPILOGUE.

    `prologue` is a `NormPrologue` or None, and KIND is `LinearProblem.epilogue`.
    """
    K: tl.constexpr = shape.k_bytes
    coords, k_offsets, weights = (
        get_tile_coordinates(tl.program_id(0), row_count, tile, shape),
        tl.arange(0, tile.block_k),
        (),
    )
    pointers = get_weight_pointers(weight, coords, 0, k_offsets, tile, shape)
    for k in tl.static_range(0, K, tile.block_k):
        weights += (load_k_tile(pointers, None, k_offsets[:, None], k, K, tile.block_k),)
    acc = init_accumulators(x, weight, coords, tile, shape)
    scale = load_subtile_vector(weight.scale, coords, 0, tile, shape)
    bias = load_subtile_vector(weight.bias, coords, 0, tile, shape)
    if KIND == "fc1":
        GATE_FACTOR: tl.constexpr = 2 if output.activation.gated else 1
        column_offset = coords.column_offset // GATE_FACTOR
        gain = load_columns(
            output.activation.gain, column_offset, tile.subtile_n // GATE_FACTOR, shape.n // GATE_FACTOR, shape.ragged
        )
        shift = load_columns(
            output.activation.shift, column_offset, tile.subtile_n // GATE_FACTOR, shape.n // GATE_FACTOR, shape.ragged
        )
    if is_present(prologue):
        WIDTH: tl.constexpr = 2 * K if is_present(weight.offset) else K  # input channels
        CHUNK_WIDTH: tl.constexpr = tile.block_k * WIDTH // K
        affines = ()
        PRELOAD_AFFINES: tl.constexpr = (
            tile.block_m * CHUNK_WIDTH * len(weights) <= MAX_PRELOADED_VALUES * 32 * tile.num_warps
        )
        for channel in tl.static_range(0, WIDTH * PRELOAD_AFFINES, CHUNK_WIDTH):
            affines += (
                load_affine(
                    prologue.output.norm, (tile.block_m, CHUNK_WIDTH), channel, WIDTH, WIDTH % CHUNK_WIDTH != 0, 8
                ),
            )
    wait_for_previous_grid(DEPENDENT)
    prefetch_scale(x.scale, coords.tile_m * tile.block_m, shape.tokens)
    for i in tl.static_range(len(output.quantizers)):
        prefetch_quantizer(output.quantizers[i], coords.tile_m * tile.block_m, shape.tokens)
    if is_present(prologue):
        prefetch_to_l1(prologue.output.quantizer.zero_point)

    if KIND == "residual" and is_present(output.residual):
        residual = load_residual(output, coords, 0, shape, tile)
    inverse_scale = evaluate_inverse_output_scale(output.quantizers, coords, shape)
    if is_present(prologue):
        codes, input_scale = _normalize_residual(prologue, affines, coords, shape, WIDTH, CHUNK_WIDTH)
    else:
        codes = ()
        for k in tl.static_range(0, K, tile.block_k):
            codes += (
                load_k_tile(
                    x.codes + coords.row_indices * K + k_offsets[None, :], None, k_offsets[None, :], k, K, tile.block_k
                ),
            )
        input_scale = evaluate_tile_scale(x.scale, coords, shape)
    running_acc, row_sums = acc[0], tl.zeros([tile.block_m, 1], tl.int32)
    for i in tl.static_range(len(weights)):
        a = codes[i].to(tl.int8, bitcast=True)
        if is_present(weight.offset):  # a dot with ones would make Triton stack all warps along the few rows
            pair_sums = (a.to(tl.int32) << 28 >> 28) + (a.to(tl.int32) >> 4)
            row_sums += tl.sum(tl.where(k_offsets[None, :] + i * tile.block_k < K, pair_sums, 0), 1, keep_dims=True)
            running_acc = dot_packed(a, weights[i], running_acc, shape.bits)
        else:
            running_acc = tl.dot(a, weights[i], running_acc, out_dtype=tl.int32)
    finalized = finalize_accumulators(
        (running_acc, row_sums << get_accumulator_shift(shape.bits)), x, weight, coords, tile, shape
    )
    subtiles = scale_accumulators(finalized, input_scale, tile)
    # Build the epilogue's operands inline: assigned to a variable, their constexpr fields would become tensors.
    EPILOGUE(
        subtiles,
        inverse_scale,
        _LoadedWeight(scale, bias),
        ActivationOutput(
            output.quantizers,
            output.tensor,
            Activation(output.activation.function, gain, shift, output.activation.gated, output.activation.mixed),
        )
        if KIND == "fc1"
        else ResidualOutput(output.quantizers, output.tensor, residual, output.residual_tokens, False)
        if KIND == "residual" and is_present(output.residual)
        else output,
        coords,
        shape,
        tile,
    )
