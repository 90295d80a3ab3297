"""Runs the launches that a portable plan names."""

from dataclasses import replace

from torch import Tensor

from fp8kit.backends.arguments import Operand
from fp8kit.backends.portable.gemms.copies import with_copies
from fp8kit.backends.portable.gemms.split_sums import launch_in_parts
from fp8kit.backends.portable.gemms.tiled import tiled_gemm
from fp8kit.plans.plan import Plan


def gemm(
    a: Operand, b: Operand, bias: Tensor | None, out: Tensor, plan: Plan, fast_accum: bool
) -> None:
    assert plan.tile is not None
    if a.data.shape[1] == 0:  # the kernel takes at least one step
        out.fill_(0) if bias is None else out.copy_(bias)
        return
    a, b = with_copies(a, b, plan)
    if whole := plan.unsplit_rows:
        top = a._replace(data=a.data[:whole])
        tiled_gemm(top, b, bias, out[:whole], replace(plan, splits=1), fast_accum)
        a, out = _rows_from(a, whole), out[whole:]
    launch_in_parts(tiled_gemm, a, b, bias, out, plan, fast_accum)


def _rows_from(operand: Operand, first: int) -> Operand:
    scale = operand.scale
    if scale is not None and operand.block_rows is not None:
        scale = scale[first // operand.block_rows :]
    return operand._replace(data=operand.data[first:], scale=scale)
