"""The `compile` entry point, which builds all of a model's kernels ahead of time. It needs no GPU."""

import os
from collections.abc import Iterator
from itertools import product
from pathlib import Path

import torch
from torch import Tensor, nn

import spq_runtime
from spq_kernels.plans.cache import PlanSource, get_cache_directory, get_cache_path, read_plan_source, use_plan_source
from spq_kernels.plans.targets import TARGETS
from spq_kernels.progress import track_progress
from spq_kernels.runtime.bundle import KernelBundle, get_member_name
from spq_kernels.runtime.launch import Launch
from spq_kernels.runtime.program_cache import override_executor
from spq_kernels.runtime.recorder import collect_launches
from spq_kernels.runtime.specialization import KernelSpecialization, specialize_launch
from spq_kernels.testing.fake_device import DryRunExecutor
from spq_runtime.errors import ConfigError, ModelFileError
from spq_runtime.models.base import QuantizedModel
from spq_runtime.modules.input_normalization import read_normalization
from spq_runtime.modules.precompiled import describe_kernel_structure, get_bundle_path
from spq_runtime.serialization.save_load import find_quantized_backbones, read_backbones
from spq_runtime.specs.provenance import CalibrationReport
from spq_runtime.specs.shape_buckets import list_covering_shapes
from spq_runtime.utils.files import check_writable, replace_file_atomically
from spq_runtime.utils.module_copy import copy_module
from spq_runtime.utils.torch_modes import use_default_dtype_and_device

MAX_BATCH_SIZE, MAX_IMAGE_SIZE = 4096, 4096  # every batch size, and every grid, is enumerated
_DTYPE_DEPENDENT_LAUNCHES = "embed_patches", "dense", "norm", "mean_tokens"


def _read_plans(path: Path) -> PlanSource:
    try:
        return read_plan_source(path)
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read the tuned plans in {path}: {error}; run `spq tune` again") from error


def _select_plans(arch: str, path: str | os.PathLike[str] | None) -> PlanSource:
    """Return the plans in `path`, or this machine's tuned plans for `arch`, or else the defaults."""
    target = TARGETS[arch]
    if path is not None:
        source = _read_plans(Path(path))
        if source.target.capability != target.capability:
            raise ConfigError(f"{path} has plans for sm_{source.target.capability}, but arch is {arch}")
        return source
    # These files are named for their GPU and for the installed Triton.
    suffix = get_cache_path(target._replace(name="")).name
    sources = {path: _read_plans(path) for path in sorted(get_cache_directory().glob(f"*{suffix}"))}
    sources = {path: source for path, source in sources.items() if source.target.capability == target.capability}
    if len(sources) > 1:
        raise ConfigError(f"{arch} has been tuned in {', '.join(map(str, sources))}; choose one with plans (--plans)")
    return next(iter(sources.values()), PlanSource(target, {}))


def _iter_meta_variants(model: QuantizedModel) -> Iterator[tuple[QuantizedModel, torch.dtype]]:
    """Yield a meta copy of `model` with an input dtype. Those dtypes affect separate kernels, so pairs cover them.

    A classifier is listed with and without a bias, which a file does not record.
    """
    for dtype, has_bias in product((torch.float32, torch.float16, torch.bfloat16), (True, False)):
        meta_model = copy_module(model, lambda tensor: torch.empty_like(tensor, device="meta")).to("meta", dtype)
        meta_model.encoder.kernels, meta_model.record = None, CalibrationReport()
        for linear in (module for module in meta_model.modules() if type(module) is nn.Linear):
            bias = nn.Parameter(linear.weight.new_empty(linear.out_features), requires_grad=False)
            linear.register_parameter("bias", bias if has_bias else None)
        yield meta_model, dtype
    if read_normalization(model, model.in_chans) is not None:
        yield meta_model, torch.uint8


