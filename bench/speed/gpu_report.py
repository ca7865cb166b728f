"""Test, tune and benchmark on this GPU; write bench/results/<gpu>.json and the speed results in the docs."""

import hashlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from tempfile import mkdtemp
from time import monotonic
from typing import Annotated

import torch
import typer

from bench.report.pages import ROOT, Json
from bench.report.speed_page import copy_pages, write_pages
from bench.speed import stage_list
from bench.speed.measured_plans import collect_winners, write_measured_plans
from bench.speed.result_identity import check_identities
from bench.speed.scheduler import Scheduler, Stage
from bench.speed.stage_records import (
    DONE_STATUSES,
    FAILURE_STATUSES,
    list_failures,
    list_skip_reasons,
    make_stage_record,
)
from bench.speed.targets import evaluate_targets
from spq_kernels import DeviceError, backend
from spq_runtime.errors import ConfigError
from spq_runtime.tools.benchmark.runner import describe_environment
from spq_runtime.utils.extras import require_extra

SOURCES = ("spq_runtime", "kernels", "bench")
# The files that a cached calibration depends on.
CALIBRATION_SOURCES = (
    "spq_runtime/**/*.py",
    "spq_runtime/data/**/*.jpg",
    "kernels/spq_kernels/reference/*.py",
    "kernels/spq_kernels/operands.py",
    "bench/speed/workloads.py",
    "bench/accuracy/architectures.py",
)
ALL_SOURCES = (*(f"{directory}/**/*.py" for directory in SOURCES), "kernels/spq_kernels/plans/measured/*.json")
RESUME_KEYS = ("versions", "plans")  # earlier results are merged only if these header values are equal
OVERHEAD_SECONDS = 20  # reserved from the time budget for imports, stopping the stages and writing the pages
HOST_GIGABYTES_PER_CORE = 4  # a stage holds torch, a few copies of a model, and the compiler's workers
NOT_RUN: Json = {"status": "not run"}


def digest_files(patterns: Iterable[str]) -> str:
    files = sorted(path for pattern in patterns for path in ROOT.glob(pattern))
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in files)).hexdigest()[:16]


def get_commit() -> str | None:
    """Return HEAD's hash, with `-dirty` appended if the measured sources are modified, or None if git fails."""

    def run_git(*arguments: str) -> str:
        return subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True, check=True).stdout.strip()

    try:
        changed = run_git("status", "--porcelain", "--", *(f"{directory}/*.py" for directory in SOURCES))
        return run_git("rev-parse", "HEAD") + "-dirty" * bool(changed)
    except (OSError, subprocess.CalledProcessError):
        return None


class Report:
    """One GPU's results file in `results_directory`, and its copy in `output_directory`."""

    def __init__(
        self,
        header: Json,
        stages: Iterable[Stage],
        results_directory: Path,
        root: Path,
        output_directory: Path | None = None,
    ) -> None:
        self.path = results_directory / (re.sub(r"[^a-z0-9]+", "-", header["gpu"].lower()).strip("-") + ".json")
        self.paths = [directory / self.path.name for directory in (output_directory, results_directory) if directory]
        self.header, self.root, self.planned = header, root, {stage.name: stage for stage in stages}
        self.stages = dict.fromkeys(self.planned, NOT_RUN)

    def load_previous(self, plan_directory: str, check: Callable[[Sequence[Json], Sequence[str]], list[bool]]) -> None:
        """Load the file's results whose machine code is unchanged according to `check`, which wraps `check_identities`.

        `plan_directory` is the SPQ_CACHE of the stages that set none.
        """
        if not self.path.exists():
            return
        previous = json.loads(self.path.read_text())
        if differing := [key for key in RESUME_KEYS if previous.get(key) != self.header[key]]:
            print(f"{self.path.name} differs in {' and '.join(differing)}, so it is replaced.")
            return
        reusable = {
            name: stage_record
            for name, stage_record in previous["stages"].items()
            if name in self.planned and stage_record != NOT_RUN
        }
        directories = {name: self.planned[name].environment.get("SPQ_CACHE", plan_directory) for name in reusable}
        for name, winners in collect_winners(reusable).items():  # this machine may not have their caches
            Path(directories[name]).mkdir(parents=True, exist_ok=True)
            Path(directories[name], winners["file"]).write_text(json.dumps(winners["entries"]))
        if previous["source"] != self.header["source"]:  # the same source and versions compile to the same code
            names = [name for name, stage in reusable.items() if "identity" in stage.get("result", {})]
            current_flags = check(
                [reusable[name]["result"]["identity"] for name in names], [directories[x] for x in names]
            )
            reusable = {
                name: reusable[name] for name, is_current in zip(names, current_flags, strict=True) if is_current
            }
            print(f"The source has changed; {len(reusable)} of {len(names)} measurements have the same machine code.")
        self.stages |= reusable

    def save(self) -> None:
        results = self.header | {"stages": self.stages}
        text = json.dumps(self.header | {"targets": evaluate_targets(results)} | results, indent=1, ensure_ascii=False)
        for path in self.paths:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.with_suffix(".tmp").write_text(text + "\n", encoding="utf-8")
            path.with_suffix(".tmp").replace(path)

    def run(self, stages: list[Stage], scheduler: Scheduler, timeout_seconds: float, rerun: bool = False) -> bool:
        """Run the stages that are not done, or all of them if `rerun`. Return False if one failed or timed out."""
        stages = [stage for stage in stages if rerun or self.stages[stage.name]["status"] not in DONE_STATUSES]
        successes, start = [], monotonic()
        try:
            with closing(scheduler.run(stages, timeout_seconds)) as finished_stages:
                for index, finished in enumerate(finished_stages, 1):
                    stage_record = self.stages[finished.stage.name] = make_stage_record(finished)
                    result = stage_record.get("result", {})
                    line = f"[{index}/{len(stages)} at {monotonic() - start:.0f} s] {finished.stage.name}: "
                    line += f"{stage_record['status']}, {stage_record['seconds']} s"
                    print(line, *list_failures(result), *list_skip_reasons(result), sep="\n  ", flush=True)
                    successes.append(stage_record["status"] not in FAILURE_STATUSES)
                    self.save()
        finally:
            if successes:  # if no stage finished, leave the pages unchanged
                write_pages(self.root, self.path.parent)
        if remaining_count := len(stages) - len(successes):
            print(f"Time ran out with {remaining_count} stages left; run the same command to continue.")
        if successes or not stages:
            print(f"Results, and the log of each stage that did not pass: {self.path}")
        return all(successes)


