"""The `spq compile` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from spq_runtime.cli import options
from spq_runtime.cli.report import print_results


def compile_kernels(
    file: Annotated[str, Argument(help="A saved model: a file, a directory or hf-hub:OWNER/NAME.")],
    arch: Annotated[str, Option(help="The GPU architecture: sm_86 is an RTX 3090, sm_90 an H100.")],
    max_batch_size: Annotated[int, Option(help="The largest batch.")],
    output_directory: Annotated[Path, Option("--output", "-o", help="The directory for load(kernels=).")],
    max_image_size: Annotated[
        int | None, Option(help="The largest height and width, for a model that takes any size.")
    ] = None,
    plans: Annotated[Path | None, Option(help="A file of plans from `spq tune`, if not this machine's.")] = None,
    as_json: options.Json = False,
) -> None:
    """Compile all of a saved model's kernels ahead of time. Needs no GPU."""
    from spq_runtime.compilation import compile

    path = compile(
        file, output_directory, arch=arch, max_batch_size=max_batch_size, max_image_size=max_image_size, plans=plans
    )
    print_results({"file": str(path), "megabytes": path.stat().st_size / 1e6}, as_json)
