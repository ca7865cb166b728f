"""Record the kernel launches of a call to an encoder, and replay them until the encoder changes."""

from collections.abc import Callable
from typing import Any
from weakref import ref

from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from spq_kernels import backend
from spq_kernels.ops import is_intercepted
from spq_kernels.runtime.program_cache import ProgramCache, get_executor
from spq_runtime.modules.block_hooks import has_forward_hooks
from spq_runtime.modules.quantized_layers import ActivationQuantizer
from spq_runtime.modules.replayable import has_replayable_type
from spq_runtime.modules.snapshots import ModuleSnapshot

PROGRAM_CACHE_CAPACITY = 128  # recorded programs per encoder


def is_hooked_or_patched(module: nn.Module) -> bool:
    """Return whether `module` has forward hooks or an instance-level `forward`."""
    return has_forward_hooks(module) or "forward" in vars(module)


def _runs_user_code(module: nn.Module) -> bool:
    """Return whether `module` runs user code, which recording would call only once, on tensors with no data."""
    has_override = isinstance(module, ActivationQuantizer) and module.measure_scale_override is not None
    return not has_replayable_type(module) or is_hooked_or_patched(module) or has_override


class ReplayCache:
    """An encoder's recorded programs, stored as `encoder.replay_cache`. Deep-copying or pickling it yields None."""

    def __init__(self, encoder: nn.Module) -> None:
        self.snapshot, self.programs = ModuleSnapshot(encoder), ProgramCache(PROGRAM_CACHE_CAPACITY)
        self.is_replayable = not any(map(_runs_user_code, encoder.modules()))
        self.owner = owner = ref(encoder)  # Avoid a cycle, so that deleting a model frees its memory at once.
        self.call = lambda function, *arguments: function(owner(), *arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def run_with_replay(function: Callable[..., Any], encoder: Any, images: Tensor, *arguments: Any) -> Any:
    """Return `function(encoder, images, *arguments)`, replaying its recorded launches where possible.

    `function` must read no tensors other than the encoder's and its arguments. It is called directly under
    op interception or global hooks, on the reference backend, and if a submodule runs user code.
    """
    device = images.device
    has_global_hooks = torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks
    if has_global_hooks or is_intercepted() or backend(device) == "reference":
        return function(encoder, images, *arguments)
    cache = encoder.replay_cache
    if cache is not None and cache.owner() is not encoder:  # a shallow copy, as DataParallel makes
        cache = None
    if cache is not None and cache.is_replayable and not get_executor(device).is_capturing():
        # Launch before validating the snapshot, so that the check overlaps with GPU execution.
        outputs = cache.programs.run_if_cached(cache.call, device, function, images, *arguments)
        if outputs is not None and cache.snapshot.is_current():
            return outputs
    if cache is None or not cache.snapshot.is_current():
        cache = encoder.replay_cache = ReplayCache(encoder)
    if not cache.is_replayable:
        return function(encoder, images, *arguments)
    return cache.programs(cache.call, device, function, images, *arguments)
