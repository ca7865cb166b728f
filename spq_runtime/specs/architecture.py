"""Dataclasses that describe a model's structure. Families create them; calibration, inference and saving read them.

A loaded file must satisfy the annotated bounds and `Architecture.check`. Every class and field needs an entry in
`stored_names.py`.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, TypeAdapter, ValidationError
from torch import Tensor

from spq_kernels.operands import HADAMARD_BLOCK_SIZE, HEAD_NORM_DIMS, ActivationName, IntPair, cdiv
from spq_runtime.specs.stems import StemUnitSpec, compute_stem_shape

Width = Annotated[int, Field(ge=1, le=2**15)]
SmallInt = Annotated[int, Field(ge=0, le=256)]
SideLength = Annotated[int, Field(ge=1, le=2**13)]
_OMIT_NONE = Field(exclude_if=lambda value: value is None)  # from a file's JSON

HEAD_ALIGNMENT = 16  # a head's width is zero-padded to a multiple of this
MAX_UNROTATED_CHANNELS = 8  # residual channels that a stage's rotation may skip
NORM_SITES = ("attn_in", "mlp_in", "merge_in")  # each quantizes the normalized residual
INNER_SITES = ("attn_out", "hidden")  # these follow a norm only in some models
QKV_SITES = ("q", "k", "v")


@dataclass(frozen=True)
class QuantizerSpec:
    """The quantization format of one activation."""

    bits: Annotated[int, Field(ge=2, le=8)] = 8
    degree: Annotated[int, Field(ge=0, le=3)] = 0  # of the polynomial that predicts the scale
    kind: Literal["uniform", "token", "grouped", "log"] = "uniform"
    hadamard: bool = False  # hidden layer only: a Hadamard transform precedes the quantizer
    relative: bool = False  # softmax only: quantized relative to the row's maximum instead of its sum
    dithered: bool = False  # softmax only: see `Softmax.dithered`
    weight_bits: Annotated[int, Field(ge=2, le=8)] | None = None  # overrides `Config` for the consuming linear layer
    odd_weights: bool = False  # the consuming layer's weight codes are odd, and so symmetric about zero


@dataclass(frozen=True)
class NormSpec:
    """A LayerNorm if `centered`, otherwise an RMSNorm."""

    eps: Annotated[float, Field(ge=0, le=1)]
    centered: bool
    padding: Annotated[int, Field(ge=0)] = 0  # zero channels added for alignment


class LinearShape(NamedTuple):
    site: str  # the site that quantizes the layer's input
    out_features: int
    in_features: int


@dataclass(frozen=True)
class WindowSpec:
    """The (height, width) size and cyclic shift of Swin's attention windows, in tokens."""

    size: tuple[Annotated[int, Field(ge=1, le=48)], Annotated[int, Field(ge=1, le=48)]]
    shift: tuple[SmallInt, SmallInt]


@dataclass(frozen=True)
class RelativeBiasSpec:
    """An attention bias table with one entry per offset between two patches.

    A class token adds three entries: as the query, as the key, and as both.
    """

    grid: tuple[SideLength, SideLength]
    class_token: bool

    @property
    def offset_count(self) -> int:
        return math.prod(2 * side - 1 for side in self.grid)

    @property
    def entry_count(self) -> int:
        return self.offset_count + 3 * self.class_token


@dataclass(frozen=True)
class RotarySpec:
    """The patch coordinates of rotary positions. Index i along an axis has the coordinate (i + offset) / n - origin.

    n is 1, that axis's patch count, or the smaller or larger patch count of the two axes.
    """

    grid: tuple[SideLength, SideLength]  # of the block's stored table
    normalization: Literal["none", "separate", "min", "max"] = "none"  # selects n
    offset: float = 0.0
    origin: float = 0.0


