"""Turns a model into a Graph: functions expanded, nodes in order, every value named once."""

from __future__ import annotations

import heapq
from collections import ChainMap, Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from graphlib import CycleError, TopologicalSorter

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto
from torch import Tensor

from fp8kit.onnx.faults import blaming
from fp8kit.onnx.files.coverage import check_coverage, function_key, functions_of, standard_opset
from fp8kit.onnx.files.element_types import infer_types
from fp8kit.onnx.files.fields import constant_value, read_attributes, read_port
from fp8kit.onnx.files.loading import check_nesting
from fp8kit.onnx.files.tensorrt import standard_node
from fp8kit.onnx.graph import Graph, Node, Port
from fp8kit.onnx.tensors import to_tensor, torch_dtype


def read_graph(model: ModelProto) -> Graph:
    """Constant nodes become constants, and an input that has an initializer is a constant too.

    The values of the main graph keep their names. Others are renamed where names would clash.
    """
    check_coverage(model)
    if not model.graph.output:
        raise ValueError("the model's graph has no outputs.")
    scope = _Scope(ChainMap(), standard_opset(model) or 0)
    graph = _Reader(model).graph(model.graph, scope, node_names(model))
    infer_types(graph)
    return graph


def node_names(model: ModelProto) -> list[str]:
    """A node's own name if that is unique and not empty; else one made from its position."""
    return _names_of(model.graph.node)


def overridable_ports(model: ModelProto) -> list[Port]:
    """The inputs that have an initializer as their default, with the type that was checked."""
    stored = {tensor.name: torch_dtype(tensor.data_type) for tensor in model.graph.initializer}
    ports = [read_port(info) for info in model.graph.input if info.name in stored]
    return [port._replace(dtype=stored[port.name]) for port in ports]


def _names_of(nodes: Sequence[NodeProto]) -> list[str]:
    counts = Counter(node.name for node in nodes)
    names = _Names(counts)
    return [
        node.name
        if node.name and counts[node.name] == 1
        else names.fresh(f"{node.name or node.op_type}_{position}")
        for position, node in enumerate(nodes)
    ]


class _Names:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self.taken = set(taken)

    def fresh(self, name: str) -> str:
        while name in self.taken:
            name = f"{name}_{len(self.taken)}"
        self.taken.add(name)
        return name


@dataclass(frozen=True)
class _Scope:
    values: ChainMap[str, str]  # from the file's names to ours
    opset: int
    depth: int = 0
    prefix: str = ""
    # In a function: the call's attributes, each with the scope that a subgraph in it sees.
    arguments: Mapping[str, tuple[AttributeProto, _Scope]] = field(default_factory=dict)


