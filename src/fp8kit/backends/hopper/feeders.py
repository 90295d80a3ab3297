"""The warps that fill the persistent product's ring.

One feeds operands by TMA, and with block scales two more copy each step's scales beside them.
TMA cannot gather, so for a product that does, four warps take the place of those three.
"""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from fp8kit.backends.hopper.gluon_names import async_load, tma_load
from fp8kit.backends.hopper.ring import GATHER_WARPS, SCALE_WARPS, advance
from fp8kit.backends.hopper.schedule import (
    SLAB,
    STEP,
    fed_row,
    locate_work,
    tokens_in_rows,
    work_count,
)
from fp8kit.backends.portable.parts.operands import offset, scale_offset, scale_pointers


@gluon.jit
def feed_operands(a, b, ring, sizes, groups, CONFIG: gl.constexpr):
    CONSUMERS: gl.constexpr = CONFIG.consumers
    stage, phase = 0, 1  # the ring starts drained
    for index in range(gl.program_id(0), work_count(sizes, groups, CONFIG), gl.num_programs(0)):
        work = locate_work(index, sizes, groups, CONFIG)
        _, _, cols, part, first_k, last_k = work
        if CONFIG.narrow:  # as in `fed_row`
            cols = (cols[0], gl.where(cols[1] < sizes[1], cols[1], cols[0]))
        b_start = part * groups.b_rows if CONFIG.grouped == "m" else 0
        for k in range(first_k, last_k, STEP):
            filled = ring.filled.index(stage)
            mbarrier.wait(ring.drained.index(stage), phase)
            mbarrier.expect(filled, (CONSUMERS * SLAB + CONFIG.tile_n) * STEP)
            for i in gl.static_range(len(b)):
                tma_load(b[i], [b_start + cols[i], k], filled, ring.b[i].index(stage))
            for who in gl.static_range(CONSUMERS):
                row = fed_row(work, who, CONFIG)
                tma_load(a, [row, k], filled, ring.a.index(stage * CONSUMERS + who))
            stage, phase = advance(stage, phase, CONFIG)


@gluon.jit
def feed_scales(a_scales, b_scales, ring, sizes, groups, CONFIG: gl.constexpr):
    CONSUMERS: gl.constexpr = CONFIG.consumers
    STRIPS: gl.constexpr = len(ring.b)
    if CONFIG.scale_steps:
        LANES: gl.constexpr = gl.BlockedLayout([1], [32], [SCALE_WARPS], [0])
        lanes, b_lanes = gl.arange(0, SLAB, LANES), gl.arange(0, ring.b_scales[0].shape[1], LANES)
        stage, phase = 0, 1
        count = work_count(sizes, groups, CONFIG)
        # There are no registers for what Triton 3.9 would hoist out of this loop.
        for index in tl.range(gl.program_id(0), count, gl.num_programs(0), disable_licm=True):
            work = locate_work(index, sizes, groups, CONFIG)
            _, end_row, cols, part, first_k, last_k = work
            a_rows, b_rows = (), ()
            for who in gl.static_range(CONSUMERS):
                a_rows += (scale_pointers(a_scales, fed_row(work, who, CONFIG) + lanes, end_row),)
            for i in gl.static_range(STRIPS):
                pointers = scale_pointers(b_scales, cols[i] + b_lanes, sizes[1])
                if groups is not None:  # only b has scales of each group's own that change along K
                    pointers += offset(part, groups.b_scales)
                b_rows += (pointers,)
            for k in range(first_k, last_k, STEP):
                a_offset, b_offset = scale_offset(a_scales, k), scale_offset(b_scales, k)
                mbarrier.wait(ring.drained.index(stage), phase)
                for who in gl.static_range(CONSUMERS):
                    async_load(ring.a_scales[who].index(stage), a_rows[who] + a_offset)
                for i in gl.static_range(STRIPS):
                    async_load(ring.b_scales[i].index(stage), b_rows[i] + b_offset)
                async_copy.mbarrier_arrive(ring.filled.index(stage), increment_count=False)
                stage, phase = advance(stage, phase, CONFIG)


@gluon.jit
def feed_gathered(a, b, a_scales, b_scales, ring, sizes, groups, CONFIG: gl.constexpr):
    """As in Triton's own pipelined products, no proxy fence lies between a copy and its use."""
    gl.static_assert(not CONFIG.column_scales)
    CONSUMERS: gl.constexpr = CONFIG.consumers
    CHUNKS: gl.constexpr = gl.BlockedLayout([1, 16], [4, 8], [GATHER_WARPS, 1], [1, 0])
    LANES: gl.constexpr = gl.BlockedLayout([1], [32], [GATHER_WARPS], [0])
    slab, lanes = gl.arange(0, SLAB, gl.SliceLayout(1, CHUNKS)), gl.arange(0, SLAB, LANES)
    depth = gl.arange(0, STEP, gl.SliceLayout(0, CHUNKS))[None, :]
    stage, phase = 0, 1
    for index in range(gl.program_id(0), work_count(sizes, groups, CONFIG), gl.num_programs(0)):
        row, end_row, cols, part, first_k, last_k = locate_work(index, sizes, groups, CONFIG)
        tokens, scaled = (), ()
        for who in gl.static_range(CONSUMERS):
            tokens += (tokens_in_rows(groups, row + who * SLAB + slab, end_row),)
            if CONFIG.scale_steps:
                scaled += (tokens_in_rows(groups, row + who * SLAB + lanes, end_row),)
        for k in range(first_k, last_k, STEP):
            filled = ring.filled.index(stage)
            mbarrier.wait(ring.drained.index(stage), phase)
            mbarrier.expect(filled, CONFIG.tile_n * STEP)
            for i in gl.static_range(len(b)):
                tma_load(b[i], [part * groups.b_rows + cols[i], k], filled, ring.b[i].index(stage))
            rows_left = gl.where(depth < sizes[2] - k, end_row - row, 0)
            for who in gl.static_range(CONSUMERS):
                chunks = _chunks_before(tokens[who], a.row_stride // 16, k // 16)
                async_load(
                    ring.a.index(stage * CONSUMERS + who),
                    a.ptr + depth + chunks[:, None] * 16,
                    who * SLAB + slab[:, None] < rows_left,
                )
            if CONFIG.scale_steps:
                for who in gl.static_range(CONSUMERS):
                    pointers = a_scales.ptr + scale_offset(a_scales, k)
                    pointers += offset(scaled[who], a_scales.row_stride)
                    async_load(ring.a_scales[who].index(stage), pointers)
                for i in gl.static_range(len(b)):
                    pointers = scale_pointers(b_scales, cols[i] + gl.arange(0, 1, LANES), sizes[1])
                    pointers += offset(part, groups.b_scales) + scale_offset(b_scales, k)
                    async_load(ring.b_scales[i].index(stage), pointers)
            async_copy.mbarrier_arrive(filled, increment_count=False)
            stage, phase = advance(stage, phase, CONFIG)


@gluon.jit
def _chunks_before(rows, row_chunks, chunk):
    """In chunks of 16 bytes. This is worked out at each step, since a feeder has no registers to
    keep it in. If LLVM saw the sum, it would keep a part of it in the consumers' registers too."""
    arguments = [rows, row_chunks, chunk.to(gl.int64)]
    return gl.inline_asm_elementwise(
        "mad.wide.u32 $0, $1, $2, $3;", "=l,r,r,l", arguments, gl.int64, False, 1
    )
