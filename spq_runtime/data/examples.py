"""Sample calibration inputs for a model that contains backbones. Its `forward` may take any arguments."""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from timm.data import resolve_model_data_config
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from spq_kernels.torch_compat import tree_leaves, tree_map, tree_map_only
from spq_runtime.data import reservoir
from spq_runtime.data.batches import sample_calibration_images
from spq_runtime.data.inputs import get_input_shape
from spq_runtime.errors import DataError
from spq_runtime.models.adapter import unwrap_model

_BATCH_SIZE = 8
_IMAGE_SOURCE_TYPES = (str, Path, Image.Image)


class Example(NamedTuple):
    """The arguments of one call to `forward`."""

    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    @property
    def batch_size(self) -> int:
        """The batch size, if all arguments are tensors that agree on it; otherwise 0."""
        values = [*self.arguments, *self.keywords.values()]
        sizes = {len(value) if isinstance(value, Tensor) and value.ndim else 0 for value in values}
        return sizes.pop() if len(sizes) == 1 else 0

    @property
    def image_count(self) -> int:
        """The number of images, estimated from the tensors' shapes."""
        tensors = [leaf for leaf in tree_leaves(self) if isinstance(leaf, Tensor)]
        return self.batch_size or max(
            1, sum(len(tensor) if tensor.ndim > 3 else tensor.ndim == 3 for tensor in tensors)
        )


def has_image_files(batches: Any) -> bool:
    """Return whether `batches` is an image directory, or a sequence of paths or PIL images."""
    return isinstance(batches[0] if isinstance(batches, Sequence) and batches else batches, _IMAGE_SOURCE_TYPES)


def sample_examples(
    model: nn.Module, backbones: Iterable[nn.Module], batches: Any, image_count: int, seed: int
) -> list[Example]:
    """Sample about `image_count` images uniformly from `batches`, as small batches of arguments for `model.forward`.

    A batch whose `batch_size` is 0 is not split. Image files are preprocessed for `backbones`. Raise DataError if
    their preprocessing differs, or if a batch does not match the parameters of `forward`.
    """
    rng = Random(seed)
    if has_image_files(batches):
        batches = sample_calibration_images(_select_preprocessing_backbone(backbones), batches, image_count, seed)
    elif isinstance(batches, IterableDataset):
        batches = DataLoader(batches) if isinstance(batches, Sized) else iter(DataLoader(batches))
    elif isinstance(batches, Dataset) and isinstance(batches, Sized):
        batches = DataLoader(batches, sampler=rng.sample(range(len(batches)), min(image_count, len(batches))))
    if isinstance(batches, Tensor | np.ndarray | Mapping) or not isinstance(batches, Iterable):
        batches = [batches]
    examples = reservoir.sample_items(
        batches,
        lambda x: _split_example(_bind_arguments(model, x)),
        image_count,
        rng,
        count_images=lambda x: x.image_count,
    )
    return list(_batch_examples(examples))


def _select_preprocessing_backbone(backbones: Iterable[nn.Module]) -> nn.Module:
    """Return the first backbone. Raise DataError unless all of them have the same preprocessing."""
    first, *others = backbones
    if (
        len(
            {
                f"{get_input_shape(backbone)} {resolve_model_data_config(unwrap_model(backbone))}"
                for backbone in (first, *others)
            }
        )
        > 1
    ):
        raise DataError(
            "the backbones preprocess images differently; pass tensors that are preprocessed for the whole model"
        )
    return first


def _bind_arguments(model: nn.Module, batch: Any) -> Example:
    """Bind `batch` to `model.forward`: dict entries by parameter name, or one tuple item per required parameter."""
    batch = tree_map_only(np.ndarray, torch.tensor, dict(batch) if isinstance(batch, Mapping) else batch)
    variadic_kinds = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
    parameters = [
        parameter
        for parameter in inspect.signature(model.forward).parameters.values()
        if parameter.kind not in variadic_kinds
    ]
    if isinstance(batch, tuple | list) and batch:
        required_count = sum(parameter.default is parameter.empty for parameter in parameters)
        return Example(tuple(batch[: max(1, required_count)]), {})
    if not isinstance(batch, dict):
        return Example((batch,), {})
    keywords = (
        {parameter.name: batch[parameter.name] for parameter in parameters if parameter.name in batch}
        if parameters
        else batch
    )
    if not parameters or parameters[0].name in keywords:
        return Example((), keywords)
    images = [value for value in batch.values() if isinstance(value, Tensor) and value.ndim >= 4]
    if len(images) != 1:
        raise DataError(
            f"a batch has the keys {list(batch)}, and forward takes {parameters[0].name}; "
            "rename that entry, or pass (batch,) for a model that takes the whole dict"
        )
    return Example((images[0],), keywords)


def _copy_rows(index: Any, tensor: Tensor) -> Tensor:
    return tensor.detach()[index].to("cpu", copy=True)


def _split_example(batch: Example) -> Iterator[Example]:
    """Yield a copy of each row. A view would keep its batch in memory, and a loader may reuse that memory."""
    rows: list[Any] = [slice(row, row + 1) for row in range(batch.batch_size)]
    for index in rows or [...]:
        yield tree_map_only(Tensor, partial(_copy_rows, index), batch)


def _batch_examples(examples: list[Example]) -> Iterator[Example]:
    def get_batching_key(example: Example) -> Any:
        return example.batch_size and (
            list(example.keywords),
            [(leaf.shape, leaf.dtype) for leaf in tree_leaves(example)],
        )

    for batching_key, group in groupby(examples, get_batching_key):
        if not batching_key:
            yield from group
        while chunk := list(islice(group, _BATCH_SIZE)):
            yield tree_map(lambda *rows: torch.cat(rows), *chunk)
