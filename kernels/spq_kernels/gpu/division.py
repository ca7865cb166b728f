"""Integer division by a size that is known only at run time.

A GPU has no integer divider, and the generic sequence takes about 20 instructions. With a reciprocal from the host, a
division takes three, as one by a compile-time constant does. So the token count need not be compiled into a kernel.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import triton
import triton.language as tl

from spq_kernels.runtime.launch import RuntimeInt


class Divisor(NamedTuple):
    """A positive `size`, such that x // size == x * multiplier >> (31 + shift) for 0 <= x < 2**31."""

    size: RuntimeInt
    multiplier: RuntimeInt  # the bits of a uint32
    shift: RuntimeInt


@lru_cache(256)
def make_divisor(size: int) -> Divisor:
    """Return the `Divisor` for `size`. An empty dimension is never divided by, and gets that of 1."""
    size = max(1, size)
    shift = (size - 1).bit_length()
    multiplier = -(-(2 ** (31 + shift)) // size)  # rounded up; from 2**31 to 2**32 - 1
    return Divisor(RuntimeInt(size), RuntimeInt(multiplier - 2**32), RuntimeInt(shift))


@triton.constexpr_function
def _is_constant(divisor: Any) -> bool:
    return isinstance(divisor, int)


@triton.jit
def divide(x: tl.tensor, divisor: tl.tuple) -> tl.tensor:
    """Return x // divisor, for a nonnegative int32 `x`. `divisor` is a `Divisor` or a compile-time constant."""
    if _is_constant(divisor):
        return x // divisor
    else:
        high_bits = tl.umulhi((x + x).to(tl.uint32), divisor.multiplier.to(tl.uint32))
        return high_bits.to(tl.int32) >> divisor.shift


@triton.jit
def divide_with_remainder(x: tl.tensor, divisor: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """Return `divide(x, divisor)` and x % divisor."""
    if _is_constant(divisor):
        return x // divisor, x % divisor
    else:
        quotient = divide(x, divisor)
        return quotient, x - quotient * divisor.size
