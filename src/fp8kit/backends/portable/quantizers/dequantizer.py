"""A matrix of codes as floats, for the gradient that passes a frozen layer."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8kit.backends.arguments import Operand
from fp8kit.backends.portable.parts.codec import decode_natively
from fp8kit.backends.portable.parts.converters import converter_of
from fp8kit.backends.portable.parts.floats import LARGEST, nan, round_to
from fp8kit.backends.portable.parts.operands import (
    from_corner,
    matrix_argument,
    offset,
    room,
    scale_offset,
    scale_pointers,
    scales_argument,
    tile_pointers,
    wide_scales,
)
from fp8kit.backends.portable.quantizers.transposer import scales_in
from fp8kit.blocks import ceil_div
from fp8kit.formats import FORMATS
from fp8kit.runtime import launcher

_ROWS, _COLS = tl.constexpr(32), tl.constexpr(128)


@triton.jit
def _dequantize(
    codes,
    scales,
    out_ptr,
    R,
    C,
    largest,
    FORMAT: tl.constexpr,
    SCALE_COLS: tl.constexpr,
    CONVERTER: tl.constexpr,
):
    col_tiles = (C - 1) // _COLS + 1
    row = offset(tl.program_id(0) // col_tiles, _ROWS)
    col = offset(tl.program_id(0) % col_tiles, _COLS)
    rows, cols = tl.arange(0, _ROWS), tl.arange(0, _COLS)
    inside = (rows < room(row, R, _ROWS))[:, None] & (cols < room(col, C, _COLS))[None, :]
    by_col = scale_offset(scales, tl.minimum(col + tl.arange(0, SCALE_COLS), C - 1))
    scale = tl.load(scale_pointers(scales, row + rows, R)[:, None] + by_col[None, :])
    scale = wide_scales(scale)
    stored = tl.load(tile_pointers(from_corner(codes, row, col), rows, cols), inside, other=0)
    x = decode_natively(stored, FORMAT, CONVERTER).to(tl.float32)

    values = x * tl.where(tl.abs(scale) <= LARGEST, scale, nan())
    clamped = tl.maximum(values, -largest, tl.PropagateNan.ALL)
    clamped = tl.minimum(clamped, largest, tl.PropagateNan.ALL)
    if FORMAT.has_infinity:
        clamped = tl.where(tl.abs(x) <= LARGEST, clamped, values)
    places = offset(row + rows, C)[:, None] + (col + cols)[None, :]
    tl.store(out_ptr + places, round_to(clamped, out_ptr.dtype.element_ty), inside)


def dequantize(source: Operand, out: Tensor) -> None:
    rows, cols = out.shape
    launcher(_dequantize, ceil_div(rows, _ROWS.value) * ceil_div(cols, _COLS.value))(
        matrix_argument(source.data.view(torch.uint8)),
        scales_argument(source),
        out,
        rows,
        cols,
        torch.finfo(out.dtype).max,
        FORMAT=FORMATS[source.data.dtype],
        SCALE_COLS=scales_in(_COLS.value, source.block_cols),
        CONVERTER=converter_of(out.device),
        enable_fp_fusion=False,
    )
