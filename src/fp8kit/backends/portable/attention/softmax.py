"""The running softmax of attention over a prompt, which Hopper's kernel shares.

Scores are powers of two. Each tile's weights are scaled by a whole power of two of their own, so
light keys do not underflow beside a heavy one, and any tile rounds a weight in the same way. The
denominator sums the rounded weights. Sums are kept in the unit of the last tile.

No weight needs an exponential: E4M3's codes are nearly logarithmic, so a weight's code is its score
times eight, rounded. On an H200 that saves a fifth of the time, and takes the error from 5.4% to
5.7%.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from fp8kit.backends import attention
from fp8kit.backends.portable.parts.floats import SMALLEST_NORMAL, from_bits, to_bits, to_float32
from fp8kit.backends.portable.parts.operands import offset

LOG2_E = tl.constexpr(attention.LOG2_E)
KEY_BLOCK = tl.constexpr(attention.KEY_BLOCK)
NO_SCORE = tl.constexpr(-(2.0**126))  # finite, so that a tile with no visible key adds nothing
NO_LIMIT = 2**30
# A unit lies at most this many powers of two below the largest so far, so that no sum overflows.
_DEEPEST = tl.constexpr(32)
_TOP_CODE = tl.constexpr(attention.TOP_CODE)
_TOP_EXPONENT = tl.constexpr(attention.TOP_CODE / 8 + attention.CODE_EXCESS)  # with its bias
_EXACT_UNITS = tl.constexpr(20)  # the exponent up to which float32 holds a unit's codes exactly


class Running(NamedTuple):
    top: Any  # of each row's scores, rounded up
    unit: Any  # the exponent that its last weights were relative to
    top_scale: Any  # of the values
    value_unit: Any


class Reach(NamedTuple):
    """A query at position p sees the keys from `p - behind` to `p + ahead`, within its batch's."""

    start: Any
    end: Any
    behind: Any
    ahead: Any


@triton.jit
def key_bounds(starts, ends, batch, count):
    start, end = tl.cast(0, tl.int32), tl.cast(count, tl.int32)
    if starts is not None:
        given = tl.load(starts.ptr + offset(batch, starts.stride))
        start = tl.minimum(tl.maximum(given, 0), count).to(tl.int32)
    if ends is not None:
        given = tl.load(ends.ptr + offset(batch, ends.stride))
        end = tl.minimum(tl.maximum(given, 0), count).to(tl.int32)
    return start, end


@triton.jit
def seen_keys(reach, positions):
    """The first key that each position sees, and the one after its last."""
    first = tl.maximum(tl.maximum(positions, 0) - reach.behind, reach.start)
    return first, tl.minimum(tl.minimum(positions, reach.end - 1) + reach.ahead, reach.end - 1) + 1


@triton.jit
def capped(scores, cap):
    """`cap * tanh(scores / cap)`. Near zero the usual form would lose a large cap's digits."""
    x = scores * (1.0 / cap)
    square = x * x
    small = scores * (1.0 + square * (square * (2 / 15) - 1 / 3))
    large = cap - 2.0 * cap / (1.0 + tl.exp2(tl.minimum(x * (2 * LOG2_E), 64.0)))
    return tl.where(square >= 0.01, large, small)


@triton.jit
def score_factors(query_scales, key_scale):
    """Never 0, which would make NaN of a hidden key's -inf."""
    return tl.maximum(query_scales * key_scale, SMALLEST_NORMAL)


@triton.jit
def start_running(rows):
    lowest = rows.to(tl.float32) * 0.0 + NO_SCORE
    least = tl.cast(SMALLEST_NORMAL, tl.float32)
    return Running(lowest, lowest, least, least)


@triton.jit
def advance(running, scores, factors, value_scale):
    """The state after this tile; and the earlier weights' factors, and the earlier values'."""
    own = tl.ceil(tl.max(scores, 1) * factors)
    top = tl.maximum(running.top, own)
    unit = tl.maximum(own, top - _DEEPEST)
    top_scale = tl.maximum(running.top_scale, value_scale)
    value_unit = tl.maximum(value_scale, top_scale * 2.0**-_DEEPEST)
    shrinks = tl.exp2(running.unit - unit), running.value_unit / value_unit
    return Running(top, unit, top_scale, value_unit), shrinks


@triton.jit
def weight_codes(scores, factors, running, ONE: tl.constexpr):
    """In multiples of ONE, before they are rounded. Those below 0 stand for 0.

    Scores in the millions are scaled down with their unit, which keeps their order.
    """
    excess = tl.maximum((to_bits(running.unit) >> 23 & 255) - (127 + _EXACT_UNITS), 0)
    eighths = from_bits((127 + 3 - excess) << 23)
    offsets = (-running.unit * eighths + _TOP_CODE) * ONE
    offsets = tl.fma(running.unit, 0.0, offsets)  # a score that has overflowed gives NaN
    return scores * score_factors(factors * eighths, ONE)[:, None] + offsets[:, None]


@triton.jit
def final_factors(running, total, offsets, sinks, head, cap, BIAS: tl.constexpr):
    """What each row's sums are multiplied by."""
    if sinks is not None:
        sink = to_float32(tl.load(sinks.ptr + offset(head, sinks.stride))) * LOG2_E
        own = sink - offsets if cap is None else sink
        total += tl.exp2(own - running.unit + (_TOP_EXPONENT - BIAS))
    return tl.where(total == 0, 0.0, 1.0 / total)


@triton.jit
def masked(scores, key, key_lanes, reach, positions):
    first, end = seen_keys(reach, positions)
    # On NVIDIA only these two bits differ between threads, so the rest compare as constants.
    fixed, own = (key_lanes & ~6)[None, :], key + (key_lanes & 6)[None, :]
    is_seen = (fixed >= first[:, None] - own) & (fixed < end[:, None] - own)
    return tl.where(is_seen, scores, -math.inf)
