"""An ONNX graph as the runner holds it: plain Python and PyTorch, with no protobuf left in it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

Outputs = Tensor | Sequence[Tensor | None]
# Takes a node's inputs by position, with None for one that is left out.
Kernel = Callable[..., Outputs]


def listed(outputs: Outputs) -> list[Tensor | None]:
    """What a kernel gave, as a list."""
    return [outputs] if isinstance(outputs, Tensor) else list(outputs)


def first_of(outputs: Outputs) -> Tensor:
    first = listed(outputs)[0]
    assert first is not None
    return first


class Port(NamedTuple):
    """An input or output. A dimension is a size, a symbol, or None if it is unknown."""

    name: str
    dtype: torch.dtype | None = None
    shape: tuple[int | str | None, ...] | None = None


@dataclass(eq=False)
class Node:
    """`attributes` has the defaults too, as numbers, text, lists, tensors and graphs."""

    op: str
    name: str  # unique and never empty
    inputs: list[str]  # "" for one that is left out
    outputs: list[str]
    attributes: dict[str, Any] = field(default_factory=dict)
    opset: int = 21
    kernel: Kernel | None = None  # of a fused node, which takes tensors on the session's device
    fp8_nodes: tuple[str, ...] = ()  # the file's products that a fused node computes in FP8
    wide: bool = False  # it computes in float32 even in a 16-bit session
    wide_inputs: tuple[int, ...] = ()  # of a fused node: those that should not be narrowed

    @property
    def subgraphs(self) -> list[Graph]:
        return [each for each in self.attributes.values() if isinstance(each, Graph)]

    @property
    def inner_nodes(self) -> list[Node]:
        """Those of its subgraphs, at any depth."""
        return [each for graph in self.subgraphs for each in graph.all_nodes]

    @property
    def reads(self) -> list[str]:
        """Its inputs, and what its subgraphs take from around them."""
        outer = [name for graph in self.subgraphs for name in graph.outer_names]
        return [name for name in (*self.inputs, *outer) if name]


@dataclass(eq=False)
class Graph:
    nodes: list[Node]  # each after those whose outputs it reads
    constants: dict[str, Tensor]  # on the CPU
    inputs: list[Port]
    outputs: list[Port]

    @property
    def all_nodes(self) -> list[Node]:
        """Each node, and then those within it."""
        return [each for node in self.nodes for each in (node, *node.inner_nodes)]

    @property
    def outer_names(self) -> list[str]:
        own = {*self.constants, *(port.name for port in self.inputs)}
        own.update(name for node in self.nodes for name in node.outputs)
        read = [name for node in self.nodes for name in node.reads]
        read += [port.name for port in self.outputs]
        return [name for name in dict.fromkeys(read) if name not in own]

    def pruned(self) -> Graph:
        """Without the nodes and constants that no output needs."""
        needed, nodes = {port.name for port in self.outputs}, []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                nodes.append(node)
                needed.update(node.reads)
        constants = {name: value for name, value in self.constants.items() if name in needed}
        return Graph(nodes[::-1], constants, self.inputs, self.outputs)
