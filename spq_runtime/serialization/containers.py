"""Save and load a container: a module that has quantized backbones among its submodules.

The file holds their encoders and the rest of the state dict. The user supplies the container's code.
"""

import sys
from contextlib import ExitStack
from importlib import import_module
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from pydantic import TypeAdapter
from torch import Tensor, nn

from spq_runtime import models
from spq_runtime.errors import ModelFileError, UnsupportedModelError
from spq_runtime.libraries import Swap, find_adapters
from spq_runtime.libraries.adapter import QUANTIZED_NAME
from spq_runtime.models.base import QuantizedModel
from spq_runtime.models.registry import find_backbones, get_qualified_class_name
from spq_runtime.models.swap import check_swappable
from spq_runtime.modules.precompiled import PrecompiledKernels
from spq_runtime.serialization import model_files
from spq_runtime.serialization.model_files import STRUCTURE_KEY, ModelMetadata, Tensors
from spq_runtime.serialization.structure import ContainerStructure, describe_structure, list_float_modules
from spq_runtime.specs.architecture import Architecture
from spq_runtime.specs.provenance import get_invariant_settings
from spq_runtime.utils.files import CONTAINER_KEY, delete_resume_files
from spq_runtime.utils.module_copy import copy_module_as_float32

_METADATA_ADAPTER = TypeAdapter(dict[str, ModelMetadata])
_STRUCTURE_ADAPTER = TypeAdapter(ContainerStructure)
TRANSIENT_PREFIX = "spq_transient."  # precedes the name of a non-persistent buffer


def _get_state_without_encoders(model: nn.Module) -> dict[str, Any]:
    """Return the state dict without the quantized encoders, under any of their names if they are shared."""
    names = [name for name, module in model.named_modules(remove_duplicate=False) if isinstance(module, QuantizedModel)]
    encoder_prefixes = tuple(f"{name}.encoder." for name in names)
    derived_keys = {f"{name}.{member}" for name in names for member in ("anchor", "signature", "input_range")}
    return {
        key: value
        for key, value in model.state_dict(keep_vars=True).items()
        if not (key.startswith(encoder_prefixes) or key in derived_keys)
    }


def _get_transient_buffers(model: nn.Module) -> Tensors:
    """Return the non-persistent buffers outside the quantized encoders, by dotted name."""
    return {
        key: buffer
        for name, module in list_float_modules(model).items()
        for key, buffer in module.named_buffers(name, recurse=False, remove_duplicate=False)
        if key.rpartition(".")[2] in module._non_persistent_buffers_set
    }


def find_quantized_models(model: nn.Module) -> dict[str, QuantizedModel]:
    return {name: module for name, module in model.named_modules() if isinstance(module, QuantizedModel)}


def delete_resume_directories(model: nn.Module) -> None:
    for backbone in find_quantized_models(model).values():
        if backbone._resume_directory is not None:
            delete_resume_files(backbone._resume_directory)
            backbone._resume_directory = None


def enable_save_pretrained(model: nn.Module) -> None:
    """Make `save_pretrained` work on the transformers models in `model`, if there can be any."""
    if "transformers.modeling_utils" in sys.modules:
        import_module(f"{__package__}.pretrained").attach_quantizer(model)


def encode_container(model: nn.Module) -> tuple[Tensors, dict[str, str]]:
    """Return the tensors and the metadata of the file for `model`."""
    tensors: Tensors = {}
    transient_buffers = {TRANSIENT_PREFIX + key: buffer for key, buffer in _get_transient_buffers(model).items()}
    for key, value in (_get_state_without_encoders(model) | transient_buffers).items():
        if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_meta or value.is_quantized:
            raise UnsupportedModelError(
                f"cannot save {key}: a model file holds only dense, unquantized tensors with data; convert it to one"
            )
        tensors[key] = value.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    backbone_metadata = {}
    for name, backbone in find_quantized_models(model).items():
        architecture, config = model_files.get_validated_architecture(backbone), backbone.quantization
        declared = models.create_empty_model(architecture, config).encoder.state_dict(prefix="encoder.")
        backbone_metadata[name] = ModelMetadata(architecture, config, backbone.record, backbone.pretrained_cfg or {})
        stored = model_files.encode_tensors(backbone.tensors(), declared, backbone_metadata[name].weight_formats)
        tensors |= {f"{name}.{key}": tensor for key, tensor in stored.items()}
    text = _METADATA_ADAPTER.dump_json(backbone_metadata, fallback=model_files.to_json_value)
    structure = _STRUCTURE_ADAPTER.dump_json(describe_structure(model)).decode()
    metadata = {CONTAINER_KEY: get_qualified_class_name(model), STRUCTURE_KEY: structure}
    return tensors, model_files.build_file_metadata(text, tensors, **metadata)


