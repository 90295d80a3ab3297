"""How a layer quantises its input and its weight."""

from __future__ import annotations

import torch
from torch import Tensor

from fp8kit.blocks import Block, block_extents, transposed_block
from fp8kit.devices import fp8_dtype
from fp8kit.ops.gemm.groups import group_of_each_row
from fp8kit.ops.quantize.plain import given_scale, quantize_as
from fp8kit.ops.quantize.transpose import transpose
from fp8kit.recipes import OWN_RULES, Recipe, TrainingRules
from fp8kit.scales import Scaling
from fp8kit.tensor import QTensor


def needs_gradient(value: object) -> bool:
    return torch.is_grad_enabled() and isinstance(value, Tensor) and value.requires_grad


def working_dtype(x: Tensor) -> torch.dtype:
    """The type in which an ordinary layer would multiply `x`."""
    device_type = x.device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return x.dtype


def quantize_input(
    x: Tensor | QTensor,
    recipe: Recipe,
    dtype: torch.dtype | None,
    input_scale: Tensor | float | None,
    rules: TrainingRules = OWN_RULES,
) -> Tensor | QTensor:
    """The left operand that `linear` makes of `x`."""
    scaling, scale = input_scaling(x, recipe, dtype, input_scale, rules)
    return x if scaling is None or isinstance(x, QTensor) else quantize_as(x, scaling, scale)


def input_scaling(
    x: Tensor | QTensor,
    recipe: Recipe,
    dtype: torch.dtype | None,
    input_scale: Tensor | float | None,
    rules: TrainingRules,
) -> tuple[Scaling | None, Tensor | None]:
    """How `x` is quantised, if it is, and its static scales."""
    block = recipe.input_block
    if isinstance(x, QTensor) or block is None:
        if input_scale is not None:
            cause = "x is quantised already" if isinstance(x, QTensor) else "x is not quantised"
            raise ValueError(f"input_scale must be None when {cause}.")
        return None, None
    dtype = dtype or fp8_dtype(x.device)
    if input_scale is None:
        return rules.input(recipe, dtype), None
    scale = given_scale("input_scale", input_scale, x, block, recipe.pow2)
    return Scaling(dtype, block, bool(recipe.pow2)), scale


def without_unused_rows(x: Tensor, offsets: Tensor | None, block: Block) -> Tensor:
    """A block may reach past the last group, and what lies there must not set its scale."""
    if offsets is None or block_extents(block, x.shape)[0] == 1:
        return x
    unused = group_of_each_row(offsets, x.shape[0]) == offsets.shape[0]
    return x.detach().masked_fill(unused[:, None], 0)


def weight_block_of(weight: Tensor, block: Block) -> Block:
    """Each expert is scaled as a layer of its own."""
    return "outer" if block == "tensor" and weight.ndim == 3 else block


def quantize_weight(weight: Tensor, scaling: Scaling) -> QTensor:
    block = weight_block_of(weight, scaling.block)
    if weight.stride(-1) == 1 or weight.numel() == 0:
        return quantize_as(weight, scaling._replace(block=block))
    # A weight that is stored as [K, N] is read in that order, which is several times faster.
    stored = quantize_as(weight.mT, scaling._replace(block=transposed_block(block, weight.ndim)))
    transposed = transpose(stored.data, stored.scale, stored.block, scaling.dtype)
    return QTensor(transposed.data, transposed.scale, block)
