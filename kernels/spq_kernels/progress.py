"""Progress bars."""

import sys
from collections.abc import Iterable

import rich.console
import rich.progress

_CONSOLE = rich.console.Console(stderr=True)  # shared, so that nested bars stack


def track_progress[T](iterable: Iterable[T], description: str, total: int | None = None) -> Iterable[T]:
    """Yield the items of `iterable`, and show a progress bar with the remaining time if stderr is a terminal."""
    return rich.progress.track(
        iterable, description, total, console=_CONSOLE, transient=True, disable=not sys.stderr.isatty()
    )
