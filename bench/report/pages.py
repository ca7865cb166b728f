"""Helpers that write results files and the generated sections of the docs."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

ROOT = Path(__file__).parents[2]

Json = dict[str, Any]
Publish = Annotated[bool, typer.Option(help="Replace the published results, and any table of them in the docs.")]


def make_results_directory(publish: bool) -> Path:
    """Create and return `bench/results` if `publish`, and otherwise the untracked `build/results`."""
    directory = ROOT / "bench" / "results" if publish else Path("build/results")
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def replace_section(page: Path, name: str, text: str) -> None:
    """Replace the text between `<!-- name -->` and `<!-- /name -->`. Raise ValueError if `page` lacks the markers."""
    start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
    content, match_count = re.subn(f"{start}.*{end}", lambda _: f"{start}\n{text}\n{end}", page.read_text(), flags=re.S)
    if not match_count:
        raise ValueError(f"{page} has no {start} section")
    page.write_text(content)


def format_markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))
