"""Pairs each quantised product with its original, and cuts it out so that it can run alone.

A MatMul, Gemm, Conv or ConvTranspose is paired with the original's node of the same output name, or
else of the same name. With integers or a multiplier before the quantise, it is judged by SQNR
alone. One with no such node, or control flow with quantised nodes in it, is unpaired. A Q/DQ pair
that no product reads is held against the original's tensor. Any other dequantise, as of an
embedding, is checked only through the outputs.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from fp8kit.onnx.fusion.patterns import is_copy
from fp8kit.onnx.graph import Graph, Node, Port

PRODUCTS = ("MatMul", "Gemm", "Conv", "ConvTranspose")

_DEQUANTIZE, _QUANTIZERS = "DequantizeLinear", ("QuantizeLinear", "Cast")
_RECODING = (_DEQUANTIZE, *_QUANTIZERS)
_RESCALING = ("Mul", "Div")  # as SmoothQuant puts before a quantise
_RESHAPING = ("Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze")
_FOLDED_INTO_PRODUCTS = ("Add", "Mul", "BatchNormalization")


class Pair(NamedTuple):
    node: Node
    twin: Node  # the original's node that has the same result, or reads what a dequantise gives
    graph: Graph  # the node, with all that quantises its operands
    feeds: dict[str, str]  # for each input of that graph, the original's tensor
    is_weight: list[bool]  # for each operand
    same_operands: bool  # but for rounding


class Pairing(NamedTuple):
    pairs: list[Pair]
    unpaired: dict[str, str]  # quantised products, and why
    other_dequantizers: list[str]  # that feed no product, and have no tensor to compare with


def pair_products(original: Graph, quantized: Graph) -> Pairing:
    quantized = _without_copies(quantized)
    cutter = _Cutter(original, quantized)
    pairs, unpaired, feeding = [], {}, set()
    for node in quantized.nodes:
        if any(each.op == _DEQUANTIZE for each in node.inner_nodes):
            unpaired[node.name] = "it has quantised nodes in a subgraph"
        if node.op in PRODUCTS and (dequantizers := cutter.dequantizers_of(node)):
            feeding.update(dequantizers)
            try:
                pairs.append(cutter.pair(node))
            except _Unpaired as reason:
                unpaired[node.name] = str(reason)
    others = []
    for node in quantized.nodes:
        if node.op == _DEQUANTIZE and node not in feeding:
            if pair := cutter.round_trip(node):
                pairs.append(pair)
            else:
                others.append(node.name)
    return Pairing(pairs, unpaired, others)


def _without_copies(graph: Graph) -> Graph:
    """Each node reads what its inputs are copies of."""
    sources: dict[str, str] = {}
    nodes = []
    for node in graph.nodes:
        nodes.append(replace(node, inputs=[sources.get(name, name) for name in node.inputs]))
        if is_copy(node):
            sources[node.outputs[0]] = nodes[-1].inputs[0]
    return replace(graph, nodes=nodes)


class _Unpaired(Exception):
    pass


class _Cutter:
    def __init__(self, original: Graph, quantized: Graph) -> None:
        self.quantized = quantized
        self.makers = {name: node for node in quantized.nodes for name in node.outputs if name}
        self.varying, self.shared = _varying(quantized), _varying(original)
        self.twins_by_output = {node.outputs[0]: node for node in original.nodes}
        self.twins_by_name = {node.name: node for node in original.nodes}
        self.readers = {name: node for node in reversed(original.nodes) for name in node.inputs}

    def dequantizers_of(self, product: Node) -> list[Node]:
        nodes = [node for name in product.inputs for node in self._leading_to(name)]
        return [node for node in nodes if node.op == _DEQUANTIZE]

    def pair(self, product: Node) -> Pair:
        twin, feeds, kept = self._twin(product), {}, [product]
        for position, name in enumerate(product.inputs):
            if name in self.varying:
                chain, source, original_name = self._cut(product, position, twin)
                feeds[source] = original_name
                kept += chain
        alike = twin.op == product.op and twin.attributes == product.attributes
        rescaled = any(node.op in _RESCALING for node in kept)
        is_weight = [name not in self.varying for name in product.inputs]
        graph = self._graph(kept, feeds)
        return Pair(product, twin, graph, feeds, is_weight, alike and not rescaled)

    def round_trip(self, dequantizer: Node) -> Pair | None:
        """For an activation that is quantised on its way to another node, as a shortcut is."""
        quantizer = self.makers.get(dequantizer.inputs[0])
        if quantizer is None or quantizer.op not in _QUANTIZERS:
            return None
        source = quantizer.inputs[0]
        if source not in self.shared or source not in self.readers:
            return None
        graph = self._graph([dequantizer, quantizer], feeds := {source: source})
        return Pair(dequantizer, self.readers[source], graph, feeds, [False], True)

    def _graph(self, kept: list[Node], feeds: dict[str, str]) -> Graph:
        """It gives the first node's result. What else the nodes read joins them, or `feeds`."""
        needed, waiting = set(kept), list(kept)
        while waiting:
            for name in waiting.pop().reads:
                maker = self.makers.get(name)
                if name in feeds or maker in needed:
                    continue
                if name in self.varying and (name in self.shared or maker is None):
                    feeds[name] = name
                elif maker is not None:
                    needed.add(maker)
                    waiting.append(maker)
        nodes = [node for node in self.quantized.nodes if node in needed]
        inputs, outputs = list(map(Port, feeds)), [Port(kept[0].outputs[0])]
        return Graph(nodes, self.quantized.constants, inputs, outputs).pruned()

    def _twin(self, product: Node) -> Node:
        by_output = self.twins_by_output.get(product.outputs[0])
        if by_output and by_output.op in (*PRODUCTS, *_FOLDED_INTO_PRODUCTS):
            return by_output
        by_name = self.twins_by_name.get(product.name)
        if by_name and by_name.op == product.op:
            return by_name
        raise _Unpaired(f"the original has no {product.op} with its name or its output's")

    def _cut(self, product: Node, position: int, twin: Node) -> tuple[list[Node], str, str]:
        """The nodes that quantise an activation, what they read, and the original's name for it."""
        chain = self._leading_to(product.inputs[position])
        names = [product.inputs[position], *(self._data_input(node) for node in chain)]
        ops, least = [node.op for node in chain], 0
        if _DEQUANTIZE in ops:
            # A name nearer to the product may be the original's, but its values are rounded.
            after = range(ops.index(_DEQUANTIZE), len(ops))
            least = next((index + 1 for index in after if ops[index] in _QUANTIZERS), 0)
            if not least:
                raise _Unpaired(f"no quantise leads straight to its input {names[0]!r}")
        for length in range(least, len(names)):
            if names[length] in self.shared:
                return chain[:length], names[length], names[length]
        is_direct = all(op in _RECODING for op in ops[:least])
        if is_direct and twin.op == product.op and position < len(twin.inputs):
            return chain[:least], names[least], twin.inputs[position]
        raise _Unpaired(f"the original has no tensor for its input {names[least]!r}")

    def _leading_to(self, name: str) -> list[Node]:
        """Nearest first: all that make a constant, or those that only hand an activation on."""
        nodes, waiting = [], [name]
        while waiting:
            if (node := self.makers.get(name := waiting.pop())) is None or node in nodes:
                continue
            if name not in self.varying:
                waiting += node.reads
            elif node.op in (*_RECODING, *_RESHAPING) or self._rescales(node):
                waiting.append(self._data_input(node))
            else:
                break
            nodes.append(node)
        return nodes

    def _rescales(self, node: Node) -> bool:
        return node.op in _RESCALING and not self.varying.issuperset(node.inputs)

    def _data_input(self, node: Node) -> str:
        return node.inputs[node.op in _RESCALING and node.inputs[0] not in self.varying]


def _varying(graph: Graph) -> set[str]:
    names = {port.name for port in graph.inputs}
    for node in graph.nodes:
        if not names.isdisjoint(node.reads):
            names.update(filter(None, node.outputs))
    return names
