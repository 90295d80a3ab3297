"""What a function does with placeholders for its tensors, as a list of calls."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

from torch import Tensor

from fp8kit.runtime.symbols import Formulas, Symbol, hint
from fp8kit.tensor import QTensor, from_parts, parts_of

_Plan = TypeVar("_Plan")


class Call:
    """A call that a replay makes, with the sizes and tensors of its own."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self.function, self.arguments = function, arguments


class Recording:
    def __init__(self) -> None:
        self.formulas = Formulas()
        self.steps: list[Call] = []
        self.constants: dict[str, Any] = {}
        self.stream = Symbol(self.formulas, "stream", 0)  # an argument of the replay

    def constant(self, value: Any) -> str:
        """A name for it in the replay, which keeps it alive."""
        self.constants[name := f"constant{len(self.constants)}"] = value
        return name

    def source_of(self, value: Any, of_tensor: Callable[[Any], str] | None = None) -> str:
        """An expression that makes `value` anew. `of_tensor` gives those of its tensors."""

        def listed(values: Any) -> str:
            return "".join(f"{self.source_of(each, of_tensor)}, " for each in values)

        if value is None or type(value) in (Symbol, int, bool):
            return repr(value)
        if isinstance(value, Tensor):
            assert of_tensor is not None
            return of_tensor(value)
        if not any(isinstance(each, (Symbol, Tensor)) for each in leaves(value)):
            return self.constant(value)
        if isinstance(value, QTensor):
            value = Call(from_parts, *parts_of(value))
        if isinstance(value, Call):
            return f"{self.source_of(value.function)}({listed(value.arguments)})"
        if type(value) in (tuple, list):
            return f"({listed(value)})" if type(value) is tuple else f"[{listed(value)}]"
        record = f"{self.source_of(tuple.__new__)}({listed([type(value), tuple(value)])})"
        return record if tensors_in(value) else self.formulas.name(record)


active: ContextVar[Recording | None] = ContextVar("fp8kit_recording", default=None)


def step(function: Callable[..., object], *arguments: Any) -> None:
    """Work for PyTorch, such as a library's GEMM. It must write its results into its arguments."""
    if (recording := active.get()) is None:
        function(*arguments)
    else:
        recording.steps.append(Call(function, *arguments))


def planned(planner: Callable[..., _Plan], *arguments: Any) -> _Plan:
    """What a pure function plans. A recording then serves all sizes that get the same plan."""
    if (recording := active.get()) is None:
        return planner(*arguments)
    plan = planner(*mapped(hint, arguments))
    asked = f"{recording.source_of(planner)}(*{recording.source_of(arguments)})"
    recording.formulas.require(f"{asked} == {recording.constant(plan)}")
    return plan


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, (Call, QTensor)):
        value = value.arguments if isinstance(value, Call) else parts_of(value)
    if isinstance(value, (tuple, list)):
        for each in value:
            yield from leaves(each)
    else:
        yield value


def tensors_in(value: Any) -> list[Any]:
    return [each for each in leaves(value) if isinstance(each, Tensor)]


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """With each leaf changed. Unlike PyTorch's pytrees, it opens no type that others register."""
    if isinstance(value, QTensor):
        data, scale, layout = parts_of(value)
        return from_parts(change(data), change(scale), layout)
    if not isinstance(value, (tuple, list)):
        return change(value)
    items = [mapped(change, each) for each in value]
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
