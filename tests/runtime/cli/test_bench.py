import json
import shutil
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch._inductor import list_mode_options

import spq_kernels as ops
import spq_runtime as spq
from spq_kernels.ops import OpCall
from spq_kernels.reference.rounding import evaluate_scale
from spq_kernels.testing.random_operands import make_quantizer
from spq_kernels.testing.verification import MismatchError
from spq_runtime.cli import main
from spq_runtime.cli.benchmark_tables import format_added_latency, print_benchmark
from spq_runtime.tools.benchmark import baselines, scale_computation, timing, variants
from spq_runtime.tools.benchmark.added_latency import compute_added_latency
from spq_runtime.tools.benchmark.benchmark_model import BenchmarkModel
from spq_runtime.tools.benchmark.checks import WrongOutputError, check_variant
from spq_runtime.tools.benchmark.pytorch_scales import measure_scale_pytorch
from spq_runtime.tools.benchmark.runner import run_benchmark
from spq_runtime.tools.benchmark.timing import CPU
from spq_runtime.tools.benchmark.variants import SPQ_VARIANTS, TORCH_VARIANTS, VARIANTS, TorchVariant, select_variants
from spq_runtime.tools.checkpoints.model_factory import open_model
from tests.small_models import make_swin, make_vit


def make_bench_options(*names):
    return ["--rounds", "5", "--batch-size", "8", *(f"--contender={name}" for name in names)]


@pytest.fixture(scope="module")
def benchmark_model():
    torch.manual_seed(1)
    return BenchmarkModel(make_vit(), CPU)


class WrongBiasVariant(TorchVariant):
    def build(self, benchmark_model, compile_settings):
        baseline = super().build(benchmark_model, compile_settings)
        baseline.model.head.bias.mul_(1.1)
        return baseline


def test_incorrect_variant_is_reported_and_not_timed(
    run_cli_json, run_cli_expecting_error, pretrained_name, image_directory, monkeypatch
):
    monkeypatch.setitem(VARIANTS, "timm-graphed", WrongBiasVariant(**vars(TORCH_VARIANTS["timm-graphed"])))
    arguments = "bench", pretrained_name, "--images", image_directory, "--device", "cpu"
    results = run_cli_json(*arguments, *make_bench_options("timm", "timm-graphed", "static"))
    static, timm, failed = results["latency"]
    assert results["backend"] == "reference" and "WrongOutput" in failed["error"] and "milliseconds" not in failed
    assert static["speedup"]["over"] == "timm" and 0 < static["kl"] < 0.01 and abs(timm["kl"]) < 1e-6
    assert static["images_per_second"] == pytest.approx(8000 / static["milliseconds"])
    assert results["compile"] == {"mode": "default"}  # a CPU does not autotune by default
    assert "no contender" in run_cli_expecting_error(*arguments, *make_bench_options("timm-graphed"))


def test_four_images_are_cropped_to_full_image_sets(run_cli_json, pretrained_name, image_directory, tmp_path):
    for index in range(4):
        shutil.copy(image_directory / f"cat/{index}.png", tmp_path)
    results = run_cli_json("bench", pretrained_name, "--images", tmp_path, *make_bench_options("static"))
    assert (results["calibration_images"], results["check_images"]) == (32, 16)


