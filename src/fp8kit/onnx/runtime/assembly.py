"""Turns a Graph into a Program: a kernel for each node, and each input brought to its place."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from fp8kit.onnx.faults import blaming, describe
from fp8kit.onnx.graph import Graph, Node
from fp8kit.onnx.operators import Context, kernel_for
from fp8kit.onnx.runtime.control_flow import Body, control_kernel
from fp8kit.onnx.runtime.narrowing import check_fits, narrowed
from fp8kit.onnx.runtime.placement import (
    HOST,
    SMALL,
    Origin,
    Place,
    host_kernel,
    place_nodes,
    traits_of,
)
from fp8kit.onnx.runtime.program import Program, Slot, Step, Values


class Entry(NamedTuple):
    """A feed as some node needs it."""

    name: str
    place: Place

    def take(self, feeds: Mapping[str, Tensor]) -> Tensor:
        feed = feeds[self.name].to(self.place.device)
        return feed.to(self.place.dtype_for(feed.dtype))


@dataclass(frozen=True)
class Assembly:
    program: Program
    entries: dict[Slot, Entry]
    why_no_replay: str | None  # why the feeds' shapes do not decide what is launched
    contexts: tuple[Context, ...]

    def bind(self, feeds: Mapping[str, Tensor], program: Program) -> Values:
        """The values that `program`, which is ours or made from it, starts with."""
        return {slot: x.take(feeds) for slot, x in self.entries.items() if slot in program.reads}

    def check_indices(self) -> None:
        for context in self.contexts:
            context.check_indices()


def assemble(
    graph: Graph, device: torch.device, float_dtype: torch.dtype, narrowable: Container[str] = ()
) -> Assembly:
    """`narrowable` names the values that the file has in float32."""
    shared = _Shared(narrowable)
    builder = _Builder(graph, Place(device, float_dtype), shared, None)
    contexts = tuple(shared.contexts.values())
    return Assembly(builder.program, builder.entries, builder.why_no_replay, contexts)


@dataclass
class _Shared:
    """By a graph and its subgraphs."""

    narrowable: Container[str]
    slots: Iterator[Slot] = field(default_factory=itertools.count)
    contexts: dict[Place, Context] = field(default_factory=dict)
    copies: dict[tuple[int, Place], Tensor] = field(default_factory=dict)

    def context(self, place: Place) -> Context:
        return self.contexts.setdefault(place, Context(*place))

    def copy(self, name: str, constant: Tensor, place: Place) -> Tensor:
        if (key := (id(constant), place)) not in self.copies:
            check_fits(f"constant {name!r}", constant, place.float_dtype)
            self.copies[key] = _bring(constant.to(place.device), place)
        return self.copies[key]


class _Builder:
    def __init__(self, graph: Graph, data: Place, shared: _Shared, outer: _Builder | None) -> None:
        self.graph, self.data, self.shared, self.outer = graph, data, shared, outer
        self.wide = Place(self.data.device)
        self.origins: ChainMap[str, Origin] = outer.origins.new_child() if outer else ChainMap()
        self.slots: dict[tuple[str, Place, bool], Slot] = {}
        self.feeds = set() if outer else {port.name for port in graph.inputs}
        self.entries: dict[Slot, Entry] = {}
        self.captured: list[Slot] = []
        self.constants: Values = {}
        self.steps: list[Step] = []
        self.why_no_replay: str | None = None

        for name, value in graph.constants.items():
            self.origins[name] = Origin(HOST, fixed=True, on_host=value.numel() <= SMALL)
        self.origins.update(dict.fromkeys(self.feeds, Origin(self.wide)))
        ports = graph.inputs if outer else ()
        self.parameters = [self._define(port.name, Origin(self.data)) for port in ports]
        for node, origin in place_nodes(graph, self.origins, self.data).items():
            self._add(node, origin)
        results = [self._result(port.name) for port in graph.outputs]
        self.program = Program(self.steps, self.constants, results)

    def slot(self, name: str, place: Place, reader: Node, lone_stays: bool = False) -> Slot:
        """Where `name` is at `place`. With `lone_stays`, one element may be left on the host."""
        origin, constant = self.origins[name], self.graph.constants.get(name)
        lone_stays = lone_stays and origin.on_host
        widens = place.exact and not origin.place.exact and name in self.shared.narrowable
        if not (origin.place.exact or widens):
            place = Place(place.device, origin.place.float_dtype)
        if (key := (name, place, lone_stays)) in self.slots:
            return self.slots[key]
        if self.outer and name not in self.origins.maps[0]:
            self.captured.append(slot := self.outer.slot(name, place, reader, lone_stays))
        elif name in self.feeds:
            self.entries[slot := next(self.shared.slots)] = Entry(name, place)
        elif constant is not None:
            stays = lone_stays and constant.numel() == 1
            slot = next(self.shared.slots)
            self.constants[slot] = self.shared.copy(name, constant, HOST if stays else place)
        else:
            source, slot = self.slots[name, origin.place, False], next(self.shared.slots)
            subject = f"value {name!r}" if origin.on_host else None
            kernel = partial(_bring, place=place, lone_stays=lone_stays, subject=subject)
            if widens:
                kernel = partial(Tensor.to, device=place.device, dtype=torch.float32)
            self.steps.append(Step(reader, kernel, (source,), (slot,), origin.fixed, moves=True))
        self.slots[key] = slot
        return slot

    def _result(self, name: str) -> Slot:
        """The session widens the main graph's results as it copies them."""
        place = Place(self.data.device, self.origins[name].place.float_dtype)
        return self.slot(name, self.data if self.outer else place, Node("output", name, [], []))

    def _define(self, name: str, origin: Origin) -> Slot:
        self.origins[name] = origin
        self.slots[name, origin.place, False] = slot = next(self.shared.slots)
        return slot

    def _add(self, node: Node, origin: Origin) -> None:
        inputs = [
            self._input(node, position, origin.place) if name else None
            for position, name in enumerate(node.inputs)
        ]
        why_no_replay = self._why_no_replay_of(node)
        with blaming(node):
            if node.subgraphs:
                builders = {
                    key: _Builder(graph, origin.place, self.shared, self)
                    for key, graph in node.attributes.items()
                    if isinstance(graph, Graph)
                }
                captured = [slot for each in builders.values() for slot in each.captured]
                bodies = {
                    key: Body(each.graph, each.program, each.parameters, captured)
                    for key, each in builders.items()
                }
                kernel = control_kernel(node, bodies, origin.place)
                inputs += captured
                for each in builders.values():
                    why_no_replay = why_no_replay or each.why_no_replay
            elif origin.on_host:
                kernel = host_kernel(node)
            else:
                kernel = node.kernel or kernel_for(node, self.shared.context(origin.place))
        if not origin.fixed:
            self.why_no_replay = self.why_no_replay or why_no_replay
        outputs = [self._define(name, origin) if name else None for name in node.outputs]
        self.steps.append(Step(node, kernel, tuple(inputs), tuple(outputs), origin.fixed))

    def _input(self, node: Node, position: int, place: Place) -> Slot:
        name, traits = node.inputs[position], traits_of(node)
        if position in traits.host_inputs:
            place = HOST
        elif position in traits.wide_inputs:
            place = Place(place.device)
        elif position in traits.type_inputs and place.exact:
            # Any copy will do for a shape, and the data's is the one that a feed is sure to have.
            shape_of_feed = traits.host_output and name in self.feeds
            place = self.data if shape_of_feed else self.origins[name].place
        return self.slot(name, place, node, lone_stays=position in traits.scalar_inputs)

    def _why_no_replay_of(self, node: Node) -> str | None:
        traits = traits_of(node)
        if node.subgraphs and node.op != "If":
            return f"{describe(node)} is a loop"
        if traits.waits:
            return f"{describe(node)} waits for the device to see its data"
        for position, name in enumerate(node.inputs):
            if name and position in traits.host_inputs and not self.origins[name].fixed:
                return f"{describe(node)} reads {name!r} on the host, and that depends on the feeds"
        return None


def _bring(x: Tensor, place: Place, lone_stays: bool = False, subject: str | None = None) -> Tensor:
    """`subject` names a value on the host."""
    if lone_stays and x.numel() == 1:
        return x
    if subject:
        check_fits(subject, x, place.float_dtype)
    # A copy from the host's ordinary memory has been staged when it returns, so it need not wait.
    return narrowed(x.to(place.device, non_blocking=x.is_cpu), place.float_dtype)
