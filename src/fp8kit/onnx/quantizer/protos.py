"""Walks over ONNX's own graphs, which the quantiser edits so that all else in a file survives."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from onnx import GraphProto, NodeProto, helper

SHAPE_READERS = ("Shape", "Size")  # no value of their input reaches their output


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [each.g for each in node.attribute if each.HasField("g")]


def nested_graphs(graph: GraphProto) -> Iterator[GraphProto]:
    """`graph` and all within it."""
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from nested_graphs(inner)


def reads(node: NodeProto) -> list[str]:
    """Its inputs, and every name that its subgraphs read."""
    names = list(node.input)
    for graph in subgraphs(node):
        names += [name for inner in graph.node for name in reads(inner)]
        names += [port.name for port in graph.output]
    return [name for name in names if name]


def integer_attribute(node: NodeProto, name: str) -> int:
    """For one whose default is 0."""
    return next((int(helper.get_attribute_value(a)) for a in node.attribute if a.name == name), 0)


def tensors_after(graph: GraphProto, sources: Iterable[str], *, by_value: bool) -> set[str]:
    """`sources` and what depends on them. With `by_value`, not what takes only their shapes."""
    reached = set(sources)
    for node in graph.node:
        takes_shape = by_value and node.op_type in SHAPE_READERS
        if not takes_shape and not reached.isdisjoint(reads(node)):
            reached.update(node.output)
    return reached - {""}


class Names:
    """Gives names that no tensor or node of a graph has."""

    def __init__(self, graph: GraphProto) -> None:
        self._taken: set[str] = set()
        for each in nested_graphs(graph):
            self._taken.update(item.name for item in (*each.input, *each.initializer, *each.node))
            self._taken.update(item.values.name for item in each.sparse_initializer)
            self._taken.update(name for node in each.node for name in node.output)

    def new(self, wanted: str) -> str:
        name, number = wanted, 1
        while name in self._taken:
            number += 1
            name = f"{wanted}_{number}"
        self._taken.add(name)
        return name
