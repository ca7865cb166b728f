"""The `quantize` entry point, which calibrates models and converts them in place."""

import os
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from spq_kernels import DeviceError, backend
from spq_kernels.backends import DriverVersionError
from spq_runtime import libraries, metrics, models
from spq_runtime.calibration import input_capture, pipeline, validation
from spq_runtime.calibration.layer_checkpoints import LayerCheckpoints, compute_run_hash
from spq_runtime.calibration.layerwise import CalibrationContext
from spq_runtime.config import Config
from spq_runtime.data.batches import (
    Batches,
    deduplicate_images,
    run_pre_hooks,
    sample_calibration_images,
    sample_images,
)
from spq_runtime.data.examples import Example, has_image_files, sample_examples
from spq_runtime.data.image_lists import batch_images, select_image_per_size
from spq_runtime.data.inputs import get_input_shape
from spq_runtime.data.normalization_checks import measure_input_range
from spq_runtime.data.transforms import Transform, TransformedInput
from spq_runtime.errors import ConfigError, DataError, SpqError, UnsupportedModelError
from spq_runtime.libraries.adapter import LibraryAdapter, remove_head
from spq_runtime.models.base import QuantizedModel
from spq_runtime.models.registry import find_backbones
from spq_runtime.models.swap import check_swappable
from spq_runtime.modules.embedding import check_images
from spq_runtime.serialization.containers import enable_save_pretrained
from spq_runtime.specs.provenance import SCORE_NAMES, CalibrationReport, compute_fingerprint
from spq_runtime.utils.hooks import has_user_hooks
from spq_runtime.utils.module_copy import copy_module_as_float32
from spq_runtime.utils.torch_modes import use_exact_arithmetic

_MAX_HOLDOUT_COUNT = 32
_SCORE_BATCH_SIZE = 8
_MAX_VERIFIED_SIZE_COUNT = 4  # image sizes at which the model that was read is compared with the float model


def quantize(
    model: Any,
    batches: Batches,
    config: Config | None = None,
    *,
    transform: Transform | None = None,
    resume: str | os.PathLike[str] | None = None,
    device: torch.device | str | None = None,
) -> Any:
    """Quantize a Vision Transformer, or every supported one inside `model`, in place.

    If the call raises or is interrupted, `model` is unchanged.

    Args:
        model: A supported model of timm, transformers, torchvision or open_clip, a transformers pipeline, or a module
            that contains such models. A containing module is run on `batches`, and each backbone is calibrated on the
            inputs that it receives.
        batches: The calibration images: a preprocessed float tensor [N, C, H, W], an iterable of such tensors or of
            `(images, labels)` pairs, or an image directory. docs/interface.md lists the other accepted forms. Batches
            may differ in image size if the model takes any size.
        config: The bit widths, scale mode and calibration method. The default is `Config()`.
        transform: Preprocesses image files and PIL images: a function from a PIL image to a float tensor [C, H, W], or
            a transformers image processor. The default is the model's own preprocessing.
        resume: A directory that stores each finished layer until `save` succeeds. A repeated call skips those layers.
        device: The CPU or CUDA device on which to calibrate; `model` does not move. The default is the model's GPU,
            then the current GPU if it is supported, then the CPU.

    Returns:
        `model`.

    Raises:
        ConfigError: `config` is not a `Config`, `transform` is not callable, or `device` is not a CPU or GPU.
        DataError: The images are too few, unreadable, not finite, of the wrong shape, blank or identical, or they
            are image files and need `transform`.
        UnsupportedModelError: The model has an unsupported module or non-finite weights, is already quantized, or
            would be inaccurate at W8A8.
        DeviceError: The model is on an unsupported GPU, or `device` is unavailable.
        ModelFileError: The `resume` directory cannot be written.
    """
    config = Config() if config is None else config
    if not isinstance(config, Config):
        raise ConfigError(f"config must be an spq.Config, not {type(config).__name__}")
    if transform is not None and not callable(transform):
        raise ConfigError(f"transform must be callable, got {transform!r:.80}")
    if libraries.is_pipeline(model):
        quantize_with_method(None, model.model, batches, config, resume, device, transform or model.image_processor)
        return model
    return quantize_with_method(None, model, batches, config, resume, device, transform)


