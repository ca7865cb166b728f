"""The `spq quantize` command."""

from os.path import realpath
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import spq_runtime as spq
from spq_runtime.cli import options
from spq_runtime.cli.report import print_results
from spq_runtime.config import Config, Method, PredictorFit, Scales, Statistic
from spq_runtime.errors import ModelFileError


def quantize(
    name: options.FloatModel,
    images: options.Images,
    output: Annotated[
        Path, Option("--output", "-o", metavar="FILE", help="The file to write; a directory for a transformers model.")
    ],
    bits: options.Bits = f"w{Config.weight_bits}a{Config.activation_bits}",
    attention_bits: Annotated[int, Option(help="Bits of q, k, v and the softmax.")] = Config.attention_bits,
    high_precision: options.HighPrecision = Config.high_precision,
    method: Annotated[Method, Option(help="Calibration method.")] = Config.method,
    scales: Annotated[Scales, Option(help="Activation scale mode.")] = Config.scales,
    iterations: options.Iterations = Config.iterations,
    schedule: options.Schedule = Config.schedule,
    degree: Annotated[int, Option(help="Degree of the scale polynomial.")] = Config.degree,
    chunks: Annotated[int, Option(help="Chunks in the robust range.")] = Config.chunks,
    statistic: Annotated[Statistic, Option(help="What scales are predicted from.")] = Config.statistic,
    predictor_fit: Annotated[PredictorFit, Option(help="paper omits the holdout check.")] = Config.predictor_fit,
    count: options.ImageCount = None,
    seed: Annotated[int, Option(help="Seed for sampling and calibration.")] = Config.seed,
    checkpoint: options.Checkpoint = None,
    checkpoint_key: options.CheckpointKey = None,
    model_kwargs: options.ModelKwargs = None,
    image_size: options.ImageSize = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace FILE whatever it holds.")] = False,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Calibrate a float model on a directory of images and save the quantized model."""
    config = Config(
        *options.parse_bits(bits),
        attention_bits=attention_bits,
        scales=scales,
        method=method,
        iterations=iterations,
        degree=degree,
        chunks=chunks,
        statistic=statistic,
        predictor_fit=predictor_fit,
        seed=seed,
        images=count,
        high_precision=high_precision,
        schedule=schedule,  # type: ignore[arg-type]  # Config validates it
    )
    if checkpoint is not None and realpath(output) == realpath(checkpoint):
        raise ModelFileError(f"--output {output} would overwrite the checkpoint; choose another name")

    from spq_runtime.data.image_io import list_image_paths
    from spq_runtime.hub import read_transformers_config
    from spq_runtime.modules.quantized_layers import count_predicted_sites
    from spq_runtime.tools.checkpoints.model_factory import check_is_float, open_model
    from spq_runtime.utils.files import check_destination

    is_transformers = read_transformers_config(name) is not None
    check_output = _check_output_directory if is_transformers else check_destination
    check_output(output, overwrite)
    arguments = options.parse_model_kwargs(model_kwargs)
    list_image_paths(images)  # report an invalid directory before any download
    check_is_float(name)
    selected_device = options.select_device(device)
    model: Any = open_model(
        name, checkpoint, True, image_size, arguments, checkpoint_key, accepts_transformers=True
    ).to(selected_device)
    target, transform = (model.model, model.get_transform()) if is_transformers else (model, None)
    spq.quantize(target, images, config, transform=transform, resume=Path(f"{output}.resume"), device=selected_device)
    check_output(output, overwrite)  # a file may have appeared during calibration
    if is_transformers:
        weights_path = model.save(output)
    else:
        spq.save(model, weights_path := output, overwrite=overwrite)
    predicted_site_count, site_count = count_predicted_sites(model)
    results = {
        "model": name,
        "quantization": config.describe(),
        "file": str(output),
        "megabytes": weights_path.stat().st_size / 1e6,
        "sites": site_count,
        "predicted_sites": predicted_site_count,
        "images": model.record.images,
        "held_back": model.record.held_back,
        **model.record.get_scores(),
    }
    print_results(results, as_json)


def _check_output_directory(directory: Path, overwrite: bool) -> None:
    """Raise ModelFileError unless `directory` can be written and, without `overwrite`, is absent or empty."""
    from spq_runtime.utils.files import check_writable

    if directory.suffix == ".safetensors" or (directory.exists() and not directory.is_dir()):
        raise ModelFileError(
            f"a transformers model is saved as a directory, so --output must name one, got {directory}"
        )
    check_writable(directory / "config.json" if directory.is_dir() else directory, "")
    if not overwrite and any(directory.glob("*")):
        raise ModelFileError(f"{directory} is not empty; choose another name, or write into it with --overwrite")