class _Reader:
    def __init__(self, model: ModelProto) -> None:
        self.functions = functions_of(model)
        self.value_names, self.node_names = _Names(), _Names(node_names(model))

    def graph(self, proto: GraphProto, outer: _Scope, names: Sequence[str]) -> Graph:
        if proto.sparse_initializer:
            name = proto.sparse_initializer[0].values.name
            raise ValueError(f"initializer {name!r} is sparse, which is not supported.")
        scope = replace(outer, values=outer.values.new_child())
        stored = {tensor.name for tensor in proto.initializer}
        inputs = [read_port(info) for info in proto.input if info.name not in stored]
        defined = [port.name for port in inputs] + [tensor.name for tensor in proto.initializer]
        if "" in defined:
            raise ValueError(f"graph {proto.name!r} has an input or initializer without a name.")
        self._define(defined + [name for node in proto.node for name in node.output], scope, {})

        constants = {scope.values[each.name]: to_tensor(each) for each in proto.initializer}
        nodes = self._nodes(proto.node, names, scope, constants)
        outputs = [read_port(info) for info in proto.output]
        inputs, outputs = (
            [port._replace(name=_look_up(port.name, scope, "the graph gives")) for port in ports]
            for ports in (inputs, outputs)
        )
        return Graph(_in_order(nodes), constants, inputs, outputs)

    def _define(self, names: Iterable[str], scope: _Scope, chosen: Mapping[str, str]) -> None:
        for name in filter(None, names):
            if not isinstance(name, str):  # protobuf gives bytes for what is not UTF-8
                raise ValueError(f"the model is damaged: the name {name!r} is not text.")
            if name in scope.values.maps[0]:
                raise ValueError(f"the value {name!r} is defined twice.")
            scope.values[name] = chosen.get(name) or self.value_names.fresh(scope.prefix + name)

    def _nodes(
        self,
        protos: Sequence[NodeProto],
        names: Sequence[str],
        scope: _Scope,
        constants: dict[str, Tensor],
    ) -> list[Node]:
        check_nesting(scope.depth)
        nodes = []
        for (proto, own_opset), name in zip(map(standard_node, protos), names, strict=True):
            name = self.node_names.fresh(f"{scope.prefix}{name}") if scope.depth else name
            reader = f"node {name!r} reads"
            inputs = [each and _look_up(each, scope, reader) for each in proto.input]
            outputs = [each and scope.values[each] for each in proto.output]
            node = Node(proto.op_type, name, inputs, outputs, opset=own_opset or scope.opset)
            given = _given_attributes(proto, scope)
            if function := self.functions.get(function_key(proto)):
                nodes += self._expand(function, node, given, scope, constants)
                continue
            with blaming(node):
                own = {key: attribute for key, (attribute, _) in given.items()}
                node.attributes = read_attributes(proto, own, node.opset)
                if node.op == "Constant":
                    constants[outputs[0]] = constant_value(node.attributes)
                    continue
            for key, value in node.attributes.items():
                if isinstance(value, GraphProto):
                    inner = replace(given[key][1], depth=scope.depth + 1, prefix=f"{name}/")
                    node.attributes[key] = self.graph(value, inner, _names_of(value.node))
            nodes.append(node)
        return nodes

    def _expand(
        self,
        function: FunctionProto,
        call: Node,
        given: Mapping[str, tuple[AttributeProto, _Scope]],
        outer: _Scope,
        constants: dict[str, Tensor],
    ) -> list[Node]:
        if len(call.inputs) > len(function.input) or len(call.outputs) > len(function.output):
            raise ValueError(
                f"node {call.name!r} has more inputs or outputs than function {function.name!r}."
            )
        values = ChainMap(dict.fromkeys(function.input, ""))
        values.update(zip(function.input, call.inputs, strict=False))
        scope = _Scope(values, standard_opset(function) or outer.opset, outer.depth + 1)
        defaults = {each.name: (each, scope) for each in function.attribute_proto}
        scope = replace(scope, prefix=f"{call.name}/", arguments={**defaults, **given})
        results = list(zip(function.output, call.outputs, strict=False))
        self._define([name for node in function.node for name in node.output], scope, dict(results))
        nodes = self._nodes(function.node, _names_of(function.node), scope, constants)
        for formal, actual in results:
            source = _look_up(formal, scope, f"function {function.name!r} gives")
            if actual and source != actual:  # an input, or an output that is given twice
                name = self.node_names.fresh(call.name)
                nodes.append(Node("Identity", name, [source], [actual], opset=scope.opset))
        return nodes


def _given_attributes(node: NodeProto, scope: _Scope) -> dict[str, tuple[AttributeProto, _Scope]]:
    given = {}
    for attribute in node.attribute:
        if not attribute.ref_attr_name:
            given[attribute.name] = attribute, scope
        elif attribute.ref_attr_name in scope.arguments:
            given[attribute.name] = scope.arguments[attribute.ref_attr_name]
    return given


def _look_up(name: str, scope: _Scope, user: str) -> str:
    if name not in scope.values:
        raise ValueError(f"{user} the value {name!r}, which no node, input or initializer defines.")
    return scope.values[name]


def _in_order(nodes: Sequence[Node]) -> list[Node]:
    """The file's order, as far as that has each node after those that it reads from."""
    makers = {name: position for position, node in enumerate(nodes) for name in node.outputs}
    sorter = TopologicalSorter(
        {
            position: [makers[name] for name in node.reads if name in makers]
            for position, node in enumerate(nodes)
        }
    )
    try:
        sorter.prepare()
    except CycleError as error:
        cycle = " -> ".join(repr(nodes[position].name) for position in error.args[1])
        raise ValueError(f"the graph has a cycle, through the nodes {cycle}.") from None
    ready: list[int] = []
    ordered = []
    while sorter.is_active():
        for position in sorter.get_ready():
            heapq.heappush(ready, position)
        sorter.done(position := heapq.heappop(ready))
        ordered.append(nodes[position])
    return ordered
