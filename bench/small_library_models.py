"""Small transformers, torchvision and open_clip models in which every parameter is random."""

from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import torch
import transformers
from open_clip.layers import QuickGELU
from open_clip.transformer import VisionTransformer as OpenClipViT
from torch import Tensor
from torchvision import models

from bench.accuracy.architectures import randomize
from spq_runtime import Config
from spq_runtime.calibration.pipeline import prepare_fake_quant_model
from spq_runtime.libraries import find_adapters
from spq_runtime.metrics import compute_relative_error
from spq_runtime.models import get_family

VIT_OPTIONS = {"image_size": 32, "patch_size": 8, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
MLP_OPTIONS = VIT_OPTIONS | {"intermediate_size": 96}
SWIN_OPTIONS = {"image_size": 32, "embed_dim": 32, "depths": [2, 2], "num_heads": [1, 2], "window_size": 4}
TEXT_OPTIONS = {"hidden_size": 64, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
TEXT_OPTIONS |= {"vocab_size": 8, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}


def make_transformers_model(class_name: str, **options: Any) -> Any:
    model_type = getattr(transformers, class_name)
    defaults: Any = {"Swin": SWIN_OPTIONS, "Dino": VIT_OPTIONS}.get(class_name[:4], MLP_OPTIONS)
    if "vision_config" in model_type.config_class.sub_configs:
        defaults = {"vision_config": defaults, "text_config": TEXT_OPTIONS}
    return randomize(model_type(model_type.config_class(**defaults | options)).eval())


def make_torchvision_vit(**options: Any) -> Any:
    return randomize(models.VisionTransformer(32, 8, 2, 2, 64, 96, num_classes=10, **options).eval())


def make_torchvision_swin(window_size: int = 4, **options: Any) -> Any:
    window = [window_size, window_size]
    return randomize(models.SwinTransformer([4, 4], 32, [2, 2], [1, 2], window, num_classes=10, **options).eval())


def make_open_clip_vit(**options: Any) -> Any:
    return randomize(OpenClipViT(32, 8, 64, 2, 2, 1.5, output_dim=24, **options).eval())


def make_pixel_values(count: int = 8, height: int = 32, width: int | None = None) -> Tensor:
    return torch.randn(count, 3, height, width or height) * (0.5 + torch.rand(count, 1, 1, 1))


def _name_transformers_case(class_name: str, **options: Any) -> dict[str, Callable[[], Any]]:
    return {" ".join([class_name, *options]): partial(make_transformers_model, class_name, **options)}


# One entry for each path through the adapters. Each model takes images of 32 by 32 pixels.
MODEL_FACTORIES: dict[str, Callable[[], Any]] = {
    **_name_transformers_case("ViTModel", qkv_bias=False, head_dim=24),
    **_name_transformers_case("ViTForImageClassification"),
    **_name_transformers_case("DeiTModel"),
    **_name_transformers_case("DeiTForImageClassification", hidden_act="gelu_new"),
    **_name_transformers_case("Dinov2Model", image_size=72),
    **_name_transformers_case("Dinov2Model", use_swiglu_ffn=True, patch_size=7),
    **_name_transformers_case("Dinov2WithRegistersModel", image_size=72),
    **_name_transformers_case("DINOv3ViTModel", rope_theta=50.0),
    **_name_transformers_case("DINOv3ViTModel", use_gated_mlp=True, hidden_act="silu", num_register_tokens=2),
    **_name_transformers_case("SwinModel"),
    **_name_transformers_case("SwinForImageClassification"),
    **_name_transformers_case("CLIPVisionModel"),
    **_name_transformers_case("SiglipVisionModel"),
    "torchvision ViT": make_torchvision_vit,
    "torchvision ViT representation_size": partial(make_torchvision_vit, representation_size=24),
    "torchvision Swin": make_torchvision_swin,
    "torchvision Swin padded": partial(make_torchvision_swin, window_size=8),
    "open_clip": make_open_clip_vit,
    "open_clip avg": partial(make_open_clip_vit, pool_type="avg", act_layer=QuickGELU, ls_init_value=1.0),
    "open_clip attentional_pool": partial(make_open_clip_vit, attentional_pool=True, output_tokens=True),
}


@torch.no_grad()
def measure_simulation_error(model: Any, images: Tensor) -> float:
    """Return the relative error, from the library's `model`, of the float simulation that calibration starts with."""
    (adapter,) = find_adapters(model).values()
    timm_model = adapter.convert(images[:1])
    source = get_family(timm_model).read(timm_model)
    network = prepare_fake_quant_model(timm_model, source, Config(), torch.device("cpu"))
    simulation = mock.Mock(side_effect=network, norm=timm_model.norm)
    simulation.forward_features = lambda x: network.compute_features(network.run_layers(network.embedding(x)))
    return compute_relative_error(*adapter.compute_paired_outputs(simulation, images))