def list_backbone_names(path: Path) -> list[str]:
    with model_files.open_model_file(path) as file:
        return list(_METADATA_ADAPTER.validate_json(file.metadata().get("spq", "")))


def read_container(path: Path) -> tuple[dict[str, QuantizedModel], Tensors, ContainerStructure | None]:
    """Return each backbone with only its encoder loaded, the remaining tensors, and from format 4 the structure."""
    with model_files.open_model_file(path) as file:
        if CONTAINER_KEY not in file.metadata():
            raise ModelFileError(f"{path} holds a single backbone; load it without into, and assign it to your model")
        quantized_models, declared = {}, {}
        backbone_metadata = _METADATA_ADAPTER.validate_json(file.metadata().get("spq", ""))
        for name, metadata in backbone_metadata.items():
            metadata.check(path)
            quantized = quantized_models[name] = models.create_empty_model(metadata.architecture, metadata.config)
            quantized.record, quantized.pretrained_cfg = metadata.record, metadata.get_pretrained_cfg()
            declared[name] = quantized.encoder.state_dict(prefix="encoder.")
            model_files.check_shapes(file, declared[name], metadata.weight_formats, f"{name}.", "encoder.")
        stored = model_files.read_tensors(file)
        for name, quantized in quantized_models.items():
            keys = [key for key in stored if key.startswith(f"{name}.encoder.")]
            encoder_tensors = {key.removeprefix(f"{name}."): stored.pop(key) for key in keys}
            tensors = model_files.decode_tensors(
                encoder_tensors, declared[name], backbone_metadata[name].weight_formats
            )
            models.load_tensors(
                quantized.encoder, {key.removeprefix("encoder."): value for key, value in tensors.items()}
            )
        structure = file.metadata().get(STRUCTURE_KEY)
        return quantized_models, stored, _STRUCTURE_ADAPTER.validate_json(structure) if structure else None


def _get_backbone_settings(architecture: Architecture) -> dict[str, Any]:
    spec = architecture.embedding
    sizes = {"image size": spec.image_size, "patch size": spec.patch, "channels": spec.channels, "width": spec.width}
    return get_invariant_settings(architecture) | sizes | {"prefix tokens": spec.prefix_tokens}


def _get_shapes(state: dict[str, Any]) -> dict[str, Any]:
    return {key: list(value.shape) if isinstance(value, Tensor) else value for key, value in state.items()}


def _get_dtypes(state: Tensors) -> dict[str, Any]:
    return {key: "floating-point" if value.is_floating_point() else value.dtype for key, value in state.items()}


def _check_equal(path: Path, saved: dict[str, Any], actual: dict[str, Any], label: str) -> None:
    for key in saved | actual:
        if saved.get(key) != actual.get(key):
            raise ModelFileError(
                f"{label} {key or '(root)'} is {saved.get(key, 'absent')!s:.200} in {path} and "
                f"{actual.get(key, 'absent')!s:.200} in `into`; construct `into` as the saved model was, "
                "and repeat any later change to it"
            )


def _check_tensors(path: Path, state: Tensors, transient_buffers: Tensors, model: nn.Module) -> None:
    """Raise unless `state` and `transient_buffers` fit `model` and provide all of its meta tensors."""
    actual = _get_state_without_encoders(model)
    _check_equal(path, _get_shapes(state), _get_shapes(actual), "the tensor")
    _check_equal(path, _get_dtypes(state), _get_dtypes(actual), "the dtype of")
    first_keys: dict[int, str] = {}
    for key, tensor in actual.items():
        first_key = first_keys.setdefault(id(tensor), key)
        if first_key != key and not torch.allclose(state[first_key], state[key], rtol=0, atol=0, equal_nan=True):
            raise ModelFileError(f"{first_key} and {key} differ in {path}, but are one tensor in `into`; untie them")
    for key, buffer in _get_transient_buffers(model).items():
        if buffer.is_meta and key not in transient_buffers:
            raise UnsupportedModelError(f"{key} is a meta tensor that {path} does not hold; give it its values")


