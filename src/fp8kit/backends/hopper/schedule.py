"""The persistent product's pieces of work, which every warp finds for itself.

A piece is a tile of one part: of a share of K in a dense product, or of a group. Triton's tensors
are a power of two wide, so a tile of another width is two strips of columns, a wide and a narrow.

The divisions and loads that locate a piece take longer than storing its result, and the tensor
cores would wait for them. So a consumer's lanes locate the program's next 16 pieces at once.
Feeders run ahead, and take them one by one.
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
_AHEAD = gl.constexpr(16)  # pieces, whose four numbers fill two registers of a warp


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
def _lanes():
    return gl.arange(0, 2 * _AHEAD, gl.BlockedLayout([1], [2 * _AHEAD], [gl.num_warps()], [0]))


@gluon.jit
def start_schedule():
    """The lane that holds the next piece, and the two registers."""
    return gl.to_tensor(0), (_lanes(), _lanes())


@gluon.jit
def next_work(index, lane, held, sizes, groups, CONFIG: gl.constexpr):
    """The piece with this index, with its range of K moved to 0, and the schedule after it."""
    if lane == 0:
        last = work_count(sizes, groups, CONFIG) - 1
        indices = index + gl.minimum(_lanes() % _AHEAD * gl.num_programs(0), last - index)
        places, is_low = _locate(indices, sizes, groups, CONFIG), _lanes() < _AHEAD
        length = places[3] if CONFIG.grouped == "m" else places[4] - places[3]
        held = (gl.where(is_low, places[0], places[1]), gl.where(is_low, places[2], length))
    place = ()
    for i in gl.static_range(4):
        place += (gl.sum(gl.where(_lanes() == lane + i % 2 * _AHEAD, held[i // 2], 0), 0),)
    if CONFIG.grouped != "m":
        place = (place[0], place[1], place[2], 0, place[3])
    return _work_at(place, sizes, CONFIG), (lane + 1) % _AHEAD, held


@gluon.jit
def locate_work(index, sizes, groups, CONFIG: gl.constexpr):
    return _work_at(_locate(index, sizes, groups, CONFIG), sizes, CONFIG)


@gluon.jit
def _locate(index, sizes, groups, CONFIG: gl.constexpr):
    """The part, the first row and the tile's column; then the end row, or else the range of K."""
    M, N, K, parts = sizes
    TILE_M: gl.constexpr = CONFIG.consumers * SLAB
    tile_rows, tile_cols = gl.cdiv(M, TILE_M), gl.cdiv(N, CONFIG.tile_n)
    if CONFIG.grouped == "m":
        part, row, end_row, tile_col = tile_in_row_groups(
            groups.table_ptr, index, tile_cols, TILE_M
        )
        place = (part, row, tile_col, end_row)
    elif CONFIG.grouped == "k":
        part, tile_row, tile_col, first_block, last_block = tile_in_depth_groups(
            groups.table_ptr, index, tile_rows, tile_cols
        )
        place = (part, tile_row * TILE_M, tile_col, first_block * BLOCK, last_block * BLOCK)
    else:
        part = index // (tile_rows * tile_cols)
        tile_row, tile_col = banded_tile(index - part * tile_rows * tile_cols, tile_rows, tile_cols)
        first_k, last_k = range_of_part(part, parts, K, STEP)
        place = (part, tile_row * TILE_M, tile_col, first_k, last_k)
    return place


@gluon.jit
def _work_at(place, sizes, CONFIG: gl.constexpr):
    M, N, K, _ = sizes
    part, row, tile_col = place[:3]
    if CONFIG.grouped == "m":
        end_row, first_k, last_k = place[3], 0, gl.cdiv(K, STEP) * STEP
    else:
        end_row, first_k, last_k = M, place[3], place[4]
    cols = (tile_col * CONFIG.wide,)
    if CONFIG.gate is not None:
        cols += (cols[0] + N // 2,)
    elif CONFIG.narrow:  # after all the wide strips, so that each strip is aligned to its width
        cols += (gl.cdiv(N, CONFIG.tile_n) * CONFIG.wide + tile_col * CONFIG.narrow,)
    return Work(row, end_row, cols, part, first_k, last_k)


@gluon.jit
def slab_row(work, WHO: gl.constexpr, CONFIG: gl.constexpr):
    """A consumer's first row. TMA is slow to fill in rows past the end of a matrix, so its last
    slab moves back over the one before, and stores some of the same results again."""
    row = work.row + WHO * SLAB
    if CONFIG.grouped != "m":
        row = gl.where(row < work.end_row, gl.minimum(row, gl.maximum(work.end_row - SLAB, 0)), row)
    return row


@gluon.jit
def fed_row(work, WHO: gl.constexpr, CONFIG: gl.constexpr):
    """Where a consumer's operands and scales are read. Past the end that would be slow, and any
    rows do, since nobody stores the result."""
    row = slab_row(work, WHO, CONFIG)
    return gl.where(row < work.end_row, row, work.row if CONFIG.grouped == "m" else 0)


@gluon.jit
def tokens_in_rows(groups, rows, end_row):
    """For a product that gathers. Rows past the end repeat the last."""
    slots = gl.load(groups.slots_ptr + gl.minimum(rows, end_row - 1))
    return slots.to(gl.uint32) // gl.to_tensor(groups.top_k).to(gl.uint32)
