"""The GPU report's stages, in order of priority."""

from pathlib import Path
from typing import Any

from bench.model_names import (
    ATTENTION,
    ATTENTION_BATCH_SIZE,
    DEIT_B,
    DEIT_S,
    DEIT_T,
    DINOV2,
    DRY_RUN_MODEL,
    LONG_MODELS,
    OTHER_BATCH_SIZES,
    SWIN_B,
    SWIN_S,
    SWIN_T,
    VIT_B,
    VIT_L,
    VIT_S,
    get_batch_sizes,
)
from bench.speed.scheduler import SCRATCH, Stage

OUTPUT_FILENAME, JUNIT_FILENAME = "output.json", "junit.xml"  # in a stage's scratch directory
LARGE_TEST_KEYWORD = "more_than_2_pow_31"  # part of the name of the tests that need 14 GB
# GPU memory to reserve for a benchmark at the target's batch size: the variants' estimated peaks, plus a margin.
GIGABYTES = {DEIT_T: 4, VIT_S: 5, DEIT_S: 5, VIT_B: 8, DEIT_B: 8, SWIN_S: 9, SWIN_B: 12, VIT_L: 10, DINOV2: 8}
SMALL_GIGABYTES = 4
HEADLINE_MODELS = (VIT_B, VIT_S)
HEADLINE_BENCHMARKS = "race-vit_*_patch16_224-*"

_PYTEST = ["-m", "pytest", "-p", "no:cacheprovider", "--tb=short"]
# A test that hangs kills its worker, and xdist continues in a new one. The timeout includes pauses.
_TEST_TIMEOUT = ["-v", "-o", "faulthandler_timeout=120", "-o", "faulthandler_exit_on_timeout=true"]


def _make_test_stage(name: str, *arguments: str, worker_count: int = 1, **settings: Any) -> Stage:
    parallel = ["-n", str(worker_count), "--dist", "worksteal"] * (worker_count > 1)
    command = [*_PYTEST, f"--junitxml={SCRATCH}/{JUNIT_FILENAME}", *parallel, *arguments]
    return Stage(f"test-{name}", command, core_count=worker_count, **settings)


def _make_suite_stage(name: str, path: str) -> Stage:
    return Stage(f"suite-{name}", [*_PYTEST, path, f"--benchmark-json={SCRATCH}/{OUTPUT_FILENAME}"], gpu_gigabytes=8)


def _make_measurement_stage(kind: str, model: str, *batch_sizes: int) -> Stage:
    """Return a `bench.speed.stages` stage. Only `race`, `scales` and `shapes` stages hold many models at once."""
    sizes = [str(size) for size in batch_sizes or get_batch_sizes(model)]
    is_small = sizes in (["1"], ["3"]) or (kind not in ("race", "scales", "shapes") and model not in LONG_MODELS)
    arguments = ["-m", "bench.speed.stages", kind, model, f"{SCRATCH}/{OUTPUT_FILENAME}", *sizes]
    name = "-".join([kind, *[model] * (model != ATTENTION), "+".join(sizes)])
    return Stage(name, arguments, gpu_gigabytes=SMALL_GIGABYTES if is_small else GIGABYTES.get(model, 0))


def _set_plan_cache(stage: Stage, directory: Path | str, **variables: str) -> Stage:
    return stage._replace(environment={"SPQ_CACHE": str(directory), **variables})


def build_dry_run_stages(work_directory: Path) -> list[Stage]:
    interpreted = [_make_measurement_stage(kind, DRY_RUN_MODEL, 1) for kind in ("profile", "tune", "sm86-w4a4")]
    interpreted.append(_make_measurement_stage("attention-plans", ATTENTION, 1))
    return [
        _make_test_stage("models", "-q", "-n", "0", "-m", "gpu", "--collect-only", "tests/runtime/test_gpu.py"),
        *(_set_plan_cache(stage, work_directory / stage.name, TRITON_INTERPRET="1") for stage in interpreted),
        *(_make_measurement_stage(kind, DRY_RUN_MODEL) for kind in ("startup", "race", "scales", "torchao")),
        _make_suite_stage("all", "bench"),
    ]


