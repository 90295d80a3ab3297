"""Records a function, and writes what it did as Python, with no checks or plans left in it.

    def bind(sizes):        # None unless the recording serves these shapes and strides
        ...formulas and conditions...
        def run(tensors, addresses, stream):
            ...allocations and launches...
        return run

Each buffer is allocated just before the first step that uses it, and freed after the last.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from fp8kit.blocks import ceil_div
from fp8kit.runtime.cards import Card
from fp8kit.runtime.launches import Launch
from fp8kit.runtime.placeholders import Buffer, Placeholder, placeholder
from fp8kit.runtime.recording import Recording, active, mapped, tensors_in
from fp8kit.runtime.symbols import Symbol, Unreplayable

Run = Callable[[Sequence[Tensor], Sequence[int], int], Any]
Bind = Callable[[Sequence[Sequence[int]]], Run | bool | None]  # False: they cannot be replayed

_MOST_POOLED_BYTES = 1 << 20  # smaller scratch shares one allocation
_ALIGNMENT = 512  # bytes, as PyTorch's allocator has it


def record(function: Callable[..., Any], arguments: Any, options: Any, card: Card) -> Bind:
    recording = Recording()
    inputs: list[Any] = []

    def stand_in(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        name = f"t{len(inputs)}_"
        shape, strides = (
            [Symbol(recording.formulas, f"{name}{kind}{i}", n, True) for i, n in enumerate(sizes)]
            for kind, sizes in (("size", value.shape), ("stride", value.stride()))
        )
        buffer = Buffer(len(inputs), value.data_ptr() % 16)
        whole = placeholder(buffer, shape, strides, value.dtype, value.device)
        inputs.append((shape, strides))
        buffer.whole = whole.tensor(requires_grad=value.requires_grad)
        return buffer.whole

    arguments, values = mapped(stand_in, (arguments, [*options.values()]))
    unpacking = f"{[each for pair in inputs for each in pair]} = sizes"
    body, token = None, active.set(recording)
    try:
        result = function(*arguments, **dict(zip(options, values, strict=True)))
        body = _Writer(recording, result).body(len(inputs))
    except Unreplayable:
        pass
    except (TypeError, ValueError):  # at these sizes; a check raises it again in the direct call
        mapped(int, inputs)
    finally:
        active.reset(token)
    lines = [unpacking, *recording.formulas.fixed, *recording.formulas.statements]
    if body is None:
        lines.append("return False")
    else:
        lines += ["def run(tensors, addresses, stream):", *_indented(body), "return run"]
    names = {
        name: getattr(card, name) for name in ("allocate", "reinterpret", "reserve", "release")
    }
    exec("\n".join(["def bind(sizes):", *_indented(lines)]), names := names | recording.constants)
    bind: Bind = names["bind"]
    return bind


def _indented(lines: Sequence[str]) -> list[str]:
    return [f" {line}" for line in lines]


class _Writer:
    def __init__(self, recording: Recording, result: Any) -> None:
        self.source, self.steps, self.result = recording.source_of, recording.steps, result
        self.names: dict[Buffer, str] = {}  # of its tensor, and with "_at" of its address
        self.bases: dict[Buffer, Any] = {}  # how it is allocated, if it is needed as a tensor
        self.last_use: dict[Buffer, int] = {}
        # The result first, so that it is allocated as it is returned and is no view.
        for index, step in [(len(self.steps), result), *enumerate(self.steps)]:
            for view in tensors_in(step):
                if not issubclass(type(view), Placeholder):
                    raise Unreplayable("a tensor that is no argument")
                buffer = view.buffer
                self.last_use[buffer] = max(index, self.last_use.get(buffer, 0))
                name = (
                    f"t{buffer.argument}" if buffer.argument is not None else f"b{len(self.names)}"
                )
                self.names.setdefault(buffer, name)
                if not isinstance(step, Launch) and buffer not in self.bases:
                    is_all = buffer.argument is None and view.span() == buffer.whole.span()
                    self.bases[buffer] = view if is_all else buffer.whole

    def body(self, input_count: int) -> list[str]:
        lines = ["".join(f"t{i}_at, " for i in range(input_count)) + "= addresses"]
        pool_bytes: Any = 0
        pooled, waiting = [], {}
        for buffer, name in self.names.items():
            if buffer.argument is not None:
                lines += [f"{name} = tensors[{buffer.argument}]"] * (buffer in self.bases)
            elif buffer not in self.bases and buffer.whole.span() <= _MOST_POOLED_BYTES:
                pooled.append(f"{name}_at = scratch_at + {pool_bytes!r}")
                pool_bytes += ceil_div(buffer.whole.span(), _ALIGNMENT) * _ALIGNMENT
            else:
                waiting[buffer] = name
        work = [*pooled, *self._work(waiting)]
        if not pool_bytes:
            return [*lines, "scratch_at = 0", *work]
        lines.append(f"scratch_at = reserve({pool_bytes!r}, stream)")
        return [*lines, "try:", *_indented(work), "finally: release(scratch_at)"]

    def _work(self, waiting: dict[Buffer, str]) -> list[str]:
        lines, held = [], {}
        for index, step in enumerate([*self.steps, self.result]):
            for buffer in dict.fromkeys(view.buffer for view in tensors_in(step)):
                if buffer in waiting:
                    name = held[buffer] = waiting.pop(buffer)
                    base = self.bases.get(buffer, buffer.whole)
                    layout = ", ".join(map(self.source, (base.shape, base.strides, base.dtype)))
                    lines.append(f"{name} = allocate({layout})")
                    lines.append(f"{name}_at = {name}.data_ptr()")
            if index == len(self.steps):
                return [*lines, f"return {self.source(step, self._tensor)}"]
            lines.append(self.source(step, self._address if type(step) is Launch else self._tensor))
            lines += [f"del {name}" for each, name in held.items() if self.last_use[each] == index]
        raise AssertionError

    def _address(self, view: Any) -> str:
        return f"{self.names[view.buffer]}_at + {view.offset!r}".removesuffix(" + 0")

    def _tensor(self, view: Any) -> str:
        base, text = self.bases[view.buffer], self.names[view.buffer]
        if view.element_size() != base.element_size():
            raise Unreplayable("a view with another size of element")
        text += ".detach()" * (base.requires_grad and not view.requires_grad)
        text += f".view({self.source(view.dtype)})" * (view.dtype != base.dtype)
        if not view.offset and view.axes() == base.axes():
            return str(text)
        axes, start = ", ".join(map(self.source, view.axes())), view.storage_offset()
        if view.buffer.argument is not None and self.last_use[view.buffer] == len(self.steps):
            # Autograd must see later writes to an argument that is kept.
            return f"{text}.as_strided({axes}, {text}.storage_offset() + {start!r})"
        return f"reinterpret({text}, {axes}, {start!r})"
