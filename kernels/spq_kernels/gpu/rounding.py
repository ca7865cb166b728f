"""Quantization helpers shared by the kernels: scale evaluation, rounding, and output allocation and stores."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from spq_kernels import operands
from spq_kernels.gpu.dialects import match_layout
from spq_kernels.gpu.division import divide
from spq_kernels.gpu.packing import pack_pairs, store_packed
from spq_kernels.gpu.primitives import INTERPRETED, gather_from_table, is_present, prefetch_to_l1, store_tile
from spq_kernels.operands import PACKED_CHANNEL_MULTIPLE, PITCH_ALIGNMENT, Quantizer, get_packed_width, round_up
from spq_kernels.runtime.launch import ALIGNMENT, RuntimeInt

# Adding 1.5 * 2**23 rounds to the nearest even integer and leaves it in the low bits, without a conversion.
MAGIC = tl.constexpr(12582912.0)
MIN_SCALE_RATIO = tl.constexpr(operands.MIN_SCALE_RATIO)
GROUP_CLIP_RATIO = tl.constexpr(operands.GROUP_CLIP_RATIO)
MIN_SCALE = tl.constexpr(operands.MIN_SCALE)


@triton.jit
def evaluate_polynomial(scale: tl.tuple, ranges: tl.tensor) -> tl.tensor:
    value = tl.load(scale.coefficients + scale.degree)
    for power in tl.static_range(scale.degree):
        value = value * ranges + tl.load(scale.coefficients + (scale.degree - 1 - power))
    return tl.maximum(value, tl.load(scale.coefficients) * MIN_SCALE_RATIO)


@triton.jit
def evaluate_scale(scale: tl.tuple, rows: tl.tensor, tokens: tl.tuple) -> tl.tensor:
    """Return the scale at `rows` of a [B * T, C] activation, in the shape of `rows`, or a scalar if static.

    `tokens` is T, in a form that `divide` takes.
    """
    if scale.degree == 0:
        return tl.load(scale.coefficients)
    else:
        return evaluate_polynomial(scale, tl.load(scale.ranges + (rows if scale.per_token else divide(rows, tokens))))


@triton.jit
def prefetch_scale(scale: tl.tuple, row: tl.tensor, tokens: tl.tuple) -> None:
    """Prefetch the addresses that `evaluate_scale` reads for `row`."""
    prefetch_to_l1(scale.coefficients)
    if scale.degree > 0 and not scale.per_token:
        prefetch_to_l1(scale.ranges + divide(row, tokens))


@triton.jit
def prefetch_quantizer(quantizer: tl.tuple, row: tl.tensor, tokens: tl.tuple) -> None:
    if is_present(quantizer):
        prefetch_scale(quantizer.scale, row, tokens)
        prefetch_to_l1(quantizer.zero_point)


@triton.jit
def compute_min_scale(max_value: tl.tensor, min_value: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Return the smallest scale at which `min_value` and `max_value` both round to a BITS-bit code."""
    HALF_RANGE: tl.constexpr = 2 ** (BITS - 1)
    return tl.maximum(
        tl.maximum(max_value * (1 / (HALF_RANGE - 0.5)), min_value * (-1 / (HALF_RANGE + 0.5))), MIN_SCALE
    )


@triton.jit
def round_to_biased_codes(
    x: tl.tensor, inverse_scale: tl.tensor, zero_point: tl.tensor, BITS: tl.constexpr
) -> tl.tensor:
    """Return MAGIC + clamp(round(x * inverse_scale + zero_point)) in two FMAs. The first saturates to [0, 1]."""
    HALF_RANGE: tl.constexpr = 2 ** (BITS - 1)
    CODE_RANGE: tl.constexpr = 2.0 * HALF_RANGE - 1
    fraction = x * (inverse_scale * (1 / CODE_RANGE)) + (zero_point + HALF_RANGE) * (1 / CODE_RANGE)
    return tl.fma(tl.minimum(tl.maximum(fraction, 0.0), 1.0), CODE_RANGE, MAGIC - HALF_RANGE)


