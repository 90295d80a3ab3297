"""Putting a frozen linear layer in a float one's place, or the other way round."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch.nn import Module

from fp8kit.integrations.transformers import library
from fp8kit.nn import Linear


def replace_layer(model: Module, names: Iterable[str], old: Module, new: Module) -> None:
    """`new` takes over the names, the hooks and the mode of `old`."""
    new.train(old.training)
    for name, hooks in vars(old).items():
        if name.startswith(("_forward_", "_backward_", "_is_full_backward_")):
            setattr(new, name, hooks)
    library.carry_device_hook(old, new)
    if isinstance(new, Linear):
        new.was_conv1d = library.is_conv1d(old)
        vars(new)["replaced_class"] = _outside_class(old)
    for name in names:
        if not name:  # the model is itself one layer
            model.__class__, model.__dict__ = type(new), new.__dict__
            continue
        model.set_submodule(name, new)
        parent, _, own_name = name.rpartition(".")
        if own_name == "base_layer":
            _tell_adapter(model.get_submodule(parent), library.is_conv1d(new))


def check_holds_weights(name: str, module: Module, action: str) -> None:
    for key, parameter in module.named_parameters(recurse=False):
        if parameter.is_meta and hasattr(module, "_hf_hook"):
            raise ValueError(
                f"model must hold its weights, but {name or 'model'}.{key} is offloaded. "
                f"{action} the model before dispatching it."
            )


def _outside_class(layer: Module) -> type:
    """A layer that trains in FP8 has a class of ours before its own."""
    return next(kind for kind in type(layer).__mro__ if not kind.__module__.startswith("fp8kit."))


def _tell_adapter(wrapper: Module, is_transposed: bool) -> None:
    """PEFT notes once which way round the weight lies, and DoRA and merging go by that."""
    part: Any
    for part in wrapper.modules():
        if hasattr(part, "fan_in_fan_out"):
            part.fan_in_fan_out = is_transposed
