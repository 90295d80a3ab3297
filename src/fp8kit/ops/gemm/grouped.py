"""grouped_gemm: a product for each group of rows, as a mixture of experts needs."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from fp8kit.backends import load_backend, plan_context
from fp8kit.backends.arguments import Groups, Operand, problem_of
from fp8kit.ops.gemm.checks import (
    check_bias_and_out_dtype,
    check_grouped_operands,
    check_offsets,
    check_quantized,
)
from fp8kit.ops.gemm.operands import as_operand, as_stack
from fp8kit.plans.grouped import GroupedProblem, plan_grouped
from fp8kit.plans.plan import Plan
from fp8kit.runtime import operator, planned, replayed
from fp8kit.tensor import QTensor

_MOST_STACKED_ROWS = 2**30


@replayed
def grouped_gemm(
    a: QTensor,
    b: QTensor,
    offsets: Tensor,
    *,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    fast_accum: bool = False,
) -> Tensor:
    """`a[start:end] @ b[e].T + bias[e]` for each group, with `a` of [M, K] and `b` of [E, N, K].

    `offsets` is int32 [E], on the operands' device: each group's end row. Groups may have any size,
    and rows past the last one give zeros. The offsets are never read on the host, so a bad one
    cannot raise: it counts as no less than those before it, and no more than M.
    """
    check_quantized("a", a)
    check_quantized("b", b)
    check_grouped_operands(a, b)
    check_offsets(offsets, b.shape[0], b.device)
    check_bias_and_out_dtype(b, bias, out_dtype)
    return m_grouped_gemm(a, b, offsets, bias, out_dtype, bool(fast_accum))


@operator
def m_grouped_gemm(
    a: QTensor | Tensor,
    b: QTensor,
    offsets: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    fast_accum: bool = False,
) -> Iterator[Tensor]:
    """`a` may also be activations that are not quantised."""
    yield (out := b.data.new_empty((a.shape[0], b.shape[1]), dtype=out_dtype))
    groups = Groups(offsets, a.shape[0])
    launch_grouped_gemm(None, as_grouped_rows(a), as_stack(b), groups, bias, out, fast_accum)


@operator
def k_grouped_gemm(
    a: Operand, b: Operand, groups: Groups, out_dtype: torch.dtype, fast_accum: bool = False
) -> Iterator[Tensor]:
    """[E, M, N], from operands of [M, padded K] and [N, padded K] with scales for each group."""
    shape = groups.offsets.shape[0], a.data.shape[0], b.data.shape[0]
    yield (out := a.data.new_empty(shape, dtype=out_dtype))
    launch_grouped_gemm(None, a, b, groups, None, out, fast_accum)


def as_grouped_rows(a: QTensor | Tensor) -> Operand:
    """A group may start inside a strip of preshuffled rows, so those are copied."""
    return as_operand(a.unshuffle() if isinstance(a, QTensor) else a)


def grouped_problem_of(
    a: Operand, b: Operand, groups: int, out_dtype: torch.dtype
) -> GroupedProblem:
    problem = problem_of(a, b, None, out_dtype)
    if b.data.ndim == 2:
        return GroupedProblem(problem, groups, "k", groups * problem.m < _MOST_STACKED_ROWS)
    group_stride, row_stride, _ = b.data.stride()
    stacked = (
        group_stride % max(row_stride, 1) == 0
        and groups * group_stride < _MOST_STACKED_ROWS * row_stride
    )
    return GroupedProblem(problem, groups, "m", stacked)


def launch_grouped_gemm(
    plan: Plan | None,
    a: Operand,
    b: Operand,
    groups: Groups,
    bias: Tensor | None,
    out: Tensor,
    fast_accum: bool = False,
) -> None:
    if plan is None:
        problem = grouped_problem_of(a, b, groups.offsets.shape[0], out.dtype)
        plan = planned(plan_grouped, problem, plan_context(out.device))
    backend = load_backend(plan.backend, out.device)
    if a.data.numel() == 0 or b.data.numel() == 0:
        backend = load_backend("reference", out.device)  # no products, only the bias or zeros
    if out.numel():
        backend.grouped_gemm(a, b, groups, bias, out, plan, fast_accum)
