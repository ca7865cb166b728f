"""A process that has run kernels exits with nothing on stderr."""

import os
import subprocess
import sys

SCRIPT = """
import timm, torch
import spq_kernels
from spq_kernels.plans.targets import TARGETS
from spq_kernels.runtime.program_cache import get_executor, override_executor
from spq_kernels.testing.fake_device import DryRunExecutor, create_null_executor
from spq_runtime.tools.benchmark.launch_listing import build_meta_model, make_meta_images

get_executor(torch.device("cpu"))
with override_executor(create_null_executor(TARGETS["sm_86"])):
    spq_kernels.mean_tokens(torch.zeros(1, 4, 64))
with override_executor(DryRunExecutor(TARGETS["sm_86"])):
    model = build_meta_model(timm.create_model("deit_tiny_patch16_224", depth=1, device="meta"))
    model(make_meta_images(model, 1))
"""


def test_exit_with_cached_programs_reports_no_leaks():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    process = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (0, "")
