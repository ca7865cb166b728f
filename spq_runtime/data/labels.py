"""Map class names, from directories or a label file, to a model's output indices and back."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from timm.data import ImageNetInfo, infer_imagenet_subset
from timm.utils import natural_key
from torch import Tensor

from spq_runtime.data.label_files import Label
from spq_runtime.errors import ConfigError, DataError

_SYNSET_PATTERN = re.compile(r"n\d{8}")
_NUMBER_PATTERN = re.compile(r"(\d{1,9})([.,]0{1,2})?")  # a spreadsheet may add decimals
_CLASS_MAP_HINT = "pass --class-map, a file that names the classes in order, one per line"


def infer_directory_labels(
    directory: str | Path, paths: Sequence[Path], model: Any, class_map: Path | None = None
) -> Tensor | None:
    """Return the class index of each of `paths` as int64 [N], or None if all are directly in `directory`.

    Raise DataError if the subdirectory names do not determine the classes, and ConfigError for an invalid `class_map`.
    """
    parents = [path.parent.relative_to(directory).parts for path in paths]
    if not any(parents):
        return None
    names = [
        _get_class_directory(path, parts) for path, parts in zip(paths, _collapse_subdirectories(parents), strict=True)
    ]
    order = (
        _infer_class_order(set(names), model) if class_map is None else _read_class_map(class_map, model.num_classes)
    )
    index = {name: i for i, name in enumerate(order)}
    if unknown := set(names) - index.keys():
        raise DataError(f"the directory {min(unknown)} is not one of the model's classes; rename or remove it")
    return torch.tensor([index[name] for name in names])


def resolve_file_labels(labels: Sequence[Label], model: Any, class_map: Path | None = None) -> tuple[Tensor, bool]:
    """Return the class index of each of `labels` as int64 [N], and whether `class_map` names them.

    Numbers are indices only if no label is the name of a class. Raise DataError for a label that matches no class, and
    ConfigError for an invalid `class_map`.
    """
    class_count, names = model.num_classes, {label.text for label in labels}
    order = _get_declared_names(model) if class_map is None else _read_class_map(class_map, class_count)
    numbers = {name: int(match[1]) for name in names if (match := _NUMBER_PATTERN.fullmatch(name))}
    are_indices = 2 * len(numbers) > len(names) and {*map(_normalize_name, names)}.isdisjoint(
        map(_normalize_name, order or ())
    )
    if are_indices:
        index = {name: number for name, number in numbers.items() if number < class_count}
        cause = "the labels seem to be numbered from 1: " * (max(numbers.values()) == class_count)
        hint = f"{cause}number them from 0 to {class_count - 1}, or {_CLASS_MAP_HINT}"
    else:
        if order is None and (subset := _get_imagenet_subset(model)):
            descriptions = (info := ImageNetInfo(subset)).label_descriptions()
            name_lists = [info.label_names(), descriptions, [text.partition(",")[0] for text in descriptions]]
        else:
            name_lists = [order or _infer_class_order(names, model)]
        index = _match_names(names, name_lists) | {name: i for i, name in enumerate(name_lists[0])}
        hint = f"write it like {name_lists[0][0]}, or {_CLASS_MAP_HINT}"
    for label in labels:
        if label.text not in index:
            raise DataError(f"{label.location}: {label.text!r} does not name one of the {class_count} classes; {hint}")
    return torch.tensor([index[label.text] for label in labels]), class_map is not None and not are_indices


def _normalize_name(name: str) -> str:
    return str(int(match[1])) if (match := _NUMBER_PATTERN.fullmatch(name)) else name.casefold().replace("_", " ")


def _match_names(names: set[str], name_lists: list[list[str]]) -> dict[str, int]:
    """Return the class index of each name that matches exactly one class, ignoring case, underscores and zeros."""
    indices = defaultdict(set)
    for name_list in name_lists:
        for index, name in enumerate(name_list):
            indices[_normalize_name(name)].add(index)
    return {name: min(found) for name in names if len(found := indices[_normalize_name(name)]) == 1}


def get_class_names(model: Any, class_map: Path | None = None) -> list[str] | None:
    """Return a name for each output, from `class_map`, `model.pretrained_cfg` or ImageNet; otherwise None."""
    if class_map is not None:
        return _read_class_map(class_map, model.num_classes)
    if (declared := _get_declared_names(model)) is not None:
        return declared
    return ImageNetInfo(subset).label_descriptions() if (subset := _get_imagenet_subset(model)) else None


def check_label_order(labels: Tensor, predictions: Tensor) -> None:
    """Raise DataError if `predictions` [N] match `labels` [N] significantly better permuted or as 1-based."""
    classes, is_correct = labels.unique(), predictions == labels
    modal_predictions = torch.stack([predictions[labels == label].mode().values for label in classes])
    alternatives = {"numbered from 1": labels - 1} if classes[0] > 0 else {}
    if torch.equal(modal_predictions.sort().values, classes):
        alternatives["in another order"] = modal_predictions[torch.searchsorted(classes, labels)]
    for description, targets in alternatives.items():
        changes = (predictions == targets).long() - is_correct.long()
        if (gain := int(changes.sum())) > 0 and gain**2 >= 4 * changes.abs().sum():  # a sign test, at two deviations
            raise DataError(
                f"the model gets {is_correct.sum()} of {len(labels)} images right, but {is_correct.sum() + gain} "
                f"with the classes {description}; correct the labels, or {_CLASS_MAP_HINT}"
            )


def _read_class_map(path: Path, class_count: int) -> list[str]:
    """Read timm's text format, in which line i names output i."""
    try:
        names = [line.strip() for line in path.read_text("utf-8-sig").rstrip().splitlines()]
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"cannot read the class map {path}: {error}; pass a text file, one class per line") from error
    if len(names) != class_count or len(set(names)) != class_count:
        raise ConfigError(
            f"{path} has {len(set(names))} different names on {len(names)} lines "
            f"and the model has {class_count} classes; give each class one line"
        )
    return names


