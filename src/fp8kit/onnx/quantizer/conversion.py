"""Brings a model to opset 21 with onnx's tools, and makes up for what they miss."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from google.protobuf.message import EncodeError
from onnx import GraphProto, ModelProto, NodeProto, checker, helper, inliner, shape_inference
from onnx.version_converter import ConvertError, convert_version
from torch import Tensor

from fp8kit.onnx.files.coverage import standard_opset
from fp8kit.onnx.files.reading import node_names
from fp8kit.onnx.graph import Graph
from fp8kit.onnx.quantizer.products import PRODUCTS
from fp8kit.onnx.quantizer.protos import Names, nested_graphs

OPSET, IR_VERSION = 21, 10

_SMALLEST_WEIGHT = 1024  # elements; onnx's tools may need the values of a smaller tensor
_TOLERANCE = 1e-3  # of an output's peak
_TOOL_ERRORS = (
    ConvertError,
    EncodeError,
    RuntimeError,
    checker.ValidationError,
    shape_inference.InferenceError,
)


def convert(model: ModelProto, as_read: Graph) -> bool:
    """Expand functions and go to opset 21, in place, and say if there was anything to do.

    A newer opset stays if the model cannot do without it.
    """
    opset = standard_opset(model) or OPSET
    if is_needed := bool(model.functions) or opset != OPSET:
        try:
            outline = _without_weights(model)
            if model.functions:
                outline = inliner.inline_local_functions(outline, convert_version=True)
                _name_expanded_products(outline.graph, as_read)
            if opset < OPSET:
                outline = convert_version(outline, OPSET)
                _spread_group_norms(outline.graph)
        except _TOOL_ERRORS as error:
            raise ValueError(
                f"onnx cannot convert the model from opset {opset} to {OPSET}: {error} "
                f"Export it at opset {OPSET}."
            ) from None
        if opset > OPSET:
            with suppress(*_TOOL_ERRORS):
                older = convert_version(outline, OPSET)
                checker.check_model(older, full_check=True)
                outline = older
        _take_nodes(model, outline)
    standard = helper.make_opsetid("", standard_opset(model) or OPSET)
    model.ir_version = max(IR_VERSION, helper.find_min_ir_version_for([standard]))
    return is_needed


def check_unchanged(outputs: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    """onnx's converter misses some changes in an operator's meaning."""
    for name, value in expected.items():
        ours, theirs = outputs[name].double(), value.double()
        peak = theirs.nan_to_num(0, 0, 0).abs().max().item() if theirs.numel() else 0.0
        if ours.shape != theirs.shape or not ours.allclose(theirs, 0, _TOLERANCE * peak, True):
            raise ValueError(
                f"onnx's conversion to opset {OPSET} changes the output {name!r}. Export the "
                f"model at opset {OPSET}."
            )


def _spread_group_norms(graph: GraphProto) -> None:
    """Before opset 21 a norm has a scale and a bias for each group, and now for each channel."""
    names = Names(graph)
    for each in list(nested_graphs(graph)):
        for position in reversed(range(len(each.node))):
            if each.node[position].op_type == "GroupNormalization":
                for node in reversed(_feed_by_channel(each.node[position], names)):
                    each.node.insert(position, node)


def _feed_by_channel(norm: NodeProto, names: Names) -> list[NodeProto]:
    """The nodes that repeat its parameters. The file may state neither those nor its shapes."""
    nodes = []

    def add(op: str, *inputs: str, **attributes: Any) -> str:
        output = names.new(f"{norm.output[0]}/{op}")
        nodes.append(helper.make_node(op, inputs, [output], output, **attributes))
        return output

    channels = add("Shape", norm.input[0], start=1, end=2)
    repeats = add("Div", channels, add("Shape", norm.input[1]))
    last = add("Constant", value_ints=[-1])
    for position in (1, 2):
        column = add("Unsqueeze", norm.input[position], last)
        norm.input[position] = add("Reshape", add("Expand", column, repeats), last)
    return nodes


def _name_expanded_products(graph: GraphProto, as_read: Graph) -> None:
    """As the runner names them in the original, so that the two can be compared."""
    present = {node.name for node in graph.node}
    known = dict.fromkeys(node.name for node in as_read.nodes if node.op in PRODUCTS)
    expanded = [node for node in graph.node if node.op_type in PRODUCTS and node.name not in known]
    for node, name in zip(expanded, [each for each in known if each not in present], strict=True):
        node.name = name


def _without_weights(model: ModelProto) -> ModelProto:
    """They become inputs, because onnx's tools take at most 2 GiB."""
    graph = model.graph
    inputs, small = {port.name: port for port in graph.input}, []
    for tensor in graph.initializer:
        if math.prod(tensor.dims) < _SMALLEST_WEIGHT:
            small.append(tensor)
        else:
            port = helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            inputs[tensor.name] = port
    outline = helper.make_graph(graph.node, "outline", list(inputs.values()), graph.output, small)
    return helper.make_model(
        outline,
        ir_version=model.ir_version,
        opset_imports=model.opset_import,
        functions=model.functions,
    )


def _take_nodes(model: ModelProto, outline: ModelProto) -> None:
    graph = model.graph
    notes = {node.name: list(node.metadata_props) for node in graph.node}
    stored = {tensor.name for tensor in graph.initializer}
    for node, name in zip(outline.graph.node, node_names(outline), strict=True):
        node.name = name
        if not node.metadata_props:  # the converter drops them
            node.metadata_props.extend(notes.get(name, []))
    del graph.node[:], model.opset_import[:], model.functions[:]
    graph.node.extend(outline.graph.node)
    graph.initializer.extend(each for each in outline.graph.initializer if each.name not in stored)
    model.opset_import.extend(outline.opset_import)
    model.functions.extend(outline.functions)
