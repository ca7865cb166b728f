"""Plans for the kernels without an integer matmul."""

from dataclasses import dataclass

from spq_kernels.operands import EXTREMA_WIDTH, cdiv
from spq_kernels.plans.plan import Plan, Problem, TileConfig, split_into_subtiles
from spq_kernels.plans.targets import Target


@dataclass(frozen=True)
class NormalizationProblem(Problem):
    """A norm of `m` rows of `width` channels."""

    width: int
    output: str  # from `describe_output`

    def list_plans(self, target: Target) -> list[Plan]:
        subtile_n, subtile_count = split_into_subtiles(self.width)
        num_warps = min(max(4, subtile_n // 256), 32)
        # With 8 values per thread in each subtile, loads and stores share a layout, and need no shared memory.
        vectorized = TileConfig(
            max(1, 1024 // subtile_n), subtile_n, subtile_count, num_warps=num_warps, store_vector_width=8
        )
        large = TileConfig(max(1, 2048 // subtile_n), subtile_n, subtile_count, num_warps=max(4, subtile_n // 512))
        tiles = vectorized, vectorized._replace(block_m=2 * vectorized.block_m), large
        return [Plan("tiled", tile) for tile in tiles]


@dataclass(frozen=True)
class PatchEmbeddingProblem(Problem):
    """A projection of `m` patches of `k` values each to `width` channels."""

    width: int
    k: int

    def list_plans(self, target: Target) -> list[Plan]:
        block_k = 32 if self.k % 32 == 0 or self.k > 64 else 16
        if target.has_wgmma and self.k % 64 == 0:
            block_k = 64
        subtiles = split_into_subtiles(min(self.width, EXTREMA_WIDTH))
        medium = TileConfig(64, *subtiles, block_k, num_stages=3)
        large = TileConfig(128, *subtiles, block_k, num_warps=8, num_stages=3)
        # The small tile is latency-bound, so it maximizes the bytes in flight.
        small = TileConfig(16, *subtiles, 64 if self.k % 64 == 0 else block_k, num_stages=4)
        # Gathering unaligned patches, such as 14 x 14, takes more registers than 4 warps have.
        tiles = (large, medium) if self.k > 64 and self.k % 32 else (medium, large)
        return [Plan("tiled", tile) for tile in (*tiles, small)]

    def select_default_plan(self, target: Target) -> Plan:
        fills_gpu = cdiv(self.m, 64) * cdiv(self.width, EXTREMA_WIDTH) >= target.multiprocessors
        return self.list_plans(target)[0 if fills_gpu else -1]


@dataclass(frozen=True)
class DenseProblem(Problem):
    """A floating-point matmul of shape [m, k] x [k, n]."""

    n: int
    k: int

    def list_plans(self, target: Target) -> list[Plan]:
        # A classifier has small M, so narrow tiles spread the loads of its weight over the whole GPU.
        narrow = TileConfig(16, 16, block_k=128 if self.k % 128 == 0 else 64, num_warps=2, num_stages=4)
        wide = TileConfig(128, 64, block_k=32, num_stages=3)
        return [Plan("tiled", tile) for tile in ((narrow, wide) if self.m <= 256 else (wide, narrow))]
