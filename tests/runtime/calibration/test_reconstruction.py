"""Tests of the training loop: CUDA graph replay of a step, and holdout validation of the scale trend."""

import copy

import pytest
import torch

import spq_runtime as spq
from spq_kernels.torch_compat import TorchDispatchMode, tree_leaves, tree_map_only
from spq_runtime.calibration import pipeline, predictor, reconstruction, training_loop, trend_training
from spq_runtime.modules.quantized_layers import count_predicted_sites
from tests.small_models import compute_relative_error, get_case_id, make_images, make_swin, make_vit

pytestmark = pytest.mark.usefixtures("no_gradients")

aten = torch.ops.aten
SYNCHRONIZING_OPS = {aten._local_scalar_dense.default, aten.nonzero.default, aten.lift_fresh.default}


class FakeCudaGraph(TorchDispatchMode):
    """Emulates a CUDA graph: it replays the ops of one call on the same tensors, without running the Python code."""

    def __init__(self, step):
        super().__init__()
        self.step, self.calls = step, []

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        assert op not in SYNCHRONIZING_OPS, op
        results = op(*arguments, **keywords or {})
        if op.namespace == "aten":
            self.calls.append((op, (arguments, keywords or {}), tree_leaves(results)))
        return results

    def replay(self):
        if not self.calls:
            with self:
                return self.step()
        replayed_tensors = {}
        for op, operands, recorded in self.calls:
            arguments, keywords = tree_map_only(torch.Tensor, lambda x: replayed_tensors.get(id(x), x), operands)
            replayed_tensors.update(zip(map(id, recorded), tree_leaves(op(*arguments, **keywords)), strict=True))
        return None


def make_small_vit():
    return make_vit(depth=2, img_size=16)


def make_small_swin():
    return make_swin(img_size=(12, 16), window_size=2, depths=(2, 1))


def make_small_beit():
    return make_vit("beit_base_patch16_224", depth=1, img_size=16)


@pytest.mark.parametrize(
    ("make_model", "method"),
    [(make_small_vit, method) for method in ("fast", "brecq", "qdrop", "adalog", "is-vit")]
    + [(make_small_swin, "qdrop"), (make_small_swin, "fast"), (make_small_beit, "is-vit")],
    ids=get_case_id,
)
def test_replayed_training_matches_eager_training(make_model, method, monkeypatch):
    float_model, graphs, capture_step = make_model(), [], training_loop.capture_step
    images, config = make_images(float_model), spq.Config(4, 4, 4, method=method, iterations=16)
    expected = spq.quantize(copy.deepcopy(float_model), images, config, device="cpu").state_dict()

    def capture_fake_graph(step, device):
        graphs.append(FakeCudaGraph(capture_step(step, device)))
        return graphs[-1].replay

    monkeypatch.setattr(training_loop, "capture_step", capture_fake_graph)
    actual = spq.quantize(float_model, images, config, device="cpu").state_dict()
    assert graphs and all(graph.calls for graph in graphs)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["fast", "brecq", "qdrop", "adalog", "is-vit"])
def test_cuda_graph_training_matches_eager_training(method, monkeypatch):
    float_model = make_small_vit()
    images, config = make_images(float_model), spq.Config(4, 4, 4, method=method, iterations=16)
    actual = spq.quantize(copy.deepcopy(float_model), images, config, device="cuda").state_dict()
    monkeypatch.setattr(training_loop, "WARMUP_STEP_COUNT", 10**9)
    torch.testing.assert_close(actual, spq.quantize(float_model, images, config, device="cuda").state_dict())


def test_batch_indices_cover_images_equally():
    indices = training_loop.make_batch_indices(12, steps=9, batch_size=4, generator=torch.Generator().manual_seed(0))
    assert indices.shape == (9, 4) and indices.flatten().bincount().tolist() == [3] * 12


def test_drop_masks_are_unbiased_and_uncorrelated():
    pool = reconstruction.DropMaskPool(torch.Generator().manual_seed(0), torch.device("cpu"))
    template = torch.empty(70, 301)
    first, second = pool(template), pool(template)
    assert abs(first.mean() - 0.5) < 0.02 and abs((first == second).float().mean() - 0.5) < 0.02


@pytest.mark.parametrize(("best", "expected"), [(1.0, 1.0), (0.5, 0.5), (0.0, 0.0), (-1.0, 0.0)])
def test_shrinkage_factor_minimizes_holdout_error(best, expected):
    noise = 0.01 * torch.randn(16)
    actual = predictor.select_shrinkage_factor(lambda factor: (factor - best) ** 2 + factor * noise, standard_errors=1)
    assert actual == expected


def quantize_small_vit(**settings):
    torch.manual_seed(0)
    float_model = make_vit(depth=1)
    return spq.quantize(float_model, make_images(float_model, 64), spq.Config(4, 4, 4, iterations=8, **settings))


def get_coefficients(model):
    return [site.coefficients for site in model.blocks[0].sites.values()]


