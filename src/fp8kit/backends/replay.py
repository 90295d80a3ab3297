"""Repeats a recorded call on other tensors of the same layout, without its checks and plans."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

Launch = Callable[[list[int], int], None]  # takes the address of each buffer, and the stream

# What Inductor's own code allocates with: a third of the time of `torch.empty`.
_allocate = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


class Place(NamedTuple):
    """Where a kernel's tensor lies: in which of a call's buffers, and how many bytes in."""

    buffer: int
    offset: int


class Replay(NamedTuple):
    """Its buffers are the inputs, the result, those of zeros, and one for all other scratch."""

    result: tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # shape, strides, type
    zero_bytes: Sequence[int]
    scratch_bytes: int
    launches: Sequence[Launch]

    def run(self, input_addresses: list[int], stream: int) -> Tensor:
        """On the current device."""
        buffers: list[Tensor] = [_allocate(*self.result)]
        for size in self.zero_bytes:
            buffers.append(_allocate((size,), (1,), torch.uint8).zero_())
        if self.scratch_bytes:
            buffers.append(_allocate((self.scratch_bytes,), (1,), torch.uint8))
        addresses = [*input_addresses, *map(Tensor.data_ptr, buffers)]
        for launch in self.launches:
            launch(addresses, stream)
        return buffers[0]


def prepare_launch(
    kernel: Any, grid: Sequence[int], arguments: Sequence[Any], place_of: Callable[[Tensor], Place]
) -> Launch:
    """One call of the launcher of Triton's compiled `kernel`, which holds on to no tensor.

    It is written out as an expression, since to walk the arguments would take as long again.
    """
    constants: dict[str, Any] = {}

    def named(value: Any) -> str:
        constants[name := f"constant_{len(constants)}"] = value
        return name

    def expression(value: Any) -> str:
        if isinstance(value, Tensor):
            return "addresses[{}] + {}".format(*place_of(value))
        if not _holds_tensor(value):
            return named(value)
        if isinstance(value, tuple):
            return f"({', '.join(map(expression, value))},)"
        fields = {name: each for name, each in vars(value).items() if name != "base"}
        return f"{named(functools.partial(_descriptor, fields))}({expression(value.base)})"

    sizes = ", ".join(map(named, (*grid, 1, 1)[:3]))
    no_hooks = None, None, None
    rest = ", ".join(
        map(expression, (kernel.function, kernel.packed_metadata, *no_hooks, *arguments))
    )
    source = f"lambda addresses, stream: {named(kernel.run)}({sizes}, stream, {rest})"
    launch: Launch = eval(source, constants)
    return launch


def _descriptor(fields: dict[str, Any], address: int) -> SimpleNamespace:
    """For TMA. Of its tensor, Triton's launcher asks only the address."""
    return SimpleNamespace(base=SimpleNamespace(data_ptr=lambda: address), **fields)


def _holds_tensor(value: object) -> bool:
    if isinstance(value, tuple):
        return any(map(_holds_tensor, value))
    return isinstance(value, Tensor) or isinstance(getattr(value, "base", None), Tensor)
