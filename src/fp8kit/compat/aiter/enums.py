"""AITER's enumerations, with its numbers, which vLLM passes through its operators."""

from __future__ import annotations

from collections.abc import Sequence
from enum import Enum, IntEnum
from typing import TypeVar

_Member = TypeVar("_Member", bound=IntEnum)


class ActivationType(IntEnum):
    No = -1
    Silu = 0
    Gelu = 1
    Swiglu = 2
    Situv2 = 3


class QuantType(IntEnum):
    No = 0
    per_Tensor = 1
    per_Token = 2
    per_1x32 = 3
    per_1x128 = 4
    per_128x128 = 5
    per_256x128 = 6
    per_1024x128 = 7


class GateMode(str, Enum):
    SEPARATED = "separated"
    INTERLEAVE = "interleave"


def checked_member(name: str, given: object, supported: Sequence[_Member]) -> _Member:
    """AITER's own members serve too. The name tells them from another enumeration's."""
    for member in supported:
        if getattr(given, "name", None) == member.name:
            return member
    choices = ", ".join([f"{type(each).__name__}.{each.name}" for each in supported])
    raise ValueError(f"{name} must be one of {choices}; got {given!r}.")
