"""Tests that each method's quantized model matches its calibration, on the reference ops and on the kernels."""

import copy
from typing import get_args
from unittest import mock

import pytest
import torch

import spq_runtime as spq
from spq_kernels.testing.verification import verify_all_calls
from spq_runtime import models
from spq_runtime.calibration import pipeline, predictor, reconstruction, scale_search
from spq_runtime.calibration.convert import build_fake_quant_model
from spq_runtime.calibration.fake_quantizers import FakeQuantizer
from spq_runtime.calibration.layer_checkpoints import LayerCheckpoints
from spq_runtime.calibration.methods import qdrop
from spq_runtime.config import Method
from spq_runtime.specs.architecture import QuantizerSpec
from tests.kernel_runner import DEVICE, use_kernels
from tests.runtime.calibration.simulation import assert_simulates
from tests.small_models import (
    compute_relative_error,
    get_case_id,
    make_images,
    make_swin,
    make_vit,
    quantize_with_random_images,
)

METHODS = list(get_args(Method))
pytestmark = pytest.mark.usefixtures("no_gradients")


def calibrate_small_model(float_model, **settings):
    config, source = spq.Config(**settings), models.get_family(float_model).read(float_model)
    network = pipeline.prepare_fake_quant_model(float_model, source, config, torch.device("cpu"))
    pipeline.calibrate_model(network, make_images(float_model, 16), config, LayerCheckpoints(None, ""))
    return network, pipeline.build_quantized_model(float_model, source, network, config)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(("make_model", "bits"), [(make_vit, (4, 4, 4)), (make_vit, (2, 3, 3)), (make_swin, (5, 5, 6))])
def test_quantized_model_matches_fake_quant_model(method, make_model, bits):
    float_model = (
        make_model(depth=1, img_size=16)
        if make_model is make_vit
        else make_model(img_size=16, window_size=2, depths=(2, 1))
    )
    names = ("weight_bits", "activation_bits", "attention_bits")
    network, model = calibrate_small_model(
        float_model, method=method, iterations=6, **dict(zip(names, bits, strict=True))
    )
    images = make_images(float_model, 8)
    assert_simulates(network, model, images)
    for layer in model.encoder.layers:
        for linear in layer.linears.values():
            assert max(len(row.unique()) for row in linear.codes) <= 2 ** bits[0]
            assert (linear.codes.amax(1).int() - linear.codes.amin(1)).max() < max(16, 2 ** bits[0])

    rebuilt = build_fake_quant_model(model)
    for layer in rebuilt.layers:
        for site in layer.sites.values():
            site.active = True
    assert_simulates(rebuilt, model, images)


def test_comparison_detects_corruption_of_any_tensor():
    float_model = make_swin(img_size=16, window_size=2, depths=(1, 1))
    network, model = calibrate_small_model(float_model, method="qdrop", iterations=6, weight_bits=5, activation_bits=5)
    images, tensors = make_images(float_model, 8), model.encoder.state_dict()
    assert_simulates(network, model, images)
    # Unpadded windows never read `padding`, and scaling cannot corrupt a tensor of zeros.
    for name in (name for name, x in tensors.items() if x.any() and not name.endswith("padding")):
        corrupted = tensors[name] * 1.1 if tensors[name].is_floating_point() else tensors[name].roll(1)
        corrupted_model = copy.deepcopy(model)
        corrupted_model.encoder.load_state_dict(tensors | {name: corrupted})
        with pytest.raises(AssertionError):
            assert_simulates(network, corrupted_model, images)
            pytest.fail(f"{name} was corrupted but not detected")


SLOW_KERNEL_CASES = (
    [(make_vit, {"scales": scales}) for scales in ("static", "token", "minmax", "percentile")]
    + [(make_swin, {"scales": scales}) for scales in ("token", "minmax")]
    + [(make_vit, {"method": method, "iterations": 0, "activation_bits": 4, "attention_bits": 4}) for method in METHODS]
    + [
        (make_vit, {"statistic": "percentile"}),
        (make_vit, {"scales": "token", "activation_bits": 5, "attention_bits": 5}),
    ]
)


@pytest.mark.parametrize(
    ("make_model", "settings"),
    [(make_model, {"scales": "predicted"}) for make_model in (make_vit, make_swin)]
    + [pytest.param(*case, marks=pytest.mark.slow) for case in SLOW_KERNEL_CASES],
    ids=get_case_id,
)
def test_quantized_model_runs_on_kernels(make_model, settings):
    float_model = (
        make_model(img_size=16)
        if make_model is make_vit
        else make_model(img_size=(12, 16), window_size=2, depths=(2, 1))
    )
    model, images = quantize_with_random_images(copy.deepcopy(float_model), **settings), make_images(float_model, 3)
    model, images = model.to(DEVICE), images.to(DEVICE)
    with use_kernels():
        with verify_all_calls() as names:
            op_by_op = model(images)
        assert torch.equal(model(images), op_by_op)  # replays the recorded program
    assert {"embed_patches", "linear_qkv", "attention", "linear_residual", "dense"} <= set(names)


