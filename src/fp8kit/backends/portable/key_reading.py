"""How the indexer's kernels find and read keys, contiguous or paged, and queries."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8kit.backends.keys import Keys, grain_of
from fp8kit.backends.portable.codec import decode, decode_words
from fp8kit.backends.portable.floats import convert_exactly, from_bits
from fp8kit.backends.portable.operands import offset
from fp8kit.formats import FORMATS, Format


@dataclass(frozen=True)
class RowReading:
    """How rows of `depth` codes are read. An element is a code, or a word of four."""

    format: Format | None  # None unless there are codes to decode
    depth: int
    codes_in_element: int
    grain: int  # elements by which every row is aligned
    preshuffled: bool


class Rows(NamedTuple):
    """Codes lie along the last axis. The other strides count grains, to show their alignment."""

    ptr: Tensor
    outer_stride: int
    middle_stride: int
    row_stride: int
    col_stride: int


class KeyScales(NamedTuple):
    ptr: Tensor
    page_stride: int
    stride: int


def prepare_rows(codes: Tensor, decoded: bool, preshuffled: bool) -> tuple[Rows, RowReading]:
    """`codes` has four dimensions."""
    fmt, grain = FORMATS[codes.dtype] if decoded else None, grain_of(codes)
    codes_in_element = 4 if decoded and grain >= 4 and codes.numel() else 1
    view = codes.view(torch.int32 if codes_in_element == 4 else torch.uint8) if decoded else codes
    outer, middle, row, col = codes.stride()
    # The stride of an axis of length 1 is arbitrary; zero keeps it from compiling new variants.
    rows = Rows(view, outer // grain if len(codes) > 1 else 0, middle // grain, row // grain, col)
    reading = RowReading(
        fmt, codes.shape[3], codes_in_element, grain // codes_in_element, preshuffled
    )
    return rows, reading


def prepare_keys(keys: Keys, decoded: bool) -> tuple[Rows, KeyScales, RowReading]:
    rows, reading = prepare_rows(keys.codes[:, None], decoded, keys.preshuffled)
    page_stride, stride = keys.scales.stride()[:2]
    scales = KeyScales(keys.scales, page_stride if len(keys.scales) > 1 else 0, stride)
    return rows._replace(middle_stride=0), scales, reading


@triton.jit
def slot_offsets(codes, slots, HOW: tl.constexpr):
    """Where keys start in their page. Preshuffled, sixteen lie interleaved in one strip."""
    if HOW.preshuffled:
        strips = offset(slots >> 4, codes.row_stride) * (16 * HOW.grain)
        offsets = strips + (slots & 15) * (16 // HOW.codes_in_element)
    else:
        offsets = offset(slots, codes.row_stride) * HOW.grain
    return offsets


@triton.jit
def depth_offsets(codes, elements, HOW: tl.constexpr):
    RUN: tl.constexpr = 16 // HOW.codes_in_element
    if HOW.preshuffled:
        offsets = elements // RUN * (16 * RUN) + elements % RUN
    else:
        offsets = offset(elements, codes.col_stride)
    return offsets


@triton.jit
def load_rows(
    codes, corner, rows, inside, step, HOW: tl.constexpr, DEPTH: tl.constexpr, DTYPE: tl.constexpr
):
    """One step of DEPTH codes from the rows that start at `corner + rows`; zeros outside them."""
    WIDTH: tl.constexpr = DEPTH // HOW.codes_in_element
    FORMAT: tl.constexpr = HOW.format
    elements = step * WIDTH + tl.arange(0, WIDTH)
    mask = inside[:, None]
    if HOW.depth % DEPTH != 0 or HOW.depth == 0:
        mask = mask & (elements < HOW.depth // HOW.codes_in_element)[None, :]
    offsets = rows[:, None] + depth_offsets(codes, elements, HOW)[None, :]
    values = tl.load(codes.ptr + offsets + corner, mask, other=0.0)
    if HOW.codes_in_element == 4:
        values = convert_exactly(decode_words(values, FORMAT), DTYPE)
    elif FORMAT is not None:
        values = convert_exactly(decode(values, FORMAT), DTYPE)
    return values


@triton.jit
def load_key_scales(pointers, inside):
    if pointers.dtype.element_ty == tl.float32:
        values = tl.load(pointers, inside, other=0.0)
    else:
        bits = tl.load(pointers, inside, other=0).to(tl.int32)
        for byte in tl.static_range(1, 4):
            bits |= tl.load(pointers + byte, inside, other=0).to(tl.int32) << (8 * byte)
        values = from_bits(bits)
    return values
