"""Calibrate, save, load and run a pretrained DeiT-T with the installed package, and compile its default kernels."""

import sys
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import timm
import torch
from torch import nn

import spq_runtime as spq
from spq_kernels.plans.targets import TARGETS, Target
from spq_kernels.runtime.program_cache import override_executor
from spq_kernels.runtime.recorder import collect_launches
from spq_kernels.testing.fake_device import create_null_executor
from spq_runtime.data.loading import load_images
from spq_runtime.data.samples import PREDICTION_PHOTOGRAPHS, get_photograph_path, make_calibration_crops
from spq_runtime.tools.benchmark.launch_listing import build_meta_model, make_meta_images

MAX_KL_DIVERGENCE = 0.1  # calibration on crops of only six photographs gives 0.05
MIN_PROBABILITY_MARGIN = 0.05  # the float model's top two classes of rocket.jpg differ by only 0.004
BATCH_SIZES = (1, 64)


@torch.no_grad()
def check_round_trip() -> nn.Module:
    """Quantize, save and load DeiT-T, check its logits, and return the loaded model."""
    model = timm.create_model("deit_tiny_patch16_224", pretrained=True).eval()
    images = load_images([get_photograph_path(name) for name in PREDICTION_PHOTOGRAPHS], model)
    expected = model(images).log_softmax(1)
    spq.quantize(model, make_calibration_crops(model))
    with TemporaryDirectory() as directory:
        spq.save(model, Path(directory, "model.safetensors"))
        loaded_model = spq.load(Path(directory, "model.safetensors"))
    logits = loaded_model(images)
    assert torch.equal(logits, model(images)), "the loaded model differs from the saved one"
    first, second = expected.exp().topk(2).values.T
    is_decided = first - second > MIN_PROBABILITY_MARGIN
    assert is_decided.sum() >= 2, "fewer than 2 photographs have a clear top class"
    assert (logits.argmax(1) == expected.argmax(1))[is_decided].all(), "the top classes differ from the float model's"
    divergence = nn.functional.kl_div(logits.log_softmax(1), expected, reduction="batchmean", log_target=True).item()
    assert divergence < MAX_KL_DIVERGENCE, f"the KL divergence from the float model is {divergence}"
    print(f"spq {spq.__version__}: KL divergence from the float model {divergence:.4f}")
    return loaded_model


def check_kernels_compile(model: nn.Module, target: Target) -> None:
    """Compile the kernels of `model`. The launcher raises if one exceeds the shared or tensor memory of `target`."""
    with override_executor(create_null_executor(target)), collect_launches() as launches:
        meta_model = build_meta_model(model)
        for batch_size in BATCH_SIZES:
            meta_model(make_meta_images(meta_model, batch_size))
    assert launches, f"no kernel was launched for sm_{target.capability}"
    print(f"sm_{target.capability}: compiled {len(launches)} launches")


if __name__ == "__main__":
    assert Path(spq.__file__).is_relative_to(sys.prefix), f"{spq.__file__} is not in the virtual environment"
    assert spq.__version__ == version("spq-runtime")
    loaded_model = check_round_trip()
    for gpu in TARGETS.values():
        check_kernels_compile(loaded_model, gpu)
