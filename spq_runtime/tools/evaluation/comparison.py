"""Quantize one model in several ways, and compare the results image by image."""

import copy
import hashlib
import json
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

import spq_kernels
import spq_runtime
from spq_runtime import metrics, models
from spq_runtime.calibration.layer_checkpoints import compute_run_hash
from spq_runtime.calibration.layerwise import CalibrationContext
from spq_runtime.config import Config
from spq_runtime.data.batches import sample_calibration_images
from spq_runtime.data.image_io import list_image_paths
from spq_runtime.errors import DataError, ModelFileError
from spq_runtime.metrics import Scores
from spq_runtime.modules.quantized_layers import count_predicted_sites
from spq_runtime.quantization import quantize_with_method
from spq_runtime.serialization.save_load import load, save
from spq_runtime.utils.files import save_tensors_atomically
from spq_runtime.utils.module_copy import copy_module_as_float32

Row = dict[str, Any]

MIN_PAIR_COUNT = 5
_STATIC_CALIBRATION_MODES = ("static", "minmax", "percentile")  # they share one calibration
PAIRED_METRICS = ("kl", "agreement", "top1", "cosine", "patch_cosine")


class Experiment(NamedTuple):
    label: str
    config: Config
    # Overrides `config.method`. Its repr is part of the cache key, so it must be unique and stable.
    method: Callable[[CalibrationContext], None] | None = None


@dataclass(frozen=True)
class ValidationSet:
    paths: Sequence[Path]
    labels: Tensor | None = None  # a class index per path

    @cached_property
    def key(self) -> str:
        return _compute_hash([*map(_hash_file, self.paths)])


def _compute_hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _hash_file(path: Path) -> bytes:
    """Return the SHA-256 of a regular file. For an unreadable one return no bytes, and let decoding report it."""
    with suppress(OSError):
        if path.is_file():
            return hashlib.sha256(path.read_bytes()).digest()
    return b""


@cache
def _hash_source_code() -> str:
    """Hash spq's source files, so that results cached by another version are never reused."""
    roots = (Path(package.__file__ or "").parent for package in (spq_kernels, spq_runtime))
    return _compute_hash([path.read_bytes() for root in roots for path in sorted(root.rglob("*.py"))])


def _offset_seed(experiment: Experiment, offset: int) -> Experiment:
    return experiment._replace(config=replace(experiment.config, seed=experiment.config.seed + offset))


def _average_over_seeds(seed_scores: list[Scores]) -> Scores:
    means: dict[str, Any] = {}
    for name, first in vars(seed_scores[0]).items():
        if name != "images" and first is not None:
            means[name] = sum(getattr(scores, name) for scores in seed_scores) / len(seed_scores)
    return replace(seed_scores[0], **means)


def _compute_t_quantile(degrees_of_freedom: int) -> float:
    """Return the 97.5% quantile of Student's t from a series, accurate to 0.2% if `degrees_of_freedom` >= 4."""
    n = degrees_of_freedom
    return 1.95996 + 2.37227 / n + 2.82250 / n**2 + 2.55585 / n**3 + 1.58953 / n**4


def compute_paired_changes(scores: Scores, baseline: Scores) -> dict[str, tuple[float, float]]:
    """Return each metric's mean per-image change from `baseline`, and the half-width of its 95% interval."""
    changes = {}
    for name in PAIRED_METRICS:
        if (values := getattr(scores, name)) is not None and len(values) >= MIN_PAIR_COUNT:
            change = (values - getattr(baseline, name)).double()
            half_width = _compute_t_quantile(len(change) - 1) * change.std().item() / len(change) ** 0.5
            changes[name] = change.mean().item(), half_width
    return changes


