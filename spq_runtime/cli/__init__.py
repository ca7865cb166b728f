"""The `spq` command. Each subcommand imports torch only when it runs, which keeps `--help` fast."""

import os
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from spq_runtime import __version__
from spq_runtime.cli.bench import bench
from spq_runtime.cli.compare import compare
from spq_runtime.cli.compile import compile_kernels
from spq_runtime.cli.demo import demo
from spq_runtime.cli.evaluate import evaluate
from spq_runtime.cli.inspect import inspect
from spq_runtime.cli.kernels import kernels
from spq_runtime.cli.options import expand_model_kwargs
from spq_runtime.cli.predict import predict
from spq_runtime.cli.quantize import quantize
from spq_runtime.cli.tune import tune
from spq_runtime.errors import SpqError, escape_control_characters

INTERRUPTED_STATUS = 130  # the status that typer returns after Ctrl-C

app = typer.Typer(
    help="Quantize a timm Vision Transformer and run it on fused integer kernels.",
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("demo")(demo)
app.command("quantize")(quantize)
app.command("eval")(evaluate)
app.command("compare")(compare)
app.command("predict")(predict)
app.command("inspect")(inspect)
app.command("bench")(bench)
app.command("tune")(tune)
app.command("compile")(compile_kernels)
app.command("kernels")(kernels)


def _print_version(requested: bool) -> None:
    if requested:
        print(f"spq {__version__}")
        raise typer.Exit


@app.callback()
def _declare_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    """Declare the options that precede a subcommand."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command in `arguments` (default `sys.argv[1:]`) and return its exit status.

    An expected failure prints one line on stderr instead of a traceback.
    """
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")  # the hub logs every retry of a failed download
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        status = app([*expand_model_kwargs(arguments)] or ["--help"], prog_name="spq", standalone_mode=False)
    except typer.TyperException as error:
        return _report_error(f"{error.format_message().rstrip('.')}; see --help", error.exit_code)
    except SpqError as error:
        return _report_error(str(error))
    except RuntimeError as error:
        from spq_kernels import DeviceError

        if not isinstance(error, DeviceError):
            raise
        return _report_error(str(error))
    return _report_error("interrupted", status) if status == INTERRUPTED_STATUS else status or 0


def _report_error(message: str, status: int = 1) -> int:
    print("spq:", *map(escape_control_characters, message.split()), file=sys.stderr)
    return status
