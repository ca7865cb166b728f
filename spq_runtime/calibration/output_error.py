"""Per-image errors of a whole fake-quantized model against the float model."""

from torch import Tensor

from spq_runtime.calibration.fake_quant_model import FakeQuantModel
from spq_runtime.metrics import compute_kl


def compute_relative_errors(actual: Tensor, expected: Tensor) -> Tensor:
    """Return each image's squared error [B], relative to the mean squared norm of `expected`."""
    return (actual - expected).flatten(1).square().mean(1) / expected.square().mean().clamp_min(1e-30)


def compute_task_errors(network: FakeQuantModel, actual: Tensor, expected: Tensor) -> Tensor:
    """Return each image's KL(float ‖ quantized) [B] from a classifier's logits, and otherwise its relative error."""
    if network.architecture.head.classes < 2:
        return compute_relative_errors(actual, expected)
    return compute_kl(actual, expected).reshape(len(actual), -1).sum(1)
