import json
import os
import re
import shutil
import subprocess
import sys
from fnmatch import fnmatchcase
from pathlib import Path
from tempfile import mkdtemp

import pytest

from bench.model_names import VIT_S
from bench.report import speed_page
from bench.report.pages import ROOT
from bench.report.speed_page import README, SPEED_PAGE
from bench.speed import measured_plans, stage_list
from bench.speed.gpu_report import Report
from bench.speed.scheduler import SCRATCH, FinishedStage, Scheduler, Stage
from bench.speed.stage_list import HEADLINE_MODELS, JUNIT_FILENAME, LARGE_TEST_KEYWORD, OUTPUT_FILENAME
from bench.speed.stage_records import make_stage_record
from bench.speed.stages import STAGE_KINDS
from bench.speed.targets import evaluate_targets
from spq_kernels.plans import cache
from spq_kernels.plans.attention import AttentionProblem
from spq_kernels.plans.targets import TARGETS
from spq_runtime.tools.benchmark.baselines import AUTOTUNE_MODE
from spq_runtime.tools.benchmark.variants import SPQ_VARIANTS

HEADER = {"gpu": "Some GPU", "versions": {"torch": "1"}, "commit": None, "source": "a", "plans": "default"}


@pytest.fixture(scope="module")
def dry_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dry-run")
    command = ["make", "gpu-report", f"PYTHON={sys.executable}", "ARGS=--rehearse"]
    environment = os.environ | {"TMPDIR": str(directory)}
    environment.pop("PYTEST_XDIST_WORKER", None)  # pytest-benchmark disables itself under xdist
    process = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    files = list(directory.glob("spq-dry-run-*/*.json"))
    assert files, process.stdout + process.stderr
    results = json.loads(files[0].read_text())
    assert process.returncode == 0, [stage.get("log") for stage in results["stages"].values()]
    return results, files[0].parent


def make_fake_gpu_report(*runs):
    """Relabel dry-run rows as a GPU's report of ViT-S, to check that the targets read the keys that stages write."""
    stages = {}
    for index, run in enumerate(runs):
        rows = [
            row | {"batch_size": size, "weights_megabytes": 1, "peak_megabytes": 1 + (row["contender"] == "timm")}
            for row in run["latency"]
            for size in (1, 64)
        ]
        overrides = {"model": VIT_S, "backend": "triton", "compile": {"mode": AUTOTUNE_MODE}, "latency": rows}
        stages[index] = {"result": run | overrides}
    return {"gpu": "NVIDIA H100 PCIe", "stages": stages}


@pytest.mark.slow
def test_dry_run_exercises_every_stage_kind(dry_run):
    results, directory = dry_run
    _, profile, tuning, sm86, attention, startup, float_benchmark, scales, torchao, suites = (
        stage.get("result") for stage in results["stages"].values()
    )
    assert "attention" in {launch["name"] for launch in profile["profiles"][0]["launches"]}
    (cache_file,) = directory.glob("gpu-report/*/tune-*/*.json")
    assert tuning["tuned"] and tuning["winners"]["entries"] == json.loads(cache_file.read_text())
    with pytest.raises(SystemExit, match="not timed on a GPU"):
        measured_plans.main(*directory.glob("*.json"))
    assert sm86["verified"][0]["int4_launch_count"] > 0
    default, *others = attention["attention"]
    assert default["default"] and others and all(row["tops"] > 0 and not row["default"] for row in others)
    assert [row["batch_size"] for row in startup["startup"]] == list(range(1, 9))
    float_variants, scale_variants = ([row["contender"] for row in run["latency"]] for run in (float_benchmark, scales))
    assert float_variants == ["static", "predicted", "plain", "w4a4", "timm", "timm-graphed", "timm-compiled"]
    assert [row["contender"] for row in torchao["latency"]] == ["predicted", "plain", "torchao"]
    assert {*float_variants[:4], *scale_variants} == set(SPQ_VARIANTS)
    assert len({run["identity"]["digest"] for run in (startup, float_benchmark, scales)}) == 3
    kinds = {case["name"].split("[")[0] for case in suites["benchmarks"]}
    assert {"test_matmul", "test_whole_model", "test_model"} <= kinds
    assert {target["measured"] for target in results["targets"]} == {None}  # a CPU measures no target
    assert "| rehearsal | 8 |" in (directory / SPEED_PAGE).read_text() and list(directory.glob("docs/*.png"))
    assert "speed-cpu" in (directory / README).read_text()
    assert "| rehearsal |" not in (ROOT / SPEED_PAGE).read_text() and "speed-cpu" not in (ROOT / README).read_text()

    # This is not a separate test, since each pytest worker would repeat the dry run.
    report = make_fake_gpu_report(float_benchmark, scales, torchao)
    measured = {target["name"]: target["measured"] for target in evaluate_targets(report) if VIT_S in target["name"]}
    assert f"Speedup on torchao at its best: {VIT_S}" in measured and None not in measured.values()
    assert "| ≤ 0.60× | 0.50×; met on 1 of 1; 6 unmeasured |" in speed_page.format_target_table([report])