def quantize_with_method(
    method: Callable[[CalibrationContext], None] | None,
    model: nn.Module,
    batches: Batches,
    config: Config,
    resume: str | os.PathLike[str] | None,
    device: torch.device | str | None,
    transform: Transform | None = None,
) -> Any:
    """Run `quantize` with the calibration function `method`, or with `config.method` if `method` is None."""
    adapters, devices = libraries.find_adapters(model), {}
    backbones, image_model = find_backbones(model, adapters), libraries.get_image_model(model)
    for name, backbone in backbones.items():
        with _prefix_errors(name):
            devices[name] = _validate_backbone(backbone, adapters.get(name), device)
    get_transform = partial(_select_transform, model, transform, is_required=bool(adapters))
    examples, inputs = [], dict.fromkeys(backbones, batches)
    if _is_container(image_model, backbones, adapters):
        examples = _sample_container_examples(image_model, backbones, batches, config, get_transform)
        inputs.update(input_capture.capture_backbone_inputs(image_model, backbones, examples))
    resume_directory, swaps = None if resume is None else Path(resume).absolute(), []
    for index, (name, backbone) in enumerate(backbones.items()):
        adapter, input_model = adapters.get(name), backbone
        if adapter is not None or transform is not None:
            shape = get_input_shape(backbone) if adapter is None else adapter.get_input_shape()
            input_model = TransformedInput(shape, get_transform, getattr(backbone, "pretrained_cfg", None))
        with _prefix_errors(name), use_exact_arithmetic(devices[name]):
            images = sample_images(input_model, inputs.pop(name), config.image_count, config.seed)
            if has_user_hooks(backbone) and not examples:  # a containing model has already run the hooks
                received = (run_pre_hooks(backbone, batch) for batch in batch_images(images, 32))
                images = [image.clone(memory_format=torch.contiguous_format) for batch in received for image in batch]
            float_model, images = _convert_to_timm(backbone, adapter, images)
            checkpoints = LayerCheckpoints(resume_directory, "", f"{index}-" if index else "")
            quantized_model, head = _calibrate_backbone(
                float_model, deduplicate_images(images), config, devices[name], checkpoints, method
            )
            quantized_model.encoder.to(next(backbone.parameters()).device)
        if adapter is not None:
            remove_head(quantized_model)
        swaps.append(libraries.Swap(backbone, adapter, quantized_model, head))
    if examples:
        _check_quantized_forward(image_model, swaps, examples[0])
    with torch.inference_mode(False):
        for swap in swaps:
            swap.apply()
    enable_save_pretrained(model)
    return model


def _is_container(model: nn.Module, backbones: dict[str, nn.Module], adapters: dict[str, LibraryAdapter]) -> bool:
    """Return whether `model` must be run to find the inputs of its backbones."""
    for adapter in adapters.values():
        if adapter.model is model:
            return len(backbones) > 1 or has_user_hooks(model) or has_user_hooks(adapter.backbone)
    return "" not in backbones


def _select_transform(model: nn.Module, transform: Transform | None, is_required: bool) -> Any:
    """Return `transform`, or else that of the library of `model`. None selects timm's, unless `is_required`."""
    transform = transform or libraries.load_transform(model)
    if transform is None and is_required:
        raise DataError(
            f"the {type(model).__name__} does not record how its images are preprocessed; pass transform, such as "
            "its image processor or weights.transforms(), or pass preprocessed tensors"
        )
    return transform


def _sample_container_examples(
    model: nn.Module,
    backbones: dict[str, nn.Module],
    batches: Batches,
    config: Config,
    get_transform: Callable[[], Transform | None],
) -> list[Example]:
    if has_image_files(batches) and (transform := get_transform()) is not None:
        input_model = TransformedInput((3, 0, 0), lambda: transform)  # the shape constrains only tensors
        batches = sample_calibration_images(input_model, batches, config.image_count, config.seed)
    examples = sample_examples(model, backbones.values(), batches, config.image_count, config.seed)
    if has_image_files(batches):
        input_capture.check_accepts_image_files(model, backbones)
    return examples


def _convert_to_timm(
    backbone: nn.Module, adapter: LibraryAdapter | None, images: list[Tensor]
) -> tuple[nn.Module, list[Tensor]]:
    """Return a float32 timm copy of `backbone`, and its inputs. A converted one gets the commonest size of `images`."""
    if adapter is None:
        return copy_module_as_float32(backbone), images
    ((shape, _),) = Counter(image.shape for image in images).most_common(1)
    float_model = adapter.convert(next(image for image in images if image.shape == shape)[None])
    return float_model, [adapter.crop_images(image[None])[0].contiguous() for image in images]


