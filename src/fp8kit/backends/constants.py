"""Records as a kernel's compile-time constants.

If any compile hook is set, Triton first writes a kernel's constants as JSON, which takes neither a
dataclass nor one of Triton's own types inside a tuple. It does take a string.
"""

from __future__ import annotations

import functools
from typing import Any


class _Record(str):
    """A record's `repr`, with the record's fields in the place of a string's methods."""

    _record: object

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_"):
            return super().__getattribute__(name)
        return getattr(self._record, name)


def as_constant(value: object) -> object:
    return value if isinstance(value, (int, float, str, type(None))) else _described(value)


@functools.lru_cache(maxsize=4096, typed=True)
def _described(record: object) -> _Record:
    described = _Record(repr(record))
    described._record = record
    return described
