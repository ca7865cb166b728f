"""The variants that `spq bench` compares. The command's option and JSON key for a variant is `contender`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from spq_runtime.config import Config, Scales
from spq_runtime.errors import ConfigError
from spq_runtime.tools.benchmark import baselines
from spq_runtime.tools.benchmark.benchmark_model import BenchmarkModel
from spq_runtime.tools.benchmark.pytorch_scales import measure_scale_pytorch, override_measure_scale

SCALE_MODES: tuple[Scales, ...] = ("static", "predicted", "token", "minmax", "percentile")
UNFUSED_SUFFIX = "-unfused"


@dataclass(frozen=True)
class SpqVariant:
    """The model quantized by spq."""

    scales: Scales
    bits: int | None = None  # overrides the benchmark model's weight and activation bits
    pytorch_scales: bool = False
    graphed: bool = True

    def get_config(self, benchmark_model: BenchmarkModel) -> Config:
        bits: dict[str, Any] = {"weight_bits": self.bits, "activation_bits": self.bits} if self.bits else {}
        return replace(benchmark_model.config, scales=self.scales, **bits)

    def build(self, benchmark_model: BenchmarkModel, compile_settings: dict[str, str]) -> nn.Module:
        model = benchmark_model.copy_to_device(benchmark_model.get_calibrated(self.get_config(benchmark_model)))
        return override_measure_scale(model, measure_scale_pytorch) if self.pytorch_scales else model

    def prepare_input(self, images: Tensor) -> Tensor:
        return images

    def get_error_limit(self, benchmark_model: BenchmarkModel) -> float:
        """Return the maximum relative error from fp32. All-zero outputs would score 1, and unrelated ones 1.4."""
        config = self.get_config(benchmark_model)
        bits = min(config.weight_bits, config.activation_bits, config.attention_bits)
        return {8: 0.15, 7: 0.25, 6: 0.35, 5: 0.6, 4: 0.85}.get(bits, 0.95)


@dataclass(frozen=True)
class TorchVariant:
    """The timm model, in floating point or quantized by torchao."""

    error_limit: float
    options: dict[str, Any] | None = field(default_factory=dict)  # Inductor options; None disables torch.compile
    graphed: bool = True
    fused_attention: bool = True
    fp16_accumulation: bool = False
    quantize: Callable[[nn.Module], None] | None = None
    dtype: torch.dtype | None = None  # overrides the benchmark model's dtype

    def build(self, benchmark_model: BenchmarkModel, compile_settings: dict[str, str]) -> nn.Module:
        model = benchmark_model.copy_to_device(benchmark_model.float_model, self.dtype)
        model = model.to(memory_format=torch.channels_last)
        if self.fused_attention:
            baselines.fuse_attention(model)
        if self.quantize:
            self.quantize(model)
        if self.options is not None:
            model = baselines.compile_model(model, compile_settings, self.options)
        return baselines.BaselineModel(model, self.fp16_accumulation)

    def prepare_input(self, images: Tensor) -> Tensor:
        return baselines.to_channels_last(images, self.dtype)

    def get_error_limit(self, benchmark_model: BenchmarkModel) -> float:
        return self.error_limit


BenchmarkVariant = SpqVariant | TorchVariant

SPQ_VARIANTS = {
    **{str(mode): SpqVariant(mode) for mode in SCALE_MODES},
    "minmax-pytorch": SpqVariant("minmax", pytorch_scales=True),
    "percentile-pytorch": SpqVariant("percentile", pytorch_scales=True),
    "plain": SpqVariant("predicted", graphed=False),
    "w4a4": SpqVariant("predicted", bits=4),
}
_FUSED_VARIANTS = {
    "timm": TorchVariant(0.02, options=None, graphed=False),
    "timm-graphed": TorchVariant(0.02, options=None),
    "timm-compiled": TorchVariant(0.02),
    "timm-fp16-accumulation": TorchVariant(0.06, baselines.FP16_ACCUMULATION_OPTIONS, fp16_accumulation=True),
    "torchao": TorchVariant(0.15, baselines.TORCHAO_OPTIONS, quantize=baselines.quantize_torchao_int8),
    "torchao-float8": TorchVariant(
        0.35, baselines.TORCHAO_OPTIONS, quantize=baselines.quantize_torchao_float8, dtype=torch.bfloat16
    ),
}
TORCH_VARIANTS = _FUSED_VARIANTS | {
    name + UNFUSED_SUFFIX: replace(fused, fused_attention=False) for name, fused in _FUSED_VARIANTS.items()
}
VARIANTS: dict[str, BenchmarkVariant] = {**SPQ_VARIANTS, **TORCH_VARIANTS}
FLOAT_VARIANT_NAMES = [name for name, variant in TORCH_VARIANTS.items() if not variant.quantize]
FP32_ACCUMULATION_VARIANT_NAMES = [name for name in FLOAT_VARIANT_NAMES if not TORCH_VARIANTS[name].fp16_accumulation]
TORCHAO_VARIANT_NAMES = [name for name in TORCH_VARIANTS if name not in FLOAT_VARIANT_NAMES]


def _find_unmet_requirement(variant: BenchmarkVariant, benchmark_model: BenchmarkModel) -> str | None:
    if isinstance(variant, SpqVariant):
        return None
    device = benchmark_model.device
    gpu = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    if variant.quantize and not find_spec("torchao"):
        return "torchao, which is not installed"
    if variant.quantize is baselines.quantize_torchao_float8 and not (gpu and (gpu.major, gpu.minor) >= (8, 9)):
        return "a GPU of sm_89 or newer"
    if variant.fp16_accumulation and not (gpu and "GeForce" in gpu.name):
        return "a GeForce card"  # other GPUs accumulate as fast in fp32
    if not variant.fused_attention and not baselines.has_unfused_attention(benchmark_model.float_model):
        return "a model whose attention timm leaves unfused, such as Swin"
    return None


def check_variant_names(names: Sequence[str]) -> None:
    if unknown := [name for name in names if name not in VARIANTS]:
        raise ConfigError(f"--contender must be one of {', '.join(VARIANTS)}; got {unknown[0]!r}")


def select_variants(benchmark_model: BenchmarkModel, names: Sequence[str] = ()) -> list[str]:
    """Return `names` in the order of `VARIANTS`, or by default every variant that the model and device support.

    Raises:
        ConfigError: If a name is unknown or its variant is not supported.
    """
    check_variant_names(names)
    for name in names:
        if requirement := _find_unmet_requirement(VARIANTS[name], benchmark_model):
            raise ConfigError(f"--contender {name} needs {requirement}; omit it")
    return [
        name
        for name, variant in VARIANTS.items()
        if (name in names if names else not _find_unmet_requirement(variant, benchmark_model))
    ]
