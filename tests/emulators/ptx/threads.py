"""The threads of several programs, side by side: a register is an array with one element per thread."""

import re

import numpy as np

from tests.emulators.ptx.faults import Fault, PtxFault
from tests.emulators.ptx.formats import DTYPES, UNSIGNED
from tests.emulators.ptx.shared_memory import SharedMemory

WARP_SIZE = 32
POISON = 0x7B  # the bytes of an undefined value: huge as an integer, an address or any float

PARAMETER_SPACING = 2**16  # between their addresses, so that no offset leads from one to another


class Threads:
    """Arrays in registers are never changed in place, so registers can share them."""

    def __init__(self, entry, parameters, programs, grid, shared_bytes, global_memory):
        self.count = len(programs) * entry.threads
        self.indices = np.arange(self.count)
        program_index, thread = np.divmod(self.indices, entry.threads)
        self.program, self.lane = program_index + programs.start, thread % WARP_SIZE
        self.active = None  # a mask of those that execute the current instruction, or None for all
        self.instruction = None
        self.parameters = parameters
        self.global_memory = global_memory
        self.shared_memory = SharedMemory(shared_bytes, program_index, thread // WARP_SIZE, self.program)
        self._sizes = entry.registers
        self._literals = {}
        special = {"%tid.x": thread, "%ntid.x": entry.threads, "%ctaid.x": self.program, "%nctaid.x": grid}
        special |= {"%laneid": self.lane} | dict.fromkeys(entry.shared_symbols, 0)
        for axis in "yz":
            special |= {f"%tid.{axis}": 0, f"%ctaid.{axis}": 0, f"%ntid.{axis}": 1, f"%nctaid.{axis}": 1}
        self._values = {name: np.full(self.count, value, np.uint32) for name, value in special.items()}

    def read(self, operand, type):
        """A wider register gives its low bits."""
        value, dtype = self._values.get(operand), DTYPES[type]
        if value is None:
            return self._read_non_register(operand, type)
        if value.dtype is dtype:
            return value
        if value.itemsize != dtype.itemsize:
            value = value.view(UNSIGNED[value.itemsize]).astype(UNSIGNED[dtype.itemsize])
        return value.view(dtype)

    def read_or_poison(self, operand, type):
        """For instructions that only move bits, where LLVM names an unwritten register for those it will not use."""
        if operand in self._sizes and operand not in self._values:
            return self._make_poison(DTYPES[type])
        return self.read(operand, type)

    def write(self, register, value):
        """A wider register gets the value extended, by its sign if it is a signed integer."""
        size = self._sizes.get(register)
        if size != value.itemsize:
            if register == "_":
                return
            if size is None or size < value.itemsize:
                raise PtxFault(Fault.UNSUPPORTED, f"{register} as the destination of {value.itemsize} bytes")
            value = (value if value.dtype.kind == "i" else value.view(UNSIGNED[value.itemsize])).astype(UNSIGNED[size])
        if self.active is not None:
            previous = self._values.get(register)
            previous = self._make_poison(value.dtype) if previous is None else previous.view(value.dtype)
            value = np.where(self.active, value, previous)
        self._values[register] = value

    def free_registers(self, registers):
        for register in registers:
            self._values.pop(register, None)

    def select_active(self, values):
        return values if self.active is None else values[self.active]

    def _make_poison(self, dtype):
        return self.read(hex(int.from_bytes([POISON] * dtype.itemsize)), f"b{8 * dtype.itemsize}").view(dtype)

    def _read_non_register(self, operand, type):
        if (operand, type) in self._literals:
            return self._literals[operand, type]
        if operand.startswith("!"):
            return ~self.read(operand[1:], "pred")
        if operand in self.parameters:  # its address: see `load_parameter`
            operand = str(list(self.parameters).index(operand) * PARAMETER_SPACING)
        if operand in self._sizes:
            raise PtxFault(Fault.UNWRITTEN_REGISTER, operand)
        value = self._literals[operand, type] = np.full(self.count, _parse_literal(operand, type))
        return value


def _parse_literal(text, type):
    dtype = DTYPES[type]
    if re.fullmatch(r"-?(0[xX][0-9a-fA-F]+|0|[1-9]\d*)U?", text) and type not in ("f32", "f64"):
        number = int(text.removesuffix("U"), 0)
        if type == "pred":
            return np.bool(number)
        return UNSIGNED[dtype.itemsize].type(number % 256**dtype.itemsize).view(dtype)
    if re.fullmatch(r"0[fF][0-9a-fA-F]{8}|0[dD][0-9a-fA-F]{16}", text) and len(text) - 2 == 2 * dtype.itemsize:
        return UNSIGNED[dtype.itemsize].type(int(text[2:], 16)).view(dtype)
    if re.fullmatch(r"-?\d+\.\d*([eE][-+]?\d+)?", text) and type in ("f32", "f64"):
        return dtype.type(text)
    raise PtxFault(Fault.UNSUPPORTED, f"the .{type} operand {text}")
