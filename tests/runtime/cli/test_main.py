import re
import subprocess
import sys

import pytest

import spq_kernels
import spq_runtime as spq
from bench.report.pages import ROOT
from spq_runtime.cli import main


def test_help_does_not_import_torch():
    script = "import sys, spq_launcher; spq_launcher.main(['--help']); sys.exit('torch' in sys.modules)"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert "quantize" in result.stdout


def test_version_matches_latest_changelog_release(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"spq {spq.__version__}\n"
    assert re.findall(r"^## ([\d.]+)$", (ROOT / "CHANGELOG.md").read_text(), re.M)[0] == spq.__version__


def test_no_arguments_print_help(capsys):
    assert main([]) == 0
    assert "Usage" in capsys.readouterr().out


@pytest.mark.parametrize(
    "arguments, message",
    [(["quantise"], "quantize"), (["eval", "m", "--imges", "d"], "--images"), (["eval", "m"], "--images")],
)
def test_usage_errors_are_one_line(run_cli_expecting_error, arguments, message):
    assert message in run_cli_expecting_error(*arguments)


def make_failing_backend(error):
    def backend(device):
        raise error

    return backend


@pytest.mark.parametrize(
    "error, message", [(KeyboardInterrupt(), "interrupted"), (spq_kernels.DeviceError("sm_75"), "sm_75")]
)
def test_interrupt_and_device_error_are_one_line(run_cli_expecting_error, monkeypatch, error, message):
    monkeypatch.setattr(spq_kernels, "backend", make_failing_backend(error))
    assert message in run_cli_expecting_error("demo")


def test_unexpected_error_propagates(monkeypatch):
    monkeypatch.setattr(spq_kernels, "backend", make_failing_backend(RuntimeError("a bug")))
    with pytest.raises(RuntimeError, match="a bug"):
        main(["demo"])
