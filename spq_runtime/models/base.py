"""The base class of quantized models, with the parts of timm's interface that all families share."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from timm.models import FeatureInfo
from torch import Tensor, nn

from spq_runtime.config import Config
from spq_runtime.errors import ModelFileError, UnsupportedModelError
from spq_runtime.models.adapter import Reader
from spq_runtime.models.forward import EncoderRunner
from spq_runtime.models.heads import IDENTITY, build_norm
from spq_runtime.models.registry import FAMILIES
from spq_runtime.modules.embedding import EncoderEmbedding, FoldedTensorInfo
from spq_runtime.modules.encoder import Encoder
from spq_runtime.specs.architecture import Architecture, HeadSpec
from spq_runtime.specs.calibration_flags import apply_flags, encode_flags
from spq_runtime.specs.provenance import CalibrationReport, compute_signature
from spq_runtime.utils.pretrained_guard import check_not_saved_as_float

_SIGNATURE_KEY = "signature"
_INPUT_RANGE_KEY = "input_range"  # `record.input_range`, in a state dict if it is not empty
_FUSED_METHODS = ("forward_features", "forward_head", "pool")  # the fused `forward` never calls these
# The fused `forward` is equivalent to those methods only as these top-level packages define them.
_DEFAULT_METHOD_PACKAGES = {"timm", __name__.partition(".")[0]}


def _cast_losslessly(key: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the state dict entry `tensor` as `dtype`. Raise ModelFileError unless it has that dtype or a wider one."""
    are_floats = tensor.is_floating_point() and dtype.is_floating_point
    if tensor.dtype != dtype and not (are_floats and tensor.dtype.itemsize > dtype.itemsize):
        raise ModelFileError(
            f"{key} is {tensor.dtype} in the state dict, but must be {dtype}: a cast corrupts quantized tensors; "
            "load the original state dict, and cast the model instead"
        )
    return tensor.to(dtype)


def _has_other_values(tensor: Tensor, other: Tensor) -> bool:
    return not (tensor.is_meta or other.is_meta or torch.equal(tensor, other.to(tensor.device)))


