"""The `spq inspect` command: list a saved model's quantizers, and analyze any model's scales on images."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from spq_runtime.cli import options
from spq_runtime.cli.report import print_results, print_table
from spq_runtime.errors import ConfigError


def inspect(
    name: options.Model,
    images: Annotated[Path | None, Option(metavar="DIR", help="Analyze the scales on these images.")] = None,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Plot the analysis; needs --images.")] = None,
    count: Annotated[int, Option(min=16, help="Maximum number of images to analyze.")] = 128,
    bits: options.OptionalBits = None,
    checkpoint: options.Checkpoint = None,
    checkpoint_key: options.CheckpointKey = None,
    model_kwargs: options.ModelKwargs = None,
    image_size: options.ImageSize = None,
    as_json: options.Json = False,
) -> None:
    """Show each site's bits and scale, and how well the robust range predicts its best scale."""
    if plot is not None and images is None:
        raise ConfigError(f"--plot {plot} needs --images to analyze")
    options.check_plot_path(plot)
    from dataclasses import replace

    from spq_runtime.data.image_io import list_image_paths
    from spq_runtime.tools.checkpoints.model_factory import is_saved_file, open_model

    config, is_saved = options.build_config(name, bits), is_saved_file(name)
    if images is not None:
        list_image_paths(images)  # report an invalid directory before any download
    elif not is_saved:
        raise ConfigError(f"{name} is not a saved model; to analyze a float model, pass --images")
    model: Any = open_model(
        name, checkpoint, True, image_size, options.parse_model_kwargs(model_kwargs), checkpoint_key
    )
    float_description: dict[str, Any] = {"quantization": f"float, with {config.activation_bits}-bit scales"}
    results = _describe_saved_model(model) if is_saved else float_description
    if images is not None:
        from spq_runtime.calibration.convert import build_fake_quant_model
        from spq_runtime.data.batches import sample_calibration_images
        from spq_runtime.tools.evaluation import scale_study

        sample = sample_calibration_images(model, images, count, seed=1)
        config = model.quantization if is_saved else replace(config, attention_bits=config.activation_bits)
        network = (
            build_fake_quant_model(model) if is_saved else scale_study.prepare_float_network(model, sample, config)
        )
        analyses = scale_study.analyze_scales(network, sample, config.degree)
        sites = {(site["layer"], site["site"]): site for site in results.get("sites", ())}
        for analysis in analyses:
            site = sites.setdefault((analysis.layer, analysis.site), {"layer": analysis.layer, "site": analysis.site})
            site |= {"r2": analysis.r2, "error_share": analysis.error_fraction}
        results |= {"sites": list(sites.values()), "summary": scale_study.summarize_by_depth(analyses)}
    if as_json:
        print_results(results, as_json)
    else:
        print(results["quantization"])
        if is_saved:
            _print_saved_model(results)
        if images is not None:
            _print_summary(results["summary"], scale_study.MIN_PREDICTABLE_R2)
    if plot is not None:
        from spq_runtime.tools.evaluation.scale_plot import plot_scale_study

        plot_scale_study(analyses, f"{Path(name).name}: {results['quantization']}", plot)


def _describe_saved_model(model: Any) -> dict[str, Any]:
    from spq_runtime.modules.quantized_layers import count_predicted_sites
    from spq_runtime.specs.architecture import iter_sites
    from spq_runtime.specs.formats import get_weight_format

    sites: dict[tuple[int, str], dict[str, Any]] = {
        (index, name): {
            "layer": index,
            "site": name,
            "bits": site.format.bits,
            "kind": site.format.kind,
            "zero_point": int(site.zero_point),
            "polynomial": site.coefficients.tolist(),
        }
        for (index, name), site in iter_sites(model.encoder.layers)
    }
    for index, layer in enumerate(model.encoder.layers):
        for linear, shape in layer.spec.linears.items():
            bits = get_weight_format(layer.spec.formats[shape.site], model.quantization).bits
            sites[index, shape.site] |= {"linear": linear, "weight_bits": bits}
    mean, inverse_deviation, low, high = model.patch_embed.statistics.tolist()
    return {
        "quantization": model.quantization.describe(),
        "high_precision": _summarize_high_precision(model.architecture),
        "signal": {"mean": mean, "deviation": 1 / inverse_deviation, "low": low, "high": high},
        "predicted_sites": count_predicted_sites(model)[0],
        "sites": list(sites.values()),
    }


def _print_saved_model(results: dict[str, Any]) -> None:
    if (high_precision := results["high_precision"])["linears"]:
        linear_names = ", ".join(high_precision["linears"])
        print(f"At W8A8, {high_precision['share']:.1%} of the linear layers' multiply-adds: {linear_names}")
    print(
        "t = (robust range - {mean:.4g}) / {deviation:.4g}, within [{low:.2f}, {high:.2f}]".format(**results["signal"])
    )
    _print_sites(results["sites"], has_analysis="summary" in results)
    print(f"{results['predicted_sites']} of {len(results['sites'])} scales vary with t.")


def _print_summary(summary: list[dict[str, Any]], min_r2: float) -> None:
    print("\nR² is the fraction of the best scale's variance that the robust range explains, out of sample.")
    templates = (
        *("{layers[0]} to {layers[1]}", "{median_r2:.2f}", "{max_r2:.2f}"),
        *("{predictable_sites} of {sites}", "{error_share:.0%}"),
    )
    print_table(
        ("layers", "median R²", "largest R²", f"sites with R² ≥ {min_r2}", "error"),
        ([template.format(**third) for template in templates] for third in summary),
    )


def _summarize_high_precision(architecture: Any) -> dict[str, Any]:
    """Return the linear layers that calibration kept at W8A8, and their fraction of all multiply-adds."""
    multiply_adds = architecture.count_multiply_adds()
    linear_keys = [
        (index, name)
        for index, spec in enumerate(architecture.layers)
        for name, shape in spec.linears.items()
        if spec.formats[shape.site].weight_bits == 8
    ]
    return {
        "linears": [f"{index}.{name}" for index, name in linear_keys],
        "share": sum(map(multiply_adds.get, linear_keys)) / sum(multiply_adds.values()),
    }


def _format_scale(site: dict[str, Any]) -> str:
    if site["kind"] == "token":
        return f"{site['polynomial'][1]:.3g} of each token's extent"
    terms = zip(site["polynomial"], ("", "t", "t²", "t³"), strict=False)
    return " ".join(f"{value:+.3g}{power}" for value, power in terms if value).removeprefix("+")


def _print_sites(sites: list[dict[str, Any]], has_analysis: bool) -> None:
    keys, rows = ("layer", "site", "bits", "linear", "weight_bits", "kind", "zero_point"), []
    for site in sites:
        analysis_cells = (f"{site['r2']:.2f}", f"{site['error_share']:.1%}") if "r2" in site else ()
        rows.append([*(site.get(key, "") for key in keys), _format_scale(site), *analysis_cells])
    header = "layer", "site", "bits", "feeds", "weight bits", "kind", "zero", "scale", *["R²", "error"] * has_analysis
    print_table(header, rows)
