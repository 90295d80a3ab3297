"""Choosing a model's layers: those that can be frozen, less those that `skip` names."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from torch.nn import Module

from fp8kit.models import layer_kinds, libraries
from fp8kit.models.libraries import DENOISER, LIBRARIES, OUTPUT, TEXT_ENCODER
from fp8kit.models.pipelines import models_of, outside_of
from fp8kit.nn.distributed.local_parts import is_distributed
from fp8kit.nn.frozen.module import FrozenModule

Model = TypeVar("Model", bound=Module)
ModelOrPipeline = TypeVar("ModelOrPipeline")
Named = dict[Module, list[str]]  # each with every name that it has in its model
SkipRule = Callable[[str, Module], bool]
Skip = str | Iterable[str] | SkipRule | None

OUTSIDE = "in a VAE, or another model that is no denoiser or text encoder"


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


class ReasonsToLeave:
    """`quantize_model` chooses by these reasons and the report gives them, so the two agree."""

    def __init__(self, model: Module, convert_head: bool = False) -> None:
        self.convert_head = convert_head
        self.heads = {head for each in models_of(model) for head in layer_kinds.find_heads(each)}
        self.kept = {
            layer: reason
            for library in LIBRARIES
            for layer, reason in library.kept_layers(model)
            if not (convert_head and reason == OUTPUT)
        }
        self.outside = outside_of(model, DENOISER, TEXT_ENCODER)
        self.routers = layer_kinds.find_routers(model)
        self.shared = layer_kinds.shared_parameters(model)
        self.adapters = libraries.adapter_parts(model)

    def of(self, module: Module) -> str | None:
        if module in self.outside and not isinstance(module, FrozenModule):
            return OUTSIDE
        return self._reason_in_layer(module) or self.kept.get(module)

    def left_by_default(self) -> list[Module]:
        """The layers that have no other reason than their place in the model."""
        return [layer for layer in self.kept if self._reason_in_layer(layer) is None]

    def _reason_in_layer(self, module: Module) -> str | None:
        if isinstance(module, FrozenModule):
            return "frozen already"
        if module in self.adapters:
            return "part of an adapter"
        if module in self.routers:
            return "a router"
        if module in self.heads and not self.convert_head:
            return "the output head"
        if reason := _reason_in_class(module):
            return reason
        weights = [getattr(module, name) for name in layer_kinds.product_weights(module)]
        if any(is_distributed(weight) for weight in weights):
            return "its weight is sharded"
        if module not in self.heads and any(id(weight) in self.shared for weight in weights):
            return "its weight is tied"
        return None


def _reason_in_class(module: Module) -> str | None:
    if layer_kinds.is_linear(module):
        if layer_kinds.is_plain_linear(module):
            return None
        return "it has a forward, state or computed weight of its own"
    if not layer_kinds.holds_experts(module):
        return "not a linear layer"
    if libraries.experts_interface(module) and not layer_kinds.has_own_forward(module):
        return None
    return "these experts do not run through transformers' experts interface"
