"""Replay: an encoder call is recorded once, and replaying it equals running its ops one at a time."""

import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from contextvars import copy_context
from copy import deepcopy
from unittest import mock

import pytest
import timm
import torch
from torch.overrides import TorchFunctionMode

import spq_runtime as spq
from spq_kernels.ops import OpCall, intercept_ops
from spq_kernels.plans import cache
from spq_kernels.runtime import program_cache, recorder
from spq_kernels.runtime.launch import Buffer
from spq_kernels.runtime.program_cache import get_executor, override_executor
from spq_kernels.runtime.workspace import assign_offsets
from spq_kernels.testing.fake_device import DryRunExecutor
from spq_kernels.testing.verification import verify_all_calls
from spq_runtime.modules import replay
from spq_runtime.modules.blocks import QuantizedBlock
from spq_runtime.tools.benchmark.launch_listing import build_meta_model, make_meta_images
from tests.kernel_runner import DEVICE, MODE, RTX_3090, use_kernels
from tests.small_models import make_images, make_swin, make_vit, quantize_with_random_images

requires_driver = pytest.mark.skipif(MODE == "interpreter", reason="needs a GPU or TEST_KERNELS=ptx")


@pytest.fixture(scope="module")
def quantized_vit():
    torch.manual_seed(0)
    return quantize_with_random_images(make_vit(img_size=16, embed_dim=32, num_heads=1, dynamic_img_size=True))


@pytest.fixture
def model(quantized_vit):
    with use_kernels():
        yield deepcopy(quantized_vit).to(DEVICE)


@pytest.fixture
def get_recording_count(monkeypatch):
    monkeypatch.setattr(program_cache, "record_launches", mock.Mock(wraps=program_cache.record_launches))
    return lambda: sum(call.args[0].__name__ == "<lambda>" for call in program_cache.record_launches.call_args_list)


def make_batch(batch_size=2, image_size=16):
    return torch.randn(batch_size, 3, image_size, image_size, device=DEVICE)


def run_without_replay(function, *arguments):
    with intercept_ops(OpCall.run):
        return function(*arguments)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "method",
    [
        lambda model, x: model(x),
        lambda model, x: model.forward_features(x),
        lambda model, x: model.forward_intermediates(x, norm=True),
    ],
    ids=["forward", "features", "intermediates"],
)
def test_each_shape_is_recorded_once_and_outputs_are_not_overwritten(model, get_recording_count, method):
    inputs = [make_batch(), make_batch(), make_batch(1), make_batch(0), make_batch()]
    actual = [method(model, images) for images in inputs]
    assert get_recording_count() == 3
    assert_identical(actual, [run_without_replay(method, model, images) for images in inputs])


def test_features_only_swin_is_replayed(get_recording_count):
    model = quantize_with_random_images(
        make_swin(img_size=(12, 16), window_size=2, depths=(1, 1), features_only=True, out_indices=(0, 1))
    )
    with use_kernels():
        model, inputs = model.to(DEVICE), make_images(model, 2).to(DEVICE).split(1)
        assert_identical([model(images) for images in inputs], [run_without_replay(model, images) for images in inputs])
    assert get_recording_count() == 1


def test_output_is_independent_of_input_layout_and_dtype(model):
    images = make_batch().half().float()
    unaligned = torch.empty(images.numel() + 1, device=DEVICE)[1:].view_as(images).copy_(images)
    expected = model(images)
    for other in (unaligned, images.half(), images.to(memory_format=torch.channels_last), images.mT.contiguous().mT):
        assert_identical(model(other), expected)
    with torch.inference_mode(), torch.autocast(DEVICE, torch.bfloat16):
        assert_identical(model(images[:1].clone()), expected[:1])
    assert not model(images[:1]).is_inference()


def test_resampled_positions_follow_in_place_changes(model, get_recording_count):
    images = make_batch(1, 24)
    before = model(images)
    model.patch_embed.positions.mul_(2)
    after = model(images)
    assert get_recording_count() == 1 and not torch.equal(before, after)
    assert_identical(after, run_without_replay(model, images))


def round_trip_device(model):
    model._apply(lambda tensor: tensor.to("cpu", copy=True)).to(DEVICE).patch_embed.bias.add_(1)


def swap_data(model):
    model.patch_embed.bias.data = model.patch_embed.bias + 1


