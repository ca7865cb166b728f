"""Convert a finished stage's output files to its record in the GPU report."""

import json
from pathlib import Path
from xml.etree import ElementTree

from pytest import ExitCode

from bench.report.pages import ROOT, Json
from bench.speed.scheduler import FinishedStage
from bench.speed.stage_list import JUNIT_FILENAME, OUTPUT_FILENAME

DONE_STATUSES = ("passed", "nothing to run")  # a later run repeats stages with any other status
FAILURE_STATUSES = ("failed", "timed out")


def _summarize_benchmarks(result: Json) -> Json:
    """Reduce pytest-benchmark's output to quartiles in milliseconds per call. Return any other `result` unchanged."""
    if "benchmarks" not in result:
        return result
    return {
        "benchmarks": [
            {"name": case["name"], "group": case["group"]}
            | {key: 1e3 * case["stats"][key] / case["extra_info"]["calls"] for key in ("median", "q1", "q3")}
            for case in result["benchmarks"]
        ]
    }


def _read_test_outcomes(path: Path) -> Json:
    outcomes: Json = {"passed": 0, "failed": [], "skipped": {}}
    for case in ElementTree.parse(path).iter("testcase"):
        if (skip := case.find("skipped")) is not None:
            outcomes["skipped"][skip.get("message")] = outcomes["skipped"].get(skip.get("message"), 0) + 1
        elif case.find("failure") is not None or case.find("error") is not None:
            outcomes["failed"].append(f"{case.get('classname')}.{case.get('name')}")
        else:
            outcomes["passed"] += 1
    return outcomes


def list_failures(result: Json) -> list[str]:
    rows = result.get("latency", ())
    failures = [f"{row['contender']} failed: {row['error']}" for row in rows if "error" in row]
    checked = (*result.get("attention", ()), *result.get("verified", ()))
    failures += [f"wrong at batch {row['batch_size']}: {row['error']}" for row in checked if "error" in row]
    failures += [f"wrong plans for {row['problem']}" for row in result.get("tuned", ()) if row["wrong"]]
    failures += [
        f"dependent launch is wrong at batch {row['batch_size']}" for row in result.get("dependent", ()) if row["wrong"]
    ]
    return failures + [f"{name} failed" for name in result.get("failed", ())]


def list_skip_reasons(result: Json) -> list[str]:
    """Return a line for each reason that tests were skipped."""
    return [f"{count} skipped: {reason}" for reason, count in result.get("skipped", {}).items()]


def _get_status(exit_code: int | None, result: Json) -> str:
    if exit_code is None:
        return "timed out"
    if (exit_code == ExitCode.NO_TESTS_COLLECTED and "passed" in result) or not (exit_code or result):
        return "nothing to run"
    if exit_code or list_failures(result):
        return "failed"
    return "skipped" if result.get("skipped") and not result["passed"] else "passed"


def _read_result(finished: FinishedStage) -> Json:
    output, junit = finished.scratch / OUTPUT_FILENAME, finished.scratch / JUNIT_FILENAME
    try:
        if junit.exists():
            return _read_test_outcomes(junit)
        return _summarize_benchmarks(json.loads(output.read_text())) if output.exists() else {}
    except (json.JSONDecodeError, ElementTree.ParseError):
        if finished.exit_code == 0:
            raise
        return {}  # the stage stopped while writing the file


def make_stage_record(finished: FinishedStage) -> Json:
    """Return the stage's `status`, `seconds` and `result`, and the end of its `log` if it failed or timed out."""
    result = _read_result(finished)
    status = _get_status(finished.exit_code, result)
    stage_record = {"status": status, "seconds": round(finished.seconds)} | ({"result": result} if result else {})
    if status in FAILURE_STATUSES:
        stage_record["log"] = (finished.scratch / "log").read_text(errors="replace")[-8000:].replace(str(ROOT), ".")
    return stage_record
