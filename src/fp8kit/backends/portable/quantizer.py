"""The casting kernel and the quantising kernel."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8kit.backends.arguments import ScaleRule
from fp8kit.backends.portable.codec import encode
from fp8kit.backends.portable.dependent_launch import launch_options, wait_for_inputs
from fp8kit.backends.portable.floats import divide, nan, reciprocal_for, to_float32
from fp8kit.backends.portable.operands import offset
from fp8kit.backends.portable.scale_rule import (
    bounds_argument,
    finite_amax,
    is_usable,
    power_of_two_above,
    raise_amax,
    scale_for,
)
from fp8kit.blocks import ceil_div
from fp8kit.devices import architecture_of
from fp8kit.formats import Format
from fp8kit.plans.quantize import plan_quantize

_CAST_TILE = 2048


@triton.jit
def _cast(
    x_ptr,
    codes_ptr,
    count,
    stride,
    FORMAT: tl.constexpr,
    SATURATE: tl.constexpr,
    EXACT_CONVERT: tl.constexpr,
    TILE: tl.constexpr,
):
    index = offset(tl.program_id(0), TILE) + tl.arange(0, TILE)
    x = to_float32(tl.load(x_ptr + index * stride, mask=index < count))
    tl.store(codes_ptr + index, encode(x, FORMAT, SATURATE, EXACT_CONVERT), mask=index < count)


def cast(x: Tensor, out: Tensor, fmt: Format, saturate: bool) -> None:
    exact_convert = architecture_of(x.device).exact_convert
    _cast[(ceil_div(x.numel(), _CAST_TILE),)](
        x,
        out.view(torch.uint8),
        x.numel(),
        x.stride(0),
        fmt,
        saturate,
        exact_convert,
        _CAST_TILE,
        enable_fp_fusion=False,
    )


class _Batch(NamedTuple):
    """A [batch, rows, cols] tensor of any strides."""

    ptr: Tensor
    batch_stride: int
    row_stride: int
    col_stride: int


def _batch_argument(tensor: Tensor) -> _Batch:
    # The stride of an axis of length 1 is arbitrary; zero keeps it from compiling new variants.
    batch_stride, row_stride, col_stride = tensor.stride()
    return _Batch(tensor, batch_stride if len(tensor) > 1 else 0, row_stride, col_stride)


@triton.jit
def _pointers(tensor, batch, rows, cols):
    return (
        tensor.ptr
        + offset(batch, tensor.batch_stride)
        + offset(rows, tensor.row_stride)[:, None]
        + offset(cols, tensor.col_stride)[None, :]
    )


@triton.jit
def _locate(tile, size, extent, tiles_per_block, TILE: tl.constexpr, SHARED: tl.constexpr):
    """Along one axis: a tile's indices, their mask, their blocks, and the blocks that exist."""
    lanes = tl.arange(0, TILE)
    if SHARED:
        block = tile // tiles_per_block
        skipped = offset(tile % tiles_per_block, TILE)
        start = offset(block, extent) + skipped
        room = tl.minimum(size - start, extent - skipped)
    else:
        start = offset(tile, TILE)
        room = size - start
    inside = lanes < tl.minimum(room, TILE).to(tl.int32)
    if SHARED:
        blocks, exists = block + tl.arange(0, 1), tl.full((1,), True, tl.int1)
    else:
        blocks, exists = start + lanes, inside
    return start + lanes, inside, blocks, exists


