"""The standalone quantization kernel, for activations that no epilogue can quantize."""

import triton
import triton.language as tl
from torch import Tensor

from spq_kernels.gpu.division import make_divisor
from spq_kernels.gpu.primitives import get_tile_rows, is_present, store_channel_major, wait_for_previous_grid
from spq_kernels.gpu.rounding import allocate_codes, compute_inverse_scale, encode_tile, get_pitch, store_encoded
from spq_kernels.operands import Quantizer, cdiv
from spq_kernels.plans.plan import FixedTileProblem, TileConfig
from spq_kernels.runtime.launch import LaunchCost, RuntimeInt, Strided
from spq_kernels.runtime.recorder import launch, select_plan


@triton.jit
def _quantize_kernel(
    x: tl.tensor,
    out: tl.tensor,
    quantizer: tl.tuple,
    row_count: tl.tensor,
    pitch: tl.tensor,
    tile: tl.tuple,
    tokens: tl.tuple,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    NUM_TILES_N: tl.constexpr = (WIDTH + tile.subtile_n - 1) // tile.subtile_n
    tile_m, column_offset = tl.program_id(0) // NUM_TILES_N, tl.program_id(0) % NUM_TILES_N * tile.subtile_n
    rows, row_mask = get_tile_rows(tile_m, row_count, tile.block_m)
    columns = column_offset + tl.arange(0, tile.subtile_n)[None, :]
    wait_for_previous_grid(DEPENDENT)
    values = tl.load(x + rows.to(tl.int64) * STRIDE + columns, columns < WIDTH, 0).to(tl.float32)
    tiles = encode_tile(values, compute_inverse_scale(quantizer, rows, tokens), quantizer)
    if is_present(pitch):
        store_channel_major(out, tiles[0], tile_m, columns, pitch, WIDTH)
    else:
        store_encoded(out, tiles, quantizer, (rows, row_mask), column_offset, WIDTH, WIDTH)


def quantize(x: Tensor, quantizer: Quantizer, channel_major: bool = False) -> Tensor:
    """Launch the quantization kernel. `spq_kernels.reference.quantize` documents the arguments and the result."""
    batch_size, token_count, width = x.shape
    rows, out = x.flatten(0, 1), allocate_codes(x, width, quantizer, channel_major)
    rows = rows if rows.stride() == (0, 1) else rows.contiguous()  # Swin's padding is one broadcast row
    plan = select_plan(FixedTileProblem(batch_size * token_count, "quantize", TileConfig(64, 64)))
    launch(
        "quantize",
        _quantize_kernel,
        plan,
        cdiv(batch_size * token_count, plan.tile.block_m) * cdiv(width, plan.tile.subtile_n),
        LaunchCost(x.nbytes + x.numel()),
        x=Strided(rows),
        out=out,
        quantizer=quantizer,
        row_count=RuntimeInt(batch_size * token_count),
        pitch=get_pitch(out),
        tokens=make_divisor(token_count),
        WIDTH=width,
        STRIDE=rows.stride(0),
    )
    return out
