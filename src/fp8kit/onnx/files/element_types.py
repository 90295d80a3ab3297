"""The element type of every value, worked out and checked against ONNX's schemas on loading.

Kernels hold FP8 and unsigned integers as other types of the same width, and PyTorch promotes mixed
types, so a node of the wrong types would often run, and give wrong numbers.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from typing import Any

import torch
from onnx import TensorProto, defs

from fp8kit.onnx.faults import blaming
from fp8kit.onnx.files.fields import schema_of
from fp8kit.onnx.graph import Graph, Node, Port
from fp8kit.onnx.operators.dtypes import BYTE_FLOATS
from fp8kit.onnx.operators.registry import NEWEST_OPSET
from fp8kit.onnx.tensors import DTYPES, full_name, torch_dtype

Types = dict[str, torch.dtype]

# These only move elements, so they take FP8 although ONNX does not list it for them.
_MOVING = frozenset(
    {"CenterCropPad", "Compress", "Concat", "DepthToSpace", "Expand", "Gather", "GatherElements"}
    | {"GatherND", "OneHot", "ReverseSequence", "ScatterElements", "ScatterND", "Slice"}
    | {"SpaceToDepth", "Split", "Tile", "Trilu", "Where"}
)
_DTYPES_BY_NAME = {
    f"tensor({TensorProto.DataType.Name(number).lower()})": dtype
    for number, dtype in DTYPES.items()
}


def infer_types(graph: Graph) -> Types:
    """Of the values of subgraphs too. Outputs that declare no type are given theirs."""
    for port in graph.inputs:
        if port.dtype is None:
            raise ValueError(f"input {port.name!r} declares no element type.")
    types: Types = {}
    _infer_graph(graph, [port.dtype for port in graph.inputs if port.dtype], types)
    return types


def _infer_graph(graph: Graph, given: Sequence[torch.dtype], types: Types) -> list[torch.dtype]:
    types.update({name: value.dtype for name, value in graph.constants.items()})
    for port, dtype in zip(graph.inputs, given, strict=True):
        _check_declared(port, dtype)
        types[port.name] = dtype
    for node in graph.nodes:
        with blaming(node):
            results = (_control_results if node.subgraphs else _results)(node, types)
        types.update({name: x for name, x in zip(node.outputs, results, strict=False) if name})
    for port in graph.outputs:
        _check_declared(port, types[port.name])
    graph.outputs = [port._replace(dtype=types[port.name]) for port in graph.outputs]
    return [types[port.name] for port in graph.outputs]


def _check_declared(port: Port, dtype: torch.dtype) -> None:
    if port.dtype is not None and port.dtype != dtype:
        raise ValueError(
            f"{port.name!r} is declared as {full_name(port.dtype)}, but is {full_name(dtype)}."
        )


def _results(node: Node, types: Types) -> list[torch.dtype]:
    """Kernels serve every opset, so the types that the newest one has added will do as well."""
    inputs = [types[name] if name else None for name in node.inputs]
    with suppress(TypeError):
        return _results_by_schema(node, inputs, node.opset)
    return _results_by_schema(node, inputs, min(NEWEST_OPSET, defs.onnx_opset_version()))


def _results_by_schema(
    node: Node, inputs: Sequence[torch.dtype | None], opset: int
) -> list[torch.dtype]:
    moves = node.op in _MOVING and node.attributes.get("reduction", "none") == "none"
    formal_inputs, formal_outputs, allowed = _signature(node.op, opset, moves)
    bound: dict[str, tuple[str, torch.dtype]] = {}

    def bind(subject: str, variable: str, dtype: torch.dtype) -> torch.dtype:
        if dtype not in allowed[variable]:
            advice = " Dequantise or cast it first." * (dtype in BYTE_FLOATS and dtype in inputs)
            raise TypeError(
                f"its {subject} is {full_name(dtype)}, and ONNX allows only "
                f"{', '.join(map(full_name, allowed[variable]))} there.{advice}"
            )
        first, needed = bound.setdefault(variable, (subject, dtype))
        if dtype != needed:
            raise TypeError(
                f"its {first} and {subject} must have one type; got {full_name(needed)} and "
                f"{full_name(dtype)}."
            )
        return dtype

    for at, (name, dtype) in enumerate(zip(node.inputs, inputs, strict=True)):
        if dtype is not None:
            bind(f"input {name!r}", formal_inputs[min(at, len(formal_inputs) - 1)], dtype)
    results = []
    for at, name in enumerate(node.outputs):
        variable = formal_outputs[min(at, len(formal_outputs) - 1)]
        implied = bound[variable][1] if variable in bound else allowed[variable][0]
        results.append(bind(f"output {name!r}", variable, _chosen(node, inputs, at) or implied))
    return results


@cache
def _signature(
    op: str, opset: int, moves: bool
) -> tuple[list[str], list[str], dict[str, list[torch.dtype]]]:
    """The type variable of each input and output, and the types that each variable stands for."""
    schema: Any = schema_of(op, opset)
    inputs, outputs = ([x.type_str for x in formals] for formals in (schema.inputs, schema.outputs))
    names = {variable: [variable] for variable in (*inputs, *outputs)}
    names |= {each.type_param_str: each.allowed_type_strs for each in schema.type_constraints}
    allowed = {
        variable: [dtype for name, dtype in _DTYPES_BY_NAME.items() if name in listed]
        for variable, listed in names.items()
    }
    if moves:
        allowed[outputs[0]] += BYTE_FLOATS
    return inputs, outputs, allowed


def _chosen(node: Node, inputs: Sequence[torch.dtype | None], output: int) -> torch.dtype | None:
    """The type of an output, where an attribute decides it."""
    settings = node.attributes
    if node.op == "ConstantOfShape":
        return settings["value"].dtype if "value" in settings else torch.float32
    if node.op == "LayerNormalization" and output:
        return torch_dtype(settings.get("stash_type", TensorProto.FLOAT))
    if node.op == "Cast":
        return torch_dtype(settings["to"])
    if stated := settings.get("output_dtype") or settings.get("dtype"):
        return torch_dtype(stated)
    if node.op == "QuantizeLinear":
        return (*inputs, None)[2] or torch.uint8
    if node.op == "DequantizeLinear":
        return inputs[1]
    return inputs[0] if node.op == "EyeLike" else None


def _control_results(node: Node, types: Types) -> list[torch.dtype]:
    leading = {"If": [torch.bool], "Loop": [torch.int64, torch.bool]}.get(node.op, [])
    if "" in node.inputs[len(leading) :]:
        raise ValueError("it lacks one of its inputs.")
    inputs = [types[name] if name else leading[at] for at, name in enumerate(node.inputs)]
    _check_same("its first inputs", leading, inputs)
    if node.op == "If":
        branches = node.attributes["then_branch"], node.attributes["else_branch"]
        then, otherwise = (_body_results(each, [], len(node.outputs), types) for each in branches)
        _check_same("the results of its else_branch", then, otherwise)
        return then
    if node.op == "Loop":
        outputs = 1 + max(len(node.outputs), len(inputs) - 2)
        results = _body_results(node.attributes["body"], inputs, outputs, types)
        _check_same("the condition and states that its body gives", inputs[1:], results)
        return results[1:]
    if not 0 < (scanned := node.attributes["num_scan_inputs"]) <= len(inputs):
        raise ValueError(f"num_scan_inputs must be from 1 to {len(inputs)}; got {scanned}.")
    outputs = max(len(node.outputs), len(inputs) - scanned)
    results = _body_results(node.attributes["body"], inputs, outputs, types)
    _check_same("the states that its body gives", inputs[:-scanned], results)
    return results


def _body_results(
    body: Graph, inputs: Sequence[torch.dtype], outputs: int, types: Types
) -> list[torch.dtype]:
    if (len(body.inputs), len(body.outputs)) != (len(inputs), outputs):
        raise ValueError(
            f"its subgraph must have {len(inputs)} inputs and {outputs} outputs; got "
            f"{len(body.inputs)} and {len(body.outputs)}."
        )
    return _infer_graph(body, inputs, types)


def _check_same(subject: str, needed: list[torch.dtype], found: list[torch.dtype]) -> None:
    if (found := found[: len(needed)]) != needed:
        wanted, came = (", ".join(map(full_name, each)) for each in (needed, found))
        raise TypeError(f"{subject} must be {wanted}; got {came}.")