def test_failed_spq_variant_fails_command(pretrained_name, image_directory, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(variants.SpqVariant, "get_error_limit", lambda *arguments: 0)
    arguments = ["bench", pretrained_name, "--images", image_directory, "--plot", tmp_path / "speed.svg", "--json"]
    assert main([*map(str, arguments), *make_bench_options("timm", "static")]) == 1
    out, err = capsys.readouterr()
    assert len(json.loads(out)["latency"]) == 2 and "static failed" in err and not list(tmp_path.iterdir())


def test_saved_model_results_are_printed_and_plotted(pretrained_name, image_directory, tmp_path, capsys):
    file, plot = tmp_path / "model.safetensors", tmp_path / "speed.svg"
    config = spq.Config(6, 6, scales="minmax", images=4)
    spq.save(spq.quantize(open_model(pretrained_name), image_directory, config), file)
    arguments = ["bench", file, "--images", image_directory, "--device", "cpu", "--plot", plot]
    assert main([*map(str, arguments), *make_bench_options("minmax")]) == 0
    out = capsys.readouterr().out
    assert "W6A6" in out and "times the reference" in out and out.count("minmax") == 2 and "timed alone" in out
    assert "minmax" in plot.read_text()


@pytest.mark.parametrize(
    "arguments, message",
    [
        (["--batch-size", "0"], "--batch-size"),
        (["--contender", "tensorrt"], "percentile"),
        (["--plot", "absent/speed.png"], "--plot must be"),
        (["--images", "absent"], "absent"),
        (["--random-weights", "--checkpoint", "weights.pth"], "--random-weights"),
    ],
)
def test_bench_rejects_invalid_arguments(run_cli_expecting_error, arguments, message):
    assert message in run_cli_expecting_error("bench", "vit_tiny_patch16_224", *arguments)


def test_check_rejects_stale_replay_output(benchmark_model):
    model, outputs = TORCH_VARIANTS["timm"].build(benchmark_model, {}), []

    def replay_first_output(images):
        outputs.append(model(images))
        return outputs[0]

    with pytest.raises(WrongOutputError, match="direct call"):
        check_variant(
            benchmark_model, TORCH_VARIANTS["timm"], replay_first_output, model, len(benchmark_model.check_images)
        )


@pytest.mark.parametrize("name, gain", [("timm", 1.03), ("static", 1.3), ("w4a4", 2), ("timm", torch.nan)])
def test_check_rejects_scaled_or_nan_output(benchmark_model, name, gain):
    variant = VARIANTS[name]
    model = variant.build(benchmark_model, {})
    check_variant(benchmark_model, variant, model, model, 8)
    model.register_forward_hook(lambda module, images, logits: gain * logits)
    with pytest.raises(WrongOutputError, match="float model"):
        check_variant(benchmark_model, variant, model, model, 8)


def test_check_rejects_all_zero_reference_output(image_directory):
    zero_model = make_vit()
    zero_model.head.weight.data.zero_(), zero_model.head.bias.data.zero_()
    benchmark_model, variant = BenchmarkModel(zero_model, CPU, source=image_directory), VARIANTS["timm"]
    model = variant.build(benchmark_model, {})
    with pytest.raises(WrongOutputError, match="all zeros"):
        check_variant(benchmark_model, variant, model, model, 8)


def test_check_rejects_single_wrong_code_in_op(benchmark_model, monkeypatch):
    run, model = OpCall.run, benchmark_model.copy_quantized("static")

    def run_with_flipped_bit(call):
        results = run(call)
        if call.name == "attention":
            results[0, 0, 0] ^= 4
        return results

    monkeypatch.setattr(OpCall, "run", run_with_flipped_bit)
    with pytest.raises(MismatchError, match="attention"):
        check_variant(benchmark_model, SPQ_VARIANTS["static"], model, model, 8)


def test_check_rejects_error_at_timed_batch_size_only(benchmark_model):
    model = benchmark_model.copy_quantized("static")
    model.register_forward_hook(lambda module, images, logits: logits * (1.12 if len(logits) == 8 else 1))
    with pytest.raises(WrongOutputError, match="verified call"):
        check_variant(benchmark_model, SPQ_VARIANTS["static"], model, model, 8)


def test_calibration_image_count_suffices_to_fit_predicted_scales():
    # A large eps keeps LayerNorm from removing the images' differences in contrast.
    float_model = make_vit(img_size=64, norm_layer=partial(torch.nn.LayerNorm, eps=1.0))
    float_model.patch_embed.proj.weight.data /= 5
    images = torch.randn(48, 3, 64, 64) * torch.linspace(0.1, 3, 48).view(-1, 1, 1, 1)
    benchmark_model = BenchmarkModel(float_model, CPU, spq.Config(4, 4), images)
    static, predicted = (
        benchmark_model.copy_quantized(scales)(benchmark_model.check_images) for scales in ("static", "predicted")
    )
    (row,) = run_benchmark(benchmark_model, [1], ["predicted"], 5, {})["latency"]
    assert not torch.equal(static, predicted) and row["predicted_sites"] > 0


def test_baseline_restores_global_flags_after_each_call():
    def read_flags(images):
        return torch.backends.cudnn.benchmark, torch.backends.cuda.matmul.allow_fp16_accumulation, images

    images = torch.randn(2, 3, 4, 5)
    for fp16 in (True, False):
        *flags, received_images = baselines.BaselineModel(read_flags, fp16)(baselines.to_channels_last(images))
        assert flags == [True, fp16] and read_flags(None) == (False, False, None)
        assert torch.equal(received_images, images) and received_images.is_contiguous(memory_format=torch.channels_last)


def test_compiled_variants_get_separate_inductor_options(benchmark_model):
    def get_options(name, mode=baselines.AUTOTUNE_MODE):
        with mock.patch("torch.compile", wraps=torch.compile) as spy:  # the real function rejects unknown options
            replace(TORCH_VARIANTS[name], quantize=None).build(benchmark_model, {"mode": mode})
        return spy.call_args.kwargs["options"]

    assert get_options("torchao")["max_autotune"] and get_options("torchao")["force_fuse_int_mm_with_mul"]
    assert get_options("timm-fp16-accumulation")["max_autotune_gemm_backends"] == "ATEN"
    assert get_options("timm-compiled") == list_mode_options(baselines.AUTOTUNE_MODE) != {}
    assert get_options("timm-compiled", baselines.DEFAULT_MODE) == list_mode_options(baselines.DEFAULT_MODE)
    assert not torch._inductor.config.max_autotune and not torch._inductor.config.force_fuse_int_mm_with_mul


def test_torchao_options_match_its_recommended_settings(monkeypatch):
    from torchao.quantization.utils import recommended_inductor_config_setter

    config = SimpleNamespace(triton=SimpleNamespace())
    monkeypatch.setattr(torch._inductor, "config", config)
    recommended_inductor_config_setter()
    nested = {f"triton.{name}": value for name, value in vars(vars(config).pop("triton")).items()}
    assert vars(config) | nested == baselines.TORCHAO_OPTIONS


def test_torchao_variant_quantizes_encoder_and_passes_check(benchmark_model):
    (row,) = run_benchmark(benchmark_model, [8], ["torchao"], 5, {"backend": "eager"})["latency"]
    assert "error" not in row and row["output_error"] > 1e-4  # the float model would match to rounding error


def test_swin_has_fused_and_unfused_attention_variants(benchmark_model, image_directory):
    swin_model = BenchmarkModel(make_swin(), CPU, source=image_directory)
    for name in select_variants(swin_model, ["timm", "timm-unfused"]):
        assert TORCH_VARIANTS[name].build(swin_model, {}).model.layers[0].blocks[0].attn.fused_attn == (name == "timm")
    assert "timm-compiled-unfused" in select_variants(swin_model)
    assert "timm-compiled-unfused" not in select_variants(benchmark_model)
    with pytest.raises(spq.ConfigError, match="such as Swin"):
        select_variants(benchmark_model, ["timm-unfused"])


@pytest.mark.parametrize(
    "name, capability, extra",
    [
        ("NVIDIA GeForce RTX 3090", (8, 6), {"timm-fp16-accumulation"}),
        ("NVIDIA H100", (9, 0), {"torchao-float8"}),
        ("NVIDIA A100", (8, 0), set()),
    ],
)
def test_default_variants_depend_on_gpu(benchmark_model, monkeypatch, name, capability, extra):
    gpu = SimpleNamespace(name=name, major=capability[0], minor=capability[1])
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: gpu)
    monkeypatch.setattr(variants, "find_spec", lambda package: True)
    on_gpu = SimpleNamespace(device=torch.device("cuda"), float_model=benchmark_model.float_model)
    assert set(select_variants(on_gpu)) - set(select_variants(benchmark_model)) == extra


