"""Attention over a paged cache. A program keeps the queries that share a head of it.

Codes are decoded to float16 as they are read, and queries and weights are scaled into its range.
A sequence's keys are dealt to several programs, by its length, and a second kernel joins them.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8kit.backends import attention
from fp8kit.backends.attention import KVPages, PagedQueries, Softmax
from fp8kit.backends.portable.attention.heads import (
    heads_argument,
    load_rows,
    pages_argument,
    row_places,
)
from fp8kit.backends.portable.attention.page_reading import codes_argument, find_keys, load_codes
from fp8kit.backends.portable.attention.softmax import LOG2_E, NO_LIMIT, NO_SCORE, capped
from fp8kit.backends.portable.parts.dependent_launch import launch_options, wait_for_inputs
from fp8kit.backends.portable.parts.floats import (
    SMALLEST_NORMAL,
    convert_exactly,
    nan,
    round_to,
    to_float32,
)
from fp8kit.backends.portable.parts.matrix_units import gemm_options
from fp8kit.backends.portable.parts.operands import matrix_argument, offset, vector_argument
from fp8kit.backends.portable.quantizers.scale_rule import finite_amax, power_of_two_above
from fp8kit.blocks import ceil_div
from fp8kit.devices import architecture_of
from fp8kit.formats import FORMATS, Format
from fp8kit.plans.attention import FEWEST_KEYS_IN_A_SPLIT, key_splits, padded_size
from fp8kit.plans.plan import Plan
from fp8kit.runtime import launcher, planned

_HALF_TOP = tl.constexpr(2.0**14)  # where a row's largest query or weight goes
_FEWEST_KEYS, _LONGEST = tl.constexpr(FEWEST_KEYS_IN_A_SPLIT), tl.constexpr(NO_LIMIT)
_JOINED_SPLITS, _JOINED_COLS = tl.constexpr(64), tl.constexpr(32)  # in a step
_SIZES = ["tokens", "heads", "group", "pages", "table_keys", "behind", "splits"]


@dataclass(frozen=True)
class _Config:
    rows: int
    keys: int
    page_size: int
    depth: int
    width: int
    padded_depth: int
    padded_width: int
    key_words: int
    value_words: int
    one_token: bool
    swapped: bool
    format: Format
    exact_convert: bool
    dependent: bool


@triton.jit
def _shares(lengths, batch, tokens, table_keys, behind, splits, KEYS: tl.constexpr):
    """A sequence's length; and in steps, where its splits start, their length and their number."""
    given = tl.load(lengths.ptr + offset(batch, lengths.stride))
    length = tl.minimum(tl.maximum(given, 0), _LONGEST).to(tl.int32)
    first = tl.maximum(tl.maximum(length - tokens, 0) - behind, 0) // KEYS
    steps = tl.maximum(tl.cdiv(tl.minimum(length, table_keys), KEYS) - first, 1)
    share = tl.maximum(tl.cdiv(steps, splits), _FEWEST_KEYS // KEYS)
    return length, first, share, tl.cdiv(steps, share)


@triton.jit
def _dot(a, b, sums, SWAPPED: tl.constexpr):
    """AMD's compiler deals warps along the rows, so there the cache must fill those."""
    return tl.dot(b.T, a.T, sums.T).T if SWAPPED else tl.dot(a, b, sums)


@triton.jit
def _add_step(state, scores, value_scales, v, SWAPPED: tl.constexpr):
    """`heaviest` is each row's largest weight times scale, and the unit of its sums."""
    top, total, heaviest, sums = state
    new_top = tl.maximum(top, tl.max(scores, 1))
    shrink, powers = tl.exp2(top - new_top), tl.exp2(scores - new_top[:, None])
    weights, earlier = powers * value_scales[None, :], heaviest * shrink
    heaviest = tl.maximum(tl.maximum(earlier, tl.max(tl.abs(weights), 1)), SMALLEST_NORMAL)
    reciprocal = 1.0 / heaviest
    narrow = (weights * reciprocal[:, None] * _HALF_TOP).to(tl.float16)
    sums *= (earlier * reciprocal)[:, None]
    sums = _dot(convert_exactly(narrow, tl.float16), v, sums, SWAPPED)
    return new_top, total * shrink + tl.sum(powers, 1), heaviest, sums


@triton.jit
def _read_step(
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
        is_seen &= (ages >= 0) & (ages <= behind)
        if CONFIG.one_token:
            is_dropped = (own < first_key) | (own >= end_key)
        else:  # one query may see what another must not
            is_dropped = tl.sum(v * 0.0, 1) + v_scales * 0.0 != 0
            scores = tl.where(is_dropped[None, :], nan(), scores)
        v, v_scales = tl.where(is_dropped[:, None], 0.0, v), tl.where(is_dropped, 0.0, v_scales)
    return _add_step(state, tl.where(is_seen, scores, -math.inf), v_scales, v, CONFIG.swapped)


@triton.jit(do_not_specialize=_SIZES)
def _paged_attention(
    q,
    keys,
    values,
    key_scales,
    value_scales,
    center,
    lengths,
    table,
    sinks,
    cap,
    factor,
    out_ptr,
    logs_ptr,
    tokens,
    heads,
    group,
    pages,
    table_keys,
    behind,
    splits,
    CONFIG: tl.constexpr,
):
    """With `logs_ptr`, each split writes its own result, and the logarithm of its weight."""
    ROWS: tl.constexpr = CONFIG.rows
    KEYS: tl.constexpr = CONFIG.keys
    DEPTH: tl.constexpr = CONFIG.padded_depth
    WIDTH: tl.constexpr = CONFIG.padded_width
    # Neighbours read the same pages.
    tiles, program = tl.cdiv(tokens * group, ROWS), tl.program_id(0)
    row, head = program % tiles * ROWS, program // tiles % heads
    batches = tl.num_programs(0) // (tiles * heads * splits)
    batch, split = program // (tiles * heads) % batches, program // (tiles * heads * batches)
    rows = row + tl.arange(0, ROWS)
    token, own_head, exist = rows // group, head * group + rows % group, rows < tokens * group
    wait_for_inputs(CONFIG.dependent)
    x = to_float32(load_rows(q, batch, own_head, token, exist, CONFIG.depth, DEPTH))
    length, first, share, used = _shares(lengths, batch, tokens, table_keys, behind, splits, KEYS)
    if split >= used:
        return

    unit = power_of_two_above(tl.maximum(finite_amax(x, False, True) / _HALF_TOP, SMALLEST_NORMAL))
    narrow = convert_exactly((tl.fma(x, 0.0, x) * (1.0 / unit)).to(tl.float16), tl.float16)
    offsets = tl.zeros((ROWS,), tl.float32)
    if center is not None:
        zero = tl.zeros((), tl.int32)
        offsets = factor * tl.sum(
            x
            * to_float32(
                load_rows(center, zero, zero, head + 0 * rows, exist, CONFIG.depth, DEPTH)
            ),
            1,
        )
    top, total = tl.full((ROWS,), NO_SCORE, tl.float32), tl.zeros((ROWS,), tl.float32)
    if sinks is not None:
        sink = to_float32(tl.load(sinks.ptr + offset(own_head, sinks.stride))) * LOG2_E
        sink = tl.where(split == 0, sink - offsets if cap is None else sink, -math.inf)
        top = tl.minimum(tl.maximum(sink, NO_SCORE), -NO_SCORE)
        total = tl.exp2(sink - top)

    earliest = length - tokens + row // group
    latest = length - tokens + tl.minimum((row + ROWS - 1) // group, tokens - 1)
    first_key = tl.maximum(tl.maximum(earliest, 0) - behind, 0)
    end_key = tl.minimum(latest + 1, table_keys)
    begin = tl.maximum(first + split * share, first_key // KEYS)
    end = tl.minimum(first + (split + 1) * share, tl.cdiv(tl.maximum(end_key, 0), KEYS))
    first_for_all = tl.maximum(tl.maximum(latest, 0) - behind, 0)
    inner_begin = tl.minimum(tl.maximum(tl.cdiv(first_for_all, KEYS), begin), end)
    inner_end = tl.maximum(tl.minimum(tl.maximum(earliest + 1, 0) // KEYS, end), inner_begin)
    queries = (narrow, unit.reshape(ROWS) * factor, offsets, length - tokens + token, behind)
    source = (batch, head, table_keys // CONFIG.page_size, pages, first_key, end_key)
    state = (top, total, tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, WIDTH), tl.float32))
    for step in range(inner_begin, inner_end):
        state = _read_step(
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
            False,
            CONFIG,
        )
    for index in tl.range(begin, end - (inner_end - inner_begin), num_stages=1):
        step = tl.where(index < inner_begin, index, index + inner_end - inner_begin)
        state = _read_step(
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
            True,
            CONFIG,
        )

    top, total, heaviest, sums = state
    result = sums * tl.where(total == 0, 0.0, (1 / _HALF_TOP) / total)[:, None] * heaviest[:, None]
    places = (offset(batch, tokens) + token) * (heads * group) + own_head
    if logs_ptr is not None:
        places = places * splits + split
        tl.store(logs_ptr + places, top + tl.log2(total), exist)
    cols = tl.arange(0, CONFIG.padded_width)[None, :]
    result = round_to(result, out_ptr.dtype.element_ty)
    tl.store(
        out_ptr + places[:, None] * CONFIG.width + cols,
        result,
        exist[:, None] & (cols < CONFIG.width),
    )


@triton.jit(do_not_specialize=["rows", "tokens", "table_keys", "behind", "splits"])
def _join_splits(
    parts_ptr,
    logs_ptr,
    lengths,
    out_ptr,
    rows,
    tokens,
    table_keys,
    behind,
    splits,
    CONFIG: tl.constexpr,
):
    """`rows` is the number of results for each sequence."""
    PARTS: tl.constexpr = (CONFIG.width + _JOINED_COLS - 1) // _JOINED_COLS
    row, lanes = tl.program_id(0) // PARTS, tl.arange(0, _JOINED_SPLITS)
    cols = tl.program_id(0) % PARTS * _JOINED_COLS + tl.arange(0, _JOINED_COLS)
    wait_for_inputs(CONFIG.dependent)
    used = _shares(lengths, row // rows, tokens, table_keys, behind, splits, CONFIG.keys)[3]
    top, total = tl.cast(NO_SCORE, tl.float32), tl.zeros((_JOINED_SPLITS,), tl.float32)
    sums = tl.zeros((_JOINED_SPLITS, _JOINED_COLS), tl.float32)
    for first in range(0, used, _JOINED_SPLITS):
        places, exist = offset(row, splits) + first + lanes, first + lanes < used
        logs = tl.load(logs_ptr + places, exist, other=-math.inf)
        inside = exist[:, None] & (cols < CONFIG.width)[None, :]
        parts = tl.load(
            parts_ptr + places[:, None] * CONFIG.width + cols[None, :], inside, other=0.0
        )
        earlier, top = top, tl.maximum(top, tl.minimum(tl.max(logs), -NO_SCORE))
        shrink, weights = tl.exp2(earlier - top), tl.exp2(tl.minimum(logs - top, 0.0))
        total, sums = total * shrink + weights, sums * shrink + parts * weights[:, None]
    whole = tl.sum(total)
    result = round_to(tl.sum(sums, 0) / tl.where(whole == 0, 1.0, whole), out_ptr.dtype.element_ty)
    tl.store(out_ptr + offset(row, CONFIG.width) + cols, result, cols < CONFIG.width)


def paged_attention(
    queries: PagedQueries, pages: KVPages, softmax: Softmax, out: Tensor, plan: Plan
) -> None:
    assert plan.tile is not None
    (q, lengths, table), (count, page_size, heads, depth) = queries, pages.keys.shape
    (batch, tokens, query_heads, width), tile = out.shape, plan.tile
    architecture, group = architecture_of(q.device), query_heads // heads
    keys, key_words = codes_argument(pages.keys, architecture)
    values, value_words = codes_argument(pages.values, architecture)
    config = _Config(
        *tile[:2],
        int(page_size),
        int(depth),
        int(width),
        padded_size(int(depth)),
        padded_size(int(width)),
        key_words,
        value_words,
        bool(tokens == 1),
        tile.swapped,
        FORMATS[pages.keys.dtype],
        architecture.exact_convert,
        architecture.dependent_launch,
    )
    table_keys, window = table.shape[1] * page_size, softmax.window or NO_LIMIT
    programs = batch * heads * ceil_div(tokens * group, tile.m)
    most_keys = min(table_keys, window + tokens)
    splits = planned(key_splits, programs, most_keys, tile.warps, architecture.processors)
    rows, parts, logs = batch * tokens * query_heads, out, None
    if splits > 1:
        parts = q.new_empty((rows, splits, width), dtype=torch.float32)
        logs = q.new_empty((rows, splits), dtype=torch.float32)
    is_shift_seen = softmax.softcap is not None or softmax.sinks is not None
    center = pages.key_center if is_shift_seen else None
    launcher(_paged_attention, programs * splits)(
        pages_argument(q),
        keys,
        values,
        *map(pages_argument, (pages.key_scales, pages.value_scales)),
        None if center is None else heads_argument(center[None, None]),
        vector_argument(lengths),
        matrix_argument(table),
        vector_argument(softmax.sinks),
        None if softmax.softcap is None else softmax.softcap * attention.LOG2_E,
        softmax.scale * attention.LOG2_E,
        parts,
        logs,
        tokens,
        heads,
        group,
        count,
        table_keys,
        window - 1,
        splits,
        CONFIG=config,
        **gemm_options(tile, architecture),
    )
    if logs is not None:
        launcher(_join_splits, rows * ceil_div(width, _JOINED_COLS.value))(
            parts,
            logs,
            vector_argument(lengths),
            out,
            tokens * query_heads,
            tokens,
            table_keys,
            window - 1,
            splits,
            CONFIG=config,
            **launch_options(architecture.dependent_launch),
        )
