"""Pack weight codes into bit planes, so that a file stores only `bits` bits per weight."""

import numpy as np
import torch
from torch import Tensor

from spq_kernels.operands import cdiv
from spq_runtime.specs.formats import WeightFormat


def get_packed_shapes(name: str, codes: Tensor, weight_format: WeightFormat) -> dict[str, tuple[int, ...]]:
    """Return the shape of each tensor that `pack_codes` produces for `codes`."""
    rows, columns = codes.shape
    if weight_format.bits == 8:
        return {name: (rows, columns)}
    return {name: (weight_format.bits, rows, cdiv(columns, 8)), f"{name}_lowest": (rows,)}


def pack_codes(name: str, codes: Tensor, weight_format: WeightFormat) -> dict[str, Tensor]:
    """Return the tensors that store the int8 [N, K] `codes`. 8-bit codes are stored unchanged.

    Otherwise `{name}_lowest` is each row's minimum, int8 [N], and `name` is the bit planes of the offsets from it,
    uint8 [bits, N, ceil(K / 8)]. Offsets of odd codes are halved. Raise ValueError if an offset does not fit.
    """
    if weight_format.bits == 8:
        return {name: codes.clone()}
    row_minimums = codes.amin(1)
    offsets = (codes.short() - row_minimums[:, None]).byte().numpy()
    if offsets.max() >> weight_format.odd >> weight_format.bits or (offsets & weight_format.odd).any():
        step = 1 + weight_format.odd
        raise ValueError(
            f"{name} does not fit in {weight_format.bits} bits with odd={weight_format.odd}: offsets from a row's "
            f"minimum must be in {range(0, step << weight_format.bits, step)}, got {np.unique(offsets).tolist()}"
        )
    planes = np.stack(
        [np.packbits(offsets >> weight_format.odd >> bit & 1, axis=1) for bit in range(weight_format.bits)]
    )
    return {name: torch.from_numpy(planes), f"{name}_lowest": row_minimums}


def unpack_codes(name: str, stored: dict[str, Tensor], columns: int, weight_format: WeightFormat) -> Tensor:
    """Invert `pack_codes`, and return int8 [N, columns]."""
    if weight_format.bits == 8:
        return stored[name]
    planes = enumerate(stored[name].byte().numpy())
    offsets = sum(np.unpackbits(plane, axis=1, count=columns) << bit << weight_format.odd for bit, plane in planes)
    return torch.from_numpy(offsets).char() + stored[f"{name}_lowest"].char()[:, None]
