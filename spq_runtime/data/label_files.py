"""Read a table of image names and classes."""

import csv
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, product, zip_longest
from pathlib import Path
from typing import NamedTuple

from spq_runtime.errors import DataError, print_notice

Rows = dict[int, list[str]]  # by line number

_SEPARATORS = "\t|;,:"
_CELL_PADDING = " \t\xa0\"'"
_LABEL_HEADER_PATTERN = re.compile(r"(?i)(label|class|target|category|synset|wnid)(e?s)?([ _-]?(id|idx|index|name))?")
_FILE_NAME_PATTERN = re.compile(r"\.\w{3,4}$")
_SPLIT_NAMES = {"train", "training", "val", "valid", "validation", "test"}
_FORMAT_HINT = "write one image per line, such as `cat.jpg,281`"


class Label(NamedTuple):
    text: str
    location: str  # the file and line, for messages


def _split_path(name: str | Path) -> tuple[str, ...]:
    parts = re.split(r"[/\\]", unicodedata.normalize("NFC", str(name)).casefold())
    return tuple(part for part in parts if part not in (".", "..", "")) or ("",)


class _ImageIndex:
    """Finds the images under `directory` by name, in any case and with or without the extension."""

    def __init__(self, directory: Path, paths: Sequence[Path]) -> None:
        self._root = _split_path(os.path.abspath(directory))  # noqa: PTH100 (resolving would follow links)
        self._paths_by_suffix: dict[tuple[str, ...], list[Path]] = defaultdict(list)
        for path in paths:
            *directories, name = self._root + _split_path(path.relative_to(directory))
            for last in (name, name.rpartition(".")[0]):
                for start in range(len(directories) + 1):
                    self._paths_by_suffix[*directories[start:], last].append(path)

    def has_name(self, cell: str) -> bool:
        return _split_path(cell.strip(_CELL_PADDING))[-1:] in self._paths_by_suffix

    def find_paths(self, cell: str, base: Path) -> list[Path]:
        """Return the images that `cell` may name. It is a suffix of their path, or their path before a move.

        A moved path keeps the name of `directory`, has no other split in it, and is no other file relative to `base`.
        """
        parts = _split_path(cell)
        paths = self._paths_by_suffix.get(parts, [])
        for start, part in enumerate(parts):
            if not paths and part == self._root[-1] and _SPLIT_NAMES.isdisjoint({*parts[:start]} - {*self._root}):
                moved, original = self._paths_by_suffix.get(parts[start:], []), base / cell
                paths = [path for path in moved if not original.exists() or original.samefile(path)]
        return [path for path in paths if cell.endswith(path.name)] or paths


def _parse_rows(lines: list[str], separator: str, images: _ImageIndex) -> Rows:
    """Return the nonempty rows. A space separates two cells, either of which may contain more spaces."""
    if separator == " ":
        splits = ((line.split(None, 1), line.rsplit(None, 1)) for line in lines)
        rows = dict(enumerate((max(pair, key=lambda row: sum(map(images.has_name, row))) for pair in splits), 1))
    else:
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
        rows = {reader.line_num: row for row in reader}  # noqa: B035 (line_num advances)
    rows = {number: [cell.strip(_CELL_PADDING).strip() for cell in row] for number, row in rows.items()}
    return {number: row for number, row in rows.items() if any(row)}


def _read_table(file: Path, images: _ImageIndex) -> Rows:
    """Parse `file` with the separator that delimits its first image name, or else with spaces."""
    try:
        lines = file.read_text("utf-8-sig").splitlines(keepends=True)
        for line, separator in chain(product(lines, _SEPARATORS), product(lines, " ")):
            row = _parse_rows([line], separator, images).get(1, []) if separator in line else []
            if len(row) > 1 and any(map(images.has_name, row)) and not line.startswith("# "):
                return _parse_rows(lines, separator, images)
    except (OSError, UnicodeError, csv.Error) as error:
        raise DataError(f"cannot read the labels {file}: {error}; pass a text or CSV file, saved as UTF-8") from error
    raise DataError(f"no line of {file} has both the name of an image in the directory and a class; {_FORMAT_HINT}")