def test_speedup_baseline_is_fastest_float_variant(benchmark_model, monkeypatch):
    times = {"predicted": 1.0, "plain": 1.25, "timm": 5.0, "timm-graphed": 3.0, "timm-fp16-accumulation": 2.0}
    times["torchao"] = 0.5
    for name in ("timm-fp16-accumulation", "torchao"):
        monkeypatch.setitem(VARIANTS, name, TORCH_VARIANTS["timm"])
    monkeypatch.setattr(timing, "time_interleaved", lambda calls, *_: {name: [times[name]] * 5 for name in calls})
    predicted, plain, *_ = run_benchmark(benchmark_model, [16], list(times), 5, {})["latency"]
    assert (predicted["speedup"]["over"], predicted["speedup"]["ratio"]) == ("timm-fp16-accumulation", 2)
    assert predicted["speedup_over_fp32_accumulation"]["ratio"] == 3
    assert plain["time_over_predicted"]["ratio"] == 1.25


@pytest.mark.parametrize(
    "predicted, noise, expected",
    [
        (1.02, 0.001, [("+40 µs", ""), ("+1,200 µs", "30×")]),
        (1.002, 0.004, [("+4 µs (within noise)", ""), ("+1,200 µs", "over 100×")]),
        (0.99, 0.002, [("-20 µs", ""), ("+1,200 µs", "over 50×")]),
    ],
)
def test_added_latency_ratio_is_lower_bound_within_noise(predicted, noise, expected):
    rows = {"static": {"milliseconds": 2.0}} | {
        name: {"time_over_static": {"ratio": ratio, "noise": noise, "within_noise": abs(ratio - 1) <= noise}}
        for name, ratio in (("predicted", predicted), ("minmax", 1.6))
    }
    assert list(map(format_added_latency, compute_added_latency(rows).values())) == expected


