"""Freezing any library's float experts, with codes made here or read from a checkpoint."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import Module

from fp8kit.checks import OUTPUT_DTYPES, check_device, check_dtype, check_shape, check_tensor
from fp8kit.models.libraries import Experts, experts_interface
from fp8kit.nn.frozen.module import FrozenModule
from fp8kit.nn.frozen.state import keys_of
from fp8kit.ops.gemm.checks import check_quantized
from fp8kit.recipes import Recipe, checked_recipe
from fp8kit.tensor import QTensor


def quantized_stacks(
    experts: Module, recipe: Recipe, dtype: torch.dtype | None
) -> dict[str, QTensor]:
    kind = _kind_of(experts)
    return {
        name: kind.layout(experts, name, recipe).quantize(
            _float_stack(experts, name), dtype, recipe.pow2
        )
        for name in kind.weight_names(experts)
    }


def freeze_experts(
    experts: Module,
    qweights: Mapping[str, QTensor],
    *,
    recipe: Recipe | str | Mapping[str, Recipe],
    input_scales: Mapping[str, Tensor] | None = None,
) -> FrozenModule:
    """Replace the float weights of `experts` in place. Contiguous tensors are not copied.

    Each of `qweights` is [E, N, K], however the class stores it, and each of `input_scales` is [E].
    `recipe` serves both weights, or is given for each name.
    """
    kind, input_scales = _kind_of(experts), input_scales or {}
    recipes = {
        name: checked_recipe(recipe[name] if isinstance(recipe, Mapping) else recipe)
        for name in kind.weight_names(experts)
    }
    _check_weights(experts, qweights, input_scales, recipes)
    return kind.freeze(experts, qweights, recipes, input_scales)


def _kind_of(experts: Module) -> Experts:
    if (kind := experts_interface(experts)) is None:
        raise TypeError(
            "experts must have float weights, and use transformers' experts interface or be "
            "Llama 4's; "
            f"got {type(experts).__name__}."
        )
    return kind


def _float_stack(experts: Module, name: str) -> Tensor:
    """The weight as [E, N, K]."""
    weight: Tensor = getattr(experts, name).data
    return weight.mT if _kind_of(experts).is_transposed(experts) else weight


def _check_weights(
    experts: Module,
    qweights: Mapping[str, QTensor],
    input_scales: Mapping[str, Tensor],
    recipes: Mapping[str, Recipe],
) -> None:
    names = tuple(recipes)
    if qweights.keys() != set(names) or input_scales.keys() - set(names):
        raise ValueError(
            f"qweights must have the keys {names}, and input_scales no others; "
            f"got {tuple(qweights)} and {tuple(input_scales)}."
        )
    for name, weight in qweights.items():
        check_quantized(name, weight)
        check_dtype(f"{name}.dtype", getattr(experts, name).dtype, OUTPUT_DTYPES)
        shape = _float_stack(experts, name).shape
        if weight.shape != shape:
            raise ValueError(
                f"{name} must have shape {tuple(shape)}, as (E, N, K); got {tuple(weight.shape)}."
            )
    for name, scale in input_scales.items():
        key = keys_of(name).input_scale
        if recipes[name].input_block is None:
            raise ValueError(f"{key} must not be given when the input is not quantised.")
        check_tensor(key, scale, (torch.float32,))
        check_shape(key, scale, qweights[name].shape[:1], "one for each expert")
        check_device(key, scale.device, name, qweights[name].device)
