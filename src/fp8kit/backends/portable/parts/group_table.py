"""From the groups' offsets to a table that tells each program which rows are its own.

It is made on the device, so nothing waits, and it is the only place where offsets are read: bad
ones are put in order here and reach no other kernel.

The table is int32. Its first row of four has the number of tiles. Each further row describes the
group that owns a tile, or in a table by group that group: its number, its first row, its end row
and its first tile.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8kit.backends.arguments import Groups
from fp8kit.backends.experts import Routing
from fp8kit.backends.portable.parts.dependent_launch import launch_options, wait_for_inputs
from fp8kit.backends.portable.parts.operands import offset, vector_argument
from fp8kit.blocks import ceil_div
from fp8kit.devices import architecture_of
from fp8kit.plans import grouped
from fp8kit.runtime import launcher

BLOCK = tl.constexpr(grouped.BLOCK)
_ENTRIES, _GROUPS, _ZEROS = tl.constexpr(8), tl.constexpr(128), tl.constexpr(4096)  # in a step


@triton.jit
def tile_count(table_ptr):
    return tl.load(table_ptr)


@triton.jit
def table_entry(table_ptr, index):
    entry = table_ptr + 4 * (index + 1)
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)


@triton.jit
def store_entries(table_ptr, index, group, start, end, first_tile, mask):
    entries = table_ptr + 4 * (index + 1)
    tl.store(entries, group, mask)
    tl.store(entries + 1, start, mask)
    tl.store(entries + 2, end, mask)
    tl.store(entries + 3, first_tile, mask)


@triton.jit
def tiles_in(length, tile):
    return length // tile + (length % tile != 0).to(tl.int32)  # length + tile can pass 2**31


@triton.jit
def blocks_of_group(table_ptr, group):
    """Where a group starts and ends in the padded layout, counted in blocks."""
    _, start, end, first = table_entry(table_ptr, group)
    return first, first + tl.maximum(tiles_in(end - start, BLOCK), 1)


@triton.jit
def _larger(a, b):
    return tl.maximum(a, b)


@triton.jit
def _ends(offsets, group, groups, least, most):
    exists = (group >= 0) & (group < groups)
    given = tl.load(offsets.ptr + offset(group, offsets.stride), exists, other=0)
    return tl.minimum(tl.maximum(tl.associative_scan(given, 0, _larger), least), most)


@triton.jit(do_not_specialize=["groups", "rows", "tile", "fewest_tiles", "by_group", "out_rows"])
def _list_tiles(
    offsets,
    table_ptr,
    groups,
    rows,
    tile,
    fewest_tiles,
    by_group,
    out_ptr,
    out_rows,
    out_cols,
    DEPENDENT: tl.constexpr,
):
    program = tl.program_id(0)
    index = (program * _ENTRIES + tl.arange(0, _ENTRIES))[:, None]
    entries = tl.broadcast_to(index, _ENTRIES, _GROUPS)
    last_end, tiles = tl.zeros((), tl.int32), tl.zeros((), tl.int32)
    wait_for_inputs(DEPENDENT)
    for first_group in range(0, groups, _GROUPS):
        group = first_group + tl.arange(0, _GROUPS)
        starts = _ends(offsets, group - 1, groups, last_end, rows)
        ends = _ends(offsets, group, groups, last_end, rows)
        counts = tl.where(
            group < groups, tl.maximum(tiles_in(ends - starts, tile), fewest_tiles), 0
        )
        firsts = tiles + tl.cumsum(counts, 0) - counts
        first_index = tl.where(by_group != 0, group, firsts)[None, :]
        indices = tl.where(by_group != 0, (group < groups).to(tl.int32), counts)[None, :]
        owns = (index >= first_index) & (index < first_index + indices)
        store_entries(table_ptr, entries, group, starts, ends, firsts, owns)
        last_end, tiles = tl.max(ends, 0), tiles + tl.sum(counts, 0)
    tl.store(table_ptr, tiles, mask=program == 0)

    if out_ptr is not None:
        end, stride = offset(out_rows, out_cols), offset(tl.num_programs(0), _ZEROS)
        for first in range(offset(last_end, out_cols) + program * _ZEROS, end, stride):
            places = first + tl.arange(0, _ZEROS)
            tl.store(out_ptr + places, 0, mask=places < end)


def table_of_tiles(groups: Groups, tile: int, out: Tensor | None) -> Tensor:
    """For tiles of this many rows. The rows of `out` that are in no group become zeros."""
    most_tiles = grouped.most_tiles(groups.rows, groups.offsets.shape[0], tile)
    zeroed = out.view(torch.int16) if out is not None else None
    return _make_table(groups, most_tiles, tile, out=zeroed)


def table_for_experts(routing: Routing, tile: int) -> Tensor:
    if routing.table is not None and routing.tile_rows == tile:
        return routing.table
    return table_of_tiles(Groups(routing.offsets, routing.slot_count), tile, None)


def table_of_blocks(groups: Groups) -> Tensor:
    """For the blocks of the padded layout."""
    blocks = grouped.padded_rows(groups.rows, groups.offsets.shape[0]) // grouped.BLOCK
    return _make_table(groups, blocks, grouped.BLOCK, fewest_tiles=1)


def table_of_groups(groups: Groups) -> Tensor:
    return _make_table(
        groups, groups.offsets.shape[0], grouped.BLOCK, fewest_tiles=1, by_group=True
    )


def entry_count(table: Tensor) -> int:
    """The most that any offsets could use."""
    return table.shape[0] - 1


def _make_table(
    groups: Groups,
    entries: int,
    tile: int,
    fewest_tiles: int = 0,
    by_group: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    table = groups.offsets.new_empty((1 + entries, 4))
    architecture = architecture_of(table.device)
    zeroing = 0 if out is None else min(architecture.processors, out.numel() // _ZEROS.value)
    launcher(_list_tiles, max(ceil_div(entries, _ENTRIES.value), zeroing))(
        vector_argument(groups.offsets),
        table,
        groups.offsets.shape[0],
        min(groups.rows, 2**31 - 1),
        tile,
        fewest_tiles,
        int(by_group),
        out,
        *((0, 0) if out is None else out.shape),
        DEPENDENT=architecture.dependent_launch,
        enable_fp_fusion=False,
        **launch_options(architecture.dependent_launch),
    )
    return table