def build_gpu_stages(work_directory: Path, core_count: int, tuned: bool = False) -> list[Stage]:
    """Return a GPU's stages. The benchmarks use the plans tuned under `work_directory` if `tuned`, else the defaults.

    On 16 cores, every stage up to the headline models' `tune` starts at once. Later stages that pause the others
    often, or for long, wait for the benchmarks.
    """
    worker_count = min(3, max(1, core_count // 5))

    def make_tuning_stage(model: str, size: int) -> Stage:
        stage = _make_measurement_stage("tune", model, size)._replace(
            after="" if model in HEADLINE_MODELS else HEADLINE_BENCHMARKS
        )
        return _set_plan_cache(stage, work_directory / stage.name)

    def make_benchmark_stage(model: str, size: int, kind: str = "race") -> Stage:
        # The first exclusive block of a stage with baselines only lets cuDNN choose its convolution.
        stage, tuning = (
            _make_measurement_stage(kind, model, size)._replace(setup_blocks=int(kind != "scales")),
            make_tuning_stage(model, size).name,
        )
        if not tuned or kind == "shapes":
            return stage
        return _set_plan_cache(stage, work_directory / tuning, SPQ_REPORT_TUNED="1")._replace(after=tuning)

    secondary_models, late_models = (DEIT_T, SWIN_S), (SWIN_B, DEIT_S, DEIT_B)
    early_models = *HEADLINE_MODELS, *secondary_models
    startup = _set_plan_cache(
        _make_measurement_stage("startup", VIT_S, 64), SCRATCH, TRITON_CACHE_DIR=f"{SCRATCH}/triton"
    )
    model_test_arguments = "-m", "gpu and not unproven", "--ignore=tests/kernels", "-k"
    unproven_arguments = "-m", "unproven", *_TEST_TIMEOUT
    return [
        *(make_benchmark_stage(model, size) for model in HEADLINE_MODELS for size in (64, 1)),
        _make_test_stage(
            "unproven",
            *unproven_arguments,
            worker_count=2,
            gpu_gigabytes=SMALL_GIGABYTES,
            timeout_seconds=180,
            may_hang=True,
        ),
        _make_test_stage(
            "kernels",
            "tests/kernels",
            "-m",
            "not unproven and not compiled",
            worker_count=min(2, worker_count),
            gpu_gigabytes=2,
        ),
        _make_test_stage(
            "models",
            *model_test_arguments,
            f"not {LARGE_TEST_KEYWORD}",
            worker_count=worker_count,
            gpu_gigabytes=3 * worker_count,
        ),
        *(make_tuning_stage(model, size) for model in HEADLINE_MODELS for size in (64, 1)),
        *(make_benchmark_stage(model, 64) for model in reversed(secondary_models)),
        *(make_benchmark_stage(model, 16) for model in LONG_MODELS),
        *(make_benchmark_stage(model, 64, "torchao") for model in HEADLINE_MODELS),
        _make_measurement_stage("attention", ATTENTION, ATTENTION_BATCH_SIZE),
        *(_make_measurement_stage("profile", model) for model in HEADLINE_MODELS),
        *(_make_measurement_stage(kind, model) for kind in ("sm86-w8a8", "sm86-w4a4") for model in (VIT_S, SWIN_T)),
        _make_measurement_stage("attention-plans", ATTENTION, ATTENTION_BATCH_SIZE),
        *(make_benchmark_stage(model, 1) for model in secondary_models),
        *(make_benchmark_stage(VIT_S, size, "shapes") for size in OTHER_BATCH_SIZES),
        _make_test_stage("large", *model_test_arguments, LARGE_TEST_KEYWORD, gpu_gigabytes=16),
        *(_make_measurement_stage("profile", model) for model in (*secondary_models, *LONG_MODELS)),
        *(
            make_tuning_stage(model, size)
            for model in (*secondary_models, *LONG_MODELS)
            for size in get_batch_sizes(model)
        ),
        *(make_benchmark_stage(model, 64, "float8") for model in HEADLINE_MODELS),
        *(make_benchmark_stage(model, size, "scales") for size in (64, 1) for model in early_models),
        *(make_benchmark_stage(model, 64, kind) for kind in ("torchao", "float8") for model in secondary_models),
        *(make_benchmark_stage(model, size) for size in (64, 1) for model in late_models),
        startup._replace(exclusive_timeout_seconds=300, after="race-*"),
        *(make_benchmark_stage(model, 64, kind) for kind in ("torchao", "float8", "scales") for model in late_models),
        *(make_tuning_stage(model, size) for model in late_models for size in (64, 1)),
        *(
            _make_suite_stage(name, f"bench/speed/test_{name}.py")._replace(after="race-*")
            for name in ("ops", "scales", "models")
        ),
    ]
