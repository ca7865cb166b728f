"""Arithmetic on integers, bits and predicates."""

import numpy as np

from tests.emulators.ptx.decoding import register_opcode, require_supported
from tests.emulators.ptx.formats import DTYPES, unpack

_INTEGER = r"(?P<type>[us](?:16|32|64))"
_BITS = r"(?P<type>pred|b16|b32|b64)"
_BINARY = {
    "add": np.add,
    "sub": np.subtract,
    "min": np.minimum,
    "max": np.maximum,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,  # towards zero
    "rem": np.fmod,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
_UNARY = {"neg": np.negative, "abs": np.abs, "not": np.invert, "popc": np.bitwise_count}
COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}


@register_opcode(rf"(?P<name>add|sub|min|max|div|rem)\.{_INTEGER}")
@register_opcode(rf"(?P<name>and|or|xor)\.{_BITS}")
@register_opcode(rf"setp\.(?P<name>{'|'.join(COMPARISONS)})\.(?P<type>[bus](?:16|32|64))")
def apply_binary(name, type):
    function = (_BINARY | COMPARISONS)[name]
    return lambda threads, target, a, b: threads.write(target, function(threads.read(a, type), threads.read(b, type)))


@register_opcode(r"(?P<name>neg|abs)\.(?P<type>s16|s32|s64)")
@register_opcode(rf"(?P<name>not)\.{_BITS}")
@register_opcode(r"(?P<name>popc)\.(?P<type>b32|b64)")
def apply_unary(name, type):
    return lambda threads, target, a: threads.write(target, _UNARY[name](threads.read(a, type)))


def _widen_type(type):
    return f"{type[0]}{2 * int(type[1:])}"


def _compute_product(a, b, part, type):
    if part == "lo":
        return a * b
    wide = DTYPES.get(_widen_type(type), object)
    product = a.astype(wide) * b.astype(wide)
    return product if part == "wide" else (product >> 8 * a.itemsize).astype(a.dtype)


@register_opcode(rf"mul\.(?P<part>lo|hi|wide(?!..64))\.{_INTEGER}")
def multiply(part, type):
    def run(threads, target, a, b):
        threads.write(target, _compute_product(threads.read(a, type), threads.read(b, type), part, type))

    return run


@register_opcode(rf"mad\.(?P<part>lo|hi|wide(?!..64))\.{_INTEGER}")
def multiply_add(part, type):
    sum_type = _widen_type(type) if part == "wide" else type

    def run(threads, target, a, b, c):
        product = _compute_product(threads.read(a, type), threads.read(b, type), part, type)
        threads.write(target, product + threads.read(c, sum_type))

    return run


@register_opcode(r"dp4a\.(?P<a_sign>[us])32\.(?P<b_sign>[us])32")
def dot_bytes(a_sign, b_sign):
    def run(threads, target, a, b, c):
        a, b = unpack(threads.read(a, "b32"), f"{a_sign}8"), unpack(threads.read(b, "b32"), f"{b_sign}8")
        products = (a.astype(np.int32) * b).reshape(-1, 4)
        threads.write(target, products.sum(1, dtype=np.int32) + threads.read(c, "s32"))

    return run


@register_opcode(r"(?P<name>shl)\.(?P<type>b16|b32|b64)")
@register_opcode(r"(?P<name>shr)\.(?P<type>[bus](?:16|32|64))")
def shift(name, type):
    function = np.left_shift if name == "shl" else np.right_shift  # like PTX, these allow shifting every bit out

    def run(threads, target, a, distance):
        distance = np.minimum(threads.read(distance, "u32"), 64).astype(DTYPES[type], copy=False)
        threads.write(target, function(threads.read(a, type), distance))

    return run


