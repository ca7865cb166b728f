"""The faults that the emulator detects."""

from enum import StrEnum


class Fault(StrEnum):
    UNSUPPORTED = "unsupported PTX"
    PARAMETERS = "wrong parameters"
    UNWRITTEN_REGISTER = "use of an unwritten register"
    OUT_OF_BOUNDS = "out-of-bounds access"
    MISALIGNED = "misaligned access"
    UNWRITTEN_SHARED = "read of unwritten shared memory"
    COPY_IN_FLIGHT = "use of shared memory before its cp.async is waited for"
    READ_AFTER_WRITE = "shared-memory race, read after write"
    WRITE_AFTER_READ = "shared-memory race, write after read"
    WRITE_AFTER_WRITE = "shared-memory race, write after write"
    GLOBAL_RACE = "global-memory race"
    DIVERGENT = "divergent barrier or collective"


class PtxFault(Exception):
    def __init__(self, kind, detail, instruction=None):
        super().__init__(kind, detail)
        self.kind, self.detail, self.instruction = kind, detail, instruction

    def __str__(self):
        return f"{self.kind}: {self.detail}" + (f", at {self.instruction}" if self.instruction else "")
