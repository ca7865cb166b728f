"""Hand-written PTX: each fault with its corrected version, and the complex instructions compared with numpy."""

import numpy as np
import pytest

from tests.emulators.ptx import Fault, PtxFault, execute

# A thread has a word at %own in the array %data, and one at %slot in shared memory. %other is the other warp's slot.
_MODULE = """
.extern .shared .align 16 .b8 global_smem[];
.visible .entry kernel(.param .u64 .ptr .global .align 1 data, .param .u32 number)
.reqntid {threads}
{{
    .reg .pred %p, %first_warp;
    .reg .b32 %thread, %slot, %other, %r<16>;
    .reg .b64 %data, %own, %address;
    ld.param.b64 %data, [data];
    mov.u32 %thread, %tid.x;
    shl.b32 %slot, %thread, 2;
    xor.b32 %other, %slot, 128;
    mad.wide.u32 %own, %thread, 4, %data;
    setp.lt.u32 %first_warp, %thread, 32;
    {body}
    ret;
}}
"""
GROUP, MEMBER = np.divmod(np.arange(32), 4)


def launch(body, data=None, threads=64, programs=1, shared_bytes=256):
    data = np.arange(1, 65, dtype=np.int32) if data is None else data
    ptx = _MODULE.format(body=body, threads=threads)
    execute(ptx, [data.ctypes.data, 0], programs, shared_bytes, [(data.ctypes.data, data.nbytes)])
    return data


def compute(body, *inputs, outputs=1):
    """One warp starts with its inputs in %r0 onwards. Returns %r12 onwards, as [outputs, 32] int32."""
    rows = [np.resize(np.ascontiguousarray(words).view(np.int32), 32) for words in inputs]
    loads = "".join(f"ld.global.b32 %r{i}, [%own+{128 * i}];" for i in range(len(rows)))
    stores = "".join(f"st.global.b32 [%own+{128 * i}], %r{12 + i};" for i in range(outputs))
    data = np.array(rows + [np.zeros(32, np.int32)] * outputs)
    return launch(loads + body + stores, data, threads=32, shared_bytes=512)[:outputs]


def catch_fault(function, *arguments, **keywords):
    with pytest.raises(PtxFault) as caught:
        function(*arguments, **keywords)
    return caught.value


WRITE, READ_OTHER, BARRIER = "st.shared.b32 [%slot], %thread;", "ld.shared.b32 %r0, [%other];", "bar.sync 0;"
COPY, COMMIT = "cp.async.ca.shared.global [%slot], [%own], 4;", "cp.async.commit_group;"
WAIT, READ_OWN = "cp.async.wait_group 0;", "ld.shared.b32 %r0, [%slot];"
COUNT = "atom.shared.add.u32 %r0, [global_smem], 1;"

