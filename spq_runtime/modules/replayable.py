"""The marker base class for modules whose kernel launches may be recorded and replayed."""

from torch import nn


class Replayable:
    """Marks a module class whose `forward` has no side effects and does not branch on tensor values.

    Recording calls `forward` only once, on tensors with no data, so an encoder is replayed only if all of its modules
    have the marker. The marker counts only as a direct base: a subclass of a marked class may run any code.
    """


def has_replayable_type(module: nn.Module) -> bool:
    """Return whether `module` is a plain PyTorch container, or its class lists `Replayable` as a direct base."""
    return type(module) in (nn.ModuleDict, nn.ModuleList) or Replayable in type(module).__bases__
