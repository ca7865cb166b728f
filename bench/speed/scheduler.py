"""Run stages in concurrent processes, and pause all the others while one takes timings."""

import os
import signal
import subprocess
import sys
from collections.abc import Generator, Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from multiprocessing.connection import Pipe, wait
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic, sleep
from typing import NamedTuple

from bench.report.pages import ROOT
from bench.speed.exclusive import CHANNEL_VARIABLE

SCRATCH = "{scratch}"  # in a stage's arguments and environment, replaced by its own empty temporary directory
DRAIN_SECONDS = 0.3  # lets the GPU finish the kernels that the paused stages had queued


class Stage(NamedTuple):
    name: str
    arguments: list[str]  # to the Python interpreter
    environment: dict[str, str] = {}
    core_count: int = 1
    gpu_gigabytes: float = 0
    timeout_seconds: float = 900  # excludes pauses and waits for exclusive use
    exclusive_timeout_seconds: float = 100  # the limit for one exclusive block
    may_hang: bool = False  # pausing a process does not stop its hung kernel, so nothing is timed while it runs
    setup_blocks: int = 0  # leading exclusive blocks that time nothing, so they need not wait for `may_hang`
    after: str = ""  # a glob of the stages that must end first


class FinishedStage(NamedTuple):
    stage: Stage
    exit_code: int | None  # None if it timed out
    seconds: float
    scratch: Path  # contains the `log` file; deleted when the scheduler's iterator advances


class _StageProcess:
    """A stage's process and its children, which share a process group."""

    def __init__(self, stage: Stage, environment: dict[str, str]) -> None:
        self.stage, self.seconds, self.scratch_directory = stage, 0.0, TemporaryDirectory(ignore_cleanup_errors=True)
        self.grant_count = 0
        self.pipe, child_end = Pipe()
        overrides = {
            name: value.replace(SCRATCH, self.scratch_directory.name) for name, value in stage.environment.items()
        }
        with child_end, Path(self.scratch_directory.name, "log").open("w") as log:
            self.child = subprocess.Popen(
                [
                    sys.executable,
                    *(argument.replace(SCRATCH, self.scratch_directory.name) for argument in stage.arguments),
                ],
                cwd=ROOT,
                env=os.environ | environment | overrides | {CHANNEL_VARIABLE: str(child_end.fileno())},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[child_end.fileno()],
                process_group=0,
            )

    def send_signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.child.pid, number)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)
        self.child.wait()
        self.pipe.close()


class Scheduler:
    """Runs stages. Of those `running`, `holder` has exclusive use of the machine, and those `queued` wait for it."""

    def __init__(self, core_count: int, gpu_gigabytes: float, environment: dict[str, str]) -> None:
        self.core_count, self.gpu_gigabytes, self.environment = core_count, gpu_gigabytes, environment
        self.running: list[_StageProcess] = []
        self.queued: list[_StageProcess] = []
        self.holder: _StageProcess | None = None
        self.granted_at = 0.0

    def run(self, stages: Iterable[Stage], timeout_seconds: float) -> Generator[FinishedStage, None, None]:
        """Start `stages` in order as resources allow, and yield each as it exits. On timeout, cancel the rest."""
        waiting, deadline = list(stages), monotonic() + timeout_seconds
        try:
            while (waiting or self.running) and (start_time := monotonic()) < deadline:
                if self.holder is None:
                    self._start_stages(waiting)
                    self._grant_exclusive_use()
                active = (
                    [self.holder]
                    if self.holder
                    else [process for process in self.running if process not in self.queued]
                )
                self._receive_messages()
                for process in active:
                    process.seconds += monotonic() - start_time
                for process in list(self.running):
                    if (exit_code := process.child.poll()) is not None or self._has_timed_out(process):
                        self._remove_process(process)
                        with process.scratch_directory as directory:
                            yield FinishedStage(process.stage, exit_code, process.seconds, Path(directory))
        finally:
            for process in self.running:
                process.kill()
                process.scratch_directory.cleanup()

    def _start_stages(self, waiting: list[Stage]) -> None:
        for stage in list(waiting):
            running_stages = [process.stage for process in self.running]
            if any(fnmatchcase(other.name, stage.after) for other in (*waiting, *running_stages)):
                continue
            core_count = sum(other.core_count for other in (stage, *running_stages))
            gpu_gigabytes = sum(other.gpu_gigabytes for other in (stage, *running_stages))
            if running_stages and (core_count > self.core_count or gpu_gigabytes > self.gpu_gigabytes):
                return  # starting later stages first could starve a large one
            waiting.remove(stage)
            self.running.append(_StageProcess(stage, self.environment))

    def _grant_exclusive_use(self) -> None:
        may_hang = any(process.stage.may_hang for process in self.running)
        eligible = [
            process for process in self.queued if not may_hang or process.grant_count < process.stage.setup_blocks
        ]
        if not eligible:
            return
        self.holder = eligible[0]
        self.holder.grant_count += 1
        self.queued.remove(self.holder)
        others = [process for process in self.running if process is not self.holder]
        for process in others:
            process.send_signal(signal.SIGSTOP)
        sleep(DRAIN_SECONDS if others else 0)
        self.granted_at = monotonic()
        with suppress(ConnectionError):  # the process exited while it waited
            self.holder.pipe.send("granted")

    def _release_exclusive_use(self) -> None:
        self.holder = None
        for process in self.running:
            process.send_signal(signal.SIGCONT)

    def _receive_messages(self) -> None:
        pipes = {process.pipe: process for process in self.running if not process.pipe.closed}
        ready = wait(pipes, timeout=0.05)
        for pipe in (pipe for pipe in pipes if pipe in ready):
            try:
                message = pipe.recv()
            except (EOFError, ConnectionError):
                pipe.close()
                continue
            if message == "begin":
                self.queued.append(pipes[pipe])
            else:
                self._release_exclusive_use()

    def _has_timed_out(self, process: _StageProcess) -> bool:
        hung = process is self.holder and monotonic() - self.granted_at > process.stage.exclusive_timeout_seconds
        return hung or process.seconds > process.stage.timeout_seconds

    def _remove_process(self, process: _StageProcess) -> None:
        process.kill()
        self.running.remove(process)
        if process in self.queued:
            self.queued.remove(process)
        if process is self.holder:
            self._release_exclusive_use()
