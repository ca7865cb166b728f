"""Plans for the integer matmuls."""

from dataclasses import dataclass, replace
from itertools import product
from typing import Literal, Self

from spq_kernels.operands import cdiv
from spq_kernels.plans.cost_model import (
    NORM_LAUNCH_CYCLES,
    estimate_matmul_cycles,
    estimate_shared_bytes,
    estimate_unrolled_cycles,
)
from spq_kernels.plans.matmul_sm90 import estimate_specialized_cycles, list_specialized_plans
from spq_kernels.plans.matmul_unrolled import list_unrolled_tiles
from spq_kernels.plans.plan import PROLOGUE, UNFUSED, UNROLLED, Plan, Problem, TileConfig, split_into_subtiles
from spq_kernels.plans.targets import RESERVED_SHARED_BYTES, Target

MAX_FULL_ROW_WIDTH = 384  # the widest row whose accumulators fit one block's registers
_MAX_NARROW_ROW_WIDTH = 192  # the widest row that fits the registers of 4 warps
_MAX_SMALL_WEIGHT_BYTES = 2**17  # a single block reads this much in about the time of a launch
_COST_TOLERANCE = 1.04  # the first tile within this ratio of the best cost is used, so nearby batch sizes share kernels

# (block_m, subtile_n, subtile_count, num_warps). Each list has the most efficient shape first.
type _TileShape = tuple[int, int, int, int]
_MMA_SYNC_SHAPES = [(128, 64, 2, 4), (128, 32, 3, 4), (64, 64, 3, 4), (128, 32, 2, 4), (64, 64, 2, 4), (64, 32, 2, 4)]
_WGMMA_SHAPES = [(128, 128, 1, 4), (64, 64, 3, 4), (64, 32, 3, 4), (64, 128, 1, 4), (64, 64, 1, 4), (64, 32, 1, 4)]
_SMALL_SHAPES = [(32, 32, 2, 2), (32, 16, 2, 2), (16, 32, 2, 2), (16, 16, 2, 1)]  # more warps would repeat MMAs
_EIGHT_WARP_SHAPES = [(256, 64, 2, 8), (128, 64, 3, 8), (128, 64, 2, 8)]  # selected only by tuning

_MAX_SMALL_M = 1024  # the unrolled matmul is available up to this M, and the specialized one is a default only above it
_UNROLLED_CANDIDATE_COUNT = 3  # of each variant
_TILED_CANDIDATE_COUNT = 8  # halved if the problem has other variants


def _select_pipeline(tile: TileConfig, k_bytes: int, target: Target, resident_blocks: int) -> TileConfig:
    """Set the largest `block_k` and `num_stages` with which `resident_blocks` blocks fit one multiprocessor."""
    is_latency_bound = tile.block_m * tile.block_n <= 64 * 64  # so only the bytes in flight matter
    max_block_k = 256 if is_latency_bound else 128 if target.has_wgmma or tile.block_m < 64 else 64
    max_shared_bytes = target.shared_bytes // resident_blocks - RESERVED_SHARED_BYTES
    for block_k, num_stages in product((256, 128, 64), (4, 3)):
        candidate = tile._replace(block_k=block_k, num_stages=num_stages)
        is_valid = block_k <= max_block_k and k_bytes % block_k == 0 and k_bytes >= block_k * (num_stages - 1)
        if is_valid and estimate_shared_bytes(candidate, target) <= max_shared_bytes:
            return candidate
    return tile._replace(block_k=64 if k_bytes > 32 else 32, num_stages=3)


def _list_pipeline_alternatives(tile: TileConfig) -> list[TileConfig]:
    return [tile._replace(block_k=block_k, num_stages=num_stages) for block_k, num_stages in product((64, 128), (3, 4))]


