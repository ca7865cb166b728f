"""The `save` and `load` entry points. A file is fully validated before it is used; see docs/format.md."""

import os
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter
from torch import Tensor, nn

from spq_kernels import backend
from spq_runtime import models
from spq_runtime.data.inputs import update_input_size
from spq_runtime.errors import ModelFileError, UnsupportedModelError
from spq_runtime.hub import resolve_model_path
from spq_runtime.models.base import QuantizedModel
from spq_runtime.modules.precompiled import PrecompiledKernels
from spq_runtime.serialization import model_files
from spq_runtime.serialization.containers import (
    delete_resume_directories,
    encode_container,
    find_quantized_models,
    load_container,
    read_container,
)
from spq_runtime.serialization.extra_modules import (
    ModuleSpec,
    add_extra_modules,
    find_extra_modules,
    remove_replaced_modules,
)
from spq_runtime.serialization.model_files import ModelMetadata
from spq_runtime.serialization.structure import check_callbacks
from spq_runtime.utils.files import CONTAINER_KEY, check_destination, save_tensors_atomically
from spq_runtime.utils.module_copy import copy_module
from spq_runtime.utils.torch_modes import use_default_dtype_and_device

_METADATA_ADAPTER = TypeAdapter(ModelMetadata)


def _declare_tensors(meta_model: QuantizedModel, extra_modules: ModuleSpec) -> dict[str, Tensor]:
    """Return meta tensors for everything that the file must hold, and remove the replaced modules of `meta_model`."""
    default_tensors = meta_model.tensors()
    remove_replaced_modules(meta_model, extra_modules)
    extra_tensors = {
        name: torch.empty(spec.shape, dtype=getattr(torch, spec.dtype), device="meta")
        for name, spec in extra_modules.get_tensor_specs().items()
    }
    replaced = extra_modules.children
    return {name: x for name, x in default_tensors.items() if name.partition(".")[0] not in replaced} | extra_tensors


def _save_model(model: QuantizedModel, path: Path) -> None:
    model_copy, config = copy_module(model), model.quantization
    architecture = model_files.get_validated_architecture(model_copy)
    meta_model = models.create_empty_model(architecture, config)
    extra_modules = find_extra_modules(model_copy, meta_model)
    model_tensors = model_copy.tensors() | {
        name: attrgetter(name)(model_copy) for name in extra_modules.get_tensor_specs()
    }
    declared = _declare_tensors(meta_model, extra_modules)
    # A missing bias in the head is stored as zeros, and a missing norm weight as ones.
    model_tensors |= {
        name: torch.full(declared[name].shape, float(name.endswith(".weight")))
        for name in declared.keys() - model_tensors
    }
    metadata = ModelMetadata(architecture, config, model.record, model.pretrained_cfg or {}, extra_modules)
    tensors = model_files.encode_tensors(model_tensors, declared, metadata.weight_formats)
    model_files.write_model_file(
        path, _METADATA_ADAPTER.dump_json(metadata, fallback=model_files.to_json_value), tensors
    )


def find_quantized_backbones(model: nn.Module) -> dict[str, QuantizedModel]:
    """Return the quantized models in `model`, by dotted name. Raises UnsupportedModelError if it has none."""
    backbones = find_quantized_models(model) if isinstance(model, nn.Module) else {}
    if not backbones:
        raise UnsupportedModelError(
            f"model must be or contain a quantized model, got a {type(model).__name__}; call spq.quantize first"
        )
    return backbones


