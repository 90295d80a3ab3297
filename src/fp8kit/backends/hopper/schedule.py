"""The persistent product's pieces of work, which every warp finds for itself.

A piece is a tile of one part: of a share of K in a dense product, or of a group. Triton's tensors
are a power of two wide, so a tile of another width is two strips of columns, a wide and a narrow.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fp8kit.backends.portable.gemms.grouped import tile_in_depth_groups, tile_in_row_groups
from fp8kit.backends.portable.gemms.split_sums import range_of_part
from fp8kit.backends.portable.parts.group_table import BLOCK, tile_count
from fp8kit.backends.portable.parts.operands import banded_tile
from fp8kit.plans import hopper_tiles

STEP = gl.constexpr(hopper_tiles.STEP)
SLAB = gl.constexpr(hopper_tiles.SLAB)


class Work(NamedTuple):
    row: Any
    end_row: Any
    cols: Any  # at which each strip starts
    part: Any
    first_k: Any
    last_k: Any


@gluon.jit
def work_count(sizes, groups, CONFIG: gl.constexpr):
    M, N, _, parts = sizes
    if CONFIG.grouped == "m":
        tile_rows = tile_count(groups.table_ptr)
    else:
        tile_rows = gl.cdiv(M, CONFIG.consumers * SLAB) * parts
    return tile_rows * gl.cdiv(N, CONFIG.tile_n)


@gluon.jit
def locate_work(index, sizes, groups, CONFIG: gl.constexpr):
    M, N, K, parts = sizes
    TILE_M: gl.constexpr = CONFIG.consumers * SLAB
    tile_rows, tile_cols = gl.cdiv(M, TILE_M), gl.cdiv(N, CONFIG.tile_n)
    if CONFIG.grouped == "m":
        part, row, end_row, tile_col = tile_in_row_groups(
            groups.table_ptr, index, tile_cols, TILE_M
        )
        first_k, last_k = 0, gl.cdiv(K, STEP) * STEP
    elif CONFIG.grouped == "k":
        part, tile_row, tile_col, first_block, last_block = tile_in_depth_groups(
            groups.table_ptr, index, tile_rows, tile_cols
        )
        row, end_row, first_k, last_k = (
            tile_row * TILE_M,
            M,
            first_block * BLOCK,
            last_block * BLOCK,
        )
    else:
        part = index // (tile_rows * tile_cols)
        tile_row, tile_col = banded_tile(index - part * tile_rows * tile_cols, tile_rows, tile_cols)
        row, end_row = tile_row * TILE_M, M
        first_k, last_k = range_of_part(part, parts, K, STEP)
    cols = (tile_col * CONFIG.wide,)
    if CONFIG.narrow:  # after all the wide strips, so that each strip is aligned to its width
        cols += (tile_cols * CONFIG.wide + tile_col * CONFIG.narrow,)
    return Work(row, end_row, cols, part, first_k, last_k)
