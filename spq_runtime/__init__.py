"""Quantize a Vision Transformer and run it on fused integer kernels."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from spq_runtime.config import Config
from spq_runtime.errors import ConfigError, DataError, ModelFileError, SpqError, UnsupportedModelError
from spq_runtime.utils.import_hooks import call_after_import

if TYPE_CHECKING:
    from spq_runtime.compilation import compile
    from spq_runtime.cuda_graph import graphed
    from spq_runtime.data.preprocessing import Preprocessor
    from spq_runtime.quantization import quantize
    from spq_runtime.serialization.save_load import load, save

__version__ = "0.2.0"

__all__ = [
    "Config",
    "ConfigError",
    "DataError",
    "ModelFileError",
    "Preprocessor",
    "SpqError",
    "UnsupportedModelError",
    "compile",
    "graphed",
    "load",
    "quantize",
    "save",
]

# Imported on first use: `spq --help` must not import torch, and inference must not import calibration.
_LAZY_ATTRIBUTE_MODULES = {
    "Preprocessor": "spq_runtime.data.preprocessing",
    "compile": "spq_runtime.compilation",
    "graphed": "spq_runtime.cuda_graph",
    "load": "spq_runtime.serialization.save_load",
    "quantize": "spq_runtime.quantization",
    "save": "spq_runtime.serialization.save_load",
}

# Loading an exported program needs the `spq::` operators. The command imports them only when a subcommand runs.
if "spq_launcher" not in sys.modules:
    import spq_kernels  # noqa: F401

# `from_pretrained` loads a quantized model only if the quantizer is registered.
call_after_import("transformers.quantizers.auto", lambda: import_module("spq_runtime.serialization.pretrained"))


def __getattr__(name: str) -> Any:
    if name not in _LAZY_ATTRIBUTE_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY_ATTRIBUTE_MODULES[name]), name)
