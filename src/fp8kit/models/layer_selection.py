"""Choosing a model's layers, less those that `skip` names."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from torch.nn import Module

Model = TypeVar("Model", bound=Module)
Named = dict[Module, list[str]]  # each with every name that it has in its model
SkipRule = Callable[[str, Module], bool]
Skip = str | Iterable[str] | SkipRule | None


def check_model(model: object) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}.")


def select_modules(
    model: Module, is_wanted: Callable[[Module], bool], is_skipped: SkipRule
) -> Named:
    """Each wanted module with all of its names, unless one of them is skipped."""
    wanted: Named = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if is_wanted(module):
            wanted.setdefault(module, []).append(name)
    return {
        module: names
        for module, names in wanted.items()
        if not any(is_skipped(name, module) for name in names)
    }


def skip_rule(skip: Skip, model: Module) -> SkipRule:
    if callable(skip) and not isinstance(skip, (type, Module)):
        return skip
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    patterns: list[Any] = []
    if skip is not None:
        patterns = (
            list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
        )
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(
                "skip must be names or patterns, or a function of (name, module); "
                f"got {pattern!r:.80}."
            )
        if not any(matches_pattern(name, pattern) for name in names):
            warnings.warn(f"skip pattern {pattern!r} matches no module.", stacklevel=3)
    return lambda name, _: any(matches_pattern(name, pattern) for pattern in patterns)


def without_numbers(name: str) -> str:
    """The pattern for a name and its like in every other layer, such as "layers.*.mlp"."""
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name)


def matches_pattern(name: str, pattern: str) -> bool:
    """Whole parts of the dotted name, so "mlp" takes all below an `mlp` and "1" is not "11"."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")
