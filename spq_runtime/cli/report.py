"""Print a command's results as text, a table or JSON."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from spq_runtime.errors import escape_control_characters

_FIELD_FORMATS = {
    "top1": ("top-1", "{:.2f}%"),
    "top5": ("top-5", "{:.2f}%"),
    "float_top1": ("float top-1", "{:.2f}%"),
    "float_top5": ("float top-5", "{:.2f}%"),
    "agreement": ("agreement with float", "{:.2f}%"),
    "kl": ("KL from float", "{:.4f}"),
    "error": ("relative error", "{:.4f}"),
    "cosine": ("cosine with float", "{:.4f}"),
    "patch_cosine": ("cosine of patches", "{:.4f}"),
    "neighbour_agreement": ("same nearest neighbor", "{:.2f}%"),
    "sites": ("activation scales", "{}"),
    "predicted_sites": ("predicted, not static", "{}"),
    "megabytes": ("file size", "{:.1f} MB"),
    "float_megabytes": ("float32 weights", "{:.1f} MB"),
    "images_per_second": ("images per second", "{:,.1f}"),
    "milliseconds": ("latency, batch 1", "{:.3f} ms"),
    "float_milliseconds": ("fp16 latency, batch 1", "{:.3f} ms"),
}


def print_results(results: dict[str, Any], as_json: bool) -> None:
    """Print `results` as one JSON object, or as one line per value that is not None."""
    if as_json:
        print(json.dumps(results, allow_nan=False))
        return
    for key, value in results.items():
        if value is not None:
            label, template = _FIELD_FORMATS.get(key, (key.replace("_", " "), "{}"))
            print(f"{label:<23}{escape_control_characters(template.format(value))}")


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table without wrapping or truncating any cell, whatever the terminal's width."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(*header, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))  # a cell may be a path, which is not markup
    Console(width=1000).print(table)
