"""A training loop without host-device synchronization, which a CUDA graph replays on a GPU."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from spq_kernels.progress import track_progress
from spq_runtime.utils.graph_capture import capture_graph

ParameterGroup = tuple[list[Tensor], float]  # the tensors and their learning rate

WARMUP_STEP_COUNT = 3  # eager steps, which create the optimizer's state and the libraries' workspaces


def make_batch_indices(image_count: int, steps: int, batch_size: int, generator: torch.Generator) -> Tensor:
    """Return indices [steps, min(batch_size, image_count)] from consecutive permutations of `range(image_count)`."""
    batch_size = min(batch_size, image_count)
    epochs = [torch.randperm(image_count, generator=generator) for _ in range(steps * batch_size // image_count + 1)]
    return torch.cat(epochs)[: steps * batch_size].view(steps, batch_size)


class ScheduledAdam:
    """Adam with its step index and learning rates on the device. The rates of `decaying` follow a cosine schedule."""

    def __init__(
        self, decaying: list[ParameterGroup], constant: ParameterGroup, steps: int, device: torch.device
    ) -> None:
        self.steps, self.step_index = steps, torch.zeros(1, dtype=torch.long, device=device)
        self.initial_rates = torch.tensor([rate for _, rate in (*decaying, constant)], device=device)
        self.rates = self.initial_rates.clone()
        pairs = zip((*decaying, constant), self.rates, strict=True)
        groups = [
            {"params": [x.requires_grad_() for x in tensors], "lr": rate} for (tensors, _), rate in pairs if tensors
        ]
        self.adam = torch.optim.Adam(groups, fused=True, capturable=device.type == "cuda")

    def compute_progress(self) -> Tensor:
        return self.step_index[0] / self.steps

    def step(self) -> None:
        torch.mul(self.initial_rates[:-1], (1 + torch.cos(math.pi * self.compute_progress())) / 2, out=self.rates[:-1])
        self.adam.step()
        self.adam.zero_grad()
        self.step_index.add_(1)

    def release(self) -> None:
        for group in self.adam.param_groups:
            for tensor in group["params"]:
                tensor.requires_grad_(False)


def capture_step(step: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Run `WARMUP_STEP_COUNT` steps, and return a function that runs one more. On a GPU it replays a CUDA graph."""
    if device.type != "cuda":
        for _ in range(WARMUP_STEP_COUNT):
            step()
        return step
    return capture_graph(step, device, warmup_count=WARMUP_STEP_COUNT, stream_priority=0).graph.replay


def run_steps(step: Callable[[], None], count: int, device: torch.device, title: str, can_replay: bool) -> None:
    """Run `step` `count` times.

    If `can_replay`, it must have fixed shapes, keep all changing state in tensors on `device`, and update them itself.
    """
    if can_replay and count > WARMUP_STEP_COUNT:
        step, count = capture_step(step, device), count - WARMUP_STEP_COUNT
    for _ in track_progress(range(count), title):
        step()
