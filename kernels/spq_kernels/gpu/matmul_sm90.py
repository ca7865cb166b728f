"""The warp-specialized int8 matmul for Hopper. It uses Gluon, because `tl.dot` waits for int8 MMAs at every K step.

One persistent program per multiprocessor loops over tiles. Two producer warps fill shared-memory ring buffers by
TMA, one with x and one with the weights, and run ahead into the next tile. Two consumer warp groups alternate on
the tensor cores (ping-pong), so that one's epilogue overlaps the other's MMAs. A wide tile, which needs less L2
bandwidth, has one consumer with twice the warps instead. Results are stored through shared memory, also by TMA.

`k_step` counts the K steps within a tile, and `k_index` counts them across all of a program's tiles. A step uses slot
`k_index % slots` of a ring buffer, and phase `k_index // slots` of that slot's barriers.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from spq_kernels.compatibility import get_gluon_builtins
from spq_kernels.gpu.epilogues import evaluate_inverse_output_scale
from spq_kernels.gpu.primitives import is_present, load_columns, wait_for_previous_grid
from spq_kernels.gpu.tile_layout import TileCoordinates, evaluate_tile_scale, get_tile_coordinates, scale_accumulators

# Registers per thread. Each of the three warp groups starts with 168, and the producers' group releases its surplus.
CONSUMER_REGISTERS, PRODUCER_REGISTERS = gl.constexpr(240), gl.constexpr(24)
_CONSUMER_0, _CONSUMER_1 = gl.constexpr(0), gl.constexpr(1)

_sync_warps, _tma_load, _tma_store, _, _reinterpret = get_gluon_builtins()


class TensorMaps(NamedTuple):
    """The TMA descriptors. Each box is one subtile."""

    x: Any
    weight: Any
    outputs: Any  # one per section
    channel_major: bool  # whether the last output is stored transposed
    residual: Any  # None if there is no residual


class EpilogueOperands(NamedTuple):
    """The operands that the epilogue reads from global memory, without TMA."""

    scale: Any  # the scale of x
    weight: Any
    output: Any


class _TileSchedule(NamedTuple):
    """The tiles of one program: tile i has the index `first_index + i * stride`."""

    num_tiles: Any
    first_index: Any
    stride: Any
    row_count: Any  # M of the whole matmul
    num_k_steps: Any  # K steps per tile


class _RingBuffer(NamedTuple):
    buffers: Any  # [slots * boxes per slot, box rows, block_k]
    full: Any  # [slots] barriers: TMA has filled the slot


class _Pipeline(NamedTuple):
    x: Any
    weight: Any  # with `tile.is_resident`, one slot per K step, filled once
    empty: Any  # [num_stages] barriers: the MMAs have finished reading this slot of both ring buffers
    mma_order: Any  # a barrier with one phase per tile: all of the tile's MMAs have been issued


class _OutputStaging(NamedTuple):
    buffers: Any  # [consumers * subtile_count, block_m, output columns per subtile]
    residual_arrived: Any  # [consumers] barriers: TMA has loaded the residual into the consumer's buffers


@gluon.jit
def _allocate_barriers(COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    """Allocate COUNT mbarriers. Their arrival count is 1, because Gluon elects one thread to arrive or to expect."""
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(barriers.index(i), count=1)
    return barriers


@gluon.jit
def _allocate_boxes(source: tma.tensor_descriptor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(source.dtype, [COUNT, source.block_shape[0], source.block_shape[1]], source.layout)


@gluon.jit
def _get_scheduled_tile(schedule: gl.tuple, i: gl.tensor, shape: gl.tuple, tile: gl.tuple) -> gl.tuple:
    """Return the coordinates of the program's i-th tile.

    With resident weights, the grid size is a multiple of the tile count along N, so a program's columns never change.
    """
    return get_tile_coordinates(schedule.first_index + i * schedule.stride, schedule.row_count, tile, shape)


@gluon.jit
def _load_slot(
    source: tma.tensor_descriptor, ring: gl.tuple, slot: gl.tensor, row: gl.tensor, k_step: gl.tensor
) -> None:
    """Start the TMA loads of one slot. Out-of-bounds elements arrive as zeros, and count toward the expected bytes."""
    SUBTILE_COUNT: gl.constexpr = ring.buffers.shape[0] // ring.full.shape[0]
    ROWS: gl.constexpr = source.block_shape[0]
    BLOCK_K: gl.constexpr = source.block_shape[1]
    full = ring.full.index(slot)
    mbarrier.expect(full, SUBTILE_COUNT * ROWS * BLOCK_K)
    for i in gl.static_range(SUBTILE_COUNT):
        _tma_load(source, [row + i * ROWS, k_step * BLOCK_K], full, ring.buffers.index(slot * SUBTILE_COUNT + i))


@gluon.jit
def _wait_for_empty_slot(pipeline: gl.tuple, k_index: gl.tensor) -> gl.tensor:
    """Wait until the slot of `k_index` is empty, and return it. On a new barrier, phase -1 counts as complete."""
    STAGES: gl.constexpr = pipeline.empty.shape[0]
    mbarrier.wait(pipeline.empty.index(k_index % STAGES), (k_index // STAGES + 1) & 1)
    return k_index % STAGES


@gluon.jit
def _produce_x(
    source: tma.tensor_descriptor,
    pipeline: gl.tuple,
    schedule: gl.tuple,
    shape: gl.tuple,
    tile: gl.tuple,
    DEPENDENT: gl.constexpr,
) -> None:
    wait_for_previous_grid(DEPENDENT)
    for i in range(schedule.num_tiles):
        row = _get_scheduled_tile(schedule, i, shape, tile).tile_m * tile.block_m
        for k_step in range(schedule.num_k_steps):
            _load_slot(
                source, pipeline.x, _wait_for_empty_slot(pipeline, i * schedule.num_k_steps + k_step), row, k_step
            )


@gluon.jit
def _produce_weights(
    source: tma.tensor_descriptor, pipeline: gl.tuple, schedule: gl.tuple, shape: gl.tuple, tile: gl.tuple
) -> None:
    """Load the weights. They do not depend on the previous kernel, so this does not call `wait_for_previous_grid`."""
    for i in range(1 if tile.is_resident else schedule.num_tiles):
        coords = _get_scheduled_tile(schedule, i, shape, tile)
        for k_step in range(schedule.num_k_steps):
            slot = k_step if tile.is_resident else _wait_for_empty_slot(pipeline, i * schedule.num_k_steps + k_step)
            _load_slot(source, pipeline.weight, slot, coords.section * shape.n + coords.column_offset, k_step)


@gluon.jit
def _wait_for_full_slot(ring: gl.tuple, k_index: gl.tensor) -> gl.tensor:
    SLOTS: gl.constexpr = ring.full.shape[0]
    mbarrier.wait(ring.full.index(k_index % SLOTS), k_index // SLOTS & 1)
    return k_index % SLOTS


@gluon.jit
def _wait_for_mmas(acc: gl.tuple, PENDING: gl.constexpr) -> gl.tuple:
    """Wait for all but the latest PENDING MMAs."""
    finished = hopper.warpgroup_mma_wait(PENDING, deps=acc)
    return (finished,) if len(acc) == 1 else finished


@gluon.jit
def _issue_mmas(pipeline: gl.tuple, acc: gl.tuple, k_index: gl.tensor, weight_k_index: gl.tensor) -> gl.tuple:
    """Issue the MMAs of `k_index`, and only then wait for the previous step's, to keep the tensor cores busy."""
    x = pipeline.x.buffers.index(_wait_for_full_slot(pipeline.x, k_index))
    slot, issued = _wait_for_full_slot(pipeline.weight, weight_k_index), ()
    for i in gl.static_range(len(acc)):
        weights = pipeline.weight.buffers.index(slot * len(acc) + i).permute((1, 0))
        issued += (hopper.warpgroup_mma(x, weights, acc[i], is_async=True),)
    return _wait_for_mmas(issued, len(acc))