def _count_usable_cores() -> int:
    gigabytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 1e9
    return max(1, min(len(os.sched_getaffinity(0)), int(gigabytes // HOST_GIGABYTES_PER_CORE)))


def _make_environment(work_directory: Path) -> dict[str, str]:
    path = os.pathsep.join(filter(None, (str(ROOT), str(ROOT / "kernels"), os.environ.get("PYTHONPATH"))))
    defaults = {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "2", "TORCHINDUCTOR_COMPILE_THREADS": "4"}
    environment = {name: os.environ.get(name, value) for name, value in defaults.items()}
    return environment | {
        "PYTHONPATH": path,
        "SPQ_REPORT_WORK": str(work_directory),
        "SPQ_CACHE": str(work_directory / "no-plans"),
    }


def _prepare_work_directory(work_directory: Path) -> None:
    """Create `work_directory`, and delete its siblings, which cache other versions' or sources' calibrations."""
    work_directory.mkdir(parents=True, exist_ok=True)
    for stale in set(work_directory.parent.iterdir()) - {work_directory}:
        shutil.rmtree(stale)


def main(
    minutes: Annotated[float, typer.Option(min=1, help="Stop after this long. A later run continues.")] = 15,
    only: Annotated[list[str] | None, typer.Option(help="Run the stages that match, such as 'race-*-64'.")] = None,
    again: Annotated[bool, typer.Option(help="Repeat stages that have passed.")] = False,
    tuned: Annotated[bool, typer.Option(help="Benchmark the tune stages' winners, not the default plans.")] = False,
    cores: Annotated[int | None, typer.Option(min=1, help="By default, all that have 4 GB of memory each.")] = None,
    names: Annotated[bool, typer.Option("--list", help="Name the stages and stop.")] = False,
    rehearse: Annotated[
        bool, typer.Option(help="Run on the CPU, on a tiny model, into a temporary directory.")
    ] = False,
    output_directory: Annotated[Path | None, typer.Option(help="Copy the results file here after each stage.")] = None,
    write_plans: Annotated[bool, typer.Option(help="At the end, make the tuning winners this GPU's defaults.")] = False,
) -> None:
    """Test, tune and benchmark on this GPU."""
    cores, deadline = cores or _count_usable_cores(), monotonic() + 60 * minutes - OVERHEAD_SECONDS
    if write_plans and rehearse:
        sys.exit("gpu-report: --write-plans needs a GPU's timings, so it excludes --rehearse")

    def build_stages(work_directory: Path) -> list[Stage]:
        if rehearse:
            return stage_list.build_dry_run_stages(work_directory)
        return stage_list.build_gpu_stages(work_directory, cores, tuned)

    selected_names = [
        stage.name for stage in build_stages(Path()) if any(fnmatch(stage.name, glob) for glob in only or "*")
    ]
    if not selected_names:
        sys.exit(f"gpu-report: no stage matches --only {only}; --list prints the stage names")
    if names:
        print(*selected_names, sep="\n")
        return
    try:
        require_extra("plot", "the report")
    except ConfigError as error:
        sys.exit(f"gpu-report: {error}")
    if rehearse:
        root = results_directory = scratch = Path(mkdtemp(prefix="spq-dry-run-"))
        copy_pages(root)
        gigabytes, device_variables = float("inf"), {"CUDA_VISIBLE_DEVICES": ""}
    else:
        try:
            backend("cuda")
        except DeviceError as error:
            sys.exit(f"gpu-report: {error} with --rehearse")
        root, results_directory, scratch = ROOT, ROOT / "bench" / "results", ROOT / "build"
        gigabytes, device_variables = torch.cuda.mem_get_info()[0] / 1e9, {}
    machine = describe_environment(torch.device("cpu" if rehearse else "cuda"))
    header = {"gpu": machine["device"], "versions": machine["versions"], "commit": get_commit()}
    header |= {"source": digest_files(ALL_SOURCES), "plans": "tuned" if tuned else "default"}
    work_directory = (
        scratch / "gpu-report" / "-".join((digest_files(CALIBRATION_SOURCES), *machine["versions"].values()))
    )
    _prepare_work_directory(work_directory)
    for number in (signal.SIGTERM, signal.SIGHUP):  # exit through `finally` blocks, which kill the paused stages
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    stages, environment = build_stages(work_directory), _make_environment(work_directory) | device_variables
    report = Report(header, stages, results_directory, root, output_directory)
    report.load_previous(environment["SPQ_CACHE"], partial(check_identities, core_count=cores))
    stages = [stage for stage in stages if stage.name in selected_names]
    passed = report.run(stages, Scheduler(cores, gigabytes, environment), deadline - monotonic(), again)
    if write_plans:
        if not (path := write_measured_plans(report.stages)):
            sys.exit("gpu-report: no tune stage has passed, so --write-plans has nothing to write")
        print(f"Default plans: {path}")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    typer.run(main)
