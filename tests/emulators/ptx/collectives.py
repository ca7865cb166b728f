"""Instructions that a whole warp or a whole program executes together."""

import numpy as np

from tests.emulators.ptx.decoding import register_opcode, require_supported
from tests.emulators.ptx.formats import unpack
from tests.emulators.ptx.threads import WARP_SIZE
from tests.emulators.ptx.transfers import read_addresses, scatter_to_active

_REDUCTIONS = {"add": np.add, "min": np.minimum, "max": np.maximum}

# From the PTX ISA's "Matrix Fragments" sections. A lane is 4 * group + member, and holds elements i = 0, 1, ...
# For each K and type: the (row, k) of A's element i, and the (column, k) of B's.
_BYTE_FRAGMENTS = (
    lambda group, member, i: (group + 8 * ~((i < 4) | (i >= 8) & (i < 12)), 4 * member + (i & 3) + 16 * (i >= 8)),
    lambda group, member, i: (group, 4 * member + (i & 3) + 16 * (i >= 4)),
)
_NIBBLE_FRAGMENTS = (
    lambda group, member, i: (group + 8 * ~((i < 8) | (i >= 16) & (i < 24)), 8 * member + (i & 7) + 32 * (i >= 16)),
    lambda group, member, i: (group, 8 * member + (i & 7) + 32 * (i >= 8)),
)
_HALF_FRAGMENTS = (
    lambda group, member, i: (group + 8 * ~((i < 2) | (i >= 4) & (i < 6)), 2 * member + (i & 1) + 8 * (i >= 4)),
    lambda group, member, i: (group, 2 * member + (i & 1) + 8 * (i >= 2)),
)
_TF32_FRAGMENTS = (
    lambda group, member, i: (group + 8 * (i & 1), member + 4 * (i >= 2)),
    lambda group, member, i: (group, member + 4 * i),
)
_FRAGMENTS_BY_K = {64: _NIBBLE_FRAGMENTS, 32: _BYTE_FRAGMENTS, 16: _HALF_FRAGMENTS, 8: _TF32_FRAGMENTS}


def _require_whole_warps(threads, members):
    require_supported(
        (threads.select_active(threads.read(members, "s32")) == -1).all(), "a member mask of part of a warp"
    )


@register_opcode(r"bar\.sync|barrier\.sync(?:\.aligned)?", sync_scope="program")
def synchronize_program():
    def run(threads, number):
        require_supported(number == "0", "a named barrier")
        programs = threads.program - threads.program[0]
        threads.shared_memory.synchronize(np.bincount(threads.select_active(programs), minlength=programs[-1] + 1) > 0)

    return run


@register_opcode(r"bar\.warp\.sync", sync_scope="warp")
def synchronize_warp():
    return _require_whole_warps  # lanes run in lockstep here


@register_opcode(r"shfl\.sync\.(?P<mode>up|down|bfly|idx)\.b32", sync_scope="warp")
def shuffle(mode):
    def run(threads, target, a, b, control, members):
        _require_whole_warps(threads, members)
        lane, b, control = threads.lane, threads.read(b, "s32") & 31, threads.read(control, "s32")
        segment = control >> 8 & 31
        limit = lane & segment | control & 31 & ~segment
        match mode:
            case "up":
                source = lane - b
            case "down":
                source = lane + b
            case "bfly":
                source = lane ^ b
            case "idx":
                source = lane & segment | b & ~segment
        source = np.where(source >= limit if mode == "up" else source <= limit, source, lane)
        threads.write(target, threads.read(a, "b32")[threads.indices - lane + source])

    return run


@register_opcode(r"redux\.sync\.(?P<name>add|min|max)\.(?P<type>[us]32)", sync_scope="warp")
def reduce(name, type):
    def run(threads, target, a, members):
        _require_whole_warps(threads, members)
        values = threads.read(a, type).reshape(-1, WARP_SIZE)
        threads.write(target, _REDUCTIONS[name].reduce(values, 1, values.dtype).repeat(WARP_SIZE))

    return run


@register_opcode(r"vote\.sync\.ballot\.b32", sync_scope="warp")
def ballot():
    def run(threads, target, condition, members):
        _require_whole_warps(threads, members)
        votes = np.packbits(threads.read(condition, "pred"), bitorder="little")
        threads.write(target, votes.view(np.uint32).repeat(WARP_SIZE))

    return run


