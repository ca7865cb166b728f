"""Capture of the inputs that backbones receive inside a containing model, without modifying that model."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from spq_kernels.progress import track_progress
from spq_kernels.reference.embedding import normalize_pixels
from spq_kernels.torch_compat import tree_map_only
from spq_runtime.data.examples import Example
from spq_runtime.data.inputs import get_input_shape
from spq_runtime.data.normalization_checks import check_pixels_pass_unchanged
from spq_runtime.errors import DataError, SpqError, UnsupportedModelError
from spq_runtime.libraries import find_adapters
from spq_runtime.models import get_family
from spq_runtime.models.adapter import unwrap_model
from spq_runtime.models.swap import restore_on_exit
from spq_runtime.modules.input_normalization import get_input_normalization
from spq_runtime.utils.torch_modes import preserve_training_flags

_ENTRY_METHODS = ("forward", "forward_features", "forward_intermediates")


@contextmanager
def isolated_eval_mode(model: nn.Module) -> Iterator[None]:
    """Use eager evaluation mode without gradients. Restore training flags, buffers and RNG state on exit."""
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if not nn.parameter.is_lazy(buffer) and not buffer.is_meta and buffer.layout == torch.strided
    ]
    gpus = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
    try:
        with preserve_training_flags(model), torch.no_grad(), torch.random.fork_rng(gpus):
            for module in model.modules():
                module.training = False  # avoids `eval`, which a subclass may override with side effects
            with torch.compiler.set_stance("force_eager"):
                yield
    finally:
        for module, name, buffer, value in buffers:
            module._buffers[name] = buffer
            if not torch.equal(buffer, value):
                buffer.data = value


def run_example(model: nn.Module, example: Example) -> None:
    """Call `model` on a copy of `example` that is on the model's device and has its floating-point dtype."""
    weight = next(parameter for parameter in model.parameters() if parameter.is_floating_point())

    def copy_to_model(tensor: Tensor) -> Tensor:
        return tensor.to(weight.device, weight.dtype if tensor.is_floating_point() else None, copy=True)

    arguments, keywords = tree_map_only(Tensor, copy_to_model, example)
    model(*arguments, **keywords)


class _InputRecorder:
    """Records each backbone's inputs, and rejects direct calls to modules that quantization replaces."""

    def __init__(self) -> None:
        self.running_backbones: set[str] = set()
        self.inputs: dict[str, list[Tensor]] = defaultdict(list)

    def record_call(
        self, name: str, backbone: nn.Module, method: Callable[..., Any], x: Any, *arguments: Any, **keywords: Any
    ) -> Any:
        if name in self.running_backbones:
            return method(x, *arguments, **keywords)
        if not isinstance(x, Tensor):
            raise DataError(f"the input of {name} must be a tensor of images, got {type(x).__name__}")
        normalization = get_input_normalization(backbone, x, get_input_shape(backbone)[0])
        if normalization is not None:  # the quantized backbone normalizes uint8 input in the same way
            x = normalize_pixels(x, normalization).to(next(backbone.parameters()).dtype)
        if x.numel():
            self.inputs[name].extend(x.to("cpu", copy=True))
        self.running_backbones.add(name)
        try:
            return method(x, *arguments, **keywords)
        finally:
            self.running_backbones.remove(name)

    def record_library_call(self, name: str, method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        images = arguments[0] if arguments else keywords.get("pixel_values", keywords.get("x"))
        if isinstance(images, Tensor):
            self.inputs[name].extend(images.to("cpu", copy=True))
        return method(*arguments, **keywords)

    def check_called_by_backbone(self, name: str, module_name: str, *_: Any) -> None:
        if not self.running_backbones:
            raise UnsupportedModelError(
                f"the model calls {name}.{module_name} itself, but quantization replaces that module; "
                f"use forward, forward_features or forward_intermediates of {name}"
            )

    def attach(self, name: str, backbone: nn.Module, stack: ExitStack) -> None:
        if (adapter := find_adapters(backbone).get("")) is not None:
            stack.enter_context(restore_on_exit(backbone))
            for _, entry, _ in adapter.get_replacement_methods():
                vars(backbone)[entry] = partial(self.record_library_call, name, getattr(backbone, entry))
            return
        family, inner = get_family(backbone), unwrap_model(backbone)
        for owner in {backbone, inner}:
            stack.enter_context(restore_on_exit(owner))
            methods = {entry: getattr(owner, entry) for entry in _ENTRY_METHODS if hasattr(owner, entry)}
            vars(owner).update(
                {entry: partial(self.record_call, name, backbone, method) for entry, method in methods.items()}
            )
        for module_name, module in inner.named_modules():
            if family.is_in_body(module_name):
                stack.enter_context(
                    module.register_forward_pre_hook(partial(self.check_called_by_backbone, name, module_name))
                )


def _record_inputs(
    model: nn.Module, backbones: dict[str, nn.Module], examples: list[Example]
) -> dict[str, list[Tensor]]:
    recorder = _InputRecorder()
    with isolated_eval_mode(model), ExitStack() as stack:
        for name, backbone in backbones.items():
            recorder.attach(name, backbone, stack)
        for example in track_progress(examples, "Running the model"):
            try:
                run_example(model, example)
            except SpqError:
                raise
            except Exception as error:
                raise DataError(
                    f"the model fails on a calibration batch ({type(error).__name__}: {error}); "
                    "pass batches that its forward method accepts"
                ) from error
    return recorder.inputs


def check_accepts_image_files(model: nn.Module, backbones: dict[str, nn.Module]) -> None:
    """Raise DataError if `model` changes pixel values before one of `backbones`, whose preprocessing must be equal."""

    def capture_inputs(probe: Tensor) -> list[Tensor]:
        inputs = _record_inputs(model, backbones, [Example((probe,), {})])
        return [image for images in inputs.values() for image in images]

    check_pixels_pass_unchanged(next(iter(backbones.values())), capture_inputs)


def capture_backbone_inputs(
    model: nn.Module, backbones: dict[str, nn.Module], examples: list[Example]
) -> dict[str, list[Tensor]]:
    """Run `model` on `examples`, and return the images [C, H, W] that each backbone receives, on the CPU, by name.

    Raises:
        DataError: `model` fails on an example, or a backbone's input is not a tensor.
        UnsupportedModelError: A backbone never runs, or `model` calls one of its replaced modules directly.
    """
    inputs = _record_inputs(model, backbones, examples)
    for name in backbones:
        if name not in inputs:
            raise UnsupportedModelError(
                f"{name} never runs on these batches, so it cannot be calibrated; "
                "pass batches that reach it, or quantize the parts that run"
            )
    return inputs
