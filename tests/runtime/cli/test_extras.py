"""The commands in an installation without the `plot` extra."""

import re
import subprocess
import sys
import tomllib

import pytest

from bench.report.pages import ROOT

OPTIONAL = ["matplotlib"]
SCRIPT = f"""
import sys
sys.modules.update(dict.fromkeys({OPTIONAL}))
from spq_runtime.cli import main
name, images, file = sys.argv[1:]
for command in (
    ["quantize", name, "-o", file],
    ["eval", file],
    ["predict", file, "-o", file + ".jsonl"],
    ["inspect", file],
    ["bench", file, "--contender=predicted", "--batch-size=8", "--rounds=5"],
):
    assert main([*command, "--images", images]) == 0, command
"""


def test_commands_run_without_optional_dependencies(pretrained_name, image_directory, tmp_path):
    command = [sys.executable, "-c", SCRIPT, pretrained_name, image_directory, tmp_path / "model.safetensors"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr


@pytest.mark.parametrize(
    "arguments, extra",
    [
        (["bench", "vit_tiny_patch16_224", "--images", ".", "--plot", "speed.png"], "plot"),
        (["inspect", "absent.safetensors", "--images", ".", "--plot", "scales.png"], "plot"),
    ],
)
def test_missing_extra_is_reported_before_model_is_opened(run_cli_expecting_error, monkeypatch, arguments, extra):
    for module in (*OPTIONAL, "spq_runtime.tools.checkpoints.model_factory"):  # so no model can be opened
        monkeypatch.setitem(sys.modules, module, None)
    reported_extra, package = re.search(
        r"`(\w+)` extra.*`pip install (.*)`", run_cli_expecting_error(*arguments)
    ).groups()
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert reported_extra == extra and project["optional-dependencies"][extra][0].startswith(package)
    assert not any(requirement.startswith(package) for requirement in project["dependencies"])