def create_stage(name, environment=None, **result):
    """Return a stage that writes `result`, plus a `run` ID that differs each time."""
    code = f"import json, sys, uuid; json.dump({result!r} | {{'run': str(uuid.uuid4())}}, open(sys.argv[1], 'w'))"
    return Stage(name, ["-c", code, f"{SCRATCH}/{OUTPUT_FILENAME}"], environment or {})


@pytest.fixture
def run_report(tmp_path):
    """The function returns whether the stages passed, and the saved stages. `current` replaces the digest check."""
    speed_page.copy_pages(tmp_path)

    def run(planned, stages, rerun=False, **changes):
        report = Report(HEADER | changes, planned, tmp_path, tmp_path, tmp_path / "output")
        report.load_previous("no-plans", lambda identities, _: [identity["current"] for identity in identities])
        passed = report.run(stages, Scheduler(1, 0, {}), 60, rerun)
        assert (tmp_path / "output" / report.path.name).read_text() == report.path.read_text()
        return passed, json.loads(report.path.read_text())["stages"]

    return run


def test_report_resumes_unless_versions_or_plans_differ(run_report, tmp_path):
    crash, first, second = Stage("crash", ["-c", "raise SystemExit('no device')"]), *map(create_stage, "12")
    planned = crash, first, second
    passed, before = run_report(planned, [crash, first])
    assert not passed and "no device" in before["crash"]["log"] and before["2"] == {"status": "not run"}
    assert "Stages that failed: `crash`" in (tmp_path / SPEED_PAGE).read_text()
    passed, after = run_report(planned, [first, second])
    assert passed and after["1"] == before["1"] and after["2"]["status"] == "passed"
    assert run_report(planned, [first], rerun=True)[1]["1"] != before["1"]
    for change in ({"versions": {"torch": "2"}}, {"plans": "tuned"}):
        run_report(planned, [first])
        assert run_report(planned, [second], **change)[1]["1"] == {"status": "not run"}


def test_source_change_keeps_only_results_with_identical_machine_code(run_report):
    same, changed = (create_stage(name, identity={"current": name == "same"}) for name in ("same", "changed"))
    planned = same, changed, create_stage("tests"), create_stage("new")
    _, before = run_report(planned, planned[:3])
    _, after = run_report(planned, planned[3:], source="b")
    assert after["same"] == before["same"] and after["changed"] == after["tests"] == {"status": "not run"}


def test_resumed_report_restores_tuned_plans(run_report, tmp_path):
    tune = create_stage("tune", {"SPQ_CACHE": str(tmp_path / "plans")}, winners={"file": "f", "entries": {"a": "b"}})
    run_report([tune], [tune])
    run_report([tune], [])
    assert json.loads((tmp_path / "plans" / "f").read_text()) == {"a": "b"}


