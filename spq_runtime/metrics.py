"""Batched inference, and metrics that compare a model's outputs with labels and with the float model's outputs."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from spq_kernels.operands import cdiv
from spq_kernels.progress import track_progress
from spq_runtime.data.image_lists import batch_images
from spq_runtime.data.loading import iter_model_inputs, wrap_worker_errors
from spq_runtime.data.transfers import copy_to_host
from spq_runtime.data.transforms import TransformedInput
from spq_runtime.errors import DataError
from spq_runtime.specs.architecture import Architecture

ImageInputs = Sequence[Path] | Tensor | Sequence[Tensor]  # the tensors of a sequence are [C, H, W], of any sizes

_MAX_SIMILARITY_COUNT = 2**24  # bounds the size of the similarity matrix in `find_nearest_neighbors`


def _iter_batches(
    model: nn.Module, images: ImageInputs, batch_size: int, workers: int | None, description: str = "Evaluating"
) -> Iterator[Tensor]:
    if len(images) and isinstance(images[0], Tensor):
        batches = batch_images(cast(Sequence[Tensor], images), batch_size)
        device = next(model.parameters()).device
        return (batch.to(device) for batch in track_progress(batches, description, cdiv(len(images), batch_size)))
    return iter_model_inputs(model, cast(Sequence[Path], images), batch_size, workers, description)


@torch.no_grad()
@wrap_worker_errors()
def compute_logits(
    model: nn.Module,
    images: ImageInputs,
    batch_size: int = 32,
    description: str = "Evaluating",
    workers: int | None = None,
) -> Tensor:
    """Run `model` on `images`, one batch at a time, and return float32 logits [N, classes] on the CPU.

    Args:
        model: A float or quantized classifier.
        images: Image paths, or a preprocessed tensor [N, C, H, W].
        batch_size: The number of images in each forward pass.
        description: The label of the progress bar.
        workers: The number of workers that decode image files. None selects the loader's default.
    """
    batches = _iter_batches(model, images, batch_size, workers, description)
    return torch.cat(list(copy_to_host(model(batch).float() for batch in batches)))


def compute_kl(logits: Tensor, float_logits: Tensor) -> Tensor:
    """Return KL(float || quantized) in nats, over the last dimension of the logits."""
    log_p, log_q = float_logits.log_softmax(-1), logits.log_softmax(-1)
    return (log_p.exp() * (log_p - log_q)).sum(-1)


@dataclass(frozen=True)
class Scores:
    """Evaluation metrics. The field names are keys in the commands' JSON output.

    Each tensor holds one value per image, so that callers can compute means and paired confidence intervals. A field is
    None if the metric does not apply.
    """

    images: int
    top1: Tensor | None = None  # 100 or 0, so that the mean is a percentage; the same for top5 and the agreements
    top5: Tensor | None = None
    agreement: Tensor | None = None
    kl: Tensor | None = None  # KL(float || quantized), in nats
    error: float | None = None  # norm(quantized - float) / norm(float), over all images
    cosine: Tensor | None = None
    patch_cosine: Tensor | None = None
    neighbour_agreement: Tensor | None = None

    def compute_means(self) -> dict[str, float | None]:
        """Return each field by name, with tensors reduced to their means."""
        return {
            name: value.double().mean().item() if isinstance(value, Tensor) else value
            for name, value in vars(self).items()
        }


def compute_relative_error(expected: Tensor, actual: Tensor) -> float:
    """Return `norm(actual - expected) / norm(expected)`, computed in float64."""
    return _divide_norms((actual.double() - expected).norm(), expected.double().norm())


def _divide_norms(error_norm: Tensor, expected_norm: Tensor) -> float:
    return (error_norm / expected_norm.clamp_min(1e-30)).item()


def _compute_cosine(expected: Tensor, actual: Tensor) -> Tensor:
    """Return the cosine similarity along the last dimension. It is 1 for equal vectors, including zero vectors."""
    cosine = F.cosine_similarity(expected.double(), actual.double(), dim=-1, eps=1e-100)
    return torch.where((expected == actual).all(-1), 1.0, cosine)


def _check_finite(expected: Tensor | None, actual: Tensor) -> None:
    if expected is not None and not expected.isfinite().all():
        raise DataError("the float model gives NaN or infinity on these images; check its weights and preprocessing")
    if not actual.isfinite().all():
        raise DataError(
            "the model gives NaN or infinity on these images; check its weights and preprocessing, "
            "and calibrate on images of the same range"
        )


class LogitAccumulator:
    """Reduces batches of logits to a few numbers per image, so that memory does not grow with the class count."""

    def __init__(self) -> None:
        # Python lists: small tensors that outlive each batch's large ones would fragment the heap.
        self._rows: dict[str, list[Any]] = defaultdict(list)

    def add_batch(self, float_logits: Tensor | None, logits: Tensor) -> None:
        """Add a batch of logits [B, classes]. Raise DataError if they differ in shape or are not finite."""
        _check_finite(float_logits, logits)
        top_count = min(5, logits.shape[1])
        rows = {"top": logits.topk(top_count).indices}
        if float_logits is not None:
            if float_logits.shape != logits.shape:
                raise DataError(
                    f"the shapes of float_logits, {list(float_logits.shape)}, and logits, {list(logits.shape)}, "
                    "differ; run both models on the same images"
                )
            expected, actual = float_logits.double(), logits.double()
            rows["float_top"] = float_logits.topk(top_count).indices
            rows["norms"] = torch.stack([(actual - expected).norm(dim=1), expected.norm(dim=1)], 1)
            if top_count == 1:  # a single output is always the top class, with probability 1
                rows["scalars"] = torch.cat([expected, actual], 1)
            else:
                rows["cosine"] = _compute_cosine(expected, actual)
                rows["agreement"] = 100.0 * (float_logits.argmax(1) == logits.argmax(1))
                rows["kl"] = compute_kl(logits.float(), float_logits.float()).clamp_min(0)  # rounding can make it < 0
        for name, values in rows.items():
            self._rows[name] += values.tolist()

    def _get_tensor(self, name: str, dtype: torch.dtype = torch.float64) -> Tensor:
        return torch.tensor(self._rows[name], dtype=dtype, device="cpu")

    def _compute_accuracy(self, name: str, labels: Tensor | None) -> dict[str, Any]:
        top_classes = self._get_tensor(name, torch.int64)
        if labels is not None and labels.shape != top_classes.shape[:1]:
            raise DataError(f"labels must have shape [{len(top_classes)}], one per image; got {list(labels.shape)}")
        if labels is None or top_classes.shape[1] == 1:
            return {}
        hits = top_classes == labels[:, None].cpu()
        return {"top1": 100.0 * hits[:, 0], "top5": 100.0 * hits.any(1)}

    def get_predictions(self) -> Tensor:
        """Return each image's top class [N], according to the float model if there is one."""
        return self._get_tensor("float_top" if "float_top" in self._rows else "top", torch.int64)[:, 0]

    def compute_scores(self, labels: Tensor | None = None) -> Scores:
        """Return the scores of all batches. Raise DataError unless `labels` is None or has a class index per image."""
        scores = self._compute_accuracy("top", labels)
        scores |= {name: self._get_tensor(name) for name in ("cosine", "agreement", "kl") if name in self._rows}
        if "norms" in self._rows:
            scores["error"] = _divide_norms(*self._get_tensor("norms").norm(dim=0))
        if "scalars" in self._rows:  # a scalar has no direction, so its cosine is computed across the images
            scores["cosine"] = _compute_cosine(*self._get_tensor("scalars").T[:, None])
        return Scores(len(self._rows["top"]), **scores)

    def compute_float_scores(self, labels: Tensor | None) -> Scores:
        """Return the float model's top-1 and top-5 accuracy, which are None without it or without `labels`."""
        accuracy = self._compute_accuracy("float_top", labels) if "float_top" in self._rows else {}
        return Scores(len(self._rows["top"]), **accuracy)