def _collapse_subdirectories(parents: list[tuple[str, ...]]) -> list[tuple[str, ...]]:
    """Truncate each path to its top directory if that is a class and not a split such as `train`.

    A top directory is a class if at least half of its images are directly in it.
    """
    direct, total = Counter(parents), Counter(parts[:1] for parts in parents)
    return [parts[:1] if 2 * direct[parts[:1]] >= total[parts[:1]] else parts for parts in parents]


def _get_class_directory(path: Path, parents: tuple[str, ...]) -> str:
    candidates = list(filter(_SYNSET_PATTERN.fullmatch, parents)) or parents
    if len(candidates) != 1:
        raise DataError(f"{path} is not in exactly one class directory; use the layout ROOT/CLASS/IMAGE")
    return candidates[0]


def _get_declared_names(model: Any) -> list[str] | None:
    declared = (model.pretrained_cfg or {}).get("label_names")
    if not declared or len(declared) != model.num_classes:
        return None
    return [declared[key] for key in sorted(declared, key=int)] if isinstance(declared, dict) else list(declared)


def _get_imagenet_subset(model: Any) -> str | None:
    if (model.pretrained_cfg or {}).get("class_map"):
        return None
    return infer_imagenet_subset({"num_classes": model.num_classes})


def _infer_class_order(names: set[str], model: Any) -> list[str]:
    """Return the directory name or label of each output of `model`."""
    if (declared := _get_declared_names(model)) is not None:
        return declared
    class_count = model.num_classes
    training_class_map = (model.pretrained_cfg or {}).get("class_map")  # "" if timm's train.py ran without one
    if training_class_map:
        raise DataError(f"the model was trained with the class map {training_class_map}; {_CLASS_MAP_HINT}")
    if all(map(str.isdecimal, names)) and sorted(map(int, names)) == list(range(class_count)):
        return sorted(names, key=int)
    if subset := _get_imagenet_subset(model):
        if not any(map(_SYNSET_PATTERN.fullmatch, names)):
            raise DataError(f"the model has {subset}'s classes; name the directories by synset, like n01440764")
        return ImageNetInfo(subset).label_names()
    if len(names) != class_count:
        raise DataError(
            f"{len(names)} class directories or labels cannot be mapped to the model's {class_count} classes; "
            "give every class a directory or a label with images, or pass --class-map"
        )
    if len({tuple(natural_key(name)) for name in names}) != class_count:
        raise DataError("class names that differ only in case or leading zeros have no order; rename them")
    order = sorted(names, key=natural_key)  # as timm's train.py sorts them
    for timm_name, torchvision_name in zip(order, sorted(names), strict=True):
        if timm_name != torchvision_name and training_class_map is None:
            raise DataError(
                f"timm puts {timm_name} before {torchvision_name} and torchvision after, so the order is ambiguous; "
                f"{_CLASS_MAP_HINT}"
            )
    return order
