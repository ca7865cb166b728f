"""The operand types of the ops.

Activations have shape [B, T, C], for B images, T tokens and C channels. A linear layer has K inputs and N outputs.
Every tensor must be contiguous unless an op says otherwise.
"""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

MIN_SCALE_RATIO = 1 / 16  # a scale is at least this fraction of its constant coefficient
MIN_SCALE = 1e-12  # prevents division by zero for an all-zero row
GROUP_CLIP_RATIO = 0.9  # fraction of a group's range that its scale must cover
HADAMARD_BLOCK_SIZE = 64  # channels per Hadamard block
MASKED_LOGIT = -100.0  # Swin's logit bias between tokens in different regions of a shifted window
LOG2_E = math.log2(math.e)
EXTREMA_WIDTH = 192  # embedding channels reduced into one (max, -min) pair
FP16_MAX = 65504.0
MAX_EMBEDDED_VALUE = 32768.0  # half of fp16's range; the blocks add to the residual in the other half
MAX_HEAD_DIM = 256  # the attention kernels require |q . k| <= 2**22
MAX_KEY_COUNT = 2**16  # attention's int32 accumulator holds this many products of a uint8 weight and an int8 value
HEAD_NORM_DIMS = (16, 32, 64, 96, 128)  # head dimensions for which a matmul tile can hold complete heads
PACKED_CHANNEL_MULTIPLE = 32  # packed rows and groups must be multiples of one 16-byte load
DITHER_PERIOD, DITHER_STRIDE = 8, 3  # key i uses threshold 3i mod 8 of 8 evenly spaced rounding thresholds
PITCH_ALIGNMENT = 256  # rows of channel-major codes are padded to a multiple of this

ActivationName = Literal["gelu", "gelu_tanh", "quick_gelu", "silu"]
IntPair = tuple[int, int]  # (height, width) for a size or an offset


class Scale(NamedTuple):
    """A quantization scale, evaluated as a polynomial in `ranges`.

    A static scale has one coefficient and ignores `ranges`. A measured scale has the coefficients (0, 1), and its
    values in `ranges`. The result is at least MIN_SCALE_RATIO times the constant coefficient.

    Attributes:
        coefficients: fp32 [degree + 1], with the constant term first.
        ranges: fp32 [B, 1] for one scale per image, or [B, T] for one per token.
    """

    coefficients: Tensor
    ranges: Tensor


class Codes(NamedTuple):
    """Quantized activations, which represent (values - zero point) * scale.

    The zero point is not stored here: `Weight.correction` removes it from a matmul's result.

    Attributes:
        values: int8 [B, T, C]. Channel-major codes are int8 [C, pitch], with image b in columns b * T to
            (b + 1) * T and the pitch rounded up to PITCH_ALIGNMENT. Packed codes are uint8
            [B, T, get_packed_width(C, group)].
        scale: The scale of `values`.
        group: Channels per group of packed codes, or 0 if the codes are unpacked or ungrouped.
    """

    values: Tensor
    scale: Scale
    group: int = 0

    @property
    def packed(self) -> bool:
        return self.values.dtype == torch.uint8


class Levels(NamedTuple):
    """A logarithmic quantizer, whose code is table[round(slope * log2(x / scale + offset) + intercept)].

    Attributes:
        curve: fp32 [3], holding slope, intercept and offset.
        table: int8 [2**bits + 1], holding levels from 0 to 255, minus 128. The index is clamped to the table.
    """

    curve: Tensor
    table: Tensor


class Quantizer(NamedTuple):
    """The parameters that convert floats to codes. By default, a code is clamp(round(x / scale) + zero_point).

    Attributes:
        scale: The quantization scale.
        zero_point: fp32 [1], holding an integer. It must be 0 with `per_token` or `group`, and -128 with `levels`.
        bits: The width of a signed code, at most 8.
        per_token: Replace `scale.ranges` with each token's `reference.rounding.compute_min_scale`. Only the output
            of a norm supports this, and the op returns those values as its extents.
        group: The number of channels, a power of two, that share an integer multiplier of the scale; 0 for no
            groups. Unpacked codes are stored with the multiplier applied.
        levels: The lookup table for logarithmic quantization, or None for uniform quantization.
        packed: Store two codes per byte, for a matmul with a packed weight. Requires `bits` <= 4 and no `levels`.
    """

    scale: Scale
    zero_point: Tensor
    bits: int = 8
    per_token: bool = False
    group: int = 0
    levels: Levels | None = None
    packed: bool = False

    @property
    def bounds(self) -> IntPair:
        """The minimum and maximum code."""
        half_range = 128 if self.levels is not None else 2 ** (self.bits - 1)
        return -half_range, half_range - 1

    def codes(self, values: Tensor, extents: Tensor | None = None) -> Codes:
        """Return the `values` that an op wrote with this quantizer as `Codes`, with any per-token `extents` [B, T]."""
        scale = self.scale if extents is None else Scale(self.scale.coefficients, extents)
        return Codes(values, scale, self.group if self.packed else 0)


