"""A layer's gradients as FP8 products. They pass straight through every rounding."""

from __future__ import annotations

import contextlib
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils import _pytree as pytree

from fp8kit.backends.arguments import Groups, Sharing
from fp8kit.formats import FORMATS, find_format
from fp8kit.nn.frozen_gradients import as_new_output
from fp8kit.nn.inputs import quantize_weight, weight_block_of, without_unused_rows
from fp8kit.ops.dispatch import detached
from fp8kit.ops.gemm.dense import multiply
from fp8kit.ops.gemm.grouped import multiply_groups
from fp8kit.ops.gemm.groups import group_of_each_row, sum_groups
from fp8kit.ops.gemm.operands import as_matrix
from fp8kit.ops.quantize.both_ways import BLOCK_OF, Columns, multiply_columns, quantize_both_ways
from fp8kit.ops.quantize.column_blocks import multiply_column_blocks, quantize_column_blocks
from fp8kit.ops.quantize.plain import quantize_within
from fp8kit.ops.quantize.transpose import transpose
from fp8kit.plans.selection import current_preference, preferring
from fp8kit.recipes import Recipe, ScaleLimits, TrainingRules
from fp8kit.tensor import QTensor


class Setting(NamedTuple):
    recipe: Recipe
    rules: TrainingRules
    dtype: torch.dtype
    sharing: Sharing | None  # None for blocks that `quantize_both_ways` does not make

    @property
    def limits(self) -> ScaleLimits:
        return self.rules.limits(self.recipe.pow2)

    @property
    def input_limits(self) -> ScaleLimits:
        return self.rules.limits(self.recipe.pow2, self.recipe.amax_limit)

    @property
    def gradient_dtype(self) -> torch.dtype:
        return find_format(self.rules.gradient_kind, FORMATS[self.dtype].fnuz).dtype

    @property
    def wide_weight_gradient(self) -> bool:
        return self.rules.wide_weight_gradient or self.recipe.input_block is None


class Kept(NamedTuple):
    no_weights: Tensor  # [0, *weight.shape]: Dynamo cannot hand on dynamic sizes in another way
    offsets: Tensor | None
    # For the weight's gradient, one of these two.
    x: Tensor | QTensor | None = None
    columns: Columns | None = None
    # For the input's gradient. Scales that are not kept are found again.
    weight: Tensor | QTensor | None = None
    weight_scale: Tensor | None = None


class _Wanted(NamedTuple):
    """The type of each gradient, or None."""

    x: torch.dtype | None
    weight: torch.dtype | None
    bias: torch.dtype | None


def with_fp8_gradients(
    result: Tensor,
    x: Tensor | QTensor,
    weight: Tensor | None,
    bias: Tensor | None,
    kept: Kept,
    setting: Setting,
) -> Tensor:
    leaves, layout = pytree.tree_flatten(kept)
    tensors = [None if leaf is None else leaf.detach() for leaf in leaves]
    source = x if isinstance(x, Tensor) else None
    result = _AttachGradients.apply(source, weight, bias, result, setting, layout, *tensors)
    return result