def _collect_kernels(
    model: QuantizedModel, source: PlanSource, max_batch_size: int, max_image_size: int | None
) -> dict[str, Launch]:
    """Return a launch of each kernel that `model` can need, by the kernel's name in a bundle."""
    launches: dict[str, Launch] = {}
    seen: set[KernelSpecialization] = set()

    def record_calls(meta_model: QuantizedModel, images: Tensor) -> bool:
        """Return whether the calls on `images` need a new kernel of those that depend on a dtype."""
        with collect_launches() as recorded:
            meta_model.run_all_entry_points(images)
        is_new = False
        for launch in recorded:
            specialization = specialize_launch(launch, source.target)
            if specialization not in seen:
                seen.add(specialization)
                launches[get_member_name(specialization)] = launch
                is_new |= launch.name in _DTYPE_DEPENDENT_LAUNCHES
        return is_new

    shapes = list_covering_shapes(model.architecture, max_batch_size, max_image_size)
    with override_executor(DryRunExecutor(source.target)), use_plan_source(source), torch.no_grad():
        variants = list(_iter_meta_variants(model))
        for shape in track_progress(shapes, "Listing kernels", len(shapes)):
            for index, (meta_model, dtype) in enumerate(variants):
                # All variants have the same plans, so the others need a new kernel only if the first does.
                is_new = record_calls(meta_model, torch.empty(shape, dtype=dtype, device="meta"))
                if index == 0 and not is_new:
                    break
    return launches


def _check_limit(name: str, value: object, maximum: int) -> None:
    if type(value) is not int or not 1 <= value <= maximum:
        raise ConfigError(f"{name} must be an integer from 1 to {maximum}, got {value!r}")


@use_default_dtype_and_device()
def compile(
    model: nn.Module | str | os.PathLike[str],
    output_directory: str | os.PathLike[str],
    *,
    arch: str,
    max_batch_size: int,
    max_image_size: int | None = None,
    plans: str | os.PathLike[str] | None = None,
) -> Path:
    """Compile every kernel that `model` needs within the given limits, for `load(kernels=output_directory)`.

    Args:
        model: A quantized model, a module that contains some, or anything that `load` reads.
        output_directory: Created if it is missing. Only its file for `arch` is written or replaced.
        arch: The GPU architecture, such as "sm_86".
        max_batch_size: The largest batch.
        max_image_size: The largest height and width, for a model that takes any size. The calibrated size is always
            included.
        plans: A file that `spq tune` wrote. By default, this machine's file for `arch` is used if it has one.

    Returns:
        The file that was written.

    Raises:
        ConfigError: An argument is invalid, or `max_image_size` is given for a model of fixed size.
        ModelFileError: `model` cannot be read, or `output_directory` cannot be written.
        UnsupportedModelError: `model` has no quantized backbone.
    """
    if arch not in TARGETS:
        raise ConfigError(f"arch must be one of {', '.join(TARGETS)}, got {arch!r}")
    _check_limit("max_batch_size", max_batch_size, MAX_BATCH_SIZE)
    source = _select_plans(arch, plans)
    backbones = (
        list(find_quantized_backbones(model).values()) if isinstance(model, nn.Module) else read_backbones(model)
    )
    if max_image_size is not None:
        _check_limit("max_image_size", max_image_size, MAX_IMAGE_SIZE)
        if not any(backbone.architecture.embedding.dynamic_size for backbone in backbones):
            raise ConfigError(
                f"max_image_size is {max_image_size}, but the model takes only its calibrated size; leave it out, "
                "or quantize a model created with dynamic_img_size=True (for Swin, strict_img_size=False)"
            )
    path = get_bundle_path(Path(output_directory), source.target.capability)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ModelFileError(f"cannot create the directory {path.parent}: {error.strerror}") from error
    check_writable(path, "kernels")

    from spq_kernels.runtime.compiler import compile_launches  # imports Triton

    launches: dict[str, Launch] = {}
    for backbone in backbones:
        launches |= _collect_kernels(backbone, source, max_batch_size, max_image_size)
    properties = {
        "version": spq_runtime.__version__,
        "max_batch_size": max_batch_size,
        "max_image_size": max_image_size,
        "backbones": list(map(describe_kernel_structure, backbones)),
    }
    binaries = dict(zip(launches, compile_launches(list(launches.values()), source.target), strict=True))
    with replace_file_atomically(path) as temporary_path:
        KernelBundle(source, properties, binaries=binaries).write(temporary_path)
    return path
