"""The main loop of the persistent product: a ring of shared-memory stages and who uses it.

One warp feeds operands into the ring by TMA. With block scales, two more copy each step's scales
beside them. Each consumer, a group of four warps, owns 64 rows of the tile. It multiplies 128 of
K into a scratch accumulator and adds that to a float32 total, while another consumer multiplies.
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

from fp8kit.backends.hopper.gluon_names import async_load, barrier, tma_load
from fp8kit.backends.portable.operands import banded_tile, scale_offset, scale_pointers
from fp8kit.backends.portable.split_sums import range_of_part
from fp8kit.plans import hopper

STEP = gl.constexpr(hopper.STEP)
SLAB = gl.constexpr(hopper.SLAB)
SCALE_WARPS = gl.constexpr(2)
_FIRST_TURN_BARRIER = gl.constexpr(8)  # Triton numbers its own named barriers from 0


@dataclass(frozen=True)
class Config:
    consumers: int
    tile_n: int
    stages: int
    scale_steps: bool
    fast_accum: bool


class Ring(NamedTuple):
    a: Any
    b: Any
    scales: Any  # in each stage, a slot for each consumer's rows, then one that repeats b's scale
    filled: Any
    drained: Any


@gluon.jit
def allocate_ring(a, b, CONFIG: gl.constexpr):
    STAGES: gl.constexpr = CONFIG.stages
    a_tiles = gl.allocate_shared_memory(a.dtype, [STAGES * CONFIG.consumers, SLAB, STEP], a.layout)
    b_tiles = gl.allocate_shared_memory(b.dtype, [STAGES, CONFIG.tile_n, STEP], b.layout)
    scales = ()
    if CONFIG.scale_steps:
        PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
        scales = gl.allocate_shared_memory(
            gl.float32, [STAGES * (CONFIG.consumers + 1), SLAB], PLAIN
        )
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    drained = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(filled.index(stage), 1 + 32 * SCALE_WARPS if CONFIG.scale_steps else 1)
        mbarrier.init(drained.index(stage), CONFIG.consumers)
    fence_async_shared()
    return a_tiles, b_tiles, scales, filled, drained


@gluon.jit
def work_count(sizes, CONFIG: gl.constexpr):
    M, N, _, splits = sizes
    return gl.cdiv(M, CONFIG.consumers * SLAB) * gl.cdiv(N, CONFIG.tile_n) * splits


@gluon.jit
def locate_work(work, sizes, CONFIG: gl.constexpr):
    """A piece of work's first row and column, its part of K, and that part's range."""
    M, N, K, splits = sizes
    TILE_M: gl.constexpr = CONFIG.consumers * SLAB
    tile_rows, tile_cols = gl.cdiv(M, TILE_M), gl.cdiv(N, CONFIG.tile_n)
    split = work // (tile_rows * tile_cols)
    tile = work - split * tile_rows * tile_cols
    tile_row, tile_col = banded_tile(tile, tile_rows, tile_cols)
    first_k, last_k = range_of_part(split, splits, K, STEP)
    return tile_row * TILE_M, tile_col * CONFIG.tile_n, split, first_k, last_k


@gluon.jit
def _advance(stage, phase, CONFIG: gl.constexpr):
    wraps = stage == CONFIG.stages - 1
    return gl.where(wraps, 0, stage + 1), gl.where(wraps, phase ^ 1, phase)


@gluon.jit
def _scale_slot(ring, stage, slot, CONFIG: gl.constexpr):
    return ring.scales.index(stage * (CONFIG.consumers + 1) + slot)


@gluon.jit
def feed_operands(a, b, ring, sizes, CONFIG: gl.constexpr):
    CONSUMERS: gl.constexpr = CONFIG.consumers
    stage, phase = 0, 1  # the ring starts drained
    for work in range(gl.program_id(0), work_count(sizes, CONFIG), gl.num_programs(0)):
        row, col, _, first_k, last_k = locate_work(work, sizes, CONFIG)
        for k in range(first_k, last_k, STEP):
            filled = ring.filled.index(stage)
            mbarrier.wait(ring.drained.index(stage), phase)
            mbarrier.expect(filled, (CONSUMERS * SLAB + CONFIG.tile_n) * STEP)
            tma_load(b, [col, k], filled, ring.b.index(stage))
            for who in gl.static_range(CONSUMERS):
                # TMA is slow to fill in rows past the end. Any rows do: nobody stores the result.
                slab_row = gl.where(row + who * SLAB < sizes[0], row + who * SLAB, row)
                tma_load(a, [slab_row, k], filled, ring.a.index(stage * CONSUMERS + who))
            stage, phase = _advance(stage, phase, CONFIG)


@gluon.jit
def feed_scales(a_scales, b_scales, ring, sizes, CONFIG: gl.constexpr):
    CONSUMERS: gl.constexpr = CONFIG.consumers
    if CONFIG.scale_steps:
        lanes = gl.arange(0, SLAB, gl.BlockedLayout([1], [32], [SCALE_WARPS], [0]))
        stage, phase = 0, 1
        for work in range(gl.program_id(0), work_count(sizes, CONFIG), gl.num_programs(0)):
            row, col, _, first_k, last_k = locate_work(work, sizes, CONFIG)
            a_rows = ()
            for who in gl.static_range(CONSUMERS):
                a_rows += (scale_pointers(a_scales, row + who * SLAB + lanes, sizes[0]),)
            b_rows = scale_pointers(b_scales, col + lanes, sizes[1])
            for k in range(first_k, last_k, STEP):
                a_offset, b_offset = scale_offset(a_scales, k), scale_offset(b_scales, k)
                mbarrier.wait(ring.drained.index(stage), phase)
                for who in gl.static_range(CONSUMERS):
                    async_load(_scale_slot(ring, stage, who, CONFIG), a_rows[who] + a_offset)
                async_load(_scale_slot(ring, stage, CONSUMERS, CONFIG), b_rows + b_offset)
                async_copy.mbarrier_arrive(ring.filled.index(stage), increment_count=False)
                stage, phase = _advance(stage, phase, CONFIG)


@gluon.jit
def _turn_barrier(ACTION: gl.constexpr, WHO: gl.constexpr, CONFIG: gl.constexpr):
    """Consumers start their products in turn. Left alone they fall into step, share the tensor
    cores, and then leave them idle together. Gluon has no named barriers, hence the PTX."""
    if CONFIG.consumers > 1:
        BARRIER: gl.constexpr = _FIRST_TURN_BARRIER + WHO % CONFIG.consumers
        gl.inline_asm_elementwise(
            f"bar.{ACTION} {BARRIER}, 256; // $0 is unused", "=r", [], gl.int32, False, 1
        )


@gluon.jit
def wait_for_turn(WHO: gl.constexpr, CONFIG: gl.constexpr):
    _turn_barrier("sync", WHO, CONFIG)


@gluon.jit
def pass_turn(WHO: gl.constexpr, CONFIG: gl.constexpr):
    _turn_barrier("arrive", WHO + 1, CONFIG)


@gluon.jit
def _consume_steps(total, scratch, ring, stage, phase, WHO: gl.constexpr, CONFIG: gl.constexpr):
    """Start one step for each scratch accumulator, then add them to the total as they end."""
    STEPS: gl.constexpr = len(scratch)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, total.type.layout)
    stages, scales, pending = (), (), ()
    for _ in gl.static_range(STEPS):
        mbarrier.wait(ring.filled.index(stage), phase)
        if CONFIG.scale_steps:
            a_scale = _scale_slot(ring, stage, WHO, CONFIG).load(BY_ROW)
            scales += (a_scale * _scale_slot(ring, stage, CONFIG.consumers, CONFIG).load(BY_ROW),)
        stages += (stage,)
        stage, phase = _advance(stage, phase, CONFIG)
    wait_for_turn(WHO, CONFIG)
    for i in gl.static_range(STEPS):
        a = ring.a.index(stages[i] * CONFIG.consumers + WHO)
        b = ring.b.index(stages[i]).permute((1, 0))
        if CONFIG.fast_accum:
            pending += (warpgroup_mma(a, b, total, is_async=True),)
        else:
            pending += (warpgroup_mma(a, b, scratch[i], use_acc=False, is_async=True),)
    pass_turn(WHO, CONFIG)

    partials = ()
    for i in gl.static_range(STEPS):
        partial = warpgroup_mma_wait(STEPS - 1 - i, deps=(pending[i],))
        barrier()  # one thread arrives for the group, so all its warps must be done with the stage
        mbarrier.arrive(ring.drained.index(stages[i]))
        if CONFIG.fast_accum:
            total = partial
        elif CONFIG.scale_steps:
            total += partial * scales[i][:, None]
        else:
            total += partial
        partials += (scratch[i] if CONFIG.fast_accum else partial,)
    return total, partials, stage, phase


@gluon.jit
def consume_tile(
    ring, stage, phase, depth, MMA: gl.constexpr, WHO: gl.constexpr, CONFIG: gl.constexpr
):
    """One consumer's sums over `depth` of K, and where it then stands in the ring."""
    # Three consumers keep the tensor cores busy. Fewer have the registers to start two steps each.
    IN_FLIGHT: gl.constexpr = 1 if CONFIG.consumers == 3 or CONFIG.fast_accum else 2
    total = gl.full((SLAB, CONFIG.tile_n), 0.0, gl.float32, MMA)
    # Carried through the loop, so that ptxas keeps each in the same registers and does not spill.
    scratch = (total,) * IN_FLIGHT
    for _ in range(depth // (STEP * IN_FLIGHT)):
        total, scratch, stage, phase = _consume_steps(
            total, scratch, ring, stage, phase, WHO, CONFIG
        )
    if IN_FLIGHT == 2:  # noqa: SIM102 (the first test is made at compile time)
        if depth // STEP % 2 == 1:
            total, _last, stage, phase = _consume_steps(
                total, (scratch[0],), ring, stage, phase, WHO, CONFIG
            )
    return total, stage, phase
