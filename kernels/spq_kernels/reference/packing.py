"""Packing of codes of at most four bits, two per byte. `operands.get_packed_width` describes a packed row."""

import torch
import torch.nn.functional as F
from torch import Tensor

from spq_kernels.operands import Codes, Weight, get_packed_width


def _pack_nibbles(codes: Tensor) -> Tensor:
    return (codes[..., 0::2] & 15 | codes[..., 1::2] << 4).view(torch.uint8)


def _unpack_nibbles(pairs: Tensor) -> Tensor:
    signed = pairs.view(torch.int8)
    return torch.stack([signed << 4 >> 4, signed >> 4], -1).flatten(-2)


def pack_rows(codes: Tensor, multipliers: Tensor | None = None) -> Tensor:
    """Pack int8 `codes` [..., C] in -8..7, and any group `multipliers` [..., C / group], into uint8 rows."""
    if multipliers is None:
        return _pack_nibbles(codes)
    rows, channel_count = torch.cat([_pack_nibbles(codes), multipliers.to(torch.uint8)], -1), codes.shape[-1]
    return F.pad(rows, (0, get_packed_width(channel_count, channel_count // multipliers.shape[-1]) - rows.shape[-1]))


def unpack_rows(rows: Tensor, channel_count: int, group: int) -> Tensor:
    """Unpack uint8 `rows` to int8 [..., channel_count]. Unless `group` is 0, multiply each group by its multiplier."""
    codes = _unpack_nibbles(rows[..., : channel_count // 2])
    if not group:
        return codes
    return codes * rows[..., channel_count // 2 :][..., : channel_count // group].to(torch.int8).repeat_interleave(
        group, -1
    )


def pack_weight(weight: Weight) -> Weight:
    """Pack a weight's codes two per byte, for use with packed activations.

    Args:
        weight: A weight with int8 codes [N, K], where K is even. Each row needs max - min < 16, but may have any
            offset, since it has absorbed its zero point.

    Returns:
        The weight with uint8 codes [N, K / 2], and each row's int32 offset [N].

    Raises:
        ValueError: If a row spans more than four bits.
    """
    offset = weight.codes.amin(1).int() + 8
    codes = weight.codes - offset[:, None]
    if not codes.is_meta and codes.max() > 7:
        row = int(codes.amax(1).argmax())
        raise ValueError(
            f"row {row} of weight.codes spans more than four bits: max - min must be at most 15, "
            f"got {int(codes[row].max()) + 8}"
        )
    return weight._replace(codes=_pack_nibbles(codes.to(torch.int8)), offset=offset)


def unpack_weight(weight: Weight) -> Weight:
    """Undo `pack_weight`. An unpacked weight is returned unchanged."""
    if weight.offset is None:
        return weight
    return weight._replace(codes=(_unpack_nibbles(weight.codes) + weight.offset[:, None]).to(torch.int8), offset=None)


def unpack_operands(x: Codes, weight: Weight) -> tuple[Tensor, Tensor]:
    """Return the int8 codes of x [B, T, K] and of `weight` [N, K], unpacking them if necessary."""
    codes = unpack_weight(weight).codes
    return unpack_rows(x.values, codes.shape[1], x.group) if x.packed else x.values, codes