@pytest.mark.parametrize("percentile", [100, 99.99, 99])
def test_pytorch_scale_matches_measure_scale(percentile):
    x = torch.randn(3, 197, 192).half()
    quantizer = make_quantizer(3)._replace(zero_point=torch.tensor([-30.0]))
    expected = ops.measure_scale(x, quantizer, percentile)
    torch.testing.assert_close(measure_scale_pytorch(x, quantizer, percentile), expected, rtol=1e-3, atol=0)


def test_rounds_are_interleaved_and_slow_call_stops_at_budget(monkeypatch):
    durations, order = {"a": 1.0, "b": 2.0, "slow": 9000.0}, []

    def fake_time_calls(call, device, repeats=1):
        order.append(call())
        return durations[order[-1]]

    monkeypatch.setattr(timing, "time_calls", fake_time_calls)
    samples = timing.time_interleaved({name: name.lower for name in durations}, CPU, 8)
    assert samples == {"a": [1.0] * 8, "b": [2.0] * 8, "slow": [9000.0] * 5}
    rounds = [tuple(order[start : start + 3]) for start in range(3, 18, 3)]
    assert all(set(names) == set(durations) for names in rounds) and len(set(rounds)) > 1


def test_ratio_cancels_drift_and_reports_noise():
    baseline_samples = [1.0, 1.2, 1.4, 1.6, 1.8]
    result = timing.compute_ratio([1.01 * time for time in baseline_samples], baseline_samples)
    assert result["ratio"] == pytest.approx(1.01) and not result["within_noise"]
    assert timing.compute_ratio([0.9, 1.1, 1.01, 0.95, 1.05], [1.0] * 5)["within_noise"]


@pytest.mark.gpu
def test_peak_memory_excludes_other_variants(run_cli_json, pretrained_name):
    alone, with_other_variant = (
        run_cli_json("bench", pretrained_name, *make_bench_options("timm", *others)) for others in ((), ("predicted",))
    )
    assert not any("error" in row for row in with_other_variant["latency"])
    expected = alone["latency"][0]["peak_megabytes"]
    assert with_other_variant["latency"][1]["peak_megabytes"] == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("name", ["minmax", "percentile", "minmax-pytorch"])
def test_isolated_scale_computation_measures_every_site(benchmark_model, name):
    scales = scale_computation.build_scale_computation(benchmark_model, SPQ_VARIANTS[name], 3)()
    assert [list(scale.shape) for scale in scales] == [[3, 1]] * 14  # two blocks; the softmax is not measured


def test_isolated_prediction_gives_the_model_scales(benchmark_model):
    _, ranges, scales = scale_computation.build_scale_computation(benchmark_model, SPQ_VARIANTS["predicted"], 3)()
    sites = [site for block in benchmark_model.copy_quantized("predicted").blocks for site in block.sites.values()]
    expected = [evaluate_scale(site.get_quantizer(ranges).scale).flatten().expand(3) for site in sites]
    torch.testing.assert_close(scales, torch.stack(expected, 1))


def test_scale_computation_is_compared_with_predicted(benchmark_model):
    rows = run_benchmark(benchmark_model, [2], ["static", "predicted", "minmax"], 5, {})["latency"]
    assert [sorted(row.get("scale_computation", ())) for row in rows] == [
        [],
        ["milliseconds", "p10", "p90", "rounds"],
        ["milliseconds", "over_predicted", "p10", "p90", "rounds"],
    ]


def test_failed_scale_computation_keeps_the_other_timings(benchmark_model, monkeypatch, capsys):
    monkeypatch.setattr(scale_computation, "_list_measurements", mock.Mock(side_effect=torch.OutOfMemoryError("full")))
    results = run_benchmark(benchmark_model, [2], ["predicted", "minmax"], 5, {})
    predicted, minmax = results["latency"]
    assert predicted["scale_computation"]["milliseconds"] > 0 and minmax["milliseconds"] > 0
    print_benchmark(results | {"model": "small", "weights": "random"})
    assert "scale computation of minmax failed at batch 2: OutOfMemoryError: full" in capsys.readouterr().out