def _check_structure(path: Path, saved: ContainerStructure, model: nn.Module) -> None:
    actual = describe_structure(model)
    _check_equal(path, saved.classes, actual.classes, "the module")
    # An attribute that only one side has comes from another version of the code. `into` may have additional hooks.
    saved_attributes = {key: value for key, value in saved.attributes.items() if key in actual.attributes}
    _check_equal(path, saved_attributes, {key: actual.attributes[key] for key in saved_attributes}, "the attribute")
    for name, callbacks in saved.callbacks.items():
        for callback in callbacks:
            if callback not in actual.callbacks.get(name, ()):
                raise ModelFileError(f"{name or 'the model'} has the {callback} in {path}, but not in `into`; add it")


def _allocate_meta_tensors(model: nn.Module, device: torch.device) -> None:
    """Replace each meta parameter and buffer with zeros on `device`. Unlike `to_empty`, keep tied tensors tied."""
    replacements: dict[Tensor, Tensor] = {}
    for module in model.modules():
        for name, tensor in (module._parameters | module._buffers).items():
            if tensor is not None and tensor.is_meta:
                zeros = torch.zeros_like(tensor, device=device)
                replacement = nn.Parameter(zeros, tensor.requires_grad) if name in module._parameters else zeros
                setattr(module, name, replacements.setdefault(tensor, replacement))


def _restore_transient_buffers(model: nn.Module, buffers: Tensors, device: torch.device) -> None:
    """Assign `buffers` whatever their shapes, since a cache may have grown. A float buffer keeps its dtype."""
    modules = list_float_modules(model)
    for key, tensor in buffers.items():
        module_name, _, name = key.rpartition(".")
        if module_name in modules and name in modules[module_name]._buffers:
            old = modules[module_name]._buffers[name]
            modules[module_name]._buffers[name] = tensor.to(device) if old is None else tensor.to(old)


def load_container(
    path: Path, model: nn.Module, device: torch.device | str | None, kernels: PrecompiledKernels | None
) -> None:
    """Load the file into the float `model`, in place. All checks run before `model` is modified.

    Meta tensors are allocated on `device`. If it is None, that is the device of the other tensors, or else the CPU.
    """
    quantized_models, state, structure = read_container(path)
    if kernels is not None:
        kernels.attach(list(quantized_models.values()))
    transient_keys = [key for key in state if key.startswith(TRANSIENT_PREFIX)]
    transient_buffers = {key.removeprefix(TRANSIENT_PREFIX): state.pop(key) for key in transient_keys}
    adapters, tensors = find_adapters(model), dict(chain(model.named_parameters(), model.named_buffers()))
    backbones = find_backbones(model, adapters)
    for key, tensor in tensors.items():
        if nn.parameter.is_lazy(tensor):
            raise UnsupportedModelError(f"{key} is uninitialized in `into`; run the model once, for its lazy layers")
    if device is None:
        device = next((tensor.device for tensor in tensors.values() if not tensor.is_meta), "cpu")
    device, swaps = torch.device(device), []
    for name, quantized in quantized_models.items():
        is_converted = quantized.architecture.library_head is not None
        name = name.removesuffix(QUANTIZED_NAME).removesuffix(".") if is_converted else name
        if name not in backbones or is_converted != (name in adapters):
            raise ModelFileError(
                f"{path} has a backbone at {name}, but `into` has backbones at {list(backbones)}; "
                "construct `into` with the same arguments as the saved model"
            )
        if (adapter := adapters.get(name)) is not None:
            adapter.check()
            architecture, head = adapter.read_architecture(quantized.architecture.embedding.image_size), {}
        else:
            family = models.get_family(backbones[name])
            check_swappable(backbones[name], family)
            source = family.read(copy_module_as_float32(backbones[name]))
            architecture, head = source.architecture, source.head
        saved_settings = _get_backbone_settings(quantized.architecture)
        _check_equal(path, saved_settings, _get_backbone_settings(architecture), f"{name}:")
        first_parameter = next(backbones[name].parameters())
        quantized.encoder.to(device if first_parameter.is_meta else first_parameter.device)
        swaps.append(Swap(backbones[name], adapter, quantized, head))
    with ExitStack() as stack:  # swap temporarily, to compare everything outside the encoders
        for swap in swaps:
            swap.apply_temporarily(stack)
        _check_tensors(path, state, transient_buffers, model)
        if structure is not None:
            _check_structure(path, structure, model)
    for swap in swaps:
        swap.apply()
        if swap.adapter is None:
            vars(swap.backbone)["pretrained_cfg"] = swap.quantized_model.pretrained_cfg
    enable_save_pretrained(model)
    _allocate_meta_tensors(model, device)
    _restore_transient_buffers(model, transient_buffers, device)
    full_state = model.state_dict(keep_vars=True)
    full_state.update(state)  # in place, to keep the module versions in `_metadata`
    model.load_state_dict(full_state)
