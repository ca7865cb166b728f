"""A model's calibration report, and the checksums and settings that identify the model."""

import operator
import zlib
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import Field
from torch import nn

from spq_runtime.config import Config
from spq_runtime.specs.architecture import Architecture
from spq_runtime.specs.stored_names import format_stored


@dataclass(frozen=True)
class CalibrationReport:
    """The type of `model.record`. Scores compare the quantized and float models on the holdout images."""

    fingerprint: str = ""  # from `compute_fingerprint`
    images: int = 0  # the number of calibration images
    held_back: int = 0  # the number of holdout images, used only for the scores below
    kl: float | None = None
    agreement: float | None = None  # top-1, in percent
    error: float | None = None
    cosine: float | None = None
    patch_cosine: float | None = None
    # (low, high) per channel, from `measure_input_range`. A file omits it if it is empty.
    input_range: Annotated[tuple[tuple[float, float], ...], Field(exclude_if=operator.not_)] = ()

    def get_scores(self) -> dict[str, float | None]:
        return {name: getattr(self, name) for name in SCORE_NAMES}


SCORE_NAMES = ("agreement", "kl", "error", "cosine", "patch_cosine")


def compute_fingerprint(model: nn.Module) -> str:
    """Return a CRC-32 of the parameters of `model` as 8 hex digits. It is unchanged by `model.half()`."""
    checksum = 0
    for _, parameter in sorted(model.named_parameters()):
        checksum = zlib.crc32(parameter.detach().half().cpu().contiguous().numpy().data, checksum)
    return f"{checksum:08x}"


def compute_signature(architecture: Architecture, config: Config, name: str | None) -> list[int]:
    """Return two CRC-32s of the settings that a state dict's tensors depend on.

    The first covers the encoder. The second covers the timm `name`, the family, the pixel gain and the head.
    """
    embedding = architecture.embedding
    if any(spec.kind == "block" and spec.rotary for spec in architecture.layers):
        embedding = replace(embedding, dynamic_size=False)  # as in the state dicts of format 3
    range_setting = config.statistic if config.statistic == "percentile" else config.chunk_count
    encoder = embedding, architecture.layers, architecture.bases, config.weight_bits, range_setting
    head = replace(architecture.head, classes=0)  # tensor shapes already check the class count
    remainder = name, architecture.family, architecture.embedding.pixel_gain, head
    return [zlib.crc32(format_stored(part).encode()) for part in (encoder, remainder)]


def get_invariant_settings(architecture: Architecture) -> dict[str, Any]:
    """Return the settings that determine a model's output and that quantization preserves, by display name."""
    head, blocks = architecture.head, [spec for spec in architecture.layers if spec.kind == "block"]
    return {
        "family": architecture.family,
        "depth": len(architecture.layers),
        "pooling": head.pool,
        "pooling of prefix tokens": head.pool_include_prefix,
        "attention pooling": head.attention_pool,
        "final norms": (head.norm, head.fc_norm),
        "features": architecture.features,
        "activation": sorted({spec.activation for spec in blocks}),
        "heads": [spec.heads for spec in blocks],
        "windows": [spec.window for spec in blocks],
        "rotary positions": [spec.rope_heads for spec in blocks],
        "norms": [{site: norm.centered for site, norm in spec.norms.items()} for spec in blocks],
    }