@triton.jit
def extract_low_byte(biased: tl.tensor) -> tl.tensor:
    return biased.to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def _log2(x: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        return tl.log2(x)
    else:  # one instruction with an error of 2**-22; `tl.log2` takes twenty
        return tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def _round_to_int8(x: tl.tensor) -> tl.tensor:
    """Round, saturate and pack a thread's pair of columns. ptxas compiles this to one instruction."""
    return tl.inline_asm_elementwise(
        """{ .reg .s32 a, b, pair;
        cvt.rni.s32.f32 a, $1; cvt.rni.s32.f32 b, $2; cvt.pack.sat.s8.s32.b32 pair, b, a, 0; cvt.u16.u32 $0, pair; }""",
        "=h,f,f",
        [x],
        tl.int8,
        is_pure=True,
        pack=2,
    )


@triton.jit
def _quantize_groups(x: tl.tensor, inverse_scale: tl.tensor, quantizer: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """Return biased codes [rows, groups, quantizer.group], and each group's integer scale multiplier [rows, groups]."""
    HALF_RANGE: tl.constexpr = 2 ** (quantizer.bits - 1)
    groups = tl.reshape(x * inverse_scale, [x.shape[0], x.shape[1] // quantizer.group, quantizer.group])
    multipliers = tl.minimum(
        tl.ceil(compute_min_scale(tl.max(groups, 2), tl.min(groups, 2), quantizer.bits) * GROUP_CLIP_RATIO),
        128 // HALF_RANGE,
    )
    return round_to_biased_codes(groups, 1 / multipliers[:, :, None], 0.0, quantizer.bits), multipliers


@triton.jit
def quantize_tile(x: tl.tensor, inverse_scale: tl.tensor, quantizer: tl.tuple) -> tl.tensor:
    """Quantize `x` [rows, columns] to int8 codes. `inverse_scale` is [rows, 1] or a scalar."""
    if is_present(quantizer.levels):
        curve = quantizer.levels.curve
        index = _log2(tl.maximum(x * inverse_scale + tl.load(curve + 2), MIN_SCALE)) * tl.load(curve) + tl.load(
            curve + 1
        )
        index = (index + MAGIC).to(tl.int32, bitcast=True) - 0x4B400000  # the bits of MAGIC
        return gather_from_table(quantizer.levels.table + tl.minimum(tl.maximum(index, 0), 2**quantizer.bits))
    else:
        if quantizer.group > 0:
            biased, multipliers = _quantize_groups(x, inverse_scale, quantizer)
            return tl.reshape(extract_low_byte((biased - MAGIC) * multipliers[:, :, None] + MAGIC), x.shape)
        elif quantizer.bits == 8 and not INTERPRETED:
            return _round_to_int8(x * inverse_scale + tl.load(quantizer.zero_point))
        else:
            return extract_low_byte(
                round_to_biased_codes(x, inverse_scale, tl.load(quantizer.zero_point), quantizer.bits)
            )


@triton.jit
def compute_inverse_scale(quantizer: tl.tuple, rows: tl.tensor, tokens: tl.tuple) -> tl.tensor:
    if is_present(quantizer):
        return 1 / evaluate_scale(quantizer.scale, rows, tokens)
    else:
        return 1.0


@triton.jit
def encode_tile(x: tl.tensor, inverse_scale: tl.tensor, quantizer: tl.tuple) -> tl.tuple:
    """Return the tuple of tiles that `store_encoded` takes.

    It holds `x` itself if there is no quantizer, and otherwise the codes. Packed groups add their multipliers.
    """
    if not is_present(quantizer):
        return (x,)
    elif not quantizer.packed:
        return (quantize_tile(x, match_layout(inverse_scale, x), quantizer),)
    elif quantizer.group > 0:
        biased, multipliers = _quantize_groups(x, inverse_scale, quantizer)
        return pack_pairs(tl.reshape(biased, x.shape)), extract_low_byte(multipliers + MAGIC)
    else:
        return (pack_pairs(round_to_biased_codes(x, inverse_scale, tl.load(quantizer.zero_point), quantizer.bits)),)


@triton.jit
def store_encoded(
    out: tl.tensor,
    tiles: tl.tuple,
    quantizer: tl.tuple,
    rows: tl.tuple,
    column_offset: tl.tensor,
    column_end: tl.tensor,
    WIDTH: tl.constexpr,
    VECTOR_WIDTH: tl.constexpr = 0,
) -> None:
    """Store the result of `encode_tile`. The other arguments are those of `store_tile`."""
    if out.dtype.element_ty == tl.uint8:
        store_packed(out, tiles, rows, column_offset, column_end, quantizer.group, WIDTH, VECTOR_WIDTH)
    else:
        store_tile(out, tiles[0], rows, column_offset, column_end, WIDTH, VECTOR_WIDTH)


def allocate_codes(like: Tensor, width: int, quantizer: Quantizer | None, channel_major: bool = False) -> Tensor:
    """Allocate an op's output for the B images and T tokens of `like`, on the same device.

    Returns:
        int8 [B, T, width], or [width, pitch] if `channel_major`. The dtype is fp16 if `quantizer` is None. Packed
        codes are uint8 [B, T, get_packed_width(width, quantizer.group)].

    Raises:
        ValueError: `quantizer.packed` is set, and the packed format does not support the other arguments.
    """
    batch_size, token_count = like.shape[:2]
    if quantizer is not None and quantizer.packed:
        groups = 0, PACKED_CHANNEL_MULTIPLE, 2 * PACKED_CHANNEL_MULTIPLE
        is_aligned = width % PACKED_CHANNEL_MULTIPLE == 0 and quantizer.group in groups
        if channel_major or quantizer.bits > 4 or quantizer.levels is not None or not is_aligned:
            raise ValueError(
                "packed=True requires at most 4 bits, levels=None, channel_major=False, "
                f"width % {PACKED_CHANNEL_MULTIPLE} == 0 and group in {groups}; got bits={quantizer.bits}, "
                f"levels={'None' if quantizer.levels is None else 'Levels(...)'}, channel_major={channel_major}, "
                f"width={width}, group={quantizer.group}"
            )
        return like.new_empty((batch_size, token_count, get_packed_width(width, quantizer.group)), dtype=torch.uint8)
    shape = (
        (width, round_up(batch_size * token_count, PITCH_ALIGNMENT))
        if channel_major
        else (batch_size, token_count, width)
    )
    return like.new_empty(shape, dtype=torch.float16 if quantizer is None else torch.int8)


def get_pitch(codes: Tensor) -> RuntimeInt | None:
    """Return the row stride of channel-major `codes`, or None if they are row-major."""
    return RuntimeInt(codes.shape[1], ALIGNMENT) if codes.ndim == 2 else None
