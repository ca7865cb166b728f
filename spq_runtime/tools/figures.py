"""Writing of matplotlib figures."""

from pathlib import Path

from matplotlib.figure import Figure

from spq_runtime.errors import ConfigError


def save_figure(figure: Figure, path: Path, title: str | None = None) -> None:
    """Write `figure` in the format of `path`'s suffix, with `title` as metadata. Raises ConfigError if that fails."""
    try:
        figure.savefig(path, metadata=None if title is None else {"Title": title})
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}; choose another path") from error
