"""Attention over a paged cache. A program keeps the queries that share a head of it.

Codes are decoded to float16 as they are read, and queries and weights are scaled into its range.
A sequence's keys are dealt to several programs, by its length, and a second kernel joins them.

Lengths stay on the device, so the number of programs follows the table's width.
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
)
from fp8kit.backends.portable.attention.page_reading import codes_argument
from fp8kit.backends.portable.attention.paged_steps import HALF_TOP, read_step
from fp8kit.backends.portable.attention.softmax import LOG2_E, NO_LIMIT, NO_SCORE, key_bounds
from fp8kit.backends.portable.parts.converters import converter_of
from fp8kit.backends.portable.parts.dependent_launch import launch_options, wait_for_inputs
from fp8kit.backends.portable.parts.floats import (
    SMALLEST_NORMAL,
    convert_exactly,
    round_to,
    to_float32,
)
from fp8kit.backends.portable.parts.matrix_units import gemm_options
from fp8kit.backends.portable.parts.operands import matrix_argument, offset, vector_argument
from fp8kit.backends.portable.quantizers.scale_rule import finite_amax, power_of_two_above
from fp8kit.blocks import ceil_div
from fp8kit.devices import architecture_of
from fp8kit.formats import FORMATS, Format
from fp8kit.plans.attention import (
    FEW_SPLITS,
    FEWEST_KEYS_IN_A_SPLIT,
    key_splits,
    padded_size,
    plan_join,
)
from fp8kit.plans.plan import Plan
from fp8kit.runtime import launcher, planned

_FEWEST_KEYS, _LONGEST = tl.constexpr(FEWEST_KEYS_IN_A_SPLIT), tl.constexpr(NO_LIMIT)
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
    converter: int
    dependent: bool


@triton.jit
def _shares(starts, lengths, batch, tokens, table_keys, behind, splits, KEYS: tl.constexpr):
    """A sequence's keys; and in steps, where its splits start, their length and their number."""
    start, length = key_bounds(starts, lengths, batch, _LONGEST)
    first = tl.maximum(tl.maximum(length - tokens, 0) - behind, start) // KEYS
    steps = tl.maximum(tl.cdiv(tl.minimum(length, table_keys), KEYS) - first, 1)
    share = tl.maximum(tl.cdiv(steps, splits), _FEWEST_KEYS // KEYS)
    return start, length, first, share, tl.cdiv(steps, share)


@triton.jit(do_not_specialize=_SIZES)
def _paged_attention(
    q,
    keys,
    values,
    key_scales,
    value_scales,
    center,
    starts,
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
    # Quotients and row numbers would hold registers to the end, which one token cannot spare.
    token, member = (0 * rows, rows) if CONFIG.one_token else (rows // group, rows % group)
    own_head, exist = head * group + member, tl.arange(0, ROWS) < tokens * group - row
    wait_for_inputs(CONFIG.dependent)
    x = to_float32(load_rows(q, batch, own_head, token, exist, CONFIG.depth, DEPTH))
    start, length, first, share, used = _shares(
        starts, lengths, batch, tokens, table_keys, behind, splits, KEYS
    )
    if split >= used:
        return

    unit = power_of_two_above(tl.maximum(finite_amax(x, False, True) / HALF_TOP, SMALLEST_NORMAL))
    narrow = convert_exactly((tl.fma(x, 0.0, x) * (1.0 / unit)).to(tl.float16), tl.float16)
    offsets = tl.zeros((ROWS,), tl.float32)
    if center is not None:
        zero = tl.zeros((), tl.int32)
        of_rows = load_rows(center, zero, zero, head + 0 * rows, exist, CONFIG.depth, DEPTH)
        offsets = factor * tl.sum(x * to_float32(of_rows), 1)
    top, total = tl.full((ROWS,), NO_SCORE, tl.float32), tl.zeros((ROWS,), tl.float32)
    if sinks is not None:
        sink = to_float32(tl.load(sinks.ptr + offset(own_head, sinks.stride), exist, 0.0)) * LOG2_E
        sink = tl.where(split == 0, sink - offsets if cap is None else sink, -math.inf)
        top = tl.minimum(tl.maximum(sink, NO_SCORE), -NO_SCORE)
        total = tl.exp2(sink - top)

    earliest = length - tokens + row // group
    latest = length - tokens + tl.minimum((row + ROWS - 1) // group, tokens - 1)
    first_key = tl.maximum(tl.maximum(earliest, 0) - behind, start)
    end_key = tl.minimum(latest + 1, table_keys)
    begin = tl.maximum(first + split * share, first_key // KEYS)
    end = tl.minimum(first + (split + 1) * share, tl.cdiv(tl.maximum(end_key, 0), KEYS))
    first_for_all = tl.maximum(tl.maximum(latest, 0) - behind, start)
    inner_begin = tl.minimum(tl.maximum(tl.cdiv(first_for_all, KEYS), begin), end)
    inner_end = tl.maximum(tl.minimum(tl.maximum(earliest + 1, 0) // KEYS, end), inner_begin)
    queries = (narrow, unit.reshape(ROWS) * factor, offsets, length - tokens + token, behind)
    source = (batch, head, table_keys // CONFIG.page_size, pages, first_key, end_key)
    state = (top, total, tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, WIDTH), tl.float32))
    for step in range(inner_begin, inner_end):
        state = read_step(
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
        state = read_step(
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
    result = sums * tl.where(total == 0, 0.0, (1 / HALF_TOP) / total)[:, None] * heaviest[:, None]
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
    starts,
    lengths,
    out_ptr,
    rows,
    tokens,
    table_keys,
    behind,
    splits,
    SPLITS: tl.constexpr,
    COLS: tl.constexpr,
    CONFIG: tl.constexpr,
):
    """`rows` is the number of results for each sequence."""
    PARTS: tl.constexpr = (CONFIG.width + COLS - 1) // COLS
    row, lanes = tl.program_id(0) // PARTS, tl.arange(0, SPLITS)
    cols = tl.program_id(0) % PARTS * COLS + tl.arange(0, COLS)
    wait_for_inputs(CONFIG.dependent)
    used = _shares(starts, lengths, row // rows, tokens, table_keys, behind, splits, CONFIG.keys)[4]
    top, total = tl.cast(NO_SCORE, tl.float32), tl.zeros((SPLITS,), tl.float32)
    sums = tl.zeros((SPLITS, COLS), tl.float32)
    for first in range(0, used, SPLITS):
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
    (q, starts, lengths, table), (count, page_size, heads, depth) = queries, pages.keys.shape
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
        converter_of(out.device),
        architecture.dependent_launch,
    )
    table_keys, window = table.shape[1] * page_size, softmax.window or NO_LIMIT
    programs = batch * heads * ceil_div(tokens * group, tile.m)
    most_keys = min(table_keys, window + tokens)
    splits = planned(key_splits, programs, most_keys, plan, architecture.processors)
    rows, parts, logs = batch * tokens * query_heads, out, None
    if splits > 1:
        parts = q.new_empty((rows, splits, width), dtype=torch.float32)
        logs = q.new_empty((rows, splits), dtype=torch.float32)
    center = pages.key_center if softmax.sees_shifts else None
    launcher(_paged_attention, programs * splits)(
        pages_argument(q),
        keys,
        values,
        *map(pages_argument, (pages.key_scales, pages.value_scales)),
        None if center is None else heads_argument(center[None, None]),
        *map(vector_argument, (starts, lengths)),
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
        joined = plan_join(bool(splits <= FEW_SPLITS))
        launcher(_join_splits, rows * ceil_div(width, joined.n))(
            parts,
            logs,
            *map(vector_argument, (starts, lengths)),
            out,
            tokens * query_heads,
            tokens,
            table_keys,
            window - 1,
            splits,
            SPLITS=joined.m,
            COLS=joined.n,
            CONFIG=config,
            num_warps=joined.warps,
            **launch_options(architecture.dependent_launch),
        )
