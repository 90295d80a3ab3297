"""Computes, when a model is loaded, what depends on its constants alone."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from fp8kit.onnx.faults import blaming
from fp8kit.onnx.files.fields import schema_of
from fp8kit.onnx.graph import Graph, Node
from fp8kit.onnx.operators import OPERATORS, Context, kernel_for
from fp8kit.onnx.operators.dtypes import BYTE_FLOATS
from fp8kit.onnx.runtime.control_flow import is_true
from fp8kit.onnx.runtime.placement import host_kernel
from fp8kit.onnx.runtime.program import named_outputs

ALLOWANCE_BYTES = 1 << 30
GROWTH = 8  # times the file's own constants: FP8 weights in float32, and a copy

_WIDEST_ELEMENT = 8
_NO_MORE_ELEMENTS = frozenset(
    ("Reshape", "Squeeze", "Unsqueeze", "Slice", "Split", "QuantizeLinear", "DequantizeLinear")
)
_META = torch.device("meta")


def constant_limit(graph: Graph) -> int:
    """The bytes that the constants of this file's graph may take at any time while it is folded."""
    return ALLOWANCE_BYTES + GROWTH * _stored_bytes(graph)


def fold(graph: Graph, limit: int, *, keep_fp8: bool) -> Graph:
    """With `keep_fp8`, FP8 constants are not dequantised. `graph` is left as it is."""
    return _Folder(limit, keep_fp8, _stored_bytes(graph)).fold(graph, {})


def _stored_bytes(graph: Graph) -> int:
    inner = sum(_stored_bytes(each) for node in graph.nodes for each in node.subgraphs)
    return inner + _bytes(graph.constants.values())


def _bytes(tensors: Iterable[Tensor | None]) -> int:
    return sum(x.numel() * x.element_size() for x in tensors if x is not None)


class _Folder:
    def __init__(self, limit: int, keep_fp8: bool, held: int) -> None:
        self.limit, self.keep_fp8, self.held = limit, keep_fp8, held

    def fold(self, graph: Graph, outer: Mapping[str, Tensor]) -> Graph:
        """A subgraph gets the constants that it reads from around it as its own."""
        constants, nodes = {**outer, **graph.constants}, []
        readers = Counter(name for node in graph.nodes for name in node.reads)
        readers.update([*outer, *(port.name for port in graph.outputs)])
        waiting = graph.nodes[::-1]
        while waiting:
            node = waiting.pop()
            if node.op == "If" and node.inputs[0] in constants:
                branch = _chosen_branch(node, constants[node.inputs[0]])
                constants.update(branch.constants)
                readers.update(name for each in branch.nodes for name in each.reads)
                waiting += branch.nodes[::-1]
            elif (outputs := self._outputs(node, constants)) is not None:
                constants.update(outputs)
                readers.subtract(node.reads)
                spent = {name for name in (*node.reads, *outputs) if not readers[name]}
                self.held -= _bytes(constants.pop(name) for name in spent)
            else:
                nodes.append(self._with_folded_subgraphs(node, constants))
        return Graph(nodes, constants, graph.inputs, graph.outputs).pruned()

    def _with_folded_subgraphs(self, node: Node, constants: Mapping[str, Tensor]) -> Node:
        attributes = dict(node.attributes)
        for key, graph in node.attributes.items():
            if isinstance(graph, Graph):
                outer = {name: constants[name] for name in graph.outer_names if name in constants}
                attributes[key] = self.fold(graph, outer)
        return replace(node, inputs=[*node.inputs], outputs=[*node.outputs], attributes=attributes)

    def _outputs(self, node: Node, constants: Mapping[str, Tensor]) -> dict[str, Tensor] | None:
        """None if the node is left for the run."""
        if node.kernel or node.subgraphs or not all(name in constants for name in node.reads):
            return None
        inputs = [constants[name] if name else None for name in node.inputs]
        dequantizes = self.keep_fp8 and node.op == "DequantizeLinear"
        if dequantizes and constants[node.inputs[0]].dtype in BYTE_FLOATS:
            return None
        with blaming(node, inputs):
            if _most_bytes(node, inputs) > self.limit - self.held:
                if OPERATORS[node.op].waits:  # so its size cannot be told beforehand
                    return None
                self._check_room(_predicted_bytes(node, inputs))
            outputs = named_outputs(node.outputs, host_kernel(node)(*inputs))
        named = {
            name: x for name, x in zip(node.outputs, outputs, strict=True) if name and x is not None
        }
        self.held += _bytes(named.values())
        return named

    def _check_room(self, size: int) -> None:
        if self.held + size > self.limit:
            raise ValueError(
                f"folding it would create a constant of {size:,} bytes beside {self.held:,} of "
                f"others, and the limit for this model is {self.limit:,}: "
                f"{ALLOWANCE_BYTES / 2**30:g} GiB and {GROWTH} times the constants that it stores."
            )


def _chosen_branch(node: Node, condition: Tensor) -> Graph:
    with blaming(node):
        branch: Graph = node.attributes["then_branch" if is_true(condition) else "else_branch"]
    handing_over = [
        Node("Identity", f"{node.name}/{name}", [port.name], [name], opset=node.opset)
        for port, name in zip(branch.outputs, node.outputs, strict=True)
        if name
    ]
    return replace(branch, nodes=[*branch.nodes, *handing_over])


def _most_bytes(node: Node, inputs: Sequence[Tensor | None]) -> float:
    """A quick bound, which spares most models the seconds that the meta device takes to load."""
    # An empty input counts by its other sizes, which a product or a sum would keep.
    sizes = [math.prod(max(size, 1) for size in x.shape) for x in inputs if x is not None]
    if node.op in _NO_MORE_ELEMENTS:
        return _WIDEST_ELEMENT * sizes[0]
    traits, schema = OPERATORS[node.op], schema_of(node.op, node.opset)
    if traits.host_inputs or traits.creates or schema is None or "pads" in schema.attributes:
        return math.inf
    return _WIDEST_ELEMENT * len(node.outputs) * math.prod(size + 1 for size in sizes)


def _predicted_bytes(node: Node, inputs: Sequence[Tensor | None]) -> int:
    on_host = OPERATORS[node.op].host_inputs
    stand_ins = [x if x is None or at in on_host else x.to(_META) for at, x in enumerate(inputs)]
    return _bytes(named_outputs(node.outputs, kernel_for(node, Context(_META))(*stand_ins)))
