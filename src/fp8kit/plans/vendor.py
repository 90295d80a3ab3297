"""Which products the vendor's library may be given."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from fp8kit.formats import FORMATS, dtype_name
from fp8kit.plans.plan import Plan, Problem


class VendorCall(NamedTuple):
    """A kind of product, which a library may get right while it gets another wrong."""

    row_scales: bool
    out_dtype: torch.dtype
    bias_dtype: torch.dtype | None

    def __str__(self) -> str:
        bias = "no" if self.bias_dtype is None else dtype_name(self.bias_dtype)
        scales = "row" if self.row_scales else "tensor"
        return f"{scales} scales, {dtype_name(self.out_dtype)} output and {bias} bias"


VENDOR_CALLS = tuple(
    VendorCall(row_scales, out_dtype, bias_dtype)
    for row_scales in (False, True)
    for out_dtype, bias_dtypes in (
        (torch.bfloat16, (None, torch.bfloat16)),
        (torch.float16, (None, torch.float16)),
        (torch.float32, (None,)),
    )
    for bias_dtype in bias_dtypes
)


@dataclass(frozen=True, eq=False)
class VendorTrial:
    """What one device's library did with a small product of each kind, and with later ones."""

    library: str
    faults: Mapping[VendorCall, str]  # the kinds that passed are absent
    refusals: Mapping[Problem, str] = field(default_factory=dict)  # in the library's words


def why_not_vendor_operands(problem: Problem) -> str | None:
    """Why no library is given these operands, though the FP8 units could take them."""
    m, n, k, a, b = problem.m, problem.n, problem.k, problem.a, problem.b
    if a.preshuffled or b.preshuffled:
        return "PyTorch cannot pass it preshuffled codes"
    if any(FORMATS[side.dtype].kind != "e4m3" for side in (a, b)):
        return "it is given E4M3 operands only"
    if problem.block_depths or not {a.block_rows, b.block_rows} <= {None, 1}:
        return "it is given row and tensor scales only"
    if not (problem.dense and a.aligned and b.aligned and k and n % 16 == 0):
        return "it needs contiguous operands, and their addresses, N and K in multiples of 16"
    if max(m * k, n * k, m * n) >= 2**31:
        return "it is given tensors of fewer than 2^31 elements only"
    if _call(problem) not in VENDOR_CALLS:
        return "it takes a bias only in a 16-bit output's own type"
    return None


def vendor_fault(problem: Problem, trial: VendorTrial | None) -> str | None:
    """Why this library is not trusted with a GEMM whose operands it takes."""
    if trial is None:
        return "it is checked first, by a call on the card itself and outside graph capture"
    if problem in trial.refusals:
        return f"{trial.library} refuses this shape: {trial.refusals[problem]}"
    call = _call(problem)
    return f"for {call}, {trial.library} {trial.faults[call]}" if call in trial.faults else None


def plan_vendor(trial: VendorTrial) -> Plan:
    reason = f"{trial.library} takes this product, and passed fp8kit's check of its kind"
    return Plan("vendor", True, reason, "scaled_mm")


def _call(problem: Problem) -> VendorCall:
    row_scales = 1 in (problem.a.block_rows, problem.b.block_rows)
    return VendorCall(row_scales, problem.out_dtype, problem.bias_dtype)