@use_default_dtype_and_device()
def save(model: nn.Module, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
    """Write a quantized model to one safetensors file, atomically, and delete its `resume` checkpoints.

    Args:
        model: A model returned by `quantize` or `load`, or a module that contains such models.
        path: The output file. An existing file is replaced if it is empty or an spq model.
        overwrite: Whether to replace any other existing file too.

    Raises:
        UnsupportedModelError: `model` has no quantized backbone, or has a part that a file cannot hold, such as a
            patched method or a forward hook.
        ModelFileError: `path` cannot be written or may not be replaced. An existing file is left intact.
    """
    find_quantized_backbones(model)
    check_destination(Path(path), overwrite, not isinstance(model, QuantizedModel))
    check_callbacks(model)
    if isinstance(model, QuantizedModel):
        _save_model(model, Path(path))
    else:
        save_tensors_atomically(*encode_container(model), Path(path))
    delete_resume_directories(model)


@use_default_dtype_and_device()
def load(
    path: str | os.PathLike[str],
    device: torch.device | str | None = None,
    *,
    into: nn.Module | None = None,
    kernels: str | os.PathLike[str] | None = None,
) -> Any:
    """Load a model that `save` wrote. No float weights are needed, and no code from the file runs.

    Args:
        path: A file, a directory with one spq model, or `hf-hub:OWNER/NAME[/FILE][@REVISION]`.
        device: The target device. By default `into` stays on its device, and any other model is on the CPU.
        into: For the file of a module that contains backbones, a new float instance of it, to be modified in place.
            It may be on the meta device.
        kernels: A directory that `compile` wrote for this model. The model then compiles nothing, and rejects inputs
            beyond the limits that it was compiled for.

    Returns:
        `into` if it is given, otherwise a new float32 model, in eval mode.

    Raises:
        ModelFileError: The file is missing, corrupt or of a newer format, or it does not match `into`. Or `kernels` is
            damaged, or is for another model structure or version of spq.
        DeviceError: `device` cannot run the kernels, or `kernels` has none for its architecture.
        UnsupportedModelError: `into` has a lazy layer, a meta tensor that the file lacks, or an unsupported backbone.
    """
    backend("cpu" if device is None else device)  # raises for a GPU that the kernels do not support
    path, precompiled = resolve_model_path(path), None if kernels is None else PrecompiledKernels(kernels)
    if precompiled is not None and device is not None:
        precompiled.get_bundle(torch.empty(0, device=device).device)  # with the GPU's index
    if into is None:
        model = _load_model(path)
        if precompiled is not None:
            precompiled.attach([model])
        return model.eval().to("cpu" if device is None else device)
    load_container(path, into, device, precompiled)
    return (into if device is None else into.to(device)).eval()


def read_backbones(path: str | os.PathLike[str]) -> list[QuantizedModel]:
    """Return the quantized models in the file that `path` denotes. Those of a container have no head weights."""
    path = resolve_model_path(path)
    with model_files.open_model_file(path) as file:
        is_container = CONTAINER_KEY in file.metadata()
    return list(read_container(path)[0].values()) if is_container else [_load_model(path)]


def _load_model(path: Path) -> QuantizedModel:
    with model_files.open_model_file(path) as file:
        if class_name := file.metadata().get(CONTAINER_KEY):
            raise ModelFileError(
                f"{path} holds a {class_name} without its code; construct one, and call load(path, into=model)"
            )
        metadata = _METADATA_ADAPTER.validate_json(file.metadata().get("spq", ""))
        metadata.check(path)
        model = models.create_empty_model(metadata.architecture, metadata.config)
        declared = _declare_tensors(model, metadata.extra_modules)
        extra_specs = metadata.extra_modules.get_tensor_specs()
        model_files.check_shapes(file, declared, metadata.weight_formats)
        tensors = model_files.decode_tensors(model_files.read_tensors(file), declared, metadata.weight_formats)
        add_extra_modules(model, metadata.extra_modules, tensors)
    models.load_tensors(
        model,
        {
            name: tensor
            for name, tensor in tensors.items()
            if name not in extra_specs or extra_specs[name].role != "transient"
        },
    )
    model.record = metadata.record
    model.pretrained_cfg = metadata.get_pretrained_cfg()
    update_input_size(model)
    return model
