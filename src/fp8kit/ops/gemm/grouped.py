"""grouped_gemm: a product for each group of rows, as a mixture of experts needs."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from fp8kit.backends import load_backend
from fp8kit.backends.arguments import Groups, Operand
from fp8kit.devices import architecture_of
from fp8kit.ops.dispatch import detached, is_traced, on_device, preference_for
from fp8kit.ops.gemm.checks import (
    check_bias_and_out_dtype,
    check_grouped_operands,
    check_offsets,
    check_quantized,
)
from fp8kit.ops.gemm.operands import as_operand, as_stack, describe, traced_fields, untraced
from fp8kit.plans.gemm import PlanContext
from fp8kit.plans.grouped import GroupedProblem, plan_grouped
from fp8kit.plans.plan import Plan
from fp8kit.tensor import QTensor

_MOST_STACKED_ROWS = 2**30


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
    return multiply_groups(a, b, offsets, bias, out_dtype, fast_accum)


def multiply_groups(
    a: QTensor | Tensor,
    b: QTensor,
    offsets: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    fast_accum: bool = False,
) -> Tensor:
    """`grouped_gemm` on checked arguments. `a` may also be activations that are not quantised."""
    left = as_grouped_rows(a)[:4]
    right, b_shape = traced_fields(as_stack(b), b)
    bias = None if bias is None else detached(bias)
    traced = is_traced(*left[:2], *right[:2], offsets, bias)
    run: Callable[..., Tensor] = _traced_grouped_gemm if traced else _plan_and_launch
    result: Tensor = run(*left, *right, offsets, None, bias, out_dtype, fast_accum, b_shape)
    return result


def multiply_along_groups(
    a: Operand, b: Operand, groups: Groups, out_dtype: torch.dtype, fast_accum: bool = False
) -> Tensor:
    """[E, M, N], from operands of [M, padded K] and [N, padded K] with scales for each group."""
    run = _traced_grouped_gemm if is_traced(*a[:2], *b[:2], groups.offsets) else _plan_and_launch
    result: Tensor = run(*a[:4], *b[:4], *groups, None, out_dtype, fast_accum, None)
    return result


def as_grouped_rows(a: QTensor | Tensor) -> Operand:
    """A group may start inside a strip of preshuffled rows, so those are copied."""
    return as_operand(a.unshuffle() if isinstance(a, QTensor) else a)


def describe_grouped(a: Operand, b: Operand, groups: int, out_dtype: torch.dtype) -> GroupedProblem:
    problem = describe(a, b, None, out_dtype)
    if b.data.ndim == 2:
        return GroupedProblem(problem, groups, "k", groups * problem.m < _MOST_STACKED_ROWS)
    group_stride, row_stride, _ = b.data.stride()
    stacked = (
        group_stride % max(row_stride, 1) == 0
        and groups * group_stride < _MOST_STACKED_ROWS * row_stride
    )
    return GroupedProblem(problem, groups, "m", stacked)


def launch_grouped_gemm(
    plan: Plan,
    a: Operand,
    b: Operand,
    groups: Groups,
    bias: Tensor | None,
    out: Tensor,
    fast_accum: bool = False,
) -> None:
    backend = load_backend(plan.backend, out.device)
    if a.data.numel() == 0 or b.data.numel() == 0:
        backend = load_backend("reference", out.device)  # no products, only the bias or zeros
    if out.numel():
        with on_device(out.device):
            backend.grouped_gemm(a, b, groups, bias, out, plan, fast_accum)


def _allocate(  # type: ignore[no-untyped-def]
    a, a_scale, a_rows, a_cols, b, b_scale, b_rows, b_cols, offsets, unpadded_k, bias, out_dtype,
    fast_accum, b_shape,
) -> Tensor:  # fmt: skip
    shape = (a.shape[0], (b_shape or b.shape)[-2])
    groups = () if unpadded_k is None else offsets.shape
    out: Tensor = a.new_empty((*groups, *shape), dtype=out_dtype)
    return out


def _plan_and_launch(
    a: Tensor,
    a_scale: Tensor | None,
    a_block_rows: int | None,
    a_block_cols: int | None,
    b: Tensor,
    b_scale: Tensor | None,
    b_block_rows: int | None,
    b_block_cols: int | None,
    offsets: Tensor,
    unpadded_k: int | None,  # given if the groups lie along K
    bias: Tensor | None,
    out_dtype: torch.dtype,
    fast_accum: bool,
    b_unshuffled_shape: list[int] | None,
) -> Tensor:
    left = Operand(a, a_scale, a_block_rows, a_block_cols)
    right = untraced(Operand(b, b_scale, b_block_rows, b_block_cols), b_unshuffled_shape)
    out = _allocate(*left[:4], *right[:4], offsets, unpadded_k, bias, out_dtype, False, None)
    context = PlanContext(architecture_of(a.device), preference_for(a.device))
    plan = plan_grouped(describe_grouped(left, right, len(offsets), out_dtype), context)
    groups = Groups(offsets, len(left.data) if unpadded_k is None else unpadded_k)
    launch_grouped_gemm(plan, left, right, groups, bias, out, fast_accum)
    return out


_traced_grouped_gemm = torch.library.custom_op(
    "fp8kit::grouped_gemm", _plan_and_launch, mutates_args=()
)
_traced_grouped_gemm.register_fake(_allocate)
