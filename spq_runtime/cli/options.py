"""Options that several commands share, and their parsers."""

import re
from argparse import Namespace
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from spq_runtime.config import Config, Scales
from spq_runtime.errors import ConfigError
from spq_runtime.utils.extras import require_extra

Model = Annotated[str, Argument(metavar="MODEL", help="A timm name, hf-hub:OWNER/NAME, or a saved model.")]
FloatModel = Annotated[str, Argument(metavar="MODEL", help="A timm name, or hf-hub:OWNER/NAME.")]
Images = Annotated[Path, Option(metavar="DIR", help="Directory of images, flat or nested.")]
Checkpoint = Annotated[Path | None, Option(metavar="WEIGHTS", help="Float weights, from torch.save or safetensors.")]
CheckpointKey = Annotated[
    str | None, Option(metavar="KEY", help="State dict to use if the checkpoint has several, such as teacher.")
]
ModelKwargs = Annotated[list[str] | None, Option(metavar="KEY=VALUE ...", help="Arguments for timm.create_model.")]
ClassMap = Annotated[Path | None, Option(metavar="FILE", help="Class names in the model's output order, one per line.")]
BatchSize = Annotated[int, Option(min=1, help="Images per forward pass.")]
BatchSizes = Annotated[
    list[int] | None, Option(min=1, metavar="N", help="Batch size; repeatable. Default on a GPU: 1, 8, 64 and 256.")
]
Workers = Annotated[int | None, Option(min=0, help="Processes that decode images. By default, up to one per core.")]
ImageSize = Annotated[int | None, Option(min=1, help="Image height and width, if not the model's default.")]
Bits = Annotated[str, Option(help="Weight and activation bits, each 2 to 8.")]
OptionalBits = Annotated[str | None, Option(help="For a timm name: weight and activation bits. Default w8a8.")]
OptionalScales = Annotated[Scales | None, Option(help="For a timm name: the scale mode. Default predicted.")]
HighPrecision = Annotated[
    float, Option(metavar="SHARE", help="Fraction of multiply-adds to keep at W8A8, in the most sensitive layers.")
]
Iterations = Annotated[int | None, Option(help="Gradient steps per block.")]
Schedule = Annotated[str, Option(help="Gradient step schedule: short or paper.")]
ImageCount = Annotated[int | None, Option(help="Maximum calibration images: 256, or 1,024 for paper.")]
SeedCount = Annotated[int, Option(min=1, help="Calibrations per setting; their scores are averaged.")]
Stride = Annotated[int, Option(min=1, help="Score on every n-th image.")]
Device = Annotated[Literal["cpu", "cuda"] | None, Option(help="Device to run on. Default: cuda if available.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]

DEFAULT_BATCH_SIZES = {"cuda": [1, 8, 64, 256], "cpu": [1, 8]}
_KEY_VALUE_PATTERN = re.compile(r"\w+=")


def parse_bits(bits: str) -> tuple[int, int]:
    """Parse w4a8 or W4A8 into (weight bits, activation bits)."""
    match = re.fullmatch(r"w(\d+)a(\d+)", bits, re.IGNORECASE)
    if match is None:
        raise ConfigError(f"--bits must look like w8a8 or w4a4, not {bits!r}")
    return int(match[1]), int(match[2])


def check_plot_path(path: Path | None) -> None:
    """Raise ConfigError if `--plot` is set and could not be written."""
    if path is not None:
        if path.suffix not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
            raise ConfigError(f"--plot must be a .png, .svg or .pdf file in an existing directory, got {path}")
        require_extra("plot", "--plot")


def build_config(name: str, bits: str | None, scales: Scales | None = None) -> Config:
    """Build a config from `--bits` and `--scales`. Raises ConfigError if either is set and `name` is a saved model."""
    from spq_runtime.tools.checkpoints.model_factory import is_saved_file

    if is_saved_file(name) and (bits or scales):
        raise ConfigError(f"{name} has its own bits and scales; to use --bits or --scales, pass a timm name")
    weight_bits, activation_bits = parse_bits(bits) if bits else (Config.weight_bits, Config.activation_bits)
    return Config(weight_bits, activation_bits, scales=scales or Config.scales)


def expand_model_kwargs(arguments: Sequence[str]) -> Iterator[str]:
    """Repeat the option in timm's form `--model-kwargs a=1 b=2`, since typer takes one value per option."""
    in_model_kwargs = False
    for previous, argument in zip(["", *arguments], arguments, strict=False):
        is_continuation = in_model_kwargs and bool(_KEY_VALUE_PATTERN.match(argument))
        if is_continuation and previous != "--model-kwargs":
            yield "--model-kwargs"
        in_model_kwargs = is_continuation or argument.startswith("--model-kwargs")
        yield argument


def parse_model_kwargs(pairs: list[str] | None) -> dict[str, Any]:
    """Parse KEY=VALUE `pairs` as timm's scripts do. Raises ConfigError for any other form."""
    from timm.utils import ParseKwargs

    for pair in pairs or ():
        if not _KEY_VALUE_PATTERN.match(pair):
            raise ConfigError(f"--model-kwargs takes KEY=VALUE, such as global_pool=avg, not {pair!r}")
    parsed = Namespace()
    ParseKwargs([], "values")(None, parsed, pairs or ())
    return parsed.values


def select_device(device: str | None) -> str:
    """Return `device`, or by default CUDA if available. Raises DeviceError if it cannot run the kernels."""
    import torch

    import spq_kernels

    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    spq_kernels.backend(device)
    return device
