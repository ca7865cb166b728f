"""Tests of `graphed`. Most also run on the CPU, with a fake graph whose replays overwrite the same output buffers."""

import gc
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from copy import deepcopy
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from torch.utils._pytree import tree_leaves

import spq_runtime as spq
from spq_runtime import cuda_graph
from spq_runtime.utils.graph_capture import CapturedGraph, capture_graph
from tests.small_models import make_images, make_vit, quantize_with_random_images


def _capture_fake_graph(function, device, sibling=None):
    model, outputs = getattr(function.func, "__self__", function.func), function()
    # A graph holds addresses: it reads tensors that are modified in place, but not their replacements.
    shared_tensors = {id(x): x.detach() for x in (*model.parameters(), *model.buffers())}
    captured_function = deepcopy(function.func, shared_tensors)

    def replay():
        with torch.no_grad():
            for buffer, value in zip(tree_leaves(outputs), tree_leaves(captured_function(*function.args)), strict=True):
                buffer.copy_(value)

    return CapturedGraph(SimpleNamespace(replay=replay), function, outputs, None)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param == "cpu":
        monkeypatch.setattr(cuda_graph, "capture_graph", _capture_fake_graph)
        monkeypatch.setattr(cuda_graph, "_needs_graph", lambda images: images.numel() > 0)
        monkeypatch.setattr(torch.Tensor, "record_stream", lambda *_: None)
        for name in ("Event", "current_stream", "device"):
            monkeypatch.setattr(torch.cuda, name, MagicMock())
    monkeypatch.setattr(cuda_graph, "capture_graph", MagicMock(wraps=cuda_graph.capture_graph))
    return request.param


@pytest.fixture(scope="module")
def quantized_model():
    return quantize_with_random_images(make_vit(depth=1))


@pytest.fixture
def model(quantized_model, device):
    return deepcopy(quantized_model).to(device)


def make_batches(model, *sizes):
    return [make_images(model, size).to(next(model.parameters()).device) for size in sizes]


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_replay_outputs_match_direct_calls_and_are_not_overwritten(model):
    graphed_model, inputs = spq.graphed(model), make_batches(model, 2, 2, 5, 0, 2, 5, 1)
    inputs += [inputs[0].half(), inputs[1].contiguous(memory_format=torch.channels_last), inputs[0].mT]
    assert_equal([graphed_model(images) for images in inputs], [model(images) for images in inputs])
    assert cuda_graph.capture_graph.call_count == 4


def test_forward_features_uses_separate_graphs(model):
    graphed_model, inputs = spq.graphed(model), make_batches(model, 2, 2, 3)
    actual = [(graphed_model.forward_features(images), graphed_model(images)) for images in inputs]
    assert_equal(actual, [(model.forward_features(images), model(images)) for images in inputs])
    assert cuda_graph.capture_graph.call_count == 4
    model.half()
    assert_equal(graphed_model.forward_features(inputs[0]), model.forward_features(inputs[0]))
    with pytest.raises(spq.UnsupportedModelError, match="Sequential has no forward_features"):
        spq.graphed(torch.nn.Sequential(model).eval()).forward_features(inputs[0])


def test_replay_returns_feature_lists(device):
    model = quantize_with_random_images(make_vit(features_only=True, out_indices=(0, 1))).to(device)
    graphed_model, inputs = spq.graphed(model), make_batches(model, 2, 2)
    assert_equal([graphed_model(images) for images in inputs], [model(images) for images in inputs])


def test_graph_captured_in_inference_mode_replays_outside_it(device):
    model = make_vit().to(device)
    graphed_model, (first, second) = spq.graphed(model), make_batches(model, 2, 2)
    with torch.inference_mode():
        torch.testing.assert_close(graphed_model(first.clone()), model(first))
    actual = graphed_model(second)
    torch.testing.assert_close(actual, model(second))
    assert not actual.requires_grad and cuda_graph.capture_graph.call_count == 1


def _replace_buffer(model):
    model.patch_embed.bias = model.patch_embed.bias + 1


def _move_to_cpu_and_back(model):
    device = model.anchor.device
    model._apply(lambda tensor: tensor.to("cpu", copy=True)).to(device).head.bias.add_(1)


def _replace_head(model):
    model.head = torch.nn.Linear(model.num_features, 3, device=model.anchor.device).requires_grad_(False)


@pytest.mark.parametrize("change", [torch.nn.Module.half, _replace_buffer, _move_to_cpu_and_back, _replace_head])
def test_modified_model_is_recaptured(model, change):
    graphed_model, inputs = spq.graphed(model), make_batches(model, 2, 3)
    list(map(graphed_model, inputs))
    change(model)
    assert_equal([graphed_model(images) for images in inputs * 2], [model(images) for images in inputs * 2])
    assert cuda_graph.capture_graph.call_count == 4


def test_in_place_weight_update_reuses_graph(model):
    graphed_model, (images,) = spq.graphed(model), make_batches(model, 2)
    graphed_model(images)
    model.head.bias.add_(1)
    assert_equal(graphed_model(images), model(images))
    assert cuda_graph.capture_graph.call_count == 1


