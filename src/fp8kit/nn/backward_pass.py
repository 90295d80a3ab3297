"""A layer's gradients. They pass straight through every rounding."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8kit.backends.arguments import Groups
from fp8kit.blocks import Block
from fp8kit.nn.attaching import on_forward_backend, remember_backend
from fp8kit.nn.inputs import quantize_weight, weight_block_of, without_unused_rows
from fp8kit.ops.gemm.dense import dense_gemm
from fp8kit.ops.gemm.grouped import m_grouped_gemm
from fp8kit.ops.gemm.groups import group_of_each_row, multiply_float_columns, sum_groups
from fp8kit.ops.gemm.operands import as_matrix
from fp8kit.ops.quantize.both_ways import (
    Columns,
    both_ways_block,
    multiply_columns,
    quantize_both_ways,
)
from fp8kit.ops.quantize.column_blocks import multiply_column_blocks, quantize_column_blocks
from fp8kit.ops.quantize.plain import quantize_as
from fp8kit.ops.quantize.transpose import dequantized, transpose, transposer
from fp8kit.recipes import Recipe, TrainingRules
from fp8kit.runtime import replayed
from fp8kit.scales import Scaling
from fp8kit.tensor import QTensor, from_parts


class Kept(NamedTuple):
    offsets: Tensor | None
    # For the weight's gradient: floats, a QTensor's two parts, or `Columns`.
    x: Tensor | None = None
    x_scale: Tensor | None = None
    # For the input's gradient: codes or floats. Scales that are not kept are found again.
    weight: Tensor | None = None
    weight_scale: Tensor | None = None


class Setting(NamedTuple):
    """All that the backward pass needs but tensors."""

    recipe: Recipe
    rules: TrainingRules
    dtype: torch.dtype
    in_fp8: bool  # or else the weight is frozen, and the gradient is not quantised
    x_layout: Any = None  # if it is a QTensor
    weight_layout: Any = None

    @property
    def columns_block(self) -> Block | None:
        return both_ways_block(self.recipe.input_block or "row")

    @property
    def wide_weight_gradient(self) -> bool:
        return self.rules.wide_weight_gradient or self.recipe.input_block is None


class AttachGradients(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        result: Tensor,
        setting: Setting,
        *kept: Tensor | None,
    ) -> Tensor:
        ctx.save_for_backward(*kept)
        ctx.setting = setting
        ctx.dtypes = [None if each is None else each.dtype for each in (x, weight)]
        return remember_backend(ctx, result)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.setting.in_fp8:
            gradients = on_forward_backend(_fp8_gradients, ctx, grad)
        else:
            gradients = on_forward_backend(_wide_gradients, ctx, grad, is_differentiable=True)
        return *gradients, *[None] * (2 + len(Kept._fields))


def _wide_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grad_x, (_, _, _, codes, scale) = None, ctx.saved_tensors
    if ctx.needs_input_grad[0]:
        weight = from_parts(codes, scale, ctx.setting.weight_layout)
        grad_x = grad @ dequantized(weight, grad.dtype)
    return grad_x, None, _bias_gradient(grad, None) if ctx.needs_input_grad[2] else None


def _fp8_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    saved, (for_x, for_weight, for_bias, *_) = ctx.saved_tensors, ctx.needs_input_grad
    dtypes = ctx.dtypes[0] if for_x else None, ctx.dtypes[1] if for_weight else None
    products = _products(grad, ctx.setting, *dtypes, *saved)
    return *products, _bias_gradient(grad, saved[0]) if for_bias else None


def _bias_gradient(grad: Tensor, offsets: Tensor | None) -> Tensor:
    rows = as_matrix(grad)
    return rows.sum(0, dtype=torch.float32) if offsets is None else sum_groups(rows, offsets)


@replayed
def _products(
    unfolded: Tensor,
    setting: Setting,
    x_dtype: torch.dtype | None,
    weight_dtype: torch.dtype | None,
    *saved: Tensor | None,
) -> tuple[Tensor | None, Tensor | None]:
    """The gradients of the input and of the weight, each in its type, or None without one."""
    grad_x = grad_weight = weight = factors = rows = columns = None
    kept, grad, block = Kept(*saved), as_matrix(unfolded), setting.columns_block
    offsets = kept.offsets
    scaling = setting.rules.gradient(setting.recipe, setting.dtype)
    if x_dtype is None and weight_dtype is None:
        return None, None
    shape = (*(() if offsets is None else offsets.shape), grad.shape[1], _width(kept, setting))
    if not all([size > 0 for size in shape]):  # noqa: C419 (for Dynamo)
        if x_dtype is not None:
            grad_x = grad.new_zeros((*unfolded.shape[:-1], shape[-1]), dtype=x_dtype)
        return grad_x, None if weight_dtype is None else grad.new_zeros(shape, dtype=weight_dtype)

    if x_dtype is not None:
        assert kept.weight is not None
        weight, factors = transposed_weight(kept.weight, kept.weight_scale, setting)
    if block is not None:
        rows, columns = quantize_both_ways(
            grad,
            offsets,
            scaling._replace(block=block),
            rows=x_dtype is not None and setting.recipe.input_block == block,
            columns=weight_dtype is not None and not setting.wide_weight_gradient,
            factors=factors,
        )
    if x_dtype is not None and weight is not None:
        quantized = None if setting.recipe.input_block is None else scaling
        blocked = grad if unfolded.ndim == 1 else unfolded  # blocks lie over matrices
        a = _left_operand(blocked, factors, offsets, quantized) if rows is None else rows
        if offsets is None:
            grad_x = dense_gemm(a, weight, None, x_dtype).view(*unfolded.shape[:-1], shape[-1])
        else:
            grad_x = m_grouped_gemm(a, weight, offsets, None, x_dtype)
        del a, rows, weight  # before the weight's gradient is allocated
    if weight_dtype is not None:
        grad_weight = _weight_gradient(grad, columns, kept, setting, weight_dtype)
    return grad_x, grad_weight


def _width(kept: Kept, setting: Setting) -> int:
    """K, from what is kept, since Dynamo cannot hand on dynamic sizes in another way."""
    data, scale, layout = kept.weight, kept.weight_scale, setting.weight_layout
    if data is None:
        data, scale, layout = kept.x, kept.x_scale, setting.x_layout
        if data is not None and scale is not None and layout is None:
            return data.shape[0]
    assert data is not None
    return (data if scale is None or not layout else from_parts(data, scale, layout)).shape[-1]


def transposed_weight(
    source: Tensor, scale: Tensor | None, setting: Setting
) -> tuple[QTensor, Tensor | None]:
    """The forward pass's codes as [K, N], and any scales that must go into the gradient instead.

    A row's scale changes along the sum here. Quantising the codes again would cost 2 dB.
    """
    recipe, rules, dtype, *_ = setting
    own_block = rules.backward_block(recipe)
    block = weight_block_of(source, own_block or recipe.weight_block)
    if setting.weight_layout is not None and scale is not None:
        codes = from_parts(source, scale, setting.weight_layout).unshuffle()
        source, block, dtype = codes.data, codes.block, codes.dtype
    elif scale is None or own_block is not None:
        codes = quantize_weight(source, rules.weight(recipe, dtype)._replace(block=block))
        source, scale = codes.data, codes.scale
    if block != "row" and (block != "outer" or source.ndim == 3):
        return transpose(source, scale, block, dtype), None
    data, factors, one = transposer(source, scale, block, dtype, True)
    assert one is not None
    return QTensor(data, one, "tensor"), factors


def _left_operand(
    grad: Tensor, factors: Tensor | None, offsets: Tensor | None, scaling: Scaling | None
) -> Tensor | QTensor:
    """The gradient times `factors`, quantised as the input was."""
    given_dtype = grad.dtype
    if factors is not None:
        if offsets is not None:
            owners = group_of_each_row(offsets, grad.shape[0])
            factors = factors[owners.clamp(max=offsets.shape[0] - 1)]
        grad = grad * factors  # in float32, since float16 lacks the range
    if scaling is None:
        return grad.bfloat16() if given_dtype == torch.bfloat16 else grad
    return quantize_as(without_unused_rows(grad, offsets, scaling.block), scaling)


def _weight_gradient(
    grad: Tensor, grad_columns: Columns | None, kept: Kept, setting: Setting, dtype: torch.dtype
) -> Tensor:
    (offsets, x, x_scale, *_), block = kept, setting.columns_block
    groups = None if offsets is None else Groups(offsets, grad.shape[0])
    assert x is not None
    columns = None if x_scale is None or setting.x_layout else Columns(x, x_scale)
    if columns is None:
        if x_scale is not None:
            x = from_parts(x, x_scale, setting.x_layout).dequantize()
        recipe, rules = setting[:2]
        x, scaling = as_matrix(x), rules.input(recipe, setting.dtype)
        if setting.wide_weight_gradient:
            # Float16 lacks the range for a sum over tokens.
            is_bfloat16 = grad.dtype == torch.bfloat16
            wide = grad.dtype if is_bfloat16 else torch.promote_types(x.dtype, dtype)
            if groups is not None:
                return multiply_float_columns(grad.to(wide), x.to(wide), groups, dtype)
            return grad.T.to(wide) @ x.to(wide)
        if block is None:
            a = quantize_column_blocks(grad, offsets, rules.gradient(recipe, setting.dtype))
            b = quantize_column_blocks(x, offsets, scaling)
            return multiply_column_blocks(a, b, groups, dtype)
        _, columns = quantize_both_ways(x, offsets, scaling._replace(block=block), rows=False)
    assert columns and grad_columns and block  # noqa: PT018
    return multiply_columns(grad_columns, columns, groups, block, dtype)