@pytest.mark.parametrize(("predictor_fit", "coefficient_count"), [("validated", 1), ("paper", 3)])
def test_only_the_paper_fit_evaluates_trends_during_the_method(predictor_fit, coefficient_count, monkeypatch):
    """A polynomial with zero trend rounds its gradient differently, which a small model does not reveal."""
    counts, calibrate = [], pipeline.METHODS["qdrop"]

    def count_coefficients(context):
        counts.append(len(context.network.layers[0].sites["attn_in"].compute_coefficients()))
        calibrate(context)

    monkeypatch.setitem(pipeline.METHODS, "qdrop", count_coefficients)
    model = quantize_small_vit(method="qdrop", predictor_fit=predictor_fit)
    assert counts == [coefficient_count] and len(model.blocks[0].sites["attn_in"].coefficients) == 3


@pytest.mark.parametrize("method", ["brecq", "qdrop", "adalog", "is-vit"])
def test_harmful_trends_leave_the_static_model(method, monkeypatch):
    def corrupt_trends(layer_context, _):
        for site in layer_context.layer.sites.values():
            site.trend[0] = 20 * site.has_trend

    monkeypatch.setattr(trend_training, "reconstruct_layer", corrupt_trends)
    static, predicted = (quantize_small_vit(method=method, scales=scales) for scales in ("static", "predicted"))
    images = make_images(static)
    assert count_predicted_sites(predicted) == (0, 8) and torch.equal(predicted(images), static(images))
    assert [x[0] for x in get_coefficients(predicted)] == [x[0] for x in get_coefficients(static)]


def test_trends_preserve_each_mean_scale(monkeypatch):
    all_ranges, reconstruct_layer = [], trend_training.reconstruct_layer

    def record_ranges(layer_context, settings):
        all_ranges.extend(batch.ranges for batch in layer_context.inputs)
        reconstruct_layer(layer_context, settings)

    monkeypatch.setattr(trend_training, "reconstruct_layer", record_ranges)
    monkeypatch.setattr(trend_training, "select_shrinkage_factor", lambda *_, **__: 1.0)
    static, predicted = (quantize_small_vit(method="qdrop", scales=scales) for scales in ("static", "predicted"))
    mean_powers = predictor.make_polynomial_features(torch.cat(all_ranges), 2).mean(0)
    assert sum(map(len, all_ranges)) == 28 and count_predicted_sites(predicted) == (8, 8)  # half of 56 images
    mean_scales = torch.stack(get_coefficients(predicted)) @ mean_powers
    torch.testing.assert_close(mean_scales, torch.cat(get_coefficients(static)))


def test_useful_trends_are_kept():
    """The images differ in contrast, and the norms pass that on to the activations."""
    float_model = make_vit(depth=1, global_pool="avg")
    for tensor in (float_model.pos_embed, *float_model.patch_embed.parameters()):
        tensor.mul_(0.1)
    for norm in (float_model.blocks[0].norm1, float_model.blocks[0].norm2):
        norm.eps = 1.0  # far above the variance, so that the norm is nearly linear
        norm.weight.mul_(10)
    images = make_images(float_model, 192) * torch.linspace(0.1, 3, 192)[torch.randperm(192), None, None, None]
    errors = []
    for scales in ("static", "predicted"):
        config = spq.Config(8, 3, method="qdrop", scales=scales, iterations=200)
        model = spq.quantize(copy.deepcopy(float_model), images[:128], config)
        errors.append(compute_relative_error(model(images[128:]), float_model(images[128:])))
    assert errors[1] < 0.95 * errors[0]


def test_paper_fit_trains_every_coefficient_without_holdout(monkeypatch):
    monkeypatch.setattr(pipeline, "train_trends", None)
    static, paper = (
        quantize_small_vit(method="is-vit", predictor_fit="paper", scales=scales) for scales in ("static", "predicted")
    )
    assert count_predicted_sites(paper) == (7, 8)  # the softmax's levels are fixed
    assert paper.blocks[0].sites["hidden"].coefficients[0] != static.blocks[0].sites["hidden"].coefficients[0]


def test_paper_fit_needs_a_published_method():
    with pytest.raises(spq.ConfigError, match="predictor_fit='paper'.*method='fast'"):
        spq.Config(predictor_fit="paper")


@pytest.mark.parametrize("class_count", [0, 10])
def test_distillation_reduces_error_and_keeps_codes(class_count):
    float_model = make_vit(depth=2, img_size=16, num_classes=class_count)
    images = make_images(float_model, 192)
    initial, distilled = (
        spq.quantize(copy.deepcopy(float_model), images[:64], spq.Config(2, 3, iterations=steps)) for steps in (0, 80)
    )
    errors = [compute_relative_error(model(images[64:]), float_model(images[64:])) for model in (initial, distilled)]
    assert errors[1] < 0.97 * errors[0]
    for name, codes in initial.state_dict().items():
        assert not name.endswith(".codes") or torch.equal(codes, distilled.state_dict()[name])
