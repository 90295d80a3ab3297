"""Which of a model's layers get converted."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch.nn import Module, Parameter

from fp8kit.integrations.transformers_models import is_linear_in_disguise, output_heads

Skip = str | Iterable[str] | Callable[[str, Module], bool] | None

_HEAD_NAMES = ("head", "classifier", "score", "qa_outputs", "embed_out", "logits_proj")


def select_layers(model: Module, skip: Skip, convert_head: bool) -> dict[Module, list[str]]:
    """Each layer to convert, with every name that it has in `model`."""
    named = list(model.named_modules(remove_duplicate=False))
    is_skipped = _skip_rule(skip, [name for name, _ in named])
    heads, routers = _heads(model), _routers(model)
    owners = Counter(
        id(parameter) for module in model.modules() for parameter in module.parameters(False)
    )
    layers: dict[Module, list[str]] = {}
    for name, module in named:
        if _is_plain_linear(module) and module not in routers:
            layers.setdefault(module, []).append(name)
    return {
        layer: names
        for layer, names in layers.items()
        if (convert_head if layer in heads else owners[id(layer.weight)] == 1)
        and not any(is_skipped(name, layer) for name in names)
    }


def _is_plain_linear(module: Module) -> bool:
    """A layer with its own `forward`, more state or a computed weight does more than ours."""
    if type(module).forward is not torch.nn.Linear.forward and not is_linear_in_disguise(module):
        return False
    if "forward" in vars(module) and not hasattr(module, "_hf_hook"):
        return False
    if module._modules or module._buffers or module._parameters.keys() - {"weight", "bias"}:
        return False
    return type(module._parameters.get("weight")) is Parameter


def _heads(model: Module) -> set[Module]:
    roots = output_heads(model)
    roots += [
        child
        for name, child in model.named_children()
        if name in _HEAD_NAMES or name.endswith("_head")
    ]
    return {module for root in roots for module in root.modules()}


def _routers(model: Module) -> set[Module]:
    """A mixture of experts' routers are tiny, and a small error there picks another expert."""
    return {
        module
        for parent in model.modules()
        for name, child in parent.named_children()
        if name == "router" or (name == "gate" and hasattr(parent, "experts"))
        for module in child.modules()
    }


def _skip_rule(skip: Skip, names: list[str]) -> Callable[[str, Module], bool]:
    if callable(skip) and not isinstance(skip, (type, Module)):
        return skip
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
        if not any(_matches(name, pattern) for name in names):
            warnings.warn(f"skip pattern {pattern!r} matches no module.", stacklevel=4)
    return lambda name, _: any(_matches(name, pattern) for pattern in patterns)


def _matches(name: str, pattern: str) -> bool:
    """Whole parts of the dotted name, so "mlp" takes all below an `mlp` and "1" is not "11"."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")
