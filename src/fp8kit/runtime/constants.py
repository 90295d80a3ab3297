"""Records as a kernel's compile-time constants.

If any compile hook is set, Triton first writes a kernel's constants as JSON, which takes neither a
dataclass nor one of Triton's own types inside a tuple. It does take a string.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import is_dataclass
from typing import Any

_PLAIN = frozenset((int, bool, float, str, type(None)))


class _Record(str):
    """A record's `repr`, with the record's fields in the place of a string's methods."""

    _record: object

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_"):
            return super().__getattribute__(name)
        return getattr(self._record, name)


def describe_records(
    names: Sequence[str], arguments: Sequence[Any], options: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """A launch's arguments and options. Among the `names`, those of constants are in capitals."""
    by_place = [
        value if type(value) in _PLAIN or not name.isupper() else _described(value)
        for name, value in zip(names, arguments, strict=False)
    ]
    return by_place, {
        name: value if type(value) in _PLAIN else _described(value)
        for name, value in options.items()
    }


@functools.lru_cache(maxsize=4096, typed=True)
def _described(record: object) -> object:
    if not (is_dataclass(record) or isinstance(record, tuple)):  # such as NumPy's False
        return record
    described = _Record(repr(record))
    described._record = record
    return described
