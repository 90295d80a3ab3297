"""Adding up a product whose K was split.

Each part is written as float32, and a second kernel sums them in a fixed order. That needs no
counters, so nothing is shared between calls, streams or graphs, and the bits never vary.
"""

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8kit.backends.arguments import Operand
from fp8kit.backends.portable.parts.dependent_launch import launch_options, wait_for_inputs
from fp8kit.backends.portable.parts.operands import (
    Matrix,
    load_bias,
    matrix_argument,
    offset,
    store_tile,
    vector_argument,
)
from fp8kit.blocks import ceil_div
from fp8kit.devices import architecture_of
from fp8kit.plans.plan import Plan
from fp8kit.runtime import launcher

_TILE = 512
_PARTS_IN_FLIGHT = 8


def launch_in_parts(
    launch: Callable[[Operand, Operand, Tensor | None, Tensor, Plan, bool], None],
    a: Operand,
    b: Operand,
    bias: Tensor | None,
    out: Tensor,
    plan: Plan,
    fast_accum: bool,
) -> None:
    """If K is split, `launch` writes the parts one below the other, as [splits * M, N]."""
    if plan.splits == 1:
        launch(a, b, bias, out, plan, fast_accum)
    else:
        assert plan.tile is not None
        if plan.splits > ceil_div(a.data.shape[1], plan.tile.k):  # an empty part would never end
            raise ValueError(f"the plan has more parts than K has steps: {plan.summary}.")
        parts = out.new_empty((plan.splits * out.shape[0], out.shape[1]), dtype=torch.float32)
        launch(a, b, None, parts, plan, fast_accum)
        _add_up(parts, bias, out)


@triton.jit
def steps_of_part(split, splits, K, STEP: tl.constexpr):
    """The steps of K, shared out as evenly as they can be. The last may pass the end of K."""
    steps = (K - 1) // STEP + 1  # K + STEP can pass 2**31
    return split * steps // splits, (split + 1) * steps // splits


@triton.jit
def range_of_part(split, splits, K, STEP: tl.constexpr):
    first, last = steps_of_part(split, splits, K, STEP)
    return first * STEP, last * STEP


@triton.jit
def part_of(parts, split, M):
    return Matrix(
        parts.ptr + offset(split * M, parts.row_stride), parts.row_stride, parts.col_stride
    )


@triton.jit(do_not_specialize=["M", "splits"])
def _sum_parts(
    parts_ptr,
    bias,
    out,
    M,
    N,
    splits,
    TILE: tl.constexpr,
    IN_FLIGHT: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    row = tl.program_id(0) % M
    cols = tl.program_id(0) // M * TILE + tl.arange(0, TILE)
    total = tl.zeros((TILE,), tl.float32)
    wait_for_inputs(DEPENDENT)
    if bias is not None:
        bias_values = load_bias(bias, cols, N)
    for first in range(0, splits, IN_FLIGHT):
        for i in tl.static_range(IN_FLIGHT):
            pointers = parts_ptr + offset((first + i) * M + row, N) + cols
            total += tl.load(pointers, mask=(cols < N) & (first + i < splits), other=0.0)
    if bias is not None:
        total += bias_values
    store_tile(out, total, row, cols, M, N)


def _add_up(parts: Tensor, bias: Tensor | None, out: Tensor) -> None:
    m, n = out.shape
    dependent = architecture_of(out.device).dependent_launch
    launcher(_sum_parts, m * ceil_div(n, _TILE))(
        parts,
        vector_argument(bias),
        matrix_argument(out),
        m,
        n,
        parts.shape[0] // m,
        TILE=_TILE,
        IN_FLIGHT=_PARTS_IN_FLIGHT,
        DEPENDENT=dependent,
        enable_fp_fusion=False,
        **launch_options(dependent),
    )
