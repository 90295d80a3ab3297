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
from fp8kit.backends.hopper.schedule import SLAB, STEP, locate_work, work_count
from fp8kit.backends.portable.parts.epilogue import Ending
from fp8kit.backends.portable.parts.operands import offset, scale_offset, scale_pointers

SCALE_WARPS = gl.constexpr(2)
_FIRST_TURN_BARRIER = gl.constexpr(8)  # Triton numbers its own named barriers from 0


@dataclass(frozen=True)
class Config:
    consumers: int
    wide: int
    narrow: int  # 0 for a tile of one strip, as all are that have `scale_steps`
    stages: int
    scale_steps: bool
    column_scales: bool  # at each step, and not one for the whole tile
    fast_accum: bool
    grouped: str  # the axis along which the groups lie, or ""
    ending: Ending | None = None  # of a product that writes codes

    @property
    def tile_n(self) -> int:
        return self.wide + self.narrow

    @property
    def in_flight(self) -> int:
        """Large tiles keep the tensor cores busy. Small ones have the registers for two steps."""
        return 1 if self.consumers == 3 or self.tile_n > 128 or self.fast_accum else 2


class Ring(NamedTuple):
    a: Any
    b: Any  # for each strip
    a_scales: Any
    b_scales: Any  # one for each column, or the tile's own repeated for each row
    filled: Any
    drained: Any


@gluon.jit
def allocate_ring(a, b, CONFIG: gl.constexpr):
    STAGES: gl.constexpr = CONFIG.stages
    a_tiles = gl.allocate_shared_memory(a.dtype, [STAGES * CONFIG.consumers, SLAB, STEP], a.layout)
    b_tiles = ()
    for i in gl.static_range(len(b)):
        b_tiles += (
            gl.allocate_shared_memory(b[i].dtype, [STAGES, b[i].block_shape[0], STEP], b[i].layout),
        )
    a_scales, b_scales = (), ()
    if CONFIG.scale_steps:
        PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
        B_SCALES: gl.constexpr = CONFIG.tile_n if CONFIG.column_scales else SLAB
        a_scales = gl.allocate_shared_memory(gl.float32, [STAGES * CONFIG.consumers, SLAB], PLAIN)
        b_scales = gl.allocate_shared_memory(gl.float32, [STAGES, B_SCALES], PLAIN)
    FEEDERS: gl.constexpr = 1 + 32 * SCALE_WARPS if CONFIG.scale_steps else 1
    filled, drained = allocate_barriers(FEEDERS, CONFIG)
    return a_tiles, b_tiles, a_scales, b_scales, filled, drained


@gluon.jit
def allocate_barriers(FEEDERS: gl.constexpr, CONFIG: gl.constexpr):
    """For each stage, one that says it is filled, and one that every consumer is done with it."""
    STAGES: gl.constexpr = CONFIG.stages
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    drained = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(filled.index(stage), FEEDERS)
        mbarrier.init(drained.index(stage), CONFIG.consumers)
    fence_async_shared()
    return filled, drained


@gluon.jit
def advance(stage, phase, CONFIG: gl.constexpr):
    wraps = stage == CONFIG.stages - 1
    return gl.where(wraps, 0, stage + 1), gl.where(wraps, phase ^ 1, phase)


@gluon.jit
def feed_operands(a, b, ring, sizes, groups, CONFIG: gl.constexpr):
    CONSUMERS: gl.constexpr = CONFIG.consumers
    stage, phase = 0, 1  # the ring starts drained
    for index in range(gl.program_id(0), work_count(sizes, groups, CONFIG), gl.num_programs(0)):
        row, end_row, cols, part, first_k, last_k = locate_work(index, sizes, groups, CONFIG)
        # TMA is slow to fill in rows past the end. Any rows do: nobody stores the result.
        if CONFIG.narrow:
            cols = (cols[0], gl.where(cols[1] < sizes[1], cols[1], cols[0]))
        spare_row = row if CONFIG.grouped != "" else 0  # the last tile's own slab may be short too
        b_start = part * groups.b_rows if CONFIG.grouped == "m" else 0
        for k in range(first_k, last_k, STEP):
            filled = ring.filled.index(stage)
            mbarrier.wait(ring.drained.index(stage), phase)
            mbarrier.expect(filled, (CONSUMERS * SLAB + CONFIG.tile_n) * STEP)
            for i in gl.static_range(len(b)):
                tma_load(b[i], [b_start + cols[i], k], filled, ring.b[i].index(stage))
            for who in gl.static_range(CONSUMERS):
                slab_row = gl.where(row + who * SLAB < end_row, row + who * SLAB, spare_row)
                tma_load(a, [slab_row, k], filled, ring.a.index(stage * CONSUMERS + who))
            stage, phase = advance(stage, phase, CONFIG)