@dataclass(frozen=True)
class BlockSpec:
    """A transformer block. `norms` and `formats` are keyed by site name."""

    width: Width
    heads: Annotated[int, Field(ge=1, le=256)]
    head_width: Annotated[int, Field(ge=1, le=256, multiple_of=HEAD_ALIGNMENT)]
    hidden_features: Annotated[int, Field(ge=1, le=2**16, multiple_of=HADAMARD_BLOCK_SIZE)]  # zero-padded
    norms: dict[str, NormSpec]
    activation: ActivationName
    gated: bool = False
    rope_heads: SmallInt = 0  # 0 without rotary positions, 1 when heads share them
    window: WindowSpec | None = None
    formats: dict[str, QuantizerSpec] = field(default_factory=dict)
    kind: Literal["block"] = "block"
    head_norm_eps: Annotated[float, Field(ge=0, le=1)] | None = None  # for the RMSNorms of q and k, if any
    relative_bias: RelativeBiasSpec | None = None
    rotary: Annotated[RotarySpec | None, _OMIT_NONE] = None  # with rotary positions at any image size

    @property
    def out_width(self) -> int:
        return self.width

    @property
    def sites(self) -> dict[str, int]:
        """The channel count of each quantized activation, in execution order."""
        inner = self.heads * self.head_width
        attention = {"q": inner, "k": inner, "v": inner, "softmax": 1, "attn_out": inner}
        return {"attn_in": self.width, **attention, "mlp_in": self.width, "hidden": self.hidden_features}

    @property
    def linears(self) -> dict[str, LinearShape]:
        inner = self.heads * self.head_width
        return {
            "qkv": LinearShape("attn_in", 3 * inner, self.width),
            "proj": LinearShape("attn_out", self.width, inner),
            "fc1": LinearShape("mlp_in", self.hidden_features * (1 + self.gated), self.width),
            "fc2": LinearShape("hidden", self.width, self.hidden_features),
        }

    def get_group_size(self, site: str) -> int:
        """Return the number of channels that share a scale if `site` is grouped."""
        return HADAMARD_BLOCK_SIZE if site == "hidden" else math.gcd(self.head_width, HADAMARD_BLOCK_SIZE)


@dataclass(frozen=True)
class MergeSpec:
    """Swin's patch merging, which concatenates 2x2 tokens and projects them to `out_width`."""

    width: Width
    out_width: Width
    norms: dict[str, NormSpec]
    formats: dict[str, QuantizerSpec] = field(default_factory=dict)
    kind: Literal["merge"] = "merge"

    @property
    def sites(self) -> dict[str, int]:
        return {"merge_in": 4 * self.width}

    @property
    def linears(self) -> dict[str, LinearShape]:
        return {"reduction": LinearShape("merge_in", self.out_width, 4 * self.width)}

    @staticmethod
    def get_output_grid(grid: IntPair) -> IntPair:
        return cdiv(grid[0], 2), cdiv(grid[1], 2)


LayerSpec = Annotated[BlockSpec | MergeSpec, Field(discriminator="kind")]


