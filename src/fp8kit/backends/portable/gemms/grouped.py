"""The tiled product for groups, which lie along M or along K.

For experts it can gather its rows from the tokens, and end in an activation.

Unlike a dense product, it never splits K or makes a decoded copy.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fp8kit.backends.arguments import Groups, Operand
from fp8kit.backends.experts import Activated, Routing
from fp8kit.backends.portable.gemms.gated import multiply_gated_tile, result_arguments
from fp8kit.backends.portable.gemms.tiled import multiply_tile, prepare_operands
from fp8kit.backends.portable.parts.dependent_launch import wait_for_inputs
from fp8kit.backends.portable.parts.group_table import (
    BLOCK,
    blocks_of_group,
    entry_count,
    table_entry,
    table_for_experts,
    table_of_groups,
    table_of_tiles,
    tile_count,
    tiles_in,
)
from fp8kit.backends.portable.parts.operands import (
    Matrix,
    Scales,
    Vector,
    banded_tile,
    group_stride,
    matrix_argument,
    offset,
    program_by_chiplet,
    scales_argument,
    vector_argument,
)
from fp8kit.backends.portable.parts.routes import Routes, routes_argument
from fp8kit.blocks import ceil_div
from fp8kit.plans.plan import Plan
from fp8kit.runtime import launcher


class GroupStrides(NamedTuple):
    """From one group to the next; zero for what the groups share."""

    b: int
    a_scales: int
    b_scales: int
    bias: int


def group_strides(a: Operand, b: Operand, bias: Tensor | None) -> GroupStrides:
    return GroupStrides(
        group_stride(b.data, 3),
        group_stride(a.scale, 3),
        group_stride(b.scale, 3),
        group_stride(bias, 2),
    )


@triton.jit
def tile_in_row_groups(table_ptr, work, tile_cols, TILE_M: tl.constexpr):
    """A tile's group, its first row, the group's end row, and the tile's column."""
    group, start, end, first_tile = table_entry(table_ptr, work // tile_cols)
    tile_row, tile_col = banded_tile(
        work - first_tile * tile_cols, tiles_in(end - start, TILE_M), tile_cols
    )
    return group, start + tile_row * TILE_M, end, tile_col


@triton.jit
def tile_in_depth_groups(table_ptr, work, tile_rows, tile_cols):
    """A tile's group, its row and column, and the group's blocks of K."""
    group = work // (tile_rows * tile_cols)
    tile_row, tile_col = banded_tile(work - group * tile_rows * tile_cols, tile_rows, tile_cols)
    first_block, last_block = blocks_of_group(table_ptr, group)
    return group, tile_row, tile_col, first_block, last_block


@triton.jit(do_not_specialize=["M"])
def _grouped_gemm(
    a,
    b,
    a_scales,
    b_scales,
    bias,
    out,
    table_ptr,
    strides,
    routes,  # if it gathers
    M,
    N,
    K,
    ALONG_K: tl.constexpr,
    ENDING: tl.constexpr,
    CONFIG: tl.constexpr,
):
    TILE_M: tl.constexpr = CONFIG.tile_m
    TILE_N: tl.constexpr = CONFIG.tile_n
    tile_cols = (N - 1) // TILE_N + 1
    wait_for_inputs(CONFIG.dependent)
    programs = tl.num_programs(0) if ALONG_K else tile_count(table_ptr) * tile_cols
    if tl.program_id(0) < programs:
        work = program_by_chiplet(programs, CONFIG.chiplets)
        if ALONG_K:
            group, tile_row, tile_col, first_block, last_block = tile_in_depth_groups(
                table_ptr, work, (M - 1) // TILE_M + 1, tile_cols
            )
            start, end = offset(tile_row, TILE_M), M
            first, last = (
                first_block * (BLOCK // CONFIG.tile_k),
                last_block * (BLOCK // CONFIG.tile_k),
            )
            skipped = offset(offset(group, M), out.row_stride)
            own_b, own_out = b, Matrix(out.ptr + skipped, out.row_stride, out.col_stride)
        else:
            group, row, end, tile_col = tile_in_row_groups(table_ptr, work, tile_cols, TILE_M)
            start, first, last = row.to(tl.int64), 0, (K - 1) // CONFIG.tile_k + 1
            skipped = offset(group, strides.b // 16 * 4 if CONFIG.b.by_words else strides.b)
            own_b = Matrix(b.ptr + skipped, b.row_stride, b.col_stride)
            if ENDING is None:
                own_out = out
        # Written in place, because assigning a tuple turns its constants into run-time values.
        if ENDING is None:
            multiply_tile(
                a,
                own_b,
                Scales(a_scales.ptr + offset(group, strides.a_scales), *a_scales[1:])
                if ALONG_K
                else a_scales,
                Scales(b_scales.ptr + offset(group, strides.b_scales), *b_scales[1:]),
                None
                if bias is None
                else Vector(bias.ptr + offset(group, strides.bias), bias.stride),
                own_out,
                routes,
                (start, offset(tile_col, TILE_N), first, last),
                end,
                N,
                K,
                CONFIG,
            )
        else:
            multiply_gated_tile(
                a,
                own_b,
                a_scales,
                Scales(b_scales.ptr + offset(group, strides.b_scales), *b_scales[1:]),
                None
                if bias is None
                else Vector(bias.ptr + offset(group, strides.bias), bias.stride),
                out,
                routes,
                group,
                (start, tile_col, first, last),
                end,
                N,
                K,
                CONFIG,
                ENDING,
            )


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
    m, along_k = out.shape[-2], out.ndim == 3
    if along_k:
        table, tile_rows = table_of_groups(groups), out.shape[0] * ceil_div(m, plan.tile.m)
    else:
        table = table_of_tiles(groups, plan.tile.m, out)
        tile_rows = entry_count(table)
    _launch(a, b, bias, out, plan, fast_accum, table, tile_rows)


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
    table, routes = table_for_experts(routing, plan.tile.m), routes_argument(routing)
    _launch(a, b, bias, out, plan, False, table, entry_count(table), routes if gathers else None)


def _launch(
    a: Operand,
    b: Operand,
    bias: Tensor | None,
    out: Tensor | Activated,
    plan: Plan,
    fast_accum: bool,
    table: Tensor,
    tile_rows: int,
    routes: Routes | None = None,
) -> None:
    assert plan.tile is not None
    (target, ending, result), n = result_arguments(out), b.data.shape[-2]
    a_matrix, b_matrix, config, options = prepare_operands(a, b, result, plan, fast_accum)
    launcher(_grouped_gemm, tile_rows * ceil_div(n, plan.tile.n))(
        a_matrix,
        b_matrix,
        scales_argument(a),
        scales_argument(b),
        vector_argument(bias),
        matrix_argument(result) if ending is None else target,
        table,
        group_strides(a, b, bias),
        routes,
        result.shape[-2],
        n,
        a.data.shape[1],
        ALONG_K=result.ndim == 3,
        ENDING=ending,
        CONFIG=config,
        **options,
    )
