"""The products of one input with several weights, side by side. It trusts its arguments.

At small M one launch streams all the weights faster than several do, each of which has to start.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fp8kit.backends import load_hopper
from fp8kit.backends.arguments import Operand, problem_of
from fp8kit.devices import architecture_of
from fp8kit.ops.gemm.dense import launch_gemm, plan_on
from fp8kit.ops.gemm.operands import as_matrix, as_operand
from fp8kit.plans.hopper import plan_joined
from fp8kit.plans.hopper_tiles import SLAB
from fp8kit.runtime import operator, planned
from fp8kit.tensor import QTensor


@operator
def joined_gemm(a: QTensor, weights: Sequence[QTensor], out_dtype: torch.dtype) -> Iterator[Tensor]:
    width = sum(each.shape[0] for each in weights)
    yield (out := a.data.new_empty((*a.shape[:-1], width), dtype=out_dtype))
    left, rights, matrix = as_operand(a), [as_operand(each) for each in weights], as_matrix(out)
    problem = problem_of(left, rights[0], None, out_dtype)._replace(n=width)
    plan, end = plan_on(out.device, problem), 0
    if plan.kernel == "persistent" and not plan.copied:
        plan = planned(plan_joined, problem, architecture_of(out.device)) or plan
    is_skinny = plan.kernel == "skinny" and not plan.copied
    if is_skinny and out.numel() and all(_is_like(b, rights[0]) for b in rights):
        load_hopper(out.device).joined_gemm(left, rights, matrix, plan)
    else:
        for b in rights:
            launch_gemm(None, left, b, None, matrix[:, end : (end := end + b.data.shape[0])])


def _is_like(b: Operand, first: Operand) -> bool:
    own, needed = (
        (x.data.dtype, x.data.stride(), x.scale is not None and x.scale.stride(), *x[2:])
        for x in (b, first)
    )
    return own == needed and b.aligned and b.data.shape[0] % SLAB == 0
