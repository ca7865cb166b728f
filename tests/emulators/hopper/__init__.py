"""Runs the source of Hopper's Gluon kernels on the CPU, over Triton's interpreter.

Each warp partition runs as a thread, and a random scheduler interleaves the partitions with the asynchronous copies.
That checks indices, barrier phases and the synchronization of shared memory. It models neither layouts nor the
compiler.
"""

from tests.emulators.hopper.runner import EmulatedHopper
from tests.emulators.hopper.scheduler import HardwareFault

__all__ = ["EmulatedHopper", "HardwareFault"]
