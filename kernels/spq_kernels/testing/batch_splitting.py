"""Splitting of a large op call along the batch, because verification needs about 50 bytes per computed value."""

import inspect
import math
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from spq_kernels import reference
from spq_kernels.operands import Codes, Quantizer, Scale, Softmax, Weight, Windows
from spq_kernels.ops import OpCall
from spq_kernels.reference.rounding import from_channel_major, to_channel_major
from spq_kernels.runtime.launch import iter_leaves

MAX_VALUES_PER_CHUNK = 2**24
_SPLITTABLE_OPS = ("attention", "linear_activation", "linear_qkv", "linear_residual", "mlp", "norm")


def _slice_batch(value: Any, images: slice, batch_size: int, token_count: int) -> Any:
    """Slice an operand along the batch. A bare tensor is an activation; weights and norms are returned unchanged."""

    def slice_operand(part: Any) -> Any:
        return _slice_batch(part, images, batch_size, token_count)

    if isinstance(value, Tensor):
        channel_major = value.ndim == 2 and value.shape != (batch_size, token_count)
        return (
            to_channel_major(from_channel_major(value, batch_size, token_count)[images])
            if channel_major
            else value[images]
        )
    if isinstance(value, Scale):
        return value._replace(ranges=value.ranges[images]) if len(value.ranges) == batch_size else value
    fields = {
        Codes: ("values", "scale"),
        Quantizer: ("scale",),
        Softmax: ("quantizer",),
        Windows: ("padding_key", "padding_value"),
    }.get(type(value))
    if fields is not None:
        return value._replace(**{field: slice_operand(getattr(value, field)) for field in fields})
    return tuple(map(slice_operand, value)) if type(value) is tuple else value


def split_call_by_batch(call: OpCall, results: Any) -> Iterator[tuple[OpCall, Any]]:
    """Yield `call` and `results` in chunks of as many images as fit MAX_VALUES_PER_CHUNK values, at least one."""
    if call.name not in _SPLITTABLE_OPS:
        yield call, results
        return
    arguments = inspect.signature(getattr(reference, call.name)).bind(*call.arguments, **call.keywords).arguments
    batch_size, token_count, width = next(iter_leaves(call.arguments)).shape
    widths = [width, *(len(value.codes) for value in arguments.values() if isinstance(value, Weight))]
    if call.name == "attention":
        windows = arguments.get("windows")
        widths.append(
            len(arguments["softmax"].logit_scale) * (token_count if windows is None else math.prod(windows.size))
        )
    images_per_chunk = max(1, MAX_VALUES_PER_CHUNK // max(1, token_count * max(widths)))
    if batch_size <= images_per_chunk:
        yield call, results
        return
    result_token_count = next(iter_leaves(results)).shape[1]
    for images in (slice(start, start + images_per_chunk) for start in range(0, batch_size, images_per_chunk)):
        parts = [
            value if name == "rope" else _slice_batch(value, images, batch_size, token_count)
            for name, value in arguments.items()
        ]
        (_, first), *rest = zip(arguments, parts, strict=True)
        yield OpCall(call.name, (first,), dict(rest)), _slice_batch(results, images, batch_size, result_token_count)
