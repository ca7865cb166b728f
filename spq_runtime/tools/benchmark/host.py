"""Measure, without a GPU, the host time of a forward pass, which bounds its latency at small batch sizes."""

from functools import partial
from statistics import median
from typing import Any

import torch
from timm.models.swin_transformer import SwinTransformer
from timm.models.vision_transformer import VisionTransformer
from torch import nn

from spq_kernels.analysis.timing import time_calls
from spq_kernels.plans.targets import Target
from spq_kernels.runtime.program_cache import override_executor
from spq_kernels.testing.fake_device import create_null_executor
from spq_runtime.models.base import QuantizedModel
from spq_runtime.specs.architecture import Architecture
from spq_runtime.tools.benchmark.launch_listing import make_meta_images
from spq_runtime.tools.benchmark.timing import CPU

ROUND_COUNT, CALLS_PER_ROUND = 15, 5


def _build_minimal_model(architecture: Architecture) -> tuple[nn.Module, int]:
    """Return a timm model of the same depth whose arithmetic takes negligible time, and its image size."""
    stages = [architecture.get_stage_index(i) for i, spec in enumerate(architecture.layers) if spec.kind == "block"]
    model_kwargs: dict[str, Any] = {"patch_size": 1, "embed_dim": 4, "mlp_ratio": 1, "num_classes": 2}
    if not any(spec.kind == "merge" or spec.window for spec in architecture.layers):
        return VisionTransformer(1, depth=len(stages), num_heads=1, **model_kwargs), 1
    depths = tuple(map(stages.count, range(stages[-1] + 1)))
    image_size = 2 ** len(depths)  # the last stage is one window, and the others shift theirs
    model = SwinTransformer(image_size, depths=depths, num_heads=(1,) * len(depths), window_size=2, **model_kwargs)
    return model, image_size


def measure_host_time(
    model: QuantizedModel, batch_size: int, target: Target, image_size: int | None = None
) -> dict[str, float]:
    """Return the median `milliseconds` per call of `model`, and the `timm_milliseconds` of a minimal timm model.

    `model` has meta tensors. Its launches for `target` go to a stub CUDA driver.
    """
    (minimal_model, minimal_size), thread_count = _build_minimal_model(model.architecture), torch.get_num_threads()
    calls = (
        partial(model, make_meta_images(model, batch_size, image_size)),
        partial(minimal_model.eval(), torch.zeros(1, 3, minimal_size, minimal_size)),
    )
    torch.set_num_threads(1)  # waking a thread pool would inflate timm's time
    try:
        with torch.inference_mode(), override_executor(create_null_executor(target)):
            model.to("meta")  # packs 4-bit weights if the target GPU would
            samples = [[time_calls(call, CPU, CALLS_PER_ROUND) for call in calls] for _ in range(1 + ROUND_COUNT)]
    finally:
        torch.set_num_threads(thread_count)
    spq_milliseconds, timm_milliseconds = map(median, zip(*samples[1:], strict=True))  # round 0 is a warm-up
    return {"milliseconds": spq_milliseconds, "timm_milliseconds": timm_milliseconds}
