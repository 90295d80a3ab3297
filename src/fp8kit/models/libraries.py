"""What the converters know of outside libraries: one record each, which `integrations/` adds."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from fp8kit.models.stack_layout import StackLayout
from fp8kit.nn.frozen.module import FrozenModule
from fp8kit.recipes import Recipe
from fp8kit.tensor import QTensor


class Experts(NamedTuple):
    """How to convert a library's modules that keep their experts' float weights in stacks."""

    can_convert: Callable[[Module], bool]
    weight_names: Callable[[Module], tuple[str, ...]]
    is_transposed: Callable[[Any], bool]  # its weights are [E, K, N]
    layout: Callable[[Module, str, Recipe], StackLayout]  # for the weight of this name
    # From the module and the arguments of its `forward`: a weight's name, an expert and its rows.
    product_inputs: Callable[..., Iterable[tuple[str, int, Tensor]]]
    # It takes the codes, the recipe and any static input scale of each weight, by name.
    freeze: Callable[
        [Module, Mapping[str, QTensor], dict[str, Recipe], Mapping[str, Tensor]], FrozenModule
    ]
    train: Callable[[Module, Recipe, torch.dtype | None], None]


DENOISER, TEXT_ENCODER = "denoiser", "text encoder"
OUTPUT = "part of the output projection"  # a reason that `convert_head` overrides


class Component(NamedTuple):
    """One of a pipeline's models."""

    model: Module
    kind: str  # DENOISER, TEXT_ENCODER or any other


def _nothing(*_: object) -> tuple[()]:
    return ()


def _never(*_: object) -> bool:
    return False


@dataclass(frozen=True)
class Library:
    """A record gives only what applies to its library, and never imports that to answer."""

    # Linear layers with a `forward` of their own, named as by `class_name`.
    linear_classes: tuple[str, ...] = ()
    transposed_classes: tuple[str, ...] = ()  # those made by `kind(N, K)` with a weight of [K, N]
    experts: tuple[Experts, ...] = ()
    heads: Callable[[Module], Iterable[Module]] = _nothing
    # Other linear layers that stay in floats by default, each with the reason.
    kept_layers: Callable[[Module], Iterable[tuple[Module, str]]] = _nothing
    # The models of one of its pipelines, by name. Any other object has none.
    components: Callable[[object], Mapping[str, Component]] = lambda _: {}
    # Raises if it has set the model up in a way that new layers would break. It takes a verb.
    check_replaceable: Callable[[Module, str], object] = _nothing
    # Whether a parent multiplies by the weight of its child of this name, and never calls it.
    bypasses: Callable[[Module, str], bool] = _never

    # A model's attention layers, each with the reason if it cannot be converted.
    attention_layers: Callable[[Module], Iterable[tuple[Module, str | None]]] = _nothing
    # Makes these layers offer their calls to `fp8_attention`.
    route_attention: Callable[[list[Module]], object] = _nothing

    is_adapter: Callable[[Module], bool] = _never
    adapter_parts: Callable[[Module], Iterable[Module]] = _nothing
    # Whether it wraps this module's `forward`, to bring inputs and weights to their device.
    has_device_hook: Callable[[Module], bool] = _never
    is_from_fp8_checkpoint: Callable[[Module], bool] = _never

    # The old layer, the new one, and each parent with its name for the layer.
    after_replacing: Callable[[Module, Module, list[tuple[Module, str]]], object] = _nothing
    after_changing_class: Callable[[Module], object] = _nothing
    # For modules of this model that call their experts in another way once those are converted.
    adapt_callers: Callable[[Module], object] = _nothing
    # Keeps the library from misreading a model whose layers were just frozen or dequantised.
    guard: Callable[[Module], object] = _nothing

    # A mark that a model's weights lie next to FP8 codes, which lasts through saving and loading.
    mark_dequantized: Callable[[Module], object] = _nothing
    unmark_dequantized: Callable[[Module], object] = _nothing
    was_dequantized: Callable[[Module], bool] = _never


LIBRARIES: list[Library] = []


def class_name(kind: type) -> str:
    """Such as "transformers.Conv1D", wherever in its package the class is defined."""
    return f"{kind.__module__.partition('.')[0]}.{kind.__name__}"


def is_instance(value: object, name: str) -> bool:
    return is_subclass(type(value), name)


def is_subclass(kind: object, name: str) -> bool:
    return isinstance(kind, type) and any(class_name(base) == name for base in kind.__mro__)


def experts_interface(module: Module) -> Experts | None:
    """That of the library which can convert these float experts, if they are such."""
    found = (experts for each in LIBRARIES for experts in each.experts)
    return next((experts for experts in found if experts.can_convert(module)), None)


def adapter_parts(model: Module) -> set[Module]:
    return {part for each in LIBRARIES for part in each.adapter_parts(model)}


def has_device_hook(module: Module) -> bool:
    return any(each.has_device_hook(module) for each in LIBRARIES)


def adapt_callers(model: Module) -> None:
    for each in LIBRARIES:
        each.adapt_callers(model)


def guard(model: Module) -> None:
    adapt_callers(model)
    for each in LIBRARIES:
        each.guard(model)


def mark_dequantized(model: Module) -> None:
    for each in LIBRARIES:
        each.mark_dequantized(model)
