"""Measure how much of a static model's activation error each statistic of the patch embedding could remove.

python -m bench.accuracy.signals DIR [MODEL ...]
"""

import json
from collections import defaultdict
from pathlib import Path
from typing import Annotated

import torch
import typer

import spq_runtime as spq
from bench.accuracy.studies import MODELS, open_study_model
from bench.report.pages import Publish, format_markdown_table, make_results_directory
from spq_runtime.calibration import predictor, scale_search
from spq_runtime.calibration.convert import build_fake_quant_model
from spq_runtime.calibration.statistics import probe_sites
from spq_runtime.data.batches import sample_calibration_images

CONFIG = spq.Config(4, 4, scales="static", images=64)


def compute_signals(embedding, patch_embed, images):
    """Return each statistic as [images, features]. The embedding kernel's epilogue could compute all but the last."""
    tokens, ranges, _ = embedding.project_patches(images)
    minima, maxima = tokens.aminmax(dim=-1)
    statistics = {
        "Robust range": [ranges],
        "Its logarithm": [ranges.log()],
        "Mean maximum and mean minimum, apart": [maxima.mean(1), minima.mean(1)],
        "Root mean square": [tokens.square().mean((1, 2)).sqrt()],
        "Spread of the patches' ranges": [(maxima - minima).std(1)],
        "Robust range unrotated, and after Swin's norm": [
            embedding.compute_robust_range(patch_embed(images).flatten(1, -2))
        ],
    }
    return {name: torch.stack(columns, 1) for name, columns in statistics.items()}


def compute_zero_point_curves(site, sample):
    """Return [images, offsets] errors like `scale_search.compute_error_curves`, but for integer zero-point offsets."""
    zero_point, curves = site.host_zero_point, []
    for offset in range(len(scale_search.OCTAVE_OFFSETS)):
        site.set_zero_point(zero_point + offset - len(scale_search.OCTAVE_OFFSETS) // 2)
        curves.append(sample.compute_errors(site))
    site.set_zero_point(zero_point)
    return torch.stack(curves, 1)


def compute_remaining_error(curves, columns):
    """Return the error of a cross-validated quadratic fit to `columns`, or of the best constant if that is lower."""
    columns = (columns - columns.mean(0)) / columns.std(0).clamp_min(1e-12)
    columns = columns.clamp(*columns.quantile(torch.tensor([0.01, 0.99]), 0))
    features = torch.cat([torch.ones(len(columns), 1), columns, columns.square()], 1)
    change = predictor.predict_out_of_fold(features, predictor.estimate_best_scales(curves))
    constant, best_index = curves.sum(0).min(0)
    return min(
        constant,
        predictor.interpolate_errors(curves, 2 ** scale_search.OCTAVE_OFFSETS[best_index] * (1 + change)).sum(),
    )


@torch.no_grad()
def measure_error_reduction(name, image_directory, image_count):
    """Return the percent of weighted activation error that each signal removes, via the scale or the zero point."""
    model = open_study_model(name)
    images, patch_embed = sample_calibration_images(model, image_directory, image_count, seed=1), model.patch_embed
    network, curves = (
        build_fake_quant_model(spq.quantize(model, image_directory, CONFIG)),
        defaultdict(lambda: defaultdict(list)),
    )

    def record_curves(key, x, gradient, ranges):
        site, sample = network.layers[key[0]].sites[key[1]], scale_search.sample_by_gradient(x, gradient, ranges)
        curves["step"][key].append(scale_search.compute_error_curves(site, sample))
        curves["zero point"][key].append(compute_zero_point_curves(site, sample))

    batches = network.split_images(images)
    probe_sites(network, batches, 0, record_curves)
    parts = [compute_signals(network.embedding, patch_embed, batch) for batch in batches]
    candidates = {signal: torch.cat([part[signal] for part in parts]) for signal in parts[0]}
    candidates["All of these"] = torch.cat(list(candidates.values()), 1)
    removed = defaultdict(dict)
    for parameter, by_site in curves.items():
        sites = [torch.cat(parts) for parts in by_site.values()]
        constant = sum(site.sum(0).min() for site in sites)
        remaining = {
            signal: sum(compute_remaining_error(site, x) for site in sites) for signal, x in candidates.items()
        }
        remaining["Each image's own best (the limit)"] = sum(site.amin(1).sum() for site in sites)
        for signal, error in remaining.items():
            removed[signal][parameter] = round(100 * (1 - error / constant).item(), 2)
    return {"images": len(images), "hardware": "CPU", "removed": removed}


def format_table(results):
    columns = [(model, parameter) for parameter in ("step", "zero point") for model in results]
    rows = [
        [signal, *(f"{results[model]['removed'][signal][parameter]:.1f}" for model, parameter in columns)]
        for signal in next(iter(results.values()))["removed"]
    ]
    return format_markdown_table(["Statistic", *(f"{model}: {parameter}" for model, parameter in columns)], rows)


def main(
    image_directory: Path,
    models: Annotated[list[str] | None, typer.Argument(help=", ".join(MODELS))] = None,
    count: Annotated[int, typer.Option(help="Images to study.")] = 256,
    publish: Publish = False,
):
    output = make_results_directory(publish) / "signals.json"
    results = json.loads(output.read_text()) if output.exists() else {}
    for model in models or ["DeiT-T", "ViT-S", "DINOv2-S", "Swin-T"]:
        results[model] = measure_error_reduction(model, image_directory, count)
        output.write_text(json.dumps(results, indent=1) + "\n")
    print(format_table(results))


if __name__ == "__main__":
    typer.run(main)
