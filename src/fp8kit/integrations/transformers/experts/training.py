"""The forward pass of experts that train in FP8."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fp8kit.activations import Activation
from fp8kit.integrations.transformers.experts import stacks
from fp8kit.nn.moe.arguments import Projection
from fp8kit.nn.moe.layer import run_experts
from fp8kit.recipes import Recipe


@dataclass(frozen=True)
class ExpertsSettings:
    """The module keeps it as `fp8_settings`. Without an `activation`, its own code is called."""

    recipe: Recipe
    dtype: torch.dtype | None
    activation: Activation | None


def mix_trained(
    experts: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor | None,
    weigh_input: bool = False,
) -> Tensor:
    settings = experts.fp8_settings
    up, down = [
        (
            stacks.float_stack(experts, name),
            stacks.bias_of(experts, name),
            settings.recipe,
            settings.dtype,
        )
        for name in stacks.weight_names(experts)
    ]
    norm = partial(_normalize, experts) if stacks.has_norm(experts) else None
    activation = settings.activation or partial(stacks.activate, experts)
    projections = Projection(*up), Projection(*down, amend=norm)
    return run_experts(
        hidden_states, *projections, top_k_index, top_k_weights, activation, None, weigh_input
    )


def _normalize(experts: Any, _rows: Tensor, result: Tensor, ids: Tensor) -> Tensor:
    return stacks.normalize(experts, experts.down_proj.shape[0], result, ids)
