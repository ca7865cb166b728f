"""The base class of library adapters, and the encoder calls that their `forward` methods share."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn

from spq_kernels.operands import IntPair
from spq_runtime.errors import DataError, UnsupportedModelError
from spq_runtime.models.adapter import make_unsupported_error
from spq_runtime.models.base import QuantizedModel
from spq_runtime.models.heads import IDENTITY, is_plain_linear, is_plain_norm
from spq_runtime.models.registry import get_family, get_package_name, get_qualified_class_name
from spq_runtime.models.swap import restore_on_exit
from spq_runtime.specs.architecture import Architecture
from spq_runtime.utils.hooks import find_patched_methods, has_user_hooks
from spq_runtime.utils.module_copy import copy_module_as_float32

QUANTIZED_NAME = "quantized"  # the backbone's submodule that holds the quantized timm model; stored in tensor keys

_TORCH_TYPES = (nn.Conv2d, nn.Dropout, nn.Identity, nn.LayerNorm, nn.Linear, nn.ModuleList, nn.Sequential)
_MAX_RELATIVE_ERROR = 1e-3


class LibraryAdapter:
    """Converts `model` to timm's classes, and replaces the embedding and blocks of its `backbone` with the result.

    `backbone` is `model` itself, unless `model` is a classifier around it.
    """

    body: tuple[str, ...]  # the dotted names of the backbone's members that the encoder replaces
    layer_types: Collection[type]  # the library's classes that the body may contain

    def __init__(self, model: Any) -> None:
        self.model = self.backbone = model

    def get_input_shape(self) -> tuple[int, int, int]:
        """Return the (channels, height, width) that the model was configured for."""
        raise NotImplementedError

    def build_timm_model(self, image_size: IntPair) -> Any:
        """Return an equivalent timm model, which shares tensors with the float32 CPU `self.model`."""
        raise NotImplementedError

    def compute_paired_outputs(self, timm_model: Any, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return an output of the float `self.model`, and the output of `timm_model` that must equal it."""
        return self.model(images), timm_model(images)

    def get_replacement_methods(self) -> list[tuple[nn.Module, str, Callable[..., Any]]]:
        """Return (module, method name, function) for each method that must call the encoder after quantization."""
        raise NotImplementedError

    def copy_model(self) -> Any:
        """Return a float32 CPU copy of `self.model` that runs only its classes' own code."""
        return copy_module_as_float32(self.model)

    def runs_user_code(self, module: nn.Module) -> bool:
        return has_user_hooks(module) or bool(find_patched_methods(module))

    def iter_body_modules(self) -> Iterator[tuple[str, nn.Module]]:
        prefixes = tuple(f"{name}." for name in self.body)
        return (item for item in self.backbone.named_modules() if f"{item[0]}.".startswith(prefixes))

    def check(self) -> None:
        """Raise UnsupportedModelError if the body has an unknown module, or a swap would drop a hook or attribute."""
        for owner, name, _ in self.get_replacement_methods():
            if name in vars(owner):
                raise UnsupportedModelError(f"spq replaces {name}, which this model has patched; remove the patch")
        for name in (QUANTIZED_NAME, "record"):
            if hasattr(self.model, name) or hasattr(self.backbone, name):
                raise UnsupportedModelError(f"a quantized model needs the name {name!r}; rename that attribute")
        for name, module in self.iter_body_modules():
            self.check_module(name, module)

    def check_type(self, name: str, module: nn.Module) -> None:
        if type(module) not in (*_TORCH_TYPES, *self.layer_types):
            feature = f"{get_qualified_class_name(module)} as {name}"
            if get_package_name(module) == "peft":
                feature += ", an unmerged adapter (quantize what merge_and_unload() returns)"
            raise make_unsupported_error(feature)

    def check_module(self, name: str, module: nn.Module) -> None:
        self.check_type(name, module)
        if self.runs_user_code(module):
            raise UnsupportedModelError(
                f"spq replaces {name}, so its hooks and patched methods would never run; remove them"
            )

    @torch.no_grad()
    def convert(self, images: Tensor) -> Any:
        """Return a float32 timm model for images like `images` [N, C, H, W], which shares no tensor with the model.

        Raises:
            DataError: The library's model does not take `images`.
            UnsupportedModelError: The two models give different outputs for `images`.
        """
        adapter = type(self)(self.copy_model())
        _, _, height, width = self.crop_images(images).shape
        timm_model = adapter.build_timm_model((height, width)).eval()
        try:
            expected, actual = adapter.compute_paired_outputs(timm_model, images)
        except (AssertionError, RuntimeError, ValueError) as error:
            raise DataError(
                f"the model fails on images of shape {list(images.shape[1:])} ({error}); "
                f"it is configured for {list(self.get_input_shape())}"
            ) from error
        if expected.shape != actual.shape or (actual - expected).norm() > _MAX_RELATIVE_ERROR * expected.norm():
            raise UnsupportedModelError(
                f"the {type(self.model).__name__} does not compute what its modules describe; "
                "undo any change to the settings of its modules"
            )
        return timm_model

    @torch.no_grad()
    def read_architecture(self, image_size: IntPair) -> Architecture:
        """Return the architecture, at `image_size`, of what `swap_encoder` would put in the model."""
        timm_model = type(self)(self.copy_model()).build_timm_model(image_size)
        timm_model.prune_intermediate_layers(1, prune_norm=True, prune_head=True)
        return get_family(timm_model).read(timm_model).architecture

    def crop_images(self, images: Tensor) -> Tensor:
        """Return the part of `images` [N, C, H, W] that the model reads."""
        return images

    def remove_body(self) -> None:
        for name in self.body:
            owner, _, member = name.rpartition(".")
            delattr(self.backbone.get_submodule(owner), member)

    def swap_encoder(self, quantized_model: QuantizedModel) -> None:
        """Make the model run `quantized_model`, a result of `remove_head` whose encoder is on the model's device."""
        self.remove_body()
        self.attach(quantized_model)

    def attach(self, quantized_model: QuantizedModel) -> None:
        quantized_model.anchor = nn.Parameter(next(self.model.parameters()).new_zeros(1), requires_grad=False)
        self.backbone.add_module(QUANTIZED_NAME, quantized_model)
        for owner, name, function in self.get_replacement_methods():
            vars(owner)[name] = update_wrapper(partial(function, owner), getattr(owner, name))
        self.model.record = self.backbone.record = quantized_model.record
        self.model.eval()

    @contextmanager
    def restore_on_exit(self) -> Iterator[None]:
        """Revert `swap_encoder` on exit."""
        owners = {self.backbone.get_submodule(name.rpartition(".")[0]) for name in self.body}
        with ExitStack() as stack:
            for module in owners | {self.model, self.backbone}:
                stack.enter_context(restore_on_exit(module))
            yield


def remove_head(model: QuantizedModel) -> None:
    """Remove the final norm and the head of a quantized result of `convert`, since the library's own remain.

    Their spec is kept, from which `compile` lists the head's kernels.
    """
    head = model.architecture.head
    model.prune_intermediate_layers(1, prune_norm=True, prune_head=True)  # type: ignore[operator]
    model._architecture = replace(model.architecture, library_head=head)


def compute_tokens(quantized_model: Any, images: Tensor, norm: nn.Module | None = None) -> Tensor:
    """Return the last block's output [B, T, C], after `norm`."""
    return quantized_model._compute_features(images, [(len(quantized_model.encoder.layers) - 1, norm)])[0]


def can_fuse_head(quantized_model: Any, norm: nn.Module, classifier: nn.Module) -> bool:
    return quantized_model._can_fuse_head() and is_plain_norm(norm) and is_plain_linear(classifier)


def compute_logits(quantized_model: Any, images: Tensor, norm: nn.Module, pool: str, classifier: nn.Module) -> Tensor:
    """Apply `norm`, "token" or "avg" pooling and `classifier` on the kernels. They must satisfy `can_fuse_head`."""
    return quantized_model._compute_logits(images, pool, 0, (norm, IDENTITY), [classifier])
