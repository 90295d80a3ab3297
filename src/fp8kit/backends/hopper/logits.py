"""MQA logits on sm90: one warp feeds tiles of keys into a ring by TMA, and `scoring` reads them.

For a prompt two consumers read each tile of keys. For pages one does, and an SM holds several
programs.

Two changes look better in `fp8kit bench logits` than they are. Prefetching keys before the
dependent-launch wait gains a microsecond only after fp8kit's own kernels. Evicting keys from L2
first gains only while calls reuse one result buffer.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from fp8kit.backends.hopper.gluon_names import tma_load
from fp8kit.backends.hopper.ring import advance, allocate_barriers
from fp8kit.backends.hopper.schedule import SLAB
from fp8kit.backends.hopper.scoring import Config, Job, Out, Ring, locate_tile, score_keys
from fp8kit.backends.keys import SCALE_BYTES, Keys, Windows
from fp8kit.backends.portable.indexer.key_reading import prepare_rows
from fp8kit.backends.portable.indexer.key_windows import (
    FILLED_AT_ONCE,
    fill_outside,
    load_windows,
    locate_block,
    share_out,
)
from fp8kit.backends.portable.indexer.query_reading import weights_argument
from fp8kit.backends.portable.parts.dependent_launch import wait_for_inputs
from fp8kit.backends.portable.parts.operands import matrix_argument, offset, vector_argument
from fp8kit.blocks import ceil_div
from fp8kit.devices import architecture_of
from fp8kit.plans.logits import (
    MOST_WEIGHED,
    heads_in_tile,
    parts_in_waves,
    programs_to_deal,
    resident_programs,
)
from fp8kit.plans.plan import Plan
from fp8kit.runtime import launcher, planned

_SCALE_BYTES = gl.constexpr(SCALE_BYTES)
_MOST_WEIGHED = gl.constexpr(MOST_WEIGHED)
_SPLIT_COLUMNS = 128  # so many take two chunks
# The registers that all warps start with, then what a consumer and the feeder hold after they
# trade, for each number of programs that an SM is to hold.
_REGISTERS = {1: (168, 232, 40), 2: (128, 232, 24), 3: (80, 136, 24)}


@gluon.jit
def _feed_keys(codes, scales, table, ring, job, CONFIG: gl.constexpr):
    stage, phase = 0, 1  # the ring starts drained
    for tile in range(job.first_tile, job.last_tile):
        page, first = locate_tile(table, job, tile, CONFIG)
        filled = ring.filled.index(stage)
        mbarrier.wait(ring.drained.index(stage), phase)
        mbarrier.expect(filled, SLAB * (ring.codes.shape[3] + _SCALE_BYTES))
        # For a page or a key that does not exist, TMA reads nothing and gives zeros.
        tma_load(codes, [page, first, 0], filled, ring.codes.index(stage))
        tma_load(scales, [page, first], filled, ring.scales.index(stage))
        stage, phase = advance(stage, phase, CONFIG)


@gluon.jit
def _add(a, b):
    return a + b


@gluon.jit
def _deal_by_length(lengths, sequences, key_count, width, QUERIES: gl.constexpr):
    """This program's sequence, its part of it, and the count of parts, which is 0 if it is spare.

    Each sequence gets one program, and the rest are dealt out by the bytes that each must move.
    That takes 0.4 microseconds, and halves the time of a batch with one long sequence.
    """
    lanes = gl.arange(0, _MOST_WEIGHED, gl.BlockedLayout([_MOST_WEIGHED // 32], [32], [4], [0]))
    exists = lanes < sequences
    keys = gl.load(lengths.ptr + offset(lanes, lengths.stride), exists, other=0)
    keys = gl.minimum(gl.maximum(keys, 0), key_count).to(gl.int32)
    # In tiles of keys. A key takes about 32 times the bytes of a result.
    costs = gl.where(exists, keys // SLAB + width // (32 * SLAB // QUERIES) + 1, 0)
    cost_of_part = gl.cdiv(gl.sum(costs, 0), gl.num_programs(0) - sequences)
    counts = gl.where(exists, 1 + costs.to(gl.uint32) // cost_of_part.to(gl.uint32), 0).to(gl.int32)
    is_before = gl.associative_scan(counts, 0, _add) <= gl.program_id(0)
    sequence = gl.sum(is_before.to(gl.int32), 0)
    part = gl.program_id(0) - gl.sum(gl.where(is_before, counts, 0), 0)
    return sequence, part, gl.sum(gl.where(lanes == sequence, counts, 0), 0)


@gluon.jit(
    do_not_specialize=["sequences", "queries", "pages", "key_count", "width", "out_stride", "parts"]
)
def _streamed_logits(
    q,
    weights,
    codes,
    scales,
    table,
    starts,
    ends,
    out_ptr,
    out_stride,
    sequences,
    queries,
    pages,
    key_count,
    width,
    parts,  # of each block of queries, or None to deal them by length
    CONSUMER_REGISTERS: gl.constexpr,
    FEEDER_REGISTERS: gl.constexpr,
    CONFIG: gl.constexpr,
):
    CONSUMERS: gl.constexpr = CONFIG.consumers
    QUERIES: gl.constexpr = CONSUMERS * CONFIG.queries
    DEPTH: gl.constexpr = codes.block_shape[2]
    ROWS: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [1, 4], [1, 0])
    HEADS: gl.constexpr = gl.NVMMASharedLayout(DEPTH, 8, rank=2)
    q_tiles = gl.allocate_shared_memory(
        q.ptr.dtype.element_ty, [CONSUMERS * CONFIG.chunks, CONFIG.columns, DEPTH], HEADS
    )
    key_tiles = gl.allocate_shared_memory(
        codes.dtype, [CONFIG.stages, 1, SLAB, DEPTH], codes.layout
    )
    scale_tiles = gl.allocate_shared_memory(gl.float32, [CONFIG.stages, 1, SLAB], scales.layout)
    filled, drained = allocate_barriers(1, CONFIG)
    ring = Ring(key_tiles, scale_tiles, filled, drained)

    if parts is None:
        wait_for_inputs(True)
        sequence, part, shares = _deal_by_length(ends, sequences, key_count, width, QUERIES)
        first_row = 0
        if shares == 0:
            return
    else:
        sequence, first_row, part = locate_block(queries, parts, QUERIES)
        shares = parts
        wait_for_inputs(True)
    rows = first_row + gl.arange(0, QUERIES, gl.SliceLayout(1, ROWS))
    start, end = load_windows(starts, ends, sequence, rows, queries, key_count)
    share = share_out(start, end, part, shares, SLAB)

    if share.own_last > share.own_first:
        job = Job(sequence, first_row, share.own_first, share.own_last, queries, pages, key_count)
        out = Out(out_ptr, out_stride, width)
        # Written in place, because assigning a tuple turns its constants into run-time values.
        gl.warp_specialize(
            [
                (score_keys, (q, weights, table, starts, ends, out, q_tiles, ring, job, 0, CONFIG)),
                (_feed_keys, (codes, scales, table, ring, job, CONFIG)),
                (score_keys, (q, weights, table, starts, ends, out, q_tiles, ring, job, 1, CONFIG)),
            ][: 1 + CONSUMERS],
            [1, 4][:CONSUMERS],
            [FEEDER_REGISTERS, CONSUMER_REGISTERS][:CONSUMERS],
        )

    out_rows = out_ptr + (offset(sequence, queries) + rows) * out_stride
    lanes = gl.arange(0, FILLED_AT_ONCE, gl.SliceLayout(0, ROWS))
    fill_outside(out_rows, rows < queries, lanes, share, part, shares, width, SLAB)


def mqa_logits(
    q: Tensor, keys: Keys, weights: Tensor, windows: Windows, out: Tensor, plan: Plan
) -> None:
    assert plan.tile is not None
    (sequences, queries, heads, _), width, tile = q.shape, out.shape[1], plan.tile
    heads = int(heads)
    q_rows, q_reading = prepare_rows(q, decoded=False, preshuffled=False)
    consumers, tile_queries = tile.warps // 4, tile.m // heads_in_tile(heads, tile)
    chunks = 2 if tile.m // consumers >= _SPLIT_COLUMNS else 1
    columns = tile.m // (consumers * chunks)
    page_size = None if keys.table is None else int(keys.codes.shape[1])
    config = Config(
        q_reading,
        heads,
        consumers,
        tile_queries // consumers,
        chunks,
        columns,
        tile.stages,
        page_size,
    )
    entry_registers, consumer_registers, feeder_registers = _REGISTERS[resident_programs(tile)]
    architecture, parts, programs = architecture_of(out.device), None, 0
    if keys.table is not None and queries <= tile_queries:
        programs = planned(programs_to_deal, sequences, width, tile, architecture)
    if not programs:
        blocks = sequences * ceil_div(queries, tile_queries)
        parts = planned(parts_in_waves, blocks, width, tile, architecture)
        programs = blocks * parts
    launcher(_streamed_logits, programs)(
        q_rows,
        weights_argument(weights),
        _descriptor(keys.codes, [1, tile.n, tile.k], swizzle_bytes=tile.k),
        _descriptor(keys.scales, [1, tile.n], swizzle_bytes=0),
        None if keys.table is None else matrix_argument(keys.table),
        vector_argument(windows.starts),
        vector_argument(windows.ends),
        out,
        out.stride(0),
        sequences,
        queries,
        keys.codes.shape[0],
        min(keys.capacity, width),
        width,
        parts,
        CONSUMER_REGISTERS=consumer_registers,
        FEEDER_REGISTERS=feeder_registers,
        CONFIG=config,
        num_warps=4,
        maxnreg=entry_registers,
        launch_pdl=True,
        enable_fp_fusion=True,
    )


def _descriptor(pages: Tensor, block: list[int], swizzle_bytes: int) -> TensorDescriptor:
    page_stride, *strides = pages.stride()
    if pages.shape[0] == 1:  # then the stride is arbitrary, but TMA still wants an aligned one
        page_stride = ceil_div(pages.shape[1] * strides[0], 16) * 16
    layout = gl.NVMMASharedLayout(swizzle_bytes, 8 * pages.element_size(), rank=pages.ndim)
    return TensorDescriptor(pages, list(pages.shape), [page_stride, *strides], block, layout)