def compare_logits(float_logits: Tensor | None, logits: Tensor, labels: Tensor | None = None) -> Scores:
    """Score `logits` against the float model's logits and against labels.

    Args:
        float_logits: The float model's outputs [N, classes], or None to omit error, cosine, agreement and KL.
        logits: The outputs to score, [N, classes].
        labels: Integer class indices [N], or None to omit top-1 and top-5 accuracy.

    Raises:
        DataError: The shapes do not match, or an output is not finite.
    """
    accumulator = LogitAccumulator()
    accumulator.add_batch(float_logits, logits)
    return accumulator.compute_scores(labels)


def has_logits(architecture: Architecture) -> bool:
    """Return whether the model outputs one row of class scores per image. Any other model is scored as a backbone."""
    head = architecture.head
    return architecture.features is None and head.classes > 0 and head.pool != ""


@torch.no_grad()
@wrap_worker_errors()
def accumulate_logits(
    model: nn.Module,
    reference: nn.Module | Tensor | None,
    images: ImageInputs,
    batch_size: int,
    workers: int | None = None,
) -> LogitAccumulator:
    """Run `model` on `images`, decoding each once, and return the accumulated logits.

    `reference` is the float model, its logits [N, classes] on the CPU, or None. Raise DataError if an output is not
    finite, or if the shapes of the outputs differ.
    """
    variants = (model, reference) if isinstance(reference, nn.Module) else (model,)
    batches = _iter_batches(model, images, batch_size, workers)
    outputs = copy_to_host(variant(batch).float().reshape(len(batch), -1) for batch in batches for variant in variants)
    references = iter(reference.split(batch_size)) if isinstance(reference, Tensor) else outputs
    accumulator = LogitAccumulator()
    for logits in outputs:
        accumulator.add_batch(None if reference is None else next(references), logits)
    return accumulator