@contextmanager
def _prefix_errors(name: str) -> Iterator[None]:
    """Prefix the message of any `SpqError` with the backbone's `name`."""
    try:
        yield
    except SpqError as error:
        if name:
            error.args = (f"{name}: {error}",)
        raise


def _validate_backbone(
    model: nn.Module, adapter: LibraryAdapter | None, device: torch.device | str | None
) -> torch.device:
    """Check that `model` can be quantized, and return the calibration device."""
    if adapter is None:
        check_swappable(model, models.get_family(model))
    else:
        adapter.check()
    validation.check_weights(model)
    model_device = next(model.parameters()).device
    backend(model_device)  # raises DeviceError for a GPU that the kernels do not support
    return _select_calibration_device(device, model_device)


def _check_quantized_forward(model: nn.Module, swaps: list[libraries.Swap], example: Example) -> None:
    """Run `model` with the quantized backbones, which may lack an attribute or an option that it uses."""
    with input_capture.isolated_eval_mode(model), ExitStack() as stack:
        for swap in swaps:
            swap.apply_temporarily(stack)
        try:
            input_capture.run_example(model, example)
        except Exception as error:
            raise UnsupportedModelError(
                f"the model would fail once quantized ({type(error).__name__}: {error}); "
                "use only the quantized model's attributes and methods that docs/interface.md lists"
            ) from error


def _select_calibration_device(requested_device: torch.device | str | None, model_device: torch.device) -> torch.device:
    """Return `requested_device`. If it is None, prefer the model's GPU, then a supported current GPU, then the CPU."""
    if requested_device is None and model_device.type == "cuda":
        return model_device
    if requested_device is None:
        try:
            backend("cuda")
        except DeviceError as error:
            if isinstance(error, DriverVersionError) or torch.cuda.is_available():
                warnings.warn(f"calibrating on the CPU: {error}", stacklevel=1)
            return torch.device("cpu")
        return torch.device("cuda")
    if str(requested_device).partition(":")[0] not in ("cpu", "cuda"):
        raise ConfigError(f"device must be cpu or cuda, not {requested_device!r}")
    try:
        backend(requested_device)
    except DeviceError as error:  # calibration needs only PyTorch, so a GPU too old for the kernels is accepted
        if isinstance(error, DriverVersionError) or not torch.cuda.is_available():
            raise
    return torch.device(requested_device)


def _calibrate_backbone(
    float_model: nn.Module,
    images: list[Tensor],
    config: Config,
    device: torch.device,
    checkpoints: LayerCheckpoints,
    method: Callable[[CalibrationContext], None] | None,
) -> tuple[QuantizedModel, dict[str, Tensor]]:
    """Return a quantized copy of `float_model`, scored on holdout images, and the tensors of its head."""
    family = models.get_family(float_model)
    source = family.read(float_model)
    validation.check_limits(source.architecture, config)
    size_examples = select_image_per_size(images)
    for batch in size_examples:
        check_images(source.architecture.embedding, batch)
    network = pipeline.prepare_fake_quant_model(float_model, source, config, device)
    for batch in size_examples[:_MAX_VERIFIED_SIZE_COUNT]:
        validation.check_equivalence(family, float_model, network, batch)

    holdout_count = min(_MAX_HOLDOUT_COUNT, len(images) // 8) if len(images) >= 16 else 0
    checkpoints = replace(checkpoints, run_hash=compute_run_hash(float_model, source.architecture, images, config))
    pipeline.calibrate_model(network, images[holdout_count:], config, checkpoints, method)
    quantized = pipeline.build_quantized_model(float_model, source, network, config)
    # Without holdout images, calibration images are scored. Those scores are checked, but not reported.
    scored_images = images[: holdout_count or _SCORE_BATCH_SIZE]
    scores = metrics.score_model(quantized, float_model, scored_images, _SCORE_BATCH_SIZE).compute_means()
    if method is None:
        validation.check_scores(scores, config)
    quantized.record = CalibrationReport(
        compute_fingerprint(float_model),
        len(images) - holdout_count,
        holdout_count,
        input_range=measure_input_range(float_model, images),
        **{name: scores[name] for name in SCORE_NAMES if holdout_count},
    )
    quantized._resume_directory = checkpoints.directory
    return quantized, source.head
