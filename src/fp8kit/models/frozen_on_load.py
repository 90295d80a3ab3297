"""Layers that `quantize_model` leaves by default, and that a state dict has in FP8.

With `strict=False` their codes would be passed over, and the model would run on whatever weights
those layers had. So they are frozen first.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch.nn import Module

from fp8kit.models import libraries
from fp8kit.models.layer_selection import select_modules
from fp8kit.models.layer_swap import check_replaceable, replace_layer
from fp8kit.nn import Linear
from fp8kit.nn.frozen.state import keys_of
from fp8kit.recipes import Recipe

_SETTINGS, _HAS_HOOK = "fp8_if_stored", "fp8_freezes_on_load"


def allow(
    model: Module, layers: Iterable[Module], recipe: Recipe, dtype: torch.dtype | None
) -> None:
    """`recipe` is for a state dict that does not say its own."""
    for layer in set(layers).intersection(model.modules()):
        vars(layer)[_SETTINGS] = recipe, dtype
    if is_allowed(model) and _HAS_HOOK not in vars(model):
        vars(model)[_HAS_HOOK] = True
        model.register_load_state_dict_pre_hook(freeze_stored)


def is_allowed(model: Module) -> bool:
    return any(_SETTINGS in vars(module) for module in model.modules())


def freeze_stored(model: Module, keys: Collection[str], prefix: str = "", *_: Any) -> None:
    def is_stored_in_floats(name: str, _: Module) -> bool:
        return keys_of("weight", f"{prefix}{name}.").data not in keys

    chosen = select_modules(model, lambda each: _SETTINGS in vars(each), is_stored_in_floats)
    check_replaceable(model, chosen, "Load")
    layer: Any
    for layer, names in chosen.items():
        recipe, dtype = vars(layer)[_SETTINGS]
        frozen = Linear.from_weight(layer.weight.data, recipe=recipe, dtype=dtype)
        frozen.bias = layer.bias
        replace_layer(model, names, layer, frozen)
    if chosen:
        libraries.guard(model)
