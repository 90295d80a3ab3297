"""The persistent product for groups and for experts."""

from typing import NamedTuple

from torch import Tensor

from fp8kit.backends.arguments import Groups, Operand
from fp8kit.backends.experts import Activated, Routing
from fp8kit.backends.hopper.persistent import Options, launch
from fp8kit.backends.portable.gemms.gated import result_arguments
from fp8kit.backends.portable.gemms.grouped import group_strides
from fp8kit.backends.portable.parts.group_table import (
    entry_count,
    table_for_experts,
    table_of_groups,
    table_of_tiles,
)
from fp8kit.blocks import ceil_div
from fp8kit.plans.plan import Plan


class _GroupLayout(NamedTuple):
    """Flat, because Triton 3.6 loses constants in nested tuples."""

    table_ptr: Tensor
    out_ptr: Tensor
    b_rows: int  # from one group's matrix to the next, as are the next three
    a_scales: int
    b_scales: int
    bias: int
    slots_ptr: Tensor  # of each row, if they are gathered
    top_k: int


def grouped_gemm(
    a: Operand,
    b: Operand,
    groups: Groups,
    bias: Tensor | None,
    out: Tensor,
    plan: Plan,
    fast_accum: bool,
) -> None:
    assert plan.tile is not None
    count, (m, n) = groups.offsets.shape[0], out.shape[-2:]
    if out.ndim == 3:
        axis, table, tile_rows = "k", table_of_groups(groups), ceil_div(m, plan.tile.m) * count
    else:
        axis, table = "m", table_of_tiles(groups, plan.tile.m, out)
        tile_rows = entry_count(table)
    out = out.view(-1, n)
    layout = _layout(a, b, bias, table, out)
    launch(a, b, bias, out, plan, count, tile_rows, Options(fast_accum, axis), layout)


def expert_gemm(
    a: Operand,
    b: Operand,
    bias: Tensor | None,
    routing: Routing,
    gathers: bool,
    out: Tensor | Activated,
    plan: Plan,
) -> None:
    assert plan.tile is not None
    table, (target, gate, result) = table_for_experts(routing, plan.tile.m), result_arguments(out)
    layout = _layout(a, b, bias, table, result)
    if gathers:
        layout = layout._replace(slots_ptr=routing.slots, top_k=routing.expert_ids.shape[1])
    options = Options(False, "m", None, gathers, gate)
    launch(a, b, bias, result, plan, routing.experts, entry_count(table), options, layout, target)


def _layout(
    a: Operand, b: Operand, bias: Tensor | None, table: Tensor, out: Tensor
) -> _GroupLayout:
    strides = group_strides(a, b, bias)
    return _GroupLayout(table, out, strides.b // b.data.stride(-2), *strides[1:], table, 1)
