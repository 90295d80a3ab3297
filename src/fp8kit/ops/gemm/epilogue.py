"""An epilogue on its own and after a dense product, as the ONNX runner fuses them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fp8kit.backends import backend_for, load_hopper
from fp8kit.backends.arguments import empty_in_order, memory_order, problem_of
from fp8kit.backends.epilogues import Epilogue, Results
from fp8kit.ops.gemm.dense import launch_gemm, plan_on
from fp8kit.ops.gemm.operands import as_operand
from fp8kit.runtime import operator
from fp8kit.tensor import QTensor


def allocate_results(
    like: Tensor,
    shape: Sequence[int],
    order: Sequence[int],
    values_dtype: torch.dtype | None,
    epilogue: Epilogue,
) -> Results:
    """`order` lists the axes from the outermost in memory to the innermost."""
    codes_dtype = None if epilogue.encoding is None else epilogue.encoding.dtype
    values, codes = (
        None if dtype is None else empty_in_order(like, shape, order, dtype)
        for dtype in (values_dtype, codes_dtype)
    )
    return Results(values, codes)


def in_layout_of(out: Results, epilogue: Epilogue) -> Epilogue:
    if epilogue.residual is None:
        return epilogue
    return epilogue._replace(residual=_laid_out_as(out.either, epilogue.residual))


@operator
def finish(x: Tensor, epilogue: Epilogue, values_dtype: torch.dtype | None) -> Iterator[Results]:
    """The results keep the order that the axes of `x` have in memory."""
    yield (out := allocate_results(x, x.shape, memory_order(x), values_dtype, epilogue))
    _finish(x, epilogue, out)


@operator
def gemm_with_epilogue(
    a: QTensor,
    b: QTensor,
    bias: Tensor | None,
    epilogue: Epilogue,
    float_dtype: torch.dtype,
    wants_values: bool,
) -> Iterator[Results]:
    """`gemm`, whose result is rounded to `float_dtype` if it is stored."""
    shape, values_dtype = (*a.shape[:-1], b.shape[0]), float_dtype if wants_values else None
    yield (out := allocate_results(a.data, shape, range(len(shape)), values_dtype, epilogue))
    left, right = as_operand(a), as_operand(b)
    problem = problem_of(left, right, bias, float_dtype)
    plan = plan_on(a.device, problem)
    is_one_launch = plan.kernel == "persistent" and plan.splits == 1 and not plan.copied
    can_encode = is_one_launch and problem.n % 16 == 0
    if out.values is None and epilogue.residual is None and can_encode and out.either.numel():
        matrix = out.either.view(problem.m, problem.n)
        load_hopper(a.device).encoding_gemm(left, right, bias, epilogue, matrix, plan)
        return
    sums = out.values if epilogue.residual is None and epilogue.activation == "identity" else None
    if sums is None:
        sums = a.data.new_empty(shape, dtype=float_dtype)
    launch_gemm(plan, left, right, bias, sums)
    if sums is not out.values:
        _finish(sums, epilogue, out)
    elif out.codes is not None:
        _finish(sums, epilogue, Results(None, out.codes))


def _finish(x: Tensor, epilogue: Epilogue, out: Results) -> None:
    if x.numel():
        backend_for(x.device).finish(_laid_out_as(out.either, x), in_layout_of(out, epilogue), out)


def _laid_out_as(model: Tensor, tensor: Tensor) -> Tensor:
    axes = zip(model.shape, model.stride(), tensor.stride(), strict=True)
    if all(size == 1 or needed == found for size, needed, found in axes):
        return tensor
    return model.new_empty_strided(model.shape, model.stride(), dtype=tensor.dtype).copy_(tensor)