class _AttachGradients(torch.autograd.Function):
    """The product is made outside, because Dynamo in PyTorch 2.11 fails on its dynamic shapes."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        result: Tensor,
        setting: Setting,
        layout: Any,
        *tensors: Tensor | None,
    ) -> Tensor:
        ctx.save_for_backward(*tensors)
        ctx.setting, ctx.layout = setting, layout
        ctx.dtypes = [None if each is None else each.dtype for each in (x, weight, bias)]
        # A GPU's backward pass runs on another thread, which `use_backend` does not reach.
        ctx.preference = None if torch.compiler.is_compiling() else current_preference()
        return as_new_output(result)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        kept = pytree.tree_unflatten(list(tensors), ctx.layout)
        wanted = _Wanted(*[ctx.dtypes[i] if ctx.needs_input_grad[i] else None for i in range(3)])
        rows = as_matrix(detached(grad))
        with contextlib.nullcontext() if ctx.preference is None else preferring(ctx.preference):
            grad_x, grad_weight = _products(rows, grad, kept, ctx.setting, wanted)
            grad_bias = None if wanted.bias is None else _bias_gradient(rows, kept.offsets)
        if grad_x is not None:
            grad_x = grad_x.view(*grad.shape[:-1], grad_x.shape[-1])
        return grad_x, grad_weight, grad_bias, *[None] * (3 + len(tensors))


def _bias_gradient(grad: Tensor, offsets: Tensor | None) -> Tensor:
    return grad.sum(0, dtype=torch.float32) if offsets is None else sum_groups(grad, offsets)


def _products(
    grad: Tensor, unfolded: Tensor, kept: Kept, setting: Setting, wanted: _Wanted
) -> tuple[Tensor | None, Tensor | None]:
    """`grad` is `unfolded` as a matrix."""
    grad_x = grad_weight = weight = factors = rows = columns = None
    block, sharing = setting.recipe.input_block, setting.sharing
    weight_shape = kept.no_weights.shape[1:]
    if math.prod(weight_shape) == 0:
        if wanted.x is not None:
            grad_x = grad.new_zeros((grad.shape[0], weight_shape[-1]), dtype=wanted.x)
        if wanted.weight is not None:
            grad_weight = grad.new_zeros(weight_shape, dtype=wanted.weight)
        return grad_x, grad_weight

    if wanted.x is not None:
        weight, factors = _transposed_weight(kept, setting)
    if sharing is not None:
        rows, columns = quantize_both_ways(
            grad,
            kept.offsets,
            setting.gradient_dtype,
            sharing,
            setting.limits,
            rows=wanted.x is not None and block == BLOCK_OF[sharing],
            columns=wanted.weight is not None and not setting.wide_weight_gradient,
            factors=factors,
        )
    if wanted.x is not None and weight is not None:
        a = _left_operand(detached(unfolded), factors, kept, setting) if rows is None else rows
        if kept.offsets is None:
            grad_x = multiply(a, weight, None, wanted.x)
        else:
            grad_x = multiply_groups(a, weight, kept.offsets, None, wanted.x)
        del a, rows, weight  # before the weight's gradient is allocated
    if wanted.weight is not None:
        grad_weight = _weight_gradient(grad, columns, kept, setting, wanted.weight)
    return grad_x, grad_weight


def _transposed_weight(kept: Kept, setting: Setting) -> tuple[QTensor, Tensor | None]:
    """The forward pass's codes as [K, N], and any scales that must go into the gradient instead.

    A row's scale changes along the sum here. Quantising the codes again would cost 2 dB.
    """
    weight, block = kept.weight, setting.rules.backward_weight_block
    assert weight is not None
    if isinstance(weight, Tensor) and (block is not None or kept.weight_scale is None):
        block = block or setting.recipe.weight_block
        weight = quantize_weight(weight, block, setting.dtype, setting.limits)
    if isinstance(weight, QTensor):
        data = weight.unshuffle().data
        transposed, occupied = transpose(data, weight.scale, weight.block, weight.dtype)
    else:
        assert kept.weight_scale is not None
        block = weight_block_of(weight, setting.recipe.weight_block)
        transposed, occupied = transpose(weight, kept.weight_scale, block, setting.dtype)
    if transposed.block != "column":
        return transposed, None
    # A row of zeros has scale 1, which would drown the others in the gradient's own scale.
    factors = (transposed.scale[..., 0, :] * occupied).view(-1, occupied.shape[-1])
    return QTensor(transposed.data, factors.new_ones(()), "tensor"), factors


def _left_operand(
    grad: Tensor, factors: Tensor | None, kept: Kept, setting: Setting
) -> Tensor | QTensor:
    """The gradient times `factors`, quantised as the input was."""
    block, offsets, given_dtype = setting.recipe.input_block, kept.offsets, grad.dtype
    if factors is not None:
        if offsets is not None:
            owners = group_of_each_row(offsets, grad.shape[0])
            factors = factors[owners.clamp(max=offsets.shape[0] - 1)]
        grad = grad * factors  # in float32, since float16 lacks the range
    if block is None:
        return grad.bfloat16() if given_dtype == torch.bfloat16 else grad
    grad = without_unused_rows(grad, offsets, block)
    return quantize_within(grad, setting.gradient_dtype, block, setting.limits)


def _weight_gradient(
    grad: Tensor, grad_columns: Columns | None, kept: Kept, setting: Setting, dtype: torch.dtype
) -> Tensor:
    columns, x, block, offsets = kept.columns, kept.x, setting.recipe.input_block, kept.offsets
    groups = None if offsets is None else Groups(offsets, grad.shape[0])
    if x is not None:
        x = as_matrix(detached(x.dequantize() if isinstance(x, QTensor) else x))
        if block is None or setting.wide_weight_gradient:
            # Float16 lacks the range for a sum over tokens.
            wide = (
                grad.dtype if grad.dtype == torch.bfloat16 else torch.promote_types(x.dtype, dtype)
            )
            return grad.T.to(wide) @ x.to(wide)
        if setting.sharing is None:
            a = quantize_column_blocks(grad, offsets, setting.gradient_dtype, block, setting.limits)
            b = quantize_column_blocks(x, offsets, setting.dtype, block, setting.input_limits)
            return multiply_column_blocks(a, b, groups, dtype)
        _, columns = quantize_both_ways(
            x, offsets, setting.dtype, setting.sharing, setting.input_limits, rows=False
        )
    assert columns is not None
    assert grad_columns is not None
    assert setting.sharing is not None
    return multiply_columns(grad_columns, columns, groups, setting.sharing, dtype)
