"""The ops as `torch.library` operators, for torch.compile and torch.export. Eager calls bypass them.

A schema cannot contain named tuples, so each operator's schema is derived from the annotations of its reference, with
one argument for each leaf field. For example, `x: Codes` becomes
`Tensor x_values, Tensor x_scale_coefficients, Tensor x_scale_ranges, SymInt x_group`.
"""

import inspect
import sys
from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

import torch
from torch import Tensor

from spq_kernels.compatibility import register_inductor_fallback
from spq_kernels.torch_compat import suppress_shape_guards

_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    int: "SymInt",
    float: "float",
    bool: "bool",
    Literal: "str",
    torch.dtype: "ScalarType",
    tuple[Tensor, ...]: "Tensor[]",
    tuple[float, ...]: "float[]",
}


class _SchemaArgument(NamedTuple):
    declaration: str  # such as "Tensor? weight_offset"
    path: tuple[int, ...]  # the index of the op's parameter, then that of the field in each nested tuple


def _split_optional(annotation: Any) -> tuple[Any, bool]:
    """Return `(T, True)` for `T | None`, and otherwise `(annotation, False)`."""
    if NoneType not in get_args(annotation):
        return annotation, False
    (required_type,) = set(get_args(annotation)) - {NoneType}
    return required_type, True


def _flatten_parameter(
    schema: list[_SchemaArgument], name: str, annotation: Any, path: tuple[int, ...], is_optional: bool = False
) -> Callable[[Sequence[Any]], Any]:
    """Append the leaves of a parameter to `schema`, and return a function that rebuilds it from the flat arguments."""
    annotation, accepts_none = _split_optional(annotation)
    is_optional, index = is_optional or accepts_none, len(schema)
    if schema_type := _SCHEMA_TYPES.get(Literal if get_origin(annotation) is Literal else annotation):
        schema.append(_SchemaArgument(f"{schema_type}{'?' if is_optional else ''} {name}", path))
        if schema_type.endswith("[]"):
            return lambda flat: tuple(flat[index] or ())  # AOTInductor passes None for an empty list
        return lambda flat: flat[index]
    is_named_tuple = hasattr(annotation, "_fields")
    fields: dict[Any, Any] = get_type_hints(annotation) if is_named_tuple else dict(enumerate(get_args(annotation)))
    # A tuple is None exactly when its first leaf is None, so its first field must be required.
    if not fields or _split_optional(next(iter(fields.values())))[1]:
        raise TypeError(f"{name} must be a schema type or a tuple whose first field is required, got {annotation}")
    field_builders = [
        _flatten_parameter(schema, f"{name}_{field}", field_type, (*path, field_index), is_optional)
        for field_index, (field, field_type) in enumerate(fields.items())
    ]

    def build_tuple(flat: Sequence[Any]) -> Any:
        if flat[index] is None:
            return None
        values = [build(flat) for build in field_builders]
        return annotation(*values) if is_named_tuple else tuple(values)

    return build_tuple


def _get_leaf(value: Any, path: tuple[int, ...]) -> Any:
    for index in path:
        if value is None:
            return None
        value = value[index]
    return list(value) if isinstance(value, tuple) else value


def _format_return_type(annotation: Any) -> str:
    if get_origin(annotation) is tuple:
        return f"({', '.join(map(_format_return_type, get_args(annotation)))})"
    required_type, is_optional = _split_optional(annotation)
    return _SCHEMA_TYPES[required_type] + ("?" if is_optional else "")


def _reject_onnx_export() -> None:
    if "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export():
        raise NotImplementedError("spq does not support ONNX, which has none of its ops; use torch.export")


def register_operator(name: str, run: Callable[..., Any], reference: Callable[..., Any]) -> Callable[..., Any]:
    """Define the operator `spq::{name}`, and return a traceable function that calls it with the op's own arguments.

    `run` is the implementation. `reference` has the same signature; it gives the schema and the output shapes.
    Raises TypeError if an annotation of `reference` has no schema type.
    """
    annotations, parameters = get_type_hints(reference), inspect.signature(reference).parameters
    parameter_names = tuple(parameters)
    defaults = {key: value.default for key, value in parameters.items() if value.default is not value.empty}
    schema: list[_SchemaArgument] = []
    builders = [_flatten_parameter(schema, key, annotations[key], (index,)) for index, key in enumerate(parameters)]
    declarations, paths = zip(*schema, strict=True)
    operator = torch.library.custom_op(
        f"spq::{name}",
        lambda *flat: run(*(build(flat) for build in builders)),
        mutates_args=(),
        schema=f"({', '.join(declarations)}) -> {_format_return_type(annotations['return'])}",
        tags=[torch.Tag.needs_exact_strides],
    )

    @operator.register_fake
    def infer_outputs(*flat: Any) -> Any:
        _reject_onnx_export()
        register_inductor_fallback(getattr(torch.ops.spq, name).default)  # Inductor always traces before it lowers
        # Output shapes follow one formula at every size, so the reference's own branches on sizes need no guards.
        with suppress_shape_guards(flat[0]):
            return reference(*(build(flat) for build in builders))

    def call_operator(*arguments: Any, **keywords: Any) -> Any:
        remaining_names, named = parameter_names[len(arguments) :], {**defaults, **keywords}
        if len(arguments) > len(parameter_names) or any(key not in remaining_names for key in keywords):
            raise TypeError(f"{name} takes {parameter_names}, got {len(arguments)} positional and {list(keywords)}")
        values = [*arguments, *[named[key] for key in remaining_names]]
        return operator(*[_get_leaf(values, path) for path in paths])

    return call_operator
