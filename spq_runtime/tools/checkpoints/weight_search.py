"""Find a model's weights in a checkpoint by matching each candidate state dict against the architecture."""

import textwrap
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from spq_runtime.errors import ModelFileError, print_notice
from spq_runtime.tools.checkpoints.reader import RESAVE_HINT, find_state_dicts
from spq_runtime.tools.checkpoints.state_dict_matching import PATCH_WEIGHT_KEY, MatchResult, StateDict, StateDictMatcher

_ROOT_NAME = "."  # the name of the candidate that has neither a key nor a prefix
_TIMM_KEYS, _TIMM_EMA_KEYS = {"state_dict", "model"}, {"state_dict_ema", "model_ema"}
_MIN_TENSOR_COUNT = 8  # tensors in a model of one block; an optimizer keeps fewer for each parameter


def _iter_candidates(content: Any) -> Iterator[tuple[str, StateDict, StateDict]]:
    """Yield each candidate as (name, tensors without their prefix, tensors outside the prefix), innermost first."""
    for key_path, tensors in find_state_dicts(content).items():
        # Every model has a patch embedding, so only the prefixes of convolution weights are candidates.
        convolution_keys = [key for key, tensor in tensors.items() if tensor.ndim == 4]
        prefixes = {""} | {
            key[: i + 1] for key in convolution_keys for i, character in enumerate(key) if character == "."
        }
        for prefix in sorted(prefixes, reverse=True):
            weights = {key.removeprefix(prefix): tensor for key, tensor in tensors.items() if key.startswith(prefix)}
            if len(weights) >= _MIN_TENSOR_COUNT:
                outside = {key: tensor for key, tensor in tensors.items() if not key.startswith(prefix)}
                yield (key_path + prefix).removesuffix(".") or _ROOT_NAME, weights, outside


def find_weights(
    content: Any, path: Path, architecture: str, matcher: StateDictMatcher, key: str | None
) -> MatchResult:
    """Return the only state dict of the model's width in `content`, or under `key`. Report unused tensors on stderr.

    It is selected before it is checked, so a state dict that does not match is never replaced by another that does.
    `path` and `architecture` appear only in messages.

    Raises:
        ModelFileError: If there is none, if several differ and are not timm's EMA pair, or if it does not match.
    """
    candidates = {name: (stored, outside) for name, stored, outside in _iter_candidates(content)}
    if not candidates:
        raise ModelFileError(f"{path} holds no state dict, and a whole pickled model cannot be read; {RESAVE_HINT}")
    matches = {name: matcher.match(candidates[name][0]) for name in candidates if not key or _has_prefix(name, key)}
    if not matches:
        raise ModelFileError(f"{path} has no weights under {key}; --checkpoint-key can be {_format_names(candidates)}")
    same_width_names = [name for name, match in matches.items() if match.has_model_width]

    def is_duplicate(name: str, other_name: str) -> bool:
        weights, other = matches[name].weights, matches[other_name].weights
        # timm's filter strips some prefixes itself, so an outer candidate can repeat an inner one with extra keys.
        is_renamed = any(PATCH_WEIGHT_KEY not in candidates[each][0] for each in (name, other_name))
        is_equal = all(torch.equal(weights[key], other[key]) for key in weights.keys() & other.keys())
        return is_equal and (is_renamed or weights.keys() == other.keys())

    names = [key] if key in same_width_names else sorted(same_width_names, key=lambda n: bool(matches[n].mismatch))
    names = [name for i, name in enumerate(names) if not any(is_duplicate(name, other) for other in names[:i])]
    closest = max(matches, key=lambda name: (PATCH_WEIGHT_KEY in matches[name].weights, len(matches[name].weights)))
    name = _select_candidate(names or [closest], path)
    match, outside = matches[name], candidates[name][1]
    if match.mismatch:
        location = "" if name == _ROOT_NAME else f" (under {name})"
        raise ModelFileError(f"{path}{location} does not fit {architecture}: {match.mismatch}")
    if key != name and not any(tensor_key.endswith(PATCH_WEIGHT_KEY) for tensor_key in outside):
        _check_single_head(match, outside, name, path)
    if unused_prefixes := {".".join(key.split(".")[:2]) for key in [*outside, *match.unused_keys]}:
        print_notice(
            f"{path} also holds {_format_names(unused_prefixes)}; ignored, since {architecture} does not use them"
        )
    return match


def _has_prefix(name: str, prefix: str) -> bool:
    return f"{name}.".startswith(f"{prefix}.")


def _check_single_head(match: MatchResult, outside: StateDict, name: str, path: Path) -> None:
    """Raise if the model has a head, and a linear layer in `outside` could take its features or its logits."""
    head = match.weights.get("head.weight", match.weights.get("head.fc.weight"))
    for key, tensor in outside.items():
        if head is not None and key.endswith("weight") and tensor.ndim == 2 and tensor.shape[1] in head.shape:
            raise ModelFileError(
                f"{path} has a head under {name} and another in {key}; pass --checkpoint-key {name} for the first, "
                "or --model-kwargs num_classes=0 for neither, or quantize the whole module in Python"
            )


def _select_candidate(names: list[str], path: Path) -> str:
    if len(names) == 1:
        return names[0]
    by_key = {name.partition(".")[0]: name for name in names}
    message = f"{path} has {len(names)} sets of weights: {_format_names(names)}"
    if len(names) > 2 or not (by_key.keys() & _TIMM_KEYS and (ema_keys := by_key.keys() & _TIMM_EMA_KEYS)):
        raise ModelFileError(f"{message}; choose one with --checkpoint-key")
    name = by_key[ema_keys.pop()]
    print_notice(f"{message}; using {name}, as timm does, unless --checkpoint-key says otherwise")
    return name


def _format_names(names: Iterable[str]) -> str:
    return textwrap.shorten(", ".join(sorted(names)), 300)
