"""Experts that run through transformers' experts interface, as nearly all do."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fp8kit.activations import Activation
from fp8kit.integrations.transformers.experts import stacks
from fp8kit.integrations.transformers.experts.activation import find_activation
from fp8kit.integrations.transformers.experts.frozen import FrozenStacks
from fp8kit.integrations.transformers.experts.training import ExpertsSettings, mix_trained
from fp8kit.models.frozen_experts import FrozenExperts
from fp8kit.models.libraries import Experts
from fp8kit.recipes import Recipe
from fp8kit.tensor import QTensor

IMPLEMENTATION = "fp8kit"


def uses_experts_interface(module: Module) -> bool:
    """Whether it has float weights, and its `forward` only looks in transformers' shared table."""
    if "transformers.integrations.moe" not in sys.modules:
        return False
    return stacks.has_float_weights(module) and _only_dispatches(type(module).forward)


@cache
def _only_dispatches(forward: Callable[..., Any]) -> bool:
    """Tried on a stand-in, and with no input, which a `forward` that does any work would need."""
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    stand_in = SimpleNamespace()
    name = f"{IMPLEMENTATION} trial {id(stand_in)}"
    stand_in.config = SimpleNamespace(_experts_implementation=name)
    ALL_EXPERTS_FUNCTIONS[name] = lambda experts: experts
    try:
        return forward(stand_in) is stand_in
    except Exception:  # any other code fails on it, in any way
        return False
    finally:
        del ALL_EXPERTS_FUNCTIONS[name]


class InterfaceExperts(FrozenStacks):
    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return self.mix(hidden_states, top_k_index, top_k_weights)


class _RegisteredSettings(ExpertsSettings):
    def __reduce__(self) -> tuple[Any, ...]:
        """A process that unpickles a converted model has not registered anything yet."""
        return _registered_settings, (self.recipe, self.dtype, self.activation)


def _registered_settings(
    recipe: Recipe, dtype: torch.dtype | None, activation: Activation | None
) -> ExpertsSettings:
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    ALL_EXPERTS_FUNCTIONS.register(IMPLEMENTATION, mix_trained)
    return _RegisteredSettings(recipe, dtype, activation)


def _train(experts: Any, recipe: Recipe, dtype: torch.dtype | None) -> None:
    experts.fp8_settings = _registered_settings(recipe, dtype, find_activation(experts))
    # The model's config also steers skipped experts, and any other model that was built from it.
    experts.config = copy.copy(experts.config)
    experts.config._experts_implementation_internal = IMPLEMENTATION


def _freeze(
    experts: Any,
    qweights: Mapping[str, QTensor],
    recipes: dict[str, Recipe],
    input_scales: Mapping[str, Tensor],
) -> FrozenExperts:
    if vars(experts).pop("fp8_settings", None) is not None:
        experts.config._experts_implementation_internal = "eager"  # the config is its own copy
    return InterfaceExperts.take_over(experts, qweights, recipes, input_scales)


def _product_inputs(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Iterator[tuple[str, int, Tensor]]:
    for expert in range(experts.down_proj.shape[0]):
        rows = hidden_states[(top_k_index == expert).any(-1)]
        yield from stacks.expert_inputs(experts, expert, rows)


INTERFACE = Experts(
    can_convert=uses_experts_interface,
    weight_names=stacks.weight_names,
    is_transposed=stacks.is_transposed,
    layout=stacks.layout_of,
    product_inputs=_product_inputs,
    freeze=_freeze,
    train=_train,
)
