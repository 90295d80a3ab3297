"""A ring of shared-memory stages, which feeders fill and consumers drain."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
)

from fp8kit.backends.hopper.gluon_names import barrier
from fp8kit.backends.hopper.schedule import SLAB, STEP
from fp8kit.backends.portable.gemms import gated
from fp8kit.backends.portable.parts.epilogue import Ending
from fp8kit.plans.tiles import needs_more_registers

SCALE_WARPS, GATHER_WARPS = gl.constexpr(2), gl.constexpr(4)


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
        if self.gate and self.gathers and self.scale_steps and needs_more_registers():
            return False
        return not (self.column_scales and self.consumers == 3)

    @property
    def in_flight(self) -> int:
        """Large tiles keep the tensor cores busy. Small ones have the registers for two steps."""
        return 1 if self.consumers == 3 or self.tile_n > 128 or self.fast_accum else 2

    @property
    def overlaps(self) -> bool:
        """Whether a consumer hides its additions under its own products. Two that each have a
        single strip do better in turns."""
        return self.in_flight == 2 and (self.consumers == 1 or self.narrow > 0)

    @property
    def takes_turns(self) -> bool:
        return self.consumers > 1 and not self.overlaps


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
def release_stage(ring, stage):
    barrier()  # one thread arrives for the group, so all its warps must be done
    mbarrier.arrive(ring.drained.index(stage))
