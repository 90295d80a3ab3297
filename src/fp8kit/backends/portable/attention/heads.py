"""Tensors with an axis of heads, as kernel arguments."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fp8kit.backends.portable.parts.operands import offset


class Heads(NamedTuple):
    ptr: Tensor
    batch_stride: int
    head_stride: int
    row_stride: int
    col_stride: int


def heads_argument(tensor: Tensor) -> Heads:
    """Of [batch, heads, rows, cols], or of that without its last axis."""
    return Heads(tensor, *(*tensor.stride(), 0)[:4])


def pages_argument(tensor: Tensor) -> Heads:
    """Of a tensor whose heads follow its rows."""
    return heads_argument(tensor.permute(0, 2, 1, *range(3, tensor.ndim)))


@triton.jit
def row_places(heads, batch, head, rows):
    corner = offset(batch, heads.batch_stride) + offset(head, heads.head_stride)
    return corner + offset(rows, heads.row_stride)


@triton.jit
def places_of(heads, batch, head, rows, cols):
    return row_places(heads, batch, head, rows)[:, None] + offset(cols, heads.col_stride)[None, :]


@triton.jit
def load_rows(heads, batch, head, rows, exist, SIZE: tl.constexpr, PADDED: tl.constexpr):
    """Zeros fill the rows that do not exist, and the columns from SIZE on."""
    cols = tl.arange(0, PADDED)
    inside = exist[:, None] if SIZE == PADDED else exist[:, None] & (cols < SIZE)[None, :]
    return tl.load(heads.ptr + places_of(heads, batch, head, rows, cols), inside, other=0.0)
