"""transformers' mixtures of experts in FP8, through its experts interface."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from fp8kit.integrations.layer_selection import is_ordinary_parameter
from fp8kit.nn.frozen_module import FrozenModule
from fp8kit.nn.functional import grouped_linear, project
from fp8kit.recipes import Recipe
from fp8kit.tensor import QTensor

_IMPLEMENTATION = "fp8kit"

# Rows sorted by expert, each expert's end row and each row's expert, to a result for each row.
ApplyExperts = Callable[[Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class ExpertsSettings:
    recipe: Recipe
    dtype: torch.dtype | None

    def __reduce__(self) -> tuple[Any, ...]:
        """A process that unpickles a converted model has not registered anything yet."""
        return _registered_settings, (self.recipe, self.dtype)


class Projection(NamedTuple):
    """One frozen weight of all experts. Each tensor has the experts along its first axis."""

    weight: QTensor
    recipe: Recipe
    input_scale: Tensor | None = None
    bias: Tensor | None = None

    def multiply(self, rows: Tensor, offsets: Tensor, ids: Tensor) -> Tensor:
        recipe, scale = self.recipe, self.input_scale
        if scale is not None:  # each row takes the scale of its expert
            scale = scale[ids.clamp(max=scale.shape[0] - 1), None]
            recipe = replace(recipe, input_block="row")
        return grouped_linear(
            rows, self.weight, offsets, self.bias, recipe=recipe, dtype=self.weight.dtype,
            input_scale=scale,
        )  # fmt: skip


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


def experts_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    apply = partial(apply_experts, experts, partial(_project, experts))
    return mix_experts(hidden_states, top_k_index, top_k_weights, experts.down_proj.shape[0], apply)


def mix_experts(
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    count: int,
    apply: ApplyExperts,
) -> Tensor:
    """Sort the tokens by expert, apply each of `count` experts to its own, and mix the results."""
    tokens, top_k = top_k_index.shape
    ids, order = top_k_index.flatten().sort(stable=True)
    positions = order.argsort()
    # Other ranks' experts have ids of `count` or more, so their rows lie past the last offset.
    every_id = torch.arange(count, dtype=ids.dtype, device=ids.device)
    offsets = torch.searchsorted(ids, every_id, right=True, out_int32=True)

    rows = apply(_Reorder.apply(hidden_states, order, positions, top_k), offsets, ids)
    rows = _Reorder.apply(rows, positions, order, 1).unflatten(0, (tokens, top_k))
    weights = top_k_weights.masked_fill(top_k_index >= count, 0)
    mixed: Tensor = (rows * weights[..., None]).sum(1)
    return mixed.to(hidden_states.dtype)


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

    ALL_EXPERTS_FUNCTIONS.register(_IMPLEMENTATION, experts_forward)
    return ExpertsSettings(recipe, dtype)


class _Reorder(torch.autograd.Function):
    """`rows.repeat_interleave(copies, 0)[order]`, for a permutation whose inverse is known.

    Its gradient is a gather too. Indexing's own is a scatter, whose atomic sums vary between runs.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor, copies: int) -> Tensor:
        ctx.save_for_backward(inverse)
        ctx.copies = copies
        return rows.index_select(0, order if copies == 1 else order // copies)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (inverse,) = ctx.saved_tensors
        grad = grad.index_select(0, inverse)
        if ctx.copies != 1:
            grad = grad.unflatten(0, (grad.shape[0] // ctx.copies, ctx.copies)).sum(1)
        return grad, None, None, None