@gluon.jit
def feed_scales(a_scales, b_scales, ring, sizes, groups, CONFIG: gl.constexpr):
    CONSUMERS: gl.constexpr = CONFIG.consumers
    if CONFIG.scale_steps:
        LANES: gl.constexpr = gl.BlockedLayout([1], [32], [SCALE_WARPS], [0])
        lanes, b_lanes = gl.arange(0, SLAB, LANES), gl.arange(0, ring.b_scales.shape[1], LANES)
        stage, phase = 0, 1
        for index in range(gl.program_id(0), work_count(sizes, groups, CONFIG), gl.num_programs(0)):
            row, end_row, cols, part, first_k, last_k = locate_work(index, sizes, groups, CONFIG)
            # These hints, and rows that follow from the last, keep Triton 3.9 from spilling here.
            gl.assume(row >= 0)
            gl.assume(cols[0] >= 0)
            gl.assume(first_k >= 0)
            a_rows, rows = (), row + lanes
            for _ in gl.static_range(CONSUMERS):
                a_rows += (scale_pointers(a_scales, rows, end_row),)
                rows = gl.minimum(rows, end_row) + SLAB
            b_rows = scale_pointers(b_scales, cols[0] + b_lanes, sizes[1])
            if groups is not None:  # only b has scales of each group's own that change along K
                b_rows += offset(part, groups.b_scales)
            for k in range(first_k, last_k, STEP):
                a_offset, b_offset = scale_offset(a_scales, k), scale_offset(b_scales, k)
                mbarrier.wait(ring.drained.index(stage), phase)
                for who in gl.static_range(CONSUMERS):
                    async_load(ring.a_scales.index(stage * CONSUMERS + who), a_rows[who] + a_offset)
                async_load(ring.b_scales.index(stage), b_rows + b_offset)
                async_copy.mbarrier_arrive(ring.filled.index(stage), increment_count=False)
                stage, phase = advance(stage, phase, CONFIG)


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
def _start_steps(totals, scratch, ring, stages, WHO: gl.constexpr, CONFIG: gl.constexpr):
    """The products under way, by step and then by strip."""
    pending = ()
    wait_for_turn(WHO, CONFIG)
    for step in gl.static_range(len(stages)):
        a = ring.a.index(stages[step] * CONFIG.consumers + WHO)
        for i in gl.static_range(len(totals)):
            b = ring.b[i].index(stages[step]).permute((1, 0))
            into = totals[i] if CONFIG.fast_accum else scratch[len(pending)]
            pending += (warpgroup_mma(a, b, into, use_acc=CONFIG.fast_accum, is_async=True),)
    pass_turn(WHO, CONFIG)
    return pending


@gluon.jit
def _consume_steps(totals, scratch, ring, stage, phase, WHO: gl.constexpr, CONFIG: gl.constexpr):
    """Start as many steps as `scratch` has room for, then add them to the totals as they end."""
    STRIPS: gl.constexpr = len(totals)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, totals[0].type.layout)
    BY_COL: gl.constexpr = gl.SliceLayout(0, totals[0].type.layout)
    stages, scales = (), ()
    for _ in gl.static_range(len(scratch) // STRIPS):
        mbarrier.wait(ring.filled.index(stage), phase)
        if CONFIG.scale_steps:
            a_scale = ring.a_scales.index(stage * CONFIG.consumers + WHO).load(BY_ROW)
            if not CONFIG.column_scales:
                a_scale *= ring.b_scales.index(stage).load(BY_ROW)
            scales += (a_scale,)
        stages += (stage,)
        stage, phase = advance(stage, phase, CONFIG)
    pending = _start_steps(totals, scratch, ring, stages, WHO, CONFIG)

    ended = ()
    for step in gl.static_range(len(stages)):
        sums = ()
        for i in gl.static_range(STRIPS):
            partial = warpgroup_mma_wait(len(pending) - 1 - len(ended), deps=(pending[len(ended)],))
            if CONFIG.column_scales:  # read only now, a few at a time, for want of registers
                partial *= ring.b_scales.index(stages[step]).load(BY_COL)[None, :]
            if i == STRIPS - 1:
                barrier()  # one thread arrives for the group, so all its warps must be done
                mbarrier.arrive(ring.drained.index(stages[step]))
            if CONFIG.fast_accum:
                sums += (partial,)
            elif CONFIG.scale_steps:
                sums += (totals[i] + partial * scales[step][:, None],)
            else:
                sums += (totals[i] + partial,)
            ended += (partial,)
        totals = sums
    return totals, scratch if CONFIG.fast_accum else ended, stage, phase


@gluon.constexpr_function
def sums_layout(width: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 32])


@gluon.jit
def consume_tile(ring, stage, phase, depth, WHO: gl.constexpr, CONFIG: gl.constexpr):
    """One consumer's sums over `depth` of K for each strip, and its place in the ring after it."""
    IN_FLIGHT: gl.constexpr = CONFIG.in_flight
    totals = (gl.full((SLAB, CONFIG.wide), 0.0, gl.float32, sums_layout(CONFIG.wide)),)
    if CONFIG.narrow:
        totals += (gl.full((SLAB, CONFIG.narrow), 0.0, gl.float32, sums_layout(CONFIG.narrow)),)
    # Carried through the loop, so that ptxas keeps each in the same registers and does not spill.
    scratch = totals * IN_FLIGHT
    for _ in range(depth // (STEP * IN_FLIGHT)):
        totals, scratch, stage, phase = _consume_steps(
            totals, scratch, ring, stage, phase, WHO, CONFIG
        )
    if IN_FLIGHT == 2:  # noqa: SIM102 (the first test is made at compile time)
        if depth // STEP % 2 == 1:
            totals, _last, stage, phase = _consume_steps(
                totals, scratch[: len(totals)], ring, stage, phase, WHO, CONFIG
            )
    return totals, stage, phase


@gluon.jit
def skip_tile(ring, stage, phase, depth, WHO: gl.constexpr, CONFIG: gl.constexpr):
    """For a consumer whose rows lie past the group's end: it only hands on stages and turns."""
    for step in range(depth // STEP):
        mbarrier.wait(ring.filled.index(stage), phase)
        if step % CONFIG.in_flight == 0:
            wait_for_turn(WHO, CONFIG)
            pass_turn(WHO, CONFIG)
        barrier()
        mbarrier.arrive(ring.drained.index(stage))
        stage, phase = advance(stage, phase, CONFIG)
    return stage, phase