def _extract_features(model: Any, batch: Tensor, architecture: Architecture) -> tuple[Tensor, Tensor, Tensor]:
    """Return a backbone's output [B, -1], its last patch features [B, patches, C] and an embedding [B, -1]."""
    if architecture.features is None:
        if isinstance(model, TransformedInput):  # a transformers model, which computes both in one call
            *outputs, features = model.compute_outputs(batch)  # type: ignore[operator]
        else:
            features = model.forward_features(batch)
            outputs = [model.forward_head(features)]
        patches = features.flatten(1, -2)[:, architecture.embedding.prefix_tokens :]
    else:
        outputs = model(batch)
        patches = architecture.features.to_tokens(outputs[-1])
    concatenated = torch.cat([output.reshape(len(batch), -1) for output in outputs], 1).float()
    return concatenated, patches, concatenated if outputs[-1].ndim == 2 else patches.float().mean(1)


def find_nearest_neighbors(embeddings: Tensor) -> Tensor:
    """For each row of `embeddings` [N, D], return the index of the other row with the highest cosine similarity."""
    normalized, indices = F.normalize(embeddings), []
    for rows in torch.arange(len(normalized)).split(max(1, _MAX_SIMILARITY_COUNT // len(normalized))):
        indices.append((normalized[rows] @ normalized.T).scatter_(1, rows[:, None], -torch.inf).argmax(1))
    return torch.cat(indices)


@torch.no_grad()
@wrap_worker_errors()
def score_model(
    model: Any, float_model: nn.Module, images: ImageInputs, batch_size: int = 32, workers: int | None = None
) -> Scores:
    """Score the quantized `model` against `float_model` on `images`, which are paths or a tensor [N, C, H, W].

    A classifier is scored by its logits. A backbone is scored by its features. Only one batch of either is in memory at
    a time. Raises `DataError` if an output is not finite.
    """
    architecture = model.architecture
    if has_logits(architecture):
        return accumulate_logits(model, float_model, images, batch_size, workers).compute_scores()
    parts = defaultdict(list)
    for batch in _iter_batches(model, images, batch_size, workers):
        outputs, patches, embeddings = zip(
            *(_extract_features(variant, batch, architecture) for variant in (float_model, model)), strict=True
        )
        _check_finite(*outputs)
        rows = {
            "error_norm": (outputs[1] - outputs[0]).double().norm(dim=1),
            "expected_norm": outputs[0].double().norm(dim=1),
            "cosine": _compute_cosine(*outputs),
            "patch_cosine": _compute_cosine(*patches).mean(1),
            "expected": embeddings[0],
            "actual": embeddings[1],
        }
        for name, values in rows.items():
            parts[name].append(values.cpu())
    concatenated = {name: torch.cat(values) for name, values in parts.items()}
    error = _divide_norms(concatenated["error_norm"].norm(), concatenated["expected_norm"].norm())
    scores = Scores(len(images), error=error, cosine=concatenated["cosine"], patch_cosine=concatenated["patch_cosine"])
    if len(images) < 3:  # each image has at most one neighbor, so agreement is trivial
        return scores
    same = find_nearest_neighbors(concatenated["expected"]) == find_nearest_neighbors(concatenated["actual"])
    return replace(scores, neighbour_agreement=100.0 * same)
