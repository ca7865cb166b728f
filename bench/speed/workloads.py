"""Build and calibrate the models that are benchmarked."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import timm
import torch
from filelock import FileLock
from torch import nn

import spq_runtime as spq
from bench.accuracy.architectures import randomize
from bench.model_names import DRY_RUN_MODEL
from spq_runtime.config import Config
from spq_runtime.errors import ModelFileError
from spq_runtime.tools.benchmark.benchmark_model import BenchmarkModel
from spq_runtime.tools.checkpoints.model_factory import open_model

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def select_cases(gpu_cases: list[Any], dry_run_case: Any) -> list[Any]:
    return gpu_cases if DEVICE.type == "cuda" else [dry_run_case]


class CachedBenchmarkModel(BenchmarkModel):
    """Each config is calibrated by the first process that needs it, and cached in a file named after `stem`."""

    def __init__(self, float_model: nn.Module, stem: Path) -> None:
        super().__init__(float_model, DEVICE)
        self.stem = stem

    def calibrate(self, config: Config) -> Any:
        path = self.stem.with_name(f"{self.stem.name}-{config.weight_bits}-{config.scales}.safetensors")
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                spq.save(super().calibrate(config), path)
        return spq.load(path)


def create_model(name: str, shallow: bool = False) -> nn.Module:
    """Create `name` with timm's initial weights. `shallow` keeps every kind of launch, in fewer blocks."""
    if name == DRY_RUN_MODEL:
        tiny = {"img_size": 32, "embed_dim": 32, "depth": 1, "num_heads": 1, "num_classes": 10}
        return timm.create_model("vit_tiny_patch16_224", **tiny).eval()
    depth = {"depths": (2, 2, 2, 2)} if name.startswith("swin") else {"depth": 3}
    return timm.create_model(name, **(depth if shallow else {})).eval()


def create_random_model(name: str, shallow: bool = False) -> nn.Module:
    # With timm's own initial weights no site's scale would vary, and DINOv2's blocks would add nothing.
    torch.manual_seed(0)
    return randomize(create_model(name, shallow))


def _load_float_model(name: str, pretrained: bool) -> tuple[nn.Module, str]:
    if pretrained and name != DRY_RUN_MODEL:
        with suppress(ModelFileError):
            return open_model(name), "trained"
    return create_random_model(name), "random"


def load_benchmark_model(
    name: str, pretrained: bool = True, cache_directory: Path | None = None
) -> tuple[BenchmarkModel, str]:
    """Return the model and the kind of its weights: "trained", or "random" if none are requested or available."""
    model, weights = _load_float_model(name, pretrained)
    return CachedBenchmarkModel(model, cache_directory / f"{name}-{weights}") if cache_directory else BenchmarkModel(
        model, DEVICE
    ), weights
