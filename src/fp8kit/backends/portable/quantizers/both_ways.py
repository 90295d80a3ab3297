"""The quantiser of training: one read gives codes along the rows and, transposed, the columns.

Scales that span more than a tile take a first launch, which finds the maxima of both.

FP8 units need the summed axis contiguous, so a weight's gradient needs X and dY transposed. With
row scales that moves 6 bytes for each bf16 element; a weight takes 3 for each of its two forms.
Each group's columns are padded with zeros to whole blocks of 128, at least one, so the weight's
gradient is a product over a range of steps, and an empty group needs no special case.

A gated activation could find the maxima as it is computed. In a compiled Llama block on an H100
that saved 1% of the time, but added 16% to the peak memory, since Inductor computes it in place.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8kit.backends.arguments import BothWays, Groups, Quantized
from fp8kit.backends.experts import Maxima
from fp8kit.backends.portable.parts.codec import encode
from fp8kit.backends.portable.parts.converters import converter_of
from fp8kit.backends.portable.parts.dependent_launch import launch_options, wait_for_inputs
from fp8kit.backends.portable.parts.floats import divide, reciprocal_for, to_float32
from fp8kit.backends.portable.parts.group_table import (
    BLOCK,
    entry_count,
    table_entry,
    table_of_blocks,
    tile_count,
)
from fp8kit.backends.portable.parts.operands import (
    Matrix,
    from_corner,
    matrix_argument,
    offset,
    room,
    tile_pointers,
)
from fp8kit.backends.portable.parts.routes import routes_argument, tokens_of
from fp8kit.backends.portable.parts.zeros import zeroed
from fp8kit.backends.portable.quantizers.scale_rule import (
    bounds_argument,
    finite_amax,
    power_of_two_above,
    raise_amax,
    scale_for,
)
from fp8kit.blocks import ceil_div
from fp8kit.devices import architecture_of
from fp8kit.formats import FORMATS, Format
from fp8kit.plans.quantize import plan_both_ways
from fp8kit.runtime import launcher

# A square with scales along both axes is too much for one program's registers. Four neighbours
# each quantise half of it in one direction, and their second read of it hits the cache.
_SHARES, _HALF = tl.constexpr(4), tl.constexpr(BLOCK.value // 2)


class _Config(NamedTuple):
    measures: bool
    granularity: str  # "row", "tensor" or "block"
    format: Format
    pow2: bool
    may_overflow: bool
    tile_cols: int
    converter: int
    dependent: bool
    steps: int
    stages: int


class _Output(NamedTuple):
    codes_ptr: Tensor
    codes_stride: int
    scales_ptr: Tensor
    scales_stride: int  # from one block, or one group, to the next
    amax_ptr: Tensor


@triton.jit
def _only_if(condition, mask):
    return tl.where(condition, mask, False)  # Triton 3.9's interpreter makes integers of `&` here


@triton.jit
def _measure(x, out, group, indices, inside, AXIS: tl.constexpr, CONFIG: tl.constexpr):
    if CONFIG.granularity == "tensor":
        raise_amax(out.amax_ptr + group, tl.max(finite_amax(x, True, False)), None)
    else:
        amax = finite_amax(x, AXIS == 0, AXIS == 1)
        raise_amax(out.amax_ptr + indices, tl.reshape(amax, indices.shape), inside)


@triton.jit
def _measured(out, group, indices, inside, CONFIG: tl.constexpr):
    amax = 0.0
    if out is not None and not CONFIG.measures:
        if CONFIG.granularity == "tensor":
            amax = tl.load(out.amax_ptr + group + tl.zeros((1,), tl.int32))
        elif CONFIG.granularity == "row":
            amax = tl.load(out.amax_ptr + indices, inside, other=0.0)
    return amax


@triton.jit
def _encode(x, amax, bounds, AXIS: tl.constexpr, CONFIG: tl.constexpr):
    FORMAT: tl.constexpr = CONFIG.format
    if CONFIG.granularity == "block":
        amax = tl.reshape(finite_amax(x, AXIS == 0, AXIS == 1), (x.shape[1 - AXIS],))
    scale = scale_for(amax, bounds)
    if CONFIG.pow2:
        scale = power_of_two_above(scale)
    reciprocal = tl.expand_dims(reciprocal_for(scale), AXIS)
    quotient = divide(x, tl.expand_dims(scale, AXIS), reciprocal, CONFIG.may_overflow)
    return encode(quotient, FORMAT, True, CONFIG.converter), scale


@triton.jit
def _write_rows(x, amax, out, bounds, row, row_inside, col_tile, inside, CONFIG: tl.constexpr):
    rows, cols = tl.arange(0, x.shape[0]), tl.arange(0, x.shape[1])
    codes, scale = _encode(x, amax, bounds, 1, CONFIG)
    matrix = from_corner(
        Matrix(out.codes_ptr, out.codes_stride, 1), row, offset(col_tile, x.shape[1])
    )
    tl.store(tile_pointers(matrix, rows, cols), codes, inside)
    if CONFIG.granularity == "block":
        places = offset(col_tile, out.scales_stride) + row + rows
        tl.store(out.scales_ptr + places, scale, row_inside)
    else:
        tl.store(out.scales_ptr + row + rows, scale, _only_if(col_tile == 0, row_inside))


@triton.jit
def _write_columns(x, amax, out, bounds, owner, col, col_inside, C, CONFIG: tl.constexpr):
    block, own_cols, starts_group = owner
    rows, cols = tl.arange(0, x.shape[0]), tl.arange(0, x.shape[1])
    codes, scale = _encode(x, amax, bounds, 0, CONFIG)
    depth, length = offset(block, BLOCK), out.codes_stride
    matrix = from_corner(Matrix(out.codes_ptr, 1, length), depth, col)
    padded = (rows < room(depth, length, BLOCK))[:, None] & col_inside[None, :]
    tl.store(tile_pointers(matrix, rows, cols), codes, padded)
    if CONFIG.granularity == "block":
        tl.store(out.scales_ptr + offset(block, C) + col + cols, scale, col_inside)
    else:
        tl.store(out.scales_ptr + own_cols, scale, _only_if(starts_group, col_inside))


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
    row_inside = rows < room(row, end, TILE_ROWS)
    # The small loads go first, so that they return while the tile is on its way.
    row_amax = _measured(by_row, group, row + rows, row_inside, CONFIG)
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
        inside, own_cols = row_inside[:, None] & col_inside[None, :], offset(group, C) + col + cols
        col_amax = _measured(by_column, group, own_cols, col_inside, CONFIG)
        if factors_ptr is not None:
            factors = tl.load(factors_ptr + own_cols, col_inside, other=0.0)
        if routes is None:
            pointers = tile_pointers(from_corner(source, row, col), rows, cols)
        else:
            pointers = tile_pointers(source, tokens, col + cols)
        x = to_float32(tl.load(pointers, inside, other=0.0))

        if by_row is not None:
            values = x if factors_ptr is None else x * factors[None, :]
            if CONFIG.measures:
                _measure(values, by_row, group, row + rows, row_inside, 1, CONFIG)
            else:
                _write_rows(
                    values, row_amax, by_row, bounds, row, row_inside, col_tile, inside, CONFIG
                )

        if by_column is not None:
            if CONFIG.measures:
                _measure(x, by_column, group, own_cols, col_inside, 0, CONFIG)
            else:
                owner = (block, own_cols, starts_group)
                _write_columns(x, col_amax, by_column, bounds, owner, col, col_inside, C, CONFIG)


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
    for measures in (True, False) if needs_maxima else (False,):
        tile = plan_both_ways(architecture, measures, granularity == "block", routing is not None)
        config = _Config(
            measures,
            granularity,
            FORMATS[scaling.dtype],
            scaling.pow2,
            scaling.amax_limit is not None,
            tile.cols,
            converter_of(x.device),
            architecture.dependent_launch,
            tile.steps,
            tile.stages,
        )
        launcher(_both_ways, blocks * ceil_div(c, tile.cols * tile.steps) * shares)(
            matrix_argument(x),
            None if routing is None else routes_argument(routing),
            _output(by_row, maxima.rows, 1),
            _output(by_column, maxima.columns, 0),
            None if factors is None else factors.contiguous(),
            table,
            bounds_argument(scaling),
            m,
            c,
            CONFIG=config,
            num_warps=tile.warps,
            enable_fp_fusion=False,  # the division is exact only without it
            **launch_options(architecture.dependent_launch),
        )


def _output(out: Quantized | None, amax: Tensor, block_axis: int) -> _Output | None:
    if out is None:
        return None
    codes, scale = out.data.view(torch.uint8), out.scale
    return _Output(codes, codes.shape[1], scale, scale.stride(block_axis), amax)
