"""PTX's types as numpy's, and the number formats that numpy lacks."""

import numpy as np

DTYPES = {
    **{f"{kind}{bits}": np.dtype(f"u{bits // 8}") for kind in "bu" for bits in (8, 16, 32, 64)},
    **{f"s{bits}": np.dtype(f"i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"f{bits}": np.dtype(f"f{bits // 8}") for bits in (16, 32, 64)},
    "pred": np.dtype(bool),
    "bf16": np.dtype("u2"),
    "f16x2": np.dtype("u4"),
    "bf16x2": np.dtype("u4"),
    "tf32": np.dtype("u4"),
}
UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


def unpack(stored, type):
    """The numbers in an array of registers, low bits first: a packed type lengthens the last axis."""
    match type:
        case "f16" | "f16x2":
            return stored.view(np.float16)
        case "bf16" | "bf16x2":
            return (stored.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        case "tf32":
            return (stored & 0xFFFFE000).view(np.float32)
        case "s4" | "u4":
            pairs = stored.view(np.int8 if type == "s4" else np.uint8)
            return np.stack([pairs << 4 >> 4, pairs >> 4], -1).reshape(*stored.shape[:-1], -1)
    return stored.view(DTYPES[type])


def pack_floats(numbers, type):
    """The inverse of `unpack`. Rounds once, to nearest even, and makes every NaN the GPU's: all ones but the sign."""
    if type.startswith("bf16"):
        rounded = _round_to_bfloat16(numbers)
    else:
        rounded = numbers.astype(DTYPES[type.removesuffix("x2")], copy=False)
    if np.count_nonzero(is_nan := np.isnan(numbers)):
        unsigned = UNSIGNED[rounded.itemsize]
        rounded = np.where(is_nan, np.iinfo(unsigned).max >> 1, rounded.view(unsigned))
    return rounded.view(DTYPES[type])


def _round_to_bfloat16(numbers):
    exact = numbers.astype(np.float64)
    spacing = np.ldexp(1.0, np.maximum(np.frexp(exact)[1], -125) - 8)  # 8 significant bits, or fewer if subnormal
    return ((np.rint(exact / spacing) * spacing).astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)


def flush_subnormals(numbers):
    return numbers * (np.abs(numbers) >= np.finfo(numbers.dtype).tiny)  # keeps NaN, and the sign of zero
