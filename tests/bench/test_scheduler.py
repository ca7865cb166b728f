"""The stages here are small programs that synchronize through files, so no test depends on the machine's speed."""

import os
from functools import cache
from pathlib import Path
from time import monotonic

import pytest

from bench.speed import scheduler
from bench.speed.scheduler import Scheduler, Stage

PRELUDE = """
import os, sys, time
from pathlib import Path
from bench.speed.exclusive import acquire_exclusive_use
directory = Path(os.environ["PID_DIRECTORY"])
def write_pid_file(name):
    (directory / f"new.{name}").write_text(str(os.getpid()))
    (directory / f"new.{name}").rename(directory / name)
def wait_until(condition):
    while not condition():
        time.sleep(0.01)
def get_state(name):
    stat = Path("/proc", (directory / name).read_text(), "stat")
    return stat.read_text().split()[2] if stat.exists() else "exited"
"""
HANG = "wait_until(lambda: False)"

pytestmark = pytest.mark.skipif(not Path("/proc/self").exists(), reason="the report runs on Linux")


def create_stage(name, code="", **settings):
    return Stage(name, ["-c", f"{PRELUDE}\nwrite_pid_file({name!r})\n{code}"], **settings)


@pytest.fixture
def run_stages(tmp_path, monkeypatch):
    """The function returns exit codes by stage name. No timeout elapses before the first stage writes its PID file."""
    monkeypatch.setattr(scheduler, "DRAIN_SECONDS", 0)

    def run(*stages, core_count=4, timeout_seconds=60):
        pid_file, get_start_time = tmp_path / stages[0].name, cache(monotonic)
        monkeypatch.setattr(scheduler, "monotonic", lambda: -get_start_time() + monotonic() if pid_file.exists() else 0)
        exits = Scheduler(core_count, 24, {"PID_DIRECTORY": str(tmp_path)}).run(stages, timeout_seconds)
        return {finished.stage.name: finished.exit_code for finished in exits}

    return run


def test_other_stages_pause_during_exclusive_use_and_resume_after_it(run_stages):
    timer = """
wait_until((directory / "other").exists)
with acquire_exclusive_use():
    wait_until(lambda: get_state("other") == "T")
write_pid_file("timed")
wait_until((directory / "resumed").exists)
"""
    other = 'wait_until((directory / "timed").exists); write_pid_file("resumed")'
    assert run_stages(create_stage("timer", timer), create_stage("other", other)) == {"timer": 0, "other": 0}


@pytest.mark.parametrize(
    "fault, settings, exit_code", [("os._exit(3)", {}, 3), (HANG, {"exclusive_timeout_seconds": 0.5}, None)]
)
def test_crash_or_hang_during_exclusive_use_resumes_other_stages(run_stages, fault, settings, exit_code):
    timer = f'wait_until((directory / "other").exists)\nwith acquire_exclusive_use():\n    {fault}'
    other = 'wait_until(lambda: (directory / "timer").exists() and get_state("timer") == "exited")'
    exit_codes = run_stages(create_stage("timer", timer, **settings), create_stage("other", other))
    assert exit_codes == {"timer": exit_code, "other": 0}


def test_exclusive_use_waits_for_may_hang_stage(run_stages):
    hanging = create_stage("hanging", HANG, may_hang=True, timeout_seconds=1)
    timer = create_stage("timer", 'with acquire_exclusive_use():\n    assert get_state("hanging") == "exited"')
    assert run_stages(hanging, timer) == {"hanging": None, "timer": 0}


@pytest.mark.parametrize("requirement", [{"gpu_gigabytes": 30}, {"core_count": 4}, {"after": "first"}])
def test_stage_waits_for_memory_cores_and_predecessor(run_stages, requirement):
    first = create_stage("first", HANG, timeout_seconds=0.7)
    second = create_stage("second", 'assert get_state("first") == "exited"', **requirement)
    assert list(run_stages(first, second).items()) == [("first", None), ("second", 0)]


def test_overall_timeout_kills_running_stages_and_skips_waiting_ones(run_stages, tmp_path):
    assert run_stages(create_stage("slow", HANG), create_stage("next"), core_count=1, timeout_seconds=0.2) == {}
    assert not (tmp_path / "next").exists()
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "slow").read_text()), 0)
