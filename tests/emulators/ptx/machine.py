"""Runs a launch: its programs in batches, and the threads of a batch in lockstep until they diverge."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tests.emulators.ptx import collectives, floats, integers, transfers  # noqa: F401  (they register their opcodes)
from tests.emulators.ptx.decoding import decode, require_supported
from tests.emulators.ptx.faults import Fault, PtxFault
from tests.emulators.ptx.global_memory import GlobalMemory
from tests.emulators.ptx.parsing import Address, Instruction, parse
from tests.emulators.ptx.threads import WARP_SIZE, Threads

BATCH_THREADS = 8192  # enough to hide numpy's cost for each call


class Step(NamedTuple):
    instruction: Instruction
    run: Callable | None  # None for a jump
    sync_thread_count: int  # how many consecutive threads must execute this at once, or 0
    destination: int | None
    last_uses: list[str]


def execute(ptx, parameters, programs, shared_bytes, allocations):
    """Run a kernel on CPU memory, or raise PtxFault.

    `parameters` are the entry's, in order: addresses and integers. `allocations` are the (address, bytes) that it
    may touch. Those that overlap count as one.
    """
    entry, steps = _load_module(ptx)
    values, memory = _bind_parameters(entry, parameters), GlobalMemory(allocations)
    batch = max(1, BATCH_THREADS // entry.threads)
    with np.errstate(all="ignore"):
        for first in range(0, programs, batch):
            program_ids = range(first, min(first + batch, programs))
            threads = Threads(entry, values, program_ids, programs, shared_bytes, memory)
            try:
                _run_steps(steps, threads)
            except PtxFault as fault:
                fault.instruction = threads.instruction
                raise
    memory.check_reads()


def _bind_parameters(entry, parameters):
    if len(parameters) != len(entry.parameters):
        raise PtxFault(Fault.PARAMETERS, f"the entry takes {len(entry.parameters)}, not {len(parameters)}")
    for (name, size), value in zip(entry.parameters.items(), parameters, strict=True):
        if not isinstance(value, int | np.integer) or not -(256**size) // 2 <= value < 256**size:
            raise PtxFault(Fault.PARAMETERS, f"{name} is an integer of {size} bytes, which {value!r} is not")
    return dict(zip(entry.parameters, map(int, parameters), strict=True))


@lru_cache(maxsize=64)
def _load_module(ptx):
    entry = parse(ptx)
    steps = []
    for instruction in entry.instructions:
        try:
            steps.append(_decode_step(instruction, entry))
        except PtxFault as fault:
            fault.instruction = instruction
            raise
    _record_last_uses(steps, entry.registers)
    return entry, steps


def _decode_step(instruction, entry):
    if instruction.opcode in ("ret", "exit"):
        return Step(instruction, None, 0, len(entry.instructions), [])
    if instruction.opcode in ("bra", "bra.uni"):
        require_supported(instruction.operands[0] in entry.labels, "a branch to anything but a label")
        return Step(instruction, None, 0, entry.labels[instruction.operands[0]], [])
    run, sync_thread_count = decode(instruction.opcode, len(instruction.operands))
    return Step(instruction, run, {None: 0, "warp": WARP_SIZE, "program": entry.threads}[sync_thread_count], None, [])


def _record_last_uses(steps, registers):
    """Thousands of registers are used once. Freeing them keeps the rest in the CPU's cache."""
    last_use_positions = {}
    for position, step in enumerate(steps):
        if step.instruction.guard:
            last_use_positions[step.instruction.guard.removeprefix("!")] = position
        for operand in step.instruction.operands:
            if isinstance(operand, str):
                last_use_positions[operand.removeprefix("!")] = position
            else:
                last_use_positions.update(
                    dict.fromkeys([operand.base] if isinstance(operand, Address) else operand, position)
                )
    is_in_loop = np.zeros(len(steps), bool)
    for position, step in enumerate(steps):
        if step.destination is not None:
            is_in_loop[step.destination : position + 1] = True
    for name, position in last_use_positions.items():
        if name in registers and not is_in_loop[position]:
            steps[position].last_uses.append(name)


def _run_steps(steps, threads):
    """Queue divergent threads by instruction position, and run the earliest first so that they reconverge."""
    ready = {0: np.ones(threads.count, bool)}
    blocked = {}  # at a barrier or a collective, for the rest of their program or warp
    while ready:
        position = min(ready)
        if position == len(steps):
            del ready[position]
        else:
            _run_until_branch(steps, threads, position, ready, blocked)
    if blocked:
        position, mask = min(blocked.items())
        threads.instruction = steps[position].instruction
        raise PtxFault(Fault.DIVERGENT, f"some threads of program {threads.program[mask][0]} never arrive")


def _run_until_branch(steps, threads, start, ready, blocked):
    arrived = np.zeros(threads.count, bool)
    for position in range(start, len(steps)):
        instruction, run, sync_thread_count, destination, last_uses = steps[position]
        threads.instruction = instruction
        if position in ready or position in blocked:
            arrived = arrived | ready.pop(position, False) | blocked.pop(position, False)
            mask = None if arrived.all() else arrived
        if sync_thread_count and mask is not None:
            complete = arrived.reshape(-1, sync_thread_count).all(1).repeat(sync_thread_count)
            _enqueue_threads(blocked, position, arrived & ~complete)
            arrived = mask = complete
            if not arrived.any():
                return
        threads.active = mask
        if instruction.guard:
            active = arrived & threads.read(instruction.guard, "pred")
            threads.active = None if active.all() else active
            if sync_thread_count and (active != active[::sync_thread_count].repeat(sync_thread_count)).any():
                raise PtxFault(Fault.DIVERGENT, "its guard differs between threads")
        if run is None:
            jumping = arrived if threads.active is None else threads.active
            _enqueue_threads(ready, destination, jumping)
            _enqueue_threads(ready, position + 1, arrived & ~jumping)
            return
        run(threads, *instruction.operands)
        if last_uses and not blocked:  # threads in `ready` are all ahead
            threads.free_registers(last_uses)


def _enqueue_threads(queue, position, mask):
    if mask.any():
        queue[position] = queue.get(position, False) | mask
