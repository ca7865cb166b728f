"""The `spq tune` command."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from typer import Option

from spq_runtime.cli import options
from spq_runtime.cli.benchmark_tables import print_tuning
from spq_runtime.cli.report import print_results
from spq_runtime.errors import ConfigError

if TYPE_CHECKING:
    import torch


def tune(
    name: options.Model,
    batch_size: options.BatchSizes = None,
    scales: options.OptionalScales = None,
    bits: options.OptionalBits = None,
    image_size: options.ImageSize = None,
    model_kwargs: options.ModelKwargs = None,
    minutes: Annotated[float, Option(min=0, help="Start no new batch size after this long.")] = 8,
    unproven: Annotated[bool, Option(help="Also try Gluon attention on Hopper, which no GPU has run yet.")] = False,
    as_json: options.Json = False,
) -> None:
    """Search for the fastest plans on this GPU, and cache them."""
    config, device = options.build_config(name, bits, scales), _require_gpu()

    import torch

    from spq_runtime.data.inputs import get_input_shape
    from spq_runtime.tools.benchmark.benchmark_model import CALIBRATION_IMAGE_COUNT, CHECK_IMAGE_COUNT, BenchmarkModel
    from spq_runtime.tools.benchmark.tuning import tune_model
    from spq_runtime.tools.checkpoints.model_factory import is_saved_file, open_model

    # Plans depend on shapes alone, so random weights and images suffice.
    model = open_model(
        name, pretrained=False, image_size=image_size, model_kwargs=options.parse_model_kwargs(model_kwargs)
    )
    if not is_saved_file(name):
        random_images = torch.randn(CALIBRATION_IMAGE_COUNT + CHECK_IMAGE_COUNT, *get_input_shape(model))
        model = BenchmarkModel(model, device, config, random_images).copy_quantized(config.scales)
    batch_sizes = batch_size or options.DEFAULT_BATCH_SIZES["cuda"]
    results = tune_model(model.to(device), batch_sizes, 60 * minutes, unproven=unproven)
    if as_json:
        print_results({"model": name, **results}, as_json)
    else:
        print_tuning(results)


def _require_gpu() -> torch.device:
    import torch

    if not torch.cuda.is_available():
        raise ConfigError("tuning times kernels on a CUDA GPU, and none is available; try `spq kernels`")
    return torch.device(options.select_device("cuda"))