@gluon.jit
def _release_slot(pipeline: gl.tuple, k_index: gl.tensor, predicate: gl.tensor) -> None:
    _sync_warps()  # each warp has waited only for its own MMAs
    mbarrier.arrive(pipeline.empty.index(k_index % pipeline.empty.shape[0]), pred=predicate)


@gluon.jit
def _prefetch_residual(
    maps: gl.tuple, buffers: gl.tuple, arrived: gl.shared_memory_descriptor, coords: gl.tuple
) -> None:
    """Start the TMA loads of the tile's residual into the consumer's output `buffers`."""
    ROWS: gl.constexpr = maps.residual.block_shape[0]
    COLUMNS: gl.constexpr = maps.residual.block_shape[1]
    tma.store_wait(0)
    _sync_warps()  # several warps issued the previous tile's stores
    mbarrier.expect(arrived, len(buffers) * maps.residual.block_type.nbytes)
    for i in gl.static_range(len(buffers)):
        _tma_load(maps.residual, [coords.tile_m * ROWS, coords.column_offset + i * COLUMNS], arrived, buffers[i])


@gluon.jit
def _get_output_buffers(
    maps: gl.tuple, staging: gl.tuple, CONSUMER: gl.constexpr, SUBTILE_COUNT: gl.constexpr
) -> gl.tuple:
    """Return a consumer's output buffers as [section][subtile], viewed in each section's dtype and layout."""
    smem = ()
    for section in gl.static_range(len(maps.outputs)):
        out, subtiles = maps.outputs[section], ()
        for i in gl.static_range(SUBTILE_COUNT):
            box = _reinterpret(
                staging.buffers.index(CONSUMER * SUBTILE_COUNT + i), out.dtype, out.block_shape, out.layout
            )
            subtiles += (box.permute((1, 0)) if maps.channel_major and section == len(maps.outputs) - 1 else box,)
        smem += (subtiles,)
    return smem


