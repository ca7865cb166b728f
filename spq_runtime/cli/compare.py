"""The `spq compare` command."""

from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from spq_runtime.cli import options
from spq_runtime.cli.report import print_results, print_table
from spq_runtime.config import Config
from spq_runtime.errors import ConfigError, DataError, print_notice


def _parse_list(text: str) -> list[Any]:
    """Split a comma-separated list, drop duplicates and convert integers. `Config` validates the values later."""
    return list(dict.fromkeys(int(word) if word.isdecimal() else word for word in map(str.strip, text.split(","))))


def _list_runs(config: Config, scales: str, predictor_lists: dict[str, str]) -> dict[str, Config]:
    """Return the distinct configs by label, for each scale mode and each combination of the predictor's settings."""
    runs, defaults = {}, {field: getattr(Config, field) for field in predictor_lists}
    for mode, *values in product(_parse_list(scales), *map(_parse_list, predictor_lists.values())):
        run = replace(config, scales=mode, **dict(zip(predictor_lists, values, strict=True)))
        # Reset the settings that have no effect, so that equal models are calibrated once.
        if mode not in ("predicted", "token"):
            run = replace(run, **defaults)
        elif run.degree == 0:
            trains_frozen_constants = run.method == "is-vit" and run.predictor_fit == "paper"
            fit = run.predictor_fit if trains_frozen_constants else Config.predictor_fit
            run = replace(replace(run, **defaults), degree=0, predictor_fit=fit)
            if mode == "predicted" and not trains_frozen_constants and "static" in _parse_list(scales):
                continue
        elif run.statistic != "chunked":
            run = replace(run, chunks=Config.chunks)
        runs[run.describe_scales()] = run
    return runs


def _build_config_groups(
    base: Config, bits: str, attention: str, methods: str, scales: str, predictor_lists: dict[str, str]
) -> dict[str, dict[str, Config]]:
    """Return the configs to compare as {title: {label: config}}, with one title per bit width and method."""
    if attention != "same" and not attention.isdecimal():
        raise ConfigError(f"--attention-bits must be a number or `same`, not {attention!r}")
    groups = {}
    for name, method in product(_parse_list(bits), _parse_list(methods)):
        weight_bits, activation_bits = options.parse_bits(str(name))
        attention_bits = activation_bits if attention == "same" else int(attention)
        config = replace(
            base, weight_bits=weight_bits, activation_bits=activation_bits, attention_bits=attention_bits, method=method
        )
        attention_label = f" attention-{attention_bits}" if attention_bits < 8 else ""
        title = f"W{weight_bits}A{activation_bits}{attention_label} {method}"
        groups[title] = _list_runs(config, scales, predictor_lists)
    return groups


def _prepare_validation(comparison: Any, name: str, directory: Path, stride: int, class_map: Path | None) -> Any:
    """Return the `ValidationSet` of every `stride`-th image in `directory`, with labels if the model has them."""
    from spq_runtime.data.image_io import list_image_paths
    from spq_runtime.data.labels import check_label_order, infer_directory_labels
    from spq_runtime.tools.evaluation.comparison import ValidationSet

    model, paths = comparison.float_model, list_image_paths(directory)
    validation = ValidationSet(paths[::stride])
    comparison.check_disjoint(paths)
    try:
        is_classifier = getattr(model, "num_classes", 0) > 1
        labels = infer_directory_labels(directory, paths, model, class_map) if is_classifier else None
        if labels is None and class_map is not None:
            raise DataError(f"--class-map needs a classifier and class directories, but {name} or {directory} has none")
        if labels is not None:
            labels = labels[::stride].contiguous()
            if class_map is None:
                check_label_order(labels, comparison.get_float_logits(validation).argmax(1))
            validation = replace(validation, labels=labels)
    except DataError as error:
        if class_map is not None:
            raise
        print_notice(f"no top-1: {error}")
    return validation


def _print_comparison(results: dict[str, Any], work: Path | None) -> None:
    from spq_runtime.tools.evaluation.comparison_tables import build_comparison_table

    header, cells = build_comparison_table(results)
    rows = [row for group in results.values() for row in group]
    if work is not None:
        header, cells = (
            [*header, "File"],
            [[*line, str(work / row["file"])] for line, row in zip(cells, rows, strict=True)],
        )
    print_table(header, cells)
    float_scores = {row["model"]: row["float_top1"] for row in rows if row.get("float_top1") is not None}
    is_one_model = len({row["model"] for row in rows}) == 1
    scores = ", ".join(f"{top1:.1f}" + f" ({name})" * (not is_one_model) for name, top1 in float_scores.items())
    print(f"{rows[0]['images']} images" + f"; float top-1 {scores}" * bool(scores) + ".")
    if any("Δ" in title for title in header):
        print("Δ is from each setting's first run, with its 95% interval over images.")


