"""Random operands for the ops, used by the tests and benchmarks."""

import torch
from torch import Tensor

from spq_kernels import Codes, Levels, Norm, Quantizer, Scale, Weight


def make_scale(batch_size: int, constant_term: float, degree: int = 2) -> Scale:
    return Scale(constant_term * torch.tensor([1, 0.1, -0.03, 0.01])[: degree + 1], torch.rand(batch_size, 1) * 4 - 2)


def make_int8_tensor(*shape: int) -> Tensor:
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def make_codes(batch_size: int, token_count: int, width: int, degree: int = 2, per_token: bool = False) -> Codes:
    token_scale = Scale(torch.tensor([0, 0.9]), torch.rand(batch_size, token_count) * 0.01 + 0.01)
    return Codes(
        make_int8_tensor(batch_size, token_count, width),
        token_scale if per_token else make_scale(batch_size, 0.015, degree),
    )


def make_weight(out_features: int, in_features: int, zero_point: int = -7) -> Weight:
    values = make_int8_tensor(out_features, in_features)
    scales = (torch.rand(out_features) + 0.5) / (74 * in_features**0.5)
    return Weight(values, scales, torch.randn(out_features) * 0.3, -zero_point * values.sum(1, dtype=torch.int32))


def make_log_levels(bits: int, octaves: float) -> Levels:
    levels = torch.cat([255 * 2 ** (-octaves * torch.arange(2**bits)), torch.zeros(1)])
    return Levels(torch.tensor([-1 / octaves, 7.994353 / octaves, 0]), (levels.round() - 128).char())


def make_quantizer(
    batch_size: int, kind: str = "uniform", bits: int = 8, max_value: float = 2.5, group: int = 16
) -> Quantizer | None:
    """Return a quantizer of `kind`: "uniform", "static", "token", "grouped", "log", or "float" for None.

    `max_value` is the largest representable value. The default is small enough that some codes saturate.
    """
    scale = max_value / 2 ** (bits - 1)
    return {
        "uniform": Quantizer(make_scale(batch_size, scale), torch.tensor([-1.0]), bits),
        "static": Quantizer(make_scale(batch_size, scale, 0), torch.tensor([0.0]), bits),
        "token": Quantizer(Scale(torch.tensor([0, 0.9]), torch.zeros(batch_size, 1)), torch.zeros(1), bits, True),
        "grouped": Quantizer(make_scale(batch_size, max_value / 128), torch.zeros(1), 4, group=group),
        "log": Quantizer(
            make_scale(batch_size, max_value / 255), torch.tensor([-128.0]), 4, levels=make_log_levels(4, 0.4)
        ),
        "float": None,
    }[kind]


def make_norm(width: int, centered: bool = True) -> Norm:
    return Norm(torch.rand(width) + 0.5, torch.randn(width) * 0.2, 1e-5, centered)
