"""The `spq eval` command."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from spq_runtime.cli import options
from spq_runtime.cli.report import print_results
from spq_runtime.errors import ConfigError, DataError, UnsupportedModelError, print_notice


def evaluate(
    name: options.Model,
    images: options.Images,
    checkpoint: options.Checkpoint = None,
    checkpoint_key: options.CheckpointKey = None,
    model_kwargs: options.ModelKwargs = None,
    image_size: options.ImageSize = None,
    label_file: Annotated[
        Path | None, Option("--labels", metavar="FILE", help="A table of image names and their classes.")
    ] = None,
    label_column: Annotated[str | None, Option(metavar="NAME", help="Heading of the class column in --labels.")] = None,
    class_map: options.ClassMap = None,
    batch_size: options.BatchSize = 32,
    workers: options.Workers = None,
    device: options.Device = None,
    as_json: options.Json = False,
) -> None:
    """Measure top-1 and top-5, and how close a saved model is to its float model."""
    import spq_kernels
    from spq_runtime import metrics
    from spq_runtime.data.image_io import list_image_paths
    from spq_runtime.data.label_files import read_labels
    from spq_runtime.data.labels import check_label_order, infer_directory_labels, resolve_file_labels
    from spq_runtime.tools.checkpoints.model_factory import is_saved_file, open_model
    from spq_runtime.tools.evaluation.float_reference import load_float_reference

    if label_column is not None and label_file is None:
        raise ConfigError(f"--label-column {label_column} names a column of a label file, so it needs --labels")
    arguments, paths = options.parse_model_kwargs(model_kwargs), list_image_paths(images)
    if label_file is not None:
        labels_by_path = read_labels(label_file, images, paths, label_column)
        paths = list(labels_by_path)
    selected_device = options.select_device(device)
    is_quantized, float_model = is_saved_file(name), None
    if is_quantized:
        model: Any = open_model(name, image_size=image_size, accepts_transformers=True)
        float_model = load_float_reference(model, checkpoint, arguments, checkpoint_key).to(selected_device)
    else:
        model = open_model(name, checkpoint, True, image_size, arguments, checkpoint_key, accepts_transformers=True)
    model.to(selected_device)
    is_classifier = getattr(model, "num_classes", 0) > 1 and (
        not is_quantized or metrics.has_logits(model.architecture)
    )

    def discard_labels(error: DataError) -> None:
        """Report `error` if class directories only add to a quantized model's other scores. Otherwise raise it."""
        if not is_quantized or label_file is not None or class_map is not None:
            raise error
        print_notice(f"no top-1 or top-5: {error}")

    baseline = {}
    if is_classifier:
        labels, is_mapped = None, class_map is not None
        try:
            if label_file is None:
                labels = infer_directory_labels(images, paths, model, class_map)
            else:
                labels, is_mapped = resolve_file_labels(list(labels_by_path.values()), model, class_map)
        except DataError as error:
            discard_labels(error)
        if labels is None and float_model is None:
            raise DataError(
                f"{images} has no class directories, and a float model needs labels; use DIR/CLASS/IMAGE, or --labels"
            )
        accumulator = metrics.accumulate_logits(model, float_model, paths, batch_size, workers)
        if labels is not None and not is_mapped:
            try:
                check_label_order(labels, accumulator.get_predictions())
            except DataError as error:
                discard_labels(error)
                labels = None
        scores, baseline = accumulator.compute_scores(labels), accumulator.compute_float_scores(labels).compute_means()
    elif float_model is None:
        raise UnsupportedModelError(f"{name} has no classes to score; quantize it, and evaluate the saved file")
    elif class_map is not None or label_file is not None:
        raise ConfigError(f"{name} has no classes to map; omit --class-map and --labels")
    else:
        scores = metrics.score_model(model, float_model, paths, batch_size, workers)
    results = {
        "model": name,
        "quantization": model.quantization.describe() if is_quantized else None,
        "backend": spq_kernels.backend(selected_device) if is_quantized else None,
        **scores.compute_means(),
        "float_top1": baseline.get("top1"),
        "float_top5": baseline.get("top5"),
    }
    print_results(results, as_json)
