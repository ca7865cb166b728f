"""Selection of the linear layers that stay at W8A8 in a mixed-precision model."""

from dataclasses import replace

import torch

from spq_runtime.calibration.fake_quant_model import FakeQuantModel
from spq_runtime.calibration.statistics import SiteStatistics
from spq_runtime.config import Config
from spq_runtime.specs.formats import select_high_precision_format


def estimate_rounding_cost(statistics: SiteStatistics) -> float:
    """Estimate, up to a constant factor, the output error from rounding a balanced site or the weight that reads it."""
    if statistics.moment.ndim == 1:
        spectrum = (statistics.moment - statistics.mean.square()) * statistics.sensitivity
    else:
        mean = statistics.mean.view(len(statistics.moment), -1, 1)
        spectrum = torch.linalg.eigvals(((statistics.moment - mean @ mean.mT) @ statistics.sensitivity).cpu()).real
    tokens_per_image = statistics.token_count / len(statistics.token_weights)
    return tokens_per_image * spectrum.double().clamp_min(0).sqrt().sum().item() ** 2 / spectrum.numel()


def assign_high_precision(network: FakeQuantModel, statistics: list[dict[str, SiteStatistics]], config: Config) -> None:
    """Assign W8A8 greedily by error reduction per multiply-add, within the budget `config.high_precision`."""
    multiply_adds, budget = network.architecture.count_multiply_adds(), config.high_precision
    total, allocated = sum(multiply_adds.values()), 0
    sites = {(index, name): network.layers[index].spec.linears[name].site for index, name in multiply_adds}
    for key in sorted(
        multiply_adds, key=lambda key: -estimate_rounding_cost(statistics[key[0]][sites[key]]) / multiply_adds[key]
    ):
        if allocated + multiply_adds[key] <= budget * total:
            allocated += multiply_adds[key]
            layer, site = network.layers[key[0]], sites[key]
            format = layer.sites[site].format = select_high_precision_format(site, site in layer.spec.norms, config)
            layer.spec = replace(layer.spec, formats=layer.spec.formats | {site: format})