def test_concurrent_calls_on_separate_streams_match_direct_calls(model, device):
    graphed_model, inputs = spq.graphed(model), make_batches(model, *[2, 3] * 8)
    expected = [model(images).cpu() for images in inputs]

    def call_on_new_stream(images):
        with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else nullcontext():
            return graphed_model(images).cpu()

    with ThreadPoolExecutor(4) as pool:
        assert_equal(list(pool.map(call_on_new_stream, inputs)), expected)


def test_graphed_model_works_after_invalid_batch(model):
    graphed_model, (images,) = spq.graphed(model), make_batches(model, 2)
    with pytest.raises(spq.DataError, match="32x32"):
        graphed_model(images[..., :16])
    assert_equal(graphed_model(images), model(images))


def test_cpu_tensors_bypass_capture(quantized_model, monkeypatch):
    monkeypatch.setattr(cuda_graph, "capture_graph", None)
    images = make_images(quantized_model, 2)
    assert_equal(spq.graphed(quantized_model)(images), quantized_model(images))


def test_graphed_rejects_invalid_models_and_inputs():
    images = torch.zeros(1, 3, 32, 32)
    with pytest.raises(spq.UnsupportedModelError, match="Module"):
        spq.graphed(print)
    with pytest.raises(spq.DataError, match="list"):
        spq.graphed(make_vit())([images])
    with pytest.raises(spq.UnsupportedModelError, match="eval"):
        spq.graphed(make_vit().train())(images)
    with pytest.raises(spq.UnsupportedModelError, match="detach"):
        spq.graphed(make_vit())(images.requires_grad_())


def test_garbage_collection_is_disabled_only_during_capture(monkeypatch):
    for name in ("Stream", "CUDAGraph", "current_stream", "device", "stream", "graph"):
        monkeypatch.setattr(torch.cuda, name, MagicMock())
    assert capture_graph(gc.isenabled, torch.device("cuda")).outputs is False
    assert gc.isenabled()
    with pytest.raises(ZeroDivisionError):
        capture_graph(lambda: 1 / gc.isenabled(), torch.device("cuda"))
    assert gc.isenabled()


@pytest.mark.gpu
def test_capture_executes_only_warmup_calls_and_shares_pool():
    counter = torch.zeros(1, device="cuda")
    first = capture_graph(lambda: counter.add_(1), counter.device, warmup_count=3, stream_priority=0)
    second = capture_graph(lambda: counter.add_(10), counter.device, first)
    assert counter.item() == 23
    first.graph.replay()
    second.graph.replay()
    assert counter.item() == 34 and second.graph.pool() == first.graph.pool()


@pytest.mark.gpu
def test_autocast_uses_separate_graph():
    model = make_vit().cuda()
    graphed_model, (images,) = spq.graphed(model), make_batches(model, 2)
    for enabled in (True, False, True):
        with torch.autocast("cuda", enabled=enabled):
            torch.testing.assert_close(graphed_model(images), model(images))


@pytest.mark.gpu
@pytest.mark.parametrize("scales", ["token", "minmax", "percentile"])
def test_graph_captures_every_launch(scales):
    model = quantize_with_random_images(make_vit(), scales=scales).cuda()
    graphed_model, inputs = spq.graphed(model), make_batches(model, 3, 3, 3)
    assert_equal([graphed_model(images) for images in inputs], [model(images) for images in inputs])


@pytest.mark.gpu
def test_capture_succeeds_with_empty_kernel_cache(quantized_model, tmp_path):
    spq.save(quantized_model, tmp_path / "model.safetensors")
    script = """
import sys, torch, spq_runtime as spq
model, images = spq.load(sys.argv[1], device="cuda"), torch.randn(2, 3, 32, 32).cuda()
assert torch.equal(spq.graphed(model)(images), model(images))
"""
    environment = os.environ | {
        "TRITON_CACHE_DIR": str(tmp_path / "triton"),
        "SPQ_CACHE": str(tmp_path / "tiles"),
    }
    subprocess.run([sys.executable, "-c", script, tmp_path / "model.safetensors"], env=environment, check=True)
    assert not (tmp_path / "tiles").exists()  # capture does not autotune


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_model_moved_to_second_gpu_is_recaptured(quantized_model):
    model = deepcopy(quantized_model)
    graphed_model = spq.graphed(model)
    for device in ("cuda:0", "cuda:1"):
        inputs = make_batches(model.to(device), 2, 2)
        assert_equal([graphed_model(images) for images in inputs], [model(images) for images in inputs])
    assert torch.cuda.current_device() == 0


def test_hook_that_returns_none_is_rejected(model):
    graphed_model, (images,) = spq.graphed(model), make_batches(model, 2)
    graphed_model(images)
    handle = model.norm.register_forward_hook(lambda *_: None)
    with pytest.raises(spq.UnsupportedModelError, match="hook on norm"):
        graphed_model(images)
    handle.remove()
    model.norm.register_forward_hook(lambda _, __, output: -output)
    assert_equal(graphed_model(images), model(images))


@pytest.mark.parametrize(("owner", "name", "value"), [("", "global_pool", "avg"), ("norm", "eps", 0.5)])
def test_changed_attribute_is_recaptured(model, owner, name, value):
    graphed_model, (images,) = spq.graphed(model), make_batches(model, 2)
    before = graphed_model(images)
    setattr(model.get_submodule(owner), name, value)
    assert_equal([graphed_model(images), graphed_model(images)], [model(images)] * 2)
    assert not torch.equal(before, model(images)) and cuda_graph.capture_graph.call_count == 2
