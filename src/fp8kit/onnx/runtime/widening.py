"""Finds the nodes that a 16-bit session must still compute in float32.

Two kinds of value do not survive 16 bits. A *vast* one, such as a mask, overflows, so it draws the
data that it meets into float32. A *counted* one, such as a position, loses its last digits, so it
stays in float32 until it meets data. Both end where an operator bounds its result.

A value is vast if it is a finite constant of 1e4 or more, or a feed that reaches a softmax, Exp,
Sin or Cos with no product or normalisation on the way. It is counted if it is cast from an integer
of more than 8 bits. Control flow stays in float32 if all that it reads does, or if it carries or
gives such a value.
"""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from fp8kit.onnx.files.element_types import Types
from fp8kit.onnx.graph import Graph, Node
from fp8kit.onnx.runtime.placement import values_read
from fp8kit.onnx.tensors import onnx_type

_LEAST_MASK = 1e4
_BOUNDING = frozenset(
    {"Cos", "Erf", "HardSigmoid", "Hardmax", "Sigmoid", "Sign", "Sin", "Softmax", "Softsign"}
    | {"Tanh", "BatchNormalization", "GroupNormalization", "InstanceNormalization"}
    | {"LayerNormalization", "LpNormalization", "MeanVarianceNormalization", "RMSNormalization"}
)
# What 16 bits are asked for. These narrow a vast operand, unless it is a constant.
_PRODUCTS = frozenset(
    {"Attention", "Conv", "ConvTranspose", "DeformConv", "Einsum", "GRU", "Gemm", "LSTM", "MatMul"}
    | {"RNN"}
)
# A feed that reaches one of these may be a mask or a position.
_SENSITIVE = ("Cos", "Exp", "LogSoftmax", "ReduceLogSumExp", "Sin", "Softmax")


def mark_wide_nodes(graph: Graph, types: Types) -> None:
    """Sets `wide` on them, in subgraphs too."""
    sensitive: set[str] = set()
    _trace_back(graph, sensitive)
    feeds = [port.name for port in graph.inputs if port.name in sensitive]
    _Marker(types, feeds).mark(graph)


def _trace_back(graph: Graph, sensitive: set[str]) -> None:
    for node in reversed(graph.nodes):
        for inner in node.subgraphs:
            results = zip(_results_of(node, inner), node.outputs, strict=False)
            sensitive.update(result for result, output in results if output in sensitive)
            _trace_back(inner, sensitive)
            arguments = zip(inner.inputs, node.inputs, strict=False)
            sensitive.update(name for port, name in arguments if name and port.name in sensitive)
        if node.op == "Attention":
            sensitive.update(filter(None, node.inputs[3:4]))
        passes_on = not (node.subgraphs or node.op in _BOUNDING or node.op in _PRODUCTS)
        if node.op in _SENSITIVE or (passes_on and not sensitive.isdisjoint(node.outputs)):
            sensitive.update(values_read(node))


def _results_of(node: Node, inner: Graph) -> list[str]:
    """In the order of the node's outputs, which lack a Loop's condition."""
    return [port.name for port in inner.outputs[node.op == "Loop" :]]


class _Marker:
    def __init__(self, types: Types, feeds: Iterable[str]) -> None:
        self.types = types
        self.vast, self.counted = set(self._floats(feeds)), set[str]()
        self.constants, self.fixed = set[str](), set[str]()

    def mark(self, graph: Graph) -> None:
        self.constants.update(graph.constants)
        self.fixed.update(graph.constants)
        self.vast.update(name for name, value in graph.constants.items() if _is_vast(value))
        for node in graph.nodes:
            if node.op == "CastLike":  # at a run, float16 could be the file's or stand for float32
                node.op, like = "Cast", node.inputs.pop()
                node.attributes["to"] = onnx_type(self.types[like])
            if self.fixed.issuperset(values_read(node)):
                self.fixed.update(node.outputs)
            vast, counted = self._ports(node) if node.subgraphs else self._operands(node)
            touched = (self.types[name] for name in (*node.reads, *node.outputs) if name)
            node.wide = (vast or counted) and (bool(node.subgraphs) or torch.float32 in touched)
            if node.op not in _BOUNDING:
                self.vast.update(self._floats(node.outputs) * vast)
                self.counted.update(self._floats(node.outputs) * counted)

    def _operands(self, node: Node) -> tuple[bool, bool]:
        """Whether the node works on what is vast, and whether on counts alone."""
        floats = drawing = self._floats(values_read(node))
        if node.op in _PRODUCTS:
            addend = node.inputs[2:] if node.op == "Gemm" else ()
            operands = node.inputs[:3] if node.op == "Attention" else node.inputs
            drawing = [*addend, *self.constants.intersection(operands)]
        fill = node.attributes.get("value")
        vast = not self.vast.isdisjoint(drawing) or (fill is not None and _is_vast(fill))
        if node.op == "DynamicQuantizeLinear":  # its scale will meet a sum of integers
            return vast, True
        if node.op == "Cast" and not floats and self._floats(node.outputs):
            return False, self.types[node.inputs[0]].itemsize > 1
        has_no_data = all(name in self.counted or name in self.fixed for name in floats)
        return vast, has_no_data and not self.counted.isdisjoint(floats)

    def _ports(self, node: Node) -> tuple[bool, bool]:
        """All ports of control flow have one precision. What it captures keeps its own."""
        crossing = list(node.inputs)
        for inner in node.subgraphs:
            self.mark(inner)
            crossing += _results_of(node, inner)
        return not self.vast.isdisjoint(crossing), not self.counted.isdisjoint(crossing)

    def _floats(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name and _is_float(self.types[name])]


def _is_float(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize > 1


def _is_vast(constant: Tensor) -> bool:
    """An infinity is the same in every type."""
    if not _is_float(constant.dtype):
        return False
    return bool((constant.abs().nan_to_num_(posinf=0) >= _LEAST_MASK).any())