@pytest.mark.parametrize("method", [method for method in METHODS if method != "fast"])
def test_training_reduces_error_and_fits_polynomial(method):
    float_model = make_vit(depth=1, global_pool="avg")
    images, settings = make_images(float_model, 64), {"method": method, "weight_bits": 3, "activation_bits": 5}
    settings["predictor_fit"] = "paper"
    untrained, trained = (
        spq.quantize(copy.deepcopy(float_model), images, spq.Config(iterations=n, **settings)) for n in (0, 150)
    )
    expected = float_model.forward_features(images)
    initial_error, trained_error = (
        compute_relative_error(model.forward_features(images), expected) for model in (untrained, trained)
    )
    assert trained_error < 0.97 * initial_error
    before, after = (model.blocks[0].sites["attn_out"].coefficients for model in (untrained, trained))
    assert before[0] > 0 and (before[1:] == 0).all() and (after[1:] != 0).all()


def test_predictor_fits_trend_and_ignores_noise():
    ranges = torch.linspace(-1.5, 1.5, 64)[torch.randperm(64), None]
    for slope in (0.3, 0.0):
        site = FakeQuantizer(QuantizerSpec(bits=4, degree=1), 64, 0)
        sample = scale_search.draw_sample([torch.randn(64, 40, 64) * (1 + slope * ranges[..., None])], ranges)
        predictor.fit_predictor(scale_search.search_scale(site, sample))
        assert slope / 3 <= site.trend[0].item() <= 1.1 * slope  # shrinkage may reduce the slope


def test_scale_search_covers_single_outlier_token():
    x, site = torch.randn(4, 500, 8), FakeQuantizer(QuantizerSpec(), 8, 0)
    x[2, 333, 0] = 300
    scale_search.search_scale(site, scale_search.draw_sample([x], torch.zeros(4, 1)))
    assert site.static_scale * 127 > 250


def test_resumed_calibration_matches_uninterrupted_calibration(tmp_path):
    float_model, config = make_vit(depth=3), spq.Config(4, 4, method="qdrop", iterations=5)
    images, resume_directory = make_images(float_model), tmp_path / "progress"
    uninterrupted = spq.quantize(copy.deepcopy(float_model), images, config)

    def interrupt_third_layer(layer_context, settings):
        if layer_context.index == 2:
            raise KeyboardInterrupt
        reconstruction.reconstruct_layer(layer_context, settings)

    model = copy.deepcopy(float_model)
    with mock.patch.object(qdrop, "reconstruct_layer", interrupt_third_layer), pytest.raises(KeyboardInterrupt):
        spq.quantize(model, images, config, resume=resume_directory)
    assert torch.equal(model(images), float_model(images))

    corrupted_path = sorted(resume_directory.iterdir())[1]
    corrupted_path.write_bytes(corrupted_path.read_bytes()[:-40] + b"\x55" * 40)
    with mock.patch.object(qdrop, "reconstruct_layer", wraps=reconstruction.reconstruct_layer) as trained:
        spq.quantize(model, images, config, resume=resume_directory)
    assert [call.args[0].index for call in trained.call_args_list] == [1, 2]
    torch.testing.assert_close(model.state_dict(), uninterrupted.state_dict(), rtol=0, atol=0)
    with pytest.raises(spq.ModelFileError):
        spq.save(model, tmp_path / "absent" / "model")
    assert len(list(resume_directory.iterdir())) == 6  # each layer, after reconstruction and after the trends
    spq.save(model, tmp_path / "model")
    assert not resume_directory.exists()


@pytest.mark.parametrize("make_model", [make_vit, make_swin])
@pytest.mark.parametrize("kind", ["black", "white", "noise", "contrast"])
def test_extreme_images_match_float_model(make_model, kind):
    float_model = make_model()
    model, shape = quantize_with_random_images(copy.deepcopy(float_model)), (1, 3, 32, 32)
    image = {"black": torch.full(shape, -2.1), "white": torch.full(shape, 2.6), "noise": torch.rand(shape) * 4.7 - 2.1}
    image["contrast"] = torch.randn(shape).sign() * 2.6
    assert compute_relative_error(model(image[kind]), float_model(image[kind])) < 0.15


def test_quantize_runs_in_inference_mode():
    model = make_vit().half().train()
    with torch.inference_mode():
        images = make_images(model, 20)
        spq.quantize(model, images)
    assert model(images).isfinite().all() and model(images).dtype == torch.float16


def test_holdout_images_are_reported_and_excluded_from_calibration():
    float_model = make_vit()
    with mock.patch.object(pipeline, "calibrate_model", wraps=pipeline.calibrate_model) as calibrate:
        w8a8_report = quantize_with_random_images(copy.deepcopy(float_model)).record
    w2a2_report = quantize_with_random_images(float_model, weight_bits=2, activation_bits=2).record
    assert (w8a8_report.images, w8a8_report.held_back) == (len(calibrate.call_args.args[1]), 3) == (21, 3)
    assert 0 < 20 * w8a8_report.kl < w2a2_report.kl


@pytest.mark.parametrize("settings", [{"weight_bits": 9}, {"activation_bits": 4.0}, {"method": "QDROP"}, {"degree": 4}])
def test_config_error_names_invalid_field(settings):
    with pytest.raises(spq.ConfigError, match=next(iter(settings))):
        spq.Config(**settings)


@pytest.mark.parametrize(
    ("options", "resumes"),
    [({}, True), ({"global_pool": "avg", "fc_norm": False}, False), ({"act_layer": "silu"}, False)],
)
def test_resume_requires_identical_model(options, resumes, tmp_path):
    first, second = make_vit(depth=1), make_vit(depth=1, **options)
    second.load_state_dict(first.state_dict())
    images = make_images(first, 4)
    spq.quantize(first, images, resume=tmp_path)
    with mock.patch.object(LayerCheckpoints, "store") as store:
        spq.quantize(second, images, resume=tmp_path)
    assert store.called != resumes
