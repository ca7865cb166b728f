"""Registers, spills and instruction counts of a launch, from its SASS."""

import hashlib
import re
import subprocess
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import triton
from triton.runtime.errors import OutOfResources

from spq_kernels.plans.targets import Target
from spq_kernels.runtime.compiler import compile_launches
from spq_kernels.runtime.launch import Launch, RuntimeInt
from spq_kernels.runtime.specialization import Binary

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([A-Z][\w.]*)(.*?);")
_INSTRUCTION_TEXT = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;")
_MMA = re.compile(r"[IH]G?MMA")
_MMA_WAIT = "WARPGROUP.DEPBAR.LE"


@dataclass(frozen=True)
class MachineCode:
    """A kernel's resource usage and static instruction counts, for one thread and by full opcode."""

    num_warps: int
    registers: int
    spill_bytes: int
    shared_bytes: int
    instructions: Counter[str]
    loop: Counter[str]  # the last loop with tensor-core work
    epilogue: Counter[str]  # the code after `loop`; in a persistent kernel, the rest of a consumer's loop over tiles
    unrolled: bool  # `loop` holds all of its iterations, not one
    loop_waits: list[int]  # the number of asynchronous MMA groups that each wait in `loop` leaves in flight


def count_instructions(instructions: Counter[str], pattern: str) -> int:
    """Return the number of `instructions` whose opcode starts with a match of the regular expression `pattern`."""
    return sum(number for opcode, number in instructions.items() if re.match(pattern, opcode))


def count_mma_multiply_adds(instructions: Counter[str]) -> int:
    """Return the multiply-adds that one warp performs in the integer MMAs among `instructions`."""
    total = sum(16 * 8 * k * count_instructions(instructions, rf"IMMA\.168{k}") for k in (16, 32, 64))
    for opcode, number in instructions.items():
        if shape := re.match(r"IGMMA\.64x(\d+)x32", opcode):
            total += 16 * int(shape[1]) * 32 * number
    return total


def disassemble(cubin: bytes) -> str:
    """Return the resource usage and SASS of `cubin`, as cuobjdump prints them."""
    with TemporaryDirectory() as directory:
        path = Path(directory, "kernel.cubin")
        path.write_bytes(cubin)
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", str(path)]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def read_machine_code(launches: Sequence[Launch], target: Target) -> list[MachineCode]:
    """Compile and analyze each launch. Raises OutOfResources if one needs more shared memory than `target` has."""
    binaries = compile_launches(launches, target)
    if (shared_bytes := max((binary.metadata.shared for binary in binaries), default=0)) > target.shared_bytes:
        raise OutOfResources(shared_bytes, target.shared_bytes, "shared memory")
    return [_analyze_binary(binary) for binary in binaries]


def digest_launches(launches: Sequence[Launch], target: Target) -> str:
    """Return a hash of each launch's instructions, grid and options, in order, but not of names or line numbers."""
    descriptions = [
        (
            _digest_instructions(binary),
            (launch.program_count, binary.metadata.num_warps, binary.metadata.shared, launch.plan.use_pdl),
            [leaf.value for leaf in launch.parameters if isinstance(leaf, RuntimeInt)],
        )
        for launch, binary in zip(launches, compile_launches(launches, target), strict=True)
    ]
    return hashlib.sha256(repr(descriptions).encode()).hexdigest()[:16]


@cache
def _digest_instructions(binary: Binary) -> str:
    if not (instructions := _INSTRUCTION_TEXT.findall(disassemble(binary.asm["cubin"]))):
        raise RuntimeError(f"cuobjdump listed no instructions for {binary.metadata.name}")
    return hashlib.sha256("\n".join(instructions).encode()).hexdigest()


class _Instruction(NamedTuple):
    address: int
    opcode: str
    operands: str


def _list_mma_loops(code: Sequence[_Instruction], mma_addresses: Sequence[int]) -> list[tuple[int, int]]:
    """Return the first and last address of each loop that contains an MMA."""
    branches = [
        (int(destination[1], 16), address)
        for address, opcode, operands in code
        if opcode == "BRA" and (destination := re.search(r"0x(\w+)", operands))
    ]
    return [(start, end) for start, end in branches if any(start <= address <= end for address in mma_addresses)]


@cache
def _analyze_binary(binary: Binary) -> MachineCode:
    sass = disassemble(binary.asm["cubin"])
    usage = {name: int(number) for name, number in re.findall(r"\b(REG|STACK):(\d+)", sass)}
    code = [
        _Instruction(int(address, 16), opcode, operands)
        for address, opcode, operands in _INSTRUCTION.findall(sass)
        if opcode != "NOP"
    ]
    mma_addresses = [address for address, opcode, _ in code if _MMA.match(opcode)]
    loops = _list_mma_loops(code, mma_addresses)
    tile_loop = None
    if any(opcode.startswith("USETMAXREG") for _, opcode, _ in code):
        # A persistent kernel has a K loop inside a loop over tiles. Branches after the last EXIT only retry waits.
        exit_address = max(address for address, opcode, _ in code if opcode == "EXIT")
        (start, end), *outer_loops = sorted(
            (loop for loop in loops if loop[1] < exit_address), key=lambda loop: loop[1] - loop[0]
        )
        tile_loop = next(range(first, last + 1) for first, last in outer_loops if first < start and end < last)
    elif loops:
        start, end = loops[-1]
    else:
        # An unrolled loop overlaps the epilogue, which begins at the first conversion of an accumulator to float.
        start = min(mma_addresses, default=0)
        conversions = (address for address, opcode, _ in code if address > start and opcode.startswith("I2F"))
        end = (next(conversions, 0) if mma_addresses else 0) - 1
    loop_addresses = {address for address, _, _ in code if start <= address <= end}.union(
        () if loops else mma_addresses
    )
    epilogue_range = tile_loop or range(end + 1, code[-1].address + 1)
    return MachineCode(
        num_warps=binary.metadata.num_warps,
        registers=usage["REG"],
        spill_bytes=usage["STACK"],
        shared_bytes=binary.metadata.shared,
        instructions=Counter(opcode for _, opcode, _ in code),
        loop=Counter(opcode for address, opcode, _ in code if address in loop_addresses),
        epilogue=Counter(
            opcode for address, opcode, _ in code if address in epilogue_range and address not in loop_addresses
        ),
        unrolled=not loops,
        loop_waits=[
            int(operands.split(",")[1], 16)
            for address, opcode, operands in code
            if start <= address <= end and opcode == _MMA_WAIT
        ],
    )