@dataclass(frozen=True)
class MatmulProblem(Problem):
    """The base of the integer matmuls with an output of shape [m, n]."""

    n: int
    k_bytes: int  # K, or K / 2 for packed operands
    output: str  # from `describe_output`
    operands: str  # from `describe_operands`

    @property
    def representative(self) -> Self:
        """From 33 to 256 rows a matmul is bound by latency, so those sizes share one plan."""
        return replace(self, m=192) if 32 < self.m <= 256 else super().representative

    def count_programs(self, tile: TileConfig) -> int:
        """Return the number of output tiles."""
        return cdiv(self.m, tile.block_m) * cdiv(self.n, tile.block_n)

    def get_epilogue_tile(self, tile: TileConfig) -> TileConfig:
        """Return `tile` with the subtiles that the epilogue processes one at a time."""
        return tile

    def _limit_warps(self, block_m: int, num_warps: int) -> int:
        """A packed matmul's row-sum dot lays out all warps along M, so more than block_m / 16 would repeat MMAs."""
        return num_warps if self.operands == "bytes" else min(num_warps, block_m // 16)

    def _enable_register_stores(self, tile: TileConfig, has_float_output: bool) -> TileConfig:
        """Set `store_vector_width` if each warp holds whole rows. One store is at most 16 codes or 8 fp16 values."""
        # This is when Triton lays out the warps of several dots along M.
        has_warps_along_m = tile.block_m >= max(tile.subtile_n, 16 * tile.num_warps)
        if not has_warps_along_m or tile.subtile_n < 32 or self.n % tile.block_n:
            return tile
        if has_float_output:
            tile = tile._replace(subtile_n=32, subtile_count=tile.block_n // 32)
        return tile._replace(store_vector_width=min(16, tile.subtile_n // 4))

    def _make_plans(self, variant: str, tiles: list[TileConfig], target: Target) -> list[Plan]:
        """Packed operands use the int4 tensor cores, or are widened in registers for the int8 ones."""
        if "groups" in self.operands:  # one K step reads one 32-bit word of group scale multipliers
            tiles = [tile._replace(block_k=min(tile.block_k, 64)) for tile in tiles]
        tiles = [tile for tile in dict.fromkeys(tiles) if estimate_shared_bytes(tile, target) <= target.shared_bytes]
        if self.operands != "bytes" and target.has_int4:
            return [Plan(variant, tile, 4) for tile in tiles] + [Plan(variant, tile, 8) for tile in tiles[:2]]
        return [Plan(variant, tile, 8) for tile in tiles]


@dataclass(frozen=True)
class LinearProblem(MatmulProblem):
    """A linear layer with an elementwise epilogue.

    Variants:
        tiled: One program for each tile.
        specialized: Persistent, warp-specialized programs on Hopper.
        unrolled: For small M, with no K loop.
        prologue: As `unrolled`, and it also computes the preceding norm.
    """

    epilogue: Literal["qkv", "fc1", "residual"]
    section_count: int = 1  # outputs of `n` columns each (q, k, v); no tile spans two
    min_subtile_n: int = 16  # `subtile_n` is a multiple of this: the size of a quantization group or Hadamard block
    is_specializable: bool = False  # the operands meet the requirements of the warp-specialized kernel
    follows_norm: bool = False  # the previous launch is the norm that writes the input

    def count_programs(self, tile: TileConfig) -> int:
        return super().count_programs(tile) * self.section_count

    def get_epilogue_tile(self, tile: TileConfig) -> TileConfig:
        """Halve subtiles of 128 columns under `max_registers`, where their per-column vectors would spill."""
        must_halve = tile.max_registers is not None and tile.subtile_n == 128 > self.min_subtile_n
        return tile._replace(subtile_n=64, subtile_count=2 * tile.subtile_count) if must_halve else tile

    def _count_tiles_n(self, tile: TileConfig) -> int:
        return cdiv(self.n, tile.block_n) * self.section_count

    @property
    def _output_itemsize(self) -> int:
        return 2 if self.output == "float" else 1

    def _has_heavy_epilogue(self) -> bool:
        return (self.epilogue, self.output) == ("qkv", "grouped")

    def _supports_subtiles(self, subtile_n: int, subtile_count: int) -> bool:
        """Return whether the epilogue can process a tile with these subtiles."""
        return subtile_n >= self.min_subtile_n

    def _make_tiles(self, shapes: list[_TileShape], target: Target) -> list[TileConfig]:
        # Quantization groups need registers for partial sums or ranges.
        max_accumulators = 64 if "groups" in self.operands or self._has_heavy_epilogue() else 128  # per thread
        tiles = []
        for block_m, subtile_n, subtile_count, max_warps in shapes:
            num_warps = self._limit_warps(block_m, max_warps)
            tile = TileConfig(block_m, max(subtile_n, self.min_subtile_n), subtile_count, num_warps=num_warps)
            if target.has_wgmma and self.epilogue == "fc1" and block_m * tile.block_n == 128 * 128:
                tile = tile._replace(num_warps=8, max_registers=128)  # the other epilogues spill under this cap
            elif block_m * tile.block_n <= 32 * 32:
                tile = tile._replace(max_registers=255)  # uncapped, ptxas spills for occupancy that is never used
            tiles.append(tile)
        accumulator_counts = [tile.block_m * tile.block_n // (32 * tile.num_warps) for tile in tiles]
        max_accumulators = max(max_accumulators, min(accumulator_counts))
        tiles = [tile for tile, count in zip(tiles, accumulator_counts, strict=True) if count <= max_accumulators]
        return [tile for tile in tiles if self.n % tile.block_n == 0] or tiles

    def _enable_register_stores_if_narrow(self, tile: TileConfig) -> TileConfig:
        if self.min_subtile_n > 64:
            return tile
        return self._enable_register_stores(tile, self.output == "float" and self.min_subtile_n <= 32)

    def _configure_tile(self, tile: TileConfig, target: Target) -> TileConfig:
        """Set `store_vector_width`, `n_group_count`, `block_k` and `num_stages`."""
        if not target.has_wgmma:
            tile = self._enable_register_stores_if_narrow(tile)
        weight_bytes, num_tiles_n = self.n * self.section_count * self.k_bytes, self._count_tiles_n(tile)
        # A wave of tiles that spans all of a weight and its outputs would evict the weight from L2.
        if weight_bytes > target.cache_bytes // 2 and self.k_bytes < self.n * self.section_count:
            min_group_count = min(num_tiles_n, cdiv(3 * weight_bytes, target.cache_bytes))
            group_count = next(count for count in range(min_group_count, num_tiles_n + 1) if num_tiles_n % count == 0)
            tile = tile._replace(n_group_count=group_count)
        resident_blocks = 1 if tile.num_warps == 8 and tile.max_registers is None else 2
        return _select_pipeline(tile, self.k_bytes, target, resident_blocks)

    def _list_default_tiles(self, target: Target) -> list[TileConfig]:
        shapes = (_WGMMA_SHAPES if target.has_wgmma else _MMA_SYNC_SHAPES) + _SMALL_SHAPES
        return [self._configure_tile(tile, target) for tile in self._make_tiles(shapes, target)]

    def list_plans(self, target: Target) -> list[Plan]:
        tiles = self._list_default_tiles(target)
        first_tile = tiles[0]
        tiles += [
            self._configure_tile(tile, target)
            for tile in self._make_tiles(_EIGHT_WARP_SHAPES, target)
            if self.n % tile.block_n == 0 and self.min_subtile_n <= 64
        ]
        tiles += [*_list_pipeline_alternatives(first_tile), first_tile._replace(n_group_count=1)]
        if target.has_wgmma:
            tiles.append(self._enable_register_stores_if_narrow(first_tile))
        tiled_plans = self._make_plans("tiled", tiles, target)
        return tiled_plans + self.list_specialized_plans(target) + self.list_unrolled_plans(target)

    def list_candidates(self, target: Target) -> list[Plan]:
        """Keep only the tiled plans with the fewest estimated cycles, since each takes about a second to compile."""
        plans = self.list_plans(target)
        tiled_plans = [plan for plan in plans if plan.variant == "tiled"]
        tiled_plans.sort(key=lambda plan: self._estimate_tiled_cycles(plan.tile, target))
        other_plans = [plan for plan in plans if plan not in tiled_plans]
        return tiled_plans[: _TILED_CANDIDATE_COUNT // (1 + bool(other_plans))] + other_plans

    def list_unrolled_plans(self, target: Target) -> list[Plan]:
        """Return the `unrolled` and `prologue` plans with the fewest estimated cycles, if M is small."""
        if self.rounded.m > _MAX_SMALL_M or "groups" in self.operands:
            return []
        mma_bits = 4 if self.operands != "bytes" and target.has_int4 else 8
        plans = []
        for variant in (PROLOGUE, UNROLLED) if self.follows_norm else (UNROLLED,):
            tiles = list_unrolled_tiles(self.k_bytes, self._count_normed_channels(variant), target)
            candidates = [Plan(variant, tile, mma_bits) for tile in tiles if self._supports_subtiles(tile.subtile_n, 1)]
            candidates.sort(key=lambda plan: self.rounded.estimate_unrolled_cycles(plan, target))
            plans += candidates[:_UNROLLED_CANDIDATE_COUNT]
        return plans

    def list_specialized_plans(self, target: Target) -> list[Plan]:
        """Return the `specialized` plans, if `target` and the operands support them."""
        if not (self.is_specializable and target.has_wgmma):
            return []
        sizes = self.rounded.m, self.n, self.section_count, self.k_bytes, self._output_itemsize
        plans = [
            plan
            for plan in list_specialized_plans(*sizes, target)
            if self._supports_subtiles(plan.tile.subtile_n, plan.tile.subtile_count)
        ]
        if self._has_heavy_epilogue():  # it would spill with 128 accumulators per thread
            return [plan for plan in plans if plan.tile.block_m * plan.tile.block_n <= 64 * 32 * plan.tile.num_warps]
        return plans

    def _count_epilogue_instructions(self, tile: TileConfig) -> int:
        """Return the instructions per output element."""
        base_count = {"qkv": 6, "fc1": 12, "residual": 7}[self.epilogue]
        return base_count + 2 * (tile.store_vector_width == 0) + 6 * (self.min_subtile_n > 16)

    def _count_normed_channels(self, variant: str) -> int:
        return (variant == PROLOGUE) * self.k_bytes * (1 if self.operands == "bytes" else 2)

    def _estimate_tiled_cycles(self, tile: TileConfig, target: Target) -> float:
        epilogue_instructions = self._count_epilogue_instructions(tile)
        return estimate_matmul_cycles(tile, self.count_programs(tile), self.k_bytes, epilogue_instructions, target)

    def estimate_unrolled_cycles(self, plan: Plan, target: Target) -> float:
        """Return the estimated cycles of an `unrolled` or `prologue` plan."""
        normed_channels = self._count_normed_channels(plan.variant)
        program_count = self.count_programs(plan.tile)
        return estimate_unrolled_cycles(plan.tile, program_count, self.k_bytes, normed_channels, target)

    def _estimate_specialized_cycles(self, tile: TileConfig, target: Target) -> float:
        num_tiles_n, epilogue_instructions = self._count_tiles_n(tile), self._count_epilogue_instructions(tile)
        return estimate_specialized_cycles(
            tile, self.m, num_tiles_n, self.k_bytes, epilogue_instructions, self._output_itemsize, target
        )

    def select_default_plan(self, target: Target) -> Plan:
        fills_gpu = self.count_programs(TileConfig(128, 128)) >= target.multiprocessors
        if self.rounded.m > _MAX_SMALL_M and fills_gpu and (specialized_plans := self.list_specialized_plans(target)):
            cycles = {plan: self._estimate_specialized_cycles(plan.tile, target) for plan in specialized_plans}
            return next(plan for plan in specialized_plans if cycles[plan] <= _COST_TOLERANCE * min(cycles.values()))
        tiled_plan = self._select_tiled_plan(target)
        cycles = {tiled_plan: self._estimate_tiled_cycles(tiled_plan.tile, target)}
        for plan in self.list_unrolled_plans(target):
            cycles[plan] = self.estimate_unrolled_cycles(plan, target) - NORM_LAUNCH_CYCLES * (plan.variant == PROLOGUE)
        return min(cycles, key=cycles.__getitem__)

    def _select_tiled_plan(self, target: Target) -> Plan:
        tiles = self._list_default_tiles(target)
        if target.has_wgmma:  # measurements favor the most efficient tile that gives every multiprocessor work
            filling_tiles = [
                tile
                for tile in tiles
                if tile.block_m >= 64 and self.rounded.count_programs(tile) >= target.multiprocessors
            ]
            tiles = filling_tiles[:1] or tiles
        max_cycles = _COST_TOLERANCE * min(self._estimate_tiled_cycles(tile, target) for tile in tiles)
        tiles = [tile for tile in tiles if self._estimate_tiled_cycles(tile, target) <= max_cycles]
        return self._make_plans("tiled", tiles, target)[0]


@dataclass(frozen=True)
class NormedQkvProblem(LinearProblem):
    """A qkv layer with q/k norms. A tile holds whole heads, and one of `head_dim` and `subtile_n` divides the other."""

    head_dim: int = 64

    def _holds_whole_heads(self, subtile_n: int, subtile_count: int) -> bool:
        smaller, larger = sorted((subtile_n, self.head_dim))
        return subtile_n * subtile_count % self.head_dim == 0 and larger % smaller == 0

    def _supports_subtiles(self, subtile_n: int, subtile_count: int) -> bool:
        is_supported = super()._supports_subtiles(subtile_n, subtile_count)
        return is_supported and self._holds_whole_heads(subtile_n, subtile_count)

    def _make_tiles(self, shapes: list[_TileShape], target: Target) -> list[TileConfig]:
        adjusted_shapes = []
        for block_m, subtile_n, subtile_count, num_warps in shapes:
            if not self._holds_whole_heads(max(subtile_n, self.min_subtile_n), subtile_count):
                subtile_n, subtile_count = split_into_subtiles(self.head_dim)
            adjusted_shapes.append((block_m, subtile_n, subtile_count, num_warps))
        return super()._make_tiles(adjusted_shapes, target)


@dataclass(frozen=True)
class ResidualNormProblem(MatmulProblem):
    """A linear layer with a residual addition, followed by a norm.

    Variants:
        fused: A program computes whole rows, and normalizes them.
        unfused: The matmul and the norm are separate launches.
    """

    fusion_level = 1

    def _list_tiles(self, target: Target) -> list[TileConfig]:
        subtile_n, subtile_count = split_into_subtiles(self.n)
        max_warps = 8 if subtile_n * subtile_count > _MAX_NARROW_ROW_WIDTH else 4
        tiles = []
        for block_m in (64, 32, 16):
            fitting_warps = subtile_n // 8 if block_m < subtile_n else block_m // 16  # laid out along N, or along M
            num_warps = self._limit_warps(block_m, min(max_warps, fitting_warps))
            tiles.append(TileConfig(block_m, subtile_n, subtile_count, num_warps=num_warps))
        if not target.has_wgmma:
            tiles[0] = self._enable_register_stores(tiles[0], has_float_output=True)
        return [
            _select_pipeline(tile, self.k_bytes, target, 1 if max_warps == 8 or tile.block_m == 16 else 2)
            for tile in tiles
        ]

    def list_plans(self, target: Target) -> list[Plan]:
        if self.n > (MAX_FULL_ROW_WIDTH if self.operands == "bytes" else _MAX_NARROW_ROW_WIDTH):
            return [UNFUSED]
        tiles = self._list_tiles(target)
        return [*self._make_plans("fused", tiles + _list_pipeline_alternatives(tiles[0]), target), UNFUSED]

    def select_default_plan(self, target: Target) -> Plan:
        """Fusing saves a second read of the residual, but a wide row allows only one block per multiprocessor.

        On an H100, fusing wide rows measured slower. On other GPUs it is estimated to be faster only if the matmul is
        memory-bound.
        """
        is_wide_row_slower = target.has_wgmma or self.k_bytes > self.n
        if self.list_plans(target) == [UNFUSED] or (self.n > _MAX_NARROW_ROW_WIDTH and is_wide_row_slower):
            return UNFUSED
        tiles = self._list_tiles(target)
        filling_tiles = [tile for tile in tiles if self.count_programs(tile) >= target.multiprocessors]
        # With small M, every program reads the whole weight while most multiprocessors are idle.
        has_large_weight = self.n * self.k_bytes * (1 + (self.operands != "bytes")) > _MAX_SMALL_WEIGHT_BYTES
        if has_large_weight and self.count_programs(tiles[1]) < target.multiprocessors:
            return UNFUSED
        return self._make_plans("fused", filling_tiles or tiles[-1:], target)[0]


@dataclass(frozen=True)
class MlpProblem(Problem):
    """An MLP on `m` rows of `width` channels.

    Variants:
        fused: One launch, which keeps the hidden activations in registers.
        unfused: fc1 and fc2 are separate launches.
    """

    fusion_level = 2
    width: int
    hidden_features: int
    output: str  # from `describe_output`, or empty if no norm follows

    def list_plans(self, target: Target) -> list[Plan]:
        block_k = 32 if self.width in (128, 192) else 64
        if self.width not in (96, 128, 192, 256, 384) or self.hidden_features % block_k:
            return [UNFUSED]
        is_wide = self.width > _MAX_NARROW_ROW_WIDTH  # then the accumulators need 8 warps
        num_warps, num_stages = 8 if is_wide else 4, 2 if is_wide and not target.has_wgmma else 3
        tile = TileConfig(64, *split_into_subtiles(self.width), block_k, num_warps, num_stages)
        return [UNFUSED, Plan("fused", tile)]

    def select_default_plan(self, target: Target) -> Plan:
        """Wide rows allow only one block per multiprocessor, so no other block's MMAs overlap the activation."""
        should_fuse = self.width <= _MAX_NARROW_ROW_WIDTH and cdiv(self.m, 64) >= 2 * target.multiprocessors
        return self.list_plans(target)[-1] if should_fuse else UNFUSED
