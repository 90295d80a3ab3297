"""The forward pass of a layer, and what it keeps for its gradients.

It keeps no more than an ordinary layer does. The weight's codes are made again from the weight, and
the input is kept as transposed codes only where those, padded and with all scales, are smaller.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from fp8kit.blocks import Block, block_extents, spread
from fp8kit.formats import FORMATS
from fp8kit.nn.backward_pass import Kept, Setting
from fp8kit.nn.inputs import (
    input_scaling,
    needs_gradient,
    quantize_input,
    quantize_weight,
    without_unused_rows,
    working_dtype,
)
from fp8kit.ops.gemm.dense import dense_gemm
from fp8kit.ops.gemm.grouped import m_grouped_gemm
from fp8kit.ops.gemm.operands import as_matrix
from fp8kit.ops.gemm.quantizing import quantizing_gemm
from fp8kit.ops.quantize.both_ways import Columns, columns_bytes, quantize_both_ways
from fp8kit.tensor import QTensor, parts_of

Forward = tuple[Tensor, tuple[Setting, Kept] | None]  # the latter if a gradient is needed


def forward_pass(
    x: Tensor | QTensor,
    weight: Tensor | QTensor,
    offsets: Tensor | None,
    bias: Tensor | None,
    setting: Setting,
    input_scale: Tensor | float | None,
    out_dtype: torch.dtype,
    is_trained: bool,  # the weight needs a gradient, also if it comes as codes
) -> Forward:
    codes = weight
    if isinstance(codes, Tensor):
        codes = quantize_weight(codes, setting.rules.weight(setting.recipe, setting.dtype))
    keeps_columns = (
        is_trained
        and not setting.wide_weight_gradient
        and _columns_are_smaller(x, offsets, setting.columns_block, codes)
    )
    a = columns = None
    if isinstance(x, Tensor) and not setting.in_fp8 and _is_one_row(x):
        how = input_scaling(x, setting.recipe, setting.dtype, input_scale, setting.rules)
        is_regrouped = setting.recipe.is_regrouped and input_scale is None
        result = quantizing_gemm(x, *how, codes, bias, out_dtype, is_regrouped)
    else:
        a, columns = _quantized_input(x, offsets, setting, input_scale, keeps_columns)
        if offsets is None:
            result = dense_gemm(a, codes, bias, out_dtype)
            result = result if a.ndim == x.ndim else result.view(*x.shape[:-1], codes.shape[0])
        else:
            result = m_grouped_gemm(a, codes, offsets, bias, out_dtype)
    if not (is_trained or needs_gradient(x) or needs_gradient(bias)):
        return result, None

    kept_x: tuple[Any, ...] = (*(columns or (None, None)), None)
    kept_weight: tuple[Any, ...] = None, None, None
    if is_trained and columns is None:
        clamping = None if input_scale is None else a
        kept_x = (
            parts_to_keep(x)
            if isinstance(x, QTensor)
            else (_input_to_keep(x, clamping), None, None)
        )
    if needs_gradient(x) and isinstance(weight, QTensor):
        kept_weight = parts_to_keep(weight)
    elif needs_gradient(x):
        # A compiler would merge the second search for scales with the first, and keep the codes.
        keeps_scales = columns is not None or torch.compiler.is_compiling()
        kept_weight = weight, codes.scale if keeps_scales else None, None
    tensors = (offsets, *kept_x[:2], *kept_weight[:2])
    kept = Kept(*[None if each is None else each.detach() for each in tensors])
    return result, (setting._replace(x_layout=kept_x[2], weight_layout=kept_weight[2]), kept)


def parts_to_keep(tensor: QTensor) -> tuple[Tensor, Tensor, Any]:
    """Dynamo cannot hand the shape of preshuffled codes on to a backward pass."""
    return parts_of(tensor.unshuffle() if torch.compiler.is_compiling() else tensor)


def _is_one_row(x: Tensor) -> bool:
    """A compiled graph keeps its quantisers apart, so that layers can share them."""
    return not torch.compiler.is_compiling() and math.prod(x.shape[:-1]) == 1


def _columns_are_smaller(
    x: Tensor | QTensor, offsets: Tensor | None, block: Block | None, weight: QTensor
) -> bool:
    if isinstance(x, QTensor) or block is None:
        return False
    rows, cols = math.prod(x.shape[:-1]), x.shape[-1]
    size = columns_bytes(rows, cols, None if offsets is None else offsets.shape[0], block)
    smaller = size + 4 * weight.scale.numel() < rows * cols * _narrowest_dtype(x).itemsize
    if not torch.compiler.is_compiling():
        return smaller
    from torch.fx.experimental.symbolic_shapes import guard_or_true  # slow to load

    return guard_or_true(smaller)  # a number of rows that depends on data is taken to be large


def _quantized_input(
    x: Tensor | QTensor,
    offsets: Tensor | None,
    setting: Setting,
    input_scale: Tensor | float | None,
    with_columns: bool,
) -> tuple[Tensor | QTensor, Columns | None]:
    (recipe, rules, dtype, in_fp8, *_), columns_block = setting, setting.columns_block
    block, no_groups = recipe.input_block, offsets is not None and offsets.shape[0] == 0
    if (
        isinstance(x, QTensor)
        or block is None
        or input_scale is not None
        or no_groups
        or not in_fp8
    ):
        return quantize_input(x, recipe, dtype, input_scale, rules), None
    rows = columns = None
    if columns_block is not None:
        scaling = rules.input(recipe, dtype)._replace(block=columns_block)
        rows, columns = quantize_both_ways(
            as_matrix(x), offsets, scaling, rows=block == columns_block, columns=with_columns
        )
    if rows is not None:
        return rows, columns
    x = without_unused_rows(x, offsets, block)
    return quantize_input(x, recipe, dtype, None, rules), columns


def _input_to_keep(x: Tensor, statically_scaled: object) -> Tensor:
    """Where a static scale made the input saturate, the weight's gradient must see that too."""
    values = x.detach()
    if isinstance(statically_scaled, QTensor):
        extents = block_extents(statically_scaled.block, x.shape)
        limit = spread(statically_scaled.scale, extents, x.shape)
        limit = limit * FORMATS[statically_scaled.dtype].max_value
        values = torch.where(values.isinf(), values, values.clamp(-limit, limit))
    return values.to(_narrowest_dtype(x))


def _narrowest_dtype(x: Tensor) -> torch.dtype:
    return working_dtype(x) if x.dtype == torch.float32 else x.dtype