MODEL_EDITS = {
    "half": torch.nn.Module.half,
    "moved": round_trip_device,
    "data": swap_data,
    "buffer": lambda model: setattr(model.patch_embed, "bias", model.patch_embed.bias + 1),
    "in place": lambda model: model.patch_embed.bias.add_(1),
    "head": lambda model: setattr(model, "head", torch.nn.Linear(32, 10, device=DEVICE)),
    "head in place": lambda model: model.head.bias.add_(1),
    "norm": lambda model: setattr(model.norm, "eps", 1.0),
    "pooling": lambda model: setattr(model, "global_pool", "avg"),
    "pruned": lambda model: model.prune_intermediate_layers([0], prune_head=False),
    "hook": lambda model: model.blocks[0].register_forward_pre_hook(lambda _, inputs: inputs[0].flip(0)),
}


@pytest.mark.parametrize("change", MODEL_EDITS)
def test_model_edit_takes_effect_after_recording(model, change):
    images = make_batch()
    before = model(images)
    MODEL_EDITS[change](model)
    after = model(images)
    assert not torch.equal(after.float(), before)
    assert_identical(after, run_without_replay(model, images))


def test_block_hook_receives_real_values_at_every_call(model):
    images, observed = make_batch(1), []
    model(images)
    hook = model.blocks[0].register_forward_hook(lambda _, __, output: observed.append(output))
    assert_identical(model(images), model(images))
    hook.remove()
    model(images)
    assert len(observed) == 2 and torch.equal(*observed)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("vit_tiny_patch16_224", {"depth": 1}),
        ("swin_tiny_patch4_window7_224", {"depths": (1, 1, 1, 1)}),
        ("vit_tiny_r_s16_p8_224", {"depth": 1}),
    ],
    ids=["vit", "swin", "hybrid"],
)
def test_builtin_modules_are_replayed_regardless_of_module_path(name, options, monkeypatch):
    with override_executor(DryRunExecutor(RTX_3090)):
        model = build_meta_model(timm.create_model(name, device="meta", **options))
        for module_type in set(map(type, model.encoder.modules())) - {torch.nn.ModuleDict, torch.nn.ModuleList}:
            monkeypatch.setattr(module_type, "__module__", "relocated")
        model(make_meta_images(model, 1))
    assert len(model.encoder.replay_cache.programs) == 1


@pytest.mark.parametrize("module_path", [__name__, QuantizedBlock.__module__], ids=["user path", "spq path"])
def test_subclass_of_builtin_module_disables_replay(model, get_recording_count, module_path):
    residuals = []

    class ObservedBlock(QuantizedBlock):
        __module__ = module_path

        def forward(self, state, *arguments):
            residuals.append(state.residual.clone())
            return super().forward(state, *arguments)

    model.blocks[0].__class__ = ObservedBlock
    images = make_batch(1)
    assert_identical(model(images), model(images))
    assert get_recording_count() == 0
    assert len(residuals) == 2 and torch.equal(*residuals)


@pytest.mark.parametrize("copy", [deepcopy, lambda model: pickle.loads(pickle.dumps(model))], ids=["copy", "pickle"])
def test_copied_model_does_not_share_programs(model, copy):
    images = make_batch(1)
    expected, other = model(images), copy(model)
    other.patch_embed.bias.add_(1)
    assert not torch.equal(other(images), expected) and torch.equal(model(images), expected)


def test_program_cache_is_bounded_and_freed_with_model(monkeypatch):
    monkeypatch.setattr(replay, "PROGRAM_CACHE_CAPACITY", 5)
    with override_executor(DryRunExecutor(RTX_3090)):
        model = build_meta_model(timm.create_model("vit_tiny_patch16_224", depth=1, device="meta"))
        for size in range(1, 12):
            model(make_meta_images(model, size))
    assert len(model.encoder.replay_cache.programs) == 5
    weight = weakref.ref(model.patch_embed.weight)
    del model
    assert weight() is None


