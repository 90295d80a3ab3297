"""A graph made ready to run: kernels in order, over numbered slots."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, runtime_checkable

from torch import Tensor

from fp8kit.onnx.faults import named_error
from fp8kit.onnx.graph import Kernel, Node, Outputs, listed

Slot = int  # one value, on one device and in one precision
Values = dict[Slot, Tensor]
Intercept = Callable[[Node, list[Tensor | None], Kernel], Outputs]


@runtime_checkable
class Specialisable(Protocol):
    def specialise(self, *inputs: Tensor | None) -> tuple[Kernel, Outputs]:
        """A kernel for inputs of these shapes and fixed values, and what it gives for these."""


@dataclass(frozen=True)
class Step:
    node: Node
    kernel: Kernel
    inputs: tuple[Slot | None, ...]
    outputs: tuple[Slot | None, ...]
    fixed: bool  # by the constants and the feeds' shapes
    moves: bool = False  # it only brings an input of the node to where that is needed


class Program:
    def __init__(self, steps: Sequence[Step], constants: Values, results: Sequence[Slot]) -> None:
        self.steps, self.constants, self.results = steps, constants, results
        last_use = {slot: step for step in range(len(steps)) for slot in _touched(steps[step])}
        self._spent: list[list[Slot]] = [[] for _ in steps]
        for slot in last_use.keys() - set(results):
            self._spent[last_use[slot]].append(slot)
        self.reads = _read_by(steps) | set(results)

    @property
    def held(self) -> list[Tensor]:
        return list(self.constants.values())

    def run(self, values: Values, intercept: Intercept | None = None) -> list[Tensor]:
        """It takes `values` over, so as to free each after its last use."""
        values.update(self.constants)
        for step, spent in zip(self.steps, self._spent, strict=True):
            _run_step(step, values, intercept)
            for slot in spent:
                del values[slot]
        return [values[slot] for slot in self.results]

    def specialise(self, values: Values) -> tuple[Program, list[Tensor]]:
        """Runs, and also gives a program for feeds of these shapes, which has no fixed steps."""
        needed = _read_by(step for step in self.steps if not step.fixed) | set(self.results)
        constants = {slot: value for slot, value in self.constants.items() if slot in needed}
        remaining: list[Step] = []

        def specialise_kernel(_: Node, inputs: list[Tensor | None], kernel: Kernel) -> Outputs:
            if not isinstance(kernel, Specialisable):
                return kernel(*inputs)
            special, outputs = kernel.specialise(*inputs)
            remaining[-1] = replace(remaining[-1], kernel=special)
            return outputs

        values.update(self.constants)
        for step, spent in zip(self.steps, self._spent, strict=True):
            if step.fixed:
                _run_step(step, values, None)
                constants.update({slot: values[slot] for slot in needed.intersection(step.outputs)})
            else:
                remaining.append(step)
                _run_step(step, values, specialise_kernel)
            for slot in spent:
                del values[slot]
        return Program(remaining, constants, self.results), [values[slot] for slot in self.results]


def named_outputs(node_outputs: Sequence[object], outputs: Outputs) -> list[Tensor | None]:
    """One for each of a node's outputs. A kernel may give more, but not leave out a named one."""
    given = listed(outputs)
    given += [None] * (len(node_outputs) - len(given))
    for position, (wanted, output) in enumerate(zip(node_outputs, given, strict=False)):
        if output is None and wanted not in (None, ""):
            raise ValueError(f"its output number {position + 1} is not supported.")
    return given[: len(node_outputs)]


def _run_step(step: Step, values: Values, intercept: Intercept | None) -> None:
    inputs = [None if slot is None else values[slot] for slot in step.inputs]
    try:
        if intercept is None or step.moves:
            outputs = step.kernel(*inputs)
        else:
            outputs = intercept(step.node, inputs, step.kernel)
        named = named_outputs(step.outputs, outputs)
    except Exception as error:
        raise named_error(error, step.node, inputs) from error
    for slot, output in zip(step.outputs, named, strict=True):
        if slot is not None and output is not None:
            values[slot] = output


def _touched(step: Step) -> list[Slot]:
    return [slot for slot in (*step.inputs, *step.outputs) if slot is not None]


def _read_by(steps: Iterable[Step]) -> set[Slot]:
    return {slot for step in steps for slot in step.inputs if slot is not None}
