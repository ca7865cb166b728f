"""CUDA-graph replay of a model's forward pass."""

from collections.abc import Callable, Hashable
from contextlib import nullcontext
from functools import partial
from threading import Lock
from typing import Any

import torch
from torch import Tensor, nn

from spq_kernels.torch_compat import tree_map_only
from spq_runtime.errors import UnsupportedModelError
from spq_runtime.models.forward import EncoderRunner
from spq_runtime.modules.embedding import check_tensor
from spq_runtime.modules.encoder import Encoder
from spq_runtime.modules.input_normalization import get_input_normalization
from spq_runtime.modules.snapshots import AttributeSnapshot, ModuleSnapshot
from spq_runtime.utils.graph_capture import CapturedGraph, capture_graph
from spq_runtime.utils.hooks import has_user_hooks
from spq_runtime.utils.module_copy import copy_module


def _get_method(model: nn.Module, method_name: str) -> Callable[[Tensor], Any]:
    return model if method_name == "forward" else getattr(model, method_name)


def _reject_observer_hooks(model: nn.Module, method_name: str, images: Tensor) -> None:
    """Raise if a hook returns None, since it then exists only for Python side effects, which a graph omits."""

    def call_hook(name: str, hook: Callable[..., Any], *arguments: Any) -> Any:
        if (result := hook(*arguments)) is None:
            raise UnsupportedModelError(
                f"the hook on {name or 'the model'} returns None, and a graph does not replay Python side effects; "
                "remove the hook, or call the model directly"
            )
        return result

    if any(map(has_user_hooks, model.modules())):
        model_copy = copy_module(model, keep_hooks=True)
        for name, module in model_copy.named_modules():
            for hooks in (module._forward_pre_hooks, module._forward_hooks):
                hooks.update({hook_id: partial(call_hook, name, hook) for hook_id, hook in hooks.items()})
        _get_method(model_copy, method_name)(images.clone())


def _snapshot_attributes(model: nn.Module) -> AttributeSnapshot:
    """Snapshot the modules outside the encoders, whose attributes are internal."""
    internal = {module for encoder in model.modules() if isinstance(encoder, Encoder) for module in encoder.modules()}
    return AttributeSnapshot(module for module in model.modules() if module not in internal)


class _GraphCache:
    """The graphs of one model state on one GPU. They share a memory pool, so only one may run at a time."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.model, self.device, self.snapshot = model, device, ModuleSnapshot(model)
        self.captures: dict[Hashable, tuple[Tensor, CapturedGraph]] = {}
        self.replay_finished = torch.cuda.Event()
        self.attribute_snapshot = _snapshot_attributes(model)

    def is_current(self) -> bool:
        return self.snapshot.is_current() and self.attribute_snapshot.is_current()

    def capture(self, key: Hashable, method_name: str, images: Tensor) -> None:
        earlier_capture = next((captured for _, captured in self.captures.values()), None)
        # Autocast's cached casts are freed when its block ends, so the graph must contain the casts.
        is_autocast_enabled = torch.is_autocast_enabled("cuda")
        uncached_autocast = torch.autocast("cuda", cache_enabled=False) if is_autocast_enabled else nullcontext()
        with torch.inference_mode(False), torch.no_grad(), uncached_autocast:
            _reject_observer_hooks(self.model, method_name, images)
            static_input = images.clone(memory_format=torch.contiguous_format)
            function = partial(_get_method(self.model, method_name), static_input)
            self.captures[key] = static_input, capture_graph(function, self.device, earlier_capture)
        self.attribute_snapshot = _snapshot_attributes(self.model)  # `forward` may have assigned attributes

    def replay(self, key: Hashable, images: Tensor) -> Any:
        static_input, captured = self.captures[key]
        with torch.cuda.device(self.device):
            stream = torch.cuda.current_stream()
            stream.wait_event(self.replay_finished)
            static_input.copy_(images.detach()).record_stream(stream)
            captured.graph.replay()
            outputs = tree_map_only(Tensor, Tensor.clone, captured.outputs)
            self.replay_finished.record(stream)
        return outputs


def _needs_graph(images: Tensor) -> bool:
    return images.is_cuda and images.numel() > 0


class GraphedModel:
    """The callable that `graphed` returns. The wrapped model is available as `.model`."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._lock = Lock()
        self._cache: _GraphCache | None = None

    def __call__(self, images: Tensor) -> Any:
        return self._replay("forward", images)

    def forward_features(self, images: Tensor) -> Any:
        if not hasattr(self.model, "forward_features"):
            raise UnsupportedModelError(f"{type(self.model).__name__} has no forward_features; graph its backbone")
        return self._replay("forward_features", images)

    def _replay(self, method_name: str, images: Tensor) -> Any:
        check_tensor(images)
        if self.model.training or (images.requires_grad and torch.is_grad_enabled()):
            raise UnsupportedModelError(
                "a graphed model cannot train, so call .eval() and detach the images; "
                f"got model.training={self.model.training}, images.requires_grad={images.requires_grad}"
            )
        if not _needs_graph(images):
            with torch.no_grad():
                return _get_method(self.model, method_name)(images)
        autocast_dtype = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
        normalization = (
            get_input_normalization(self.model, images, self.model.in_chans)
            if isinstance(self.model, EncoderRunner)
            else None
        )
        key = method_name, images.shape, images.dtype, images.device, autocast_dtype, normalization
        with self._lock:
            cache = self._cache
            if cache is not None and key in cache.captures:
                outputs = cache.replay(key, images)  # launch first, so that the check overlaps the GPU's work
                if cache.is_current():
                    return outputs
            if cache is None or cache.device != images.device or not cache.is_current():
                if cache is not None:
                    cache.replay_finished.synchronize()  # the old graphs' memory is about to be freed
                cache = self._cache = _GraphCache(self.model, images.device)
            cache.capture(key, method_name, images)
            return cache.replay(key, images)


def graphed(model: nn.Module) -> GraphedModel:
    """Wrap `model` in a callable that replays `model(images)` from one CUDA graph for each shape, dtype and device.

    The graphs are captured again after the model is moved or cast, or a tensor, submodule or attribute is replaced.
    CPU tensors and empty batches launch no kernels, so they are passed directly to the model.

    Args:
        model: A quantized or float model in evaluation mode.

    Returns:
        A callable that takes images [B, C, H, W] and returns copies of the model's outputs, without gradients.
        Its `forward_features` method replays `model.forward_features` in the same way.

    Raises:
        UnsupportedModelError: If `model` is not an `nn.Module`. A call raises it if the model is in training mode,
            the images require a gradient, or, on a GPU, a hook returns None.
    """
    if not isinstance(model, nn.Module):
        raise UnsupportedModelError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    return GraphedModel(model)
