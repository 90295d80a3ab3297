"""Checked access to the keys of a config, which may hold anything."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn, TypeVar

from fp8kit.blocks import Block, checked_block

Matcher = Callable[[str], bool]
_Value = TypeVar("_Value")


class Settings:
    """One JSON object. Errors give a key's whole path, and null is the same as absent."""

    def __init__(self, values: object, path: str) -> None:
        if not isinstance(values, Mapping):
            raise ValueError(f"{path} must be an object; got {values!r:.80}.")
        self._values, self.path = values, path

    def __contains__(self, key: str) -> bool:
        return self._values.get(key) is not None

    def get(self, key: str, default: Any = None) -> Any:
        return self._values[key] if key in self else default

    def names(self) -> list[str]:
        return list(self._values)

    def section(self, key: str) -> Settings:
        return Settings(self.get(key, {}), f"{self.path}.{key}")

    def choice(self, key: str, choices: Iterable[_Value], default: _Value | None = None) -> _Value:
        value, allowed = self.get(key, default), list(choices)
        for choice in allowed:
            if value == choice or (isinstance(value, str) and value.lower() == str(choice).lower()):
                return choice
        self.refuse(key, f"fp8kit reads {', '.join(map(repr, allowed))}")

    def require_empty(self, *keys: str) -> None:
        """These would change the model's result, so passing over them is not an option."""
        for key in keys:
            if self.get(key):
                self.refuse(key, "fp8kit reads only checkpoints without it")

    def refuse(self, key: str, remedy: str) -> NoReturn:
        raise ValueError(
            f"Unsupported scheme: {self.path}.{key} is {self.get(key)!r:.120}; {remedy}."
        )

    def block(self, key: str) -> Block:
        value = self.get(key)
        if isinstance(value, str) and re.fullmatch(r"\d+x\d+", value):
            value = [int(part) for part in value.split("x")]
        if not isinstance(value, (list, tuple)):
            self.refuse(key, "it must be a pair such as [128, 128]")
        return checked_block(tuple(value), f"{self.path}.{key}")

    def group(self, key: str) -> Block:
        """A block of one row, given by its length."""
        return checked_block((1, self.get(key)), f"(1, {self.path}.{key})")

    def strings(self, key: str) -> list[str]:
        value = self.get(key, [])
        if not isinstance(value, (list, tuple)) or not all(isinstance(each, str) for each in value):
            raise ValueError(f"{self.path}.{key} must be a list of names; got {value!r:.80}.")
        return list(value)

    def matcher(self, *keys: str, as_regex: Callable[[str], str | None]) -> Matcher:
        """Whether a name is in these lists, as it stands or by the regex that an entry means."""
        names, patterns = set(), []
        for key in keys:
            for entry in self.strings(key):
                names.add(entry)
                try:
                    if (regex := as_regex(entry)) is not None:
                        patterns.append(re.compile(regex))
                except re.error as error:
                    raise ValueError(
                        f"{self.path}.{key} holds {entry!r}, which is not a valid pattern: {error}."
                    ) from None
        return lambda name: name in names or any(pattern.match(name) for pattern in patterns)

    def loose_matcher(self, *keys: str) -> Matcher:
        """transformers' rule: an entry is a regex, or a name's first or last parts."""
        matches = self.matcher(*keys, as_regex=_transformers_regex)
        entries = {entry for key in keys for entry in self.strings(key)}

        def matches_loosely(name: str) -> bool:
            dots = [index for index, letter in enumerate(name) if letter == "."]
            starts = [*(name[:dot] for dot in dots), name]
            forms = [*starts, *(f"^{each}" for each in starts), *(name[dot + 1 :] for dot in dots)]
            return matches(name) or not entries.isdisjoint(forms)

        return matches_loosely


def marked_regex(entry: str) -> str | None:
    return entry.removeprefix("re:") if entry.startswith("re:") else None


def glob_regex(entry: str) -> str | None:
    return fnmatch.translate(entry) if re.search(r"[*?\[]", entry) else None


def _transformers_regex(entry: str) -> str | None:
    """It must end where a part of the name does. Plain names, often thousands, need none."""
    return None if re.fullmatch(r"\^?[\w.]*\w", entry) else rf"(?:{entry})(?:(?<=\.)|(?=\.|$))"
