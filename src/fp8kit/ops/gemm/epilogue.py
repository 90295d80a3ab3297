"""An epilogue on its own and after a dense product, as the ONNX runner fuses them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fp8kit.backends import load_hopper
from fp8kit.backends.epilogues import Epilogue, Results
from fp8kit.ops.dispatch import backend_for, on_device, plan_context
from fp8kit.ops.gemm.dense import launch_gemm, plan_and_launch
from fp8kit.ops.gemm.operands import as_operand, describe
from fp8kit.plans.gemm import plan_gemm
from fp8kit.plans.plan import Plan
from fp8kit.tensor import QTensor


def allocate_results(
    like: Tensor,
    shape: Sequence[int],
    order: Sequence[int],
    values_dtype: torch.dtype | None,
    epilogue: Epilogue,
) -> Results:
    """`order` lists the axes from the outermost in memory to the innermost."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * torch.sym_max(1, shape[axis])
    codes_dtype = None if epilogue.encoding is None else epilogue.encoding.dtype
    values, codes = (
        None if dtype is None else like.new_empty_strided(shape, strides, dtype=dtype)
        for dtype in (values_dtype, codes_dtype)
    )
    return Results(values, codes)


def in_layout_of(out: Results, epilogue: Epilogue) -> Epilogue:
    if epilogue.residual is None:
        return epilogue
    return epilogue._replace(residual=_laid_out_as(out.either, epilogue.residual))


def finish(x: Tensor, epilogue: Epilogue, values_dtype: torch.dtype | None) -> Results:
    """The results keep the order that the axes of `x` have in memory."""
    strides = x.stride()
    order = sorted(range(x.ndim), key=lambda axis: (strides[axis] != 0, -strides[axis]))
    out = allocate_results(x, x.shape, order, values_dtype, epilogue)
    if x.numel():
        with on_device(x.device):
            source = _laid_out_as(out.either, x)
            backend_for(x.device).finish(source, in_layout_of(out, epilogue), out)
    return out


def gemm_with_epilogue(
    a: QTensor,
    b: QTensor,
    bias: Tensor | None,
    epilogue: Epilogue,
    float_dtype: torch.dtype,
    wants_values: bool,
    plan: Plan | None = None,
) -> Results:
    """`gemm` on checked arguments, whose result is rounded to `float_dtype` if it is stored."""
    left, right, shape = as_operand(a), as_operand(b), (*a.shape[:-1], b.shape[0])
    problem = describe(left, right, bias, float_dtype)
    plan = plan or plan_gemm(problem, plan_context(a.device))
    only_codes = epilogue.encoding is not None and not wants_values and epilogue.residual is None
    can_encode = plan.kernel == "persistent" and plan.splits == 1 and problem.n % 16 == 0
    if only_codes and can_encode and problem.m * problem.n:
        out = allocate_results(left.data, shape, range(len(shape)), None, epilogue)
        with on_device(a.device):
            matrix = out.either.view(problem.m, problem.n)
            load_hopper(a.device).encoding_gemm(left, right, bias, epilogue, matrix, plan)
        return out
    sums = left.data.new_empty(shape, dtype=float_dtype)
    if plan.backend == "vendor":  # which may refuse
        plan_and_launch(left, right, bias, sums)
    else:
        launch_gemm(plan, left, right, bias, sums)
    if epilogue.residual is None and epilogue.activation == "identity":
        codes = None if epilogue.encoding is None else finish(sums, epilogue, None).codes
        return Results(sums if wants_values else None, codes)
    return finish(sums, epilogue, float_dtype if wants_values else None)


def _laid_out_as(model: Tensor, tensor: Tensor) -> Tensor:
    axes = zip(model.shape, model.stride(), tensor.stride(), strict=True)
    if all(size == 1 or needed == found for size, needed, found in axes):
        return tensor
    return torch.empty_like(model, dtype=tensor.dtype).copy_(tensor)