@dataclass
class Comparison:
    """Quantizes and scores `float_model`, which it moves to `device`, under several settings.

    If `cache_directory` is set, models and scores are stored there, and finished work is not repeated.
    """

    float_model: nn.Module
    calibration_directory: Path
    device: str
    cache_directory: Path | None = None
    batch_size: int = 32
    _float_logits: dict[str, Tensor] = field(default_factory=dict)
    _sample_hashes: dict[tuple[int, int], str] = field(default_factory=dict)
    _last_model: dict[str, tuple[Any, Row]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.calibration_paths = list_image_paths(self.calibration_directory)
        with torch.no_grad():
            fp32_model = copy_module_as_float32(self.float_model)
            architecture = models.get_family(fp32_model).read(fp32_model).architecture
            model_hash = compute_run_hash(fp32_model, architecture, torch.empty(0), None)
        preprocessing = getattr(self.float_model, "pretrained_cfg", None)
        self.key = _compute_hash(_hash_source_code(), model_hash, preprocessing, self.device)
        self.float_model.to(self.device)

    def check_disjoint(self, paths: Sequence[Path]) -> None:
        """Raise DataError if any of `paths` is a calibration image."""
        if overlap := {path.resolve() for path in paths} & {path.resolve() for path in self.calibration_paths}:
            raise DataError(f"{min(overlap)} is both a calibration and a validation image; the sets must be disjoint")

    def evaluate(self, experiments: Sequence[Experiment], validation: ValidationSet, seed_count: int = 1) -> list[Row]:
        """Return a row per experiment with its mean scores and their paired change from the first experiment.

        Scores are averaged over `seed_count` consecutive seeds, starting at the seed of the experiment's config.
        """
        self.check_disjoint(validation.paths)
        # Loop over seeds outermost and group experiments that share a calibration, so one cached model suffices.
        order = sorted(
            range(len(experiments)), key=lambda index: experiments[index].config.scales not in _STATIC_CALIBRATION_MODES
        )
        results = {
            (index, offset): self._evaluate_experiment(_offset_seed(experiments[index], offset), validation)
            for offset in range(seed_count)
            for index in order
        }
        rows: list[Row] = []
        baseline = None
        for index, experiment in enumerate(experiments):
            by_seed, metadata = zip(*(results[index, offset] for offset in range(seed_count)), strict=True)
            scores = _average_over_seeds(list(by_seed))
            row = {
                "label": experiment.label,
                "config": asdict(experiment.config),
                **scores.compute_means(),
                **metadata[0],
            }
            row["seeds"] = [
                {name: seed.compute_means()[name] for name in PAIRED_METRICS} | {"file": facts.get("file")}
                for seed, facts in zip(by_seed, metadata, strict=True)
            ]
            rows.append(row | {"change": None if baseline is None else compute_paired_changes(scores, baseline)})
            baseline = baseline or scores
        return rows

    def _compute_model_key(self, experiment: Experiment) -> str:
        """Return the model's file stem: its main settings, then a hash of all settings and the sampled pixels."""
        sample = experiment.config.image_count, experiment.config.seed
        if self.cache_directory is not None and sample not in self._sample_hashes:
            images = sample_calibration_images(self.float_model, self.calibration_directory, *sample)
            self._sample_hashes[sample] = hashlib.sha256(images.numpy().data).hexdigest()
        config, digest = experiment.config, self._sample_hashes.get(sample)
        architecture = (getattr(self.float_model, "pretrained_cfg", None) or {}).get("architecture", "model")
        bits = f"w{config.weight_bits}a{config.activation_bits}"
        prefix = re.sub(r"[^\w-]", "_", f"{architecture:.80}-{bits}-{config.method}-{config.scales}-seed{config.seed}")
        return f"{prefix}-{_compute_hash(self.key, config, experiment.method, digest)}"

    def _evaluate_experiment(self, experiment: Experiment, validation: ValidationSet) -> tuple[Scores, Row]:
        labels = None if validation.labels is None else validation.labels.tolist()
        path = self._get_cache_path(
            _compute_hash(self._compute_model_key(experiment), validation.key, labels), ".scores"
        )
        if (cached := _read_cache_file(path)) is not None:
            tensors, (numbers, metadata) = cached
            return Scores(**tensors, **numbers), metadata
        model, metadata = self._get_quantized(experiment)
        if metrics.has_logits(model.architecture):
            expected = self.get_float_logits(validation)
            accumulator = metrics.accumulate_logits(model.to(self.device), expected, validation.paths, self.batch_size)
            scores = accumulator.compute_scores(validation.labels)
            float_means = accumulator.compute_float_scores(validation.labels).compute_means()
            metadata = metadata | {"float_top1": float_means["top1"]}
        else:
            scores = metrics.score_model(model.to(self.device), self.float_model, validation.paths, self.batch_size)
        tensors = {name: value for name, value in vars(scores).items() if isinstance(value, Tensor)}
        _write_cache_file(path, tensors, [{"images": scores.images, "error": scores.error}, metadata])
        return scores, metadata

    def get_float_logits(self, validation: ValidationSet) -> Tensor:
        """Return the float model's logits [N, classes] for `validation`, computing them only once."""
        if validation.key not in self._float_logits:
            path = self._get_cache_path(_compute_hash(self.key, validation.key), ".logits")
            if (cached := _read_cache_file(path)) is None:
                cached = {"logits": metrics.compute_logits(self.float_model, validation.paths, self.batch_size)}, None
                _write_cache_file(path, *cached)
            self._float_logits[validation.key] = cached[0]["logits"]
        return self._float_logits[validation.key]

    def _get_quantized(self, experiment: Experiment) -> tuple[Any, Row]:
        """Return the model and its calibration metadata. Modes that measure scales reuse the static calibration."""
        if experiment.config.measures_scales:
            static_experiment = experiment._replace(config=replace(experiment.config, scales="static"))
            static_model, metadata = self._get_quantized(static_experiment)
            return models.convert_scale_mode(static_model, experiment.config.scales), metadata
        key = self._compute_model_key(experiment)
        if key not in self._last_model:
            self._last_model = {key: self._load_cached(key) or self._calibrate(key, experiment)}
        return self._last_model[key]

    def _load_cached(self, key: str) -> tuple[Any, Row] | None:
        path, cached = self._get_cache_path(key, ".safetensors"), _read_cache_file(self._get_cache_path(key, ".cost"))
        with suppress(ModelFileError):  # missing or damaged, so it is calibrated again
            return None if path is None or cached is None else (load(path), cached[1])
        return None

    def _calibrate(self, key: str, experiment: Experiment) -> tuple[Any, Row]:
        model, start = copy.deepcopy(self.float_model), time.perf_counter()
        quantize_with_method(
            experiment.method,
            model,
            self.calibration_directory,
            experiment.config,
            self._get_cache_path(key, ".resume"),
            self.device,
        )
        metadata: Row = {"seconds": round(time.perf_counter() - start, 1), "threads": torch.get_num_threads()}
        metadata["predicted_sites"], metadata["sites"] = count_predicted_sites(model)
        if (path := self._get_cache_path(key, ".safetensors")) is not None:
            save(model, path, overwrite=True)
            metadata |= {"file": path.name, "bytes": path.stat().st_size}
            _write_cache_file(path.with_suffix(".cost"), {}, metadata)
        return model, metadata

    def _get_cache_path(self, key: str, suffix: str) -> Path | None:
        if self.cache_directory is None:
            return None
        try:
            self.cache_directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ModelFileError(
                f"cannot cache results in {self.cache_directory}: {error}; choose a writable directory"
            ) from error
        return self.cache_directory / f"{key}{suffix}"


def _read_cache_file(path: Path | None) -> tuple[dict[str, Any], Any] | None:
    """Return the (tensors, metadata) of `_write_cache_file`, or None if the file is missing or damaged."""
    if path is not None:
        with suppress(OSError, SafetensorError), safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            return tensors, json.loads(file.metadata()["facts"])
    return None


def _write_cache_file(path: Path | None, tensors: dict[str, Tensor], metadata: object) -> None:
    if path is not None:
        save_tensors_atomically(tensors, {"facts": json.dumps(metadata)}, path)
