"""The MLP's activation functions, at five instructions per element, and the Hadamard transform that may follow."""

import triton
import triton.language as tl

from spq_kernels import operands
from spq_kernels.gpu.dialects import arange, dot_fp16, match_layout
from spq_kernels.gpu.primitives import INTERPRETED, load_columns, split_pairs

HADAMARD_BLOCK_SIZE = tl.constexpr(operands.HADAMARD_BLOCK_SIZE)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        return 1 - 2 / (tl.exp(tl.minimum(2 * x, 80.0)) + 1)
    else:
        # One special-function instruction, accurate to 2**-11.
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)


@triton.jit
def _compute_doubled_activation(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    """Return 2 * f(x) for the activation NAME. All four have the form x * (1 + tanh(x * (a + b * x**2)))."""
    if NAME == "gelu":  # the minimax fit to the erf form: within 2.8e-4, a hundredth of a typical 8-bit step
        tanh_input = x * (0.80015708 + 0.034700895 * (x * x))
    elif NAME == "gelu_tanh":
        tanh_input = x * (0.79788456 + 0.035677409 * (x * x))
    elif NAME == "quick_gelu":
        tanh_input = x * 0.851
    else:
        tl.static_assert(NAME == "silu")
        tanh_input = x * 0.5
    return x * _tanh(tanh_input) + x


@triton.jit
def _apply_butterfly(x: tl.tensor) -> tl.tensor:
    left, right = tl.split(x)
    return tl.join(left + right, left - right)


@triton.jit
def apply_hadamard(x: tl.tensor, NUM_WARPS: tl.constexpr) -> tl.tensor:
    """Apply the orthonormal Hadamard transform to each block of 64 columns.

    The transform is factored as the Kronecker product of H4 and H16, for a quarter of the tensor-core work. H16 is one
    fp16 matmul, with signs from the parity of i & j. Each thread then holds all four terms of H4.
    """
    ROWS: tl.constexpr = x.shape[0]
    BLOCK_COUNT: tl.constexpr = x.shape[1] // HADAMARD_BLOCK_SIZE
    tl.static_assert(HADAMARD_BLOCK_SIZE == 64)
    parity = 0x6996 >> (arange(16)[:, None] & arange(16)[None, :]) & 1
    matrix = ((1 - 2 * parity) * HADAMARD_BLOCK_SIZE**-0.5).to(tl.float16)
    stacked = tl.permute(tl.reshape(x.to(tl.float16), [ROWS, 4 * BLOCK_COUNT, 16]), (1, 0, 2))
    y = tl.reshape(
        dot_fp16(tl.reshape(stacked, [4 * BLOCK_COUNT * ROWS, 16]), matrix, NUM_WARPS), [BLOCK_COUNT, 2, 2, ROWS, 16]
    )
    y = _apply_butterfly(tl.permute(_apply_butterfly(tl.permute(y, (3, 0, 4, 1, 2))), (0, 1, 2, 4, 3)))
    return match_layout(tl.reshape(tl.permute(y, (0, 1, 4, 3, 2)), x.shape), x)


@triton.jit
def apply_activation(
    x: tl.tensor, activation: tl.tuple, column_offset: tl.tensor, WIDTH: tl.constexpr, RAGGED: tl.constexpr
) -> tl.tensor:
    """Apply `activation`, except for its Hadamard transform.

    The result starts at `column_offset` in an output of WIDTH columns.
    """
    if activation.gated:
        gate, value = split_pairs(x)
        y = _compute_doubled_activation(gate, activation.function) * value
    else:
        y = _compute_doubled_activation(x, activation.function)
    y = y * (load_columns(activation.gain, column_offset, y.shape[1], WIDTH, RAGGED) * 0.5)
    return y + load_columns(activation.shift, column_offset, y.shape[1], WIDTH, RAGGED)
