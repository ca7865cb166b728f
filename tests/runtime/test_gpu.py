"""Tests that require real hardware, and the check that rejects unsupported GPUs."""

import copy
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import timm
import torch

import spq_kernels
import spq_runtime as spq
from bench.accuracy.architectures import randomize
from spq_kernels.testing.verification import verify_all_calls
from tests.small_models import compute_relative_error, make_images

MODEL_NAMES = ["deit_tiny_patch16_224", "vit_base_patch16_224", "swin_tiny_patch4_window7_224"]


def test_load_rejects_gpu_below_sm_80():
    with (
        mock.patch("torch.cuda.is_available", return_value=True),
        mock.patch("torch.cuda.get_device_capability", return_value=(7, 5)),
        pytest.raises(spq_kernels.DeviceError, match="sm_75.*sm_80"),
    ):
        spq.load("never read", device="cuda:77")


def make_full_size_models(name, config=None, **options):
    float_model = randomize(timm.create_model(name, **options).eval()).requires_grad_(False)
    return float_model, spq.quantize(copy.deepcopy(float_model), make_images(float_model, 16), config)


@pytest.mark.gpu
@pytest.mark.parametrize("config", [None, spq.Config(4, 4, scales="token")], ids=["w8a8", "w4a4"])
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_full_size_models_match_reference_at_each_batch_size(name, config):
    float_model, model = make_full_size_models(name, config)
    images = make_images(float_model, 70)
    model, images = model.cuda(), images.cuda()
    for batch_size in (1, 4, 70):
        with verify_all_calls():
            expected = model(images[:batch_size])
        assert all(torch.equal(model(images[:batch_size]), expected) for _ in range(4))  # replayed, then as a graph
    corrupted = images.clone()
    corrupted[::2] = torch.nan
    assert torch.equal(model(corrupted)[1::2], model(images)[1::2]) and model(corrupted)[::2].isnan().all()
    assert model(images[:0]).shape == (0, 1000)


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_compiled_full_size_models_match_eager(name):
    float_model, model = make_full_size_models(name)
    model, images = model.cuda(), make_images(float_model, 70).cuda()
    assert torch.equal(torch.compile(model, fullgraph=True)(images), model(images))


@pytest.mark.gpu
def test_concurrent_streams_run_without_host_synchronization():
    float_model, model = make_full_size_models("deit_tiny_patch16_224", depth=2)
    model, batches = model.cuda(), make_images(float_model, 32).cuda().split(4)
    expected = [model(batch) for batch in batches]
    torch.cuda.synchronize()

    def run_on_new_stream(batch):
        with torch.cuda.stream(torch.cuda.Stream()):
            return model(batch)

    torch.cuda.set_sync_debug_mode("error")
    try:
        with ThreadPoolExecutor(4) as threads:
            actual = list(threads.map(run_on_new_stream, batches))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert all(map(torch.equal, actual, expected))


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_model_runs_on_second_gpu():
    float_model, model = make_full_size_models("deit_tiny_patch16_224", depth=2)
    images = make_images(float_model, 2)
    assert compute_relative_error(model.to("cuda:1")(images.to("cuda:1")).cpu(), float_model(images)) < 0.06


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "options", "batch_size"),
    [
        ("vit_base_patch16_224", {"depth": 2}, 3560),
        ("swin_base_patch4_window7_224", {"depths": (2, 1, 1, 1)}, 1340),
    ],
)
def test_tensors_with_more_than_2_pow_31_elements_are_indexed_correctly(name, options, batch_size):
    if torch.cuda.mem_get_info()[0] < 14 * 2**30:
        pytest.skip("needs 14 GB of free GPU memory")
    float_model, model = make_full_size_models(name, **options)
    logits = model.cuda()(make_images(float_model, 1).half().cuda().expand(batch_size, -1, -1, -1))
    assert torch.equal(logits[0], logits[-1]) and logits.isfinite().all()
