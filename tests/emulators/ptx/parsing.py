"""From the text of a PTX module to its one entry's declarations and instructions."""

import re
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from tests.emulators.ptx.faults import Fault, PtxFault
from tests.emulators.ptx.formats import DTYPES

_ENTRY = re.compile(r"\.entry\s+[\w$]+\s*\((?P<parameters>[^)]*)\)(?P<directives>[^{]*)(?=\{)")
_PARAMETER = re.compile(r"\s*\.param\s+\.(?P<type>[bus]\d+)\s+(?:\.ptr\s+\.global\s+\.align\s+\d+\s+)?([\w$]+)\s*")
_DYNAMIC_SHARED = re.compile(r"\.extern\s+\.shared\s+\.align\s+\d+\s+\.b8\s+([\w$]+)\[\]")
_STATEMENT = re.compile(
    r"""\s*(?:
        (?P<brace>[{}])
      | \.loc\s+(?P<file>\d+)\s+(?P<line>\d+)[^\n]*
      | (?P<label>[\w$]+):(?!:)
      | \.reg\s*\.(?P<type>\w+)\s+(?P<registers>[^;]+);
      | \.pragma\s[^;]*;
      | (?P<text>(?:@(?P<guard>\S+)\s+)?(?P<opcode>[a-z][\w.:]*)(?P<operands>[^;]*));
    )""",
    re.VERBOSE,
)
_OPERAND = re.compile(r"\{([^}]*)\}|\[([^\]]*)\]|([^,\s]+)")


class Address(NamedTuple):
    base: str
    offset: int


class Instruction(NamedTuple):
    opcode: str  # with all its modifiers
    operands: list  # a name or a literal is a string, and a vector is a list of them
    guard: str | None
    text: str
    source: str  # the Python file and line that it came from, if known

    def __str__(self):
        return f"`{' '.join(self.text.split())}`" + (f" ({self.source})" if self.source else "")


@dataclass
class Entry:
    parameters: dict[str, int]  # sizes in bytes, in order
    threads: int
    shared_symbols: list[str]
    registers: dict[str, int] = field(default_factory=dict)  # sizes in bytes
    labels: dict[str, int] = field(default_factory=dict)  # positions in `instructions`
    instructions: list[Instruction] = field(default_factory=list)


def parse(ptx):
    files = {number: path.rpartition("/")[2] for number, path in re.findall(r'\.file\s+(\d+)\s+"([^"]*)"', ptx)}
    ptx = re.sub(r"//.*|/\*(?s:.*?)\*/", "", ptx)
    headers = list(_ENTRY.finditer(ptx))
    if len(headers) != 1:
        raise PtxFault(Fault.UNSUPPORTED, f"a module with {len(headers)} entries")
    (header,) = headers
    entry = Entry(
        _parse_parameters(header["parameters"]), _parse_thread_count(header["directives"]), _DYNAMIC_SHARED.findall(ptx)
    )
    _read_body(entry, ptx, header.end(), files)
    return entry


def _parse_parameters(text):
    sizes = {}
    for declaration in filter(str.strip, text.split(",")):
        if not (match := _PARAMETER.fullmatch(declaration)):
            raise PtxFault(Fault.UNSUPPORTED, f"the parameter `{declaration.strip()}`")
        sizes[match[2]] = DTYPES[match["type"]].itemsize
    return sizes


def _parse_thread_count(directives):
    directives = re.sub(r"\.(maxnreg|minnctapersm)\s+\d+", "", directives).strip()  # these only steer ptxas
    match = re.fullmatch(r"\.reqntid\s+(\d+)(\s*,\s*1)*", directives)
    if not match or int(match[1]) % 32:
        raise PtxFault(Fault.UNSUPPORTED, f"`{directives}` in place of a .reqntid of whole warps along x")
    return int(match[1])


def _read_body(entry, ptx, position, files):
    scopes = []  # for each open brace, the unique names of the inner registers that can be seen
    serials, source = count(), ""
    while match := _STATEMENT.match(ptx, position):
        position = match.end()
        if match["opcode"]:
            guard = match["guard"] and _rename_registers(match["guard"], scopes[-1])
            operands = _parse_operands(_rename_registers(match["operands"], scopes[-1]))
            entry.instructions.append(Instruction(match["opcode"], operands, guard, match["text"], source))
        elif match["line"]:
            source = f"{files.get(match['file'], '?')}:{match['line']}"
        elif match["label"]:
            if match["label"] in entry.labels:
                raise PtxFault(Fault.UNSUPPORTED, f"two labels named {match['label']}")
            entry.labels[match["label"]] = len(entry.instructions)
        elif match["registers"]:
            if match["type"] not in DTYPES:
                raise PtxFault(Fault.UNSUPPORTED, f"registers of type .{match['type']}")
            names = _parse_declared_names(match["registers"])
            if len(scopes) > 1:
                unique = [f"{name}#{next(serials)}" for name in names]
                scopes[-1].update(zip(names, unique, strict=True))
                names = unique
            entry.registers.update(dict.fromkeys(names, DTYPES[match["type"]].itemsize))
        elif match["brace"] == "{":
            scopes.append(dict(scopes[-1]) if scopes else {})
        elif match["brace"] == "}":
            scopes.pop()
            if not scopes:
                return
    raise PtxFault(Fault.UNSUPPORTED, f"the statement `{ptx[position:].strip().partition(';')[0][:80]}`")


def _parse_declared_names(text):
    names = []
    for name, number in re.findall(r"([%\w$]+)(?:<(\d+)>)?", text):
        names += [f"{name}{i}" for i in range(int(number))] if number else [name]
    return names


def _rename_registers(text, scope):
    return re.sub(r"(?<![.%\w$])[%\w$]+", lambda name: scope.get(name[0], name[0]), text) if scope else text


def _parse_operands(text):
    operands = []
    for vector, address, scalar in _OPERAND.findall(text):
        if vector:
            operands.append([element.strip() for element in vector.split(",")])
        elif address:
            base, _, offset = address.partition("+")
            operands.append(Address(base.strip(), int(offset or "0", 0)))
        else:
            operands.append(scalar)
    return operands
