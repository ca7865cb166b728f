"""A small set of input shapes that, between them, need every kernel that a range of shapes does."""

import math
from collections.abc import Hashable, Iterable, Iterator
from itertools import product

from spq_kernels.operands import IntPair, cdiv
from spq_kernels.plans.attention import get_token_bucket
from spq_kernels.plans.plan import next_power_of_2
from spq_runtime.specs.architecture import Architecture, EmbeddingSpec, LayerSpec, MergeSpec

_VECTOR_WIDTH = 16  # the embedding's loads depend on whether its strides are multiples of a divisor of this

ImageShape = tuple[int, int, int, int]


def _list_sides(spec: EmbeddingSpec, axis: int, max_side: int) -> list[int]:
    """Return a height (`axis` 0) or width for each patch count, with and without padding and aligned rows."""
    sides, patch = {}, spec.patch[axis]
    # The calibrated size has kernels of its own, so its side is listed only if no other is in the same class.
    for side in sorted(range(1, max_side + 1), key=lambda side: side != spec.image_size[axis]):
        length = spec.get_stem_output_shape(side, side)[1 + axis]
        if length > 0 and (spec.dynamic_padding or length % patch == 0):
            is_aligned = axis == 0 or length % math.gcd(patch, _VECTOR_WIDTH) == 0
            sides[cdiv(length, patch), length % patch == 0, is_aligned] = side
    return list(sides.values())


def _iter_layer_buckets(
    layers: list[LayerSpec], prefix_count: int, batch_size: int, grid: IntPair
) -> Iterator[Hashable]:
    """Yield the buckets of `layers`. With run-time shapes, each kernel is a function of one bucket."""
    for index, spec in enumerate(layers):
        grid = spec.get_output_grid(grid) if spec.kind == "merge" else grid
        token_count, head_count, is_padded = prefix_count + math.prod(grid), 0, False
        if spec.kind == "block":
            window = spec.window.size if spec.window else grid
            head_count = spec.heads * math.prod(map(cdiv, grid, window))
            is_padded = grid[0] % window[0] + grid[1] % window[1] > 0
        for kind, count in enumerate((1, token_count, head_count)):
            yield index, get_token_bucket(token_count), is_padded, kind, next_power_of_2(batch_size * count)


def _list_distinct_layers(architecture: Architecture) -> list[LayerSpec]:
    """Return the layers, without the blocks whose heads and windows repeat those of another in their stage."""
    layers = {}
    for index, spec in enumerate(architecture.layers):
        sizes = None if isinstance(spec, MergeSpec) else (spec.heads, spec.window and spec.window.size)
        layers[architecture.get_stage_index(index), sizes] = spec
    return list(layers.values())


def list_covering_shapes(architecture: Architecture, max_batch_size: int, max_side: int | None) -> list[ImageShape]:
    """Return input shapes [B, C, H, W]: every batch size at the calibrated size, and one shape for each other bucket.

    `max_side` limits the height and width of a model that takes any size. If it is None, no other size is included.
    """
    spec, layers = architecture.embedding, _list_distinct_layers(architecture)
    shapes = [(batch_size, spec.channels, *spec.image_size) for batch_size in range(1, max_batch_size + 1)]
    if max_side is None or not spec.dynamic_size:
        return shapes

    def select_shapes(batch_sizes: Iterable[int], sizes: Iterable[IntPair]) -> Iterator[ImageShape]:
        seen: set[Hashable] = set()
        for size, batch_size in product(sizes, batch_sizes):
            _, height, width = spec.get_stem_output_shape(*size)
            grid, is_padded = spec.get_patch_grid(height, width), height % spec.patch[0] + width % spec.patch[1] > 0
            is_aligned = width % math.gcd(spec.patch[1], _VECTOR_WIDTH) == 0
            buckets = set(_iter_layer_buckets(layers, spec.prefix_tokens, batch_size, grid))
            buckets.add((is_padded, is_aligned, next_power_of_2(batch_size * (spec.prefix_tokens + math.prod(grid)))))
            if size != spec.image_size and not buckets <= seen:
                seen |= buckets
                yield batch_size, spec.channels, *size

    # Multiplying by a power of 2 maps buckets to buckets, so sizes can be selected at the two extreme batch sizes.
    sizes = product(_list_sides(spec, 0, max_side), _list_sides(spec, 1, max_side))
    selected_sizes = dict.fromkeys(shape[2:] for shape in select_shapes((1, max_batch_size), sizes))
    batch_sizes = [min(2**power, max_batch_size) for power in range(max_batch_size.bit_length() + 1)]
    return shapes + list(select_shapes(batch_sizes, selected_sizes))
