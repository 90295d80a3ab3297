"""How a product reads a tile of an operand: plain or preshuffled, as it is or decoded."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from fp8kit.backends.arguments import Operand
from fp8kit.backends.portable.parts.codec import decode, decode_words
from fp8kit.backends.portable.parts.floats import convert_exactly
from fp8kit.backends.portable.parts.operands import Matrix, offset, room
from fp8kit.devices import architecture_of
from fp8kit.formats import FORMATS, Format

DOT_TYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}


@dataclass(frozen=True)
class Reading:
    format: Format | None  # None unless there are codes to decode
    by_words: bool
    preshuffled: bool
    as_stored: bool  # neighbouring threads load neighbouring bytes, and registers are reordered
    interleaved: bool  # each run of 16 along K is read as its even, then its odd elements


def prepare_reading(
    operand: Operand, decoded: bool, interleaved: bool, depth: int
) -> tuple[Matrix, Reading]:
    """The matrix's strides count elements, also where it points to words of four."""
    data = operand.data
    fmt = FORMATS.get(data.dtype) if decoded else None
    by_words = fmt is not None and operand.aligned
    view = data if fmt is None else data.view(torch.int32 if by_words else torch.uint8)
    # NVIDIA's FP8 units read shared memory, which loads fill without passing through registers.
    # Triton 3.6 cannot compile a shallow tile that is reordered on its way there.
    may_reorder = (by_words and depth > 32) or architecture_of(data.device).is_amd
    as_stored = operand.preshuffled and operand.aligned and may_reorder
    reading = Reading(fmt, by_words, operand.preshuffled, as_stored, interleaved)
    return Matrix(view, *data.stride()[-2:]), reading


@triton.jit
def load_tile(
    matrix,
    first_row,
    row_count,
    k,
    K,
    HOW: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    MASK_ROWS: tl.constexpr,
    DTYPE: tl.constexpr,
    sources=None,
):
    """[ROWS, DEPTH] from (`first_row`, `k`), as DTYPE unless that is None, with zeros past K.

    Rows past the end repeat earlier ones, which costs a loop no instructions, or with MASK_ROWS
    are zeros, which cost no memory traffic. With `sources`, those rows are gathered in their place.
    """
    FORMAT: tl.constexpr = HOW.format
    LOADS: tl.constexpr = 4 if HOW.by_words else 16  # loads that make 16 elements
    WIDTH: tl.constexpr = DEPTH // 16 * LOADS
    row_stride, width_left = matrix.row_stride, room(k, K, DEPTH)
    if HOW.by_words:
        # Written as multiples of LOADS, so that Triton still knows them to be aligned.
        row_stride, width_left, k = (
            row_stride // 16 * LOADS,
            width_left // 16 * LOADS,
            k // 16 * LOADS,
        )

    corner = offset(k, 16 if HOW.preshuffled else matrix.col_stride)
    if HOW.as_stored:
        # Sixteen rows lie in one strip of memory.
        strips, places = tl.arange(0, ROWS // 16), tl.arange(0, 16 * WIDTH)
        strips = tl.minimum(first_row // 16 + strips, (row_count - 1) // 16)
        offsets = (offset(strips, row_stride) * 16)[:, None] + places[None, :]
        values = tl.load(matrix.ptr + offsets + corner, (places < 16 * width_left)[None, :], 0.0)
        values = values.reshape(ROWS // 16, DEPTH // 16, 16, LOADS).permute(0, 2, 1, 3)
        values = values.reshape(ROWS, WIDTH)
    else:
        rows, depth = tl.arange(0, ROWS), tl.arange(0, WIDTH)
        inside = (depth < width_left)[None, :]
        if MASK_ROWS:
            inside = inside & (rows < room(first_row, row_count, ROWS))[:, None]
        if sources is not None:
            rows = sources
        elif MASK_ROWS:
            corner += offset(first_row, row_stride)
        else:
            # Not all the same row: that line of cache would halve the speed.
            spare_rows = tl.minimum(rows % 64, row_count - 1)
            rows = tl.where(first_row + rows < row_count, first_row + rows, spare_rows)
        if HOW.preshuffled:
            row_offsets = offset(rows >> 4, row_stride) * 16 + (rows & 15) * LOADS
            depth_offsets = depth // LOADS * (16 * LOADS) + depth % LOADS
        else:
            row_offsets, depth_offsets = offset(rows, row_stride), offset(depth, matrix.col_stride)
        offsets = row_offsets[:, None] + depth_offsets[None, :]
        values = tl.load(matrix.ptr + offsets + corner, mask=inside, other=0.0)

    if HOW.by_words:
        values = decode_words(values, FORMAT)
    elif FORMAT is not None:
        values = decode(values, FORMAT)
    if HOW.interleaved:
        values = values.reshape(ROWS, DEPTH // 16, 8, 2).permute(0, 1, 3, 2).reshape(ROWS, DEPTH)
    if DTYPE is not None:
        values = convert_exactly(values, DTYPE)
    return values
