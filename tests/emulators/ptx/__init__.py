"""Executes Triton's sm_86 PTX on the CPU, and detects invalid accesses that a GPU would not report."""

from tests.emulators.ptx.faults import Fault, PtxFault
from tests.emulators.ptx.machine import execute

__all__ = ["Fault", "PtxFault", "execute"]
