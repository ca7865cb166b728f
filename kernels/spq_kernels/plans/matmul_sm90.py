"""Plans for the warp-specialized matmul. Eight warps issue MMAs: two consumers of four warps, or one of eight."""

from spq_kernels.operands import cdiv, round_up
from spq_kernels.plans.cost_model import INSTRUCTIONS_PER_CYCLE, SHARED_BYTES_PER_CYCLE
from spq_kernels.plans.plan import SPECIALIZED, Plan, TileConfig
from spq_kernels.plans.targets import Target

_MIN_STAGES, _MAX_STAGES = 3, 8  # MMAs in flight occupy up to two stages
_BARRIER_BYTES = 2048  # including the compiler's scratch memory
_MIN_SINGLE_CONSUMER_K_BYTES = 1024  # from this K, the epilogue is cheap enough that no other consumer must overlap it
_MULTIPLY_ADDS_PER_CYCLE, _L2_BYTES_PER_CYCLE = 4096, 39  # for one multiprocessor of an H100
_DRAIN_CYCLES = 100  # the latency of a tile's last MMA
_TILE_OVERHEAD_CYCLES = 600  # a tile's barriers and loads of per-column vectors
_SINGLE_WARP_STALL_FACTOR = 1.5  # an epilogue's cycles over its issue cycles, with one warp per scheduler


def _list_tile_shapes(n: int, k_bytes: int, is_small_m: bool) -> list[TileConfig]:
    """An int8 MMA is at most 128 columns wide, and a thread has registers for 128 accumulators."""
    tiles = [TileConfig(64, 128), TileConfig(64, 64)] if is_small_m else [TileConfig(128, 128), TileConfig(64, 128)]
    if n % 192 == 0 and n % 128 and not is_small_m:
        tiles.append(TileConfig(64, 64, 3))
    if k_bytes >= _MIN_SINGLE_CONSUMER_K_BYTES and not is_small_m:
        single_consumer_tiles = TileConfig(128, 128, 2, num_warps=8), TileConfig(128, 64, 3, num_warps=8)
        tiles += [tile for tile in single_consumer_tiles if n % tile.block_n == 0]
    block_k = min((128, 64), key=lambda size: round_up(k_bytes, size))
    return [tile._replace(block_k=block_k) for tile in tiles]


def _maximize_stages(tile: TileConfig, k_bytes: int, output_itemsize: int, target: Target) -> TileConfig:
    """Set `num_stages` to as many as fit in shared memory beside the output buffers and any resident weights."""
    output_bytes = 8 // tile.num_warps * tile.block_m * tile.block_n * output_itemsize
    resident_bytes = tile.is_resident * tile.block_n * round_up(k_bytes, tile.block_k)
    stage_bytes = (tile.block_m + (not tile.is_resident) * tile.block_n) * tile.block_k
    free_bytes = target.shared_bytes - _BARRIER_BYTES - output_bytes - resident_bytes
    return tile._replace(num_stages=min(_MAX_STAGES, free_bytes // stage_bytes))


def list_specialized_plans(
    m: int, n: int, section_count: int, k_bytes: int, output_itemsize: int, target: Target
) -> list[Plan]:
    """Return the plans for `section_count` outputs of shape [m, n], with `output_itemsize` bytes per element."""
    is_small_m = cdiv(m, 128) * cdiv(n, 128) * section_count < target.multiprocessors
    tiles = []
    for tile in _list_tile_shapes(n, k_bytes, is_small_m):
        num_tiles_n = cdiv(n, tile.block_n) * section_count
        resident_tile = _maximize_stages(tile._replace(is_resident=True), k_bytes, output_itemsize, target)
        can_be_resident = resident_tile.num_stages >= _MIN_STAGES and num_tiles_n <= target.multiprocessors
        if can_be_resident:
            tiles.append(resident_tile)
        # With a remainder, resident weights would leave some multiprocessors idle.
        if not can_be_resident or target.multiprocessors % num_tiles_n:
            tiles.append(_maximize_stages(tile, k_bytes, output_itemsize, target))
    return [Plan(SPECIALIZED, tile) for tile in tiles]


def count_persistent_programs(tile: TileConfig, m: int, num_tiles_n: int, target: Target) -> int:
    """Return the grid size: at most one program per multiprocessor, and one per tile.

    With resident weights it is a multiple of `num_tiles_n`, so that all of a program's tiles have the same columns.

    Raises:
        ValueError: If `tile.is_resident` and `num_tiles_n` exceeds the number of multiprocessors.
    """
    max_programs = target.multiprocessors // num_tiles_n * num_tiles_n if tile.is_resident else target.multiprocessors
    if max_programs == 0:
        raise ValueError(
            f"resident weights require num_tiles_n <= {target.multiprocessors} (the number of multiprocessors); "
            f"got num_tiles_n={num_tiles_n}"
        )
    return min(max_programs, cdiv(m, tile.block_m) * num_tiles_n)


def estimate_specialized_cycles(
    tile: TileConfig,
    m: int,
    num_tiles_n: int,
    k_bytes: int,
    epilogue_instructions: float,
    output_itemsize: int,
    target: Target,
) -> float:
    """Return the estimated clock cycles, to rank tiles. `epilogue_instructions` is per output element."""
    element_count, k_bytes = tile.block_m * tile.block_n, round_up(k_bytes, tile.block_k)
    # Each MMA reads its 64 rows of x and its columns of weights from shared memory, and TMA writes them there.
    loaded_bytes = (tile.block_m + tile.block_n * (not tile.is_resident)) * k_bytes
    fragment_bytes = element_count * k_bytes * (64 + tile.subtile_n) / (64 * tile.subtile_n)
    loop_cycles = _DRAIN_CYCLES + max(
        element_count * k_bytes / _MULTIPLY_ADDS_PER_CYCLE,
        (fragment_bytes + loaded_bytes) / SHARED_BYTES_PER_CYCLE,
        (loaded_bytes + element_count * output_itemsize) / _L2_BYTES_PER_CYCLE,
    )
    issue_cycles = element_count * epilogue_instructions / INSTRUCTIONS_PER_CYCLE
    epilogue_cycles = _TILE_OVERHEAD_CYCLES + issue_cycles * (_SINGLE_WARP_STALL_FACTOR if tile.num_warps == 4 else 1)
    program_count = count_persistent_programs(tile, m, num_tiles_n, target)
    tiles_per_program = cdiv(cdiv(m, tile.block_m) * num_tiles_n, program_count)
    if tile.num_warps == 8:
        return tiles_per_program * (loop_cycles + epilogue_cycles)
    overlapped_cycles = max(loop_cycles, (loop_cycles + epilogue_cycles) / 2)
    return (tiles_per_program - 1) * overlapped_cycles + loop_cycles + epilogue_cycles
