"""Thread-local suppression of warnings.

`warnings.catch_warnings` swaps the process's filter list, so overlapping uses in two threads can leave an "ignore"
filter behind. The one filter installed here matches only in a thread that is inside `ignore_warnings`.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_IGNORING = ContextVar("ignoring_warnings", default=False)


class _ContextualCategory(type):
    def __subclasscheck__(cls, subclass: type) -> bool:
        return _IGNORING.get()


class _IgnoredInContext(Warning, metaclass=_ContextualCategory):
    """A filter category that matches every warning inside `ignore_warnings`, and none outside it."""


@contextmanager
def ignore_warnings() -> Iterator[None]:
    """Ignore the warnings that the current thread issues in this context."""
    if not warnings.filters or warnings.filters[0][2] is not _IgnoredInContext:
        warnings.simplefilter("ignore", _IgnoredInContext)  # moves the filter to the front, without duplicating it
    token = _IGNORING.set(True)
    try:
        yield
    finally:
        _IGNORING.reset(token)