def _find_image_column(file: Path, table: Rows, images: _ImageIndex) -> int:
    """Return the column with the most image names, preferring names with an extension, and then with a directory."""
    columns = [{*filter(images.has_name, cells)} for cells in zip_longest(*table.values(), fillvalue="")]
    scores = [
        (
            sum(bool(_FILE_NAME_PATTERN.search(cell)) for cell in cells),
            len(cells),
            sum(map(len, map(_split_path, cells))),
        )
        for cells in columns
    ]
    if scores.count(best := max(scores)) > 1 and not best[0]:
        raise DataError(f"more than one column of {file} could name the images; write them with their extensions")
    return scores.index(best)


def _find_label_column(file: Path, table: Rows, lines: list[int], image_column: int, column_name: str | None) -> int:
    """Return the column headed `column_name` or like `label`, or else the only one that `lines` or the header fill."""
    header: list[str] = []
    for line, row in table.items():  # titles, rules and absent images may also precede the first image
        has_words = line < lines[0] and sum(map(bool, row)) > 1 and any(map(str.isalpha, "".join(row)))
        if has_words and image_column < len(row) and not re.search(r"\.\w{3,4}$|\d\d", row[image_column]):
            header = row
    names = {column: name for column, name in enumerate(header) if name and column != image_column}
    filled = {column for line in lines for column, cell in enumerate(table[line]) if cell} - {image_column}
    pattern = _LABEL_HEADER_PATTERN if column_name is None else re.compile(re.escape(column_name), re.IGNORECASE)
    named = [column for column, name in names.items() if pattern.fullmatch(name)]
    for columns in (named, filled, names) if column_name is None else (named,):
        if len(columns) == 1:
            return min(columns)
    hint = f"pass --label-column with one of {[*names.values()]}" if names else f"add a header, or {_FORMAT_HINT}"
    raise DataError(f"cannot tell which column of {file} has the classes; {hint}")


def read_labels(
    file: Path, directory: Path, paths: Sequence[Path], column_name: str | None = None
) -> dict[Path, Label]:
    """Return the label of each of `paths`, which are under `directory`, that `file` lists, in the order of `paths`.

    `column_name` selects the label column by its header. Raise DataError if the file is unreadable or lists another
    directory, a column or image name is ambiguous, or an image has an empty label or conflicting labels.
    """
    images = _ImageIndex(directory, paths)
    table = _read_table(file, images)
    column = _find_image_column(file, table, images)
    names = {line: row[column] if column < len(row) else "" for line, row in table.items()}
    matches = {line: found for line, name in names.items() if (found := images.find_paths(name, file.parent))}
    if not matches:
        line = next(line for line, name in names.items() if images.has_name(name))
        raise DataError(f"{file}, line {line}: {names[line]} is not in {directory}; correct --images or the paths")
    label_column = _find_label_column(file, table, list(matches), column, column_name)

    labels: dict[Path, Label] = {}
    for line, (path, *other_paths) in matches.items():
        label = Label(table[line][label_column] if label_column < len(table[line]) else "", f"{file}, line {line}")
        if other_paths:
            raise DataError(f"{label.location}: {names[line]} could be {path} or {other_paths[0]}; write its path")
        if not label.text:
            raise DataError(f"{label.location}: {names[line]} has no class; give it one, or remove the line")
        if (first := labels.setdefault(path, label)).text != label.text:
            raise DataError(f"{label.location}: {names[line]} is {label.text}, but {first.text} at {first.location}")
    first_line = min(*matches, *(line for line, name in names.items() if _FILE_NAME_PATTERN.search(name)), max(table))
    unmatched_lines = [
        line for line in table if line >= first_line and line not in matches and table[line][0][:1] != "#"
    ]
    _check_coverage(file, unmatched_lines, [path for path in paths if path not in labels])
    return {path: labels[path] for path in paths if path in labels}


def _check_coverage(file: Path, unmatched_lines: list[int], unlisted_paths: list[Path]) -> None:
    """Allow lines without an image, or images without a line, but not both, which suggests a misspelled name."""
    if unmatched_lines and unlisted_paths:
        raise DataError(
            f"{file}, line {unmatched_lines[0]}, names no image in the directory, "
            f"and {unlisted_paths[0]} has no label; correct the line"
        )
    if unmatched_lines:
        print_notice(
            f"lines of {file} with no image are left out: {len(unmatched_lines)}, from line {unmatched_lines[0]}"
        )
    if unlisted_paths:
        print_notice(f"images not in {file} are left out: {len(unlisted_paths)}, such as {unlisted_paths[0]}")