# Each case has the expected fault, a body template, a faulty substitution and a valid one.
FAULTS = {
    "past the end": (Fault.OUT_OF_BOUNDS, "ld.global.b32 %r0, [%own+{}];", "4", "0"),
    "before the start": (Fault.OUT_OF_BOUNDS, "st.global.b8 [%own+{}], 0;", "-1", "3"),
    "unmasked": (Fault.OUT_OF_BOUNDS, "{} st.global.b32 [%own+128], 0;", "", "@%first_warp"),
    "prefetch": (Fault.OUT_OF_BOUNDS, "prefetch.global.L2 [%data+{}];", "256", "255"),
    "copy": (Fault.OUT_OF_BOUNDS, "cp.async.ca.shared.global [%slot], [%own+4], 4, {};", "4", "0"),
    "shared end": (Fault.OUT_OF_BOUNDS, "st.shared.b32 [%slot+{}], 0;", "4", "0"),
    "shared start": (Fault.OUT_OF_BOUNDS, "st.shared.b32 [%slot+{}], 0;", "-4", "0"),
    "global vector": (Fault.MISALIGNED, "ld.global.v2.b32 {{%r0, %r1}}, [%data+{}];", "4", "8"),
    "shared word": (Fault.MISALIGNED, "st.shared.b32 [global_smem+{}], 0;", "2", "4"),
    "half written": (Fault.UNWRITTEN_SHARED, "st.shared.{} [%slot], 0;" + READ_OWN, "b16", "b32"),
    "no wait": (Fault.COPY_IN_FLIGHT, COPY + COMMIT + "{}" + BARRIER + READ_OWN, "", WAIT),
    "no commit": (Fault.COPY_IN_FLIGHT, COPY + "{}" + WAIT + READ_OWN, "", COMMIT),
    "short wait": (Fault.COPY_IN_FLIGHT, COPY + 2 * COMMIT + "cp.async.wait_group {};" + READ_OWN, "2", "1"),
    "store on a copy": (Fault.COPY_IN_FLIGHT, COPY + COMMIT + "{}" + WRITE, "", WAIT),
    "early barrier": (Fault.READ_AFTER_WRITE, COPY + COMMIT + "{}" + READ_OTHER, BARRIER + WAIT, WAIT + BARRIER),
    "warp barrier": (Fault.READ_AFTER_WRITE, WRITE + "{}" + READ_OTHER, "bar.warp.sync -1;", BARRIER),
    "early total": (Fault.READ_AFTER_WRITE, WRITE + BARRIER + COUNT + "{}" + READ_OTHER, "", BARRIER),
    "early reuse": (Fault.WRITE_AFTER_READ, WRITE + BARRIER + READ_OTHER + "{}" + COPY, "", BARRIER),
    "reuse of a broadcast": (
        Fault.WRITE_AFTER_READ,
        WRITE + BARRIER + "ld.shared.b32 %r0, [global_smem]; {} @!%first_warp st.shared.b32 [global_smem], 7;",
        "",
        BARRIER,
    ),
    "two stores": (Fault.WRITE_AFTER_WRITE, WRITE + "{} st.shared.b32 [%other], %thread;", "", BARRIER),
    "one store": (Fault.WRITE_AFTER_WRITE, "and.b32 %r0, %slot, 127; st.shared.b32 [%r0], {};", "%thread", "%r0"),
    "guarded barrier": (Fault.DIVERGENT, "{}" + BARRIER, "@%first_warp ", ""),
    "skipped barrier": (Fault.DIVERGENT, "@%first_warp bra end; {}", BARRIER + "end:", "end:" + BARRIER),
    "half a shuffle": (
        Fault.DIVERGENT,
        "setp.lt.u32 %p, %thread, {}; @%p ret; shfl.sync.bfly.b32 %r0, %thread, 1, 31, -1;",
        "16",
        "32",
    ),
    "register": (Fault.UNWRITTEN_REGISTER, "add.s32 %r0, {}, 1;", "%r1", "%thread"),
    "opcode": (Fault.UNSUPPORTED, "{}.b32 %r0, %thread;", "brev", "not"),
    "modifier": (Fault.UNSUPPORTED, "add.{}.f32 %r0, %thread, %thread;", "rz", "rn"),
    "operand": (Fault.UNSUPPORTED, "setp.eq.u32 %p, %thread, 0{};", ", %first_warp", ""),
    "special register": (Fault.UNSUPPORTED, "mov.u32 %r0, {};", "%clock", "%laneid"),
    "directive": (Fault.UNSUPPORTED, ".{} .b32 spill;", "local", "reg"),
}


@pytest.mark.parametrize(("kind", "body", "faulty", "valid"), FAULTS.values(), ids=FAULTS)
def test_faulty_ptx_raises_and_corrected_ptx_runs(kind, body, faulty, valid):
    assert catch_fault(launch, body.format(faulty)).kind == kind
    launch(body.format(valid))


@pytest.mark.parametrize("last", [1, 200], ids=["one batch", "two batches"])
@pytest.mark.parametrize(
    ("racing", "harmless"),
    [
        ("st.global.b32 [%own], %r0;", "st.global.b32 [%own], 7;"),
        ("@%p st.global.b32 [%own], 7; @!%p st.global.b8 [%own], 8;", "@!%p st.global.b8 [%own], 8;"),
        ("@%p ld.global.b32 %r1, [%own]; @!%p st.global.b32 [%own], 7;", "ld.global.b32 %r1, [%own];"),
        ("st.global.b32 [%own], 7; @%p ld.global.b32 %r1, [%own];", "atom.global.add.u32 %r1, [%own], %r0;"),
    ],
)
def test_races_between_programs_are_detected(racing, harmless, last):
    first_and_last = f"mov.u32 %r0, %ctaid.x; rem.u32 %r1, %r0, {last}; setp.ne.u32 %p, %r1, 0; @%p ret;"
    start = first_and_last + "setp.ne.u32 %p, %r0, 0;"
    assert catch_fault(launch, start + racing, programs=last + 1).kind == Fault.GLOBAL_RACE
    launch(start + harmless, programs=last + 1)


def test_fault_message_names_kind_and_instruction():
    message = str(catch_fault(launch, "ld.global.b32 \t%r0, [%own+4];"))
    assert "out-of-bounds" in message and "`ld.global.b32 %r0, [%own+4]`" in message


def test_access_must_lie_within_one_allocation():
    data = np.zeros(64, np.int32)
    halves = [(data.ctypes.data + 132, 124), (data.ctypes.data, 132)]

    def run(body):
        execute(_MODULE.format(body=body, threads=64), [data.ctypes.data, 0], 1, 0, halves)

    run("st.global.b32 [%own], %thread;")
    assert (data == np.arange(64)).all()
    assert catch_fault(run, "ld.global.b64 %address, [%data+128];").kind == Fault.OUT_OF_BOUNDS


