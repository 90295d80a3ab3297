"""The copy of a model that the quantiser works on: nodes named and in order."""

from __future__ import annotations

from graphlib import TopologicalSorter

from onnx import GraphProto, ModelProto

from fp8kit.onnx.files.loading import STANDARD_DOMAINS, copy_of
from fp8kit.onnx.files.reading import node_names
from fp8kit.onnx.fusion.patterns import is_copy
from fp8kit.onnx.graph import Graph
from fp8kit.onnx.quantizer.conversion import IR_VERSION
from fp8kit.onnx.quantizer.products import PRODUCTS
from fp8kit.onnx.quantizer.protos import nested_graphs, reads

_FIRST_IR_WITH_DEFAULTS = 4  # before it every initializer had to be listed as an input


def named_copy(model: ModelProto) -> ModelProto:
    """Of a model that `read_graph` has accepted."""
    copy = copy_of(model)
    for node, name in zip(copy.graph.node, node_names(model), strict=True):
        node.name = name
    for graph in nested_graphs(copy.graph):
        _sort(graph)
        for node in graph.node:
            if node.domain in STANDARD_DOMAINS:
                node.ClearField("domain")
    for entry in copy.opset_import:
        if entry.domain in STANDARD_DOMAINS:
            entry.domain = ""
    if copy.ir_version < _FIRST_IR_WITH_DEFAULTS:
        stored = {tensor.name for tensor in copy.graph.initializer}
        inputs = [port for port in copy.graph.input if port.name not in stored]
        del copy.graph.input[:]
        copy.graph.input.extend(inputs)
    copy.ir_version = max(copy.ir_version, IR_VERSION)
    return copy


def check_not_quantized(graph: Graph) -> None:
    decoded = set()
    for node in graph.nodes:
        if node.op == "DequantizeLinear" or (is_copy(node) and node.inputs[0] in decoded):
            decoded.add(node.outputs[0])
        elif node.op in PRODUCTS and not decoded.isdisjoint(node.inputs[:2]):
            raise ValueError(
                f"the model is quantised already: node {node.name!r} reads a DequantizeLinear. "
                "Give the float model that it was made from."
            )


def _sort(graph: GraphProto) -> None:
    makers = {name: index for index, node in enumerate(graph.node) for name in node.output}
    needs = {
        index: [makers[name] for name in reads(node) if name in makers]
        for index, node in enumerate(graph.node)
    }
    if any(earlier > index for index, each in needs.items() for earlier in each):
        nodes = [graph.node[index] for index in TopologicalSorter(needs).static_order()]
        del graph.node[:]
        graph.node.extend(nodes)
