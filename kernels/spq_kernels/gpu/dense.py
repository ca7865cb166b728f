"""Floating-point kernels for the end of a model: token pooling, the change of basis and the classifier."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from spq_kernels.gpu.division import divide, make_divisor
from spq_kernels.gpu.primitives import get_tile_rows, is_present, load_columns, store_tile, wait_for_previous_grid
from spq_kernels.operands import cdiv
from spq_kernels.plans.float_ops import DenseProblem
from spq_kernels.plans.plan import FixedTileProblem, TileConfig
from spq_kernels.runtime.launch import LaunchCost, RuntimeInt
from spq_kernels.runtime.recorder import launch, select_plan


@triton.jit
def _dense_kernel(
    x: tl.tensor,
    weights: tl.tuple,
    biases: tl.tuple,
    ranges: tl.tensor,
    out: tl.tensor,
    row_count: tl.tensor,
    rows_per_image: tl.tuple,
    tile: tl.tuple,
    N: tl.constexpr,
    K: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    NUM_TILES_N: tl.constexpr = (N + tile.subtile_n - 1) // tile.subtile_n
    rows, row_mask = get_tile_rows(tl.program_id(0) // NUM_TILES_N, row_count, tile.block_m)
    column_offset = tl.program_id(0) % NUM_TILES_N * tile.subtile_n
    columns = tl.minimum(column_offset + tl.arange(0, tile.subtile_n), N - 1).to(tl.int64)
    acc = tl.zeros([tile.block_m, tile.subtile_n], tl.float32)
    wait_for_previous_grid(DEPENDENT)
    for i in tl.static_range(len(weights)):
        for k in range(0, K, tile.block_k):
            k_indices = k + tl.arange(0, tile.block_k)
            a = tl.load(x + (rows.to(tl.int64) * len(weights) + i) * K + k_indices[None, :], k_indices[None, :] < K, 0)
            b = tl.load(weights[i] + columns[None, :] * K + k_indices[:, None], k_indices[:, None] < K, 0)
            if a.dtype != tl.float16 or b.dtype != tl.float16:  # tf32: fp16's precision with fp32's range
                a, b = a.to(tl.float32), b.to(tl.float32)
            acc = tl.dot(a, b, acc)
    if is_present(biases):
        for i in tl.static_range(len(biases)):
            acc += load_columns(biases[i], column_offset, tile.subtile_n, N, True).to(tl.float32)
    if is_present(ranges):  # propagate NaN from the image's range
        acc += tl.load(ranges + divide(rows, rows_per_image)) * 0
    store_tile(out, acc * (1 / len(weights)), (rows, row_mask), column_offset, N, N)


def dense(
    x: Tensor, weights: tuple[Tensor, ...], biases: tuple[Tensor, ...], dtype: torch.dtype, ranges: Tensor | None = None
) -> Tensor:
    """Launch the floating-point linear layer. `spq_kernels.reference.dense` documents the arguments and the result."""
    row_count, (width, k) = len(x), weights[0].shape
    if x.shape[1:] != (len(weights), k) or any(weight.shape != (width, k) for weight in weights):
        raise ValueError(
            f"x must have shape [rows, {len(weights)}, {k}] and every weight {[width, k]}; "
            f"got x.shape={list(x.shape)} and weight shapes {[list(weight.shape) for weight in weights]}"
        )
    # The weight of a user's classifier may be a strided view.
    x, weights = x.contiguous(), tuple(weight.contiguous() for weight in weights)
    out = x.new_empty((row_count, width), dtype=dtype)
    plan = select_plan(DenseProblem(row_count, width, k))
    launch(
        "dense",
        _dense_kernel,
        plan,
        cdiv(row_count, plan.tile.block_m) * cdiv(width, plan.tile.subtile_n),
        LaunchCost(x.nbytes + len(weights) * weights[0].nbytes + out.nbytes, x.numel() * width, 16),
        x=x,
        weights=weights,
        biases=tuple(bias.contiguous() for bias in biases) or None,
        ranges=ranges,
        out=out,
        row_count=RuntimeInt(row_count),
        rows_per_image=make_divisor(1 if ranges is None else row_count // max(1, len(ranges))),
        N=width,
        K=k,
    )
    return out


@triton.jit
def _mean_kernel(
    x: tl.tensor,
    out: tl.tensor,
    token_count: tl.tensor,
    tile: tl.tuple,
    FIRST_TOKEN: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    NUM_TILES_N: tl.constexpr = (WIDTH + tile.subtile_n - 1) // tile.subtile_n
    image = (tl.program_id(0) // NUM_TILES_N).to(tl.int64)
    columns = tl.program_id(0) % NUM_TILES_N * tile.subtile_n + tl.arange(0, tile.subtile_n)
    acc = tl.zeros([tile.block_m, tile.subtile_n], tl.float32)
    wait_for_previous_grid(DEPENDENT)
    for start in range(FIRST_TOKEN, token_count, tile.block_m):
        tokens = start + tl.arange(0, tile.block_m)[:, None]
        pointers = x + (image * token_count + tokens) * WIDTH + columns[None, :]
        acc += tl.load(pointers, (tokens < token_count) & (columns[None, :] < WIDTH), 0).to(tl.float32)
    tl.store(out + image * WIDTH + columns, tl.sum(acc, 0) / (token_count - FIRST_TOKEN), columns < WIDTH)


def mean_tokens(x: Tensor, first: int = 0) -> Tensor:
    """Launch the token mean. `spq_kernels.reference.mean_tokens` documents the arguments and the result."""
    batch_size, token_count, width = x.shape
    out = x.new_empty((batch_size, 1, width))
    plan = select_plan(FixedTileProblem(batch_size, "mean_tokens", TileConfig(64, 64)))
    launch(
        "mean_tokens",
        _mean_kernel,
        plan,
        batch_size * cdiv(width, plan.tile.subtile_n),
        LaunchCost(x.nbytes),
        x=x.contiguous(),
        out=out,
        FIRST_TOKEN=first,
        token_count=RuntimeInt(token_count),
        WIDTH=width,
    )
    return out