@gluon.jit
def _store_outputs(maps: gl.tuple, smem: gl.tuple, coords: gl.tuple, tile: gl.tuple) -> None:
    """Copy the output buffers to global memory. TMA skips out-of-bounds elements."""
    hopper.fence_async_shared()  # TMA sees only what each thread has fenced
    _sync_warps()
    COLUMNS: gl.constexpr = maps.outputs[0].block_shape[1]  # subtile_n, or half of it for a gated activation
    row, column_offset = coords.tile_m * tile.block_m, coords.column_offset // (tile.subtile_n // COLUMNS)
    for section in gl.static_range(len(smem)):
        if coords.section == section:
            for i in gl.static_range(tile.subtile_count):
                out, column, box = maps.outputs[section], column_offset + i * COLUMNS, smem[section][i]
                if maps.channel_major and section == len(smem) - 1:
                    _tma_store(out, [column, row], box.permute((1, 0)))
                else:
                    _tma_store(out, [row, column], box)


@gluon.jit
def _consume_tiles(
    maps: gl.tuple,
    operands: gl.tuple,
    pipeline: gl.tuple,
    staging: gl.tuple,
    schedule: gl.tuple,
    shape: gl.tuple,
    tile: gl.tuple,
    CONSUMER: gl.constexpr,
    EPILOGUE: gl.constexpr,
    DEPENDENT: gl.constexpr,
) -> None:
    """Run the K loop and the epilogue of every NUM_CONSUMERS-th tile, starting from tile CONSUMER."""
    NUM_CONSUMERS: gl.constexpr = staging.residual_arrived.shape[0]
    BLOCK_M: gl.constexpr = tile.block_m
    SUBTILE_N: gl.constexpr = tile.subtile_n
    N: gl.constexpr = shape.sections * shape.n
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [tile.num_warps, 1], [16, SUBTILE_N, 32])
    smem = _get_output_buffers(maps, staging, CONSUMER, tile.subtile_count)
    residual_arrived = staging.residual_arrived.index(CONSUMER)
    wait_for_previous_grid(DEPENDENT)
    for i in range(CONSUMER, schedule.num_tiles, NUM_CONSUMERS):
        tile_coords = _get_scheduled_tile(schedule, i, shape, tile)
        rows = gl.set_auto_layout(tile_coords.row_indices, LAYOUT)
        coords = TileCoordinates(
            rows,
            tile_coords.row_mask,
            tile_coords.tile_m,
            tile_coords.section,
            tile_coords.column_offset,
            tile_coords.row_count,
            smem,
        )
        input_scale = evaluate_tile_scale(operands.scale, coords, shape)
        inverse_scale = evaluate_inverse_output_scale(operands.output.quantizers, coords, shape)
        acc, column_offset = (), coords.section * shape.n + coords.column_offset
        for subtile in gl.static_range(tile.subtile_count):
            correction = load_columns(
                operands.weight.correction, column_offset + subtile * SUBTILE_N, SUBTILE_N, N, shape.ragged
            )
            acc += (gl.zeros([BLOCK_M, SUBTILE_N], gl.int32, LAYOUT) + correction,)

        # This ordering also keeps a consumer from running a whole ring buffer ahead, where barrier phases would alias.
        if NUM_CONSUMERS > 1:
            mbarrier.wait(pipeline.mma_order, 1 - CONSUMER)
        for k_step in range(schedule.num_k_steps):
            k_index = i * schedule.num_k_steps + k_step
            acc = _issue_mmas(pipeline, acc, k_index, k_step if tile.is_resident else k_index)
            _release_slot(pipeline, k_index - 1, k_step > 0)
            # After a quarter of the K loop, the previous tile's store has usually completed.
            if is_present(maps.residual) and k_step == schedule.num_k_steps // 4:
                _prefetch_residual(maps, smem[0], residual_arrived, coords)
        if NUM_CONSUMERS > 1:
            mbarrier.arrive(pipeline.mma_order)
        acc = _wait_for_mmas(acc, 0)
        tma.store_wait(0)  # the epilogue overwrites the previous tile's output buffers
        _release_slot(pipeline, (i + 1) * schedule.num_k_steps - 1, True)

        if is_present(maps.residual):
            mbarrier.wait(residual_arrived, i // NUM_CONSUMERS & 1)
        EPILOGUE(
            scale_accumulators(acc, input_scale, tile),
            inverse_scale,
            operands.weight,
            operands.output,
            coords,
            shape,
            tile,
        )
        _store_outputs(maps, smem, coords, tile)
    tma.store_wait(0)  # shared memory must outlive the TMA stores


@gluon.jit
def specialized_kernel(
    maps: gl.tuple,
    operands: gl.tuple,
    row_count: gl.tensor,
    reverse_order: gl.tensor,
    shape: gl.tuple,
    tile: gl.tuple,
    EPILOGUE: gl.constexpr,
    DEPENDENT: gl.constexpr,
) -> None:
    """Allocate the ring buffers and barriers, and run the producer and consumer partitions over the program's tiles."""
    NUM_CONSUMERS: gl.constexpr = 8 // tile.num_warps
    NUM_K_STEPS: gl.constexpr = (shape.k_bytes + tile.block_k - 1) // tile.block_k
    WEIGHT_SLOTS: gl.constexpr = NUM_K_STEPS if tile.is_resident else tile.num_stages
    NUM_TILES_N: gl.constexpr = (shape.n + tile.subtile_count * tile.subtile_n - 1) // (
        tile.subtile_count * tile.subtile_n
    )
    program_index, program_count = gl.program_id(0), gl.num_programs(0)
    total_tiles, direction = gl.cdiv(row_count, tile.block_m) * NUM_TILES_N * shape.sections, 1 - 2 * reverse_order
    first_index = reverse_order * (total_tiles - 1) + direction * program_index
    # num_programs(1) is 1. A run-time bound prevents unrolling of the K loop, which keeps its MMAs asynchronous.
    schedule = _TileSchedule(
        gl.cdiv(total_tiles - program_index, program_count),
        first_index,
        direction * program_count,
        row_count,
        NUM_K_STEPS * gl.num_programs(1),
    )
    pipeline = _Pipeline(
        _RingBuffer(_allocate_boxes(maps.x, tile.num_stages), _allocate_barriers(tile.num_stages)),
        _RingBuffer(_allocate_boxes(maps.weight, WEIGHT_SLOTS * tile.subtile_count), _allocate_barriers(WEIGHT_SLOTS)),
        _allocate_barriers(tile.num_stages),
        _allocate_barriers(1).index(0),
    )
    staging = _OutputStaging(
        _allocate_boxes(maps.outputs[0], NUM_CONSUMERS * tile.subtile_count), _allocate_barriers(NUM_CONSUMERS)
    )
    hopper.fence_async_shared()  # TMA must see the barriers as initialized
    if NUM_CONSUMERS == 1:
        gl.warp_specialize(
            [
                (
                    _consume_tiles,
                    (maps, operands, pipeline, staging, schedule, shape, tile, _CONSUMER_0, EPILOGUE, DEPENDENT),
                ),
                (_produce_x, (maps.x, pipeline, schedule, shape, tile, DEPENDENT)),
                (_produce_weights, (maps.weight, pipeline, schedule, shape, tile)),
            ],
            [1, 1],
            [PRODUCER_REGISTERS, PRODUCER_REGISTERS],
        )
    else:
        gl.warp_specialize(
            [
                (
                    _consume_tiles,
                    (maps, operands, pipeline, staging, schedule, shape, tile, _CONSUMER_0, EPILOGUE, DEPENDENT),
                ),
                (
                    _consume_tiles,
                    (maps, operands, pipeline, staging, schedule, shape, tile, _CONSUMER_1, EPILOGUE, DEPENDENT),
                ),
                (_produce_x, (maps.x, pipeline, schedule, shape, tile, DEPENDENT)),
                (_produce_weights, (maps.weight, pipeline, schedule, shape, tile)),
            ],
            [tile.num_warps, 1, 1],
            [CONSUMER_REGISTERS, PRODUCER_REGISTERS, PRODUCER_REGISTERS],
        )
    # Some plans never use these barriers. Without this last use, the compiler would allocate buffers over them while
    # they are still valid.
    mbarrier.invalidate(pipeline.mma_order)
    for consumer in gl.static_range(NUM_CONSUMERS):
        mbarrier.invalidate(staging.residual_arrived.index(consumer))
