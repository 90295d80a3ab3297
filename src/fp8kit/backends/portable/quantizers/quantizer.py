"""The casting kernel and the quantising kernel.

A block that fits a tile is read once. A larger one takes two launches, the first of which finds its
maximum with integer atomics. Each fused quantiser is one setting of the kernel's prologue.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8kit.backends.arguments import Given, Prologue, Quantized
from fp8kit.backends.portable.parts.codec import encode
from fp8kit.backends.portable.parts.converters import converter_of
from fp8kit.backends.portable.parts.dependent_launch import (
    launch_options,
    start_successor,
    wait_without_successor,
)
from fp8kit.backends.portable.parts.floats import (
    divide,
    divide_roughly,
    nan,
    reciprocal_for,
    to_float32,
)
from fp8kit.backends.portable.parts.operands import offset
from fp8kit.backends.portable.parts.zeros import zeroed
from fp8kit.backends.portable.quantizers.batches import Batch, batch_argument, pointers
from fp8kit.backends.portable.quantizers.prologue import (
    apply_prologue,
    find_inverse_rms,
    prologue_arguments,
    steps_of,
)
from fp8kit.backends.portable.quantizers.scale_rule import (
    bounds_argument,
    dynamic_scale,
    finite_amax,
    is_usable,
    power_of_two_above,
    raise_amax,
    store_scale,
)
from fp8kit.blocks import block_extents, ceil_div
from fp8kit.devices import architecture_of
from fp8kit.encoding import plain_scale
from fp8kit.formats import FORMATS, Format
from fp8kit.plans.quantize import fitted_to_row, plan_norm, plan_quantize, with_fewer_waves
from fp8kit.runtime import launcher, planned
from fp8kit.scales import Scaling

_CAST_TILE = 2048
_FEW_ROWS, _SHORT_SIDE = tl.constexpr(128), tl.constexpr(2048)


@triton.jit
def _cast(
    x_ptr,
    codes_ptr,
    count,
    stride,
    FORMAT: tl.constexpr,
    SATURATE: tl.constexpr,
    CONVERTER: tl.constexpr,
    TILE: tl.constexpr,
):
    index = offset(tl.program_id(0), TILE) + tl.arange(0, TILE)
    x = to_float32(tl.load(x_ptr + index * stride, mask=index < count))
    tl.store(codes_ptr + index, encode(x, FORMAT, SATURATE, CONVERTER), mask=index < count)


def cast(x: Tensor, out: Tensor, fmt: Format, saturate: bool) -> None:
    converter = converter_of(x.device)
    launcher(_cast, ceil_div(x.numel(), _CAST_TILE))(
        x,
        out.view(torch.uint8),
        x.numel(),
        x.stride(0),
        fmt,
        saturate,
        converter,
        _CAST_TILE,
        enable_fp_fusion=False,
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


@triton.jit
def _feeds_brief_product(rows, cols):
    """Such a product gains half a microsecond by starting at once. Any other does better on idle
    SMs, where programs that share operands become neighbours: in an H100 that saves up to 25%."""
    return (rows <= _FEW_ROWS) | ((rows < _SHORT_SIDE) & (cols <= _SHORT_SIDE))


@triton.jit
def _by_group(tile, GROUP: tl.constexpr):
    """One group to a row."""
    return tile.reshape(tile.numel // GROUP, GROUP)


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
    amax_limit_ptr,
    scale_floor,
    largest,
    residual,
    gate,
    weight,
    bias,
    sums,
    values,
    inverse_rms,
    eps,
    PROLOGUE: tl.constexpr,
    STAGE: tl.constexpr,
    FORMAT: tl.constexpr,
    POW2: tl.constexpr,
    MAY_OVERFLOW: tl.constexpr,
    ROWS_SHARE: tl.constexpr,
    COLS_SHARE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
    USED_COLS: tl.constexpr,
    GROUP: tl.constexpr,
    CONVERTER: tl.constexpr,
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
    if USED_COLS < TILE_COLS:  # which lets the compiler drop all work on the others
        col_inside &= tl.arange(0, TILE_COLS) < USED_COLS
    if GROUP is not None:
        col_block = tl.arange(0, TILE_COLS // GROUP)
        col_block_exists = col_block * GROUP < cols
    inside = row_inside[:, None] & col_inside[None, :]
    block_exists = row_block_exists[:, None] & col_block_exists[None, :]

    wait_without_successor(DEPENDENT)
    if STAGE == "measure" or _feeds_brief_product(rows, cols):
        start_successor(DEPENDENT)
    if PROLOGUE is None:
        x = tl.load(pointers(source, batch, row, col), mask=inside, other=0.0)
        if x.dtype != tl.float64:
            x = to_float32(x)
    else:
        x = apply_prologue(
            source, residual, gate, weight, bias, sums, values, inverse_rms, eps,
            batch, row, col, row_inside, inside, cols, PROLOGUE,
        )  # fmt: skip
    if GROUP is not None:
        x = _by_group(x, GROUP)

    if STAGE == "measure":
        amax = finite_amax(x, ROWS_SHARE, COLS_SHARE)
        raise_amax(pointers(known, batch, row_block, col_block), amax, block_exists)
    else:
        if STAGE == "whole":
            amax = finite_amax(x, ROWS_SHARE, COLS_SHARE)
            scale = dynamic_scale(amax, bounds, amax_limit_ptr, scale_floor, POW2)
            start_successor(DEPENDENT)  # this program ends before that one is under way
        else:
            scale = tl.load(pointers(known, batch, row_block, col_block), block_exists, other=1.0)
            if STAGE == "measured":
                scale = dynamic_scale(scale, bounds, amax_limit_ptr, scale_floor, POW2)
            elif POW2:
                scale = power_of_two_above(scale)
            if GROUP is not None:
                scale = _by_group(scale, 1)

        if PROLOGUE is not None and PROLOGUE.approximate:
            quotient = divide_roughly(x, scale)
        else:
            quotient = divide(x, scale, reciprocal_for(scale), MAY_OVERFLOW)
        if STAGE == "given":
            quotient = tl.where(is_usable(scale), quotient, nan())
        if largest is not None:
            quotient = tl.maximum(quotient, -largest, tl.PropagateNan.ALL)
            quotient = tl.minimum(quotient, largest, tl.PropagateNan.ALL)
        encoded = encode(quotient, FORMAT, True, CONVERTER)
        if GROUP is not None:
            encoded, scale = encoded.reshape(inside.shape), scale.reshape(block_exists.shape)
        tl.store(pointers(codes, batch, row, col), encoded, mask=inside)
        if (row_tile % row_tiles_per_block == 0) & (col_tile % col_tiles_per_block == 0):
            store_scale(pointers(scales, batch, row_block, col_block), scale, block_exists)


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


def _scales_argument(scale: Tensor) -> Batch | None:
    """The stride of a single row is arbitrary, and must not compile another variant."""
    batch = batch_argument(plain_scale(scale))
    return batch._replace(row_stride=1) if batch and scale.shape[1] == 1 else batch


def quantize(x: Tensor, out: Quantized, scaling: Scaling, given: Given, prologue: Prologue) -> None:
    architecture, has_norm = architecture_of(x.device), prologue.weight is not None
    fmt, (_, block_rows, block_cols) = FORMATS[scaling.dtype], block_extents(scaling.block, x.shape)
    sizes = x.shape[2], block_rows, block_cols
    # An activation keeps a row waiting longer. Encoding with integers has no registers to spare.
    has_registers = architecture.exact_convert and not fmt.fnuz
    if has_norm:
        tile = planned(plan_norm, *sizes, has_registers and prologue.gate is not None)
    else:
        tile = planned(plan_quantize, *sizes, architecture.dependent_launch)
        tile = tile if prologue.gate is not None else with_fewer_waves(tile, architecture)
    if has_registers and (tile.holds_rows or (not has_norm and prologue.gate is None)):
        tile = planned(fitted_to_row, tile, x.shape[2])
    inverse_rms = find_inverse_rms(x, prologue) if has_norm and not tile.holds_rows else None
    rows = _divide_axis(x.shape[1], block_rows, tile.rows)
    cols = _divide_axis(x.shape[2], None if tile.group else block_cols, tile.cols)
    stages: tuple[str, ...]
    if given.scale is not None:
        stages, known = ("given",), batch_argument(given.scale)
    elif tile.holds_block:
        stages, known = ("whole",), None
    else:
        amax = zeroed(x.new_empty(out.scale.shape, dtype=torch.float32))
        stages, known = ("measure", "measured"), batch_argument(amax)
    bounds, may_overflow = bounds_argument(scaling), given.may_overflow(scaling)
    saturates_early = may_overflow and (scaling.top or fmt.max_value) < fmt.max_value
    steps = steps_of(prologue)
    for stage in stages:
        launcher(_quantize, x.shape[0] * rows.tiles * cols.tiles)(
            batch_argument(x),
            batch_argument(out.data.view(torch.uint8)),
            _scales_argument(out.scale),
            known,
            bounds,
            *rows,
            *cols,
            given.amax_limit,
            scaling.scale_floor,
            bounds.top if saturates_early else None,
            *prologue_arguments(
                prologue, Quantized(*out[:2]) if stage == "measure" else out, inverse_rms
            ),
            PROLOGUE=steps,
            STAGE=stage,
            FORMAT=fmt,
            POW2=scaling.pow2,
            MAY_OVERFLOW=may_overflow,
            ROWS_SHARE=block_rows != 1,
            COLS_SHARE=block_cols != 1,
            TILE_ROWS=tile.rows,
            TILE_COLS=tile.cols,
            USED_COLS=tile.cols - tile.unused_cols,
            GROUP=tile.group,
            CONVERTER=converter_of(x.device),
            DEPENDENT=architecture.dependent_launch,
            num_warps=tile.warps,
            # The division is exact only if its products and sums round where they are written.
            enable_fp_fusion=steps is not None and steps.approximate,
            **launch_options(architecture.dependent_launch),
        )
