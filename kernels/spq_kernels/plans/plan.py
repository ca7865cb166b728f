"""Plans, which say how to run a launch, and problems, which hold the sizes that a plan is selected for."""

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

from spq_kernels.operands import Codes, Quantizer, cdiv
from spq_kernels.plans.targets import Target

SPECIALIZED = "specialized"  # the warp-specialized matmul
UNROLLED, PROLOGUE = "unrolled", "prologue"  # the matmul for small M, and the same with a norm in its prologue


class TileConfig(NamedTuple):
    """One program's output tile of `block_m` x `block_n` elements, and the options that its kernel is compiled with.

    A tile consists of `subtile_count` subtiles along N, and a matmul keeps one accumulator for each. That covers widths
    of 3 * 2**n without padding, and gives the K loop several dots: Triton 3.8 unpacks and repacks the operands of a
    single int8 dot on sm_86.
    """

    block_m: int
    subtile_n: int = 0  # columns per subtile
    subtile_count: int = 1
    block_k: int = 0  # the step of the K loop
    num_warps: int = 4
    num_stages: int = 1  # of the software pipeline
    max_registers: int | None = None  # per thread, to fit another block on a multiprocessor without spills
    store_vector_width: int = 0  # adjacent columns that a thread stores from registers; 0 stores through shared memory
    n_group_count: int = 1  # N is split into groups that run in sequence, so that a group's weights stay in L2
    is_resident: bool = False  # a persistent program keeps its weights (in attention, k and v) in shared memory
    use_wgmma: bool = False  # a Gluon kernel issues Hopper's `wgmma` instead of `mma.sync`

    @property
    def block_n(self) -> int:
        return self.subtile_n * self.subtile_count


class Plan(NamedTuple):
    """The kernel variant, tile and launch options for one problem."""

    variant: str  # selects the kernel; each problem's docstring lists its variants
    tile: TileConfig
    mma_bits: int = 8  # the operand width of the integer MMAs: 4 or 8
    use_pdl: bool = False  # programmatic dependent launch (PDL): the kernel may start before the previous one ends

    @property
    def is_proven(self) -> bool:
        """False if no GPU has run its kernel and no emulator its PTX. Only `spq tune --unproven` selects such plans."""
        return not self.tile.use_wgmma


UNFUSED = Plan("unfused", TileConfig(0))  # separate launches, each with its own plan


@dataclass(frozen=True)
class Problem:
    """The sizes and formats that determine a launch's speed. `m` is the size that grows with the batch."""

    m: int
    fusion_level: ClassVar[int] = 0  # greater than that of every problem that the UNFUSED plan splits this one into

    def list_plans(self, target: Target) -> list[Plan]:
        """Return every valid plan on `target`. The list depends on `m` only through `rounded`."""
        raise NotImplementedError

    def list_candidates(self, target: Target) -> list[Plan]:
        """Return the subset of `list_plans` that the tuner times."""
        return self.list_plans(target)

    def select_default_plan(self, target: Target) -> Plan:
        """Return the member of `list_plans` to use when there is no tuned or measured plan."""
        return self.list_plans(target)[0]

    @property
    def rounded(self) -> Self:
        """The problem with `m` rounded up to a power of 2, so that nearby batch sizes share a tuned plan."""
        return replace(self, m=next_power_of_2(self.m))

    @property
    def representative(self) -> Self:
        """The problem whose plan serves this one's whole bucket of sizes, with run-time shapes."""
        return replace(self, m=get_bucket_midpoint(self.m))


@dataclass(frozen=True)
class FixedTileProblem(Problem):
    """A launch that is too small for its tile to affect the speed, and so has a single plan."""

    name: str
    tile: TileConfig

    def list_plans(self, target: Target) -> list[Plan]:
        return [Plan("tiled", self.tile)]


def next_power_of_2(size: int) -> int:
    """Return the smallest power of 2 that is at least `size`."""
    return 1 << max(0, size - 1).bit_length()


def get_bucket_midpoint(size: int) -> int:
    """Return the middle of the bucket of sizes that round up to the same power of 2 as `size`."""
    return cdiv(3 * next_power_of_2(size), 4)


def split_into_subtiles(width: int) -> tuple[int, int]:
    """Return the `(subtile_n, subtile_count)` that cover `width` columns with the least padding."""
    third_width, half_width = (max(16, next_power_of_2(cdiv(width, subtile_count))) for subtile_count in (3, 2))
    return (third_width, 3) if 3 * third_width < 2 * half_width else (half_width, 2)


def describe_output(quantizer: Quantizer | None) -> str:
    """Return the output format of `quantizer`, for a problem's `output` field."""
    if quantizer is None:
        return "float"
    kind = "log" if quantizer.levels is not None else "grouped" if quantizer.group else "uniform"
    return ("token" if quantizer.per_token else kind) + " packed" * quantizer.packed


def describe_operands(x: Codes) -> str:
    """Return the format of a matmul's input `x`, for a problem's `operands` field."""
    return f"groups of {x.group}" if x.group else "nibbles" if x.packed else "bytes"
