"""The main loop of the persistent product.

Each consumer, a group of four warps, owns 64 rows of the tile. It multiplies 128 of K into a
scratch accumulator and adds that to a float32 total. Meanwhile another consumer multiplies, or in a
small tile its own next product runs. Block scales are applied in that addition.

Both operands are read from shared memory. Holding `a` in registers would spare a tile of two strips
its second read, but is up to 10% slower.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from fp8kit.backends.hopper.ring import advance, release_stage
from fp8kit.backends.hopper.schedule import SLAB, STEP

_FIRST_TURN_BARRIER = gl.constexpr(8)  # Triton numbers its own named barriers from 0
_RUNS = gl.constexpr((8, 2, 1))  # steps; a longer run has fewer pauses, and takes longer to compile


@gluon.jit
def _turn_barrier(ACTION: gl.constexpr, WHO: gl.constexpr, CONFIG: gl.constexpr):
    """Consumers start their products in turn. Left alone they fall into step, share the tensor
    cores, and then leave them idle together. Gluon has no named barriers, hence the PTX."""
    if CONFIG.takes_turns:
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
                release_stage(ring, stages[step])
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
            release_stage(ring, stage)
        sums += (_add_now(totals[i], scratch, scale[:, None] if CONFIG.scale_steps else 1.0),)
    stage, phase = advance(stage, phase, CONFIG)
    return sums, scratch, stage, phase


@gluon.jit
def _start_step(scratch, ring, stage, phase, WHO: gl.constexpr, CONFIG: gl.constexpr):
    mbarrier.wait(ring.filled.index(stage), phase)
    return _start_steps(scratch, scratch, ring, (stage,), WHO, CONFIG)


@gluon.jit
def _end_step(
    totals, pending, ring, stage, LATER: gl.constexpr, WHO: gl.constexpr, CONFIG: gl.constexpr
):
    """The new totals, and the free scratch. So many LATER products stay under way."""
    BY_COL: gl.constexpr = gl.SliceLayout(0, totals[0].type.layout)
    scales, ended, sums = (), (), ()
    if CONFIG.scale_steps:
        for i in gl.static_range(len(totals)):
            scales += (_row_scales(totals[i], ring, stage, i, WHO, CONFIG)[:, None],)
    for i in gl.static_range(len(totals)):
        partial = warpgroup_mma_wait(LATER, deps=(pending[i],))
        if CONFIG.column_scales:
            partial *= ring.b_scales[i].index(stage).load(BY_COL)[None, :]
        ended += (partial,)
    release_stage(ring, stage)
    for i in gl.static_range(len(totals)):
        sums += (_add_now(totals[i], ended[i], scales[i] if CONFIG.scale_steps else 1.0),)
    return sums, ended


@gluon.jit
def _consume_run(
    totals, scratch, ring, stage, phase, RUN: gl.constexpr, WHO: gl.constexpr, CONFIG: gl.constexpr
):
    """Each step but the last is added while the next one runs. The last cannot be, since ptxas
    waits after every matrix instruction if a product is under way from one pass of a loop to the
    next."""
    STRIPS: gl.constexpr = len(totals)
    pending, free = _start_step(scratch[:STRIPS], ring, stage, phase, WHO, CONFIG), scratch[STRIPS:]
    for _ in gl.static_range(RUN - 1):
        next_stage, phase = advance(stage, phase, CONFIG)
        started = _start_step(free, ring, next_stage, phase, WHO, CONFIG)
        totals, free = _end_step(totals, pending, ring, stage, STRIPS, WHO, CONFIG)
        pending, stage = started, next_stage
    totals, ended = _end_step(totals, pending, ring, stage, 0, WHO, CONFIG)
    stage, phase = advance(stage, phase, CONFIG)
    # Each in the place that it came from, so that it keeps its registers.
    return totals, free + ended if RUN % 2 == 0 else ended + free, stage, phase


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
    if CONFIG.overlaps:
        left = depth // STEP
        for i in gl.static_range(len(_RUNS)):
            for _ in range(left // _RUNS[i]):
                totals, scratch, stage, phase = _consume_run(
                    totals, scratch, ring, stage, phase, _RUNS[i], WHO, CONFIG
                )
            left %= _RUNS[i]
    else:
        for _ in range(depth // (STEP * IN_FLIGHT)):
            totals, scratch, stage, phase = STEPS(totals, scratch, ring, stage, phase, WHO, CONFIG)
        if IN_FLIGHT == 2:  # noqa: SIM102 (the first test is made at compile time)
            if depth // STEP % 2 == 1:
                totals, _last, stage, phase = _consume_steps(
                    totals, scratch[: len(totals)], ring, stage, phase, WHO, CONFIG
                )
    return totals, stage, phase