class QuantizedModel(Reader, EncoderRunner):
    """The base class of model families.

    A family subclasses both this class and its timm class, and so inherits timm's head methods unchanged. The class
    keyword `family` registers it under the name that is stored in model files.
    """

    forward_head: Callable[..., Tensor]  # this and `reset_classifier` come from the timm class
    reset_classifier: Callable[..., None]
    _has_default_head_methods: ClassVar[bool]

    def __init_subclass__(cls, family: str | None = None) -> None:
        if family is None:  # torch.export creates subclasses without a family for a model with shared modules
            if "float_type" in vars(cls):
                raise TypeError(f"{cls.__name__} needs a name for saved files; add family=... to its bases")
            return
        if not issubclass(cls, cls.float_type):  # keeps timm's methods and `isinstance` working after `quantize`
            cls.__bases__ += (cls.float_type,)
        packages = {getattr(cls, name).__module__.partition(".")[0] for name in _FUSED_METHODS if hasattr(cls, name)}
        cls.family, cls._has_default_head_methods = family, packages <= _DEFAULT_METHOD_PACKAGES
        FAMILIES[family] = cls

    def build_head(self, spec: HeadSpec) -> None:
        """Create the float modules that follow the last block, under timm's attribute names."""
        raise NotImplementedError

    def describe_stages(self) -> list[dict[str, Any]]:
        """Return timm's `feature_info`: the `module`, `num_chs` and `reduction` of each feature map."""
        raise NotImplementedError

    def readout(self, residual: Tensor, grid: tuple[int, int]) -> Tensor:
        """Compute the model's output in PyTorch.

        `residual` [B, T, C] is the last block's output in the original basis, and `grid` is its (rows, columns).
        """
        raise NotImplementedError

    def __init__(self, architecture: Architecture, config: Config) -> None:
        nn.Module.__init__(self)  # not timm's, which would build the float blocks
        self.quantization, self.record = config, CalibrationReport()
        self.pretrained_cfg: dict[str, Any] = {}
        self._architecture = architecture
        self._resume_directory: Path | None = None  # the `resume` directory, until the model is saved
        self.in_chans, self.embed_dim = architecture.embedding.channels, architecture.embedding.width
        self.num_features = self.head_hidden_size = architecture.stage_widths[-1]
        self.num_classes, self.global_pool = architecture.head.classes, architecture.head.pool
        self.dynamic_img_size = architecture.embedding.dynamic_size
        self.anchor = nn.Parameter(torch.zeros(1), requires_grad=False)
        self.encoder = Encoder(architecture, config)
        self.build_head(architecture.head)
        self.feature_info: Any = self.describe_stages()
        if architecture.features is not None:
            self.feature_info = FeatureInfo(self.feature_info, architecture.features.indices)
        self.requires_grad_(False).eval()

    def __setattr__(self, name: str, value: Any) -> None:
        if self.is_in_body(name):
            raise UnsupportedModelError(f"{name} is part of the quantized encoder; change it before quantize")
        super().__setattr__(name, value)

    @property
    def architecture(self) -> Architecture:
        """The current architecture, after any reset of the head or removal of layers."""
        layers = tuple(layer.spec for layer in self.encoder.layers)
        return replace(self._architecture, layers=layers, head=self.read_head(self))

    def tensors(self) -> dict[str, Tensor]:
        """Return the state dict without its signature and input range."""
        return {
            name: tensor for name, tensor in self.state_dict().items() if name not in (_SIGNATURE_KEY, _INPUT_RANGE_KEY)
        }

    def _compute_signature(self, architecture: Architecture) -> list[int]:
        return compute_signature(architecture, self.quantization, (self.pretrained_cfg or {}).get("architecture"))

    def _save_to_state_dict(self, state_dict: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        check_not_saved_as_float()
        super()._save_to_state_dict(state_dict, prefix, keep_vars)
        architecture = self.architecture
        state_dict[prefix + _SIGNATURE_KEY] = torch.tensor(
            self._compute_signature(architecture) + encode_flags(architecture), device="cpu"
        )
        if input_range := self.record.input_range:
            state_dict[prefix + _INPUT_RANGE_KEY] = torch.tensor(input_range, dtype=torch.float64, device="cpu")

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *arguments: Any) -> None:
        self.encoder.migrate_rotary_frequencies(state_dict, f"{prefix}encoder.")
        declared = self.encoder.state_dict(prefix=f"{prefix}encoder.", keep_vars=True)
        dtypes = {prefix + _SIGNATURE_KEY: torch.int64} | {key: tensor.dtype for key, tensor in declared.items()}
        state_dict.update(
            {key: _cast_losslessly(key, state_dict[key], dtypes[key]) for key in dtypes if key in state_dict}
        )
        # Tensors with another signature would load without error but give wrong results.
        # State dicts of release 0.1.0 have only the first checksum.
        stored = state_dict.pop(prefix + _SIGNATURE_KEY, torch.empty(0, device="cpu")).flatten().tolist()
        input_range = state_dict.pop(prefix + _INPUT_RANGE_KEY, torch.empty(0, device="cpu")).tolist()
        causes = "quantized differently", "with another name, pooling, final norm or pixel range"
        architecture = current = self.architecture
        has_other_checksum = stored and stored[0] != self._compute_signature(current)[0]
        is_complete = state_dict.keys() >= declared.keys()
        if has_other_checksum and is_complete:
            architecture = apply_flags(current, self.quantization, stored[2:])
        for cause, expected, actual in zip(causes, self._compute_signature(architecture), stored, strict=False):
            if expected != actual:
                raise ModelFileError(f"the state dict is from a model {cause}; use spq.save and spq.load")
        if architecture is not current:  # the same settings, calibrated on other images or by another release
            self.encoder.apply_formats(architecture, self.quantization)
            self._architecture = architecture
        if is_complete and any(_has_other_values(tensor, state_dict[key]) for key, tensor in declared.items()):
            self.record = CalibrationReport(input_range=tuple(map(tuple, input_range)))  # the scores are unknown
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    @property
    def patch_embed(self) -> EncoderEmbedding:
        embedding = self.encoder.embedding
        if embedding.model_dtype != self.anchor.dtype:
            embedding.model_dtype = self.anchor.dtype
        return embedding

    def _describe_folded_parameter(self, name: str, is_present: bool) -> FoldedTensorInfo | None:
        if not self.is_in_body(name):
            raise AttributeError(name)
        return FoldedTensorInfo(self.anchor.dtype, self.anchor.device) if is_present else None

    @property
    def pos_embed(self) -> FoldedTensorInfo | None:
        return self._describe_folded_parameter("pos_embed", self._architecture.embedding.positions)

    @property
    def cls_token(self) -> FoldedTensorInfo | None:
        return self._describe_folded_parameter("cls_token", self._architecture.head.class_token)

    @property
    def default_cfg(self) -> dict[str, Any]:
        return self.pretrained_cfg

    def train(self, mode: bool = True) -> Self:
        """Set the training mode of the head. The encoder always stays in evaluation mode."""
        super().train(mode)
        self.encoder.eval()
        return self

    def run_all_entry_points(self, images: Tensor) -> None:
        """Call each method that runs the encoder on `images`, so that `compile` sees all of the model's kernels."""
        model: Any = self
        model(images)
        model.forward_intermediates(images, intermediates_only=True, stop_early=True)
        model.forward_intermediates(images, norm=True)
        if len(self._architecture.bases) == 1:  # a call may stop at any block, which then has no fused norm
            for index, spec in enumerate(layers := self.architecture.layers):
                if spec not in layers[index + 1 :] and index < len(layers) - 1:
                    self._compute_features(images, [(index, None)])
        if (head := self._architecture.library_head) is not None:
            with torch.device(images.device):
                norm = build_norm(head.norm, self.num_features).to(self.anchor)
                classifier = nn.Linear(self.num_features, head.classes).to(self.anchor) if head.classes else IDENTITY
            self._compute_features(images, [(len(self.encoder.layers) - 1, norm)])
            self._compute_logits(images, "avg" if head.pool == "avg" else "token", 0, (norm, IDENTITY), [classifier])

    def set_input_size(self, *arguments: Any, **keywords: Any) -> None:
        raise UnsupportedModelError("a quantized model cannot be resized; call set_input_size before quantize")

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        """Do nothing: the encoder stores no activations for a backward pass."""

    def _can_fuse_head(self) -> bool:
        """Return whether the kernels may run the head.

        They may not in training mode, since they have no gradients, nor if one of `_FUSED_METHODS` is overridden.
        """
        attributes = vars(self)
        return (
            self._has_default_head_methods
            and not self.training
            and not any(name in attributes for name in _FUSED_METHODS)
        )

    def _truncate_layers(self, layer_count: int) -> None:
        stage_count = self.encoder.get_stage_index(layer_count - 1) + 1
        self.encoder.layers = self.encoder.layers[:layer_count]
        self.encoder.restores = self.encoder.restores[:stage_count]
        self._architecture = replace(self.architecture, bases=self._architecture.bases[:stage_count])
