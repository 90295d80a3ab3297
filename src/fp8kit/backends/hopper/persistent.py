"""The product for larger M: one program on each SM walks over tiles, with specialised warps.

One warp feeds a ring of shared-memory stages by TMA. With block scales, two more copy each step's
scales into the same ring. Consumer warp groups multiply slabs of 64 rows, 128 of K at a time,
into a scratch accumulator and add that to a float32 total; while one adds, another multiplies.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from fp8kit.backends.arguments import Operand
from fp8kit.backends.hopper.gluon_names import async_load, barrier, tma_load, tma_store
from fp8kit.backends.portable.dependent_launch import wait_for_inputs
from fp8kit.backends.portable.operands import (
    Matrix,
    banded_tile,
    load_bias,
    matrix_argument,
    offset,
    scale_offset,
    scale_pointers,
    scales_argument,
    store_tile,
    vector_argument,
)
from fp8kit.blocks import ceil_div
from fp8kit.devices import architecture_of
from fp8kit.plans import hopper
from fp8kit.plans.plan import Plan

STEP = gl.constexpr(hopper.STEP)
SLAB = gl.constexpr(64)
SCALE_WARPS = gl.constexpr(2)
OUT_BUFFERS = 1
BAND = 8


@dataclass(frozen=True)
class _Config:
    tile_m: int
    tile_n: int
    consumers: int
    slabs: int
    stages: int
    scale_steps: bool
    fast_accum: bool
    band: int
    out_buffers: int
    staged: bool
    consumer_registers: int
    feeder_registers: int


class Ring(NamedTuple):
    a: object
    b: object
    scales: object
    filled: object
    drained: object


@gluon.jit
def _work_count(sizes, CONFIG: gl.constexpr):
    M, N, _, splits = sizes
    return gl.cdiv(M, CONFIG.tile_m) * gl.cdiv(N, CONFIG.tile_n) * splits


@gluon.jit
def _locate(work, sizes, CONFIG: gl.constexpr):
    """A piece of work's first row and column, its split, and its range of K."""
    M, N, K, splits = sizes
    tile_rows, tile_cols = gl.cdiv(M, CONFIG.tile_m), gl.cdiv(N, CONFIG.tile_n)
    split = work // (tile_rows * tile_cols)
    tile = work - split * tile_rows * tile_cols
    tile_row, tile_col = banded_tile(tile, tile_rows, tile_cols, CONFIG.band)
    steps = gl.cdiv(K, STEP)
    first_k, last_k = split * steps // splits * STEP, (split + 1) * steps // splits * STEP
    return tile_row * CONFIG.tile_m, tile_col * CONFIG.tile_n, split, first_k, last_k


@gluon.jit
def _advance(stage, phase, CONFIG: gl.constexpr):
    wraps = stage == CONFIG.stages - 1
    return gl.where(wraps, 0, stage + 1), gl.where(wraps, phase ^ 1, phase)


@gluon.jit
def _feed_operands(a, b, ring, sizes, CONFIG: gl.constexpr):
    stage, phase = 0, 1  # the ring starts drained
    for work in range(gl.program_id(0), _work_count(sizes, CONFIG), gl.num_programs(0)):
        row, col, _, first_k, last_k = _locate(work, sizes, CONFIG)
        for k in range(first_k, last_k, STEP):
            filled = ring.filled.index(stage)
            mbarrier.wait(ring.drained.index(stage), phase)
            mbarrier.expect(filled, (CONFIG.tile_m + CONFIG.tile_n) * STEP)
            tma_load(b, [col, k], filled, ring.b.index(stage))
            for who in gl.static_range(gl.constexpr(CONFIG.consumers)):
                buffer = ring.a.index(stage * CONFIG.consumers + who)
                tma_load(a, [row + who * CONFIG.slabs * SLAB, k], filled, buffer)
            stage, phase = _advance(stage, phase, CONFIG)


