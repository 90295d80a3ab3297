"""Where each node runs, and in which precision. All of it follows from the operators' traits.

A value is *fixed* if the constants and the feeds' shapes decide it. Fixed values are computed in
the file's own types, small ones on the host, and are narrowed only where they meet data. A node
that is marked `wide` is computed in those types too.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8kit.onnx.graph import Graph, Kernel, Node
from fp8kit.onnx.operators import OPERATORS, Operator, kernel_for
from fp8kit.plans.selection import Preference, preferring

SMALL = 64  # elements of a constant that may take part in arithmetic on the host
_REPEATING = ("Expand", "Tile")  # these make data from small inputs


class Place(NamedTuple):
    device: torch.device
    float_dtype: torch.dtype = torch.float32

    @property
    def exact(self) -> bool:
        return self.float_dtype == torch.float32

    def dtype_for(self, stated: torch.dtype) -> torch.dtype:
        return self.float_dtype if stated == torch.float32 else stated


HOST = Place(torch.device("cpu"))


class Origin(NamedTuple):
    """What is known of a value before anything runs."""

    place: Place
    fixed: bool = False
    on_host: bool = False  # a shape, a small constant, or arithmetic on those


def session_device(device: torch.device | str | int | None) -> torch.device:
    """With its index, so that a later change of the current GPU does not matter."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    needed = f'device must be "cpu" or a GPU, such as "cuda" or "cuda:1"; got {device!r}.'
    try:
        chosen = torch.device(device)
    except (RuntimeError, TypeError):
        raise ValueError(needed) from None
    if chosen.type == "cpu":
        return torch.device("cpu")
    if chosen.type != "cuda":
        raise ValueError(needed)
    if (chosen.index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(f"device is {chosen}, and PyTorch finds {count} GPUs here.")
    return chosen if chosen.index is not None else torch.device("cuda", torch.cuda.current_device())


def traits_of(node: Node) -> Operator:
    """A fused node takes everything as data, and so does control flow but for a condition."""
    if node.kernel is None and node.op in OPERATORS:
        return OPERATORS[node.op]
    host_inputs = (0,) if node.op in ("If", "Loop") else ()
    return Operator(lambda: (), host_inputs=host_inputs, wide_inputs=node.wide_inputs)


def host_kernel(node: Node) -> Kernel:
    """A backend that the caller has chosen for the GPU may not serve the host."""
    kernel = kernel_for(node)

    def run(*inputs: Tensor | None) -> Any:
        with preferring(Preference()):
            return kernel(*inputs)

    return run


def place_nodes(graph: Graph, known: Mapping[str, Origin], data: Place) -> dict[Node, Origin]:
    """The origin of each node's outputs. `known` has those of all other values that are read."""
    # Only those, or each small subgraph would take as long as the graph around it.
    origins = {name: known[name] for node in graph.nodes for name in node.reads if name in known}
    fixed = _fixed_nodes(graph, {name for name, origin in origins.items() if origin.fixed})
    for_host, for_data = _nodes_for_host(graph, fixed), _nodes_for_data(graph)
    placed = {}
    for node in graph.nodes:
        traits = traits_of(node)
        operands = [origins[name] for name in _inputs_but(node, traits.host_inputs)]
        deciding = _inputs_but(node, (*traits.host_inputs, *traits.wide_inputs))
        deciding += [name for inner in node.subgraphs for name in inner.outer_names]
        exact = not _is_fused(node) and all(origins[name].place.exact for name in deciding)
        small = not (traits.creates or node.op in _REPEATING) and all(x.on_host for x in operands)
        suits_host = not node.subgraphs and (small or node in for_host)
        if traits.host_output or (exact and node in fixed and suits_host):
            origin = Origin(HOST, fixed=True, on_host=True)
        elif node.wide or (exact and (node in fixed or node not in for_data)):
            origin = Origin(Place(data.device), node in fixed)
        else:
            origin = Origin(data, node in fixed)
        placed[node] = origin
        origins.update(dict.fromkeys(node.outputs, origin))
    return placed


def origins_in(graph: Graph, data: Place, outer: Mapping[str, Origin]) -> dict[str, Origin]:
    """Of every value. An input that `outer` lacks is a feed."""
    origins = {port.name: Origin(Place(data.device)) for port in graph.inputs} | dict(outer)
    origins |= dict.fromkeys(graph.constants, Origin(HOST, fixed=True))
    for node, origin in place_nodes(graph, origins, data).items():
        origins.update(dict.fromkeys(node.outputs, origin))
    return origins


def _is_fused(node: Node) -> bool:
    """Such a kernel was made for the data's type."""
    return any(each.kernel for each in (node, *node.inner_nodes))


def _inputs_but(node: Node, positions: Iterable[int]) -> list[str]:
    left_out = set(positions)
    return [name for at, name in enumerate(node.inputs) if name and at not in left_out]


def values_read(node: Node) -> list[str]:
    return node.reads if node.subgraphs else _inputs_but(node, traits_of(node).type_inputs)


def _fixed_nodes(graph: Graph, fixed_values: set[str]) -> set[Node]:
    nodes = set()
    for node in graph.nodes:
        if fixed_values.issuperset(values_read(node)):
            nodes.add(node)
            fixed_values.update(node.outputs)
    return nodes


def _nodes_for_host(graph: Graph, fixed: set[Node]) -> set[Node]:
    """The fixed nodes that lead to something which is read on the host."""
    nodes, wanted = set(), set[str]()
    for node in reversed(graph.nodes):
        if node in fixed and wanted.intersection(node.outputs):
            nodes.add(node)
            wanted.update(values_read(node))
        read_there = traits_of(node).host_inputs
        wanted.update(name for at, name in enumerate(node.inputs) if name and at in read_there)
    return nodes


def _nodes_for_data(graph: Graph) -> set[Node]:
    """The nodes that lead to an output, other than through a size or a scale."""
    nodes, wanted = set(), {port.name for port in graph.outputs}
    for node in reversed(graph.nodes):
        if wanted.intersection(node.outputs):
            nodes.add(node)
            traits = traits_of(node)
            aside = (*traits.host_inputs, *traits.wide_inputs, *traits.type_inputs)
            wanted.update(node.reads if node.subgraphs else _inputs_but(node, aside))
    return nodes
