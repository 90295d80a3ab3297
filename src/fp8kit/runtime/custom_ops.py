"""An operator as PyTorch's dispatcher and compiler see it.

All have one schema: the tensors, the numbers, and words that say how those make up the arguments.
"""

from __future__ import annotations

import typing
from collections.abc import Callable, Iterator, Sequence
from numbers import Integral, Real
from typing import Any

import torch
from torch import Tensor

from fp8kit.tensor import QTensor, from_parts, parts_of

_RECORDS: dict[str, Callable[..., Any]] = {"QTensor": from_parts}
_CONSTANTS = {"None": None, "True": True, "False": False}


def define(
    name: str, hints: dict[str, Any], run: Callable[..., Any], allocate: Callable[..., Any]
) -> Callable[..., Any]:
    """A function that calls `fp8kit::name`. If its first argument is `out`, it writes to that.

    `run` and `allocate` take flat arguments, as `with_flat_arguments` gives them.
    """
    for kind in (each for hint in hints.values() for each in types_in(hint)):
        if hasattr(kind, "_fields") and _RECORDS.setdefault(kind.__name__, kind) is not kind:
            raise TypeError(f"Two records are named {kind.__name__}.")
    (returned,) = typing.get_args(hints["return"])
    written = len(typing.get_args(hints["out"]) or [0]) if "out" in hints else 0
    fields = getattr(returned, "_fields", None) or typing.get_args(returned)
    results = "Tensor" if returned is Tensor else f"({', '.join(['Tensor?'] * len(fields))})"
    schema = f"Tensor[] tensors, SymInt[] integers, float[] floats, str words) -> {results}"
    schema = "(" + "".join(f"Tensor(a{i}!) out{i}, " for i in range(written)) + schema

    def adapted(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*flat: Any) -> Any:
            tensors, integers, floats, words = flat[written:]
            result = function(words, *flat[:written], *tensors, *integers, *floats)
            return tuple(result) if fields else result

        return call

    torch.library.define(f"fp8kit::{name}", schema, tags=[torch.Tag.pt2_compliant_tag])
    torch.library.impl(f"fp8kit::{name}", "default", adapted(run))
    torch.library.register_fake(f"fp8kit::{name}", adapted(allocate))
    op, is_record = getattr(torch.ops.fp8kit, name).default, hasattr(returned, "_fields")

    def call(*arguments: Any) -> Any:
        tensors, *rest = pack(arguments)
        outs = tensors[:written]
        read = [each.detach() if each.requires_grad else each for each in tensors[written:]]
        if outs and not torch.compiler.is_compiling() and outs[0].is_neg():
            # The dispatcher would copy it back only for an op that returns it.
            op(plain := outs[0].resolve_neg(), *outs[1:], read, *rest)
            outs[0].copy_(plain)
            return None
        result = op(*outs, read, *rest)
        return returned(*result) if is_record else result

    return call


def with_flat_arguments(function: Callable[..., Any]) -> Callable[..., Any]:
    """A replay is found by these as they come, which spares the time to unpack them."""

    def call(words: str, *flat: Any) -> Any:
        tensors, integers = map(words.split().count, ("Tensor", "int"))
        numbers = flat[tensors:]
        return function(*unpack(flat[:tensors], numbers[:integers], numbers[integers:], words))

    return call


def pack(arguments: Sequence[Any]) -> tuple[list[Any], list[int], list[float], str]:
    tensors, integers, floats, words = lists = [], [], [], []  # type: ignore[var-annotated]
    _pack(tuple(arguments), *lists)
    return tensors, integers, floats, " ".join(words)


def _pack(value: Any, tensors: Any, integers: Any, floats: Any, words: list[str]) -> None:
    if isinstance(value, (tuple, list, QTensor)):
        items = parts_of(value) if isinstance(value, QTensor) else value
        words.append(f"{type(value).__name__}:{len(items)}")
        for item in items:
            _pack(item, tensors, integers, floats, words)
    elif value is None or isinstance(value, (bool, torch.dtype)):
        words.append(str(value))
    elif isinstance(value, str):
        words.append(f"str:{value}")
    elif isinstance(value, (int, torch.SymInt, Integral)):
        words.append("int")
        integers.append(value)
    elif isinstance(value, (float, torch.SymFloat, Real)):
        words.append("float")
        floats.append(value)
    else:  # or a graph's node for one
        words.append("Tensor")
        tensors.append(value)


def unpack(tensors: Any, integers: Any, floats: Any, words: str) -> Any:
    lists = {"Tensor": iter(tensors), "int": iter(integers), "float": iter(floats)}
    return _unpack(iter(words.split()), lists)


def _unpack(words: Iterator[str], lists: dict[str, Iterator[Any]]) -> Any:
    kind, _, detail = next(words).partition(":")
    if kind in lists:
        return next(lists[kind])
    if not detail:
        return _CONSTANTS[kind] if kind in _CONSTANTS else getattr(torch, kind[len("torch.") :])
    if kind == "str":
        return detail
    items = [_unpack(words, lists) for _ in range(int(detail))]
    return _RECORDS[kind](*items) if kind in _RECORDS else tuple(items)


def types_in(hint: Any) -> Iterator[Any]:
    """Itself, its arguments and its fields, at any depth."""
    yield hint
    is_record = hasattr(hint, "_fields")
    for each in typing.get_type_hints(hint).values() if is_record else typing.get_args(hint):
        yield from types_in(each)
