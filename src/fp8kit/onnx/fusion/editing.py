"""A graph while it is rewritten: who makes and who reads each value."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fp8kit.onnx.graph import Graph, Node
from fp8kit.onnx.runtime.placement import Origin, Place, origins_in


class Editor:
    def __init__(self, graph: Graph, data: Place, outer: Mapping[str, Origin]) -> None:
        """`outer` has what a subgraph is given, or reads from around it."""
        self.device, self.float_dtype = data
        self.constants = dict(graph.constants)
        self._graph, self._outputs = graph, {port.name for port in graph.outputs}
        self._nodes: dict[Node, None] = {}
        self._makers: dict[str, Node] = {}
        self._readers: dict[str, list[Node]] = defaultdict(list)
        self._names = {*self.constants, *outer, *(port.name for port in graph.inputs)}
        self._numbers: dict[str, Iterator[int]] = defaultdict(itertools.count)
        self._wide = _wide_values(graph, data, outer)
        for node in graph.nodes:
            self.add(node)

    def nodes(self, *ops: str) -> Iterator[Node]:
        """Those of these operators, in order, but for any that go in the meantime."""
        return (node for node in list(self._nodes) if node.op in ops and node in self._nodes)

    def narrow_nodes(self, *ops: str) -> Iterator[Node]:
        """Without those that the runner keeps in float32, which a fused kernel would narrow."""
        return (node for node in self.nodes(*ops) if self._wide.isdisjoint(node.outputs))

    def maker(self, name: str, *ops: str) -> Node | None:
        node = self._makers.get(name)
        return node if node is not None and node.op in ops else None

    def readers(self, name: str) -> list[Node]:
        return self._readers[name]

    def only_reader(self, name: str, *ops: str) -> Node | None:
        readers = self._readers[name]
        is_alone = len(readers) == 1 and name not in self._outputs
        return readers[0] if is_alone and (not ops or readers[0].op in ops) else None

    def is_private(self, name: str, nodes: Sequence[Node]) -> bool:
        """Whether nothing but these nodes needs the value."""
        return name not in self._outputs and all(each in nodes for each in self._readers[name])

    def number(self, name: str) -> float | None:
        """The value of a float constant that has no axes, and so changes no shape."""
        value = self.constants.get(name)
        is_number = value is not None and value.ndim == 0 and value.is_floating_point()
        return float(value) if value is not None and is_number else None

    def fed_dtype(self, name: str) -> torch.dtype | None:
        return next((port.dtype for port in self._graph.inputs if port.name == name), None)

    def new_name(self, stem: str) -> str:
        names = (f"{stem}/fused{number}" for number in self._numbers[stem])
        self._names.add(name := next(name for name in names if name not in self._names))
        return name

    def new_constant(self, stem: str, value: Tensor) -> str:
        self.constants[name := self.new_name(stem)] = value
        return name

    def add(self, node: Node) -> Node:
        self._nodes[node] = None
        self._makers.update({name: node for name in node.outputs if name})
        self._names.update(node.outputs)
        for name in node.reads:
            self._readers[name].append(node)
        return node

    def repeat_on(self, node: Node, source: str) -> str:
        """What `node` makes of `source` in place of its first input."""
        result = self.new_name(node.outputs[0])
        self.add(replace(node, inputs=[source, *node.inputs[1:]], outputs=[result]))
        return result

    def replace(self, old: Sequence[Node], *new: Node) -> None:
        """Nodes that only the old ones needed go too."""
        for node in old:
            self._remove(node)
        for node in new:
            self.add(node)
        unsure = [name for node in old for name in node.reads]
        while unsure:
            maker = self._makers.get(unsure.pop())
            if maker is not None and all(self.is_private(name, ()) for name in maker.outputs):
                self._remove(maker)
                unsure += maker.reads

    def finished(self) -> Graph:
        """Each node comes as late as its first reader allows, so that its result is not held."""
        ordered: dict[Node, None] = {}
        path = [self._makers.get(port.name) for port in reversed(self._graph.outputs)]
        while path:
            if (node := path[-1]) is not None and node not in ordered:
                makers = [self._makers.get(name) for name in reversed(node.reads)]
                if missing := [each for each in makers if each and each not in ordered]:
                    path += missing
                    continue
                ordered[node] = None
            path.pop()
        return replace(self._graph, nodes=list(ordered), constants=self.constants).pruned()

    def _remove(self, node: Node) -> None:
        del self._nodes[node]
        for name in node.outputs:
            self._makers.pop(name, None)
        for name in node.reads:
            self._readers[name].remove(node)


def _wide_values(graph: Graph, data: Place, outer: Mapping[str, Origin]) -> set[str]:
    """Those that are computed in float32 although the data is not: positions, sizes and scales."""
    if data.exact:
        return set()
    origins = origins_in(graph, data, outer)
    return {name for name, origin in origins.items() if name and origin.place.exact}
