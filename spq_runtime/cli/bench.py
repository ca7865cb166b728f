"""The `spq bench` command."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from spq_runtime.cli import options
from spq_runtime.cli.benchmark_tables import print_benchmark
from spq_runtime.cli.report import print_results
from spq_runtime.errors import ConfigError, SpqError


def bench(
    name: options.Model,
    batch_size: options.BatchSizes = None,
    contender: Annotated[
        list[str] | None, Option(metavar="NAME", help="Variant to time; repeatable. Default: all that apply.")
    ] = None,
    images: Annotated[
        Path | None,
        Option(metavar="DIR", help="Calibration and check images. Default: the demo's photographs."),
    ] = None,
    bits: options.OptionalBits = None,
    rounds: Annotated[int, Option(min=5, help="Timing samples per contender.")] = 40,
    max_autotune: Annotated[
        bool | None, Option(help="Let torch.compile autotune, which takes minutes. On by default on a GPU.")
    ] = None,
    random_weights: Annotated[bool, Option(help="Use random weights; KL is then not meaningful.")] = False,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Plot the results as PNG, SVG or PDF.")] = None,
    checkpoint: options.Checkpoint = None,
    checkpoint_key: options.CheckpointKey = None,
    model_kwargs: options.ModelKwargs = None,
    image_size: options.ImageSize = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Benchmark every scale mode against the float model, torch.compile and torchao."""
    options.check_plot_path(plot)
    config = options.build_config(name, bits)

    import torch

    from spq_runtime.data.image_io import list_image_paths
    from spq_runtime.hub import read_transformers_config
    from spq_runtime.tools.benchmark.baselines import AUTOTUNE_MODE, DEFAULT_MODE
    from spq_runtime.tools.benchmark.benchmark_model import BenchmarkModel
    from spq_runtime.tools.benchmark.runner import run_benchmark
    from spq_runtime.tools.benchmark.variants import SPQ_VARIANTS, check_variant_names, select_variants
    from spq_runtime.tools.checkpoints.model_factory import is_saved_file, open_model
    from spq_runtime.tools.evaluation.float_reference import load_float_reference

    if random_weights and (checkpoint or is_saved_file(name)):
        raise ConfigError(f"--random-weights needs a timm name and no --checkpoint, got {checkpoint or name}")
    if images is not None:
        list_image_paths(images)  # report an invalid directory before any download
    library = "timm" if read_transformers_config(name) is None else "transformers"
    contender = [variant.replace(library, "timm", 1) for variant in contender or ()]
    check_variant_names(contender)
    arguments = options.parse_model_kwargs(model_kwargs)
    selected_device = torch.device(options.select_device(device))
    if is_saved_file(name):
        saved_model: Any = open_model(name, image_size=image_size, accepts_transformers=True)
        float_model = load_float_reference(saved_model, checkpoint, arguments, checkpoint_key)
        benchmark_model = BenchmarkModel(float_model, selected_device, saved_model.quantization, images, saved_model)
    else:
        float_model = open_model(
            name, checkpoint, not random_weights, image_size, arguments, checkpoint_key, accepts_transformers=True
        )
        benchmark_model = BenchmarkModel(float_model, selected_device, config, images)

    autotune = selected_device.type == "cuda" if max_autotune is None else max_autotune
    names, compile_settings = (
        select_variants(benchmark_model, contender),
        {"mode": AUTOTUNE_MODE if autotune else DEFAULT_MODE},
    )
    results: dict[str, Any] = {"model": name, "library": library, "weights": "random" if random_weights else "trained"}
    results |= run_benchmark(
        benchmark_model,
        batch_size or options.DEFAULT_BATCH_SIZES[selected_device.type],
        names,
        rounds,
        compile_settings,
    )
    for row in results["latency"]:  # the float variants are named for the library that they run
        row["contender"] = row["contender"].replace("timm", library)
        for ratio in row.values():
            if isinstance(ratio, dict) and "over" in ratio:
                ratio["over"] = ratio["over"].replace("timm", library)
    if all("error" in row for row in results["latency"]):
        raise SpqError("no contender could be timed; {contender}: {error}".format(**results["latency"][0]))
    if as_json:
        print_results(results, as_json)
    else:
        print_benchmark(results)
    for row in results["latency"]:
        if "error" in row and row["contender"] in SPQ_VARIANTS:
            raise SpqError("spq's contender {contender} failed at batch {batch_size}: {error}".format(**row))
    if plot is not None:
        from spq_runtime.tools.benchmark.plots import plot_benchmark

        plot_benchmark(results, plot)
