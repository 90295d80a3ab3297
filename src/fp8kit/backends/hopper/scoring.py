"""A consumer of the logits kernel: four warps that keep a few queries and score tiles of keys.

The heads of its queries are the columns of the matrix instruction, dealt out two at a time. A
thread holds every fourth pair of columns, so with four queries or more it has all the heads of its
own, and sums them without a shuffle.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from fp8kit.backends.hopper.gluon_names import async_load, barrier
from fp8kit.backends.hopper.ring import advance, release_stage
from fp8kit.backends.hopper.schedule import SLAB
from fp8kit.backends.portable.indexer.key_reading import RowReading, row_pointers, table_entries
from fp8kit.backends.portable.indexer.key_windows import OUTSIDE, load_windows
from fp8kit.backends.portable.indexer.query_reading import (
    key_factors,
    load_weights,
    locate_heads,
    weigh_heads,
)
from fp8kit.backends.portable.parts.operands import offset


@dataclass(frozen=True)
class Config:
    q: RowReading
    heads: int  # that exist
    consumers: int
    queries: int  # of each consumer
    chunks: int  # matrix products for each tile of keys; the second runs while the first is summed
    columns: int  # of each chunk
    stages: int
    page_size: int | None


class Ring(NamedTuple):
    """In shared memory."""

    codes: Any
    scales: Any
    filled: Any
    drained: Any


class Out(NamedTuple):
    ptr: Any
    stride: Any
    width: Any


class Job(NamedTuple):
    """What one program does. The tiles are of keys."""

    sequence: Any
    first_row: Any
    first_tile: Any
    last_tile: Any
    queries: Any  # of the sequence
    pages: Any  # of the cache
    key_count: Any


@gluon.jit
def locate_tile(table, job, tile, CONFIG: gl.constexpr):
    """The page of a tile of keys, or -1 if it is not in the cache, and the tile's place there."""
    if table is None:
        page, first = 0, tile * SLAB
    else:
        TILES: gl.constexpr = CONFIG.page_size // SLAB
        entry = gl.load(table_entries(table, job.sequence, tile // TILES))
        page = gl.where((entry >= 0) & (entry < job.pages), entry, -1).to(gl.int32)
        first = tile % TILES * SLAB
    return page, first


@gluon.jit
def _heads_of(chunk, first_row, job, LAYOUT: gl.constexpr, CONFIG: gl.constexpr):
    """For each column of a chunk: its query, its head, and whether they exist."""
    columns = chunk * CONFIG.columns + gl.arange(0, CONFIG.columns, LAYOUT)
    query = first_row + columns // 2 % CONFIG.queries
    head = columns // (2 * CONFIG.queries) * 2 + columns % 2
    return query, head, (query < job.queries) & (head < CONFIG.heads)


@gluon.jit
def _sum_heads(terms, CONFIG: gl.constexpr):
    QUERIES: gl.constexpr = CONFIG.queries
    HEADS: gl.constexpr = CONFIG.columns // QUERIES
    by_query = terms.reshape(SLAB, HEADS // 2, QUERIES, 2).permute(0, 2, 1, 3)
    return gl.sum(by_query.reshape(SLAB, QUERIES, HEADS), 2)


@gluon.jit
def _keep_queries(
    q, weights, q_tiles, first_row, job, WHO: gl.constexpr, MMA: gl.constexpr, CONFIG: gl.constexpr
):
    """Copies the codes to `q_tiles`, and gives each chunk's weights."""
    READ_Q: gl.constexpr = CONFIG.q
    CHUNKS: gl.constexpr = CONFIG.chunks
    DEPTH: gl.constexpr = q_tiles.shape[2]
    COPY: gl.constexpr = gl.BlockedLayout([1, 16], [512 // DEPTH, DEPTH // 16], [4, 1], [1, 0])
    elements = gl.arange(0, DEPTH, gl.SliceLayout(0, COPY))
    for chunk in gl.static_range(CHUNKS):
        query, head, inside = _heads_of(chunk, first_row, job, gl.SliceLayout(1, COPY), CONFIG)
        places = locate_heads(q, job.sequence, query, head, inside, READ_Q)
        pointers, mask = row_pointers(q, places, elements, READ_Q, DEPTH)
        async_load(q_tiles.index(WHO * CHUNKS + chunk), pointers, mask)
    async_copy.commit_group()
    head_weights = ()
    for chunk in gl.static_range(CHUNKS):
        query, head, inside = _heads_of(chunk, first_row, job, gl.SliceLayout(0, MMA), CONFIG)
        head_weights += (load_weights(weights, job.sequence, query, head, inside),)
    async_copy.wait_group(0)
    fence_async_shared()
    barrier()
    return head_weights


@gluon.jit
def _same_in_warp(x):
    """Tells ptxas so. It then keeps the ring's addresses in the registers that a warp shares."""
    return gl.inline_asm_elementwise(
        "shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [x], gl.int32, False, 1
    )


@gluon.jit
def _computed_here(x):
    """Keeps the compiler from putting off the work on `x` until after a wait."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], gl.float32, False, 1)


@gluon.jit
def score_keys(
    q,
    weights,
    table,
    starts,
    ends,
    out,
    q_tiles,
    ring,
    job,
    WHO: gl.constexpr,
    CONFIG: gl.constexpr,
):
    CHUNKS: gl.constexpr = CONFIG.chunks
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, CONFIG.columns, 32])
    unset = gl.full((SLAB, CONFIG.columns), 0.0, gl.float32, MMA)
    OUT: gl.constexpr = _sum_heads(unset, CONFIG).type.layout

    first_row = job.first_row + WHO * CONFIG.queries
    rows = first_row + gl.arange(0, CONFIG.queries, gl.SliceLayout(0, OUT))
    start, end = load_windows(starts, ends, job.sequence, rows, job.queries, job.key_count)
    head_weights = _keep_queries(q, weights, q_tiles, first_row, job, WHO, MMA, CONFIG)
    slots = gl.arange(0, SLAB, gl.SliceLayout(1, OUT))[:, None]
    outs = out.ptr + ((offset(job.sequence, job.queries) + rows) * out.stride)[None, :] + slots
    widths = gl.where(rows < job.queries, out.width, 0)[None, :]

    first_tile, last_tile = _same_in_warp(job.first_tile), _same_in_warp(job.last_tile)
    stage, phase = 0, 0
    mbarrier.wait(ring.filled.index(stage), phase)
    for tile in range(first_tile, last_tile):
        next_stage, next_phase = advance(stage, phase, CONFIG)
        page, _ = locate_tile(table, job, tile, CONFIG)
        key_scales = ring.scales.index(stage).reshape([SLAB]).load(gl.SliceLayout(1, MMA))
        keys = ring.codes.index(stage).reshape([SLAB, q_tiles.shape[2]])
        pending = ()
        for chunk in gl.static_range(CHUNKS):
            heads = q_tiles.index(WHO * CHUNKS + chunk).permute((1, 0))
            pending += (warpgroup_mma(keys, heads, unset, use_acc=False, is_async=True),)

        if CHUNKS == 2:
            dots = warpgroup_mma_wait(1, deps=(pending[CHUNKS - 2],))
            early = _sum_heads(weigh_heads(dots, key_scales, head_weights[0]), CONFIG)
            early = _computed_here(early)
            # Here, because ptxas moves no wait for a product across it.
            mbarrier.wait(ring.filled.index(next_stage), next_phase, tile + 1 < last_tile)
        dots = warpgroup_mma_wait(0, deps=(pending[CHUNKS - 1],))
        release_stage(ring, stage)
        sums = _sum_heads(weigh_heads(dots, key_scales, head_weights[CHUNKS - 1]), CONFIG)
        if CHUNKS == 2:
            sums += early

        factors = gl.convert_layout(key_factors(key_scales), gl.SliceLayout(1, OUT), True)
        cols = tile * SLAB + slots
        seen = (cols >= start[None, :]) & (cols < end[None, :]) & (page >= 0)
        gl.store(
            outs + tile * SLAB, gl.where(seen, sums * factors[:, None], OUTSIDE), cols < widths
        )
        stage, phase = next_stage, next_phase
        if CHUNKS == 1:
            mbarrier.wait(ring.filled.index(stage), phase, tile + 1 < last_tile)