@pytest.mark.parametrize("parameters", [[0], [0, 0, 0], [0, 2**32], [0, -(2**31) - 1], [0, 1.0]])
def test_parameters_must_fit(parameters):
    assert catch_fault(execute, _MODULE.format(body="", threads=32), parameters, 1, 0, []).kind == Fault.PARAMETERS


def test_threads_reconverge_after_loops_and_branches():
    body = """
        mov.b32 %r0, 0;
        again: add.s32 %r0, %r0, 3; setp.le.u32 %p, %r0, %thread; @%p bra again;
        @%first_warp bra distant;
        back: st.shared.b32 [%slot], %r0; bar.sync 0; ld.shared.b32 %r1, [%other]; st.global.b32 [%own], %r1; ret;
        distant: neg.s32 %r0, %r0; bra.uni back;
    """
    thread = np.arange(64) ^ 32
    assert (launch(body) == (thread // 3 + 1) * np.where(thread < 32, -3, 3)).all()


def test_nested_scopes_shadow_registers():
    body = "{ .reg .b32 x, %r0; mov.b32 x, %tid.x; mov.b32 %r0, 9; { .reg .b32 x; mov.b32 x, 5; } mov.b32 %r12, x; }"
    assert (compute(body + "add.s32 %r12, %r12, %r0;", np.int32([100])) == np.arange(100, 132)).all()


def test_atomics_are_serialized():
    body = "atom.global.add.u32 %r0, [%data], 2; shl.b32 %r0, %r0, 1; cvt.u64.u32 %address, %r0;"
    body += "add.s64 %address, %address, %data; st.global.b32 [%address+4], 1;"
    assert launch(body, np.zeros(129, np.int32), programs=2).tolist() == [256] + [1] * 128


def _pack_words(matrix, type):
    """Each row as 32-bit words, with its first element in the lowest bits."""
    if type in ("s4", "u4"):
        matrix = (matrix[:, 0::2] & 15 | matrix[:, 1::2] << 4).astype(np.uint8)
    elif type == "bf16":
        matrix = (matrix.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    else:
        matrix = matrix.astype({"s8": np.int8, "u8": np.uint8, "f16": np.float16, "tf32": np.float32}[type])
    return matrix.view(np.int32)


def _multiply(opcode, a, b, c):
    a_type, b_type = opcode.split(".")[-3:-1]
    a, b = _pack_words(a, a_type), _pack_words(b, b_type)
    corners = [(GROUP + 8 * (i // 2), 2 * MEMBER + i % 2) for i in range(4)]
    registers = [a[GROUP, MEMBER], a[GROUP + 8, MEMBER], a[GROUP, MEMBER + 4], a[GROUP + 8, MEMBER + 4]]
    registers += [b[GROUP, MEMBER], b[GROUP, MEMBER + 4], *(c[corner] for corner in corners)]
    operands = "{%r12, %r13, %r14, %r15}, {%r0, %r1, %r2, %r3}, {%r4, %r5}, {%r6, %r7, %r8, %r9}"
    result = np.empty_like(c)
    fragments = compute(f"mma.sync.aligned.{opcode} {operands};", *registers, outputs=4)
    for corner, fragment in zip(corners, fragments, strict=True):
        result[corner] = fragment.view(c.dtype)
    return result


@pytest.mark.parametrize(
    ("depth", "types", "a_range", "b_range"),
    [
        (64, "satfinite.s32.s4.s4.s32", (-8, 8), (-8, 8)),
        (64, "s32.u4.s4.s32", (0, 16), (-8, 8)),
        (32, "satfinite.s32.s8.s8.s32", (-128, 128), (-128, 128)),
        (32, "s32.s8.u8.s32", (-128, 128), (0, 256)),
        (16, "f32.f16.f16.f32", (-99, 99), (-99, 99)),
        (16, "f32.bf16.bf16.f32", (-99, 99), (-99, 99)),
        (8, "f32.tf32.tf32.f32", (-99, 99), (-99, 99)),
    ],
)
def test_mma(depth, types, a_range, b_range):
    random = np.random.default_rng(0)
    a, b = random.integers(*a_range, (16, depth)), random.integers(*b_range, (8, depth))
    c = random.integers(-999, 999, (16, 8)).astype(np.int32 if "s32" in types else np.float32)
    assert (_multiply(f"m16n8k{depth}.row.col.{types}", a, b, c) == a @ b.T + c).all()


@pytest.mark.parametrize(("modifier", "expected"), [(".satfinite", 2**31 - 1), ("", -(2**31) + 30)])
def test_mma_overflow(modifier, expected):
    a, c = np.ones((16, 32), int), np.full((16, 8), 2**31 - 2, np.int32)
    assert (_multiply(f"m16n8k32.row.col{modifier}.s32.s8.s8.s32", a, a[:8], c) == expected).all()


@pytest.mark.parametrize("transposed", ["", ".trans"])
@pytest.mark.parametrize("count", [1, 2, 4])
def test_ldmatrix(count, transposed):
    rows, order = np.arange(256, dtype=np.int16).reshape(32, 8), np.random.default_rng(0).permutation(32)
    pointers = np.where(np.arange(32) < 8 * count, 16 * order, -1).astype(np.int32)  # the rest must be ignored
    targets = ", ".join(f"%r{12 + i}" for i in range(count))
    body = "shl.b32 %r5, %thread, 4; st.shared.v4.b32 [%r5], {%r0, %r1, %r2, %r3};"
    body += f"ldmatrix.sync.aligned.m8n8.x{count}{transposed}.shared.b16 {{{targets}}}, [%r4];"
    fragments = compute(body, *rows.view(np.int32).T, pointers, outputs=count)
    for fragment, matrix in zip(fragments, rows[order].reshape(4, 8, 8), strict=False):
        assert (fragment.view(np.int16).reshape(8, 8) == (matrix.T if transposed else matrix)).all()


@pytest.mark.parametrize(("type", "low", "high"), [("s8", -128, 127), ("u8", 0, 255), ("s4", -8, 7), ("u4", 0, 15)])
def test_cvt_pack(type, low, high):
    count = 32 // int(type[1])
    values = np.random.default_rng(0).integers(low - high, 2 * high, (32, count), np.int32)
    body = "mov.b32 %r12, -1;"
    for i in reversed(range(0, count, 2)):
        body += f"cvt.pack.sat.{type}.s32.b32 %r12, %r{i + 1}, %r{i}, %r12;"
    assert (compute(body, *values.T) == _pack_words(values.clip(low, high), type).T).all()


def test_cvt_rni_saturates():
    values = np.float32([0.5, 1.5, -2.5, 2.6, 3e9, -np.inf, np.nan, 2**31])
    (whole,) = compute("cvt.rni.s32.f32 %r12, %r0;", values)
    assert whole[:8].tolist() == [0, 2, -2, 3, 2**31 - 1, -(2**31), 0, 2**31 - 1]


def test_fma_rounds_once():
    # Each sum is 2**-70 short of a tie, so rounding through a double would go on to the even neighbour.
    a, b = np.float32([1 + 2**-23]), np.float32([2**-24 - 2**-47, 2**-47 - 2**-24])
    c = np.float32([1 + 2**-23])
    assert (compute("fma.rn.f32 %r12, %r0, %r1, %r2;", a, b, c).view(np.float32) == c).all()


def test_half_pairs():
    a, b, c = np.random.default_rng(0).normal(size=(3, 64)).astype(np.float16)
    body = "fma.rn.f16x2 %r12, %r0, %r1, %r2; sub.f16x2 %r13, %r0, %r1; max.f16x2 %r14, %r0, %r1;"
    expected = [(a.astype(float) * b + c).astype(np.float16), a - b, np.maximum(a, b)]
    assert (compute(body, a, b, c, outputs=3).view(np.float16) == expected).all()


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        ("dp4a.s32.u32 %r12, 0x01FF0280, 0xFF020304, 1000", 1000 + 255 - 2 + 6 - 512),
        ("lop3.b32 %r12, 0xF0F0, 0xCCCC, 0xAAAA, 0x6A", 0xF0F0 & 0xCCCC ^ 0xAAAA),
        ("prmt.b32 %r12, 0x33221180, 0x77665544, 0x7852", 0x77FF5522),
        ("bfe.s32 %r12, 0xA50, 8, 4", -6),
        ("bfi.b32 %r12, 0xFA, 0x1234, 4, 4", 0x12A4),
        ("shr.s32 %r12, -8, 40", -1),
        ("shl.b32 %r12, 1, 32", 0),
        ("div.s32 %r12, -7, 2", -3),
        ("mul.hi.s32 %r12, -3, 0x40000000", -1),
        ("cvt.s32.s8 %r12, 0x180", -128),
        ("cvt.rn.f16x2.f32 %r12, 1.0, -2.0", 0x3C00C000),
        ("cvt.rn.bf16x2.f32 %r12, 0f3F808000, 0f3F818000", 0x3F803F82),
        ("max.f32 %r12, 0f7FC00000, 1.0", 0x3F800000),
        ("mul.f32 %r12, 0f7F800000, 0.0", 0x7FFFFFFF),
        ("mul.ftz.f32 %r12, 0f00800000, 0.5", 0),
    ],
)
def test_instruction_gives_expected_bits(instruction, expected):
    assert (compute(f"{instruction};") == expected).all()
