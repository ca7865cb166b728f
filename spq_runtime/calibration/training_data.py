"""Training data, grouped by patch grid because a batch has one token count."""

from collections import defaultdict
from collections.abc import Hashable, Iterable

import torch
from torch import Tensor

from spq_runtime.calibration.fake_quant_model import Batch, concatenate_batches
from spq_runtime.calibration.layerwise import LayerContext
from spq_runtime.calibration.training_loop import make_batch_indices


class TrainingGroup:
    """One layer's inputs and targets for the images of one patch grid."""

    def __init__(self, layer_context: LayerContext, batch_indices: list[int], input_kind: str) -> None:
        """Concatenate the batches at `batch_indices`. `input_kind` is a value of `ReconstructionConfig.inputs`."""

        def concatenate(batches: list[Batch]) -> Batch:
            return concatenate_batches(batches[index] for index in batch_indices)

        self.inputs = concatenate(layer_context.inputs if input_kind == "quantized" else layer_context.float_inputs)
        self.targets = concatenate(layer_context.float_outputs).residual
        self.quantized_residual = concatenate(layer_context.inputs).residual if input_kind == "mixed" else None


def group_indices(keys: Iterable[Hashable]) -> list[list[int]]:
    """Return the indices of each distinct value in `keys`, in order of first occurrence."""
    indices_by_key = defaultdict(list)
    for index, key in enumerate(keys):
        indices_by_key[key].append(index)
    return list(indices_by_key.values())


class BatchSampler:
    """Draws each step's batch from one group of images. A group's share of the steps is its share of the images."""

    def __init__(
        self, group_sizes: list[int], steps: int, batch_size: int, generator: torch.Generator, device: torch.device
    ) -> None:
        schedule = [0] * steps
        if len(group_sizes) > 1:
            owners = torch.repeat_interleave(torch.tensor(group_sizes))
            schedule = owners[make_batch_indices(len(owners), steps, 1, generator)[:, 0]].tolist()
        self._schedule = iter(schedule)
        self._batch_indices = [
            make_batch_indices(size, schedule.count(index), batch_size, generator).to(device)
            for index, size in enumerate(group_sizes)
        ]
        self._step_indices = [torch.zeros(1, dtype=torch.long, device=device) for _ in group_sizes]

    def take_next_batch(self) -> tuple[int, Tensor]:
        """Return a group's index, and indices into it. The counter is on the device, so a CUDA graph can replay it."""
        group_index = next(self._schedule)
        indices = self._batch_indices[group_index].index_select(0, self._step_indices[group_index])[0]
        self._step_indices[group_index].add_(1)
        return group_index, indices
