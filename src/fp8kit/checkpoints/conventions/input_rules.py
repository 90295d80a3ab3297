"""How inputs are scaled, where a convention cannot say it. Only fp8kit reads these settings."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from fp8kit.checkpoints.conventions.settings import Settings
from fp8kit.checkpoints.scheme import LayerScheme

# In `quantization_config`, by the name of a group of layers.
KEY = "fp8kit_inputs"
_FIELDS = ("input_block", "pow2", "amax_limit")


def describe(actual: LayerScheme, implied: LayerScheme) -> dict[str, Any]:
    """The fields of the recipe that the convention's own keys would get wrong."""
    values = {name: getattr(actual.recipe, name) for name in _FIELDS}
    return {name: each for name, each in values.items() if each != getattr(implied.recipe, name)}


def read(settings: Settings, group: str, implied: LayerScheme) -> LayerScheme:
    rules = settings.section(KEY).section(group)
    changes: dict[str, Any] = {name: rules.get(name) for name in rules.names()}
    if isinstance(changes.get("input_block"), list):
        changes["input_block"] = rules.block("input_block")
    if "pow2" in changes:
        changes["pow2"] = rules.choice("pow2", [False, True])
    try:
        return replace(implied, recipe=replace(implied.recipe, **changes))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{rules.path} is not a valid part of a recipe: {error}") from None
