"""Run a model over image files, and stream its outputs to a file."""

import json
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from spq_runtime.data.loading import iter_model_inputs
from spq_runtime.data.preprocessing import ImageSize
from spq_runtime.data.transfers import copy_to_host
from spq_runtime.errors import DataError, UnsupportedModelError, print_notice
from spq_runtime.models.base import QuantizedModel
from spq_runtime.utils.files import replace_file_atomically

PredictionBatches = Iterable[tuple[list[str], Tensor]]  # per batch: the image paths, and float32 outputs on the CPU


def accepts_uint8(model: Any) -> bool:
    """Return whether the model's patch embedding can normalize uint8 pixels, which saves three passes over them."""
    return isinstance(model, QuantizedModel) and {"mean", "std"} <= (model.pretrained_cfg or {}).keys()


@torch.no_grad()
def iter_predictions(
    model: Any,
    paths: Sequence[Path],
    batch_size: int,
    workers: int | None = None,
    skip_unreadable: bool = False,
    image_size: ImageSize | None = None,
) -> Iterator[tuple[list[str], Tensor]]:
    """Yield (image paths, float32 outputs [B, ...] on the CPU) for each batch of `paths`.

    `workers` is the number of decoding processes. With `skip_unreadable`, unreadable images are reported on stderr.

    Raises:
        ConfigError: If the model does not take `image_size`.
        DataError: If an image is unreadable and not skipped, all images are skipped, or an output is not finite.
        UnsupportedModelError: If the model does not return a single tensor.
    """
    skipped: set[int] = set()

    def skip_image(index: int, error: DataError) -> None:
        skipped.add(index)
        print_notice(f"skipped: {error}")

    def run_model(batch: Tensor) -> Tensor:
        if not isinstance(outputs := model(batch), Tensor):
            raise UnsupportedModelError("the model returns several tensors; for embeddings, use num_classes=0")
        return outputs.float()

    on_error = skip_image if skip_unreadable else None
    batches = iter_model_inputs(
        model, paths, batch_size, workers, "Predicting", on_error, accepts_uint8(model), image_size
    )
    # This generator must be lazy: the loader adds to `skipped` before it yields each batch.
    readable_paths = (str(path) for index, path in enumerate(paths) if index not in skipped)
    for outputs in copy_to_host(map(run_model, batches)):
        batch_paths = list(islice(readable_paths, len(outputs)))
        if not (is_finite := outputs.reshape(len(batch_paths), -1).isfinite().all(1)).all():
            path = batch_paths[is_finite.tolist().index(False)]
            raise DataError(f"the model gives NaN or infinity for {path}; check its weights and preprocessing")
        yield batch_paths, outputs
    if len(skipped) == len(paths):
        raise DataError(f"none of the {len(paths)} images could be read; check the image directory")


def write_classes(
    batches: PredictionBatches, path: Path, top_k: int, names: Sequence[str] | None, overwrite: bool = False
) -> int:
    """Write each image's `top_k` most probable classes to `path` as JSON Lines, and return the image count.

    `batches` holds logits [B, classes], and `names` has a name per class index. `path` is written atomically,
    and a non-empty file there is replaced only with `overwrite`.
    """
    image_count = 0
    with replace_file_atomically(path, overwrite) as temporary_path, temporary_path.open("w", encoding="utf-8") as file:
        for paths, logits in batches:
            if logits.ndim != 2:
                raise UnsupportedModelError(
                    f"ranking classes needs outputs of shape [batch, classes], got {list(logits.shape)}; "
                    "the model does not pool, so write an .npz file"
                )
            top_classes = logits.softmax(1).topk(min(top_k, logits.shape[1]))
            for image, indices, probabilities in zip(
                paths, top_classes.indices.tolist(), top_classes.values.tolist(), strict=True
            ):
                classes = [
                    {"index": index, "name": names[index] if names else None, "probability": probability}
                    for index, probability in zip(indices, probabilities, strict=True)
                ]
                file.write(json.dumps({"path": image, "top": classes}) + "\n")
            image_count += len(paths)
    return image_count


def write_outputs(batches: PredictionBatches, path: Path, overwrite: bool = False) -> int:
    """Write an .npz file with the arrays `paths` and `outputs`, and return the image count.

    The outputs are buffered on disk instead of in memory. `path` is written atomically,
    and a non-empty file there is replaced only with `overwrite`.
    """
    image_paths: list[str] = []
    with replace_file_atomically(path, overwrite) as temporary_path:
        buffer_path = temporary_path.with_name("rows")
        with buffer_path.open("wb") as file:
            for paths, outputs in batches:
                image_paths += paths
                file.write(outputs.contiguous().numpy().data)
        with temporary_path.open("wb") as file:
            shape = len(image_paths), *outputs.shape[1:]
            np.savez(file, paths=np.array(image_paths), outputs=np.memmap(buffer_path, np.float32, "r", shape=shape))
    return len(image_paths)
