"""The quantiser of training: one read gives codes along the rows and, transposed, the columns.

Scales that span more than a tile take a first launch, which finds the maxima of both.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8kit.backends.arguments import BothWays, Groups, Quantized
from fp8kit.backends.portable.codec import encode
from fp8kit.backends.portable.dependent_launch import launch_options, wait_for_inputs
from fp8kit.backends.portable.floats import divide, to_float32
from fp8kit.backends.portable.group_table import (
    RUN,
    entry_count,
    table_entry,
    table_of_runs,
    tile_count,
)
from fp8kit.backends.portable.operands import from_corner, matrix_argument, offset, room
from fp8kit.backends.portable.scale_rule import (
    bounds_argument,
    finite_amax,
    power_of_two_above,
    raise_amax,
    scale_for,
)
from fp8kit.blocks import ceil_div
from fp8kit.devices import architecture_of
from fp8kit.formats import Format
from fp8kit.plans.quantize import plan_both_ways


class _Config(NamedTuple):
    measures: bool
    sharing: str
    format: Format
    pow2: bool
    may_overflow: bool
    tile_cols: int
    exact_convert: bool
    dependent: bool


class _Output(NamedTuple):
    codes_ptr: Tensor
    codes_stride: int
    scales_ptr: Tensor
    scales_stride: int  # from one run, or one group, to the next
    amax_ptr: Tensor


@triton.jit
def _measure(x, out, group, lines, inside, AXIS: tl.constexpr, CONFIG: tl.constexpr):
    """`lines` are the places of the maxima along AXIS, in the shape that a reduction leaves."""
    if CONFIG.sharing == "group":
        raise_amax(out.amax_ptr + group, tl.max(finite_amax(x, False, False)), None)
    else:
        raise_amax(out.amax_ptr + lines, finite_amax(x, AXIS == 0, AXIS == 1), inside)


@triton.jit
def _encode(x, out, group, lines, inside, bounds, AXIS: tl.constexpr, CONFIG: tl.constexpr):
    FORMAT: tl.constexpr = CONFIG.format
    if CONFIG.sharing == "run":
        amax = finite_amax(x, AXIS == 0, AXIS == 1)
    elif CONFIG.sharing == "group":
        amax = tl.load(out.amax_ptr + group + tl.zeros((1, 1), tl.int32))
    else:
        amax = tl.load(out.amax_ptr + lines, inside, other=0.0)
    scale = scale_for(amax, bounds)
    if CONFIG.pow2:
        scale = power_of_two_above(scale)
    return encode(divide(x, scale, CONFIG.may_overflow), FORMAT, True, CONFIG.exact_convert), scale


@triton.jit
def _quantize_tile(source, by_row, by_column, factors_ptr, bounds, place, C, CONFIG: tl.constexpr):
    TILE_COLS: tl.constexpr = CONFIG.tile_cols
    group, start, end, first_run, run, col_tile = place
    row, col = start + offset(run - first_run, RUN), offset(col_tile, TILE_COLS)
    rows, cols = tl.arange(0, RUN)[:, None], tl.arange(0, TILE_COLS)[None, :]
    row_inside, col_inside = rows < room(row, end, RUN), cols < room(col, C, TILE_COLS)
    tile = from_corner(source, row, col)
    pointers = tile.ptr + offset(rows, tile.row_stride) + offset(cols, tile.col_stride)
    x = to_float32(tl.load(pointers, row_inside & col_inside, other=0.0))
    own_cols = offset(group, C) + col + cols

    if by_row is not None:
        values = x
        if factors_ptr is not None:
            values = x * tl.load(factors_ptr + own_cols, col_inside, other=0.0)
        if CONFIG.measures:
            _measure(values, by_row, group, row + rows, row_inside, 1, CONFIG)
        else:
            codes, scale = _encode(values, by_row, group, row + rows, row_inside, bounds, 1, CONFIG)
            places = offset(row + rows, by_row.codes_stride) + col + cols
            tl.store(by_row.codes_ptr + places, codes, row_inside & col_inside)
            if CONFIG.sharing == "run":
                places = offset(col_tile, by_row.scales_stride) + row + rows
                tl.store(by_row.scales_ptr + places, scale, row_inside)
            else:
                tl.store(by_row.scales_ptr + row + rows, scale, row_inside & (col_tile == 0))

    if by_column is not None:
        if CONFIG.measures:
            _measure(x, by_column, group, own_cols, col_inside, 0, CONFIG)
        else:
            codes, scale = _encode(x, by_column, group, own_cols, col_inside, bounds, 0, CONFIG)
            depth = offset(run, RUN) + rows
            places = offset(col + cols, by_column.codes_stride) + depth
            tl.store(
                by_column.codes_ptr + places, codes, col_inside & (depth < by_column.codes_stride)
            )
            if CONFIG.sharing == "run":
                tl.store(by_column.scales_ptr + offset(run, C) + col + cols, scale, col_inside)
            else:
                tl.store(by_column.scales_ptr + own_cols, scale, col_inside & (run == first_run))


@triton.jit(do_not_specialize=["M"])
def _both_ways(
    source, by_row, by_column, factors_ptr, table_ptr, bounds, M, C, CONFIG: tl.constexpr
):
    col_tiles = (C - 1) // CONFIG.tile_cols + 1
    program = tl.program_id(0)
    if not CONFIG.measures:  # what was measured last is still in the cache
        program = tl.num_programs(0) - 1 - program
    run, col_tile = program // col_tiles, program % col_tiles
    wait_for_inputs(CONFIG.dependent)
    if table_ptr is None:
        zero = tl.zeros((), tl.int32)
        place, exists = (zero, zero, M, zero, run, col_tile), True
    else:
        group, start, end, first_run = table_entry(table_ptr, run)
        place, exists = (group, start, end, first_run, run, col_tile), run < tile_count(table_ptr)
    if exists:
        _quantize_tile(source, by_row, by_column, factors_ptr, bounds, place, C, CONFIG)


def quantize_both_ways(x: Tensor, groups: Groups | None, fmt: Format, wanted: BothWays) -> None:
    (m, c), architecture = x.shape, architecture_of(x.device)
    by_row, by_column, factors, sharing, limits = wanted
    count = 1 if groups is None else len(groups.offsets)
    sizes = {"line": (m, count * c), "group": (count, count), "run": (0, 0)}[sharing]
    row_amaxes = ceil_div(sizes[0], 16) * 16  # so that both parts are aligned for any M
    amax = x.new_zeros(row_amaxes + sizes[1], dtype=torch.float32)
    table = None if groups is None else table_of_runs(groups)
    runs = ceil_div(m, RUN.value) if table is None else entry_count(table)
    for measures in (False,) if sharing == "run" else (True, False):
        tile = plan_both_ways(measures, sharing == "run")
        config = _Config(
            measures,
            sharing,
            fmt,
            limits.pow2,
            limits.amax_limit is not None,
            tile.cols,
            architecture.exact_convert,
            architecture.dependent_launch,
        )
        _both_ways[(runs * ceil_div(c, tile.cols),)](
            matrix_argument(x),
            _output(by_row, amax, 1),
            _output(by_column, amax[row_amaxes:], 0),
            None if factors is None else factors.contiguous(),
            table,
            bounds_argument(limits, fmt),
            m,
            c,
            CONFIG=config,
            num_warps=tile.warps,
            enable_fp_fusion=False,  # the division is exact only without it
            **launch_options(architecture.dependent_launch),
        )


def _output(out: Quantized | None, amax: Tensor, run_axis: int) -> _Output | None:
    if out is None:
        return None
    codes, scale = out.data.view(torch.uint8), out.scale
    return _Output(codes, codes.shape[1], scale, scale.stride(run_axis), amax)
