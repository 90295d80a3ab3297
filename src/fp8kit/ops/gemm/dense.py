"""gemm: the product of two QTensors."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from fp8kit.backends import load_backend
from fp8kit.backends.arguments import Operand
from fp8kit.backends.vendor import Refusal
from fp8kit.backends.vendor_trial import note_refusal
from fp8kit.ops.dispatch import detached, is_traced, on_device, plan_context
from fp8kit.ops.gemm.checks import (
    check_bias_and_out_dtype,
    check_operands,
    check_out,
    check_quantized,
)
from fp8kit.ops.gemm.operands import as_operand, describe, traced_fields, untraced
from fp8kit.ops.inductor import teach_inductor
from fp8kit.ops.repeats import run_or_repeat
from fp8kit.plans.gemm import plan_gemm
from fp8kit.plans.plan import Plan
from fp8kit.tensor import QTensor


def gemm(
    a: QTensor,
    b: QTensor,
    *,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    fast_accum: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """`a @ b.T + bias`, for `a` of shape [..., M, K] and `b` of [N, K], as a Linear stores it.

    Sums, scales and bias are float32, and the result is rounded once. `fast_accum=True` lets sums
    stay in the short accumulator of FP8 units, which is less accurate the longer K is. `out` takes
    the result and must be of type `out_dtype`. There is no gradient: `linear` has one.
    """
    call = functools.partial(_check_and_multiply, a, b, bias, out_dtype, fast_accum, out)
    if out is not None:
        return call()
    return run_or_repeat(call, (a, b, bias), ("gemm", out_dtype, fast_accum))


def _check_and_multiply(
    a: QTensor,
    b: QTensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    fast_accum: bool,
    out: Tensor | None,
) -> Tensor:
    check_quantized("a", a)
    check_quantized("b", b)
    check_operands(a, b)
    check_bias_and_out_dtype(b, bias, out_dtype)
    if out is not None:
        check_out(out, (*a.shape[:-1], b.shape[0]), out_dtype, a.device)
    return multiply(a, b, bias, out_dtype, fast_accum, out)


def multiply(
    a: QTensor | Tensor,
    b: QTensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    fast_accum: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """`gemm` on checked arguments. `a` may also be activations that are not quantised."""
    bias = None if bias is None else detached(bias)
    shape = (*a.shape[:-1], b.shape[0])
    a_tensors = (a,) if isinstance(a, Tensor) else (a.data, a.scale)
    if is_traced(*a_tensors, b.data, b.scale, bias, out):
        result = _multiply_traced(a, b, bias, out_dtype, fast_accum).view(shape)
        return result if out is None else out.copy_(result)

    left, right = as_operand(a), as_operand(b)
    if out is not None and _can_write_directly(out, bias):
        plan_and_launch(left, right, bias, out, fast_accum)
        torch.autograd.graph.increment_version(out)
        return out
    result = left.data.new_empty(shape, dtype=out_dtype)
    plan_and_launch(left, right, bias, result, fast_accum)
    return result if out is None else out.copy_(result)


def _can_write_directly(out: Tensor, bias: Tensor | None) -> bool:
    if bias is not None and bias.untyped_storage().data_ptr() == out.untyped_storage().data_ptr():
        return False
    return out.ndim <= 2 or out.is_contiguous()


def plan_and_launch(
    a: Operand, b: Operand, bias: Tensor | None, out: Tensor, fast_accum: bool = False
) -> None:
    problem, context = describe(a, b, bias, out.dtype), plan_context(out.device)
    try:
        launch_gemm(plan_gemm(problem, context), a, b, bias, out, fast_accum)
    except Refusal as refusal:  # the new plan raises if the library was asked for by name
        context = context._replace(trial=note_refusal(out.device, problem, refusal))
        launch_gemm(plan_gemm(problem, context), a, b, bias, out, fast_accum)


def launch_gemm(
    plan: Plan, a: Operand, b: Operand, bias: Tensor | None, out: Tensor, fast_accum: bool = False
) -> None:
    backend = load_backend(plan.backend, out.device)
    if out.numel():
        matrix = out if out.ndim == 2 else out.view(-1, b.data.shape[0])
        with on_device(out.device):
            backend.gemm(a, b, bias, matrix, plan, fast_accum)


def _multiply_traced(
    a: QTensor | Tensor, b: QTensor, bias: Tensor | None, out_dtype: torch.dtype, fast_accum: bool
) -> Tensor:
    left, a_shape = traced_fields(as_operand(a), a)
    right, b_shape = traced_fields(as_operand(b), b)
    result: Tensor = _traced_gemm(*left, *right, bias, out_dtype, fast_accum, a_shape, b_shape)
    return result


@torch.library.custom_op("fp8kit::gemm", mutates_args=())
def _traced_gemm(
    a: Tensor,
    a_scale: Tensor | None,
    a_block_rows: int | None,
    a_block_cols: int | None,
    b: Tensor,
    b_scale: Tensor | None,
    b_block_rows: int | None,
    b_block_cols: int | None,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    fast_accum: bool,
    a_unshuffled_shape: list[int] | None = None,
    b_unshuffled_shape: list[int] | None = None,
) -> Tensor:
    left = untraced(Operand(a, a_scale, a_block_rows, a_block_cols), a_unshuffled_shape)
    right = untraced(Operand(b, b_scale, b_block_rows, b_block_cols), b_unshuffled_shape)
    out = a.new_empty((len(left.data), len(right.data)), dtype=out_dtype)
    plan_and_launch(left, right, bias, out, fast_accum)
    return out


@_traced_gemm.register_fake
def _(  # type: ignore[no-untyped-def]
    a, a_scale, a_rows, a_cols, b, b_scale, b_rows, b_cols, bias, out_dtype, fast_accum,
    a_shape=None, b_shape=None,
):  # fmt: skip
    if torch._guards.TracingContext.try_get():  # under torch.compile, not just on fake tensors
        teach_inductor()
    return a.new_empty(((a_shape or a.shape)[0], (b_shape or b.shape)[0]), dtype=out_dtype)
