"""Repeats a recorded call on other tensors of the same layout, without its checks and plans."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

Launch = Callable[[list[int], int], None]  # takes the address of each buffer, and the stream

# What Inductor's own code allocates with: a third of the time of `torch.empty`.
_allocate = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]
# Scratch needs no tensor around it. Builds without a GPU lack these two.
_reserve: Any = getattr(torch._C, "_cuda_cudaCachingAllocator_raw_alloc", None)
_release: Any = getattr(torch._C, "_cuda_cudaCachingAllocator_raw_delete", None)
_STREAM = object()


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
    hooks: Any  # Triton's `knobs.runtime`

    def is_watched(self) -> bool:
        """Whether a profiler has hooked Triton's launches, which a replay would hide from it."""
        before, after = self.hooks.launch_enter_hook, self.hooks.launch_exit_hook
        # Each is a chain of functions, unless a program has put one function or None in its place.
        return bool(getattr(before, "calls", before) or getattr(after, "calls", after))

    def run(self, input_addresses: list[int], stream: int) -> Tensor:
        """On the current device."""
        layout, zero_bytes, scratch_bytes, launches, _ = self
        result: Tensor = _allocate(*layout)
        addresses, held = [*input_addresses, result.data_ptr()], []
        for size in zero_bytes:
            held.append(zeros := _allocate((size,), (1,), torch.uint8).zero_())
            addresses.append(zeros.data_ptr())
        if scratch_bytes:
            addresses.append(scratch := _reserve(scratch_bytes, stream))
        try:
            for launch in launches:
                launch(addresses, stream)
        finally:
            if scratch_bytes:
                _release(scratch)
        return result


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
        if value is _STREAM:
            return "stream"
        if isinstance(value, Tensor):
            return "addresses[{}] + {}".format(*place_of(value)).removesuffix(" + 0")
        if not _holds_tensor(value):
            return named(value)
        if isinstance(value, tuple):
            return f"({', '.join(map(expression, value))},)"
        fields = {name: each for name, each in vars(value).items() if name != "base"}
        return f"{named(functools.partial(_descriptor, fields))}({expression(value.base)})"

    no_hooks = None, None, None
    sizes, rest = (*grid, 1, 1)[:3], (kernel.function, kernel.packed_metadata, *no_hooks)
    function, values = _innermost_call(kernel.run, (*sizes, _STREAM, *rest, *arguments))
    source = f"lambda addresses, stream: {named(function)}({', '.join(map(expression, values))})"
    launch: Launch = eval(source, constants)
    return launch


def _innermost_call(run: Any, arguments: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
    """The native call that Triton's launcher would make, unless it allocates scratch first."""
    scratch = [getattr(run, f"{kind}_scratch_size", 0) for kind in ("global", "profile")]
    if not hasattr(run, "launch") or any(scratch):
        return run, arguments
    seen: list[Any] = []
    listener = copy.copy(run)
    listener.launch = lambda *passed: seen.extend(passed)
    listener(*arguments)
    return run.launch, seen


def _descriptor(fields: dict[str, Any], address: int) -> SimpleNamespace:
    """For TMA. Of its tensor, Triton's launcher asks only the address."""
    return SimpleNamespace(base=SimpleNamespace(data_ptr=lambda: address), **fields)


def _holds_tensor(value: object) -> bool:
    if isinstance(value, tuple):
        return any(map(_holds_tensor, value))
    return isinstance(value, Tensor) or isinstance(getattr(value, "base", None), Tensor)
