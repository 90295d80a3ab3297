"""Llama 4's experts, which are outside the experts interface.

Its block gives every token to every expert, times a score that is zero for most. So the block is
converted along with the experts, and passes them the routing instead.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fp8kit.integrations.transformers.experts import stacks
from fp8kit.integrations.transformers.experts.activation import find_activation
from fp8kit.integrations.transformers.experts.frozen import FrozenStacks
from fp8kit.integrations.transformers.experts.training import ExpertsSettings, mix_trained
from fp8kit.models.frozen_experts import FrozenExperts
from fp8kit.models.layer_kinds import has_own_forward
from fp8kit.models.layer_swap import change_class, combined_class, float_class_of
from fp8kit.models.libraries import Experts, class_name, is_instance
from fp8kit.recipes import Recipe
from fp8kit.tensor import QTensor

_EXPERTS = "transformers.Llama4TextExperts"
_BLOCK = "transformers.Llama4TextMoe"
_ROUTER = "transformers.Llama4Router"


def is_llama4_stack(module: Module) -> bool:
    """Float or converted."""
    return is_instance(module, _EXPERTS)


class _Routable(Module):
    num_experts: int

    def forward(
        self,
        hidden_states: Tensor,
        top_k_index: Tensor | None = None,
        top_k_weights: Tensor | None = None,
    ) -> Tensor:
        """Without a routing it is called as the float class is: each expert has as many rows."""
        if top_k_index is None:
            groups = hidden_states.reshape(self.num_experts, -1, hidden_states.shape[-1])
            ids = torch.arange(self.num_experts, device=groups.device)
            top_k_index = ids[:, None].expand(groups.shape[:2]).reshape(-1, 1)
            hidden_states = groups.flatten(0, 1)
        return self._mix(hidden_states, top_k_index, top_k_weights)

    def _mix(self, x: Tensor, ids: Tensor, weights: Tensor | None) -> Tensor:
        raise NotImplementedError


class Llama4Experts(_Routable, FrozenStacks):
    def _mix(self, x: Tensor, ids: Tensor, weights: Tensor | None) -> Tensor:
        return self.mix(x, ids, weights, weigh_input=True)


class TrainingExperts(_Routable):
    def _mix(self, x: Tensor, ids: Tensor, weights: Tensor | None) -> Tensor:
        return mix_trained(self, x, ids, weights, weigh_input=True)


class RoutingBlock(Module):
    experts: Module
    router: Module
    shared_expert: Module
    hidden_dim: int

    def forward(self, hidden_states: Tensor) -> Any:
        experts, router = self.experts, self.router
        if not isinstance(_without_adapters(experts), _Routable):  # replaced, or dequantised alone
            return super().forward(hidden_states)
        x = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = router(x)
        # Not of the logits, where a tie might be broken in another way than the router did.
        weights, ids = scores.topk(_without_adapters(router).top_k)
        routed = experts(x, ids, weights)
        return self.shared_expert(x).add_(routed), logits


def adapt_blocks(model: Module) -> None:
    """Each block passes its routing if its experts take one, and has its own class if not."""
    block: Any
    for block in model.modules():
        if is_instance(block, _BLOCK):
            kind = float_class_of(block)
            is_routed = (
                isinstance(_without_adapters(block.experts), _Routable)
                and _has_forward_of(block, _BLOCK)
                and _has_forward_of(_without_adapters(block.router), _ROUTER)
            )
            kind = combined_class(RoutingBlock, kind, "Routing") if is_routed else kind
            if kind is not type(block):
                change_class(block, kind)


def _without_adapters(module: Any) -> Any:
    while "base_layer" in module._modules:
        module = module.base_layer
    return module


def _has_forward_of(module: Module, name: str) -> bool:
    """Or ours in its place. Any other may compute something else."""
    owners = (kind for kind in type(module).__mro__ if "forward" in vars(kind))
    owner = next(kind for kind in owners if kind not in (_Routable, RoutingBlock))
    return class_name(owner) == name and not has_own_forward(module)


def _can_convert(module: Module) -> bool:
    return _has_forward_of(module, _EXPERTS) and stacks.has_float_weights(module)


def _train(experts: Any, recipe: Recipe, dtype: torch.dtype | None) -> None:
    experts.fp8_settings = ExpertsSettings(recipe, dtype, find_activation(experts))
    change_class(experts, combined_class(TrainingExperts, float_class_of(experts), "Training"))


def _freeze(
    experts: Module,
    qweights: Mapping[str, QTensor],
    recipes: dict[str, Recipe],
    input_scales: Mapping[str, Tensor],
) -> FrozenExperts:
    vars(experts).pop("fp8_settings", None)
    change_class(experts, float_class_of(experts))
    return Llama4Experts.take_over(experts, qweights, recipes, input_scales)


def _product_inputs(
    experts: Any,
    hidden_states: Tensor,
    top_k_index: Tensor | None = None,
    top_k_weights: Tensor | None = None,
) -> Iterator[tuple[str, int, Tensor]]:
    for expert in range(experts.num_experts):
        if top_k_index is None or top_k_weights is None:
            rows = hidden_states.reshape(experts.num_experts, -1, hidden_states.shape[-1])[expert]
            rows = rows[rows.any(-1)]  # other experts' tokens are zeros here
        else:
            tokens, slots = torch.where(top_k_index == expert)
            rows = hidden_states[tokens] * top_k_weights[tokens, slots, None]
        yield from stacks.expert_inputs(experts, expert, rows)


LLAMA4 = Experts(
    can_convert=_can_convert,
    weight_names=stacks.weight_names,
    is_transposed=stacks.is_transposed,
    layout=stacks.layout_of,
    product_inputs=_product_inputs,
    freeze=_freeze,
    train=_train,
)
