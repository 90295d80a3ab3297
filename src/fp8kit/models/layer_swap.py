"""Putting an FP8 layer in a float one's place or back, as a new object or with a new class."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from itertools import product
from typing import Any

from torch.nn import Module, TransformerEncoder, TransformerEncoderLayer

from fp8kit.models.libraries import LIBRARIES, has_device_hook
from fp8kit.models.pipelines import models_of
from fp8kit.nn import Linear


def replace_layer(model: Module, names: Sequence[str], old: Module, new: Module) -> None:
    """`new` takes over the names, the hooks and the mode of `old`."""
    new.train(old.training)
    for name, hooks in vars(old).items():
        if name.startswith(("_forward_", "_backward_", "_is_full_backward_")):
            setattr(new, name, hooks)
    if isinstance(new, Linear):
        vars(new)["replaced_class"] = _outside_class(old)
    paths = [name.rpartition(".") for name in names if name]
    parents = [(model.get_submodule(parent), own_name) for parent, _, own_name in paths]
    for parent, own_name in parents:
        setattr(parent, own_name, new)
    for library in LIBRARIES:
        library.after_replacing(old, new, parents)
    if "" in names:  # the model is itself one layer
        model.__class__, model.__dict__ = type(new), new.__dict__


def change_class(module: Module, kind: type) -> None:
    module.__class__ = kind
    for library in LIBRARIES:
        library.after_changing_class(module)


@cache
def combined_class(fp8_class: type, float_class: type, prefix: str) -> type:
    """A class that is both, so that a subclass's own methods and FSDP's survive."""
    if issubclass(fp8_class, float_class):
        return fp8_class
    if issubclass(float_class, fp8_class):
        return float_class

    def reduce(self: Module, _protocol: int) -> tuple[Any, ...]:
        # Pickle cannot import it.
        return _blank, (fp8_class, float_class, prefix), self.__getstate__()

    members = {"float_class": float_class, "__reduce_ex__": reduce, "__module__": __name__}
    return type(f"{prefix}{float_class.__name__}", (fp8_class, float_class), members)


def float_class_of(module: Module) -> type:
    """The class that it had before it was given a combined one."""
    kind: type = vars(type(module)).get("float_class", type(module))
    return kind


def _blank(fp8_class: type, float_class: type, prefix: str) -> object:
    return object.__new__(combined_class(fp8_class, float_class, prefix))


def close_fast_paths(model: Module, layers: Iterable[Module]) -> None:
    """In evaluation, PyTorch's encoder hands its layers' weights to a fused kernel of its own."""
    converted = set(layers)
    for module in model.modules():
        is_encoder = isinstance(module, (TransformerEncoder, TransformerEncoderLayer))
        if not is_encoder or converted.isdisjoint(module.modules()):
            continue
        if isinstance(module, TransformerEncoder):
            module.use_nested_tensor = False
        elif isinstance(module, TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0  # only that path reads it


def check_replaceable(model: Module, layers: Mapping[Module, Sequence[str]], action: str) -> None:
    """`layers` are about to be replaced, by an `action` such as "Convert"."""
    for layer, names in layers.items():
        check_holds_weights(names[0], layer, action)
    affected = [each for each in models_of(model) if not layers.keys().isdisjoint(each.modules())]
    for library, each in product(LIBRARIES, affected):
        library.check_replaceable(each, action)


def check_holds_weights(name: str, module: Module, action: str) -> None:
    for key, parameter in module.named_parameters(recurse=False):
        if parameter.is_meta and has_device_hook(module):
            raise ValueError(
                f"model must hold its weights, but {name or 'model'}.{key} is offloaded. "
                f"{action} the model before dispatching it."
            )


def _outside_class(layer: Module) -> type:
    """A layer that trains in FP8 has a class of ours before its own."""
    return next(kind for kind in type(layer).__mro__ if not kind.__module__.startswith("fp8kit."))
