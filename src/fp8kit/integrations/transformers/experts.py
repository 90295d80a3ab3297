"""transformers' mixtures of experts in FP8, through its experts interface."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fp8kit.models.layer_kinds import is_ordinary_parameter
from fp8kit.nn.frozen.module import FrozenModule
from fp8kit.nn.functional import project
from fp8kit.nn.mixture import mix_experts
from fp8kit.recipes import Recipe

_IMPLEMENTATION = "fp8kit"


@dataclass(frozen=True)
class ExpertsSettings:
    recipe: Recipe
    dtype: torch.dtype | None

    def __reduce__(self) -> tuple[Any, ...]:
        """A process that unpickles a converted model has not registered anything yet."""
        return _registered_settings, (self.recipe, self.dtype)


def holds_experts(module: Module) -> bool:
    """Whether it seems to keep experts' float weights in stacks, where no Linear shows them."""
    if isinstance(module, FrozenModule):
        return False
    name = type(module).__name__
    has_matrices = any(parameter.ndim >= 2 for parameter in module.parameters(recurse=False))
    is_named_so = "Expert" in name and not name.endswith(("Norm", "Router", "Gate"))
    return (is_named_so and has_matrices) or uses_experts_interface(module)


def uses_experts_interface(module: Module) -> bool:
    """Whether its `forward` looks its implementation up in transformers' shared table."""
    forward: Any = type(module).forward
    if (
        not inspect.isfunction(forward)
        or "_experts_implementation" not in forward.__code__.co_names
    ):
        return False
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    table = inspect.getclosurevars(forward).nonlocals.get("experts_interface")
    return (table is None or table is ALL_EXPERTS_FUNCTIONS) and all(
        is_ordinary_parameter(module._parameters.get(name)) for name in weight_names(module)
    )


def weight_names(experts: Module) -> tuple[str, str]:
    return "gate_up_proj" if getattr(experts, "has_gate", True) else "up_proj", "down_proj"


def product_weights(module: Module) -> tuple[str, ...]:
    """The names of the weights of float experts, or of a linear layer."""
    return weight_names(module) if uses_experts_interface(module) else ("weight",)


def float_stack(experts: Any, name: str) -> Tensor:
    """The weight as [E, N, K]."""
    weight: Tensor = getattr(experts, name).data
    return weight.mT if experts.is_transposed else weight


def activate(experts: Any, rows: Tensor) -> Tensor:
    has_gate = getattr(experts, "has_gate", True)
    activated: Tensor = experts._apply_gate(rows) if has_gate else experts.act_fn(rows)
    return activated


def bias_of(experts: Any, name: str) -> Tensor | None:
    return getattr(experts, f"{name}_bias") if experts.has_bias else None


def train_experts_in_fp8(experts: Any, recipe: Recipe, dtype: torch.dtype | None) -> None:
    experts.fp8_settings = _registered_settings(recipe, dtype)
    # The model's config also steers skipped experts, and any other model that was built from it.
    experts.config = copy.copy(experts.config)
    experts.config._experts_implementation_internal = _IMPLEMENTATION


def stop_training_in_fp8(experts: Any) -> None:
    if vars(experts).pop("fp8_settings", None) is not None:
        experts.config._experts_implementation_internal = "eager"  # the config is its own copy


def _training_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    apply = partial(apply_experts, experts, partial(_project, experts))
    return mix_experts(hidden_states, top_k_index, top_k_weights, experts.down_proj.shape[0], apply)


def apply_experts(
    experts: Any,
    multiply: Callable[[str, Tensor, Tensor, Tensor], Tensor],
    rows: Tensor,
    offsets: Tensor,
    ids: Tensor,
) -> Tensor:
    """The steps of transformers' experts. `multiply` also gets the name of the weight to use."""
    up, down = weight_names(experts)
    rows = activate(experts, multiply(up, rows, offsets, ids))
    rows = multiply(down, rows, offsets, ids)
    if getattr(experts, "has_post_expert_norm", False):
        count = offsets.shape[0]
        rows = experts._apply_post_expert_norm(rows, ids.clamp(max=count - 1))
        rows = rows.masked_fill((ids >= count)[:, None], 0)
    return rows


def _project(experts: Any, name: str, rows: Tensor, offsets: Tensor, _ids: Tensor) -> Tensor:
    weight, settings = getattr(experts, name), experts.fp8_settings
    return project(
        rows,
        weight.mT if experts.is_transposed else weight,
        offsets,
        bias_of(experts, name),
        recipe=settings.recipe,
        dtype=settings.dtype,
    )


def _registered_settings(recipe: Recipe, dtype: torch.dtype | None) -> ExpertsSettings:
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    ALL_EXPERTS_FUNCTIONS.register(_IMPLEMENTATION, _training_forward)
    return ExpertsSettings(recipe, dtype)