def test_workspace_is_reused_and_live_buffers_do_not_overlap():
    generator = torch.Generator().manual_seed(0)
    buffers = [Buffer(int(size)) for size in torch.randint(1, 10**6, (60,), generator=generator)]
    uses = [[buffers[step + 3], buffers[step + int(torch.randint(3, (), generator=generator))]] for step in range(57)]
    size = assign_offsets(uses)
    steps = {buffer: [index for index, used in enumerate(uses) if buffer in used] for buffer in buffers}
    for step in range(len(uses)):
        live = sorted(
            (x.offset, x.offset + x.size)
            for x, used_steps in steps.items()
            if used_steps and used_steps[0] <= step <= used_steps[-1]
        )
        assert all(end <= start for (_, end), (start, _) in zip(live, [*live[1:], (size, 0)], strict=True))
    assert size < 5 * 10**6 and all(buffer.offset % 512 == 0 for buffer in buffers)


class ScriptedAllocator(TorchFunctionMode):
    """Emulates PyTorch's caching allocator for workspaces, which it fills with random bytes.

    `order` has one letter per allocation. Allocations with the same letter return the same block.
    """

    def __init__(self, order):
        super().__init__()
        self.order, self.blocks = iter(order), {}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function is not torch.empty or result.dtype != torch.uint8:
            return result
        return self.blocks.setdefault(next(self.order), result).random_()


@requires_driver
def test_graph_is_built_for_repeated_workspace_address(model):
    inputs, driver = [make_batch(1) for _ in range(6)], get_executor(torch.empty(0, device=DEVICE).device).driver
    expected = [run_without_replay(model, images) for images in inputs]
    with (
        mock.patch.object(driver, "build_graph", wraps=driver.build_graph) as build_graph,
        mock.patch.object(driver, "launch_graph", wraps=driver.launch_graph) as launch_graph,
        ScriptedAllocator("aababa"),
    ):
        assert_identical([model(images) for images in inputs], expected)
    assert (build_graph.call_count, launch_graph.call_count) == (2, 4)


@requires_driver
def test_graphs_of_evicted_workspaces_are_destroyed(model):
    images, executor = make_batch(1), get_executor(torch.empty(0, device=DEVICE).device)
    gc.collect()
    with (
        mock.patch.object(executor.driver, "destroy_graph", wraps=executor.driver.destroy_graph) as destroy_graph,
        ScriptedAllocator("aabcdefghii"),
    ):
        actual = [model(images) for _ in range(11)]
    assert destroy_graph.call_count == 1
    assert_identical(actual, actual[:1] * 11)


@contextmanager
def capture_user_graph():
    """Yield a function that replays the launches made inside the context."""
    if MODE == "gpu":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            yield graph.replay
    else:
        with (
            get_executor(torch.device("cpu")).api.capture_stream() as replay_graph,
            ScriptedAllocator("a") as allocator,
        ):
            yield lambda: (allocator, replay_graph())


@requires_driver
@pytest.mark.parametrize("warmup_count", [0, 3])
def test_forward_can_be_captured_in_user_graph(model, warmup_count):
    images = make_batch()
    for _ in range(warmup_count):
        model(images)
    with capture_user_graph() as replay_graph:
        logits = model(images)
    images.copy_(make_batch())
    replay_graph()
    assert_identical(logits, model(images))


@requires_driver
@pytest.mark.parametrize("capturing", [False, True])
def test_graphs_of_deleted_model_are_destroyed_outside_capture(model, capturing):
    images, other = make_batch(1), deepcopy(model)
    driver = get_executor(images.device).driver
    with ScriptedAllocator("baa"):
        expected = [model(images), other(images), other(images)][0]
    gc.collect()
    with mock.patch.object(driver, "destroy_graph", wraps=driver.destroy_graph) as destroy:
        with capture_user_graph() if capturing else nullcontext():
            del other
            gc.collect()
            if capturing:
                model(images)
            assert destroy.call_count == (0 if capturing else 1)
        assert_identical(model(images), expected)
    assert destroy.call_count == 1


@requires_driver
def test_concurrent_streams_match_sequential_outputs(model):
    inputs = [make_batch(size) for size in (1, 2) * 8]

    def run_on_new_stream(images):
        with torch.cuda.stream(torch.cuda.Stream()) if MODE == "gpu" else nullcontext():
            return model(images).cpu()

    expected = [run_without_replay(model, images).cpu() for images in inputs]
    with ThreadPoolExecutor(4) as pool:
        actual = [pool.submit(copy_context().run, run_on_new_stream, images) for images in inputs]
    assert_identical([future.result() for future in actual], expected)


