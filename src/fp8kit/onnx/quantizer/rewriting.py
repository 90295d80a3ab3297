"""Puts QuantizeLinear and DequantizeLinear nodes before a graph's products.

Each product keeps its name and its bias. Scales are float32, and zero points are 0 and name the
format. An activation has one QuantizeLinear for all its quantised readers, while others keep the
float value. A weight is stored in FP8, and is no longer an input if it was one with a default. The
file has IR version 10 at opset 21.
"""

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
        """A 16-bit product is widened: a scale has its operand's type, and needs float32."""
        is_narrow = dtype != torch.float32
        for position, operand in enumerate(product.operands):
            node.input[position] = self.dequantized(operand, is_narrow)
        if is_narrow:
            node.input[2:] = [self._widened(name) for name in node.input[2:] if name]
            node.output[0] = self._names.new(f"{product.output}_float32")
        self.nodes.append(node)
        if is_narrow:
            self._node("Cast", [node.output[0]], product.output, to=onnx_type(dtype))

    def _input(self, operand: Operand, is_narrow: bool) -> str:
        """The pair stands between a Concat and a Sum of one input, which change no value.

        They hide it from onnxruntime, whose optimisers take FP8 for integers. Those would delete
        a Relu before it, round a bias to int32, and form integer products that they then refuse.
        The Concat also keeps MIGraphX from rounding the value for its other readers, such as a
        residual sum. MIGraphX drops the Sum as it parses, and so still finds the FP8 product.
        """
        name, new = operand.name, self._names.new
        parameters = self._parameters(name, self._scales[operand])
        source = self._widened(name) if is_narrow else name
        source = self._node("Concat", [source], new(f"{name}_unrounded"), axis=0)
        codes = self._node("QuantizeLinear", [source, *parameters], new(f"{name}_fp8"))
        values = self._node("DequantizeLinear", [codes, *parameters], new(f"{name}_dequantized"))
        return self._node("Sum", [values], new(f"{name}_rounded"))

    def _weight(self, operand: Operand) -> str:
        name, weight, scale = operand.name, self._weights[operand.name], self._scales[operand]
        axis = channel_axis(operand, weight)
        inputs = [
            self._initializer(f"{name}_fp8", to_codes(weight, scale, self._fmt)),
            *self._parameters(name, scale if axis is None else scale.flatten()),
        ]
        output = self._names.new(f"{name}_dequantized")
        return self._node("DequantizeLinear", inputs, output, axis=axis)

    def _parameters(self, name: str, scale: Tensor) -> list[str]:
        """Without a zero point MIGraphX multiplies in float32."""
        zero = torch.zeros_like(scale, dtype=torch.uint8).view(self._fmt.dtype)
        return [self._initializer(f"{name}_scale", scale), self._initializer(f"{name}_zero", zero)]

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
