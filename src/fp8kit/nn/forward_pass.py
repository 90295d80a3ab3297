"""The forward pass of a layer whose gradients are FP8 products, and what it keeps for them.

It keeps no more than an ordinary layer does. The weight's codes are made again from the weight, and
the input is kept as transposed codes only where those, padded and with all scales, are smaller.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fp8kit.backends.arguments import Sharing
from fp8kit.blocks import block_extents, spread
from fp8kit.formats import FORMATS
from fp8kit.nn.backward_pass import Kept, Setting, with_fp8_gradients
from fp8kit.nn.frozen_gradients import needs_gradient
from fp8kit.nn.inputs import quantize_input, quantize_weight, without_unused_rows, working_dtype
from fp8kit.ops.dispatch import detached
from fp8kit.ops.gemm.dense import multiply
from fp8kit.ops.gemm.grouped import multiply_groups
from fp8kit.ops.gemm.operands import as_matrix
from fp8kit.ops.quantize.both_ways import (
    BLOCK_OF,
    Columns,
    columns_bytes,
    quantize_both_ways,
    sharing_for,
)
from fp8kit.recipes import Recipe, TrainingRules
from fp8kit.tensor import QTensor


def fp8_layer(
    x: Tensor | QTensor,
    weight: Tensor | None,
    qweight: QTensor | None,
    offsets: Tensor | None,
    bias: Tensor | None,
    recipe: Recipe,
    rules: TrainingRules,
    dtype: torch.dtype,
    input_scale: Tensor | float | None,
    out_dtype: torch.dtype,
) -> Tensor:
    """`weight` gets the gradient and `qweight` is multiplied. Either may be None, but not both."""
    setting, codes = Setting(recipe, rules, dtype, sharing_for(recipe.input_block)), qweight
    if codes is None:
        assert weight is not None
        codes = quantize_weight(weight, recipe.weight_block, dtype, setting.limits)
    keeps_columns = (
        needs_gradient(weight)
        and not setting.wide_weight_gradient
        and _columns_are_smaller(x, offsets, setting.sharing, codes)
    )
    a, columns = _quantized_input(x, offsets, setting, input_scale, keeps_columns)
    if offsets is None:
        result = multiply(a, codes, bias, out_dtype).view(*x.shape[:-1], codes.shape[0])
    else:
        result = multiply_groups(a, codes, offsets, bias, out_dtype)
    if not (needs_gradient(x) or needs_gradient(weight) or needs_gradient(bias)):
        return result

    kept = Kept(result.new_empty((0, *codes.shape)), offsets, columns=columns)
    if needs_gradient(weight) and columns is None:
        kept = kept._replace(x=_input_to_keep(x, None if input_scale is None else a))
    if needs_gradient(x) and qweight is not None:
        kept = kept._replace(weight=qweight)
    elif needs_gradient(x):
        # A compiler would merge the second search for scales with the first, and keep the codes.
        keeps_scales = columns is not None or torch.compiler.is_compiling()
        kept = kept._replace(weight=weight, weight_scale=codes.scale if keeps_scales else None)
    return with_fp8_gradients(result, x, weight, bias, kept, setting)


def _columns_are_smaller(
    x: Tensor | QTensor, offsets: Tensor | None, sharing: Sharing | None, weight: QTensor
) -> bool:
    if isinstance(x, QTensor) or sharing is None:
        return False
    rows, cols = math.prod(x.shape[:-1]), x.shape[-1]
    size = columns_bytes(rows, cols, None if offsets is None else offsets.shape[0], sharing)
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
    recipe, rules, dtype, sharing = setting
    block, no_groups = recipe.input_block, offsets is not None and offsets.shape[0] == 0
    if isinstance(x, QTensor) or block is None or input_scale is not None or no_groups:
        return quantize_input(x, recipe, dtype, input_scale, rules), None
    rows = columns = None
    if sharing is not None:
        rows, columns = quantize_both_ways(
            as_matrix(detached(x)),
            offsets,
            dtype,
            sharing,
            setting.input_limits,
            rows=block == BLOCK_OF[sharing],
            columns=with_columns,
        )
    if rows is not None:
        return rows, columns
    x = without_unused_rows(x, offsets, block)
    return quantize_input(x, recipe, dtype, None, rules), columns


def _input_to_keep(x: Tensor | QTensor, statically_scaled: object) -> Tensor | QTensor:
    """Where a static scale made the input saturate, the weight's gradient must see that too."""
    if isinstance(x, QTensor):
        return x
    values = x.detach()
    if isinstance(statically_scaled, QTensor):
        extents = block_extents(statically_scaled.block, x.shape)
        limit = spread(statically_scaled.scale, extents, x.shape)
        limit = limit * FORMATS[statically_scaled.dtype].max_value
        values = torch.where(values.isinf(), values, values.clamp(-limit, limit))
    return values.to(_narrowest_dtype(x))


def _narrowest_dtype(x: Tensor) -> torch.dtype:
    return working_dtype(x) if x.dtype == torch.float32 else x.dtype