@triton.jit(do_not_specialize=["rows", "block_rows", "row_tiles", "row_tiles_per_block"])
def _quantize(
    source,
    codes,
    scales,
    known,  # each block's given scale, or its amax, as STAGE says
    bounds,
    rows,
    block_rows,
    row_tiles,
    row_tiles_per_block,
    cols,
    block_cols,
    col_tiles,
    col_tiles_per_block,
    STAGE: tl.constexpr,
    FORMAT: tl.constexpr,
    POW2: tl.constexpr,
    MAY_OVERFLOW: tl.constexpr,
    ROWS_SHARE: tl.constexpr,
    COLS_SHARE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
    EXACT_CONVERT: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    """STAGE is "whole", "given", or "measure" followed by "measured" for blocks beyond a tile."""
    strip, col_tile = tl.program_id(0) // col_tiles, tl.program_id(0) % col_tiles
    batch, row_tile = strip // row_tiles, strip % row_tiles
    row, row_inside, row_block, row_block_exists = _locate(
        row_tile, rows, block_rows, row_tiles_per_block, TILE_ROWS, ROWS_SHARE
    )
    col, col_inside, col_block, col_block_exists = _locate(
        col_tile, cols, block_cols, col_tiles_per_block, TILE_COLS, COLS_SHARE
    )
    inside = row_inside[:, None] & col_inside[None, :]
    block_exists = row_block_exists[:, None] & col_block_exists[None, :]

    wait_for_inputs(DEPENDENT)
    x = tl.load(_pointers(source, batch, row, col), mask=inside, other=0.0)
    if x.dtype != tl.float64:
        x = to_float32(x)

    if STAGE == "measure":
        amax = finite_amax(x, ROWS_SHARE, COLS_SHARE)
        raise_amax(_pointers(known, batch, row_block, col_block), amax, block_exists)
    else:
        if STAGE == "whole":
            scale = scale_for(finite_amax(x, ROWS_SHARE, COLS_SHARE), bounds)
        else:
            scale = tl.load(_pointers(known, batch, row_block, col_block), block_exists, other=1.0)
            if STAGE == "measured":
                scale = scale_for(scale, bounds)
        if POW2:
            scale = power_of_two_above(scale)

        quotient = divide(x, scale, reciprocal_for(scale), MAY_OVERFLOW)
        if STAGE == "given":
            quotient = tl.where(is_usable(scale), quotient, nan())
        encoded = encode(quotient, FORMAT, True, EXACT_CONVERT)
        tl.store(_pointers(codes, batch, row, col), encoded, mask=inside)
        if (row_tile % row_tiles_per_block == 0) & (col_tile % col_tiles_per_block == 0):
            tl.store(_pointers(scales, batch, row_block, col_block), scale, mask=block_exists)


class _Axis(NamedTuple):
    size: int
    extent: int
    tiles: int
    tiles_per_block: int


def _divide_axis(size: int, extent: int | None, tile: int) -> _Axis:
    if extent == 1:
        return _Axis(size, 1, ceil_div(size, tile), 1)
    extent = min(extent or size, size)
    tiles_per_block = ceil_div(extent, tile)
    return _Axis(size, extent, ceil_div(size, extent) * tiles_per_block, tiles_per_block)


def quantize(x: Tensor, data: Tensor, scale: Tensor, fmt: Format, rule: ScaleRule) -> None:
    architecture = architecture_of(x.device)
    tile = plan_quantize(x.shape[2], rule.block_rows, rule.block_cols)
    rows = _divide_axis(x.shape[1], rule.block_rows, tile.rows)
    cols = _divide_axis(x.shape[2], rule.block_cols, tile.cols)
    stages: tuple[str, ...]
    if rule.given is not None:
        stages, known = ("given",), _batch_argument(rule.given)
    elif tile.holds_block:
        stages, known = ("whole",), None
    else:
        stages, known = ("measure", "measured"), _batch_argument(scale.new_zeros(scale.shape))
    for stage in stages:
        _quantize[(x.shape[0] * rows.tiles * cols.tiles,)](
            _batch_argument(x),
            _batch_argument(data.view(torch.uint8)),
            _batch_argument(scale),
            known,
            bounds_argument(rule.limits, fmt),
            *rows,
            *cols,
            STAGE=stage,
            FORMAT=fmt,
            POW2=rule.limits.pow2,
            MAY_OVERFLOW=rule.given is not None or rule.limits.amax_limit is not None,
            ROWS_SHARE=rule.block_rows != 1,
            COLS_SHARE=rule.block_cols != 1,
            TILE_ROWS=tile.rows,
            TILE_COLS=tile.cols,
            EXACT_CONVERT=architecture.exact_convert,
            DEPENDENT=architecture.dependent_launch,
            num_warps=tile.warps,
            # The division is exact only if its products and sums round where they are written.
            enable_fp_fusion=False,
            **launch_options(architecture.dependent_launch),
        )