def test_tuned_plans_of_passed_stages_become_defaults(tmp_path, monkeypatch):
    target, path = TARGETS["sm_90"], tmp_path / "measured" / "plans.json"
    for module in (cache, measured_plans):
        monkeypatch.setattr(module, "get_measured_path", lambda _: path)
    problems = [AttentionProblem(rows, 197, 224, 64, False, "uniform", "uniform") for rows in (6, 384, 768)]
    winners = [problem.list_plans(target)[1] for problem in problems]
    before = [cache.get_default_plan(problem, target) for problem in problems]
    assert not set(before) & set(winners)
    for problem, plan, status in zip(problems, winners, ("passed", "passed", "failed"), strict=True):
        result = {"winners": {"target": target._asdict(), "entries": {repr(problem.rounded): repr(plan)}}}
        written = measured_plans.write_measured_plans({"tune": {"status": status, "result": result}})
        assert written == (path if status == "passed" else None)
    cache.clear_plan_cache()
    assert [cache.get_default_plan(problem, target) for problem in problems] == [*winners[:2], before[2]]


@pytest.mark.parametrize(
    "code, file, text, status, result",
    [
        (None, OUTPUT_FILENAME, '{"half', "timed out", None),
        (0, "log", "", "nothing to run", None),
        (0, JUNIT_FILENAME, '<testcase><skipped message="needs 14 GB"/></testcase>', "skipped", None),
        (0, OUTPUT_FILENAME, '{"latency": [{"contender": "plain", "error": "wrong"}]}', "failed", None),
        (0, OUTPUT_FILENAME, '{"verified": [{"batch_size": 1, "error": "wrong"}]}', "failed", None),
        (0, OUTPUT_FILENAME, '{"attention": [{"batch_size": 1, "error": "wrong"}]}', "failed", None),
        (5, JUNIT_FILENAME, "<suite/>", "nothing to run", None),
        (
            1,
            JUNIT_FILENAME,
            '<suite><testcase/><testcase><skipped message="needs 14 GB"/></testcase>'
            '<testcase classname="a" name="b"><failure/></testcase></suite>',
            "failed",
            {"passed": 1, "failed": ["a.b"], "skipped": {"needs 14 GB": 1}},
        ),
    ],
)
def test_stage_record_has_status_and_result(tmp_path, code, file, text, status, result):
    (tmp_path / "log").touch()
    (tmp_path / file).write_text(text)
    stage_record = make_stage_record(FinishedStage(Stage("some", []), code, 1, tmp_path))
    assert stage_record["status"] == status and (result is None or stage_record["result"] == result)


@pytest.mark.parametrize("tuned", [False, True])
def test_gpu_stages_have_unique_names_and_valid_references(tuned):
    stages = stage_list.build_gpu_stages(Path("work"), 8, tuned)
    names = [stage.name for stage in stages]
    files = [argument for stage in stages for argument in stage.arguments if argument.endswith(".py")]
    assert files and all((ROOT / file).exists() for file in files) and len(set(names)) == len(names)
    assert any(
        re.search(rf"def test_\w*{LARGE_TEST_KEYWORD}", file.read_text()) for file in ROOT.glob("tests/runtime/**/*.py")
    )
    assert {stage.arguments[2] for stage in stages if "bench.speed.stages" in stage.arguments} == set(STAGE_KINDS)
    for stage in stages:
        assert not stage.after or any(fnmatchcase(name, stage.after) for name in names)
        assert not fnmatchcase(stage.name, stage.after)
        if stage.name.startswith("race-"):
            assert (stage.after in names) == ("SPQ_CACHE" in stage.environment) == tuned


