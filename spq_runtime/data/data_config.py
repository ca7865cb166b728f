"""Validate the preprocessing settings of a timm `pretrained_cfg`."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypedDict

from pydantic import Field, FiniteFloat, TypeAdapter, ValidationError

from spq_runtime.errors import DataError

_PositiveFloat = Annotated[FiniteFloat, Field(gt=0)]


class _DataConfig(TypedDict, total=False):
    mean: Sequence[FiniteFloat]
    std: Sequence[_PositiveFloat]
    crop_pct: _PositiveFloat
    crop_mode: Literal["center", "squash", "border"]
    interpolation: Literal["nearest", "bilinear", "bicubic", "box", "hamming", "lanczos"]


_DATA_CONFIG_ADAPTER = TypeAdapter(_DataConfig)


def check_data_config(config: dict[str, Any]) -> None:
    """Raise DataError if `config` has a preprocessing value that timm's transform would fail on or ignore."""
    try:
        _DATA_CONFIG_ADAPTER.validate_python({k: v for k, v in config.items() if v not in (None, "")}, strict=True)
    except ValidationError as error:
        name, reason = str(error.errors()[0]["loc"][0]), error.errors()[0]["msg"]
        raise DataError(
            f"the model's preprocessing has {name}={config[name]!r}: {reason}; set it in model.pretrained_cfg, "
            "or with --model-kwargs pretrained_cfg_overlay"
        ) from error
