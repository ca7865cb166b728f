"""The names under which specs are stored, in model files and in state dicts.

Stored names never change, because users' files contain them. To rename a class, change its key in `STORED_CLASSES`.
To rename a field, add it to `renamed`. To add a field, give it a default and append it to `keys` and `optional`.
"""

from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

from pydantic import ConfigDict

STORED_LINEARS = "products"  # the component of a tensor key that precedes the name of a linear layer


@dataclass(frozen=True)
class StoredClass:
    """The stored form of one dataclass."""

    name: str
    keys: tuple[str, ...]  # every field's stored name, in the signature's order
    renamed: dict[str, str] = field(default_factory=dict)  # key -> Python field name, where they differ
    optional: tuple[str, ...] = ()  # keys that the signature omits at their default, so that older signatures match
    excluded: tuple[str, ...] = ()  # keys that the signature always omits

    @property
    def field_keys(self) -> dict[str, str]:
        """The stored key of each Python field name."""
        return {self.renamed.get(key, key): key for key in self.keys}


# By Python class name. A field name that occurs in several classes must have the same key in all of them.
STORED_CLASSES = {
    "QuantizerSpec": StoredClass(
        "SiteFormat",
        ("bits", "degree", "kind", "mixed", "relative", "dithered", "weight_bits", "odd_weights"),
        renamed={"mixed": "hadamard"},
        optional=("dithered", "weight_bits", "odd_weights"),
    ),
    "NormSpec": StoredClass("NormSpec", ("eps", "centered", "padding"), optional=("padding",)),
    "WindowSpec": StoredClass("WindowSpec", ("size", "shift")),
    "RelativeBiasSpec": StoredClass("RelativeSpec", ("grid", "class_token")),
    "RotarySpec": StoredClass("RotarySpec", ("grid", "normalization", "offset", "origin")),
    "BlockSpec": StoredClass(
        "BlockSpec",
        (
            *("width", "heads", "head_width", "hidden", "norms", "function", "gated", "rope_heads", "window"),
            *("formats", "kind", "head_norm_eps", "relative", "rotary"),
        ),
        renamed={"hidden": "hidden_features", "function": "activation", "relative": "relative_bias"},
        optional=("head_norm_eps", "relative"),
        excluded=("rotary",),
    ),
    "MergeSpec": StoredClass("MergeSpec", ("width", "out_width", "norms", "formats", "kind")),
    "StemLayerSpec": StoredClass("Step", ("kind", "channels", "kernel", "stride", "padding", "groups", "eps")),
    "StemUnitSpec": StoredClass("Unit", ("main", "shortcut")),
    "EmbeddingSpec": StoredClass(
        "EmbeddingSpec",
        (
            *("image_size", "patch", "channels", "width", "prefix_tokens", "positions", "any_size", "pads", "norm"),
            *("pixel_gain", "stem", "position_grid", "antialias"),
        ),
        renamed={"any_size": "dynamic_size", "pads": "dynamic_padding"},
        optional=("stem", "position_grid", "antialias"),
        excluded=("pixel_gain",),  # `compute_signature` puts it in the second checksum, which release 0.1.0 lacks
    ),
    "ResidualBasis": StoredClass(
        "Basis", ("rotated", "gain", "spared"), renamed={"spared": "unrotated_channels"}, optional=("spared",)
    ),
    "AttentionPoolSpec": StoredClass(
        "AttentionPoolSpec",
        ("heads", "hidden", "function", "norm"),
        renamed={"hidden": "hidden_features", "function": "activation"},
    ),
    "HeadSpec": StoredClass(
        "HeadSpec",
        ("pool", "classes", "norm", "fc_norm", "pools_prefix", "class_token", "attention_pool"),
        renamed={"pools_prefix": "pool_include_prefix"},
    ),
    "FeatureSpec": StoredClass("FeatureSpec", ("indices", "norm", "layout")),
    "Architecture": StoredClass(
        "Architecture",
        ("family", "embedding", "layers", "head", "bases", "features", "library_head"),
        optional=("library_head",),
    ),
    "Config": StoredClass(
        "Config",
        (
            *("weight_bits", "activation_bits", "attention_bits", "scales", "method", "iterations", "degree"),
            *("chunks", "seed", "images", "schedule", "high_precision", "statistic", "predictor_fit"),
        ),
        optional=("statistic", "predictor_fit"),
    ),
    "CalibrationReport": StoredClass(
        "Record",
        ("fingerprint", "images", "held_back", "kl", "agreement", "error", "cosine", "patch_cosine", "input_range"),
        optional=("input_range",),
    ),
    "TensorSpec": StoredClass("TensorSpec", ("role", "shape", "dtype")),
    "ModuleSpec": StoredClass("ModuleSpec", ("kind", "settings", "tensors", "children")),
    "ModelMetadata": StoredClass(
        "Description",
        ("architecture", "config", "record", "pretrained_cfg", "attached"),
        renamed={"attached": "extra_modules"},
    ),
}

_FIELD_KEYS = {name: key for stored in STORED_CLASSES.values() for name, key in stored.field_keys.items()}

# Nested dataclasses inherit this from the outermost one. A field that is missing from the table raises KeyError.
JSON_CONFIG = ConfigDict(alias_generator=lambda name: _FIELD_KEYS[name], serialize_by_alias=True, extra="forbid")


def format_stored(value: Any) -> str:
    """Format `value` as `repr` does, but with the stored names of the specs in it. Signatures hash this text."""
    if is_dataclass(value):
        stored = STORED_CLASSES[type(value).__name__]
        spec_fields = {stored.field_keys[spec_field.name]: spec_field for spec_field in fields(value)}
        arguments = []
        for key in stored.keys:
            item = getattr(value, spec_fields[key].name)
            if key not in stored.excluded and (key not in stored.optional or item != spec_fields[key].default):
                arguments.append(f"{key}={format_stored(item)}")
        return f"{stored.name}({', '.join(arguments)})"
    if isinstance(value, tuple):
        return f"({', '.join(map(format_stored, value))}{',' if len(value) == 1 else ''})"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {format_stored(item)}" for key, item in value.items()) + "}"
    return repr(value)
