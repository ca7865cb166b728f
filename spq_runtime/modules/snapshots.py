"""Detect that a model has changed since it was recorded."""

from collections.abc import Iterable
from itertools import chain
from operator import is_
from typing import Any

from torch import Tensor, nn


class ModuleSnapshot:
    """The identities and addresses of a module's tensors, submodules and hooks.

    The snapshot keeps the tensors alive, so a stale recording is safe to run. `is_current` runs at every forward
    call, so it uses only loops that are implemented in C.
    """

    def __init__(self, root: nn.Module) -> None:
        modules = list(root.modules())  # Do not store `root` itself: it may own the snapshot.
        member_dicts: list[Any] = [
            mapping
            for module in modules
            for mapping in (module._parameters, module._buffers, module._modules)
            if mapping
        ]
        hook_dicts: list[Any] = [
            mapping for module in modules for mapping in (module._forward_hooks, module._forward_pre_hooks)
        ]
        self._views = [mapping.values() for mapping in (*member_dicts, *filter(None, hook_dicts))]
        self._members = list(chain.from_iterable(self._views))
        self._empty_hook_dicts = [mapping for mapping in hook_dicts if not mapping]
        self._sized_collections = [*self._views, *map(vars, modules[1:])]  # a patched `forward` adds an attribute
        self._sizes = list(map(len, self._sized_collections))
        self._tensors = [*root.parameters(), *root.buffers()]
        self._addresses = list(map(Tensor.data_ptr, self._tensors))
        self._storages = [tensor.detach() for tensor in self._tensors]

    def is_current(self) -> bool:
        return (
            list(map(len, self._sized_collections)) == self._sizes
            and not any(self._empty_hook_dicts)
            and all(map(is_, chain.from_iterable(self._views), self._members))
            and list(map(Tensor.data_ptr, self._tensors)) == self._addresses
        )


class AttributeSnapshot:
    """The identities of the Python attributes of `modules`, such as a norm's `eps`. Tensors are left out."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._dicts = list(map(vars, modules))
        self._sizes = list(map(len, self._dicts))
        registries = {name for name, value in vars(nn.Module()).items() if isinstance(value, dict | set)}
        entries = [
            (attributes, name, value)
            for attributes in self._dicts
            for name, value in attributes.items()
            if name not in registries and not isinstance(value, Tensor)  # pruning assigns a tensor at every call
        ]
        self._owners, self._names, self._values = zip(*entries, strict=True)

    def is_current(self) -> bool:
        return list(map(len, self._dicts)) == self._sizes and all(
            map(is_, map(dict.get, self._owners, self._names), self._values)
        )
