"""The product for larger M: one program on each SM walks over tiles, with specialised warps.

`pipeline` has the main loop. This file deals out the roles, and scales and stores each tile.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from fp8kit.backends.arguments import Operand
from fp8kit.backends.hopper.gluon_names import barrier, tma_store
from fp8kit.backends.hopper.pipeline import (
    SCALE_WARPS,
    SLAB,
    Config,
    Ring,
    allocate_ring,
    consume_tile,
    feed_operands,
    feed_scales,
    locate_work,
    pass_turn,
    wait_for_turn,
    work_count,
)
from fp8kit.backends.portable.dependent_launch import wait_for_inputs
from fp8kit.backends.portable.operands import (
    load_bias,
    matrix_argument,
    scale_pointers,
    scales_argument,
    store_tile,
    vector_argument,
)
from fp8kit.backends.portable.split_sums import part_of
from fp8kit.blocks import ceil_div
from fp8kit.devices import architecture_of
from fp8kit.plans import hopper
from fp8kit.plans.plan import Plan

# An SM has 512 registers for each thread of a warp group. For each number of consumers: what all
# groups start with, then what a consumer and a feeder hold after they trade.
_REGISTERS = {1: (128, 216, 40), 2: (168, 232, 40), 3: (128, 160, 32)}


@gluon.jit
def _store_by_tma(out, buffer, result, row, col):
    rounded = result.to(out.dtype)
    tma.store_wait(0)  # only now, so that the last tile's store ran under this tile's products
    barrier()
    buffer.store(rounded)
    fence_async_shared()
    barrier()
    tma_store(out, [row, col], buffer)


@gluon.jit
def _store_by_threads(out, result, row, col, M, N):
    if out.ptr.dtype.element_ty != gl.float32:
        # As they come from the tensor cores, a warp's 16-bit results are scattered over 8 rows.
        ALONG_ROWS: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0])
        result = gl.convert_layout(result.to(out.ptr.dtype.element_ty), ALONG_ROWS)
    rows = row + gl.arange(0, SLAB, gl.SliceLayout(1, result.type.layout))
    cols = col + gl.arange(0, result.shape[1], gl.SliceLayout(0, result.type.layout))
    store_tile(out, result, rows[:, None], cols[None, :], M, N)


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
    if WHO == CONFIG.consumers - 1:
        pass_turn(WHO, CONFIG)
    for work in range(gl.program_id(0), work_count(sizes, CONFIG), gl.num_programs(0)):
        row, col, split, first_k, last_k = locate_work(work, sizes, CONFIG)
        row += WHO * SLAB
        # Fetched before the products to hide their latency, one to a thread to spare registers.
        thread_cols = col + gl.arange(0, CONFIG.tile_n, BY_THREAD)
        if not CONFIG.scale_steps:
            row_scales = gl.load(scale_pointers(a_scales, row + gl.arange(0, SLAB, BY_ROW), M))
            col_scales = gl.load(scale_pointers(b_scales, thread_cols, N))
        if bias is not None:
            biases = load_bias(bias, thread_cols, N)

        result, stage, phase = consume_tile(ring, stage, phase, last_k - first_k, MMA, WHO, CONFIG)

        if not CONFIG.scale_steps:
            result *= row_scales[:, None] * gl.convert_layout(col_scales, BY_COL)[None, :]
        if bias is not None:
            result += gl.convert_layout(biases, BY_COL)[None, :]
        if len(staging):
            _store_by_tma(out, staging[0].index(WHO), result, row, col)
        else:
            _store_by_threads(part_of(out, split, M), result, row, col, M, N)
    if WHO == 0:
        wait_for_turn(WHO, CONFIG)  # takes the last turn, so that no barrier is left half met
    if len(staging):
        tma.store_wait(0)


@gluon.jit(do_not_specialize=["M", "splits"])
def _persistent_product(
    a,
    b,
    a_scales,
    b_scales,
    bias,
    out,
    M,
    N,
    K,
    splits,
    TMA_STORE: gl.constexpr,
    CONSUMER_REGISTERS: gl.constexpr,
    FEEDER_REGISTERS: gl.constexpr,
    CONFIG: gl.constexpr,
):
    a_tiles, b_tiles, scales, filled, drained = allocate_ring(a, b, CONFIG)
    ring = Ring(a_tiles, b_tiles, scales, filled, drained)
    staging = ()
    if TMA_STORE:
        staging = (
            gl.allocate_shared_memory(
                out.dtype, [CONFIG.consumers, SLAB, CONFIG.tile_n], out.layout
            ),
        )
    sizes = (M, N, K, splits)
    wait_for_inputs(True)

    # Written in place, because assigning a tuple turns its constants into run-time values.
    WORKERS: gl.constexpr = 1 + CONFIG.consumers
    gl.warp_specialize(
        [
            (_consume, (a_scales, b_scales, bias, out, staging, ring, sizes, 0, CONFIG)),
            (feed_operands, (a, b, ring, sizes, CONFIG)),
            (feed_scales, (a_scales, b_scales, ring, sizes, CONFIG)),
            (_consume, (a_scales, b_scales, bias, out, staging, ring, sizes, 1, CONFIG)),
            (_consume, (a_scales, b_scales, bias, out, staging, ring, sizes, 2, CONFIG)),
        ][: 1 + WORKERS],
        [1, SCALE_WARPS, 4, 4][:WORKERS],
        [FEEDER_REGISTERS, FEEDER_REGISTERS, CONSUMER_REGISTERS, CONSUMER_REGISTERS][:WORKERS],
    )


def persistent_product(
    a: Operand, b: Operand, bias: Tensor | None, out: Tensor, plan: Plan, fast_accum: bool
) -> None:
    """`out` has the parts of a split product one below the other."""
    assert plan.tile is not None
    (m, k), n, tile = a.data.shape, b.data.shape[0], plan.tile
    consumers, scale_steps = tile.m // hopper.SLAB, plan.scaling == "step"
    config = Config(consumers, tile.n, tile.stages, scale_steps, fast_accum and not scale_steps)
    entry_registers, consumer_registers, feeder_registers = _REGISTERS[consumers]
    by_tma = _suits_tma_store(out)
    work = ceil_div(m, tile.m) * ceil_div(n, tile.n) * plan.splits
    _persistent_product[(min(work, architecture_of(out.device).processors),)](
        _descriptor(a.data, hopper.SLAB, hopper.STEP),
        _descriptor(b.data, tile.n, hopper.STEP),
        scales_argument(a),
        scales_argument(b),
        vector_argument(bias),
        _descriptor(out, hopper.SLAB, tile.n) if by_tma else matrix_argument(out),
        m,
        n,
        k,
        plan.splits,
        TMA_STORE=by_tma,
        CONSUMER_REGISTERS=consumer_registers,
        FEEDER_REGISTERS=feeder_registers,
        CONFIG=config,
        num_warps=4,
        maxnreg=entry_registers,
        launch_pdl=True,
        enable_fp_fusion=True,
    )


def _descriptor(tensor: Tensor, rows: int, cols: int) -> TensorDescriptor:
    layout = gl.NVMMASharedLayout(128, 8 * tensor.element_size(), rank=2)
    return TensorDescriptor.from_tensor(tensor, [rows, cols], layout)


def _suits_tma_store(out: Tensor) -> bool:
    """16-bit results with aligned rows. A float32 tile would not fit beside the ring."""
    (row_stride, col_stride), cols = out.stride(), out.shape[1]
    # TMA writes whole runs of 16 bytes, also past the end of a row.
    aligned = (out.data_ptr() | 2 * row_stride | 2 * cols) % 16 == 0
    return out.dtype != torch.float32 and col_stride == 1 and row_stride >= cols and aligned
