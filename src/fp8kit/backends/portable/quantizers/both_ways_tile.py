"""What the quantisers of training do with a tile of values: measure it, or write its codes.

A tile's `place` is its group, its first row and the mask of its rows, where those go in the
transposed codes and whether they start the group, its column of tiles and the mask of its columns,
and the matrix's width.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8kit.backends.arguments import Quantized
from fp8kit.backends.portable.parts.codec import encode
from fp8kit.backends.portable.parts.converters import converter_of
from fp8kit.backends.portable.parts.floats import divide, reciprocal_for
from fp8kit.backends.portable.parts.group_table import BLOCK
from fp8kit.backends.portable.parts.operands import Matrix, from_corner, offset, room, tile_pointers
from fp8kit.backends.portable.quantizers.scale_rule import (
    finite_amax,
    power_of_two_above,
    raise_amax,
    scale_for,
)
from fp8kit.devices import architecture_of
from fp8kit.formats import FORMATS, Format
from fp8kit.plans.quantize import QuantizeTile
from fp8kit.scales import Scaling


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
    approximate: bool  # the last bits of scales and quotients may be wrong


class _Output(NamedTuple):
    codes_ptr: Tensor
    codes_stride: int
    scales_ptr: Tensor
    scales_stride: int  # from one block, or one group, to the next
    amax_ptr: Tensor


def config_of(
    measures: bool,
    scaling: Scaling,
    tile: QuantizeTile,
    device: torch.device,
    approximate: bool = False,
) -> _Config:
    return _Config(
        measures,
        scaling.block if isinstance(scaling.block, str) else "block",
        FORMATS[scaling.dtype],
        scaling.pow2,
        scaling.amax_limit is not None,
        tile.cols,
        converter_of(device),
        architecture_of(device).dependent_launch,
        tile.steps,
        tile.stages,
        approximate and not scaling.pow2,  # for which a last bit could double a scale
    )


def output_argument(out: Quantized | None, amax: Tensor, block_axis: int) -> _Output | None:
    if out is None:
        return None
    codes, scale = out.data.view(torch.uint8), out.scale
    return _Output(codes, codes.shape[1], scale, scale.stride(block_axis), amax)


@triton.jit
def load_inputs(by_row, by_column, factors_ptr, place, CONFIG: tl.constexpr):
    """The maxima, and any factors. Loaded first, they return while the tile is on its way."""
    group, row_inside, col_inside = place[0], place[2], place[6]
    rows, cols = _indices(place)
    known = (
        _measured(by_row, group, rows, row_inside, CONFIG),
        _measured(by_column, group, cols, col_inside, CONFIG),
    )
    if factors_ptr is not None:
        known += (tl.load(factors_ptr + cols, col_inside, other=0.0),)  # type: ignore[assignment]
    return known


@triton.jit
def quantize_tile(x, known, by_row, by_column, bounds, place, CONFIG: tl.constexpr):
    group, row_inside, col_inside = place[0], place[2], place[6]
    rows, cols = _indices(place)
    if by_row is not None:
        values = x * known[2][None, :] if len(known) == 3 else x
        if CONFIG.measures:
            _measure(values, by_row, group, rows, row_inside, 1, CONFIG)
        else:
            _write_rows(values, known[0], by_row, bounds, place, CONFIG)
    if by_column is not None:
        if CONFIG.measures:
            _measure(x, by_column, group, cols, col_inside, 0, CONFIG)
        else:
            _write_columns(x, known[1], by_column, bounds, place, CONFIG)


@triton.jit
def _indices(place):
    """Of the tile's rows, and of its columns among those of all groups."""
    group, row, row_inside, _, _, col_tile, col_inside, C = place
    col = offset(group, C) + offset(col_tile, col_inside.shape[0])
    return row + tl.arange(0, row_inside.shape[0]), col + tl.arange(0, col_inside.shape[0])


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
    scale = scale_for(amax, bounds, CONFIG.approximate)
    if CONFIG.pow2:
        scale = power_of_two_above(scale)
    if CONFIG.approximate:  # as `divide_roughly`, less the branches of an exact reciprocal
        quotient = tl.fma(x, 0.0, x) * tl.expand_dims(1.0 / scale, AXIS)
    else:
        reciprocal = tl.expand_dims(reciprocal_for(scale), AXIS)
        quotient = divide(x, tl.expand_dims(scale, AXIS), reciprocal, CONFIG.may_overflow)
    return encode(quotient, FORMAT, True, CONFIG.converter), scale


@triton.jit
def _write_rows(x, amax, out, bounds, place, CONFIG: tl.constexpr):
    _, row, row_inside, _, _, col_tile, col_inside, _ = place
    rows, cols = tl.arange(0, x.shape[0]), tl.arange(0, x.shape[1])
    codes, scale = _encode(x, amax, bounds, 1, CONFIG)
    matrix = from_corner(
        Matrix(out.codes_ptr, out.codes_stride, 1), row, offset(col_tile, x.shape[1])
    )
    tl.store(tile_pointers(matrix, rows, cols), codes, row_inside[:, None] & col_inside[None, :])
    if CONFIG.granularity == "block":
        places = offset(col_tile, out.scales_stride) + row + rows
        tl.store(out.scales_ptr + places, scale, row_inside)
    else:
        tl.store(out.scales_ptr + row + rows, scale, _only_if(col_tile == 0, row_inside))


@triton.jit
def _write_columns(x, amax, out, bounds, place, CONFIG: tl.constexpr):
    group, _, _, depth, starts_group, col_tile, col_inside, C = place
    rows, cols = tl.arange(0, x.shape[0]), tl.arange(0, x.shape[1])
    codes, scale = _encode(x, amax, bounds, 0, CONFIG)
    col, length = offset(col_tile, x.shape[1]), out.codes_stride
    matrix = from_corner(Matrix(out.codes_ptr, 1, length), depth, col)
    padded = (rows < room(depth, length, x.shape[0]))[:, None] & col_inside[None, :]
    tl.store(tile_pointers(matrix, rows, cols), codes, padded)
    if CONFIG.granularity == "block":
        tl.store(out.scales_ptr + depth // BLOCK * C + col + cols, scale, col_inside)
    else:
        places = offset(group, C) + col + cols
        tl.store(out.scales_ptr + places, scale, _only_if(starts_group, col_inside))
