"""Which of a model's layers get converted."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch.nn import Module, Parameter

from fp8kit.integrations.transformers_models import has_plain_forward, is_mixer, output_heads
from fp8kit.nn.master_weight import MasterWeight

SkipRule = Callable[[str, Module], bool]
Skip = str | Iterable[str] | SkipRule | None

HEAD_NAMES = ("head", "classifier", "score", "qa_outputs", "embed_out", "logits_proj")


def check_model(model: object) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}.")


def select_layers(
    model: Module, is_skipped: SkipRule, convert_head: bool
) -> dict[Module, list[str]]:
    """Each layer to train in FP8, with every name that it has in `model`."""
    heads, routers = find_heads(model), find_routers(model)
    return {
        layer: names
        for layer, names in select_modules(model, is_plain_linear, is_skipped).items()
        if layer not in routers and (convert_head or layer not in heads)
    }


def select_modules(
    model: Module, is_wanted: Callable[[Module], bool], is_skipped: SkipRule
) -> dict[Module, list[str]]:
    """Each wanted module with all of its names, unless one of them is skipped."""
    wanted: dict[Module, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if is_wanted(module):
            wanted.setdefault(module, []).append(name)
    return {
        module: names
        for module, names in wanted.items()
        if not any(is_skipped(name, module) for name in names)
    }


def shared_parameters(model: Module) -> set[int]:
    """The `id` of each parameter that more than one module holds."""
    owners = Counter(
        id(parameter) for module in model.modules() for parameter in module.parameters(False)
    )
    return {key for key, count in owners.items() if count > 1}


def is_plain_linear(module: Module) -> bool:
    """A layer with its own `forward`, more state or a computed weight does more than ours."""
    owner: type[Module] = next(kind for kind in type(module).__mro__ if "forward" in vars(kind))
    is_ours = owner.__module__.startswith("fp8kit.")
    if not (owner.forward is torch.nn.Linear.forward or is_ours or has_plain_forward(owner)):
        return False
    if has_own_forward(module):
        return False
    if module._modules or module._buffers or module._parameters.keys() - {"weight", "bias"}:
        return False
    return is_ordinary_parameter(module._parameters.get("weight"))


def has_own_forward(module: Module) -> bool:
    """Set on the object, by something other than accelerate."""
    return "forward" in vars(module) and not hasattr(module, "_hf_hook")


def is_ordinary_parameter(value: object) -> bool:
    """Lazy parameters and other libraries' tensor subclasses are not."""
    if is_distributed(value):
        return type(local_part(value)) in (torch.Tensor, Parameter, MasterWeight)
    return type(value) in (Parameter, MasterWeight)


def is_distributed(value: object) -> bool:
    return local_part(value) is not value


def local_part(value: object) -> object:
    """A DTensor's shard, found without importing DTensor, which is slow."""
    return getattr(value, "_local_tensor", value)


def bypassed_layers(model: Module) -> set[Module]:
    """Layers that are never called, because their parent multiplies by their weight itself."""
    return {
        child
        for parent in model.modules()
        for name, child in parent.named_children()
        if (name == "out_proj" and type(parent).forward is torch.nn.MultiheadAttention.forward)
        or (name == "linear" and type(parent).__name__ == "LinearCrossEntropyLoss")
        or (name == "dt_proj" and is_mixer(parent))
    }


def find_heads(model: Module) -> set[Module]:
    if "_orig_mod" in model._modules:  # torch.compile's wrapper
        return find_heads(model.get_submodule("_orig_mod"))
    roots = output_heads(model)
    roots += [
        child
        for name, child in model.named_children()
        if name in HEAD_NAMES or name.endswith("_head")
    ]
    return {module for root in roots for module in root.modules()}


def find_routers(model: Module) -> set[Module]:
    """A mixture of experts' routers are tiny, and a small error there picks another expert."""
    return {
        module
        for parent in model.modules()
        for name, child in parent.named_children()
        if name == "router" or (name == "gate" and hasattr(parent, "experts"))
        for module in child.modules()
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


def matches_pattern(name: str, pattern: str) -> bool:
    """Whole parts of the dotted name, so "mlp" takes all below an `mlp` and "1" is not "11"."""
    return fnmatchcase(f".{name}.", f"*.{pattern}.*")
