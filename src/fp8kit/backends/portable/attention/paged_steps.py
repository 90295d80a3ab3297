"""The running softmax of attention over a paged cache, one step of keys at a time."""

import math

import triton
import triton.language as tl

from fp8kit.backends.portable.attention.heads import row_places
from fp8kit.backends.portable.attention.page_reading import find_keys, load_codes
from fp8kit.backends.portable.attention.softmax import capped
from fp8kit.backends.portable.parts.floats import SMALLEST_NORMAL, convert_exactly, nan

HALF_TOP = tl.constexpr(2.0**14)  # where a row's largest query or weight goes

_FEWEST_MATRIX_ROWS = tl.constexpr(8)


@triton.jit
def _dot(a, b, sums, SWAPPED: tl.constexpr):
    """AMD's compiler deals warps along the rows, so there the cache must fill those."""
    if a.shape[0] < _FEWEST_MATRIX_ROWS:  # Triton 3.8 would pad them for the matrix instruction
        sums += tl.sum(a.to(tl.float32)[:, :, None] * b.to(tl.float32)[None, :, :], 1)
    else:
        sums = tl.dot(b.T, a.T, sums.T).T if SWAPPED else tl.dot(a, b, sums)
    return sums


@triton.jit
def _add_step(state, scores, value_scales, v, SWAPPED: tl.constexpr):
    """`heaviest` is each row's largest weight times scale, and the unit of its sums."""
    top, total, heaviest, sums = state
    new_top = tl.maximum(top, tl.max(scores, 1))
    shrink, powers = tl.exp2(top - new_top), tl.exp2(scores - new_top[:, None])
    weights, earlier = powers * value_scales[None, :], heaviest * shrink
    heaviest = tl.maximum(tl.maximum(earlier, tl.max(tl.abs(weights), 1)), SMALLEST_NORMAL)
    reciprocal = 1.0 / heaviest
    narrow = (weights * reciprocal[:, None] * HALF_TOP).to(tl.float16)
    sums *= (earlier * reciprocal)[:, None]
    sums = _dot(convert_exactly(narrow, tl.float16), v, sums, SWAPPED)
    return new_top, total * shrink + tl.sum(powers, 1), heaviest, sums


@triton.jit
def read_step(
    state,
    step,
    queries,
    keys,
    values,
    key_scales,
    value_scales,
    table,
    source,
    cap,
    EDGE: tl.constexpr,
    CONFIG: tl.constexpr,
):
    """At an EDGE some keys are hidden. They may be anything, and a weight of 0 hides no NaN."""
    q, factors, offsets, positions, behind = queries
    batch, head, entries, pages, first_key, end_key = source
    step = tl.cast(step, tl.int32)
    place_of_step = (batch, head, step, entries, pages)
    k = load_codes(
        keys, table, place_of_step, CONFIG.depth, CONFIG.padded_depth, CONFIG.key_words, CONFIG
    )
    v = load_codes(
        values, table, place_of_step, CONFIG.width, CONFIG.padded_width, CONFIG.value_words, CONFIG
    )
    page, place, found = find_keys(table, place_of_step, 1, CONFIG)
    k_scales = tl.load(key_scales.ptr + row_places(key_scales, page, head, place), found, 0.0)
    v_scales = tl.load(value_scales.ptr + row_places(value_scales, page, head, place), found, 0.0)
    scores = _dot(q, k.T, tl.zeros((q.shape[0], k.shape[0]), tl.float32), CONFIG.swapped)
    scores = scores * k_scales[None, :] * factors[:, None]
    if cap is not None:
        scores = capped(scores + offsets[:, None], cap)
    is_seen = found[None, :]
    if EDGE:
        own = step * CONFIG.keys + tl.arange(0, CONFIG.keys)
        ages = positions[:, None] - own[None, :]
        is_seen &= (ages >= 0) & (ages <= behind) & (own >= first_key)[None, :]
        if CONFIG.one_token:
            is_dropped = (own < first_key) | (own >= end_key)
        else:  # one query may see what another must not
            is_dropped = tl.sum(v * 0.0, 1) + v_scales * 0.0 != 0
            scores = tl.where(is_dropped[None, :], nan(), scores)
        v, v_scales = tl.where(is_dropped[:, None], 0.0, v), tl.where(is_dropped, 0.0, v_scales)
    return _add_step(state, tl.where(is_seen, scores, -math.inf), v_scales, v, CONFIG.swapped)
