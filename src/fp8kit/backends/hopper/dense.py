"""Runs the Hopper kernel that a plan names, with K split if it says so."""

import functools
from collections.abc import Sequence

from torch import Tensor

from fp8kit.backends.arguments import Operand
from fp8kit.backends.hopper.persistent import persistent_gemm
from fp8kit.backends.hopper.skinny import skinny_gemm
from fp8kit.backends.portable.gemms.copies import with_copies
from fp8kit.backends.portable.gemms.split_sums import launch_in_parts
from fp8kit.plans.plan import Plan

_KERNELS = {"skinny": skinny_gemm, "persistent": persistent_gemm}


def gemm(
    a: Operand, b: Operand, bias: Tensor | None, out: Tensor, plan: Plan, fast_accum: bool
) -> None:
    a, b = with_copies(a, b, plan)
    launch_in_parts(_KERNELS[plan.kernel], a, b, bias, out, plan, fast_accum)


def joined_gemm(a: Operand, weights: Sequence[Operand], out: Tensor, plan: Plan) -> None:
    """The skinny products of `a` with several weights, side by side in `out`, in one launch."""
    launch = functools.partial(skinny_gemm, later=weights[1:])
    launch_in_parts(launch, a, weights[0], None, out, plan, False)