def test_headline_stages_fit_concurrently_in_16_cores_and_78_gigabytes():
    expected = {
        f"{kind}-{model}-{size}" for kind in ("race", "tune") for model in HEADLINE_MODELS for size in (64, 1)
    } | {"test-unproven", "test-kernels", "test-models"}
    first = stage_list.build_gpu_stages(Path("work"), 16)[: len(expected)]
    assert {stage.name for stage in first} == expected and not any(stage.after for stage in first)
    assert sum(stage.core_count for stage in first) <= 16 and sum(stage.gpu_gigabytes for stage in first) <= 78


def test_only_setup_blocks_are_granted_while_may_hang_stage_runs(tmp_path):
    process, log = tmp_path / "done", tmp_path / "log"
    wait = f"import os, time\nwhile not os.path.exists({str(process)!r}): time.sleep(0.01)\nopen({str(log)!r}, 'w')"
    blocks = f"""
import os
from bench.speed.exclusive import acquire_exclusive_use
with acquire_exclusive_use(): open({str(process)!r}, 'w')
with acquire_exclusive_use(): assert os.path.exists({str(log)!r})
"""
    stages = [Stage("hanging", ["-c", wait], may_hang=True), Stage("race", ["-c", blocks], setup_blocks=1)]
    assert [(finished.stage.name, finished.exit_code) for finished in Scheduler(2, 0, {}).run(stages, 60)] == [
        ("hanging", 0),
        ("race", 0),
    ]


COMPILED_CHECKS = """
import json

import torch

from bench.speed.attention import create_attention_call
from bench.speed.result_identity import Workload, compute_identity, is_current
from bench.speed.sm86_check import RTX_3090, PtxExecutor
from spq_kernels.runtime.driver import Driver
from spq_kernels.runtime.program_cache import override_executor
from spq_kernels.plans import cache
from spq_kernels.testing.fake_device import _NullDriverApi

images, api = [], _NullDriverApi()
api.cuModuleLoadData = lambda image: (images.append(image) or 0, 0)
call = create_attention_call(1, torch.device("cpu"))
with override_executor(PtxExecutor(RTX_3090, Driver(0, api), lambda: 0)):
    call.run()
    ((problem, plan),) = call.record_launches().plans.items()
assert len(images) == 1 and b".target sm_86" in images[0] and images[0].index(0) == len(images[0]) - 1
identity = json.loads(json.dumps(compute_identity(Workload("attention", [1]), RTX_3090)))
cache.save_tuned_plans({problem: problem.list_plans(RTX_3090)[-1]}, RTX_3090)
assert is_current(identity, "no-plans") and not is_current(identity, str(cache.get_cache_path(RTX_3090).parent))
print(identity["digest"])
"""


def test_digest_depends_on_machine_code_and_plans_but_not_source_text(tmp_path):
    """Run subprocesses on a copy of the kernels, since this process may have defined them for the interpreter."""
    shutil.copytree(ROOT / "kernels", tmp_path / "kernels")
    source = tmp_path / "kernels/spq_kernels/gpu/attention.py"
    original = source.read_text()

    def compute_digest(text):
        source.write_text(text)
        path = os.pathsep.join([str(tmp_path / "kernels"), str(ROOT), os.environ.get("PYTHONPATH", "")])
        environment = os.environ | {"PYTHONPATH": path, "SPQ_CACHE": mkdtemp(dir=tmp_path), "CUDA_VISIBLE_DEVICES": ""}
        process = subprocess.run(
            [sys.executable, "-c", COMPILED_CHECKS], env=environment, capture_output=True, text=True
        )
        assert process.returncode == 0, process.stderr
        return process.stdout

    digest = compute_digest(original)
    assert "def _attention_kernel" in original and "coordinates(params, reverse_order)" in original
    assert compute_digest("# A comment.\n" + re.sub(r"\b_attention_kernel", "_renamed_kernel", original)) == digest
    assert (
        compute_digest(original.replace("coordinates(params, reverse_order)", "coordinates(params, 1 - reverse_order)"))
        != digest
    )