@pytest.mark.parametrize(
    ("make_model", "settings"),
    [
        (make_vit, {"weight_bits": 4, "activation_bits": 4}),
        pytest.param(make_vit, {"weight_bits": 2, "activation_bits": 3, "scales": "token"}, marks=pytest.mark.slow),
        pytest.param(make_swin, {"weight_bits": 3, "activation_bits": 3, "scales": "token"}, marks=pytest.mark.slow),
    ],
    ids=["w4a4", "w2a3", "swin w3a3"],
)
def test_packed_model_matches_int8_model(make_model, settings, tmp_path):
    sizes = {"num_heads": 1, "patch_size": 8} if make_model is make_vit else {"window_size": 2, "depths": (1, 1)}
    int8_model = quantize_with_random_images(
        make_model(img_size=16, embed_dim=64 if make_model is make_vit else 32, **sizes), **settings
    )
    spq.save(int8_model, tmp_path / "int8")
    images, state = make_batch(), deepcopy(int8_model.state_dict())
    with use_kernels() as launches:
        packed_model = spq.load(tmp_path / "int8", DEVICE)
        if not get_executor(images.device).target.has_int4:
            pytest.skip("needs int4 tensor cores")
        with verify_all_calls():
            actual = packed_model(images)
        assert {
            launch.cost.operand_bits
            for launch in launches
            if "residual" in launch.name or launch.name in ("qkv", "fc1")
        } == {4}
        with mock.patch("spq_runtime.modules.blocks.prefers_packed", return_value=False):
            assert_identical(int8_model.to(DEVICE)(images), actual)
        assert_identical(packed_model(images), actual)

        def get_weight_codes(model):
            return [buffer for name, buffer in model.named_buffers() if name.endswith(".codes")]

        assert 2 * sum(x.nbytes for x in get_weight_codes(packed_model)) == sum(
            x.nbytes for x in get_weight_codes(int8_model)
        )
        torch.testing.assert_close(packed_model.state_dict(), state, rtol=0, atol=0, check_device=False)
        addresses = [x.zero_().data_ptr() for x in get_weight_codes(packed_model)]
        packed_model.load_state_dict(state)
        assert_identical(packed_model(images), actual)
        assert addresses == [x.data_ptr() for x in get_weight_codes(packed_model)]
        spq.save(packed_model, tmp_path / "packed")
    assert_identical(spq.load(tmp_path / "packed").state_dict(), state)
    assert {x.dtype for x in get_weight_codes(packed_model.cpu())} == {torch.int8}


@pytest.mark.gpu
@pytest.mark.unproven
@pytest.mark.parametrize("batch_size", [1, 24])
def test_pdl_output_is_unchanged_under_concurrent_load(batch_size, monkeypatch):
    if not get_executor(make_batch().device).target.has_pdl:
        pytest.skip("needs sm_90")
    model = quantize_with_random_images(
        make_vit(img_size=224, patch_size=16, embed_dim=384, num_heads=6, depth=4)
    ).cuda()
    inputs = [make_batch(batch_size, 224) for _ in range(4)]
    load_matrix, side_stream = torch.randn(4096, 4096).cuda(), torch.cuda.Stream()
    get_default_plan, results = cache.get_plan, []
    for use_pdl in (False, True):
        monkeypatch.setattr(recorder, "get_plan", lambda *x, flag=use_pdl: get_default_plan(*x)._replace(use_pdl=flag))
        cache.clear_plan_cache()
        results.append([model(images) for images in inputs])
    expected = results[0]
    side_stream.wait_stream(torch.cuda.current_stream())
    for _ in range(100):
        with torch.cuda.stream(side_stream):
            load_matrix @ load_matrix
        assert_identical([model(images) for images in inputs], expected)


@pytest.mark.parametrize("image_size", [16, 24])
def test_first_call_can_be_part_of_an_outer_recording(quantized_vit, image_size):
    """The tuner records a model that has never run."""
    model, images = deepcopy(quantized_vit), torch.randn(1, 3, image_size, image_size)
    model.load_state_dict(model.state_dict())
    with override_executor(DryRunExecutor(RTX_3090)):
        recording = recorder.record_launches(model, (images,), images.device, RTX_3090)
    assert recording.launches and (recording.steps == recording.launches) == (image_size == 16)
