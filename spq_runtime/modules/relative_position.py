"""Convert timm's whole-image relative-position table to the kernels' `RelativeBias` operand."""

import torch
from torch import Tensor

from spq_kernels.operands import LOG2_E, RelativeBias
from spq_runtime.specs.architecture import RelativeBiasSpec


def build_relative_bias(table: Tensor, spec: RelativeBiasSpec) -> RelativeBias:
    """Build the operand from `table` [spec.entry_count, heads].

    The kernels look up the bias of query i and key j at index `queries[i] + keys[j]`. The class token's entries are
    repeated, so that adding any patch's term to the index selects the same value.
    """
    (height, width), center = spec.grid, spec.offset_count // 2
    patches = torch.arange(height * width, dtype=torch.int32, device=table.device)
    queries = patches // width * (2 * width - 1) + patches % width
    keys = center - queries
    if spec.class_token:
        queries = torch.cat([queries.new_full((1,), spec.offset_count), queries])
        keys = torch.cat([keys.new_full((1,), spec.offset_count + center + 1), keys])
        table = torch.cat([table[: spec.offset_count], table[spec.offset_count :].repeat_interleave(center + 1, 0)])
    return RelativeBias((table.float().T * LOG2_E).contiguous(), queries, keys)
