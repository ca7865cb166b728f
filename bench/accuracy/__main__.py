"""Run an accuracy study on an ImageNet directory, with the code of `spq compare`. Rerun the command to resume.

python -m bench.accuracy paper --calibration TRAIN --images VAL
"""

import json
import platform
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from bench.accuracy.studies import MODELS, STUDIES, ExperimentGroup, open_study_model
from bench.accuracy.unusual_images import generate_unusual_images
from bench.report.accuracy_tables import write_tables
from bench.report.pages import ROOT, Json, Publish, make_results_directory
from spq_runtime import Config
from spq_runtime.cli import options
from spq_runtime.data.image_io import list_image_paths
from spq_runtime.data.labels import infer_directory_labels
from spq_runtime.tools.evaluation.comparison import Comparison, ValidationSet


def _apply_budget(config: Config, iterations: int | None, **budget: Any) -> Config:
    """Return `config` with an explicit image count. `iterations` applies only to a run that takes gradient steps."""
    config = replace(config, **budget)
    takes_steps = config.method != "fast" or config.iterations
    steps = iterations if takes_steps and iterations is not None else config.iterations
    return replace(config, images=config.image_count, iterations=steps)


def evaluate_group(
    group: ExperimentGroup, calibration: Path, images: Path, stride: int, seed_count: int, cache_directory: Path
) -> list[Json]:
    model, paths, device = open_study_model(group.model), list_image_paths(images), options.select_device(None)
    comparison = Comparison(model, calibration, device, cache_directory, batch_size=64 if device == "cuda" else 4)
    comparison.check_disjoint(paths)
    if group.image_kind is None:
        labels = infer_directory_labels(images, paths, model) if model.num_classes else None
        validation = ValidationSet(paths[::stride], None if labels is None else labels[::stride])
    else:
        validation = ValidationSet(generate_unusual_images(group.image_kind, paths[::stride], cache_directory))
    hardware = torch.cuda.get_device_name() if device == "cuda" else f"{platform.machine()} CPU"
    rows = comparison.evaluate(group.runs, validation, seed_count)
    return [{"model": MODELS[group.model], "hardware": hardware} | row for row in rows]


def main(
    study: Annotated[str, typer.Argument(help=", ".join(STUDIES))],
    calibration: Annotated[Path, typer.Option(help="Images to calibrate on.")],
    images: Annotated[Path, typer.Option(help="Other images, in synset directories, to evaluate on.")],
    only: Annotated[
        list[str] | None, typer.Option(help="Only groups whose title has this word; !word excludes.")
    ] = None,
    skip: Annotated[list[str] | None, typer.Option(help="Omit the runs with this label.")] = None,
    iterations: options.Iterations = None,
    schedule: options.Schedule = "short",
    count: options.ImageCount = None,
    seeds: options.SeedCount = 1,
    every: options.Stride = 1,
    work: Annotated[Path, typer.Option(help="Directory that caches models and scores.")] = Path("build/accuracy"),
    publish: Publish = False,
) -> None:
    if study not in STUDIES:
        raise typer.BadParameter(f"STUDY must be one of {', '.join(STUDIES)}; got {study!r}")
    labels = {run.label for group in STUDIES[study].values() for run in group.runs}
    if unknown := set(skip or []) - labels:
        raise typer.BadParameter(f"--skip {min(unknown)!r} is not a label of {study}; its labels are {sorted(labels)}")
    output = make_results_directory(publish) / f"accuracy-{study}.json"
    for title, group in STUDIES[study].items():
        if any((word.lstrip("!") in title.split()) == word.startswith("!") for word in only or []):
            continue
        runs = [
            run._replace(config=_apply_budget(run.config, iterations, schedule=schedule, images=count))
            for run in group.runs
            if run.label not in (skip or [])
        ]
        rows = evaluate_group(group._replace(runs=runs), calibration, images, every, seeds, work)
        for row in rows:
            print(
                title, row["label"], {name: row[name] for name in ("kl", "top1", "cosine", "patch_cosine", "seconds")}
            )
        finished = (json.loads(output.read_text()) if output.exists() else {}) | {title: rows}
        output.write_text(
            json.dumps({key: finished[key] for key in STUDIES[study] if key in finished}, indent=1) + "\n"
        )
        if publish:
            write_tables(output.parent, ROOT)


if __name__ == "__main__":
    typer.run(main)
