"""Quantize every timm ViT, DeiT, Swin, BEiT and EVA, shortened and with random parameters; compare it with float.

python -m bench.accuracy.architectures [PATTERN ...]

With patterns, the existing results of all other names are kept.
"""

import json
from collections import defaultdict
from collections.abc import Sequence
from fnmatch import fnmatch
from typing import Annotated, Any

import timm
import torch
import typer
from torch import nn

import spq_runtime as spq
from bench.report.pages import ROOT, Json, Publish, format_markdown_table, make_results_directory, replace_section
from spq_runtime.data.inputs import get_input_shape
from spq_runtime.metrics import compute_relative_error
from spq_runtime.specs.provenance import compute_fingerprint

PATTERN_GROUPS = [("vit_*", "deit*", "swin_*"), ("beit*", "eva*")]  # each group is counted separately
PATTERNS = [pattern for group in PATTERN_GROUPS for pattern in group]
TOLERANCE = 0.1  # relative error at W8A8; a misread model's is near 1


@torch.no_grad()
def randomize(model: nn.Module) -> nn.Module:
    """Make every parameter affect the output: matmuls preserve variance, and gains and biases leave their defaults."""
    for name, parameter in model.named_parameters():
        if name.endswith("weight") and parameter.ndim > 1:
            parameter.uniform_(-1, 1).mul_((3 / parameter[0].numel()) ** 0.5)
        elif name.endswith("weight") or "gamma" in name:
            parameter.uniform_(0.5, 1.5)
        else:
            parameter.uniform_(-0.5, 0.5)
    return model


def create_shortened_model(name: str) -> Any:
    """Create `name` with fewer blocks and random parameters. Its patch grid is 6x6, except that Swin keeps its own."""
    if name.startswith("swin"):
        options: Json = {"depths": (2, 2, 2, 1)}
    else:
        with torch.device("meta"):
            meta_model = timm.create_model(name)
        options = {"depth": 2 if meta_model.embed_dim <= 512 else 1}
        if "sapiens2" in name:  # its default `num_kv_heads` has one entry for each block
            options["num_kv_heads"] = getattr(meta_model.blocks[len(meta_model.blocks) // 2].attn, "num_kv_heads", None)
        options["img_size"] = 6 * meta_model.patch_embed.feat_ratio()
    return randomize(timm.create_model(name, **options).eval())


@torch.no_grad()
def check_architecture(name: str) -> Json:
    """Quantize a shortened `name` and compare it with float. The `outcome` is "matches", "refused" or "wrong"."""
    torch.manual_seed(0)
    model = create_shortened_model(name)
    images = torch.randn(4 if name.startswith("swin") else 10, *get_input_shape(model))
    fingerprint, model_type = compute_fingerprint(model), type(model)
    expected = [model(images[:2]), model.forward_features(images[:2])]
    try:
        spq.quantize(model, images[2:])
    except spq.UnsupportedModelError as rejection:
        assert type(model) is model_type and compute_fingerprint(model) == fingerprint, (
            f"{name} was rejected but modified"
        )
        return {"outcome": "refused", "reason": str(rejection).split(";")[0]}
    actual = [model(images[:2]), model.forward_features(images[:2])]
    error = max(compute_relative_error(x, y) for x, y in zip(expected, actual, strict=True))
    return {"outcome": "matches" if error < TOLERANCE else "wrong", "error": round(error, 4)}


def count_matches(results: Json, patterns: Sequence[str]) -> tuple[int, int]:
    """Return how many of the names selected by `patterns` match their float model, and how many are selected."""
    outcomes = [x["outcome"] for name, x in results.items() if any(fnmatch(name, pattern) for pattern in patterns)]
    return outcomes.count("matches"), len(outcomes)


def format_match_count(results: Json, patterns: Sequence[str]) -> str:
    (matched, total), names = count_matches(results, patterns), ", ".join(f"`{pattern}`" for pattern in patterns)
    return f"{matched} of the {total} names {names} ({matched / max(1, total):.0%})"


def format_table(results: Json, timm_version: str) -> str:
    groups = defaultdict(list)
    for name, result in sorted(results.items()):
        groups[result.get("reason", result["outcome"].capitalize())].append(name)
    errors = [result["error"] for result in results.values() if result["outcome"] == "matches"]
    counts = " and ".join(format_match_count(results, group) for group in PATTERN_GROUPS)
    summary = (
        f"In timm {timm_version}, {counts} match\n"
        "their float model **when shortened, with random weights, on the CPU**. "
        f"The largest relative error among them is {max(errors, default=0):.3f}."
    )
    rows = [
        (
            outcome.replace("spq does not support", "Refused:"),
            str(len(names)),
            "" if outcome == "Matches" else ", ".join(names),
        )
        for outcome, names in sorted(groups.items(), key=lambda group: -len(group[1]))
    ]
    return f"{summary}\n\n{format_markdown_table(('Outcome', 'Count', 'Architectures'), rows)}"


def main(
    patterns: Annotated[list[str] | None, typer.Argument()] = None,
    resume: Annotated[bool, typer.Option(help="Skip architectures that have a result.")] = False,
    publish: Publish = False,
) -> None:
    output = make_results_directory(publish) / "sweep.json"
    results = json.loads(output.read_text()) if output.exists() else {}
    for name in timm.list_models(patterns or PATTERNS):
        if not (resume and name in results):
            results[name] = check_architecture(name)
            print(name, results[name], flush=True)
            output.write_text(json.dumps(results, indent=1, sort_keys=True) + "\n")
    if publish:
        replace_section(ROOT / "docs/architectures.md", "sweep", format_table(results, timm.__version__))


if __name__ == "__main__":
    typer.run(main)
