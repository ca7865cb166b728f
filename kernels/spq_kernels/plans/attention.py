"""Plans for attention."""

from dataclasses import dataclass, replace
from typing import Self

from spq_kernels.operands import cdiv
from spq_kernels.plans.plan import Plan, Problem, TileConfig, get_bucket_midpoint, next_power_of_2
from spq_kernels.plans.targets import Target

GLUON = "gluon"  # the variant that is written in Gluon
RUNTIME_SLOT_STEP = 64  # with run-time shapes, a single pass covers a multiple of this many slots


def is_single_pass(key_count: int, head_dim: int) -> bool:
    """Return whether all of a query's scores fit in registers."""
    return key_count <= 256 and head_dim <= 128


@dataclass(frozen=True)
class AttentionProblem(Problem):
    """Attention over `m` = sequences * heads.

    Variants:
        tiled: One Triton program for each tile of `block_m` queries.
        gluon: One Gluon program for `subtile_count` such tiles. It processes `subtile_n` keys at a time, and keeps all
            keys in shared memory if `is_resident`.
    """

    query_count: int  # per sequence
    key_count: int  # including padding
    head_dim: int
    is_windowed: bool  # has Swin windows or a relative-position bias
    softmax: str  # from `describe_output`
    output: str  # from `describe_output`
    supports_gluon: bool = False

    @property
    def representative(self) -> Self:
        problem = super().representative
        if self.is_windowed:
            return problem
        query_count = get_bucket_midpoint(self.query_count)
        if not is_single_pass(self.key_count, self.head_dim):
            return replace(problem, query_count=query_count, key_count=512)  # no plan depends on a loop's length
        return replace(problem, query_count=self.key_count if self.query_count > 32 else query_count)

    def _count_programs(self, queries_per_program: int) -> int:
        return self.rounded.m * cdiv(self.query_count, queries_per_program)

    def list_plans(self, target: Target) -> list[Plan]:
        block_m = 64
        while block_m > 16 and (
            block_m >= 2 * self.query_count
            or (self._count_programs(block_m) < target.multiprocessors and not target.has_wgmma)
        ):
            block_m //= 2
        max_registers = 255 if block_m == 16 else None  # uncapped, ptxas spills on this tile to fit one more block
        tiles = [
            TileConfig(block_m, num_stages=2, max_registers=max_registers),
            *(TileConfig(size, num_warps=size // 16, num_stages=2) for size in (16, 32, 64, 128)),
            TileConfig(64, num_stages=2, max_registers=168),
        ]
        if not is_single_pass(self.key_count, self.head_dim):
            tiles += [TileConfig(64, num_stages=3), TileConfig(128, num_stages=2)]
        return self._list_gluon_plans(target) + [Plan("tiled", tile) for tile in dict.fromkeys(tiles)]

    def _list_gluon_plans(self, target: Target) -> list[Plan]:
        if not (self.supports_gluon and self.head_dim in (32, 64, 128)) or self.is_windowed or self.query_count <= 32:
            return []
        can_cap_registers = self.head_dim <= 64 and self.softmax == "uniform"  # others spill under the caps below
        if is_single_pass(self.key_count, self.head_dim):
            # Each program of a head loads all of its k and v, so prefer the fewest programs that still fill the GPU.
            tile_count = cdiv(self.query_count, 64)
            subtile_counts = list(dict.fromkeys((tile_count, cdiv(tile_count, 2), 1)))
            filling_counts = [
                count for count in subtile_counts if self._count_programs(64 * count) >= 3 * target.multiprocessors
            ]
            is_capped = can_cap_registers and self.key_count <= 224 and self.output in ("uniform", "float")
            subtile_n = 128 if target.has_wgmma else 32
            tiles = [
                TileConfig(64, subtile_n, count, max_registers=168 if is_capped else 255, is_resident=True)
                for count in (*filling_counts[:1], *subtile_counts[::-1])
            ]
        elif not can_cap_registers:
            tiles = [TileConfig(64, 64, num_stages=3, max_registers=255)]
        elif target.has_wgmma:
            tiles = [
                TileConfig(128, 64, num_warps=8, num_stages=4, max_registers=128),
                TileConfig(64, 64, num_stages=4, max_registers=128),
                TileConfig(256, 64, num_warps=16, num_stages=4, max_registers=128),
            ]
        else:  # 128 queries share each block of k and v; with fewer, L2 bandwidth is the bound
            tiles = [
                TileConfig(128, 32, num_warps=8, num_stages=4, max_registers=128),
                TileConfig(64, 64, num_stages=3, max_registers=168),
            ]
        return [Plan(GLUON, tile._replace(use_wgmma=target.has_wgmma)) for tile in dict.fromkeys(tiles)]

    def select_default_plan(self, target: Target) -> Plan:
        """Use Gluon only if its smallest tile, of 64 queries, fills the GPU. Triton can split keys among warps."""
        fills_gpu = self._count_programs(64) >= target.multiprocessors
        return next(plan for plan in self.list_plans(target) if plan.is_proven and (fills_gpu or plan.variant != GLUON))


def get_token_bucket(token_count: int) -> tuple[int, ...]:
    """With run-time shapes, the kernels depend on an image's token count only through this and their row count.

    The terms determine a tile's span of images, the bucket of the queries, and the slots of a single pass.
    """
    slot_steps = min(cdiv(token_count + 15, RUNTIME_SLOT_STEP), 256 // RUNTIME_SLOT_STEP + 1)
    return next_power_of_2(token_count + 2), next_power_of_2(token_count), slot_steps
