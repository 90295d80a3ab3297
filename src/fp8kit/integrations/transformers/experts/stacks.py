"""What a module of experts holds: its two stacks of weights, their biases, and its own steps."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, cast

from torch import Tensor
from torch.nn import Module, functional

from fp8kit.models.layer_kinds import is_ordinary_parameter
from fp8kit.models.stack_layout import StackLayout
from fp8kit.recipes import Recipe


def weight_names(experts: Module) -> tuple[str, str]:
    return "gate_up_proj" if getattr(experts, "has_gate", True) else "up_proj", "down_proj"


def has_float_weights(module: Module) -> bool:
    parameters = dict(module.named_parameters(recurse=False, remove_duplicate=False))
    return all(is_ordinary_parameter(parameters.get(name)) for name in weight_names(module))


def is_transposed(experts: Any) -> bool:
    """Whether its float weights are [E, K, N]. Only Llama 4's have no flag for it."""
    return bool(getattr(experts, "is_transposed", True))


def float_stack(experts: Module, name: str) -> Tensor:
    """The weight as [E, N, K]."""
    weight: Tensor = getattr(experts, name)
    return weight.mT if is_transposed(experts) else weight


def layout_of(experts: Module, name: str, recipe: Recipe) -> StackLayout:
    """Gate and up are scaled apart, as in checkpoints, unless their rows are interleaved."""
    has_halves = name == "gate_up_proj" and getattr(experts, "is_concatenated", True)
    return StackLayout(recipe.weight_block, 2 if has_halves else 1)


def bias_name(experts: Module, name: str) -> str | None:
    return f"{name}_bias" if getattr(experts, "has_bias", False) else None


def bias_of(experts: Module, name: str) -> Tensor | None:
    key = bias_name(experts, name)
    return None if key is None else getattr(experts, key)


def activate(experts: Any, rows: Tensor) -> Tensor:
    """By the module's own code."""
    if not getattr(experts, "has_gate", True):
        return cast(Tensor, experts.act_fn(rows))
    if hasattr(experts, "_apply_gate"):
        return cast(Tensor, experts._apply_gate(rows))
    gate, up = rows.chunk(2, -1)  # Llama 4 has this inside its `forward`
    return cast(Tensor, up * experts.act_fn(gate))


def has_norm(experts: Module) -> bool:
    return bool(getattr(experts, "has_post_expert_norm", False))


def normalize(experts: Any, count: int, rows: Tensor, ids: Tensor) -> Tensor:
    """The norm after each of `count` experts. A row with no expert has the id `count`."""
    normalized: Tensor = experts._apply_post_expert_norm(rows, ids.clamp(max=count - 1))
    return normalized.masked_fill((ids >= count)[:, None], 0)


def expert_inputs(experts: Module, expert: int, rows: Tensor) -> Iterator[tuple[str, int, Tensor]]:
    """The second product's input never leaves the experts, so it is computed again here."""
    if len(rows):
        up, down = weight_names(experts)
        weight, biases = float_stack(experts, up).data[expert], bias_of(experts, up)
        yield up, expert, (rows := rows.to(weight))
        product = functional.linear(rows, weight, None if biases is None else biases[expert])
        yield down, expert, activate(experts, product)