@gluon.jit
def _scale_slot(ring, stage, slot, CONFIG: gl.constexpr):
    """A stage has one slot of scales for each slab of `a`, then one that repeats that of `b`."""
    return ring.scales.index(stage * (CONFIG.tile_m // SLAB + 1) + slot)


@gluon.jit
def _feed_scales(a_scales, b_scales, ring, sizes, CONFIG: gl.constexpr):
    if CONFIG.scale_steps:
        SLABS: gl.constexpr = CONFIG.tile_m // SLAB
        lanes = gl.arange(0, SLAB, gl.BlockedLayout([1], [32], [SCALE_WARPS], [0]))
        stage, phase = 0, 1
        for work in range(gl.program_id(0), _work_count(sizes, CONFIG), gl.num_programs(0)):
            row, col, _, first_k, last_k = _locate(work, sizes, CONFIG)
            a_rows = ()
            for slab in gl.static_range(SLABS):
                a_rows += (scale_pointers(a_scales, row + slab * SLAB + lanes, sizes[0]),)
            b_rows = scale_pointers(b_scales, col + lanes, sizes[1])
            for k in range(first_k, last_k, STEP):
                a_offset, b_offset = scale_offset(a_scales, k), scale_offset(b_scales, k)
                mbarrier.wait(ring.drained.index(stage), phase)
                for slab in gl.static_range(SLABS):
                    async_load(_scale_slot(ring, stage, slab, CONFIG), a_rows[slab] + a_offset)
                async_load(_scale_slot(ring, stage, SLABS, CONFIG), b_rows + b_offset)
                async_copy.mbarrier_arrive(ring.filled.index(stage), increment_count=False)
                stage, phase = _advance(stage, phase, CONFIG)


@gluon.jit
def _start_slab(ring, stage, total, scratch, WHO: gl.constexpr, slab: gl.constexpr, CONFIG: gl.constexpr):
    a = ring.a.index(stage * CONFIG.consumers + WHO).slice(slab * SLAB, SLAB)
    b = ring.b.index(stage).permute((1, 0))
    if CONFIG.fast_accum:
        pending = warpgroup_mma(a, b, total, is_async=True)
    else:
        pending = warpgroup_mma(a, b, scratch, use_acc=False, is_async=True)
    return pending


@gluon.jit
def _promote(total, partial, scale):
    """Volatile, so that it ends before the next product starts and one scratch serves both."""
    return gl.inline_asm_elementwise(
        "fma.rn.f32 $0, $1, $2, $3;",
        "=f,f,f,f",
        [partial, scale, total],
        dtype=gl.float32,
        is_pure=False,
        pack=1,
    )


@gluon.jit
def _accumulate_step(totals, partial, ring, stage, WHO: gl.constexpr, CONFIG: gl.constexpr):
    BY_ROW: gl.constexpr = gl.SliceLayout(1, totals[0].type.layout)
    SLABS: gl.constexpr = CONFIG.slabs
    # All read before the first product: temporaries in between make the 256-row tile spill.
    if CONFIG.scale_steps:
        b_scale = _scale_slot(ring, stage, CONFIG.tile_m // SLAB, CONFIG).load(BY_ROW)
        scales = ()
        for slab in gl.static_range(SLABS):
            scales += (_scale_slot(ring, stage, WHO * SLABS + slab, CONFIG).load(BY_ROW) * b_scale,)
    updated = ()
    for slab in gl.static_range(SLABS):
        pending = _start_slab(ring, stage, totals[slab], partial, WHO, slab, CONFIG)
        scale = scales[slab][:, None] if CONFIG.scale_steps else 1.0
        partial = warpgroup_mma_wait(0, deps=(pending,))
        if slab == CONFIG.slabs - 1:
            # One thread arrives for the group, so all its warps must have read the stage.
            barrier()
            mbarrier.arrive(ring.drained.index(stage))
        updated += (partial if CONFIG.fast_accum else _promote(totals[slab], partial, scale),)
    return updated, partial


@gluon.jit
def _consume(
    a_scales, b_scales, bias, out, staging, ring, sizes, WHO: gl.constexpr, CONFIG: gl.constexpr
):
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, CONFIG.tile_n, 32])
    BY_ROW: gl.constexpr = gl.SliceLayout(1, MMA)
    BY_COL: gl.constexpr = gl.SliceLayout(0, MMA)
    BY_THREAD: gl.constexpr = gl.BlockedLayout([1], [32], [4], [0])
    M, N = sizes[0], sizes[1]
    stage, phase = 0, 0
    for work in range(gl.program_id(0), _work_count(sizes, CONFIG), gl.num_programs(0)):
        row, col, split, first_k, last_k = _locate(work, sizes, CONFIG)
        row += WHO * CONFIG.slabs * SLAB

        # Fetched now to hide their latency, one to a thread to spare registers.
        thread_cols = col + gl.arange(0, CONFIG.tile_n, BY_THREAD)
        if bias is not None:
            bias_values = load_bias(bias, thread_cols, N)
        if not CONFIG.scale_steps:
            col_scale = gl.load(scale_pointers(b_scales, thread_cols, N))
            row_scales = ()
            for slab in gl.static_range(gl.constexpr(CONFIG.slabs)):
                slab_rows = row + slab * SLAB + gl.arange(0, SLAB, BY_ROW)
                row_scales += (gl.load(scale_pointers(a_scales, slab_rows, M)),)

        scratch = gl.full((SLAB, CONFIG.tile_n), 0.0, gl.float32, MMA)
        totals = ()
        for _slab in gl.static_range(gl.constexpr(CONFIG.slabs)):
            totals += (gl.full((SLAB, CONFIG.tile_n), 0.0, gl.float32, MMA),)
        for _k in range(first_k, last_k, STEP):
            mbarrier.wait(ring.filled.index(stage), phase)
            totals, scratch = _accumulate_step(totals, scratch, ring, stage, WHO, CONFIG)
            stage, phase = _advance(stage, phase, CONFIG)

        if not CONFIG.scale_steps:
            col_scales = gl.convert_layout(col_scale, BY_COL)[None, :]
        if bias is not None:
            biases = gl.convert_layout(bias_values, BY_COL)[None, :]
        for slab in gl.static_range(gl.constexpr(CONFIG.slabs)):
            result = totals[slab]
            if not CONFIG.scale_steps:
                result *= row_scales[slab][:, None] * col_scales
            if bias is not None:
                result += biases
            if not CONFIG.staged:
                rows = row + slab * SLAB + gl.arange(0, SLAB, BY_ROW)
                cols = col + gl.arange(0, CONFIG.tile_n, BY_COL)
                part_ptr = out.ptr + offset(split * M, out.row_stride)
                part = Matrix(part_ptr, out.row_stride, out.col_stride)
                store_tile(part, result, rows[:, None], cols[None, :], M, N)
            else:
                buffer = staging.index(WHO * CONFIG.out_buffers + slab % CONFIG.out_buffers)
                rounded = result.to(out.dtype)
                tma.store_wait(CONFIG.out_buffers - 1)
                barrier()
                buffer.store(rounded)
                fence_async_shared()
                barrier()
                tma_store(out, [row + slab * SLAB, col], buffer)
    if CONFIG.staged:
        tma.store_wait(0)


@gluon.jit(do_not_specialize=["M", "splits"])
def _persistent_product(
    a, b, a_scales, b_scales, bias, out, M, N, K, splits, CONFIG: gl.constexpr
):
    STAGES: gl.constexpr = CONFIG.stages
    a_tiles = gl.allocate_shared_memory(
        a.dtype, [STAGES * CONFIG.consumers, CONFIG.slabs * SLAB, STEP], a.layout
    )
    b_tiles = gl.allocate_shared_memory(b.dtype, [STAGES, CONFIG.tile_n, STEP], b.layout)
    staging = ()
    if CONFIG.staged:
        staging = gl.allocate_shared_memory(
            out.dtype, [CONFIG.consumers * CONFIG.out_buffers, SLAB, CONFIG.tile_n], out.layout
        )
    scales = ()
    if CONFIG.scale_steps:
        scales = gl.allocate_shared_memory(
            gl.float32,
            [STAGES * (CONFIG.tile_m // SLAB + 1), SLAB],
            gl.SwizzledSharedLayout(1, 1, 1, [0]),
        )
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    drained = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(filled.index(stage), 1 + 32 * SCALE_WARPS if CONFIG.scale_steps else 1)
        mbarrier.init(drained.index(stage), CONFIG.consumers)
    fence_async_shared()
    ring = Ring(a_tiles, b_tiles, scales, filled, drained)
    sizes = (M, N, K, splits)
    wait_for_inputs(True)

    # Written in place, because assigning a tuple turns its constants into run-time values.
    WORKERS: gl.constexpr = 1 + CONFIG.consumers
    gl.warp_specialize(
        [
            (_consume, (a_scales, b_scales, bias, out, staging, ring, sizes, 0, CONFIG)),
            (_feed_operands, (a, b, ring, sizes, CONFIG)),
            (_feed_scales, (a_scales, b_scales, ring, sizes, CONFIG)),
            (_consume, (a_scales, b_scales, bias, out, staging, ring, sizes, 1, CONFIG)),
            (_consume, (a_scales, b_scales, bias, out, staging, ring, sizes, 2, CONFIG)),
        ][: 1 + WORKERS],
        [1, SCALE_WARPS, 4, 4][:WORKERS],
        [CONFIG.feeder_registers, CONFIG.feeder_registers, CONFIG.consumer_registers, CONFIG.consumer_registers][:WORKERS],
    )


def _descriptor(tensor: Tensor, rows: int, cols: int) -> TensorDescriptor:
    layout = gl.NVMMASharedLayout(128, 8 * tensor.element_size(), rank=2)
    return TensorDescriptor.from_tensor(tensor, [rows, cols], layout)


def _suits_tma_store(out: Tensor) -> bool:
    row_stride, col_stride = out.stride()
    aligned = (out.data_ptr() | 2 * row_stride) % 16 == 0 and row_stride >= out.shape[1]
    return out.dtype != torch.float32 and col_stride == 1 and aligned


def persistent_product(
    a: Operand, b: Operand, bias: Tensor | None, out: Tensor, plan: Plan, fast_accum: bool
) -> None:
    """`out` has the parts of a split product one below the other."""
    assert plan.tile is not None
    (m, k), n, tile = a.data.shape, b.data.shape[0], plan.tile
    consumers = tile.warps // 4
    slabs = tile.m // 64 // consumers
    scale_steps = plan.scaling == "step"
    config = _Config(
        tile.m, tile.n, consumers, slabs, tile.stages, scale_steps,
        fast_accum and not scale_steps, BAND, min(OUT_BUFFERS, slabs), _suits_tma_store(out),
        *((160, 32) if consumers == 3 else (232, 40)),
    )
    staged = config.staged
    work = ceil_div(m, tile.m) * ceil_div(n, tile.n) * plan.splits
    _persistent_product[(min(work, architecture_of(out.device).processors),)](
        _descriptor(a.data, slabs * 64, hopper.STEP),
        _descriptor(b.data, tile.n, hopper.STEP),
        scales_argument(a),
        scales_argument(b),
        vector_argument(bias),
        _descriptor(out, 64, tile.n) if staged else matrix_argument(out),
        m,
        n,
        k,
        plan.splits,
        CONFIG=config,
        num_warps=4,
        maxnreg={1: 128, 2: 168, 3: 128}[consumers],
        launch_pdl=True,
        enable_fp_fusion=True,
    )
