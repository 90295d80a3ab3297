"""explain: the plan for a product, without running it."""

from __future__ import annotations

from dataclasses import replace

from torch import Tensor

from fp8kit.checks import OUTPUT_DTYPES, check_tensor
from fp8kit.devices import Target, architecture_of
from fp8kit.ops.dispatch import situation
from fp8kit.ops.operands import as_operand, check_operands, check_quantized, describe
from fp8kit.plans.gemm import plan_gemm
from fp8kit.plans.plan import Plan
from fp8kit.plans.selection import current_preference
from fp8kit.tensor import QTensor


def explain(a: QTensor | Tensor, b: QTensor, *, target: Target = None) -> Plan:
    """How `gemm(a, b)` would run on the operands' device, or on `target`, such as "gfx942".

    A plain tensor as `a` stands for the activations of a weight-only `linear`.
    """
    if isinstance(a, Tensor):
        check_tensor("a", a, OUTPUT_DTYPES)
    else:
        check_quantized("a", a)
    check_quantized("b", b)
    check_operands(a, b)
    product = describe(as_operand(a), as_operand(b))
    if target is None:
        plan = plan_gemm(product, *situation(a.device))
    else:
        plan = plan_gemm(product, architecture_of(target), current_preference())
    if b.preshuffled or (isinstance(a, QTensor) and a.preshuffled):
        note = "preshuffled codes are first copied back into ordinary order"
        return replace(plan, reason=f"{plan.reason}; {note}")
    return plan
