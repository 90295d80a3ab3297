"""A weight's transposed codes, from its codes or from its floats and their scales."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8kit.backends.arguments import Factors, Operand
from fp8kit.backends.portable.parts.codec import encode
from fp8kit.backends.portable.parts.converters import converter_of
from fp8kit.backends.portable.parts.dependent_launch import launch_options, wait_for_inputs
from fp8kit.backends.portable.parts.floats import divide, reciprocal_for, to_float32
from fp8kit.backends.portable.parts.operands import (
    load_slice,
    matrix_argument,
    offset,
    room,
    scale_offset,
    scale_pointers,
    scales_argument,
)
from fp8kit.backends.portable.parts.zeros import zeroed
from fp8kit.backends.portable.quantizers.scale_rule import finite_amax
from fp8kit.blocks import Extent, ceil_div
from fp8kit.devices import architecture_of
from fp8kit.formats import FORMATS
from fp8kit.plans.quantize import plan_transpose
from fp8kit.runtime import launcher


@triton.jit
def _transpose(
    source,
    scales,
    source_stride,
    scales_stride,
    out_ptr,
    factors,
    R,
    C,
    FORMAT: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
    SCALE_ROWS: tl.constexpr,
    SCALE_COLS: tl.constexpr,
    CONVERTER: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    row_tiles, col_tiles = (R - 1) // TILE_ROWS + 1, (C - 1) // TILE_COLS + 1
    strip, col = tl.program_id(0) // col_tiles, offset(tl.program_id(0) % col_tiles, TILE_COLS)
    batch, row = strip // row_tiles, offset(strip % row_tiles, TILE_ROWS)
    rows, cols = tl.arange(0, TILE_ROWS)[:, None], tl.arange(0, TILE_COLS)[None, :]
    row_inside = rows < room(row, R, TILE_ROWS)
    inside = row_inside & (cols < room(col, C, TILE_COLS))
    places = offset(row + rows, source.row_stride) + offset(col + cols, source.col_stride)
    wait_for_inputs(DEPENDENT)
    x = tl.load(source.ptr + offset(batch, source_stride) + places, inside, other=0)
    skipped = offset(batch, scales_stride)
    if x.dtype == tl.uint8:
        codes, magnitudes = x, x.to(tl.int32) & 0x7F
        amax = tl.max(tl.where(magnitudes > FORMAT.max_code, 0, magnitudes), 1, keep_dims=True)
    else:
        if scales.block_rows == 1 and SCALE_COLS == 1:
            scale = load_slice(
                scales.ptr + skipped + scale_offset(scales, col),
                scales.row_stride,
                row,
                R,
                SCALE_ROWS,
            )
            scale, reciprocal = scale[:, None], reciprocal_for(scale)[:, None]
        else:
            by_row = scale_pointers(scales, row + tl.arange(0, SCALE_ROWS), R) + skipped
            by_col = scale_offset(scales, tl.minimum(col + tl.arange(0, SCALE_COLS), C - 1))
            scale = tl.load(by_row[:, None] + by_col[None, :])
            reciprocal = reciprocal_for(scale)
        codes = encode(divide(to_float32(x), scale, reciprocal, False), FORMAT, True, CONVERTER)
        amax = finite_amax(to_float32(x), False, True)
    tl.store(out_ptr + offset(offset(batch, C) + col + cols, R) + row + rows, codes, inside)
    if factors is not None:  # every tile that writes to a place writes the same
        own = tl.load(scales.ptr + skipped + offset(row + rows, scales.row_stride), row_inside)
        tl.store(factors.rows + offset(batch, R) + row + rows, own, row_inside & (amax > 0))
        tl.store(factors.one, 1.0, tl.program_id(0) == 0)


def transpose_codes(source: Operand, out: Tensor, factors: Factors | None) -> None:
    (batch, rows, cols), architecture = source.data.shape, architecture_of(out.device)
    tile = plan_transpose(architecture)
    assert source.scale is not None
    data = source.data.view(torch.uint8) if source.data.dtype == out.dtype else source.data
    if factors is not None:
        zeroed(factors.rows)
    launcher(_transpose, batch * ceil_div(rows, tile.rows) * ceil_div(cols, tile.cols))(
        matrix_argument(data),
        scales_argument(source),
        data.stride(0),
        source.scale.stride(0),
        out.view(torch.uint8),
        factors,
        rows,
        cols,
        FORMAT=FORMATS[out.dtype],
        TILE_ROWS=tile.rows,
        TILE_COLS=tile.cols,
        SCALE_ROWS=scales_in(tile.rows, source.block_rows),
        SCALE_COLS=scales_in(tile.cols, source.block_cols),
        CONVERTER=converter_of(out.device),
        DEPENDENT=architecture.dependent_launch,
        num_warps=tile.warps,
        enable_fp_fusion=False,  # the division is exact only without it
        **launch_options(architecture.dependent_launch),
    )


def scales_in(tile: int, extent: Extent) -> int:
    return 1 if extent is None or extent % tile == 0 else tile
