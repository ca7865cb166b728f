"""The properties of a GPU that plans depend on."""

from typing import NamedTuple

RESERVED_SHARED_BYTES = 1024  # shared memory that the driver reserves for each block


class Target(NamedTuple):
    """A GPU model. The field names are JSON keys in the GPU reports."""

    name: str
    capability: int  # 86 is sm_86
    multiprocessors: int
    shared_bytes: int  # the maximum for one block
    cache_bytes: int  # the size of L2

    @property
    def has_wgmma(self) -> bool:
        """Whether it has Hopper's `wgmma`, which needs 64 rows and 4 warps, and reads operands from shared memory."""
        return self.capability == 90

    @property
    def has_int4(self) -> bool:
        """Whether it has int4 tensor cores. From sm_90, int4 MMAs are only emulated."""
        return self.capability < 90

    @property
    def has_pdl(self) -> bool:
        """Whether it supports programmatic dependent launch."""
        return self.capability >= 90


# The GPU that stands for each architecture on a machine that has none.
TARGETS = {
    "sm_80": Target("A100", 80, 108, 166912, 40 * 2**20),
    "sm_86": Target("RTX 3090", 86, 82, 101376, 6 * 2**20),
    "sm_89": Target("RTX 4090", 89, 128, 101376, 72 * 2**20),
    "sm_90": Target("H100", 90, 132, 232448, 50 * 2**20),
    "sm_100": Target("B200", 100, 148, 232448, 126 * 2**20),
    "sm_120": Target("RTX 5090", 120, 170, 101376, 96 * 2**20),
}