@dataclass(frozen=True)
class EmbeddingSpec:
    """The patch embedding. Sizes are (height, width)."""

    image_size: tuple[SideLength, SideLength]
    patch: tuple[SideLength, SideLength]
    channels: Annotated[int, Field(ge=1, le=1024)]
    width: Width
    prefix_tokens: Annotated[int, Field(ge=0, le=2**16)] = 0
    positions: bool = False  # has a position embedding
    dynamic_size: bool = False  # accepts sizes other than `image_size`
    dynamic_padding: bool = False  # accepts sizes that are not multiples of `patch`
    norm: NormSpec | None = None  # applied to the residual, after the position embedding
    pixel_gain: Annotated[float, Field(ge=2**-128, le=2**127)] = 1.0  # scales pixels into fp16's range
    stem: Annotated[tuple[StemUnitSpec, ...], Field(max_length=256)] = ()  # precedes a hybrid's patch projection
    # The grid of the stored position embedding, if it is not `grid`.
    position_grid: Annotated[tuple[SideLength, SideLength] | None, _OMIT_NONE] = None
    antialias: Annotated[bool, Field(exclude_if=bool)] = True  # in the bicubic resampling of the position embedding

    def get_stem_output_shape(self, height: int, width: int) -> tuple[int, int, int]:
        """Return the (channels, height, width) of the stem's output, or of the image if there is no stem."""
        return compute_stem_shape(self.stem, (self.channels, height, width))

    @property
    def patch_features(self) -> int:
        """The number of values in a patch, which is K of the projection's matmul."""
        return self.get_stem_output_shape(*self.image_size)[0] * math.prod(self.patch)

    @property
    def grid(self) -> IntPair:
        """The patch grid at `image_size`."""
        _, height, width = self.get_stem_output_shape(*self.image_size)
        return height // self.patch[0], width // self.patch[1]

    @property
    def reduction(self) -> int:
        """The stride between tokens in pixels, as in timm's `feature_info`."""
        sides = zip(self.image_size, self.get_stem_output_shape(*self.image_size)[1:], self.patch, strict=True)
        return max(image // features * patch for image, features, patch in sides)

    def get_image_grid(self, height: int, width: int) -> IntPair:
        """Return the patch grid of an image of `height` by `width` pixels."""
        return self.get_patch_grid(*self.get_stem_output_shape(height, width)[1:])

    def get_patch_grid(self, height: int, width: int) -> IntPair:
        """Return the patch grid of a stem output of `height` by `width`."""
        if self.dynamic_padding:
            return cdiv(height, self.patch[0]), cdiv(width, self.patch[1])
        return height // self.patch[0], width // self.patch[1]

    @property
    def token_count(self) -> int:
        return self.prefix_tokens + math.prod(self.get_image_grid(*self.image_size))


@dataclass(frozen=True)
class ResidualBasis:
    """The basis in which a stage stores its residual: `original @ rotation * gain`."""

    rotated: bool = False
    gain: Annotated[float, Field(ge=2**-15, le=1)] = 1.0
    unrotated_channels: Annotated[
        tuple[Annotated[int, Field(ge=0)], ...], Field(max_length=MAX_UNROTATED_CHANNELS)
    ] = ()


@dataclass(frozen=True)
class AttentionPoolSpec:
    heads: Annotated[int, Field(ge=1, le=256)]
    hidden_features: Width
    activation: ActivationName
    norm: NormSpec


@dataclass(frozen=True)
class HeadSpec:
    """The modules after the last block, which remain timm's floating-point modules."""

    pool: Literal["", "token", "avg", "max", "avgmax", "catavgmax", "map", "prr"] = ""
    classes: Annotated[int, Field(ge=0, le=2**22)] = 0
    norm: NormSpec | None = None
    fc_norm: NormSpec | None = None
    pool_include_prefix: bool = False
    class_token: bool = False
    attention_pool: AttentionPoolSpec | None = None


@dataclass(frozen=True)
class FeatureSpec:
    """A `features_only` model, which returns the feature maps of the stages or blocks in `indices`."""

    indices: tuple[SmallInt, ...]
    norm: bool
    layout: Literal["NCHW", "NHWC", "NLC"]

    def to_tokens(self, features: Tensor) -> Tensor:
        """Reshape a feature map in `layout` to [B, patches, C]."""
        return features.flatten(2).mT if self.layout == "NCHW" else features.flatten(1, -2)


@dataclass(frozen=True)
class Architecture:
    """The structure of a whole model, without its weights."""

    family: str
    embedding: EmbeddingSpec
    layers: Annotated[tuple[LayerSpec, ...], Field(min_length=1, max_length=256)]
    head: HeadSpec
    bases: tuple[ResidualBasis, ...] = ()  # one per stage; each patch merging starts a stage
    features: FeatureSpec | None = None
    library_head: Annotated[HeadSpec | None, _OMIT_NONE] = None  # kept by the other library's model that holds this one

    @property
    def stage_widths(self) -> list[int]:
        return [self.embedding.width] + [spec.out_width for spec in self.layers if spec.kind == "merge"]

    def get_stage_index(self, layer: int) -> int:
        """Return the stage that the output of `layers[layer]` belongs to."""
        return sum(spec.kind == "merge" for spec in self.layers[: layer + 1])

    def count_multiply_adds(self) -> dict[tuple[int, str], int]:
        """Return the multiply-adds of each linear layer for one image of `image_size`, by (layer index, name)."""
        counts: dict[tuple[int, str], int] = {}
        grid = self.embedding.get_image_grid(*self.embedding.image_size)
        for index, spec in enumerate(self.layers):
            grid = spec.get_output_grid(grid) if spec.kind == "merge" else grid
            tokens = self.embedding.prefix_tokens + math.prod(grid)
            counts |= {
                (index, name): tokens * shape.out_features * shape.in_features for name, shape in spec.linears.items()
            }
        return counts

    def check(self) -> None:
        """Raise ValueError if a field is out of bounds or inconsistent with another. The kernels do not check again."""
        _ARCHITECTURE_ADAPTER.validate_python(asdict(self))  # the annotated bounds
        self._check_embedding()
        self._check_stages()
        width = self.embedding.width
        for index, spec in enumerate(self.layers):
            name = f"layers[{index}]"
            _require(spec.width == width, f"{name}.width", f"its input's width, {width}", spec.width)
            width = spec.out_width
            _check_sites(spec, name)
            if spec.kind == "merge" or spec.window is not None:
                prefix_tokens = self.embedding.prefix_tokens
                _require(prefix_tokens == 0, "embedding.prefix_tokens", "0 with windows or merging", prefix_tokens)
            if spec.kind == "block":
                self._check_attention(spec, name)
        # Loading allocates the rotations and the dense window biases, however small the file is.
        windows = [(spec.heads, spec.window.size) for spec in self.layers if spec.kind == "block" and spec.window]
        element_count = sum(stage_width**2 for stage_width in self.stage_widths)
        element_count += sum(heads * math.prod(size) ** 2 for heads, size in windows)
        _require(element_count <= 2**28, "the size of all rotations and window biases", "at most 2**28", element_count)

    def _check_embedding(self) -> None:
        spec = self.embedding
        _require(min(spec.grid) >= 1, "embedding.image_size", f"at least one patch of {spec.patch}", spec.image_size)
        _require(spec.token_count <= 2**18, "the token count", "at most 2**18", spec.token_count)
        element_count = spec.channels * math.prod(spec.image_size)
        _require(element_count <= 2**27, "embedding.channels times image_size", "at most 2**27", element_count)
        _require(
            self.head.pool != "token" or spec.prefix_tokens, "embedding.prefix_tokens", "positive with token pooling", 0
        )

    def _check_stages(self) -> None:
        widths = self.stage_widths
        _require(len(self.bases) == len(widths), "len(bases)", f"the stage count, {len(widths)}", len(self.bases))
        _require(max(widths) <= 2**13, "the stage widths", "at most 2**13", widths)
        for index, (basis, width) in enumerate(zip(self.bases, widths, strict=True)):
            channels, name = basis.unrotated_channels, f"bases[{index}].unrotated_channels"
            _require(set(channels) < set(range(width)), name, f"a proper subset of range({width})", channels)
        if self.features is not None:
            indices, limit = self.features.indices, len(widths) if len(widths) > 1 else len(self.layers)
            _require(0 <= max(indices, default=-1) < limit, "features.indices", f"nonempty and below {limit}", indices)

    def _check_attention(self, spec: BlockSpec, name: str) -> None:
        embedding, rope_heads, eps = self.embedding, spec.rope_heads, spec.head_norm_eps
        has_fixed_grid = not embedding.dynamic_size and len(self.bases) == 1
        _require(rope_heads in (0, 1, spec.heads), f"{name}.rope_heads", f"0, 1 or {spec.heads}", rope_heads)
        _require(not rope_heads or len(self.bases) == 1, f"{name}.rope_heads", "0 with merging", rope_heads)
        rotary_grid = embedding.get_image_grid(*embedding.image_size) if rope_heads and not has_fixed_grid else None
        _require(
            (spec.rotary and spec.rotary.grid) == rotary_grid, f"{name}.rotary.grid", f"{rotary_grid}", spec.rotary
        )
        if eps is not None:
            allowed = f"one of {HEAD_NORM_DIMS} with q/k norms"
            _require(spec.head_width in HEAD_NORM_DIMS, f"{name}.head_width", allowed, spec.head_width)
            _require(spec.window is None, f"{name}.window", "None with q/k norms", spec.window)
        if (bias := spec.relative_bias) is not None:
            allowed = "None with a dynamic size, merging or windows"
            _require(has_fixed_grid and spec.window is None, f"{name}.relative_bias", allowed, bias)
            expected = embedding.get_image_grid(*embedding.image_size), embedding.prefix_tokens
            allowed = f"for a grid of {expected[0]} and {expected[1]} prefix tokens"
            _require((bias.grid, int(bias.class_token)) == expected, f"{name}.relative_bias", allowed, bias)
        if spec.window is not None:
            shift, size = spec.window.shift, spec.window.size
            _require(
                shift[0] < size[0] and shift[1] < size[1], f"{name}.window.shift", f"below its size, {size}", shift
            )


_ARCHITECTURE_ADAPTER = TypeAdapter(Architecture)


def _require(condition: object, name: str, allowed: str, value: object) -> None:
    if not condition:
        raise ValueError(f"inconsistent architecture: {name} must be {allowed}, got {value!r}")


def _check_sites(spec: LayerSpec, layer_name: str) -> None:
    sites, formats, norms = spec.sites, spec.formats, spec.norms
    _require(formats.keys() == sites.keys(), f"{layer_name}.formats", f"keyed by {list(sites)}", list(formats))
    required = sites.keys() & set(NORM_SITES)
    allowed = f"keyed by {sorted(required)}, and optionally {list(INNER_SITES)}"
    _require(norms.keys() - INNER_SITES == required, f"{layer_name}.norms", allowed, list(norms))
    for site, norm in norms.items():
        width = sites.get(site, 0)
        _require(norm.padding < width, f"{layer_name}.norms[{site!r}].padding", f"below {width}", norm.padding)
    for site, quantizer in formats.items():
        name = f"{layer_name}.formats[{site!r}]"
        kinds = ["uniform", "token" if site in norms else "log" if site == "softmax" else "grouped"]
        kinds += ["log"] if site == "hidden" else []
        _require(quantizer.kind in kinds, f"{name}.kind", f"one of {kinds}", quantizer.kind)
        _require(not (quantizer.hadamard and site in norms), f"{name}.hadamard", "False after a norm", True)
        can_dither = quantizer.relative and quantizer.kind == "uniform"
        _require(can_dither or not quantizer.dithered, f"{name}.dithered", "False unless relative and uniform", True)


def iter_sites(layers: Iterable[Any]) -> Iterator[tuple[tuple[int, str], Any]]:
    """Yield ((layer index, site name), quantizer) in order, for fake-quantized or quantized `layers`."""
    return (((index, name), site) for index, layer in enumerate(layers) for name, site in layer.sites.items())


def format_validation_error(error: ValueError) -> str:
    """Format `error` on one line. For a pydantic error, give the location and cause of its first failure."""
    if not isinstance(error, ValidationError):
        return str(error)
    first_error = error.errors()[0]
    location = ".".join(map(str, first_error["loc"]))
    if first_error["type"] == "unexpected_keyword_argument":
        return f"unknown key {location}"
    return f"{location}: {first_error['msg']}"
