"""A directory of kernels from `compile`, and the limits that it puts on a model's inputs."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import spq_runtime
from spq_kernels import DeviceError, backend
from spq_kernels.plans.targets import TARGETS
from spq_kernels.runtime.bundle import KernelBundle, compute_source_digest
from spq_kernels.runtime.launch import ALIGNMENT
from spq_kernels.runtime.program_cache import get_executor
from spq_runtime.errors import DataError, ModelFileError
from spq_runtime.modules.input_normalization import read_normalization
from spq_runtime.specs.provenance import get_invariant_settings
from spq_runtime.specs.stored_names import format_stored

_RECOMPILE_ADVICE = "run `spq compile` again"


def get_bundle_path(directory: Path, capability: int | str) -> Path:
    return directory / f"spq-sm_{capability}.zip"


def describe_kernel_structure(model: Any) -> dict[str, str]:
    """Return the properties of the quantized `model` that its kernels depend on, by display name."""
    architecture, config = model.architecture, model.quantization
    properties = {name: getattr(config, name) for name in ("scales", "weight_bits", "chunks")}
    properties |= get_invariant_settings(architecture) | {"embedding": architecture.embedding}
    properties |= {"head": architecture.head, "normalization": read_normalization(model, model.in_chans)}
    for index, spec in enumerate(architecture.layers):
        properties |= {f"quantizer {name} of layer {index}": site for name, site in spec.formats.items()}
        properties[f"layer {index}"] = spec
    return {name: format_stored(value) for name, value in properties.items()}


def _read_bundle(path: Path) -> KernelBundle:
    try:
        bundle = KernelBundle.read(path)
    except (OSError, ValueError) as error:
        raise ModelFileError(f"{path} is damaged or unreadable ({error}); {_RECOMPILE_ADVICE}") from error
    compiled_release = f"{bundle.properties.get('version')} (source {bundle.source_digest})"
    if compiled_release != (release := f"{spq_runtime.__version__} (source {compute_source_digest()})"):
        raise ModelFileError(f"{path} is from spq {compiled_release}, but this is spq {release}; {_RECOMPILE_ADVICE}")
    return bundle


class PrecompiledKernels:
    """The bundles in `directory`, one for each architecture. A copy of this object reads them again.

    Raises:
        ModelFileError: `directory` has no bundle, or one that is damaged or from another version of spq.
    """

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.directory = Path(directory).absolute()
        paths = sorted(self.directory.glob(get_bundle_path(self.directory, "*").name))
        if not paths:
            raise ModelFileError(f"kernels={str(directory)!r} is not a directory that `spq compile` has written")
        self._bundles = {path: _read_bundle(path) for path in paths}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.directory,)

    def attach(self, backbones: list[Any]) -> None:
        """Make the quantized `backbones` use these kernels. Raises ModelFileError if those are for other models."""
        structures = list(map(describe_kernel_structure, backbones))
        for path, bundle in self._bundles.items():
            compiled_structures = bundle.properties["backbones"]
            pairs = [({"backbone count": len(compiled_structures)}, {"backbone count": len(structures)})]
            for compiled, actual in pairs + list(zip(compiled_structures, structures, strict=False)):
                if name := next((name for name in compiled if compiled[name] != actual.get(name)), None):
                    raise ModelFileError(
                        f"{path} is for another model structure: its {name} is {compiled[name]}, "
                        f"and the model's is {actual.get(name)}; {_RECOMPILE_ADVICE}"
                    )
        for backbone in backbones:
            backbone.encoder.kernels = self

    def get_bundle(self, device: torch.device) -> KernelBundle:
        """Return the bundle for `device`, or the first if it runs no kernel. Raises DeviceError if there is none."""
        bundles = {bundle.plans.target.capability: bundle for bundle in self._bundles.values()}
        if backend(device) != "triton":
            return next(iter(bundles.values()))
        capability = get_executor(device).target.capability
        if capability not in bundles:
            arch = f"sm_{capability}"
            advice = f"run `spq compile --arch {arch}`" if arch in TARGETS else "load the model without kernels"
            raise DeviceError(
                f"{self.directory} has kernels for {', '.join(f'sm_{number}' for number in bundles)}, but this GPU is "
                f"{arch}; {advice}"
            )
        return bundles[capability]


def fit_images_to_bundle(images: Tensor, bundle: KernelBundle, image_size: tuple[int, int]) -> Tensor:
    """Return `images` [B, C, H, W] in a layout and dtype that `bundle` has kernels for.

    Raises:
        DataError: The batch size, or an image size other than the calibrated `image_size`, exceeds the bundle's limit.
    """
    batch_size, channel_count, height, width = images.shape
    max_batch_size, max_image_size = bundle.properties["max_batch_size"], bundle.properties["max_image_size"]
    if batch_size > max_batch_size:
        raise DataError(
            f"the batch has {batch_size} images, but the kernels were compiled with max_batch_size={max_batch_size}; "
            f"split it, or {_RECOMPILE_ADVICE}"
        )
    if (height, width) != image_size and max(height, width) > (max_image_size or 0):
        raise DataError(
            f"the images are {height}x{width}, but the kernels were compiled for {image_size[0]}x{image_size[1]} with "
            f"max_image_size={max_image_size}; resize them, or {_RECOMPILE_ADVICE}"
        )
    dtype = torch.float32 if images.dtype == torch.float64 else images.dtype
    is_contiguous = images.stride() == (channel_count * height * width, height * width, width, 1)
    if is_contiguous and images.data_ptr() % ALIGNMENT == 0 and dtype == images.dtype:
        return images
    return images.new_empty(images.shape, dtype=dtype).copy_(images)
