"""The small parts of an ONNX file as plain values: attributes, ports and stored constants."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch
from onnx import AttributeProto, NodeProto, ValueInfoProto, defs, helper
from torch import Tensor

from fp8kit.onnx.graph import Port
from fp8kit.onnx.tensors import to_tensor, torch_dtype

_CONSTANT_DTYPES = {
    "value_float": torch.float32,
    "value_floats": torch.float32,
    "value_int": torch.int64,
    "value_ints": torch.int64,
}


@functools.cache
def schema_of(op: str, opset: int) -> defs.OpSchema | None:
    try:
        return defs.get_schema(op, opset)
    except defs.SchemaError:
        return None


def read_port(info: ValueInfoProto) -> Port:
    kind = info.type.WhichOneof("value")
    if kind not in (None, "tensor_type"):
        raise ValueError(
            f"{info.name!r} is an ONNX {kind.removesuffix('_type')}; only tensors are supported."
        )
    declared = info.type.tensor_type
    try:
        dtype = torch_dtype(declared.elem_type) if declared.elem_type else None
    except ValueError as error:
        raise ValueError(f"{info.name!r} cannot be read: {error}") from None
    if not declared.HasField("shape"):
        return Port(info.name, dtype)
    # Some exporters write -1 or "?" for a size that they do not know.
    shape = [
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        else (dim.dim_param if dim.dim_param not in ("", "?") else None)
        for dim in declared.shape.dim
    ]
    return Port(info.name, dtype, tuple(shape))


def read_attributes(
    node: NodeProto, given: Mapping[str, AttributeProto], opset: int
) -> dict[str, Any]:
    """With the defaults, once the node fits its schema. A subgraph stays a GraphProto."""
    schema = schema_of(node.op_type, opset)
    assert schema is not None  # unknown operators have been listed before
    _check_counts(node, schema)
    declared: Mapping[str, Any] = schema.attributes
    for name, attribute in given.items():
        if name not in declared:
            raise ValueError(f"it has the attribute {name!r}, which opset {opset} does not define.")
        if (came := AttributeProto.AttributeType.Name(attribute.type)) != declared[name].type.name:
            raise ValueError(f"its {name!r} must be {declared[name].type.name}; got {came}.")
    values = {}
    for name, rule in declared.items():
        if (attribute := given.get(name, rule.default_value)).type:
            values[name] = _plain(helper.get_attribute_value(attribute), attribute.type)
        elif rule.required:
            raise ValueError(f"it lacks the attribute {name!r}.")
    return values


def constant_value(attributes: Mapping[str, Any]) -> Tensor:
    """What a Constant node with these attributes gives."""
    if len(attributes) == 1:
        [(name, value)] = attributes.items()
        if isinstance(value, Tensor):
            return value
        if name in _CONSTANT_DTYPES:
            return torch.tensor(value, dtype=_CONSTANT_DTYPES[name], device="cpu")
    raise ValueError(f"it needs one value, of numbers; got the attributes {list(attributes)}.")


def _check_counts(node: NodeProto, schema: defs.OpSchema) -> None:
    for kind, count, least, most in (
        ("inputs", len(node.input), schema.min_input, schema.max_input),
        ("outputs", len(node.output), schema.min_output, schema.max_output),
    ):
        if not least <= count <= most:
            bound = f"at least {least}" if count < least else f"at most {most}"
            raise ValueError(f"it must have {bound} {kind}; got {count}.")
    for name, formal in zip(node.input, schema.inputs, strict=False):
        if not name and formal.option == defs.OpSchema.FormalParameterOption.Single:
            raise ValueError(f"it lacks its input {formal.name}.")


def _plain(value: Any, kind: int) -> Any:
    if kind == AttributeProto.STRING:
        return value.decode()
    if kind == AttributeProto.STRINGS:
        return [each.decode() for each in value]
    if kind == AttributeProto.TENSOR:
        return to_tensor(value)
    if kind == AttributeProto.SPARSE_TENSOR:
        raise ValueError("sparse tensors are not supported.")
    return value
