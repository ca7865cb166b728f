"""The baselines, timm and torchao, each configured for its best speed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

AUTOTUNE_MODE, DEFAULT_MODE = "max-autotune-no-cudagraphs", "default"  # `graphed` adds the CUDA graphs
# torch.compile takes a mode or options but not both, so the modes are expanded into options.
MODE_OPTIONS = {AUTOTUNE_MODE: {"max_autotune": True, "coordinate_descent_tuning": True}, DEFAULT_MODE: {}}
# torchao's `set_inductor_config` would set these options for the whole process.
TORCHAO_OPTIONS = {
    "coordinate_descent_tuning": True,
    "coordinate_descent_check_all_directions": True,
    "force_fuse_int_mm_with_mul": True,
    "fx_graph_cache": True,
    "triton.unique_kernel_names": True,
}
# Only cuBLAS accumulates in fp16, and Inductor's cached choices between it and Triton ignore that setting.
FP16_ACCUMULATION_OPTIONS = {"max_autotune_gemm_backends": "ATEN"}
_HEAD_NAMES = ("head", "attn_pool", "pooler", "classifier", "cls_", "distillation_", "visual_projection")


@contextmanager
def _override_attribute(target: Any, name: str, value: bool) -> Iterator[None]:
    previous_value = getattr(target, name)
    setattr(target, name, value)
    try:
        yield
    finally:
        setattr(target, name, previous_value)


class BaselineModel(nn.Module):
    """Run `model` on [B, H, W, C] images, which it receives as a channels_last [B, C, H, W] view.

    The cuDNN and cuBLAS flags are global, so they are set only for the duration of each call.
    """

    def __init__(self, model: Callable[[Tensor], Tensor], fp16_accumulation: bool = False) -> None:
        super().__init__()
        self.model, self.fp16_accumulation, self.training = model, fp16_accumulation, False

    def forward(self, images: Tensor) -> Tensor:
        with (
            _override_attribute(torch.backends.cudnn, "benchmark", True),
            _override_attribute(torch.backends.cuda.matmul, "allow_fp16_accumulation", self.fp16_accumulation),
        ):
            return self.model(images.permute(0, 3, 1, 2))


def to_channels_last(images: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Convert [B, C, H, W] images to contiguous [B, H, W, C], the input of `BaselineModel`."""
    return images.permute(0, 2, 3, 1).contiguous().to(dtype or images.dtype)


def has_unfused_attention(model: nn.Module) -> bool:
    """Return whether any attention module does not use SDPA.

    timm leaves Swin's attention unfused, since SDPA needs a mask materialized for every window and head.
    """
    return not all(getattr(module, "fused_attn", True) for module in model.modules())


def fuse_attention(model: Any) -> None:
    for module in model.modules():
        if hasattr(module, "fused_attn"):
            module.fused_attn = True


def compile_model(model: nn.Module, compile_settings: dict[str, str], options: dict[str, Any]) -> Any:
    """Compile `model` as one graph with static shapes.

    `compile_settings` has either an Inductor `mode`, to which `options` are added, or the name of another `backend`.
    """
    arguments: dict[str, Any] = compile_settings
    if "mode" in compile_settings:
        arguments = {"options": MODE_OPTIONS[compile_settings["mode"]] | options}
    return torch.compile(model, fullgraph=True, dynamic=False, **arguments)


def _is_encoder_linear(module: nn.Module, name: str) -> bool:
    # torchao's matmuls need more rows than the head receives.
    return isinstance(module, nn.Linear) and not any(part.startswith(_HEAD_NAMES) for part in name.split("."))


def quantize_torchao_int8(model: nn.Module) -> None:
    from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_

    quantize_(model, Int8DynamicActivationInt8WeightConfig(set_inductor_config=False), _is_encoder_linear)


def quantize_torchao_float8(model: nn.Module) -> None:
    """Quantize the bf16 `model` in place. Per-row scales take one pass over the activations instead of two."""
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

    config = Float8DynamicActivationFloat8WeightConfig(granularity=PerRow(), set_inductor_config=False)
    quantize_(model, config, _is_encoder_linear)