class Weight(NamedTuple):
    """The quantized weight and bias of a linear layer. `pack_weight` converts it to the packed 4-bit format.

    Attributes:
        codes: int8 [N, K], or uint8 [N, K / 2] if packed.
        scale: fp32 [N], one scale per output channel.
        bias: fp32 [N].
        correction: int32 [N], equal to -(the input's zero point) * codes.sum(1). It is added to the integer result.
        offset: int32 [N], the value subtracted from each row of `codes` for packing; None if `codes` is unpacked.
    """

    codes: Tensor
    scale: Tensor
    bias: Tensor
    correction: Tensor
    offset: Tensor | None = None


class Norm(NamedTuple):
    """The parameters of a LayerNorm or an RMSNorm over the channels.

    Attributes:
        gain: The weight, [C].
        shift: The bias, [C], or None.
        eps: The constant added to the variance.
        centered: True for LayerNorm, False for RMSNorm.
        padding: The number of all-zero padding channels, which are excluded from the mean and variance.
    """

    gain: Tensor
    shift: Tensor | None
    eps: float
    centered: bool = True
    padding: int = 0


class HeadNorm(NamedTuple):
    """An RMSNorm of each head of q and k. For LayerNorm, center the rows of the qkv weight within each head.

    Attributes:
        gain: fp32 [2, C], for q and then k.
        shift: fp32 [2, C], for q and then k.
        eps: The constant added to the mean square.
        width: The head dimension, one of HEAD_NORM_DIMS.
    """

    gain: Tensor
    shift: Tensor
    eps: float
    width: int


class Pixels(NamedTuple):
    """Input normalization, pixel * gain + shift.

    Attributes:
        gains: One factor per image channel.
        shifts: One offset per image channel.
    """

    gains: tuple[float, ...]
    shifts: tuple[float, ...]


class Activation(NamedTuple):
    """An activation function followed by a per-channel affine transform: function(x) * gain + shift.

    Attributes:
        function: "gelu", "gelu_tanh", "quick_gelu" or "silu".
        gain: fp32 [N].
        shift: fp32 [N].
        gated: The matmul has 2N columns, and function(even columns) * odd columns replaces function(x).
        mixed: Finish with an orthonormal Hadamard transform of each block of HADAMARD_BLOCK_SIZE channels.
    """

    function: ActivationName
    gain: Tensor
    shift: Tensor
    gated: bool = False
    mixed: bool = False


class RelativeBias(NamedTuple):
    """A relative position bias, which adds table[head, queries[i] + keys[j]] to logit (i, j).

    Unlike a dense bias, the table stays in the L1 cache at any sequence length.

    Attributes:
        table: fp32 [heads, entries], in base 2 (the bias times LOG2_E).
        queries: int32 [T]. Every sum queries[i] + keys[j] must be a valid index into a row of `table`.
        keys: int32 [T].
    """

    table: Tensor
    queries: Tensor
    keys: Tensor


class Softmax(NamedTuple):
    """The parameters of attention's softmax and of the quantization of its weights.

    Attributes:
        logit_scale: fp32 [heads], the factor applied to q @ k.T. Its length sets the number of heads.
        quantizer: The quantizer of the attention weights. Its zero point must be its minimum code.
        relative: If True, quantize exp(logit - row maximum) and divide by the integer row sum. If False, quantize
            the normalized probabilities.
        bias: A relative position bias, or None. It must be None with `Windows`, which have their own bias.
        dithered: Vary the rounding threshold by key, and divide by the row sum before rounding. Requires `relative`
            and a uniform quantizer.
    """

    logit_scale: Tensor
    quantizer: Quantizer
    relative: bool = True
    bias: RelativeBias | None = None
    dithered: bool = False


class Windows(NamedTuple):
    """Swin's partition of a token grid: roll by -shift, pad to complete windows, and attend within each window.

    Attributes:
        grid: The height and width of the token grid, whose product is T.
        size: The height and width of a window, whose product is its area.
        shift: The vertical and horizontal cyclic shift.
        bias: The position bias, fp16 [heads, area, area rounded up to a multiple of 32].
        padding_key: int8 [B, 1, C], the key codes of padding tokens. Required if `size` does not divide `grid`.
        padding_value: int8 [B, 1, C], the value codes of padding tokens. Required with `padding_key`.
    """

    grid: IntPair
    size: IntPair
    shift: IntPair
    bias: Tensor
    padding_key: Tensor | None = None
    padding_value: Tensor | None = None


def get_packed_width(channel_count: int, group: int) -> int:
    """Return the number of bytes in a row of packed codes.

    Channel 2i is the low nibble of byte i. If `group` is not 0, one multiplier byte per group follows the codes, and
    the multipliers are padded to a multiple of 16 bytes.
    """
    return channel_count // 2 + ((channel_count // group + 15) // 16 * 16 if group else 0)


def cdiv(size: int, divisor: int) -> int:
    return (size + divisor - 1) // divisor


def round_up(size: int, divisor: int) -> int:
    return cdiv(size, divisor) * divisor
