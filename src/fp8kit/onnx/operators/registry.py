"""The table of operators, and how a node becomes a kernel.

An operator is a function. A node's inputs are its positional arguments, and its attributes are
keywords, so an input that older opsets hold as an attribute needs no second form. A `Literal`
annotation lists the values of an attribute that are accepted.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Literal, TypeVar, get_args, get_origin, get_type_hints

from fp8kit.onnx.graph import Kernel, Node
from fp8kit.onnx.operators.context import Context

OLDEST_OPSET, NEWEST_OPSET = 11, 29

Function = TypeVar("Function", bound=Kernel)


@dataclass(frozen=True)
class Operator:
    """Inputs are given by position. Those that are not listed must share a device."""

    function: Kernel  # may also take the keywords `node` and `context`
    host_inputs: tuple[int, ...] = ()  # read by value, so on the CPU and never narrowed
    scalar_inputs: tuple[int, ...] = ()  # may stay on the CPU if they have one element
    type_inputs: tuple[int, ...] = ()  # only the shape and type are read, on any device
    wide_inputs: tuple[int, ...] = ()  # float32 here should not be narrowed
    host_output: bool = False
    creates: bool = False  # has no data input, so its result is on the context's device
    waits: bool = False  # reads data on the host, or its output's shape depends on data
    ignores: tuple[str, ...] = ()  # attributes that the function does not take as keywords
    check: Callable[[Node], object] | None = None  # refuses settings before anything runs
    adapter: Callable[[Kernel], Kernel] | None = None  # for types that PyTorch only stores


OPERATORS: dict[str, Operator] = {}


def operator(name: str, **traits: Any) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        OPERATORS[name] = Operator(function, **traits)
        return function

    return register


def kernel_for(node: Node, context: Context | None = None) -> Kernel:
    """Raises ValueError for an operator or setting that is not supported."""
    if node.op not in OPERATORS:
        raise ValueError(f"The operator {node.op} is not supported.")
    entry = OPERATORS[node.op]
    parameters = _parameters(entry.function)
    settings = {name: value for name, value in node.attributes.items() if name not in entry.ignores}
    for name, value in settings.items():
        if name not in parameters:
            raise ValueError(f"The attribute {name} of {node.op} is not supported.")
        if (choices := parameters[name]) and value not in choices:
            listed = ", ".join(map(repr, choices))
            raise ValueError(f"{node.op}'s {name} must be one of {listed}; got {value!r}.")
    if entry.check:
        entry.check(node)
    if "node" in parameters:
        settings["node"] = node
    if "context" in parameters:
        settings["context"] = context or Context()
    kernel = partial(entry.function, **settings) if settings else entry.function
    return entry.adapter(kernel) if entry.adapter else kernel


@cache
def _parameters(function: Kernel) -> dict[str, tuple[object, ...]]:
    """Each parameter's choices, or () if it takes any value."""
    if not inspect.isfunction(function):
        return {}
    hints = get_type_hints(function)
    return {
        name: get_args(hints[name]) if get_origin(hints.get(name)) is Literal else ()
        for name in inspect.signature(function).parameters
    }
