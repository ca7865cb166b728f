"""The quantization settings."""

from dataclasses import dataclass
from typing import Literal, get_args

from spq_runtime.errors import ConfigError

Scales = Literal["predicted", "static", "minmax", "percentile", "token"]
Method = Literal["fast", "brecq", "qdrop", "adalog", "is-vit"]
Statistic = Literal["chunked", "minmax", "percentile"]
PredictorFit = Literal["validated", "paper"]

_RANGES = {
    "weight_bits": (2, 8),
    "activation_bits": (2, 8),
    "attention_bits": (2, 8),
    "iterations": (0, 10**7),
    "degree": (0, 3),
    "chunks": (1, 1024),
    "seed": (0, 2**32 - 1),
    "images": (2, 10**6),
}


@dataclass(frozen=True)
class Config:
    """Settings for `quantize`. docs/interface.md describes each field and its range.

    Raises:
        ConfigError: A field has the wrong type or a value outside its range.
    """

    weight_bits: int = 8
    activation_bits: int = 8
    attention_bits: int = 8  # q, k, v and the softmax output
    scales: Scales = "predicted"
    method: Method = "fast"
    iterations: int | None = None  # gradient steps per block; None is the method's default
    degree: int = 2
    chunks: int = 14
    seed: int = 0
    images: int | None = None  # the maximum number of calibration images; None is the schedule's default
    schedule: Literal["short", "paper"] = "short"
    high_precision: float = 0.0  # the fraction of the linear layers' multiply-adds that stays at W8A8
    statistic: Statistic = "chunked"  # of the patch embedding, from which scales are predicted
    predictor_fit: PredictorFit = "validated"

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            if name in ("iterations", "images") and value is None:
                continue
            if type(value) is not int or not low <= value <= high:
                raise ConfigError(f"{name} must be an integer from {low} to {high}, not {value!r}")
        if type(self.high_precision) not in (int, float) or not 0 <= self.high_precision <= 1:
            raise ConfigError(f"high_precision must be a fraction from 0 to 1, not {self.high_precision!r}")
        for name in ("scales", "method", "schedule", "statistic", "predictor_fit"):
            choices, value = get_args(Config.__annotations__[name]), getattr(self, name)
            if value not in choices:
                raise ConfigError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
        if self.predictor_fit == "paper" and self.method == "fast":
            raise ConfigError(
                "predictor_fit='paper' trains the polynomials by block reconstruction, which method='fast' lacks; "
                "choose brecq, qdrop, adalog or is-vit"
            )

    @property
    def image_count(self) -> int:
        return self.images or (1024 if self.schedule == "paper" else 256)

    @property
    def chunk_count(self) -> int:
        """The number of chunks in the robust range. The other statistics cover the whole image."""
        return self.chunks if self.statistic == "chunked" else 1

    @property
    def measures_scales(self) -> bool:
        """Whether every site computes its scale by a reduction at run time."""
        return self.scales in ("minmax", "percentile")

    @property
    def mixes_precision(self) -> bool:
        return self.high_precision > 0 and min(self.weight_bits, self.activation_bits) < 8

    @property
    def scale_degree(self) -> int:
        return self.degree if self.scales in ("predicted", "token") else 0

    def describe_scales(self) -> str:
        """Return the scale mode, followed by each of the predictor's settings that is not the default."""
        templates = {"degree": "degree {}", "chunks": "chunks {}", "statistic": "from {}", "predictor_fit": "{} fit"}
        changed = (name for name in templates if getattr(self, name) != getattr(Config, name))
        return ", ".join([self.scales, *(templates[name].format(getattr(self, name)) for name in changed)])

    def describe(self) -> str:
        mixed = f" with up to {100 * self.high_precision:.3g}% at W8A8" if self.mixes_precision else ""
        return (
            f"W{self.weight_bits}A{self.activation_bits}{mixed}, {self.attention_bits}-bit attention, "
            f"fp16 patch embedding and head, {self.method}, {self.scales} scales"
        )
