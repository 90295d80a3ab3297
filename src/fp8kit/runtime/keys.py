"""A call's key: all that a recording can learn of its arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fp8kit.recipes import Recipe, TrainingRules
from fp8kit.runtime.custom_ops import types_in
from fp8kit.tensor import QTensor

PLAIN_TYPES = (Tensor, torch.nn.Parameter)

# From a call's modes and arguments to its key, its tensors and their addresses. The key ends in
# the shape and the strides of each tensor.
Reader = Callable[..., tuple[tuple[Any, ...], tuple[Tensor, ...], tuple[int, ...]]]


@functools.lru_cache(maxsize=1024)
def reader_of(*kinds: type) -> Reader:
    """For arguments of these types. It is written out, since a loop would take twice as long."""
    if any(_may_hold_tensors(kind) for kind in kinds):
        return _read_nested
    names = [f"v{place}" for place in range(len(kinds))]
    traits, tensors, checks = ["reader", "mode"], [], ""
    for name, kind in zip(names, kinds, strict=True):
        if kind in PLAIN_TYPES:
            tensors.append(name)
        elif kind is QTensor:
            tensors += f"{name}.data", f"{name}.scale"
            traits += f"{name}.block", f"{name}._unpadded_shape"
            checks += f"type({name}.data) in plain and type({name}.scale) in plain or refuse(); "
        elif issubclass(kind, (Tensor, QTensor)):
            return _refuse
        elif kind in (Recipe, TrainingRules):  # whose own hash is slow
            traits.append(f"*{name}.__dict__.values()")
        elif kind is not type(None):
            traits.append(name)

    def for_each(pattern: str) -> str:
        return "".join(pattern.format(place, name) for place, name in enumerate(tensors))

    source = (
        f"def reader(mode, {', '.join(names)}):\n {checks}"
        + for_each("t{0} = {1}; a{0} = t{0}.data_ptr(); ")
        + f"return ({', '.join(traits)}, "
        + for_each("t{0}.dtype, t{0}.get_device(), a{0} & 15, t{0}.requires_grad, t{0}.is_neg(), ")
        + for_each("t{0}.shape, t{0}.stride(), ")
        + f"), ({for_each('t{0}, ')}), ({for_each('a{0}, ')})"
    )
    scope: dict[str, Any] = {"plain": PLAIN_TYPES, "refuse": _refuse}
    exec(source, scope)
    reader: Reader = scope["reader"]
    return reader


@functools.cache
def _may_hold_tensors(kind: Any) -> bool:
    """A record whose fields name none is a setting, and goes into the key whole."""
    if hasattr(kind, "_fields"):
        return any(each in (Tensor, QTensor) for each in types_in(kind))
    return issubclass(kind, (tuple, list))


def _read_nested(mode: Any, *values: Any) -> Any:
    flat: list[Any] = []
    shapes: list[Any] = []
    _flatten(values, flat, shapes)
    return reader_of(*map(type, flat))((mode, *shapes), *flat)


def _flatten(values: Any, flat: list[Any], shapes: list[Any]) -> None:
    for value in values:
        kind: Any = type(value)
        if _may_hold_tensors(kind):
            shapes += kind, len(flat), len(value)
            _flatten(value, flat, shapes)
        else:
            flat.append(value)


def _refuse(*_: Any) -> Any:
    raise TypeError("a subclass has no key, nor has a placeholder")
