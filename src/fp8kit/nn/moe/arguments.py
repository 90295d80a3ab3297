"""The two projections of a layer of experts, and the checks of all its arguments."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fp8kit.checks import (
    INDEX_DTYPES,
    OUTPUT_DTYPES,
    check_device,
    check_shape,
    check_tensor,
    check_tensor_on,
)
from fp8kit.devices import format_on
from fp8kit.nn.functional import any_dtensor, check_untransformed, recipe_or_default
from fp8kit.ops.quantize.plain import given_scale
from fp8kit.recipes import Recipe
from fp8kit.tensor import QTensor

# From a product's input and result, sorted by expert, and each row's expert, to its new result.
# A row with no expert has the number of experts.
Amendment = Callable[[Tensor, Tensor, Tensor], Tensor]


class Projection(NamedTuple):
    weight: Tensor | QTensor
    bias: Tensor | None = None
    recipe: Recipe | str | None = None
    dtype: torch.dtype | None = None
    input_scale: Tensor | float | None = None
    amend: Amendment | None = None  # for what a model adds, such as an adapter or a norm


class Checked(NamedTuple):
    """A `Projection` with its defaults filled in. `input_scale` is [] or [E]."""

    weight: Tensor | QTensor
    bias: Tensor | None
    recipe: Recipe
    dtype: torch.dtype
    input_scale: Tensor | None


def check_routing(
    x: Tensor, ids: Tensor, weights: Tensor | None, expert_map: Tensor | None
) -> None:
    check_tensor("x", x, OUTPUT_DTYPES)
    check_tensor_on("expert_ids", ids, INDEX_DTYPES, "x", x.device)
    if x.ndim != 2 or ids.ndim != 2 or ids.shape[0] != x.shape[0]:
        raise ValueError(
            "x must have shape (tokens, hidden) and expert_ids (tokens, top_k); "
            f"got {tuple(x.shape)} and {tuple(ids.shape)}."
        )
    if weights is not None:
        check_tensor_on("expert_weights", weights, OUTPUT_DTYPES, "x", x.device)
        check_shape("expert_weights", weights, ids.shape, "as expert_ids has")
    if expert_map is not None:
        check_tensor_on("expert_map", expert_map, INDEX_DTYPES, "x", x.device)
        if expert_map.ndim != 1:
            raise ValueError(
                "expert_map must have one dimension, with an entry for each id of the router's; "
                f"got shape {tuple(expert_map.shape)}."
            )
    _check_plain("x, expert_ids and expert_weights", x, ids, weights)


def checked_projections(
    x: Tensor, gate_up: Projection, down: Projection, parts: int | None
) -> tuple[Checked, Checked]:
    """`parts` is the columns of `gate_up` for each that the activation gives, if that is known."""
    for name, (weight, bias, *_) in (("gate_up", gate_up), ("down", down)):
        if not isinstance(weight, QTensor):
            check_tensor(name, weight, OUTPUT_DTYPES)
        check_device(name, weight.device, "x", x.device)
        _check_plain(f"{name} and {name}_bias", weight, bias)
    first, second = gate_up.weight.shape, down.weight.shape
    if (
        len(first) != 3
        or len(second) != 3
        or (first[0], first[2], second[1]) != (second[0], x.shape[1], x.shape[1])
        or (parts is not None and first[1] != parts * second[2])
    ):
        columns = "N" if parts is None else "2 * inner" if parts == 2 else "inner"
        raise ValueError(
            f"gate_up must have shape (experts, {columns}, hidden) and down (experts, hidden, "
            f"inner), where x has hidden = {x.shape[1]}; got {tuple(first)} and {tuple(second)}. "
            "Experts without a gate need activation=Activation(..., gated=False)."
        )
    return _checked("gate_up", gate_up, x), _checked("down", down, x)


def _checked(name: str, projection: Projection, x: Tensor) -> Checked:
    weight, bias, recipe, dtype, scale, _ = projection
    if bias is not None:
        check_tensor_on(f"{name}_bias", bias, OUTPUT_DTYPES, "x", x.device)
        check_shape(f"{name}_bias", bias, weight.shape[:2], "a row for each expert")
    if dtype is None and isinstance(weight, QTensor):
        dtype = weight.dtype
    recipe, dtype = recipe_or_default(recipe, weight), format_on(x.device, dtype).dtype
    if scale is None:
        return Checked(weight, bias, recipe, dtype, None)
    name = f"{name}_input_scale"
    if recipe.input_block is None:
        raise ValueError(f"{name} must be None when the input is not quantised.")
    if isinstance(scale, Tensor) and scale.numel() != 1:
        check_tensor_on(name, scale, (torch.float32,), "x", x.device)
        check_shape(name, scale, weight.shape[:1], "one for each expert, or one element")
        return Checked(weight, bias, recipe, dtype, scale.detach())
    return Checked(weight, bias, recipe, dtype, given_scale(name, scale, x, "tensor", recipe.pow2))


def _check_plain(names: str, *values: object) -> None:
    if any_dtensor(*values):
        raise TypeError(f"{names} must not be DTensors. Pass each rank's own, from to_local().")
    check_untransformed(names, *values)
