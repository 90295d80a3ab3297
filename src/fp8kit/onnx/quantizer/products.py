"""A graph's products: their operands, which of those are weights, and which product is a head."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from onnx import GraphProto, NodeProto

from fp8kit.onnx.quantizer.protos import SHAPE_READERS, integer_attribute, reads, tensors_after

PRODUCTS = ("MatMul", "Gemm", "Conv")

# Without an embedding to compare it with, a head is known by its size and by how much it widens.
_SMALLEST_VOCABULARY, _LEAST_WIDENING = 10_000, 8


class Operand(NamedTuple):
    """Products with equal operands share their FP8 form."""

    name: str
    is_weight: bool = False
    axis: int | None = None  # of a weight's output channels; it may count from the end


class Product(NamedTuple):
    name: str
    op: str
    operands: tuple[Operand, Operand]
    output: str


def find_products(graph: GraphProto, fed: Collection[str]) -> list[Product]:
    """A weight is whatever the inputs in `fed` do not change, however it is computed."""
    varying = tensors_after(graph, fed, by_value=False)
    aliases: dict[str, str] = {}
    for node in graph.node:
        if node.op_type == "Identity":
            aliases[node.output[0]] = aliases.get(node.input[0], node.input[0])

    def operand(name: str, axis: int | None) -> Operand:
        return Operand(name) if name in varying else Operand(aliases.get(name, name), True, axis)

    def product(node: NodeProto) -> Product:
        first, second = map(operand, node.input[:2], _channel_axes(node))
        return Product(node.name, node.op_type, (first, second), node.output[0])

    return [product(node) for node in graph.node if node.op_type in PRODUCTS]


def _channel_axes(node: NodeProto) -> tuple[int | None, int]:
    if node.op_type == "Conv":
        return None, 0
    first = -1 if integer_attribute(node, "transA") else -2
    return first, -2 if integer_attribute(node, "transB") else -1


def embedding_tables(graph: GraphProto, fed: Collection[str]) -> set[str]:
    """The constants whose rows are picked by an input's values."""
    varying = tensors_after(graph, fed, by_value=False)
    from_values = tensors_after(graph, fed, by_value=True)
    return {
        node.input[0]
        for node in graph.node
        if node.op_type == "Gather"
        and not integer_attribute(node, "axis")
        and node.input[0] not in varying
        and node.input[1] in from_values
    }


def last_products(graph: GraphProto) -> set[str]:
    """The names of those whose values reach no other product."""
    feeding: set[str] = set()
    for node in reversed(graph.node):
        passes_on = node.op_type not in SHAPE_READERS and not feeding.isdisjoint(node.output)
        if passes_on or node.op_type in PRODUCTS:
            feeding.update(reads(node))
    return {n.name for n in graph.node if n.op_type in PRODUCTS and n.output[0] not in feeding}


def units_of(graph: GraphProto, products: Collection[Product]) -> list[tuple[str, ...]]:
    """Names to be quantised or left together. Attention is one kernel only if its two agree."""
    unweighted = {p.name for p in products if not any(o.is_weight for o in p.operands)}
    units: dict[str, tuple[str, ...]] = {product.name: (product.name,) for product in products}
    origins: dict[str, tuple[str, bool]] = {}  # a tensor's product, and if a Softmax came since
    for node in graph.node:
        sources = [origins[name] for name in node.input if name in origins]
        if node.name in unweighted:
            first, is_normalised = origins.get(node.input[0], ("", False))
            if is_normalised and len(units.get(first, ())) == 1:
                units[first] += units.pop(node.name)
            else:
                origins[node.output[0]] = node.name, False
        elif sources and node.op_type not in (*PRODUCTS, *SHAPE_READERS):
            first, is_normalised = sources[0]
            origins[node.output[0]] = first, is_normalised or node.op_type == "Softmax"
    return list(units.values())


def scores_a_vocabulary(outputs: int, inputs: int, tables: Collection[tuple[int, ...]]) -> bool:
    """Whether a last product's weight has a head's size. `tables` has the embeddings' shapes."""
    is_wide = outputs >= max(_SMALLEST_VOCABULARY, _LEAST_WIDENING * inputs)
    return is_wide or (outputs > inputs and any(shape[0] == outputs for shape in tables))
