"""Instructions that move data: between registers, and to and from memory."""

import numpy as np

from tests.emulators.ptx.decoding import register_opcode, require_supported
from tests.emulators.ptx.formats import DTYPES
from tests.emulators.ptx.threads import PARAMETER_SPACING

_TYPE = r"(?P<type>[bus](?:8|16|32|64)|f32|f64)"
_SPACE = r"(?P<space>global|shared)(?:::cta)?"
_VECTOR = r"(?:\.v(?P<length>[24]))?"
_CACHE_HINTS = r"(?:\.(?:ca|cg|cs|wb|wt|nc|L1::evict_(?:first|last|normal)|L1::no_allocate|L2::(?:64|128|256)B))*"
_ATOMICS = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def read_addresses(threads, address, space):
    """Return the address of every thread, active or not."""
    if space == "global":
        return threads.read(address.base, "s64") + address.offset
    return (threads.read(address.base, "u32") + address.offset % 2**32).astype(np.int64)


def scatter_to_active(threads, rows):
    """Expand one row per active thread to one row per thread, with zeros for inactive threads."""
    if threads.active is None:
        return rows
    all_rows = np.zeros((threads.count, *rows.shape[1:]), rows.dtype)
    all_rows[threads.active] = rows
    return all_rows


def _get_vector_elements(operand, length):
    elements = operand if isinstance(operand, list) else [operand]
    require_supported(len(elements) == int(length or 1), "a vector of the wrong length")
    return elements


def _pack_elements(threads, elements, type):
    """Return the concatenated `elements` as uint8 [threads, bytes]."""
    joined = np.empty((threads.count, len(elements)), DTYPES[type])
    for i, element in enumerate(elements):
        joined[:, i] = threads.read_or_poison(element, type)
    return joined.view(np.uint8)


def _unpack_elements(threads, registers, rows, type):
    for register, column in zip(registers, rows.view(DTYPES[type]).T, strict=True):
        threads.write(register, column.copy())


@register_opcode(r"mov\.(?P<type>pred|[bus](?:16|32|64)|f32|f64)")
def move(type):
    def get_element_type(vector):
        return f"b{8 * DTYPES[type].itemsize // len(vector)}"

    def run(threads, target, source):
        if isinstance(source, list):
            threads.write(
                target, _pack_elements(threads, source, get_element_type(source)).view(DTYPES[type]).reshape(-1)
            )
        elif isinstance(target, list):
            _unpack_elements(threads, target, threads.read(source, type)[:, None], get_element_type(target))
        else:
            threads.write(target, threads.read_or_poison(source, type))

    return run


@register_opcode(r"ld\.param\.(?P<type>[bus](?:8|16|32|64))")
def load_parameter(type):
    def run(threads, target, address):
        require_supported(address.offset == 0, "a load from within a parameter")
        if address.base in threads.parameters:
            threads.write(target, threads.read(str(threads.parameters[address.base]), type))
            return
        indices, remainders = np.divmod(threads.read(address.base, "u64"), PARAMETER_SPACING)
        require_supported(
            not remainders.any() and indices.max() < len(threads.parameters), "a load of anything but a parameter"
        )
        threads.write(target, np.array(list(threads.parameters.values()), np.uint64)[indices].astype(DTYPES[type]))

    return run


@register_opcode(rf"ld\.{_SPACE}{_CACHE_HINTS}{_VECTOR}\.{_TYPE}")
def load(space, length, type):
    size = int(length or 1) * DTYPES[type].itemsize

    def run(threads, target, address):
        sources = threads.select_active(read_addresses(threads, address, space))
        if space == "global":
            data = threads.global_memory.load(
                sources, size, threads.select_active(threads.program), threads.instruction
            )
        else:
            data = threads.shared_memory.load(sources, size, threads.select_active(threads.indices))
        _unpack_elements(threads, _get_vector_elements(target, length), scatter_to_active(threads, data), type)

    return run


@register_opcode(rf"st\.{_SPACE}{_CACHE_HINTS}{_VECTOR}\.{_TYPE}")
def store(space, length, type):
    def run(threads, address, source):
        targets = threads.select_active(read_addresses(threads, address, space))
        elements = _get_vector_elements(source, length)
        data = threads.select_active(np.stack([threads.read(element, type) for element in elements], 1).view(np.uint8))
        if space == "global":
            threads.global_memory.store(targets, data, threads.select_active(threads.program))
        else:
            threads.shared_memory.store(targets, data, threads.select_active(threads.indices))

    return run


# Any ordering and scope is accepted. None is assumed to order other accesses, which can only report more races.
_ORDERING = r"(?:\.(?:relaxed|acquire|release|acq_rel|gpu|sys))*"


@register_opcode(rf"atom{_ORDERING}\.{_SPACE}{_ORDERING}\.(?P<name>{'|'.join(_ATOMICS)})\.(?P<type>[bus](?:32|64)|f32)")
def fetch_and_update(space, name, type):
    def run(threads, target, address, source):
        targets = threads.select_active(read_addresses(threads, address, space))
        values = threads.select_active(threads.read(*_get_vector_elements(source, 1), type))
        if space == "global":
            memory, owner_ids = threads.global_memory, threads.program
        else:
            memory, owner_ids = threads.shared_memory, threads.indices
        previous_values = memory.update_atomically(targets, _ATOMICS[name], values, threads.select_active(owner_ids))
        if target is not None:
            threads.write(*_get_vector_elements(target, 1), scatter_to_active(threads, previous_values))

    return run


@register_opcode(rf"red{_ORDERING}\.{_SPACE}{_ORDERING}\.(?P<name>{'|'.join(_ATOMICS)})\.(?P<type>[bus](?:32|64)|f32)")
def reduce_atomically(space, name, type):
    """`red` is `atom` without a destination register."""
    run_atomic = fetch_and_update(space, name, type)
    return lambda threads, *operands: run_atomic(threads, None, *operands)


@register_opcode(r"prefetch\.global\.L[12](?:::evict_(?:last|normal))?")
def prefetch():
    def run(threads, address):
        threads.global_memory.locate(threads.select_active(read_addresses(threads, address, "global")), 1)

    return run


@register_opcode(r"cp\.async\.c[ag]\.shared(?:::cta)?\.global(?:\.L2::(?:64|128|256)B)?")
def start_copy():
    def run(threads, target, source, size, source_size=None):
        counts = threads.select_active(threads.read(source_size or size, "u32"))
        size, present = int(size, 0), counts != 0
        require_supported(size in (4, 8, 16) and (counts[present] == size).all(), "a copy of part of a slot")
        sources = threads.select_active(read_addresses(threads, source, "global"))[present]
        programs = threads.select_active(threads.program)[present]
        data = threads.global_memory.load(sources, size, programs, threads.instruction)
        if len(data) < len(present):
            data, loaded = np.zeros((len(present), size), np.uint8), data
            data[present] = loaded
        targets = threads.select_active(read_addresses(threads, target, "shared"))
        threads.shared_memory.start_copy(targets, data, threads.select_active(threads.indices))

    return run


@register_opcode(r"cp\.async\.commit_group")
def commit_copies():
    return lambda threads: threads.shared_memory.commit_copies(threads.select_active(threads.indices))


@register_opcode(r"cp\.async\.wait_group")
def wait_for_copies():
    return lambda threads, left: threads.shared_memory.wait_for_copies(
        threads.select_active(threads.indices), int(left, 0)
    )
