"""If, Loop and Scan. Each takes the node's inputs, and then what its subgraphs capture."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fp8kit.onnx.graph import Graph, Kernel, Node
from fp8kit.onnx.operators.dtypes import bits
from fp8kit.onnx.runtime.placement import Place
from fp8kit.onnx.runtime.program import Program, Slot, Values


@dataclass(frozen=True)
class Body:
    graph: Graph
    program: Program
    parameters: Sequence[Slot]
    captured: Sequence[Slot]  # by all the node's subgraphs

    def bind(self, arguments: Sequence[Tensor], captured: Sequence[Tensor]) -> Values:
        slots = (*self.parameters, *self.captured)
        return dict(zip(slots, (*arguments, *captured), strict=True))

    def run(self, arguments: Sequence[Tensor], captured: Sequence[Tensor]) -> list[Tensor]:
        return self.program.run(self.bind(arguments, captured))


def control_kernel(node: Node, bodies: dict[str, Body], place: Place) -> Kernel:
    if node.op == "If":
        return _If(bodies["then_branch"], bodies["else_branch"])
    return (_Loop if node.op == "Loop" else _Scan)(node, bodies["body"], place)


def is_true(condition: Tensor) -> bool:
    if condition.dtype != torch.bool or condition.numel() != 1:
        raise ValueError(
            f"its condition must be one boolean; got {condition.dtype} of shape "
            f"{tuple(condition.shape)}."
        )
    return bool(condition)


class _If:
    def __init__(self, then: Body, otherwise: Body) -> None:
        self.branches = {True: then, False: otherwise}

    def __call__(self, condition: Tensor, *captured: Tensor) -> list[Tensor]:
        return self.branches[is_true(condition)].run((), captured)

    def specialise(self, condition: Tensor, *captured: Tensor) -> tuple[Kernel, list[Tensor]]:
        branch = self.branches[is_true(condition)]
        program, outputs = branch.program.specialise(branch.bind((), captured))
        return (lambda _, *values: program.run(branch.bind((), values))), outputs


class _Loop:
    def __init__(self, node: Node, body: Body, place: Place) -> None:
        self.body, self.place, self.states = body, place, len(node.inputs) - 2

    def __call__(self, trips: Tensor | None, start: Tensor | None, *rest: Tensor) -> list[Tensor]:
        states, captured, device = rest[: self.states], rest[self.states :], self.place.device
        going = torch.ones((), dtype=torch.bool, device=device) if start is None else start
        rounds = []
        for trip in itertools.count() if trips is None else range(int(trips)):
            if not is_true(going):
                break
            counter = torch.full((), trip, dtype=torch.int64, device=device)
            going, *outputs = self.body.run((counter, going.to(device), *states), captured)
            states = tuple(outputs[: self.states])
            rounds.append(outputs[self.states :])
        return [*states, *_stacks(rounds, self.body, 1 + self.states, self.place)]


class _Scan:
    def __init__(self, node: Node, body: Body, place: Place) -> None:
        self.body, self.place, self.inputs = body, place, len(node.inputs)
        scanned = node.attributes["num_scan_inputs"]
        self.states = self.inputs - scanned
        self.reading = _orders(node, "input", scanned)
        self.writing = _orders(node, "output", len(body.graph.outputs) - self.states)

    def __call__(self, *given: Tensor) -> list[Tensor]:
        states, captured = given[: self.states], given[self.inputs :]
        sequences = [
            x.unbind(axis)[:: -1 if backwards else 1]
            for x, (axis, backwards) in zip(given[self.states :], self.reading, strict=False)
        ]
        if len(set(lengths := [len(each) for each in sequences])) > 1:
            raise ValueError(f"the inputs that it scans must be equally long; got {lengths}.")
        rounds = []
        for elements in zip(*sequences, strict=True):
            outputs = self.body.run((*states, *elements), captured)
            states = tuple(outputs[: self.states])
            rounds.append(outputs[self.states :])
        stacks = _stacks(rounds, self.body, self.states, self.place)
        return [
            *states,
            *(
                (bits(stack).flip(0).view(stack.dtype) if backwards else stack).movedim(0, axis)
                for stack, (axis, backwards) in zip(stacks, self.writing, strict=True)
            ),
        ]


def _orders(node: Node, side: str, count: int) -> list[tuple[Any, ...]]:
    """The axis and the direction of each scanned input or output."""
    lists = [node.attributes.get(f"scan_{side}_{x}", [0] * count) for x in ("axes", "directions")]
    if any(len(each) != count for each in lists):
        raise ValueError(f"it needs {count} scan_{side}_axes and directions; got {lists}.")
    return list(zip(*lists, strict=True))


def _stacks(rounds: list[list[Tensor]], body: Body, first: int, place: Place) -> list[Tensor]:
    """What each output of the body, from the `first` on, gave in all rounds."""
    if rounds:
        columns = zip(*rounds, strict=True)
        return [torch.stack([*map(bits, each)]).view(each[0].dtype) for each in columns]
    return [
        torch.empty(
            (0, *(size if isinstance(size, int) else 0 for size in port.shape or ())),
            dtype=place.dtype_for(port.dtype or torch.float32),
            device=place.device,
        )
        for port in body.graph.outputs[first:]
    ]
