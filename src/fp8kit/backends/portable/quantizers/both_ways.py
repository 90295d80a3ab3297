"""The quantiser of training: one read gives codes along the rows and, transposed, the columns.

Scales that span more than a tile take a first launch, which finds the maxima of both.

FP8 units need the summed axis contiguous, so a weight's gradient needs X and dY transposed. With
row scales that moves 6 bytes for each bf16 element; a weight takes 3 for each of its two forms.
Each group's columns are padded with zeros to whole blocks of 128, at least one, so the weight's
gradient is a product over a range of steps, and an empty group needs no special case.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8kit.backends.arguments import BothWays, Groups
from fp8kit.backends.experts import Maxima
from fp8kit.backends.portable.parts.dependent_launch import launch_options, wait_for_inputs
from fp8kit.backends.portable.parts.floats import to_float32
from fp8kit.backends.portable.parts.group_table import (
    BLOCK,
    entry_count,
    table_entry,
    table_of_blocks,
    tile_count,
)
from fp8kit.backends.portable.parts.matrix_units import register_limit
from fp8kit.backends.portable.parts.operands import (
    from_corner,
    matrix_argument,
    offset,
    room,
    tile_pointers,
)
from fp8kit.backends.portable.parts.routes import routes_argument, tokens_of
from fp8kit.backends.portable.parts.zeros import zeroed
from fp8kit.backends.portable.quantizers.both_ways_tile import (
    config_of,
    load_inputs,
    output_argument,
    quantize_tile,
)
from fp8kit.backends.portable.quantizers.scale_rule import (
    bounds_argument,
)
from fp8kit.blocks import ceil_div
from fp8kit.devices import architecture_of
from fp8kit.plans.quantize import plan_both_ways
from fp8kit.plans.tiles import needs_more_registers
from fp8kit.runtime import launcher

# A square with scales along both axes is too much for one program's registers. Four neighbours
# each quantise half of it in one direction, and their second read of it hits the cache.
_SHARES, _HALF = tl.constexpr(4), tl.constexpr(BLOCK.value // 2)


@triton.jit
def _quantize_tiles(
    source,
    routes,
    by_row,
    by_column,
    factors_ptr,
    bounds,
    place,
    C,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
    CONFIG: tl.constexpr,
):
    group, row, end, block, starts_group, first_tile = place
    rows, cols = tl.arange(0, TILE_ROWS), tl.arange(0, TILE_COLS)
    row_inside, depth = rows < room(row, end, TILE_ROWS), offset(block, BLOCK)
    if routes is not None:
        tokens = tokens_of(routes, row, end, TILE_ROWS)
    STAGES: tl.constexpr = CONFIG.stages
    count = (
        1 if CONFIG.steps == 1 else tl.minimum(CONFIG.steps, (C - 1) // TILE_COLS + 1 - first_tile)
    )
    for step in tl.range(count, num_stages=STAGES):
        col_tile = first_tile + step
        col = offset(col_tile, TILE_COLS)
        col_inside = cols < room(col, C, TILE_COLS)
        where = (group, row, row_inside, depth, starts_group, col_tile, col_inside, C)
        known = load_inputs(by_row, by_column, factors_ptr, where, CONFIG)
        if routes is None:
            pointers = tile_pointers(from_corner(source, row, col), rows, cols)
        else:
            pointers = tile_pointers(source, tokens, col + cols)
        x = to_float32(tl.load(pointers, row_inside[:, None] & col_inside[None, :], other=0.0))
        quantize_tile(x, known, by_row, by_column, bounds, where, CONFIG)


@triton.jit(do_not_specialize=["M"])
def _both_ways(
    source, routes, by_row, by_column, factors_ptr, table_ptr, bounds, M, C, CONFIG: tl.constexpr
):
    TILE_COLS: tl.constexpr = CONFIG.tile_cols
    col_tiles = (C - 1) // (TILE_COLS * CONFIG.steps) + 1
    program = tl.program_id(0)
    if not CONFIG.measures:  # what was measured last is still in the cache
        program = tl.num_programs(0) - 1 - program
    if CONFIG.granularity == "block":
        program, share = program // _SHARES, program % _SHARES
    block, col_tile = program // col_tiles, program % col_tiles * CONFIG.steps
    if CONFIG.steps > 1:  # these columns of the tokens stay in L2 while each expert reads them
        blocks = tl.num_programs(0) // col_tiles
        block, col_tile = program % blocks, program // blocks * CONFIG.steps
    wait_for_inputs(CONFIG.dependent)
    if table_ptr is None:
        group, start, end, first_block, exists = tl.zeros((), tl.int32), 0, M, 0, True
    else:
        group, start, end, first_block = table_entry(table_ptr, block)
        exists = block < tile_count(table_ptr)

    if exists:
        row, is_first = start + offset(block - first_block, BLOCK), block == first_block
        if CONFIG.granularity != "block":
            place = (group, row, end, block, is_first, col_tile)
            _quantize_tiles(
                source,
                routes,
                by_row,
                by_column,
                factors_ptr,
                bounds,
                place,
                C,
                BLOCK,
                TILE_COLS,
                CONFIG,
            )
        elif share < 2:
            place = (group, row + share * _HALF, end, block, is_first, col_tile)
            _quantize_tiles(
                source, routes, by_row, None, factors_ptr, bounds, place, C, _HALF, BLOCK, CONFIG
            )
        else:
            place = (group, row, end, block, is_first, 2 * col_tile + share - 2)
            _quantize_tiles(
                source, routes, None, by_column, None, bounds, place, C, BLOCK, _HALF, CONFIG
            )


def quantize_both_ways(x: Tensor, groups: Groups | None, wanted: BothWays) -> None:
    by_row, by_column, factors, scaling, routing, maxima = wanted
    m, c = x.shape[0] if groups is None else groups.rows, x.shape[1]
    architecture = architecture_of(x.device)
    granularity = scaling.block if isinstance(scaling.block, str) else "block"
    count = 1 if groups is None else groups.offsets.shape[0]
    sizes = {"row": (m, count * c), "tensor": (count, count), "block": (0, 0)}[granularity]
    needs_maxima = granularity != "block" and maxima is None
    if maxima is None:
        row_amaxes = ceil_div(sizes[0], 16) * 16  # so that both parts are aligned for any M
        amax = zeroed(x.new_empty((row_amaxes + sizes[1],), dtype=torch.float32))
        maxima = Maxima(amax, amax[row_amaxes:])
    table = None if groups is None else table_of_blocks(groups)
    blocks = ceil_div(m, BLOCK.value) if table is None else entry_count(table)
    shares = _SHARES.value if granularity == "block" else 1
    options: dict[str, Any] = launch_options(architecture.dependent_launch)
    if granularity == "tensor" and needs_more_registers():
        options |= register_limit(architecture, 255)
    for measures in (True, False) if needs_maxima else (False,):
        tile = plan_both_ways(architecture, measures, granularity == "block", routing is not None)
        launcher(_both_ways, blocks * ceil_div(c, tile.cols * tile.steps) * shares)(
            matrix_argument(x),
            None if routing is None else routes_argument(routing),
            output_argument(by_row, maxima.rows, 1),
            output_argument(by_column, maxima.columns, 0),
            None if factors is None else factors.contiguous(),
            table,
            bounds_argument(scaling),
            m,
            c,
            CONFIG=config_of(measures, scaling, tile, x.device),
            num_warps=tile.warps,
            enable_fp_fusion=False,  # the division is exact only without it
            **options,
        )