@register_opcode(
    r"ldmatrix\.sync\.aligned\.m8n8\.x(?P<count>[124])(?P<transposed>\.trans)?\.shared(?:::cta)?\.b16",
    sync_scope="warp",
)
def load_matrices(count, transposed):
    count = int(count)

    def run(threads, targets, address):
        require_supported(len(targets) == count, "a vector of the wrong length")
        address_lanes = threads.lane < 8 * count  # each of these lanes names one row
        address_lanes = np.flatnonzero(address_lanes if threads.active is None else address_lanes & threads.active)
        rows = threads.shared_memory.load(read_addresses(threads, address, "shared")[address_lanes], 16, address_lanes)
        matrices = rows.view(np.uint16).reshape(-1, count, 8, 8)
        if transposed:
            matrices = matrices.swapaxes(2, 3)
        for i, target in enumerate(targets):
            pairs = np.ascontiguousarray(matrices[:, i]).view(np.uint32).reshape(-1)
            threads.write(target, scatter_to_active(threads, pairs))

    return run


class _Fragment:
    """Assembles one operand of an MMA, as [warps, rows, mma_k], from the registers that hold it."""

    def __init__(self, layout, rows, mma_k, type):
        self._rows, self._type = rows, type
        self._registers, per_register = rows // 4, mma_k // 8
        register, lane, element = np.indices((self._registers, WARP_SIZE, per_register))
        row, k = layout(lane >> 2, lane % 4, register * per_register + element)
        flat_indices = (row * mma_k + k).reshape(-1, per_register)
        self._order = np.argsort(flat_indices[:, 0])
        assert (flat_indices[self._order].reshape(-1) == np.arange(rows * mma_k)).all(), "whole registers can be moved"

    def read(self, threads, registers):
        require_supported(len(registers) == self._registers, "a vector of the wrong length")
        words = np.concatenate([threads.read(register, "b32").reshape(-1, WARP_SIZE) for register in registers], 1)
        numbers = unpack(words.take(self._order, 1), self._type)
        return numbers.astype(np.float32, copy=False).reshape(len(words), self._rows, -1)


_MMA = r"mma\.sync\.aligned\.m16n8k"
_SATURATING = r"\.row\.col(?P<saturating>\.satfinite)?"


@register_opcode(
    rf"{_MMA}(?P<mma_k>64){_SATURATING}\.(?P<type>s32)\.(?P<a>[us]4)\.(?P<b>[us]4)\.s32", sync_scope="warp"
)
@register_opcode(
    rf"{_MMA}(?P<mma_k>32){_SATURATING}\.(?P<type>s32)\.(?P<a>[us]8)\.(?P<b>[us]8)\.s32", sync_scope="warp"
)
@register_opcode(rf"{_MMA}(?P<mma_k>16)\.row\.col\.(?P<type>f32)\.(?P<a>b?f16)\.(?P<b>(?P=a))\.f32", sync_scope="warp")
@register_opcode(rf"{_MMA}(?P<mma_k>8)\.row\.col\.(?P<type>f32)\.(?P<a>tf32)\.(?P<b>tf32)\.f32", sync_scope="warp")
def multiply_matrices(mma_k, type, a, b, saturating=None):
    a_layout, b_layout = _FRAGMENTS_BY_K[int(mma_k)]
    left, right = _Fragment(a_layout, 16, int(mma_k), a), _Fragment(b_layout, 8, int(mma_k), b)

    def run(threads, targets, a, b, addends):
        require_supported(len(targets) == len(addends) == 4, "a vector of the wrong length")
        product = left.read(threads, a) @ right.read(threads, b).swapaxes(1, 2)  # integers stay exact: below 2**22
        # Element i of a lane is at row group + 8 * (i >> 1) and column 2 * member + (i & 1).
        product = product.reshape(-1, 2, WARP_SIZE, 2).transpose(1, 3, 0, 2)
        addends = np.array([threads.read(addend, type) for addend in addends])
        sums = product.astype(addends.dtype, order="C").reshape(4, -1)
        if saturating and max(-int(addends.min()), addends.max()) > 2**30:
            sums = (sums.astype(np.int64) + addends).clip(-(2**31), 2**31 - 1).astype(np.int32)
        else:
            sums += addends
        for target, values in zip(targets, sums, strict=True):
            threads.write(target, values)

    return run
