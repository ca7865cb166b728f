"""Tensor-core instructions that Triton has no type for, made by rewriting its int8 MMAs in the PTX.

int4: byte k of an int8 m16n8k32 fragment is nibbles 2k and 2k+1 of the int4 m16n8k64 fragment, in both operands. So an
int8 dot of packed codes becomes their exact int4 dot.

uint8 x int8: the fragments are those of int8 x int8. A kernel marks the accumulators of such dots with UNSIGNED_MARKER.
"""

import re
from collections import defaultdict

import triton

from spq_kernels.backends import DeviceError

UNSIGNED_MARKER = "/* sums of uint8 x int8 */"  # follows the instruction that reads the accumulators

_INT8_OPCODE = "mma.sync.aligned.m16n8k32.row.col.satfinite.s32.s8.s8.s32"
_INT4_OPCODE = "mma.sync.aligned.m16n8k64.row.col.satfinite.s32.s4.s4.s32"
_INTEGER_MMA = re.compile(r"\b(?:\w*mma\S*\.[su][48]\b\S*|dp[24]a\S*)")
_INT8_MMA = re.compile(r"\b\w*mma\S*\.s32\.s8\.s8\S*\s+\{(?P<accumulators>[^}]*)\}[^;]*;")
_LAST_VECTOR = re.compile(r"\{([^}]*)\}\s*;")
_MOVE = re.compile(r"\bmov\.[bus]32\s+(%r\d+),\s*(%r\d+);")
_MARKED_REGISTER = re.compile(r"(%r\d+);\s*" + re.escape(UNSIGNED_MARKER))
_REGISTER = re.compile(r"%r\d+")


def _make_ptx_error(reason: str) -> DeviceError:
    return DeviceError(f"Triton {triton.__version__} generated PTX in which {reason}; install Triton 3.9")


def rewrite_mma_to_int4(ptx: str) -> str:
    """Replace each int8 MMA in `ptx` by the int4 one. Raises DeviceError unless all are `mma.sync` m16n8k32."""
    opcodes = set(_INTEGER_MMA.findall(ptx))
    if opcodes != {_INT8_OPCODE}:
        other_opcodes = ", ".join(sorted(opcodes - {_INT8_OPCODE})) or "no tensor-core instruction"
        raise _make_ptx_error(f"an int8 dot is {other_opcodes}, which has no int4 form")
    return ptx.replace(_INT8_OPCODE, _INT4_OPCODE)


def rewrite_mma_to_unsigned(ptx: str) -> str:
    """Make the first operand unsigned in every MMA that accumulates into a marked register.

    Accumulators are traced backward through moves and MMAs. Raises DeviceError if a marked register has no MMA.
    """
    sources, mma_accumulators = defaultdict(list), set()
    for destination, source in _MOVE.findall(ptx):
        sources[destination].append(source)
    for mma in _INT8_MMA.finditer(ptx):
        accumulators = _REGISTER.findall(mma["accumulators"])
        mma_accumulators.update(accumulators)
        if addends := _LAST_VECTOR.search(mma[0]):  # `wgmma` has none: it accumulates in place
            for destination, source in zip(accumulators, addends[1].split(","), strict=True):
                sources[destination].append(source.strip())

    def trace_accumulators(register: str) -> set[str]:
        visited, pending = set(), [register]
        while pending:
            visited.add(current := pending.pop())
            pending += set(sources[current]) - visited
        return visited & mma_accumulators

    traced = {register: trace_accumulators(register) for register in _MARKED_REGISTER.findall(ptx)}
    if untraced := [register for register, accumulators in traced.items() if not accumulators]:
        raise _make_ptx_error(f"no int8 MMA writes {untraced[0]}, a sum of unsigned products")
    unsigned_accumulators = set().union(*traced.values())

    def rewrite_mma(mma: re.Match[str]) -> str:
        is_signed = unsigned_accumulators.isdisjoint(_REGISTER.findall(mma["accumulators"]))
        return mma[0] if is_signed else mma[0].replace(".s8.s8", ".u8.s8", 1)

    return _INT8_MMA.sub(rewrite_mma, ptx)
