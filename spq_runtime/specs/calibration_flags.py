"""Encode as integers the choices that can differ between two calibrations of one model with one `Config`.

They depend on the calibration images and on the release, so a state dict stores them after its checksums. State
dicts from before format 3 have none, which is equivalent to all zeros.
"""

from dataclasses import replace
from itertools import chain, repeat

from spq_runtime.config import Config
from spq_runtime.specs.architecture import MAX_UNROTATED_CHANNELS, Architecture
from spq_runtime.specs.formats import select_high_precision_format, select_site_format

_DITHERED, _ODD_WEIGHTS, _HIGH_PRECISION = 1, 2, 4


def encode_flags(architecture: Architecture) -> list[int]:
    """Return each stage's unrotated channels (1-based, zero-padded), then a bit mask for each site.

    The length depends only on the numbers of stages and sites.
    """
    values = []
    for basis in architecture.bases:
        channels = [channel + 1 for channel in basis.unrotated_channels]
        values += channels + [0] * (MAX_UNROTATED_CHANNELS - len(channels))
    for spec in architecture.layers:
        for site in map(spec.formats.__getitem__, spec.sites):
            values.append(
                _DITHERED * site.dithered + _ODD_WEIGHTS * site.odd_weights + _HIGH_PRECISION * (site.weight_bits == 8)
            )
    return values


def apply_flags(architecture: Architecture, config: Config, flags: list[int]) -> Architecture:
    """Return `architecture` with the choices in `flags`, a result of `encode_flags`. Missing values count as 0."""
    values, bases, layers = chain(flags, repeat(0)), [], []
    for basis in architecture.bases:
        channels = [next(values) - 1 for _ in range(MAX_UNROTATED_CHANNELS)]
        bases.append(replace(basis, unrotated_channels=tuple(channel for channel in channels if channel >= 0)))
    for spec in architecture.layers:
        formats = {}
        for name, site_flags in zip(spec.sites, values, strict=False):
            select_format = select_high_precision_format if site_flags & _HIGH_PRECISION else select_site_format
            base_format = select_format(name, name in spec.norms, config)
            formats[name] = replace(
                base_format, dithered=bool(site_flags & _DITHERED), odd_weights=bool(site_flags & _ODD_WEIGHTS)
            )
        layers.append(replace(spec, formats=formats))
    return replace(architecture, bases=tuple(bases), layers=tuple(layers))
