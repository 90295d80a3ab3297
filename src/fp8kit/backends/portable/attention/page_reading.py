"""One step of a sequence's keys or values, from their pages to float16."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8kit.backends.portable.attention.heads import Heads, load_rows, pages_argument, row_places
from fp8kit.backends.portable.parts.codec import decode_natively, decode_words_natively
from fp8kit.backends.portable.parts.floats import convert_exactly
from fp8kit.backends.portable.parts.operands import offset
from fp8kit.devices import Architecture

_NO_AXIS, _TOKENS, _CHANNELS = tl.constexpr(0), tl.constexpr(1), tl.constexpr(3)


def codes_argument(codes: Tensor, architecture: Architecture) -> tuple[Heads, int]:
    """And the axis along which they are read as words, which is faster but on sm90 and later."""
    codes = codes.view(torch.uint8)
    for axis in () if architecture.exact_convert else (_CHANNELS.value, _TOKENS.value):
        others = [stride for other, stride in enumerate(codes.stride()) if other != axis]
        is_aligned = not any(each % 4 for each in (codes.data_ptr(), codes.shape[axis], *others))
        if codes.stride(axis) == 1 and is_aligned:
            page, place, head, col = (
                max(stride // 4, int(other == axis)) for other, stride in enumerate(codes.stride())
            )
            return Heads(codes, page, head, place, col), axis
    return pages_argument(codes), _NO_AXIS.value


@triton.jit
def find_keys(table, step_place, RUN: tl.constexpr, CONFIG: tl.constexpr):
    """For each RUN of keys: its page, its number there, and whether the cache has that page."""
    RUNS: tl.constexpr = CONFIG.keys // RUN
    IN_A_PAGE: tl.constexpr = CONFIG.page_size // RUN
    batch, _, step, entries, pages = step_place
    lanes, row_ptr = tl.arange(0, RUNS), table.ptr + offset(batch, table.row_stride)
    if IN_A_PAGE % RUNS == 0:
        page = tl.load(row_ptr + offset(step // (IN_A_PAGE // RUNS), table.col_stride))
        place = step % (IN_A_PAGE // RUNS) * RUNS + lanes
    else:
        entry, place = (step * RUNS + lanes) // IN_A_PAGE, (step * RUNS + lanes) % IN_A_PAGE
        page = tl.load(row_ptr + offset(entry, table.col_stride), entry < entries, other=-1)
    return page, place, tl.broadcast_to((page >= 0) & (page < pages), lanes.shape)


@triton.jit
def load_codes(
    codes,
    table,
    step_place,
    SIZE: tl.constexpr,
    PADDED: tl.constexpr,
    WORDS: tl.constexpr,
    CONFIG: tl.constexpr,
):
    """[keys, PADDED]. Zeros stand for what is missing."""
    FORMAT: tl.constexpr = CONFIG.format
    head = step_place[1]
    page, place, found = find_keys(table, step_place, 4 if WORDS == _TOKENS else 1, CONFIG)
    words_ptr = codes.ptr.to(tl.pointer_type(tl.int32))
    if WORDS == _TOKENS:
        cols = tl.arange(0, PADDED)[:, None]
        places = row_places(codes, page, head, place)[None, :] + offset(cols, codes.col_stride)
        words = tl.load(words_ptr + places, found[None, :] & (cols < SIZE), other=0)
        values = decode_words_natively(words, FORMAT, CONFIG.converter).T
    elif WORDS == _CHANNELS:
        cols = tl.arange(0, PADDED // 4)[None, :]
        places = row_places(codes, page, head, place)[:, None] + cols
        words = tl.load(words_ptr + places, found[:, None] & (cols < SIZE // 4), other=0)
        values = decode_words_natively(words, FORMAT, CONFIG.converter)
    else:
        loaded = load_rows(codes, page, head, place, found, SIZE, PADDED)
        values = decode_natively(loaded, FORMAT, CONFIG.converter)
    return convert_exactly(values, tl.float16)
