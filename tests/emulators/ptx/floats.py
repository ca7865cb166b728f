"""Floating-point arithmetic and conversions. What the GPU approximates is computed here to full precision."""

import numpy as np

from tests.emulators.ptx.decoding import register_opcode
from tests.emulators.ptx.formats import DTYPES, flush_subnormals, pack_floats, unpack
from tests.emulators.ptx.integers import COMPARISONS

_FTZ = r"(?P<ftz>\.ftz)?"
_SAT = r"(?P<sat>\.sat)?"
_FLOAT = r"(?P<type>f32|f64|b?f16(?:x2)?)"
_SCALAR = r"f32|f64|b?f16"
_INTEGER = r"[us](?:8|16|32|64)"
_UNARY = {
    "abs": np.abs,
    "neg": np.negative,
    "sqrt": np.sqrt,
    "rcp": np.reciprocal,
    "rsqrt": lambda x: 1 / np.sqrt(x.astype(np.float64)),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}
_BINARY = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "min": np.fmin,
    "max": np.fmax,
    "copysign": lambda sign, magnitude: np.copysign(magnitude, sign),
}
_INTEGER_ROUNDING = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


def _read(threads, operand, type, ftz=None):
    numbers = threads.read(operand, type)
    if type != "f32":
        numbers = unpack(numbers, type)
    return flush_subnormals(numbers) if ftz else numbers


def _write(threads, target, numbers, type, ftz=None, sat=None):
    if sat:
        numbers = np.where(numbers > 0, np.minimum(numbers, 1), 0)  # NaN gives 0
    if ftz:
        numbers = flush_subnormals(unpack(pack_floats(numbers, type), type))
    threads.write(target, pack_floats(numbers, type))


@register_opcode(rf"(?P<name>abs|neg){_FTZ}\.{_FLOAT}")
@register_opcode(rf"(?P<name>sqrt|rcp)\.rn{_FTZ}\.{_FLOAT}")
@register_opcode(rf"(?P<name>sqrt|rcp|rsqrt|ex2|lg2|sin|cos|tanh)\.approx{_FTZ}\.{_FLOAT}")
def apply_unary(name, ftz, type):
    return lambda threads, target, a: _write(threads, target, _UNARY[name](_read(threads, a, type, ftz)), type, ftz)


@register_opcode(rf"(?P<name>add|sub|mul)(?:\.rn)?{_FTZ}{_SAT}\.{_FLOAT}")
@register_opcode(rf"(?P<name>div)\.(?:rn|full|approx){_FTZ}\.(?P<type>f32|f64)")
@register_opcode(rf"(?P<name>min|max){_FTZ}(?P<nan>\.NaN)?\.{_FLOAT}")
@register_opcode(r"(?P<name>copysign)\.(?P<type>f32|f64)")
def apply_binary(name, type, ftz=None, sat=None, nan=None):
    function = {"min": np.minimum, "max": np.maximum}[name] if nan else _BINARY[name]

    def run(threads, target, a, b):
        _write(threads, target, function(_read(threads, a, type, ftz), _read(threads, b, type, ftz)), type, ftz, sat)

    return run


def _sum_for_rounding(a, b):
    """The sum of doubles, nudged so that rounding it to a narrower float gives what the exact sum would."""
    total = a + b
    # Only a sum that lands on a narrower float's tie can mislead, and those end in 28 zeros or more.
    tie_candidates = np.flatnonzero(total.view(np.uint64) << 36 == 0)
    if len(tie_candidates):
        a, b, rounded = a[tie_candidates], b[tie_candidates], total[tie_candidates]
        b_part = rounded - a
        error = (a - (rounded - b_part)) + (b - b_part)  # exact; NaN if the sum is not finite
        total[tie_candidates] = np.where(np.abs(error) > 0, np.nextafter(rounded, error * np.inf), rounded)
    return total


@register_opcode(rf"fma\.rn{_FTZ}{_SAT}\.(?P<type>f32|b?f16(?:x2)?)")
def fused_multiply_add(ftz, sat, type):
    def run(threads, target, a, b, c):
        product = np.multiply(_read(threads, a, type, ftz), _read(threads, b, type, ftz), dtype=np.float64)  # exact
        _write(threads, target, _sum_for_rounding(product, _read(threads, c, type, ftz)), type, ftz, sat)

    return run


@register_opcode(rf"setp\.(?P<name>{'|'.join(COMPARISONS)})(?P<unordered>u)?{_FTZ}\.(?P<type>{_SCALAR})")
@register_opcode(rf"setp\.(?P<name>nan|num){_FTZ}\.(?P<type>{_SCALAR})")
def compare(name, ftz, type, unordered=None):
    def run(threads, target, a, b):
        a, b = _read(threads, a, type, ftz), _read(threads, b, type, ftz)
        is_nan = np.isnan(a) | np.isnan(b)
        if name in COMPARISONS:
            threads.write(target, COMPARISONS[name](a, b) | is_nan if unordered else COMPARISONS[name](a, b) & ~is_nan)
        else:
            threads.write(target, is_nan if name == "nan" else ~is_nan)

    return run


@register_opcode(rf"cvt(?:\.rn)?{_SAT}\.(?P<to>{_SCALAR})\.(?P<type>{_SCALAR})")
@register_opcode(rf"cvt\.rn\.(?P<to>{_SCALAR})\.(?P<type>{_INTEGER})")
@register_opcode(rf"cvt{_FTZ}{_SAT}\.(?P<to>f32)\.(?P<type>f32)")
def convert(to, type, ftz=None, sat=None):
    return lambda threads, target, a: _write(threads, target, _read(threads, a, type, ftz), to, sat=sat)


@register_opcode(r"cvt\.rn\.(?P<to>b?f16x2)\.f32")
def convert_pair(to):
    def run(threads, target, high, low):
        _write(threads, target, np.stack([threads.read(low, "f32"), threads.read(high, "f32")], 1).reshape(-1), to)

    return run


@register_opcode(r"cvt\.rna\.tf32\.f32")
def convert_to_tf32():
    def run(threads, target, a):
        bits, finite = threads.read(a, "b32"), np.isfinite(threads.read(a, "f32"))
        threads.write(target, np.where(finite, (bits + 0x1000) & 0xFFFFE000, bits))  # ties away from zero

    return run


@register_opcode(rf"cvt\.(?P<mode>r[nzmp]i){_FTZ}\.(?P<type>{_SCALAR})\.(?P=type)")
def round_to_integer(mode, ftz, type):
    return lambda threads, target, a: _write(
        threads, target, _INTEGER_ROUNDING[mode](_read(threads, a, type, ftz)), type
    )


@register_opcode(rf"cvt\.(?P<mode>r[nzmp]i){_FTZ}(?:\.sat)?\.(?P<to>[us](?:8|16|32))\.(?P<type>f32|b?f16)")
def convert_to_integer(mode, ftz, to, type):
    limits = np.iinfo(DTYPES[to])

    def run(threads, target, a):
        rounded = _INTEGER_ROUNDING[mode](_read(threads, a, type, ftz).astype(np.float64))
        saturated = np.minimum(np.maximum(rounded, limits.min), limits.max)  # with or without .sat
        threads.write(target, np.where(np.isnan(rounded), 0, saturated).astype(DTYPES[to]))

    return run
