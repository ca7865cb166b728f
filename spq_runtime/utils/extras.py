"""Optional dependencies. Quantizing, loading and running a model need none of them."""

from importlib.util import find_spec

from spq_runtime.errors import ConfigError

_EXTRAS = {
    "plot": ("matplotlib", "matplotlib"),
    "transformers": ("transformers", "transformers"),
}  # the import name and distribution name of each extra


def require_extra(extra: str, needed_by: str) -> None:
    """Raise ConfigError, naming `needed_by`, unless `extra` from pyproject.toml is installed. It imports nothing."""
    module, package = _EXTRAS[extra]
    if find_spec(module) is None:
        raise ConfigError(f"{needed_by} needs the `{extra}` extra, which is not installed; run `pip install {package}`")
