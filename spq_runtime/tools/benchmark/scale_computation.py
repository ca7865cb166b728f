"""The scale computation of one forward pass, isolated from the rest of the model as in the paper."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import spq_kernels as ops
from spq_kernels.ops import OpCall, intercept_ops
from spq_runtime.modules.quantized_layers import ActivationQuantizer
from spq_runtime.tools.benchmark import timing
from spq_runtime.tools.benchmark.benchmark_model import BenchmarkModel
from spq_runtime.tools.benchmark.pytorch_scales import measure_scale_pytorch
from spq_runtime.tools.benchmark.variants import SpqVariant
from spq_runtime.utils.graph_capture import capture_graph

TIMED_VARIANT_NAMES = ("predicted", "minmax", "percentile", "minmax-pytorch", "percentile-pytorch")


def _run_intercepted(model: nn.Module, images: Tensor, observe: Callable[[OpCall, Any], None]) -> None:
    """Run `model` op by op, and pass each `OpCall` and its result to `observe`."""

    def run_op(call: OpCall) -> Any:
        observe(call, result := call.run())
        return result

    with intercept_ops(run_op):
        model(images)


def _list_measurements(model: nn.Module, images: Tensor, use_pytorch: bool) -> list[timing.Call]:
    """Return a call for each reduction of a pass. Activations of one shape share a tensor, to bound the memory."""
    measure = measure_scale_pytorch if use_pytorch else ops.measure_scale
    activations: dict[torch.Size, Tensor] = {}
    calls: list[timing.Call] = []

    def observe(call: OpCall, _: Any) -> None:
        if call.name == "measure_scale":
            x, *arguments = call.arguments
            calls.append(partial(measure, activations.setdefault(x.shape, x), *arguments))

    _run_intercepted(model, images, observe)
    return calls


def _list_predictions(model: nn.Module, images: Tensor) -> list[timing.Call]:
    """Return the calls that read the patch embedding's extrema, reduce them, and evaluate every site's polynomial.

    In the model the first and the last are fused into other kernels, where they cannot be timed. Here the extrema cost
    a separate pass over the embedding, with the kernel that min/max scales use, so the total is an upper bound.
    """
    sites = [site for site in model.modules() if isinstance(site, ActivationQuantizer) and site.format.kind != "token"]
    coefficients = nn.utils.rnn.pad_sequence([site.coefficients for site in sites])  # [degree + 1, sites]
    powers = torch.arange(len(coefficients), device=images.device)
    calls: list[timing.Call] = []

    def evaluate_polynomials(ranges: Tensor) -> Tensor:
        return ranges**powers @ coefficients

    def observe(call: OpCall, result: Any) -> None:
        if call.name == "embed_patches":
            calls.append(partial(ops.measure_scale, result[0], sites[0].get_quantizer(coefficients), 100.0))
        elif call.name == "robust_range":
            calls.extend([call.run, partial(evaluate_polynomials, result)])

    _run_intercepted(model, images, observe)
    return calls


def build_scale_computation(benchmark_model: BenchmarkModel, variant: SpqVariant, batch_size: int) -> timing.Call:
    """Return a call that computes every scale of one pass of `variant`. On a GPU it replays a CUDA graph."""
    model, images = benchmark_model.copy_quantized(variant.scales), benchmark_model.get_batch(batch_size)
    if variant.scales == "predicted":
        calls = _list_predictions(model, images)
    else:
        calls = _list_measurements(model, images, variant.pytorch_scales)

    def compute_scales() -> list[Tensor]:
        return [call() for call in calls]

    if not images.is_cuda:
        return compute_scales
    captured = capture_graph(compute_scales, images.device)
    return lambda: captured.graph.replay()  # `captured` keeps the operands alive


def summarize_scale_computation(samples: Mapping[str, list[float]]) -> dict[str, dict[str, Any]]:
    """Return each variant's timings and, if `predicted` was timed, its ratio to that."""
    summaries = {name: timing.summarize_samples(times) for name, times in samples.items()}
    for name in samples.keys() - {"predicted"} if "predicted" in samples else ():
        summaries[name]["over_predicted"] = timing.compute_ratio(samples[name], samples["predicted"])
    return summaries
