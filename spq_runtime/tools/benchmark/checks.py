"""Correctness checks that a benchmark variant must pass before it is timed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from spq_kernels.testing.verification import verify_all_calls
from spq_runtime.metrics import compare_logits, compute_relative_error
from spq_runtime.tools.benchmark.benchmark_model import BenchmarkModel
from spq_runtime.tools.benchmark.variants import BenchmarkVariant, SpqVariant

VERIFIED_IMAGE_COUNT = 2
MAX_REPLAY_ERROR = 0.002  # a few fp16 roundings: a graph runs the same kernels as the call it captured

Forward = Callable[[Tensor], Tensor]


class WrongOutputError(Exception):
    """A variant's output differs from its reference by more than the limit."""


def _compute_error(actual: Tensor, expected: Tensor) -> float:
    return compute_relative_error(expected.flatten(1).cpu(), actual.flatten(1).cpu())


def _require_close(actual: Tensor, expected: Tensor, limit: float, reference_name: str) -> float:
    if not expected.any():  # a variant that computes nothing would match
        raise WrongOutputError(f"the output of {reference_name} is all zeros, so it cannot serve as a reference")
    if not (error := _compute_error(actual, expected)) <= limit:  # also true for NaN
        raise WrongOutputError(f"the relative error from {reference_name} is {error:.1%}; the limit is {limit:.1%}")
    return error


def _verify_ops(benchmark_model: BenchmarkModel, direct_forward: Forward, actual: Tensor) -> None:
    """Verify every op on a small batch, then compare `actual`, from the timed batch size, with that batch's output."""
    with verify_all_calls():
        verified_outputs = direct_forward(benchmark_model.get_batch(VERIFIED_IMAGE_COUNT))
    # Another batch size can get other plans, which round near-ties differently. Two outputs with independent
    # rounding errors would be √2 times the quantization error apart, so twice that error leaves a margin.
    quantization_error = _compute_error(verified_outputs, benchmark_model.expected_outputs[:VERIFIED_IMAGE_COUNT])
    limit = 2 * quantization_error + MAX_REPLAY_ERROR
    _require_close(actual[:VERIFIED_IMAGE_COUNT], verified_outputs, limit, "a verified call")


def check_variant(
    benchmark_model: BenchmarkModel,
    variant: BenchmarkVariant,
    timed_forward: Forward,
    direct_forward: Forward,
    batch_size: int,
) -> dict[str, Any]:
    """Check the outputs of `timed_forward`, and return their `output_error`, `kl` and `agreement`.

    `direct_forward` is the same model without a CUDA graph. `kl` and `agreement` are None without logits.

    Raises:
        WrongOutputError: If the outputs are too far from those of the float model or of `direct_forward`.
        MismatchError: If an op differs from its PyTorch reference.
    """
    image_count = len(benchmark_model.check_images)
    batches = (
        variant.prepare_input(benchmark_model.get_batch(batch_size, start))
        for start in range(0, image_count, batch_size)
    )
    actual = torch.cat([timed_forward(batch) for batch in batches])[:image_count].flatten(1).float().cpu()
    if isinstance(variant, SpqVariant):
        _verify_ops(benchmark_model, direct_forward, actual)
    expected = benchmark_model.expected_outputs
    error = _require_close(actual, expected, variant.get_error_limit(benchmark_model), "the float model")
    # On new images, a launch that the graph failed to capture leaves stale outputs.
    new_images = variant.prepare_input(benchmark_model.get_batch(batch_size, 1).flip(-2))
    _require_close(timed_forward(new_images), direct_forward(new_images), MAX_REPLAY_ERROR, "a direct call")
    has_logits = actual.shape[1] == benchmark_model.float_model.num_classes
    scores = compare_logits(expected, actual).compute_means() if has_logits else {}
    return {"output_error": error, "kl": scores.get("kl"), "agreement": scores.get("agreement")}
