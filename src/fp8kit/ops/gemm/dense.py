"""gemm: the product of two QTensors."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from fp8kit.backends import load_backend, plan_context
from fp8kit.backends.arguments import Operand, problem_of
from fp8kit.backends.vendor import vendor_trial
from fp8kit.ops.gemm.checks import (
    check_bias_and_out_dtype,
    check_operands,
    check_out,
    check_quantized,
)
from fp8kit.ops.gemm.operands import as_operand
from fp8kit.plans.gemm import PlanContext, may_use_vendor, plan_gemm
from fp8kit.plans.plan import Plan, Problem
from fp8kit.runtime import operator, planned, replayed
from fp8kit.tensor import QTensor


@replayed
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

    Scales may lie between 2^-60 and 2^60. `out_dtype` is bfloat16, float16 or float32. K = 0 gives
    the bias or zeros. The error of FP8 units follows the size of the terms, not of the result, so
    products with fewer than 16 outputs, where that could show, do not use them.
    """
    check_quantized("a", a)
    check_quantized("b", b)
    check_operands(a, b)
    check_bias_and_out_dtype(b, bias, out_dtype)
    if out is None:
        return dense_gemm(a, b, bias, out_dtype, bool(fast_accum))
    check_out(out, (*a.shape[:-1], b.shape[0]), out_dtype, a.device)
    _dense_gemm_into(out, a, b, bias, bool(fast_accum))
    return out


@operator
def dense_gemm(
    a: QTensor | Tensor,
    b: QTensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    fast_accum: bool = False,
) -> Iterator[Tensor]:
    """`a` may also be activations that are not quantised."""
    if torch._guards.TracingContext.try_get():  # under torch.compile, not just on fake tensors
        from fp8kit.ops.inductor import teach_inductor  # which needs this operator

        teach_inductor()
    yield (out := b.data.new_empty((*a.shape[:-1], b.shape[0]), dtype=out_dtype))
    launch_gemm(None, as_operand(a), as_operand(b), bias, out, fast_accum)


@operator
def _dense_gemm_into(
    out: Tensor, a: QTensor, b: QTensor, bias: Tensor | None, fast_accum: bool
) -> Iterator[None]:
    yield None
    holds_bias = bias is not None and _memory_of(bias) == _memory_of(out)
    if not holds_bias and (out.ndim <= 2 or out.is_contiguous()):
        launch_gemm(None, as_operand(a), as_operand(b), bias, out, fast_accum)
    else:
        out.copy_(dense_gemm(a, b, bias, out.dtype, fast_accum))


def _memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def plan_on(device: torch.device, problem: Problem) -> Plan:
    """The first call for a device may try its library."""
    architecture, preference, _, tuning = plan_context(device)
    trial = vendor_trial(device) if may_use_vendor(architecture, preference, tuning) else None
    return planned(plan_gemm, problem, PlanContext(architecture, preference, trial, tuning))


def launch_gemm(
    plan: Plan | None,
    a: Operand,
    b: Operand,
    bias: Tensor | None,
    out: Tensor,
    fast_accum: bool = False,
) -> None:
    """Checks and tuning name a plan. None is the device's own."""
    plan = plan or plan_on(out.device, problem_of(a, b, bias, out.dtype))
    backend = load_backend(plan.backend, out.device)
    if out.numel():
        matrix = out if out.ndim == 2 else out.view(-1, b.data.shape[0])
        backend.gemm(a, b, bias, matrix, plan, fast_accum)
