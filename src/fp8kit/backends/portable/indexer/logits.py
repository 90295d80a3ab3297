"""MQA logits, over contiguous or paged keys.

A program keeps a few queries, with all their heads, and streams its share of their keys past them.
"""

import functools
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fp8kit.backends.keys import Keys, Windows
from fp8kit.backends.portable.indexer.key_reading import (
    RowReading,
    load_key_scales,
    load_rows,
    locate_keys,
    prepare_keys,
    prepare_rows,
)
from fp8kit.backends.portable.indexer.key_windows import (
    FILLED_AT_ONCE,
    OUTSIDE,
    fill_outside,
    load_windows,
    locate_block,
    share_out,
)
from fp8kit.backends.portable.indexer.query_reading import (
    key_factors,
    load_weights,
    locate_heads,
    weigh_heads,
    weights_argument,
)
from fp8kit.backends.portable.parts.dependent_launch import wait_for_inputs
from fp8kit.backends.portable.parts.matrix_units import gemm_options, sum_limit
from fp8kit.backends.portable.parts.operands import matrix_argument, offset, vector_argument
from fp8kit.backends.portable.parts.reading import DOT_TYPES
from fp8kit.blocks import ceil_div
from fp8kit.devices import Architecture, architecture_of
from fp8kit.plans.logits import heads_in_tile, kept_steps, parts_of_window
from fp8kit.plans.plan import Plan
from fp8kit.runtime import launcher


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
    places = locate_heads(q, sequence, query, head, inside, HOW)
    tiles = ()
    for step in tl.static_range(KEPT):
        # Transposed here, or Triton 3.9 copies it to shared memory for every tile of keys.
        tile = load_rows(q, places, step, HOW, DEPTH, DOT_TYPE).T
        tiles += (tile,)  # type: ignore[assignment]
    return places, tiles, load_weights(weights, sequence, query, head, inside)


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

    sequence, first_row, part = locate_block(queries, parts, QUERIES)
    rows = first_row + tl.arange(0, QUERIES)
    exists = rows < queries
    out_rows = out_ptr + (offset(sequence, queries) + rows) * out_stride

    wait_for_inputs(CONFIG.dependent)
    start, end = load_windows(starts, ends, sequence, rows, queries, key_count)
    share = share_out(start, end, part, parts, KEYS)

    if share.own_last > share.own_first:
        q_places, q_tiles, head_weights = _load_queries(
            q, weights, sequence, first_row, queries, CONFIG
        )
        for tile in tl.range(share.own_first, share.own_last, num_stages=CONFIG.stages):
            first = tile * tl.full((), KEYS, tl.int32)
            tl.assume(first >= 0)
            k_places, scale_pointers = locate_keys(
                keys, scales, table, sequence, pages, first, share.last_key, READ_K, KEYS, PAGE
            )
            key_scales = load_key_scales(scale_pointers, k_places.inside)
            dots = _multiply(q, q_places, q_tiles, keys, k_places, CONFIG)
            terms = weigh_heads(dots, key_scales, head_weights)
            values = tl.sum(terms.reshape(KEYS, QUERIES, CONFIG.tile_heads), 2)
            values *= key_factors(key_scales)[:, None]

            cols = (first + tl.arange(0, KEYS))[:, None]
            pointers = out_rows[None, :] + cols
            seen = k_places.inside[:, None] & (cols >= start[None, :]) & (cols < end[None, :])
            if CONFIG.adds:
                tl.store(pointers, values + tl.load(pointers, seen), seen)
            else:
                # Two stores, since Triton would select in each of the threads that hold a sum.
                tl.store(pointers, values, seen)
                tl.store(pointers, OUTSIDE, exists[None, :] & (cols < width) & ~seen)

    if not CONFIG.adds:
        lanes = tl.arange(0, FILLED_AT_ONCE)
        fill_outside(out_rows, exists, lanes, share, part, parts, width, KEYS)


def mqa_logits(
    q: Tensor, keys: Keys, weights: Tensor, windows: Windows, out: Tensor, plan: Plan
) -> None:
    assert plan.tile is not None
    (sequences, queries, heads, _), width = q.shape, out.shape[1]
    heads = int(heads)
    architecture, decoded = architecture_of(out.device), not plan.fp8_units
    key_rows, key_scales, key_reading = prepare_keys(keys, decoded)
    table = None if keys.table is None else matrix_argument(keys.table)
    page_size = None if table is None else int(keys.codes.shape[1])
    tile_heads = heads_in_tile(heads, plan.tile)
    blocks = sequences * ceil_div(queries, plan.tile.m // tile_heads)
    parts = parts_of_window(blocks, width, architecture)
    for first in range(0, max(heads, 1), tile_heads):
        own_q, own_weights = q, weights
        if heads > tile_heads:
            own_q, own_weights = (each[:, :, first : first + tile_heads] for each in (q, weights))
        q_rows, q_reading = prepare_rows(own_q, decoded, preshuffled=False)
        config, options = _settings(
            q_reading,
            key_reading,
            int(own_q.shape[2]),
            tile_heads,
            page_size,
            first > 0,
            plan,
            architecture,
        )
        launcher(_logits, blocks * parts)(
            q_rows,
            weights_argument(own_weights),
            key_rows,
            key_scales,
            table,
            vector_argument(windows.starts),
            vector_argument(windows.ends),
            out,
            out.stride(0),
            queries,
            keys.codes.shape[0],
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
        sum_limit=sum_limit(architecture, tile.k) if plan.fp8_units else None,
        adds=adds,
        dependent=architecture.dependent_launch,
    )
    return config, gemm_options(tile, architecture, crowded=True)
