"""Strided matrices and scales as kernel arguments, and the loads that every product shares."""

import functools
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fp8kit.backends.arguments import Operand
from fp8kit.backends.portable.parts.floats import from_bits, nan, round_to, to_float32
from fp8kit.encoding import plain_scale

_BAND = tl.constexpr(8)  # rows of tiles
constant_field = functools.cache(tl.constexpr)  # for a tuple of arguments


class Matrix(NamedTuple):
    ptr: Tensor
    row_stride: int
    col_stride: int


class Scales(NamedTuple):
    ptr: Tensor
    row_stride: int
    col_stride: int
    block_rows: tl.constexpr
    block_cols: tl.constexpr


class Vector(NamedTuple):
    ptr: Tensor
    stride: int


def matrix_argument(tensor: Tensor) -> Matrix:
    return Matrix(tensor, *tensor.stride()[-2:])


def scales_argument(operand: Operand) -> Scales | None:
    """A block that spans an axis gets stride 0 there, so that no argument depends on M."""
    if operand.scale is None:
        return None
    row_stride, col_stride = operand.scale.stride()[-2:]
    return Scales(
        plain_scale(operand.scale),
        row_stride if operand.block_rows else 0,
        col_stride if operand.block_cols else 0,
        constant_field(operand.block_rows or 1),
        constant_field(operand.block_cols or 1),
    )


def vector_argument(tensor: Tensor | None) -> Vector | None:
    return None if tensor is None else Vector(tensor, tensor.stride(-1))


def group_stride(tensor: Tensor | None, ndim: int) -> int:
    """With `ndim` axes it has a part for each group. With fewer, all groups share it."""
    return tensor.stride(0) if tensor is not None and tensor.ndim == ndim else 0


@triton.jit
def offset(index, stride):
    """`index * stride` can pass 2**31."""
    return index.to(tl.int64) * stride


@triton.jit
def room(first, count, MOST: tl.constexpr):
    """How many of MOST indices from `first` on are below `count`; zero or less if none is."""
    return tl.minimum(count - first, MOST).to(tl.int32)


@triton.jit
def from_corner(matrix, row, col):
    corner = offset(row, matrix.row_stride) + offset(col, matrix.col_stride)
    return Matrix(matrix.ptr + corner, matrix.row_stride, matrix.col_stride)


@triton.jit
def tile_pointers(matrix, rows, cols):
    places = offset(rows, matrix.row_stride)[:, None] + offset(cols, matrix.col_stride)[None, :]
    return matrix.ptr + places


@triton.jit
def scale_rows(scales, rows, row_count):
    """Where each row's scales start. Rows past the end borrow the last row's."""
    return offset(tl.minimum(rows, row_count - 1) // scales.block_rows, scales.row_stride)


@triton.jit
def scale_pointers(scales, rows, row_count):
    return scales.ptr + scale_rows(scales, rows, row_count)


@triton.jit
def scale_offset(scales, k):
    return offset(k // scales.block_cols, scales.col_stride)


@triton.jit
def wide_scales(values):
    """Bytes are E8M0, whose least is subnormal in float32 and whose last is NaN."""
    if values.dtype == tl.uint8:
        powers = from_bits(tl.maximum(values.to(tl.int32) << 23, 1 << 22))
        values = tl.where(values == 255, nan(), powers)
    return values


@triton.jit
def load_slice(ptr, stride, first, count, LENGTH: tl.constexpr):
    """Masked, so that the addresses differ by constants and need no registers."""
    index = tl.arange(0, LENGTH)
    start = ptr + offset(first, stride)
    return tl.load(start + offset(index, stride), index < room(first, count, LENGTH), other=0.0)


@triton.jit
def load_bias(bias, cols, N):
    return to_float32(tl.load(bias.ptr + offset(tl.minimum(cols, N - 1), bias.stride)))


@triton.jit
def store_tile(out, values, rows, cols, M, N):
    """`rows` and `cols` broadcast against `values`."""
    pointers = out.ptr + offset(rows, out.row_stride) + offset(cols, out.col_stride)
    tl.store(pointers, round_to(values, out.ptr.dtype.element_ty), mask=(rows < M) & (cols < N))


@triton.jit
def banded_tile(index, tile_rows, tile_cols):
    """A tile's row and column. Tiles go down bands of rows, so neighbours share operands in L2."""
    first_row = index // (_BAND * tile_cols) * _BAND
    height = tl.minimum(tile_rows - first_row, _BAND)
    within = index - first_row * tile_cols
    return first_row + within % height, within // height


@triton.jit
def program_by_chiplet(programs, CHIPLETS: tl.constexpr):
    """The program's number, changed so that each chiplet, with its own L2, gets a run of them."""
    index = tl.program_id(0)
    if CHIPLETS > 1:
        chiplet = index % CHIPLETS
        first = chiplet * (programs // CHIPLETS) + tl.minimum(chiplet, programs % CHIPLETS)
        index = first + index // CHIPLETS
    return index
