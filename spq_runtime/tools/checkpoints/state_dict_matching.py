"""Match a state dict to a timm architecture: convert its keys as timm does, and infer the model's arguments."""

import inspect
import io
import math
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from spq_runtime.data.inputs import get_input_shape
from spq_runtime.utils.warning_filters import ignore_warnings

StateDict = dict[str, Tensor]

PATCH_WEIGHT_KEY = "patch_embed.proj.weight"
_PRETRAINING_PREFIXES = ("mask_token", "decoder")  # tensors that only pretraining uses
_POSITION_EMBEDDING_KEYS = ("pos_embed", "visual.positional_embedding")  # timm's and CLIP's
_RESIZABLE_KEYS = ("pos_embed", PATCH_WEIGHT_KEY, "relative_position_bias_table")
_ARCHITECTURE_HINT = "name the architecture that was trained, and pass its arguments with --model-kwargs"


@dataclass(frozen=True)
class MatchResult:
    weights: StateDict  # with timm's keys
    arguments: dict[str, Any]  # for timm.create_model
    mismatch: str | None  # the first difference from the model, with a hint
    has_model_width: bool  # whether the patch embedding has the model's width, whatever else differs
    unused_keys: list[str]


@dataclass(frozen=True)
class StateDictMatcher:
    create_model: Callable[..., Any]  # timm.create_model, bound to the architecture's name
    training_arguments: dict[str, Any]  # arguments that the file records
    user_arguments: dict[str, Any]  # these override `training_arguments`
    _meta_models: dict[str, Any] = field(default_factory=dict)

    def match(self, stored: StateDict) -> MatchResult:
        """Convert `stored` to timm's keys, infer the model's arguments, and compare keys and shapes with that model."""
        stored = {key: tensor.float() for key, tensor in stored.items()}
        explicit_arguments = self.training_arguments | self.user_arguments
        arguments = _infer_size_arguments(stored, self._get_meta_model(explicit_arguments)) | explicit_arguments
        meta_model = self._get_meta_model(arguments)
        try:
            weights = self._apply_checkpoint_filter(stored, meta_model)
        except (KeyError, IndexError, AttributeError, RuntimeError, ValueError, AssertionError):
            weights = stored  # the architecture differs, and the comparison below reports how
        arguments = _infer_head_arguments(weights, meta_model) | arguments
        expected = self._get_meta_model(arguments).state_dict()
        unused_keys = [key for key in weights if key not in expected and self._is_unused(key, meta_model)]
        weights = {key: tensor for key, tensor in weights.items() if key not in unused_keys}
        width = expected.get(PATCH_WEIGHT_KEY, torch.empty(0)).shape[:1]
        has_model_width = PATCH_WEIGHT_KEY in weights and weights[PATCH_WEIGHT_KEY].shape[:1] == width
        return MatchResult(weights, arguments, _describe_mismatch(expected, weights), has_model_width, unused_keys)

    def _get_meta_model(self, arguments: dict[str, Any]) -> Any:
        if (key := repr(arguments)) not in self._meta_models:
            with torch.device("meta"):
                self._meta_models[key] = self.create_model(**arguments)
            get_input_shape(self._meta_models[key])  # raises for an unsupported model
        return self._meta_models[key]

    def _is_unused(self, key: str, model: Any) -> bool:
        is_head = key.startswith("head") or ("." in key and not hasattr(model, key.partition(".")[0]))
        return key.startswith(_PRETRAINING_PREFIXES) or (is_head and self.user_arguments.get("num_classes") == 0)

    def _apply_checkpoint_filter(self, stored: StateDict, model: Any) -> StateDict:
        """Apply timm's `checkpoint_filter_fn` to `stored`, and undo any resizing that was not requested.

        `pre_logits` tensors, which the filter drops, are kept so that they are reported as a mismatch.
        """
        filter_fn = getattr(inspect.getmodule(type(model)), "checkpoint_filter_fn", None)
        if filter_fn is None:
            return stored
        options = {"adapt_layer_scale": True} if "adapt_layer_scale" in inspect.signature(filter_fn).parameters else {}
        # With a mask token present, a filter mistakes timm's own names for another library's.
        has_timm_names = all(key in stored for key in model.state_dict() if not key.startswith("head"))
        source = {key: tensor for key, tensor in stored.items() if not (has_timm_names and key == "mask_token")}
        model.pretrained_model_args = {
            "img_size": self.training_arguments.get("img_size") or get_input_shape(model)[1:]
        }
        with redirect_stdout(io.StringIO()), ignore_warnings():  # filters print and warn
            weights = filter_fn(source, model, **options)
        may_resize = "img_size" in self.user_arguments or (
            "img_size" in self.training_arguments and self.training_arguments.get("dynamic_img_size")
        )
        stored_pointers = {tensor.untyped_storage().data_ptr() for tensor in stored.values()}
        for key, tensor in list(weights.items()):
            is_resized = key.endswith(_RESIZABLE_KEYS) and tensor.untyped_storage().data_ptr() not in stored_pointers
            if is_resized and not (may_resize and key == "pos_embed"):
                del weights[key]
                weights |= {key: stored[key]} if key in stored else {}
        return weights | {key: tensor for key, tensor in stored.items() if key.startswith("pre_logits.")}


def _infer_size_arguments(stored: StateDict, default_model: Any) -> dict[str, Any]:
    """Return the square `img_size` that the position embedding implies, if it differs from `default_model`'s."""
    position_embedding = next((stored[key] for key in _POSITION_EMBEDDING_KEYS if key in stored), None)
    if position_embedding is None or position_embedding.ndim < 2 or getattr(default_model, "pos_embed", None) is None:
        return {}
    extra_patches = position_embedding.shape[-2] - default_model.pos_embed.shape[1]
    grid_size = math.isqrt(max(1, default_model.patch_embed.num_patches + extra_patches))
    return {"img_size": grid_size * default_model.patch_embed.feat_ratio()} if extra_patches else {}


def _infer_head_arguments(weights: StateDict, default_model: Any) -> dict[str, Any]:
    """Return the `num_classes` and `in_chans` that `weights` imply."""
    head = weights.get("head.weight", weights.get("head.fc.weight"))
    patch_weight = weights.get(PATCH_WEIGHT_KEY)
    arguments: dict[str, Any] = {"num_classes": 0 if head is None else len(head)}
    # The projection of a hybrid model, which has a backbone, reads features instead of pixels.
    if patch_weight is not None and patch_weight.ndim == 4 and not hasattr(default_model.patch_embed, "backbone"):
        arguments["in_chans"] = patch_weight.shape[1]
    return arguments


def _describe_mismatch(expected: StateDict, weights: StateDict) -> str | None:
    if weights and not expected.keys() & weights.keys():
        return f"its tensors have names like {next(iter(weights))}, which timm does not read; convert them to timm's"
    if "fc_norm.weight" in weights.keys() - expected.keys():
        return (
            "it has an fc_norm, and weights do not record their pooling; "
            "pass --model-kwargs global_pool=avg, max or avgmax, or fc_norm=True for the architecture's own pooling"
        )
    for key in expected | weights:
        actual_shape, expected_shape = (
            list(tensors[key].shape) if key in tensors else "absent" for tensors in (weights, expected)
        )
        if actual_shape != expected_shape:
            hint = _ARCHITECTURE_HINT
            if key not in expected and key.startswith(("head", "classifier.", "fc.")):
                hint = "to drop a head that is not timm's, pass --model-kwargs num_classes=0"
            return f"{key} is {actual_shape} in the file and {expected_shape} in the model; {hint}"
    return None
