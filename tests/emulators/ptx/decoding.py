"""The table of implemented opcodes. A pattern must match all of an opcode, so no modifier can go unnoticed."""

import re
from collections.abc import Callable
from functools import cache
from inspect import signature
from typing import NamedTuple

from tests.emulators.ptx.faults import Fault, PtxFault

_BUILDERS = []


class Operation(NamedTuple):
    run: Callable  # of the threads, then the operands
    sync_scope: str | None  # "warp" or "program", if all of its threads must execute this at once


def register_opcode(pattern, sync_scope=None):
    """Registers a function that takes the pattern's named groups and returns an operation's `run`."""

    def register(build):
        _BUILDERS.append((re.compile(pattern), build, sync_scope))
        return build

    return register


@cache
def decode(opcode, operand_count):
    for pattern, build, sync_scope in _BUILDERS:
        if match := pattern.fullmatch(opcode):
            run = build(**match.groupdict())
            try:
                signature(run).bind("threads", *range(operand_count))
            except TypeError:
                break
            return Operation(run, sync_scope)
    raise PtxFault(Fault.UNSUPPORTED, f"{opcode} with {operand_count} operands")


def require_supported(condition, feature):
    if not condition:
        raise PtxFault(Fault.UNSUPPORTED, feature)
