"""Tiles for the quantising kernels. They never depend on the number of rows."""

from __future__ import annotations

import functools
from typing import NamedTuple

from fp8kit.blocks import Extent, ceil_div, next_power_of_two
from fp8kit.devices import Architecture
from fp8kit.plans.tiles import TILE_SETS

_USUAL_ELEMENTS = 4096
_ELEMENTS_PER_WARP = 1024
_MOST_ELEMENTS = 32768  # what one program holds in registers
_MOST_NORMED_ELEMENTS = 16384  # and beside their weights, and their gates or residuals
_SMALLEST_GROUP = 16  # as many as a thread holds side by side


class QuantizeTile(NamedTuple):
    rows: int
    cols: int
    warps: int
    holds_block: bool  # if not, a first pass over the input has to find each block's maximum
    holds_rows: bool = False  # if not, a first pass has to find each row's norm, if there is one
    group: int | None = None  # the length of the blocks along a row, if the tile holds several
    steps: int = 1  # tiles along the columns that one program takes
    stages: int = 1  # of the loop over them
    unused_cols: int = 0  # at the tile's end, which no row reaches


@functools.lru_cache(maxsize=1024)
def plan_quantize(
    cols: int,
    block_rows: Extent,
    block_cols: Extent,
    starts_early: bool,
    most_elements: int = _MOST_ELEMENTS,
) -> QuantizeTile:
    """Along each axis a tile lies inside one block, unless that block's extent there is 1."""
    width = min(cols, block_cols or cols)
    if block_rows is not None:
        tile_rows, tile_cols = next_power_of_two(block_rows), next_power_of_two(width)
        if tile_rows * tile_cols <= most_elements:
            if block_cols == 1:
                tile_cols = min(128, max(1, _USUAL_ELEMENTS // tile_rows))
            if block_rows == 1:
                # Programs that start early crowd onto the few SMs that a product leaves idle.
                # Small ones then leave most of the work to those that start after it.
                tile_rows = _rows_for(2 * tile_cols if starts_early else tile_cols)
            return _tile(tile_rows, tile_cols, holds_block=True)
    tile_cols = 128 if block_cols == 1 else min(next_power_of_two(width), _USUAL_ELEMENTS)
    return _tile(_USUAL_ELEMENTS // tile_cols, tile_cols, holds_block=False)


@functools.lru_cache(maxsize=1024)
def plan_norm(cols: int, block_rows: Extent, block_cols: Extent, few_warps: bool) -> QuantizeTile:
    """Whole rows wherever their blocks allow it, so that the norm needs no pass of its own.

    With `few_warps` a thread holds twice as much, and a processor has more rows under way.
    """
    tile_cols = next_power_of_two(cols)
    group = None if block_cols is None or block_cols >= cols else block_cols
    divides_tile = group is None or (
        block_rows == 1 and group >= _SMALLEST_GROUP and tile_cols % group == 0
    )
    if tile_cols > _MOST_NORMED_ELEMENTS or not divides_tile:
        return plan_quantize(cols, block_rows, block_cols, False, _MOST_NORMED_ELEMENTS)
    tile = _tile(_rows_for(tile_cols), tile_cols, holds_block=block_rows == 1)
    warps = max(4, tile.warps // 2) if few_warps else tile.warps
    return tile._replace(warps=warps, holds_rows=True, group=group)


def fitted_to_row(tile: QuantizeTile, cols: int) -> QuantizeTile:
    """A thread takes four runs of 16 columns, and so can skip a last one that is past `cols`."""
    if tile.rows > 1 or tile.cols <= _USUAL_ELEMENTS or 4 * cols > 3 * tile.cols:
        return tile
    return tile._replace(warps=tile.cols // (4 * 16 * 32), unused_cols=tile.cols // 4)


def with_fewer_waves(tile: QuantizeTile, architecture: Architecture) -> QuantizeTile:
    """With 64 lanes a thread would hold so little that finding the scale outweighs converting."""
    is_wide = architecture.fp8_units and TILE_SETS[architecture.family].lanes == 64
    has_room = tile.rows * tile.cols <= tile.warps * _ELEMENTS_PER_WARP
    return tile._replace(warps=tile.warps // 2) if is_wide and has_room else tile


def plan_activated(architecture: Architecture, widths: tuple[int, ...]) -> QuantizeTile | None:
    """Its `cols` are one chunk of a row of such parts. None if a program cannot hold the row."""
    most_chunks = 8 if architecture.exact_convert else 4  # other encodings need more registers
    for threads in (128, 256, 512):
        cols = 8 * threads
        if sum(ceil_div(width, cols) for width in widths) <= most_chunks:
            return QuantizeTile(1, cols, threads // TILE_SETS[architecture.family].lanes, True)
    return None


def plan_inverse_rms(cols: int) -> QuantizeTile:
    """For the pass that finds the norms, which walks along its rows."""
    tile_cols = min(next_power_of_two(cols), _USUAL_ELEMENTS)
    return _tile(_rows_for(tile_cols), tile_cols, holds_block=False)


def plan_both_ways(
    architecture: Architecture, measures: bool, in_blocks: bool, gathers: bool
) -> QuantizeTile:
    """A tile is one block of rows, and holds a block of columns too where those share a scale."""
    wide = in_blocks or (measures and architecture.exact_convert)
    tile = QuantizeTile(128, 128 if wide else 64, _transposing_warps(architecture), in_blocks)
    if gathers and architecture.measured and not in_blocks:  # it then finds its tokens once
        return tile._replace(steps=4, stages=2 if measures else 1)
    return tile


def plan_gating(architecture: Architecture, measures: bool) -> QuantizeTile:
    """Small, for up to three inputs and two results. Fewer warps find maxima with less work."""
    return QuantizeTile(32, 64, _transposing_warps(architecture) // (2 if measures else 1), False)


def plan_transpose(architecture: Architecture) -> QuantizeTile:
    return QuantizeTile(128, 64, _transposing_warps(architecture), False)


def _transposing_warps(architecture: Architecture) -> int:
    """More elements for each thread share the work on scales, but without an exact conversion,
    encoding needs the registers."""
    return (128 if architecture.exact_convert else 256) // TILE_SETS[architecture.family].lanes


def _rows_for(tile_cols: int) -> int:
    return min(64, max(1, _USUAL_ELEMENTS // tile_cols))


def _tile(rows: int, cols: int, holds_block: bool) -> QuantizeTile:
    warps = min(16, max(4, rows * cols // _ELEMENTS_PER_WARP))
    return QuantizeTile(rows, cols, warps, holds_block)