@register_opcode(r"shf\.(?P<direction>[lr])\.(?P<mode>wrap|clamp)\.b32")
def funnel_shift(direction, mode):
    def run(threads, target, low, high, distance):
        concatenated = threads.read(high, "u32").astype(np.uint64) << 32 | threads.read(low, "u32")
        distance = threads.read(distance, "u32")
        distance = distance & 31 if mode == "wrap" else np.minimum(distance, 32)
        threads.write(
            target, (concatenated << distance >> 32 if direction == "l" else concatenated >> distance).astype(np.uint32)
        )

    return run


def _read_bit_field(threads, start, length, type):
    start, length = (threads.read(operand, "u32") & 0xFF for operand in (start, length))
    bits = 8 * DTYPES[type].itemsize
    require_supported(threads.select_active(start + length <= bits).all(), "a bit field that overhangs its register")
    return start.astype(DTYPES[type]), length.astype(DTYPES[type]), bits


@register_opcode(r"bfe\.(?P<type>[us](?:32|64))")
def extract_field(type):
    def run(threads, target, a, start, length):
        start, length, bits = _read_bit_field(threads, start, length, type)
        threads.write(target, (threads.read(a, type) << (bits - start - length) >> (bits - length)) * (length != 0))

    return run


@register_opcode(r"bfi\.(?P<type>b32|b64)")
def insert_field(type):
    def run(threads, target, field, a, start, length):
        start, length, _ = _read_bit_field(threads, start, length, type)
        mask = ((1 << length) - 1) << start
        threads.write(target, threads.read_or_poison(a, type) & ~mask | threads.read(field, type) << start & mask)

    return run


@register_opcode(r"lop3\.b32")
def look_up_logic():
    def run(threads, target, a, b, c, table):
        a, b, c = (threads.read(operand, "b32") for operand in (a, b, c))
        result = np.zeros_like(a)
        for row in range(8):
            if threads.read(table, "b32")[0] >> row & 1:
                result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        threads.write(target, result)

    return run


@register_opcode(r"prmt\.b32")
def permute_bytes():
    def run(threads, target, low, high, selectors):
        halves = [threads.read_or_poison(half, "b32").view(np.uint8).reshape(-1, 4) for half in (low, high)]
        selectors = threads.read(selectors, "b32")
        uniform = not np.count_nonzero(selectors != selectors[0])
        result = np.empty((threads.count, 4), np.uint8)
        for i in range(4):
            if uniform:
                selector = int(selectors[0]) >> 4 * i
                byte = halves[selector >> 2 & 1][:, selector & 3]
                result[:, i] = byte.view(np.int8) >> 7 if selector & 8 else byte  # bit 3 asks for the sign
            else:
                selector = selectors >> 4 * i
                byte = np.hstack(halves)[threads.indices, selector & 7]
                result[:, i] = np.where(selector & 8, byte.view(np.int8) >> 7, byte)
        threads.write(target, result.view(np.uint32).reshape(-1))

    return run


@register_opcode(r"selp\.(?P<type>[bus](?:16|32|64)|f32|f64)")
def select(type):
    def run(threads, target, a, b, condition):
        a, b = threads.read_or_poison(a, type), threads.read_or_poison(b, type)
        threads.write(target, np.where(threads.read(condition, "pred"), a, b))

    return run


@register_opcode(r"cvt\.(?P<to>[us](?:8|16|32|64))\.(?P<type>[us](?:8|16|32|64))")
def convert(to, type):
    return lambda threads, target, a: threads.write(target, threads.read(a, type).astype(DTYPES[to]))


@register_opcode(r"cvt\.pack\.sat\.(?P<sign>[us])(?P<bits>[48])\.s32\.b32")
def saturate_and_pack(sign, bits):
    bits = int(bits)
    lowest = -(2 ** (bits - 1)) if sign == "s" else 0

    def run(threads, target, high, low, rest):
        packed = threads.read(rest, "b32")
        for operand in (high, low):
            code = np.minimum(np.maximum(threads.read(operand, "s32"), lowest), lowest + 2**bits - 1)
            packed = packed << bits | code.view(np.uint32) & (2**bits - 1)
        threads.write(target, packed)

    return run
