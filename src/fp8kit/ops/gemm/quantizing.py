"""The product of one row of floats with a frozen weight, in one launch where that is faster."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from fp8kit.backends import load_portable, plan_context
from fp8kit.backends.arguments import QuantizingProduct, problem_of
from fp8kit.ops.gemm.dense import launch_gemm
from fp8kit.ops.gemm.operands import as_operand
from fp8kit.ops.quantize.plain import quantize_as
from fp8kit.plans.gemv import plan_dense_gemv
from fp8kit.runtime import operator, planned
from fp8kit.scales import Scaling
from fp8kit.tensor import QTensor

_SHORT_BLOCK = (1, 128)


@operator
def quantizing_gemm(
    x: Tensor,
    scaling: Scaling | None,
    static_scale: Tensor | None,
    weight: QTensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    is_regrouped: bool,
) -> Iterator[Tensor]:
    """Without `scaling`, `x` is not quantised.

    A regrouped layer's input may take any shorter block, which spares a pass over the row.
    """
    yield (out := x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=out_dtype))
    b, context = as_operand(weight), plan_context(x.device)
    problem = problem_of(b, b, None, out_dtype)
    in_gemv = scaling._replace(block=_SHORT_BLOCK) if scaling and is_regrouped else scaling
    is_static = static_scale is not None
    tile = planned(plan_dense_gemv, problem, in_gemv, is_static, context)
    if tile is None:
        a = x if scaling is None else quantize_as(x, scaling, static_scale)
        launch_gemm(None, as_operand(a), b, bias, out)
    else:
        static = None if static_scale is None else static_scale.reshape(())
        product = QuantizingProduct(b, bias, in_gemv, static)
        load_portable(x.device).gemv(x.contiguous(), product, out, tile)
