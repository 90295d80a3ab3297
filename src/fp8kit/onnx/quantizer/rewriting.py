"""Puts QuantizeLinear and DequantizeLinear nodes before a graph's products."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, MutableSequence
from typing import TypeVar

import torch
from onnx import GraphProto, NodeProto, TensorProto, helper
from torch import Tensor

from fp8kit.formats import Format
from fp8kit.onnx.quantizer.products import Operand, Product
from fp8kit.onnx.quantizer.protos import Names, reads
from fp8kit.onnx.quantizer.scales import channel_axis, to_codes
from fp8kit.onnx.quantizer.shortcuts import Shortcut
from fp8kit.onnx.tensors import onnx_type, to_array

# onnxruntime removes these, or moves a QuantizeLinear up through them.
_MOVERS = (
    "Transpose",
    "Reshape",
    "Squeeze",
    "Unsqueeze",
    "Slice",
    "MaxPool",
    "Identity",
    "Cast",
    "Dropout",
    "Expand",
)

_Item = TypeVar("_Item")


def rewrite(
    graph: GraphProto,
    products: Mapping[Product, torch.dtype],
    shortcuts: Iterable[Shortcut],
    scales: Mapping[Operand, Tensor],
    weights: Mapping[str, Tensor],
    fmt: Format,
) -> None:
    """Quantise `products`, each of which computes in the given type, in place."""
    writer = _Writer(graph, scales, weights, fmt)
    by_name = {product.name: product for product in products}
    sums = {shortcut.name: shortcut for shortcut in shortcuts}
    released = []
    for node in graph.node:
        if shortcut := sums.get(node.name):
            node.input[shortcut.position] = writer.dequantized(shortcut.operand)
        if (product := by_name.get(node.name)) is None:
            writer.nodes.append(node)
        else:
            operands = zip(node.input, product.operands, strict=False)
            released += [name for name, operand in operands if operand.is_weight]
            writer.add_product(node, product, products[product])
    writer.shield_outputs()
    del graph.node[:]
    graph.node.extend(writer.nodes)
    _drop_unread(graph, released)


class _Writer:
    def __init__(
        self,
        graph: GraphProto,
        scales: Mapping[Operand, Tensor],
        weights: Mapping[str, Tensor],
        fmt: Format,
    ) -> None:
        self.nodes: list[NodeProto] = []
        self._graph, self._scales, self._weights, self._fmt = graph, scales, weights, fmt
        self._names = Names(graph)
        self._dequantized: dict[Operand, str] = {}

    def dequantized(self, operand: Operand, is_narrow: bool = False) -> str:
        if operand not in self._dequantized:
            self._dequantized[operand] = (
                self._weight(operand) if operand.is_weight else self._input(operand, is_narrow)
            )
        return self._dequantized[operand]

    def add_product(self, node: NodeProto, product: Product, dtype: torch.dtype) -> None:
        """A 16-bit product is widened, because a scale must have its operand's type.

        float16 is too short for scales, and onnxruntime would overflow a bias in it.
        """
        is_narrow = dtype != torch.float32
        for position, operand in enumerate(product.operands):
            node.input[position] = self.dequantized(operand, is_narrow)
        if is_narrow:
            node.input[2:] = [self._widened(name) for name in node.input[2:] if name]
            node.output[0] = self._names.new(f"{product.output}_float32")
        self.nodes.append(node)
        if is_narrow:
            self._node("Cast", [node.output[0]], product.output, to=onnx_type(dtype))

    def shield_outputs(self) -> None:
        """Give an output that is transposed for a product a name of its own, through an Identity.

        Otherwise onnxruntime, by default, rounds that output to FP8 too. Cached keys are such.
        """
        encoded = {node.input[0] for node in self.nodes if node.op_type == "QuantizeLinear"}
        turned = set()
        for node in reversed(self.nodes):
            if node.op_type in _MOVERS and node.output[0] in encoded:
                encoded.add(node.input[0])
                if node.op_type == "Transpose" or node.output[0] in turned:
                    turned.add(node.input[0])
        exposed = turned.intersection(port.name for port in self._graph.output)
        nodes, self.nodes, inner = self.nodes, [], dict[str, str]()
        for node in nodes:
            made = [name for name in node.output if name in exposed]
            inner.update({name: self._names.new(f"{name}_inner") for name in made})
            node.input[:] = [inner.get(name, name) for name in node.input]
            node.output[:] = [inner.get(name, name) for name in node.output]
            self.nodes.append(node)
            for name in made:
                self._node("Identity", [inner[name]], name)

    def _input(self, operand: Operand, is_narrow: bool) -> str:
        name, new = operand.name, self._names.new
        scale = self._initializer(f"{name}_scale", self._scales[operand])
        source = self._widened(name) if is_narrow else name
        # With a zero point, onnxruntime would delete a Relu before this, and fail on a Clip.
        kind = onnx_type(self._fmt.dtype)
        codes = self._node("QuantizeLinear", [source, scale], new(f"{name}_fp8"), output_dtype=kind)
        return self._node("DequantizeLinear", [codes, scale], new(f"{name}_dequantized"))

    def _weight(self, operand: Operand) -> str:
        name, weight, scale = operand.name, self._weights[operand.name], self._scales[operand]
        axis = channel_axis(operand, weight)
        inputs = [
            self._initializer(f"{name}_fp8", to_codes(weight, scale, self._fmt)),
            self._initializer(f"{name}_scale", scale if axis is None else scale.flatten()),
        ]
        output = self._names.new(f"{name}_dequantized")
        return self._node("DequantizeLinear", inputs, output, axis=axis)

    def _widened(self, name: str) -> str:
        return self._node("Cast", [name], self._names.new(f"{name}_float32"), to=TensorProto.FLOAT)

    def _node(self, op: str, inputs: list[str], output: str, **attributes: int | None) -> str:
        node = helper.make_node(op, inputs, [output], self._names.new(f"{output}/{op}"))
        given = {key: value for key, value in attributes.items() if value is not None}
        node.attribute.extend(helper.make_attribute(key, value) for key, value in given.items())
        self.nodes.append(node)
        return output

    def _initializer(self, wanted: str, value: Tensor) -> str:
        name, kind = self._names.new(wanted), onnx_type(value.dtype)
        array = to_array(value)
        content = (array.astype("<f4") if value.dtype == torch.float32 else array).tobytes()
        self._graph.initializer.add(name=name, data_type=kind, dims=value.shape, raw_data=content)
        return name


def _drop_unread(graph: GraphProto, weights: Iterable[str]) -> None:
    """Remove the float weights that nothing reads now, and what only served to compute them."""
    readers = Counter(name for node in graph.node for name in reads(node))
    readers.update(port.name for port in graph.output)
    sources, dropped = set(weights), set()
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if not sources.isdisjoint(node.output):
            sources.update(reads(node))
            if not any(readers[name] for name in node.output):
                readers.subtract(reads(node))
                dropped.update(node.output)
                del graph.node[index]
    dropped.update(name for name in sources if not readers[name])
    _remove(graph.initializer, lambda tensor: tensor.name in dropped)
    _remove(graph.sparse_initializer, lambda tensor: tensor.values.name in dropped)
    _remove(graph.value_info, lambda port: port.name in dropped)
    # Feeding a weight in place of its default would no longer reach its product.
    _remove(graph.input, lambda port: port.name in sources)


def _remove(items: MutableSequence[_Item], is_unwanted: Callable[[_Item], bool]) -> None:
    for index in reversed(range(len(items))):
        if is_unwanted(items[index]):
            del items[index]
