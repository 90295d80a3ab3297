"""The main loop of the persistent product: a ring of shared-memory stages and its consumers.

Each consumer, a group of four warps, owns 64 rows of the tile. It multiplies 128 of K into a
scratch accumulator and adds that to a float32 total, while another consumer multiplies.
Block scales are applied in that addition.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from fp8kit.backends.hopper.gluon_names import barrier
from fp8kit.backends.hopper.schedule import SLAB, STEP
from fp8kit.backends.portable.gemms import gated
from fp8kit.backends.portable.parts.epilogue import Ending

SCALE_WARPS, GATHER_WARPS = gl.constexpr(2), gl.constexpr(4)
_FIRST_TURN_BARRIER = gl.constexpr(8)  # Triton numbers its own named barriers from 0


@dataclass(frozen=True)
class Config:
    consumers: int
    wide: int
    narrow: int  # 0 for a tile of one strip, as all are with `column_scales`
    stages: int
    scale_steps: bool
    column_scales: bool  # at each step, and not one for the whole tile
    fast_accum: bool
    grouped: str  # the axis along which the groups lie, or ""
    ending: Ending | None = None  # of a product that writes codes
    gathers: bool = False  # `a` has a row for each token, and not for each of the groups' rows
    gate: gated.Ending | None = None  # the two strips are gates and their ups

    @property
    def tile_n(self) -> int:
        return self.wide + self.narrow

    @property
    def looks_ahead(self) -> bool:
        """Whether a consumer has the registers to locate its next pieces of work at once."""
        return not (self.column_scales and self.consumers == 3)

    @property
    def in_flight(self) -> int:
        """Large tiles keep the tensor cores busy. Small ones have the registers for two steps."""
        return 1 if self.consumers == 3 or self.tile_n > 128 or self.fast_accum else 2


class Ring(NamedTuple):
    a: Any
    b: Any  # for each strip
    # Buffers of their own, or Triton would put a barrier between the copies into them.
    a_scales: Any  # for each consumer
    b_scales: Any  # for each strip: its columns' scales, or the one that they share
    filled: Any
    drained: Any


@gluon.jit
def allocate_ring(a, b, CONFIG: gl.constexpr):
    STAGES: gl.constexpr = CONFIG.stages
    CONSUMERS: gl.constexpr = CONFIG.consumers
    DTYPE: gl.constexpr = a.ptr.dtype.element_ty if CONFIG.gathers else a.dtype
    a_tiles = gl.allocate_shared_memory(DTYPE, [STAGES * CONSUMERS, SLAB, STEP], b[0].layout)
    b_tiles = ()
    for i in gl.static_range(len(b)):
        b_tiles += (
            gl.allocate_shared_memory(b[i].dtype, [STAGES, b[i].block_shape[0], STEP], b[i].layout),
        )
    a_scales, b_scales = (), ()
    if CONFIG.scale_steps:
        PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
        B_SCALES: gl.constexpr = CONFIG.tile_n if CONFIG.column_scales else 1
        for _ in gl.static_range(CONSUMERS):
            a_scales += (gl.allocate_shared_memory(gl.float32, [STAGES, SLAB], PLAIN),)
        for _ in gl.static_range(len(b)):
            b_scales += (gl.allocate_shared_memory(gl.float32, [STAGES, B_SCALES], PLAIN),)
    COPYING: gl.constexpr = GATHER_WARPS if CONFIG.gathers else SCALE_WARPS * CONFIG.scale_steps
    filled, drained = allocate_barriers(1 + 32 * COPYING, CONFIG)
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
def _row_scales(sums, ring, stage, STRIP: gl.constexpr, WHO: gl.constexpr, CONFIG: gl.constexpr):
    """Each row's scale in this step, times the strip's if its columns share one."""
    BY_ROW: gl.constexpr = gl.SliceLayout(1, sums.type.layout)
    scales = ring.a_scales[WHO].index(stage).load(BY_ROW)
    if not CONFIG.column_scales:
        scales *= ring.b_scales[STRIP].index(stage).load(BY_ROW)
    return scales


@gluon.jit
def _consume_steps(totals, scratch, ring, stage, phase, WHO: gl.constexpr, CONFIG: gl.constexpr):
    """Start as many steps as `scratch` has room for, then add them to the totals as they end."""
    STRIPS: gl.constexpr = len(totals)
    BY_COL: gl.constexpr = gl.SliceLayout(0, totals[0].type.layout)
    stages, scales = (), ()
    for _ in gl.static_range(len(scratch) // STRIPS):
        mbarrier.wait(ring.filled.index(stage), phase)
        if CONFIG.scale_steps:
            for i in gl.static_range(STRIPS):
                scales += (_row_scales(totals[i], ring, stage, i, WHO, CONFIG),)
        stages += (stage,)
        stage, phase = advance(stage, phase, CONFIG)
    pending = _start_steps(totals, scratch, ring, stages, WHO, CONFIG)

    ended = ()
    for step in gl.static_range(len(stages)):
        sums = ()
        for i in gl.static_range(STRIPS):
            partial = warpgroup_mma_wait(len(pending) - 1 - len(ended), deps=(pending[len(ended)],))
            if CONFIG.column_scales:  # read only now, a few at a time, for want of registers
                partial *= ring.b_scales[i].index(stages[step]).load(BY_COL)[None, :]
            if i == STRIPS - 1:
                barrier()  # one thread arrives for the group, so all its warps must be done
                mbarrier.arrive(ring.drained.index(stages[step]))
            if CONFIG.fast_accum:
                sums += (partial,)
            elif CONFIG.scale_steps:
                sums += (totals[i] + partial * scales[len(ended)][:, None],)
            else:
                sums += (totals[i] + partial,)
            ended += (partial,)
        totals = sums
    return totals, scratch if CONFIG.fast_accum else ended, stage, phase


@gluon.jit
def _add_now(total, product, scale):
    """Left to the compiler, this is put off until after the next product has begun, and spills."""
    return gl.inline_asm_elementwise(
        "fma.rn.f32 $0, $1, $2, $3;", "=r,r,r,r", [product, scale, total], gl.float32, False, 1
    )


@gluon.jit
def _consume_gated(totals, scratch, ring, stage, phase, WHO: gl.constexpr, CONFIG: gl.constexpr):
    """One step, strip after strip: beside both totals there are registers for one product."""
    slab, sums = stage * CONFIG.consumers + WHO, ()
    mbarrier.wait(ring.filled.index(stage), phase)
    for i in gl.static_range(2):
        b = ring.b[i].index(stage).permute((1, 0))
        wait_for_turn(WHO, CONFIG)
        pending = warpgroup_mma(ring.a.index(slab), b, scratch, use_acc=False, is_async=True)
        pass_turn(WHO, CONFIG)
        if CONFIG.scale_steps:
            scale = _row_scales(scratch, ring, stage, i, WHO, CONFIG)
        scratch = warpgroup_mma_wait(0, deps=(pending,))
        if i == 1:
            barrier()
            mbarrier.arrive(ring.drained.index(stage))
        sums += (_add_now(totals[i], scratch, scale[:, None] if CONFIG.scale_steps else 1.0),)
    stage, phase = advance(stage, phase, CONFIG)
    return sums, scratch, stage, phase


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
    scratch = totals * IN_FLIGHT if CONFIG.gate is None else totals[0]
    STEPS: gl.constexpr = _consume_steps if CONFIG.gate is None else _consume_gated
    for _ in range(depth // (STEP * IN_FLIGHT)):
        totals, scratch, stage, phase = STEPS(totals, scratch, ring, stage, phase, WHO, CONFIG)
    if IN_FLIGHT == 2:  # noqa: SIM102 (the first test is made at compile time)
        if depth // STEP % 2 == 1:
            totals, _last, stage, phase = _consume_steps(
                totals, scratch[: len(totals)], ring, stage, phase, WHO, CONFIG
            )
    return totals, stage, phase


@gluon.jit
def skip_tile(ring, stage, phase, depth, WHO: gl.constexpr, CONFIG: gl.constexpr):
    """For a consumer whose rows lie past the end: it only hands on stages and turns."""
    for step in range(depth // STEP):
        mbarrier.wait(ring.filled.index(stage), phase)
        if step % CONFIG.in_flight == 0:
            for _ in gl.static_range(1 if CONFIG.gate is None else 2):
                wait_for_turn(WHO, CONFIG)
                pass_turn(WHO, CONFIG)
        barrier()
        mbarrier.arrive(ring.drained.index(stage))
        stage, phase = advance(stage, phase, CONFIG)
    return stage, phase
