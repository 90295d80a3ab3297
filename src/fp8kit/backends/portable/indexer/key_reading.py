"""How the indexer's kernels find and read keys, contiguous or paged, and queries."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8kit.backends.keys import Keys, grain_of
from fp8kit.backends.portable.parts.codec import decode, decode_words
from fp8kit.backends.portable.parts.floats import convert_exactly, from_bits
from fp8kit.backends.portable.parts.operands import offset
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


class Places(NamedTuple):
    """The rows of a tile start at `corner + rows`."""

    corner: Any
    rows: Any
    inside: Any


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
    rows = Rows(
        view, outer // grain if codes.shape[0] > 1 else 0, middle // grain, row // grain, col
    )
    reading = RowReading(
        fmt, int(codes.shape[3]), codes_in_element, grain // codes_in_element, preshuffled
    )
    return rows, reading


def prepare_keys(keys: Keys, decoded: bool) -> tuple[Rows, KeyScales, RowReading]:
    rows, reading = prepare_rows(keys.codes[:, None], decoded, keys.preshuffled)
    page_stride, stride = keys.scales.stride()[:2]
    scales = KeyScales(keys.scales, page_stride if keys.scales.shape[0] > 1 else 0, stride)
    return rows._replace(middle_stride=0), scales, reading


@triton.jit
def page_offset(codes, page, HOW: tl.constexpr):
    return offset(page, codes.outer_stride) * HOW.grain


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
    LOADS: tl.constexpr = 16 // HOW.codes_in_element
    if HOW.preshuffled:
        offsets = elements // LOADS * (16 * LOADS) + elements % LOADS
    else:
        offsets = offset(elements, codes.col_stride)
    return offsets


@triton.jit
def locate_keys(
    codes,
    scales,
    table,
    sequence,
    pages,
    first,
    end,
    HOW: tl.constexpr,
    KEYS: tl.constexpr,
    PAGE: tl.constexpr,
):
    """The places of a sequence's KEYS keys from `first` on, and pointers to their scales."""
    slots = tl.arange(0, KEYS)
    if PAGE is None:
        corner, rows = slot_offsets(codes, first, HOW), slot_offsets(codes, slots, HOW)
        inside = slots < end - first
        scale_pointers = scales.ptr + offset(slots, scales.stride) + offset(first, scales.stride)
    elif PAGE % KEYS == 0:  # the tile lies in one page, all of which may be read
        page = tl.load(table_entries(table, sequence, first // PAGE))
        inside = tl.full((KEYS,), True, tl.int1) & (page >= 0) & (page < pages)
        corner = page_offset(codes, page, HOW) + slot_offsets(codes, first % PAGE, HOW)
        rows = slot_offsets(codes, slots, HOW)
        scale_corner = offset(page, scales.page_stride) + first % PAGE * scales.stride
        scale_pointers = scales.ptr + slots * scales.stride + scale_corner
    else:
        page = tl.load(
            table_entries(table, sequence, (first + slots) // PAGE), slots < end - first, -1
        )
        inside = (page >= 0) & (page < pages)
        slots = (slots if KEYS % PAGE == 0 else first + slots) % PAGE
        corner, rows = 0, page_offset(codes, page, HOW) + slot_offsets(codes, slots, HOW)
        scale_pointers = scales.ptr + offset(page, scales.page_stride) + slots * scales.stride
    return Places(corner, rows, inside), scale_pointers


@triton.jit
def table_entries(table, sequence, index):
    return table.ptr + offset(sequence, table.row_stride) + offset(index, table.col_stride)


@triton.jit
def row_pointers(codes, places, elements, HOW: tl.constexpr, DEPTH: tl.constexpr):
    """To the elements of a step of DEPTH codes in each row, with the mask of those that exist."""
    mask = places.inside[:, None]
    if HOW.depth % DEPTH != 0 or HOW.depth == 0:
        mask = mask & (elements < HOW.depth // HOW.codes_in_element)[None, :]
    offsets = places.rows[:, None] + depth_offsets(codes, elements, HOW)[None, :]
    return codes.ptr + offsets + places.corner, mask


@triton.jit
def load_rows(codes, places, step, HOW: tl.constexpr, DEPTH: tl.constexpr, DTYPE: tl.constexpr):
    """One step of DEPTH codes from each row, with zeros for those that do not exist."""
    WIDTH: tl.constexpr = DEPTH // HOW.codes_in_element
    FORMAT: tl.constexpr = HOW.format
    pointers, mask = row_pointers(codes, places, step * WIDTH + tl.arange(0, WIDTH), HOW, DEPTH)
    values = tl.load(pointers, mask, other=0.0)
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
