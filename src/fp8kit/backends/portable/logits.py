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
    Places,
    RowReading,
    load_key_scales,
    load_rows,
    locate_keys,
    prepare_keys,
    prepare_rows,
)
from fp8kit.backends.portable.operands import matrix_argument, offset, vector_argument
from fp8kit.backends.portable.reading import DOT_TYPES
from fp8kit.blocks import ceil_div
from fp8kit.devices import Architecture, architecture_of
from fp8kit.plans.logits import heads_in_tile, kept_steps, parts_of_window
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
    kept_steps: int  # the queries are loaded once, as so many tiles; or if 0, for each tile of keys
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
def _load_queries(q, weights, sequence, first_row, queries, CONFIG: tl.constexpr):
    """Where the heads of a block of queries lie, the tiles of them that are kept, and weights."""
    HOW: tl.constexpr = CONFIG.q
    DEPTH: tl.constexpr = CONFIG.tile_depth
    DOT_TYPE: tl.constexpr = CONFIG.dot_type
    KEPT: tl.constexpr = CONFIG.kept_steps
    columns = tl.arange(0, CONFIG.tile_queries * CONFIG.tile_heads)
    query, head = first_row + columns // CONFIG.tile_heads, columns % CONFIG.tile_heads
    inside = (query < queries) & (head < CONFIG.heads)
    rows = offset(query, q.middle_stride) + offset(head, q.row_stride)
    places = Places(offset(sequence, q.outer_stride) * HOW.grain, rows * HOW.grain, inside)
    tiles = ()
    for step in tl.static_range(KEPT):
        # Transposed here, or Triton 3.9 copies it to shared memory for every tile of keys.
        tile = load_rows(q, places, step, HOW, DEPTH, DOT_TYPE).T
        tiles += (tile,)  # type: ignore[assignment]
    offsets = offset(query, weights.query_stride) + offset(head, weights.head_stride)
    pointers = weights.ptr + offset(sequence, weights.sequence_stride) + offsets
    return places, tiles, to_float32(tl.load(pointers, inside, other=0.0))


@triton.jit
def _multiply(q, q_places, q_tiles, k, k_places, CONFIG: tl.constexpr):
    """[keys, heads of all queries]."""
    READ_Q: tl.constexpr = CONFIG.q
    READ_K: tl.constexpr = CONFIG.k
    DEPTH: tl.constexpr = CONFIG.tile_depth
    DOT_TYPE: tl.constexpr = CONFIG.dot_type
    KEPT: tl.constexpr = CONFIG.kept_steps
    if KEPT == 0:
        dots = tl.zeros((k_places.rows.shape[0], q_places.rows.shape[0]), tl.float32)
        for step in range((READ_K.depth + DEPTH - 1) // DEPTH):
            k_tile = load_rows(k, k_places, step, READ_K, DEPTH, DOT_TYPE)
            q_tile = load_rows(q, q_places, step, READ_Q, DEPTH, DOT_TYPE)
            dots += tl.dot(k_tile, q_tile.T, max_num_imprecise_acc=CONFIG.sum_limit)
    else:
        k_tile = load_rows(k, k_places, 0, READ_K, DEPTH, DOT_TYPE)
        dots = tl.dot(k_tile, q_tiles[0], max_num_imprecise_acc=CONFIG.sum_limit)
        for step in tl.static_range(1, KEPT):
            k_tile = load_rows(k, k_places, step, READ_K, DEPTH, DOT_TYPE)
            dots += tl.dot(k_tile, q_tiles[step], max_num_imprecise_acc=CONFIG.sum_limit)
    return dots


@triton.jit
def _weigh_heads(dots, key_scales, head_weights, CONFIG: tl.constexpr):
    """[keys, heads of all queries] to [keys, queries]."""
    # x + |x| is twice the ReLU, and unlike a maximum it keeps a NaN.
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
    READ_K: tl.constexpr = CONFIG.k
    QUERIES: tl.constexpr = CONFIG.tile_queries
    KEYS: tl.constexpr = CONFIG.tile_keys
    PAGE: tl.constexpr = CONFIG.page_size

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
        q_places, q_tiles, head_weights = _load_queries(
            q, weights, sequence, first_row, queries, CONFIG
        )
        for tile in tl.range(own_first, own_last, num_stages=CONFIG.stages):
            first = tile * tl.full((), KEYS, tl.int32)
            tl.assume(first >= 0)
            k_places, scale_pointers = locate_keys(
                keys, scales, table, sequence, pages, first, last_key, READ_K, KEYS, PAGE
            )
            key_scales = load_key_scales(scale_pointers, k_places.inside)
            dots = _multiply(q, q_places, q_tiles, keys, k_places, CONFIG)
            values = _weigh_heads(dots, key_scales, head_weights, CONFIG)

            cols = (first + tl.arange(0, KEYS))[:, None]
            pointers = out_rows[None, :] + cols
            seen = k_places.inside[:, None] & (cols >= start[None, :]) & (cols < end[None, :])
            if CONFIG.adds:
                tl.store(pointers, values + tl.load(pointers, seen), seen)
            else:
                # Two stores, since Triton would select in each of the threads that hold a sum.
                tl.store(pointers, values, seen)
                tl.store(pointers, _OUTSIDE, exists[None, :] & (cols < width) & ~seen)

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
    table = None if keys.table is None else matrix_argument(keys.table)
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
        kept_steps=kept_steps(k.depth, tile),
        stages=tile.stages,
        page_size=page_size,
        dot_type=None if plan.operand_dtype is None else DOT_TYPES[plan.operand_dtype],
        sum_limit=None if architecture.family == "hopper" or not plan.fp8_units else tile.k,
        adds=adds,
        dependent=architecture.dependent_launch,
    )
    options = {"num_warps": tile.warps, "num_stages": tile.stages, "enable_fp_fusion": True}
    if architecture.family.startswith("cdna"):
        options |= {"matrix_instr_nonkdim": 16, "waves_per_eu": 2}
    return config, options | launch_options(architecture.dependent_launch)
