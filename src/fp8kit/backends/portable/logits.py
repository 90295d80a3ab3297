"""MQA logits, over contiguous or paged keys.

A program keeps a few queries, with all their heads, and streams its share of their keys past them.
"""

import functools
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fp8kit.backends.keys import Keys, Windows
from fp8kit.backends.portable.dependent_launch import launch_options, wait_for_inputs
from fp8kit.backends.portable.floats import to_float32
from fp8kit.backends.portable.key_reading import (
    RowReading,
    load_key_scales,
    load_rows,
    prepare_keys,
    prepare_rows,
    slot_offsets,
)
from fp8kit.backends.portable.operands import offset, vector_argument
from fp8kit.backends.portable.reading import DOT_TYPES
from fp8kit.blocks import ceil_div
from fp8kit.devices import Architecture, architecture_of
from fp8kit.plans.logits import heads_in_tile, parts_of_window
from fp8kit.plans.plan import Plan

_OUTSIDE = tl.constexpr(float("-inf"))
_FILLED_AT_ONCE = tl.constexpr(256)
_LEAST_SHARE = tl.constexpr(256)  # keys; fewer would not repay loading the queries


class _Config(NamedTuple):
    q: RowReading
    k: RowReading
    heads: int  # that exist
    tile_queries: int
    tile_heads: int
    tile_keys: int
    tile_depth: int
    stages: int
    page_size: int | None
    dot_type: Any  # None on FP8 units
    sum_limit: int | None
    adds: bool  # to what an earlier share of the heads has left
    dependent: bool


class _Weights(NamedTuple):
    ptr: Tensor
    sequence_stride: int
    query_stride: int
    head_stride: int


class _Table(NamedTuple):
    ptr: Tensor
    sequence_stride: int
    stride: int


@triton.jit
def _load_windows(starts, ends, sequence, rows, queries, key_count):
    """Clamped to the keys. An empty window ends at 0 and starts after the last key."""
    exists = rows < queries
    if starts is None:
        length = tl.load(ends.ptr + offset(sequence, ends.stride)).to(tl.int64)
        start, end = tl.zeros_like(rows), tl.maximum(length, 0) - (queries - 1 - rows)
    else:
        start = tl.load(starts.ptr + offset(rows, starts.stride), exists, other=0)
        end = tl.load(ends.ptr + offset(rows, ends.stride), exists, other=0)
    start, end = tl.maximum(start, 0), tl.minimum(end, key_count)
    exists &= start < end
    return tl.where(exists, start, key_count).to(tl.int32), tl.where(exists, end, 0).to(tl.int32)


@triton.jit
def _fill(out_rows, exists, first, last):
    for col in tl.range(first, last, _FILLED_AT_ONCE, num_stages=1):
        cols = (col + tl.arange(0, _FILLED_AT_ONCE))[None, :]
        tl.store(out_rows[:, None] + cols, _OUTSIDE, exists[:, None] & (cols < last))


