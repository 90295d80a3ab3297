"""Two small kernels over groups: the sum of each one's rows, and a copy in the padded layout."""

import triton
import triton.language as tl
from torch import Tensor

from fp8kit.backends.arguments import Groups, as_integers
from fp8kit.backends.portable.parts.floats import to_float32
from fp8kit.backends.portable.parts.group_table import (
    BLOCK,
    entry_count,
    table_entry,
    table_of_blocks,
    table_of_groups,
    tile_count,
    tiles_in,
)
from fp8kit.backends.portable.parts.operands import from_corner, matrix_argument, offset, room
from fp8kit.blocks import ceil_div
from fp8kit.runtime import launcher

_WIDTH = tl.constexpr(64)  # of the axis that is not grouped, for each program


@triton.jit
def _sum_groups(x, table_ptr, out_ptr, C):
    tiles = (C - 1) // _WIDTH + 1
    group, start, end, _ = table_entry(table_ptr, tl.program_id(0) // tiles)
    rows, cols = (
        tl.arange(0, BLOCK),
        offset(tl.program_id(0) % tiles, _WIDTH) + tl.arange(0, _WIDTH),
    )
    places = offset(rows, x.row_stride)[:, None] + (cols * x.col_stride)[None, :]
    total = tl.zeros((BLOCK, _WIDTH), tl.float32)
    for block in range(tiles_in(end - start, BLOCK)):
        row = start + block * tl.full((), BLOCK, tl.int32)
        inside = (rows < end - row)[:, None] & (cols < C)[None, :]
        total += to_float32(tl.load(x.ptr + offset(row, x.row_stride) + places, inside, other=0.0))
    tl.store(out_ptr + offset(group, C) + cols, tl.sum(total, 0), cols < C)


def sum_groups(x: Tensor, groups: Groups, out: Tensor) -> None:
    launcher(_sum_groups, out.shape[0] * ceil_div(x.shape[1], _WIDTH.value))(
        matrix_argument(x),
        table_of_groups(groups),
        out,
        x.shape[1],
        num_warps=8,
        enable_fp_fusion=False,
    )


@triton.jit
def _copy_block(codes, out, row, col, block, rows, length):
    indices, depth = tl.arange(0, _WIDTH)[:, None], tl.arange(0, BLOCK)[None, :]
    source, target = from_corner(codes, row, col), from_corner(out, row, offset(block, BLOCK))
    places = offset(indices, source.row_stride) + offset(depth, source.col_stride)
    values = tl.load(source.ptr + places, (indices < rows) & (depth < length), other=0)
    tl.store(target.ptr + offset(indices, target.row_stride) + depth, values, indices < rows)


@triton.jit(do_not_specialize=["blocks"])
def _pad_groups(codes, table_ptr, out, R, blocks):
    block, row = tl.program_id(0) % blocks, offset(tl.program_id(0) // blocks, _WIDTH)
    if block < tile_count(table_ptr):
        _, start, end, first_block = table_entry(table_ptr, block)
        col, rows = start + (block - first_block) * BLOCK, room(row, R, _WIDTH)
        if (start | end) % 16 == 0:  # written so that Triton sees it, and loads 16 bytes at once
            _copy_block(codes, out, row, col // 16 * 16, block, rows, (end - col) // 16 * 16)
        else:
            _copy_block(codes, out, row, col, block, rows, end - col)


def pad_groups(codes: Tensor, groups: Groups, out: Tensor) -> None:
    table = table_of_blocks(groups)
    launcher(_pad_groups, entry_count(table) * ceil_div(codes.shape[0], _WIDTH.value))(
        matrix_argument(as_integers(codes)),
        table,
        matrix_argument(as_integers(out)),
        codes.shape[0],
        entry_count(table),
        num_warps=8,
        enable_fp_fusion=False,
    )
