"""explain: the plan for a product, without running it."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from fp8kit.backends import plan_context
from fp8kit.backends.arguments import problem_of
from fp8kit.checks import OUTPUT_DTYPES, check_tensor
from fp8kit.devices import Target, architecture_of, device_of
from fp8kit.ops.gemm.checks import (
    check_bias_and_out_dtype,
    check_grouped_operands,
    check_operands,
    check_quantized,
)
from fp8kit.ops.gemm.dense import plan_on
from fp8kit.ops.gemm.grouped import as_grouped_rows, grouped_problem_of
from fp8kit.ops.gemm.operands import as_operand, as_stack, needs_unshuffling
from fp8kit.plans.gemm import PlanContext, plan_gemm
from fp8kit.plans.grouped import plan_grouped
from fp8kit.plans.plan import Plan
from fp8kit.plans.selection import current_preference
from fp8kit.tensor import QTensor


def explain(
    a: QTensor | Tensor,
    b: QTensor,
    *,
    target: Target = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
) -> Plan:
    """How `gemm(a, b)` would run on the operands' device, or on `target`, such as "gfx942".

    With `b` of [E, N, K] it is `grouped_gemm`'s plan, which does not depend on the offsets.
    A plain tensor as `a` stands for the activations of a weight-only `linear`. For an
    architecture's name there is no card, and so neither a checked library nor a tuning file.
    """
    if isinstance(a, Tensor):
        check_tensor("a", a, OUTPUT_DTYPES)
    else:
        check_quantized("a", a)
    check_quantized("b", b)
    (check_grouped_operands if b.ndim == 3 else check_operands)(a, b)
    check_bias_and_out_dtype(b, bias, out_dtype)
    device = a.device if target is None else device_of(target)
    if device is None:
        context = PlanContext(architecture_of(target), current_preference())
    else:
        context = plan_context(device)
    if b.ndim == 3:
        grouped = grouped_problem_of(as_grouped_rows(a), as_stack(b), b.shape[0], out_dtype)
        return plan_grouped(grouped, context)
    problem = problem_of(as_operand(a), as_operand(b), bias, out_dtype)
    plan = plan_gemm(problem, context) if device is None else plan_on(device, problem)
    if any(isinstance(side, QTensor) and needs_unshuffling(side) for side in (a, b)):
        note = "preshuffled codes that are no dense matrix are first copied into ordinary order"
        return replace(plan, reason=f"{plan.reason}; {note}")
    return plan