@triton.jit
def _locate_keys(keys, scales, table, pages, first, end, CONFIG: tl.constexpr):
    """A tile's corner and rows among the codes, its scales, and which of its keys exist."""
    KEYS: tl.constexpr = CONFIG.tile_keys
    PAGE: tl.constexpr = CONFIG.page_size
    HOW: tl.constexpr = CONFIG.k
    slots = tl.arange(0, KEYS)
    inside = slots < end - first
    if PAGE is None:
        corner, rows = slot_offsets(keys, first, HOW), slot_offsets(keys, slots, HOW)
        scale_pointers = scales.ptr + offset(slots, scales.stride) + offset(first, scales.stride)
    elif PAGE % KEYS == 0:
        page = tl.load(table.ptr + offset(first // PAGE, table.stride))
        inside &= (page >= 0) & (page < pages)
        corner = offset(page, keys.outer_stride) * HOW.grain + slot_offsets(keys, first % PAGE, HOW)
        rows = slot_offsets(keys, slots, HOW)
        scale_corner = offset(page, scales.page_stride) + first % PAGE * scales.stride
        scale_pointers = scales.ptr + slots * scales.stride + scale_corner
    else:
        page = tl.load(table.ptr + offset((first + slots) // PAGE, table.stride), inside, other=0)
        inside &= (page >= 0) & (page < pages)
        slots = (slots if KEYS % PAGE == 0 else first + slots) % PAGE
        corner = 0
        rows = offset(page, keys.outer_stride) * HOW.grain + slot_offsets(keys, slots, HOW)
        scale_pointers = scales.ptr + offset(page, scales.page_stride) + slots * scales.stride
    return corner, rows, scale_pointers, inside


@triton.jit
def _weigh_heads(dots, key_scales, head_weights, CONFIG: tl.constexpr):
    """[keys, heads of all queries] to [keys, queries]."""
    # x + |x| is twice the ReLU. Unlike a maximum, it keeps a NaN, and at no cost on any card.
    signs = tl.where(key_scales < 0, -1.0, 1.0)
    terms = tl.fma(dots, signs[:, None], tl.abs(dots)) * head_weights[None, :]
    sums = tl.sum(terms.reshape(CONFIG.tile_keys, CONFIG.tile_queries, CONFIG.tile_heads), 2)
    return sums * (0.5 * tl.abs(key_scales))[:, None]


@triton.jit(do_not_specialize=["queries", "pages", "key_count", "width", "out_stride", "parts"])
def _logits(
    q,
    weights,
    keys,
    scales,
    table,
    starts,
    ends,
    out_ptr,
    out_stride,
    queries,
    pages,
    key_count,
    width,
    parts,
    CONFIG: tl.constexpr,
):
    READ_Q: tl.constexpr = CONFIG.q
    READ_K: tl.constexpr = CONFIG.k
    DOT_TYPE: tl.constexpr = CONFIG.dot_type
    QUERIES: tl.constexpr = CONFIG.tile_queries
    HEADS: tl.constexpr = CONFIG.tile_heads
    KEYS: tl.constexpr = CONFIG.tile_keys
    DEPTH: tl.constexpr = CONFIG.tile_depth
    STEPS: tl.constexpr = (READ_K.depth + DEPTH - 1) // DEPTH

    # Neighbouring programs take the same part, so they read the same keys or are equally idle.
    blocks, blocks_in_sequence = tl.num_programs(0) // parts, tl.cdiv(queries, QUERIES)
    block, part = tl.program_id(0) % blocks, tl.program_id(0) // blocks
    sequence, first_row = block // blocks_in_sequence, block % blocks_in_sequence * QUERIES
    rows = first_row + tl.arange(0, QUERIES)
    exists = rows < queries
    out_rows = out_ptr + (offset(sequence, queries) + rows) * out_stride

    wait_for_inputs(CONFIG.dependent)
    start, end = _load_windows(starts, ends, sequence, rows, queries, key_count)
    last_key = tl.max(end)
    last_tile = tl.cdiv(last_key, KEYS)
    first_tile = tl.minimum(tl.min(start) // KEYS, last_tile)
    share = tl.maximum(tl.cdiv(last_tile - first_tile, parts), _LEAST_SHARE // KEYS)
    own_first = first_tile + part * share
    own_last = tl.minimum(own_first + share, last_tile)

    if own_last > own_first:
        columns = tl.arange(0, QUERIES * HEADS)
        query, head = first_row + columns // HEADS, columns % HEADS
        is_head = (query < queries) & (head < CONFIG.heads)
        q_corner = offset(sequence, q.outer_stride) * READ_Q.grain
        q_rows = (offset(query, q.middle_stride) + offset(head, q.row_stride)) * READ_Q.grain
        weight_offsets = offset(query, weights.query_stride) + offset(head, weights.head_stride)
        weight_pointers = weights.ptr + offset(sequence, weights.sequence_stride) + weight_offsets
        head_weights = to_float32(tl.load(weight_pointers, is_head, other=0.0))
        if STEPS <= 1:
            q_tile = load_rows(q, q_corner, q_rows, is_head, 0, READ_Q, DEPTH, DOT_TYPE)
        if table is not None:
            table = _Table(table.ptr + offset(sequence, table.sequence_stride), 0, table.stride)

        for tile in tl.range(own_first, own_last, num_stages=CONFIG.stages):
            first = tile * tl.full((), KEYS, tl.int32)
            corner, key_rows, scale_pointers, inside = _locate_keys(
                keys, scales, table, pages, first, last_key, CONFIG
            )
            key_scales = load_key_scales(scale_pointers, inside)
            if STEPS <= 1:
                k_tile = load_rows(keys, corner, key_rows, inside, 0, READ_K, DEPTH, DOT_TYPE)
                dots = tl.dot(k_tile, q_tile.T, input_precision="ieee")
            else:
                dots = tl.zeros((KEYS, QUERIES * HEADS), tl.float32)
                for step in range(STEPS):
                    k_tile = load_rows(
                        keys, corner, key_rows, inside, step, READ_K, DEPTH, DOT_TYPE
                    )
                    q_step = load_rows(q, q_corner, q_rows, is_head, step, READ_Q, DEPTH, DOT_TYPE)
                    dots += tl.dot(k_tile, q_step.T, max_num_imprecise_acc=CONFIG.sum_limit)
            values = _weigh_heads(dots, key_scales, head_weights, CONFIG)

            cols = (first + tl.arange(0, KEYS))[:, None]
            pointers, stored = out_rows[None, :] + cols, exists[None, :] & (cols < width)
            seen = inside[:, None] & (cols >= start[None, :]) & (cols < end[None, :])
            if CONFIG.adds:
                tl.store(pointers, values + tl.load(pointers, seen), seen)
            else:
                tl.store(pointers, tl.where(seen, values, _OUTSIDE), stored)

    if not CONFIG.adds:
        span = tl.cdiv(width, parts)
        left, right = part * span, tl.minimum((part + 1) * span, width)
        _fill(out_rows, exists, left, tl.minimum(right, first_tile * KEYS))
        _fill(out_rows, exists, tl.maximum(left, last_tile * KEYS), right)


def mqa_logits(
    q: Tensor, keys: Keys, weights: Tensor, windows: Windows, out: Tensor, plan: Plan
) -> None:
    assert plan.tile is not None
    (sequences, queries, heads, _), width = q.shape, out.shape[1]
    architecture, decoded = architecture_of(out.device), not plan.fp8_units
    key_rows, key_scales, key_reading = prepare_keys(keys, decoded)
    table = None if keys.table is None else _Table(keys.table, *keys.table.stride())
    page_size = None if table is None else keys.codes.shape[1]
    tile_heads = heads_in_tile(heads, plan.tile)
    blocks = sequences * ceil_div(queries, plan.tile.m // tile_heads)
    parts = parts_of_window(blocks, width, architecture)
    for first in range(0, max(heads, 1), tile_heads):
        own_q, own_weights = q, weights
        if heads > tile_heads:
            own_q, own_weights = (each[:, :, first : first + tile_heads] for each in (q, weights))
        q_rows, q_reading = prepare_rows(own_q, decoded, preshuffled=False)
        sequence_stride, *weight_strides = own_weights.stride()
        config, options = _settings(
            q_reading,
            key_reading,
            own_q.shape[2],
            tile_heads,
            page_size,
            first > 0,
            plan,
            architecture,
        )
        _logits[(blocks * parts,)](
            q_rows,
            _Weights(own_weights, sequence_stride if sequences > 1 else 0, *weight_strides),
            key_rows,
            key_scales,
            table,
            vector_argument(windows.starts),
            vector_argument(windows.ends),
            out,
            out.stride(0),
            queries,
            len(keys.codes),
            min(keys.capacity, width),
            width,
            parts,
            CONFIG=config,
            **options,
        )


@functools.lru_cache(maxsize=1024)
def _settings(
    q: RowReading,
    k: RowReading,
    heads: int,
    tile_heads: int,
    page_size: int | None,
    adds: bool,
    plan: Plan,
    architecture: Architecture,
) -> tuple[_Config, dict[str, Any]]:
    assert plan.tile is not None
    tile = plan.tile
    config = _Config(
        q,
        k,
        heads,
        tile_queries=tile.m // tile_heads,
        tile_heads=tile_heads,
        tile_keys=tile.n,
        tile_depth=tile.k,
        stages=tile.stages,
        page_size=page_size,
        dot_type=None if plan.operand_dtype is None else DOT_TYPES[plan.operand_dtype],
        sum_limit=None if architecture.family == "hopper" or not plan.fp8_units else tile.k,
        adds=adds,
        dependent=architecture.dependent_launch,
    )
    options = {"num_warps": tile.warps, "num_stages": tile.stages, "enable_fp_fusion": True}
    if architecture.family.startswith("cdna"):
        options["matrix_instr_nonkdim"] = 16
    return config, options | launch_options(architecture.dependent_launch)
