"""Which keys each query sees, and how the programs of a logits kernel share them out.

Lengths stay on the device, so each block of queries gets several programs, by the width of the
result. They share the keys that its windows cover evenly, and then write -inf to the rest. So a
long sequence cannot hold up a batch, and nothing but the result is allocated. Fewer, longer shares
gain up to 3% on sequences of one length, and lose about 30% on uneven ones. For up to 128
paged sequences, the Hopper kernel deals its programs out by their lengths instead.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fp8kit.backends.portable.parts.operands import offset

OUTSIDE = tl.constexpr(float("-inf"))
FILLED_AT_ONCE = tl.constexpr(256)
_LEAST_SHARE = tl.constexpr(256)  # keys; fewer would not repay loading the queries


class Share(NamedTuple):
    """In tiles of keys: those that a block of queries sees, and this program's part of them."""

    first: Any
    last: Any
    own_first: Any
    own_last: Any
    last_key: Any


@triton.jit
def locate_block(queries, parts, QUERIES: tl.constexpr):
    """This program's sequence, its first query there, and its part of their keys."""
    # Neighbouring programs take the same part, so they read the same keys or are equally idle.
    # The last queries come first, since causal windows make theirs the longest work.
    blocks, blocks_in_sequence = tl.num_programs(0) // parts, tl.cdiv(queries, QUERIES)
    block, part = blocks - 1 - tl.program_id(0) % blocks, tl.program_id(0) // blocks
    return block // blocks_in_sequence, block % blocks_in_sequence * QUERIES, part


@triton.jit
def load_windows(starts, ends, sequence, rows, queries, key_count):
    """Clamped to the keys. An empty window ends at 0 and starts after the last key."""
    exists = rows < queries
    if starts is None:
        length = tl.load(ends.ptr + offset(sequence, ends.stride)).to(tl.int64)
        start, end = 0 * rows, tl.maximum(length, 0) - (queries - 1 - rows)
    else:
        start = tl.load(starts.ptr + offset(rows, starts.stride), exists, other=0)
        end = tl.load(ends.ptr + offset(rows, ends.stride), exists, other=0)
    start, end = tl.maximum(start, 0), tl.minimum(end, key_count)
    exists &= start < end
    return tl.where(exists, start, key_count).to(tl.int32), tl.where(exists, end, 0).to(tl.int32)


@triton.jit
def share_out(start, end, part, parts, KEYS: tl.constexpr):
    last_key = tl.max(end)
    last = tl.cdiv(last_key, KEYS)
    first = tl.minimum(tl.min(start) // KEYS, last)
    each = tl.maximum(tl.cdiv(last - first, parts), _LEAST_SHARE // KEYS)
    own_first = first + part * each
    return Share(first, last, own_first, tl.minimum(own_first + each, last), last_key)


@triton.jit
def fill_outside(out_rows, exists, lanes, share, part, parts, width, KEYS: tl.constexpr):
    """This program's part of the columns that lie in no tile. `lanes` counts to FILLED_AT_ONCE."""
    span = tl.cdiv(width, parts)
    left, right = part * span, tl.minimum((part + 1) * span, width)
    _fill(out_rows, exists, lanes, left, tl.minimum(right, share.first * KEYS))
    _fill(out_rows, exists, lanes, tl.maximum(left, share.last * KEYS), right)


@triton.jit
def _fill(out_rows, exists, lanes, first, last):
    for col in tl.range(first, last, FILLED_AT_ONCE, num_stages=1):
        cols = (col + lanes)[None, :]
        tl.store(out_rows[:, None] + cols, OUTSIDE, exists[:, None] & (cols < last))