def compare(
    names: Annotated[list[str], Argument(metavar="MODEL...", help="timm names, or hf-hub:OWNER/NAME.")],
    images: Annotated[Path, Option(metavar="DIR", help="Calibration images.")],
    val: Annotated[Path, Option(metavar="DIR", help="Validation images. Class directories add top-1.")],
    bits: Annotated[str, Option(metavar="LIST", help="Bit widths, such as w4a4,w2a3.")] = "w4a4",
    attention_bits: Annotated[str, Option(metavar="N", help="A number, or `same` as the activations.")] = "8",
    method: Annotated[str, Option(metavar="LIST", help="Any of fast, brecq, qdrop, adalog, is-vit.")] = Config.method,
    scales: Annotated[str, Option(metavar="LIST", help="Scale modes; the first is the baseline.")] = "static,predicted",
    degree: Annotated[str, Option(metavar="LIST", help="Polynomial degrees, such as 0,2.")] = str(Config.degree),
    chunks: Annotated[str, Option(metavar="LIST", help="Chunks in the robust range.")] = str(Config.chunks),
    statistic: Annotated[str, Option(metavar="LIST", help="Any of chunked, minmax, percentile.")] = Config.statistic,
    predictor_fit: Annotated[str, Option(metavar="LIST", help="Any of validated, paper.")] = Config.predictor_fit,
    high_precision: options.HighPrecision = Config.high_precision,
    iterations: options.Iterations = Config.iterations,
    schedule: options.Schedule = Config.schedule,
    count: options.ImageCount = None,
    seeds: options.SeedCount = 1,
    every: options.Stride = 1,
    work: Annotated[Path | None, Option(metavar="DIR", help="Cache models and scores here, to resume.")] = None,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Plot the paired changes as PNG, SVG or PDF.")] = None,
    class_map: options.ClassMap = None,
    checkpoint: options.Checkpoint = None,
    checkpoint_key: options.CheckpointKey = None,
    model_kwargs: options.ModelKwargs = None,
    image_size: options.ImageSize = None,
    batch_size: options.BatchSize = 32,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Compare scale modes over models, bits and methods, with paired confidence intervals."""
    base = Config(iterations=iterations, images=count, schedule=schedule, high_precision=high_precision)  # type: ignore[arg-type]
    predictor_lists = {"degree": degree, "chunks": chunks, "statistic": statistic, "predictor_fit": predictor_fit}
    groups, names = (
        _build_config_groups(base, bits, attention_bits, method, scales, predictor_lists),
        [*dict.fromkeys(names)],
    )
    if checkpoint is not None and len(names) > 1:
        raise ConfigError(f"--checkpoint {checkpoint} belongs to one model, got {len(names)}")
    options.check_plot_path(plot)

    from spq_runtime.data.image_io import list_image_paths
    from spq_runtime.tools.checkpoints.model_factory import check_is_float, open_model
    from spq_runtime.tools.evaluation.comparison import MIN_PAIR_COUNT, Comparison, Experiment

    arguments, paths, _ = options.parse_model_kwargs(model_kwargs), list_image_paths(val), list_image_paths(images)
    run_count, image_count = max(map(len, groups.values())), len(paths[::every])
    if plot is not None and (run_count < 2 or image_count < MIN_PAIR_COUNT):
        raise ConfigError(
            f"--plot needs at least 2 runs of a setting and {MIN_PAIR_COUNT} images, got {run_count} and {image_count}"
        )
    selected_device, studies = options.select_device(device), []
    for name in names:  # every model is checked before any is calibrated
        check_is_float(name)
        model = open_model(name, checkpoint, True, image_size, arguments, checkpoint_key)
        comparison = Comparison(model, images, selected_device, work, batch_size)
        studies.append((name, comparison, _prepare_validation(comparison, name, val, every, class_map)))
    results = {}
    for (name, comparison, validation), (title, runs) in product(studies, groups.items()):
        rows = comparison.evaluate([Experiment(*item) for item in runs.items()], validation, seeds)
        results[f"{name} " * (len(names) > 1) + title] = [{"model": name} | row for row in rows]
    if as_json:
        print_results({"model": " ".join(names), "settings": results}, as_json)
    else:
        _print_comparison(results, work)
    if plot is not None:
        from spq_runtime.tools.evaluation.comparison_plot import plot_paired_changes

        plot_paired_changes(results, plot)
