"""The product for larger M and for groups: one program on each SM walks over tiles.

Its warps are specialised, and this file deals out their roles. `schedule` has the order of tiles,
`pipeline` the main loop, and `epilogue` what follows it.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from fp8kit.backends.arguments import Groups, Operand
from fp8kit.backends.epilogues import Epilogue
from fp8kit.backends.hopper.epilogue import finish_sums, load_inputs, store_by_tma, store_directly
from fp8kit.backends.hopper.pipeline import (
    SCALE_WARPS,
    Config,
    Ring,
    allocate_ring,
    consume_tile,
    feed_operands,
    feed_scales,
    pass_turn,
    skip_tile,
    wait_for_turn,
)
from fp8kit.backends.hopper.schedule import SLAB, locate_work, work_count
from fp8kit.backends.portable.gemms.grouped import group_strides
from fp8kit.backends.portable.parts.dependent_launch import wait_for_inputs
from fp8kit.backends.portable.parts.epilogue import epilogue_arguments
from fp8kit.backends.portable.parts.group_table import entry_count, table_of_groups, table_of_tiles
from fp8kit.backends.portable.parts.operands import (
    matrix_argument,
    scales_argument,
    vector_argument,
)
from fp8kit.blocks import ceil_div
from fp8kit.devices import architecture_of
from fp8kit.plans import hopper_tiles
from fp8kit.plans.hopper import scales_each_column
from fp8kit.plans.plan import Plan
from fp8kit.runtime import launcher

# An SM has 512 registers for each thread of a warp group. For each number of consumers: what all
# groups start with, then what a consumer and a feeder hold after they trade.
_REGISTERS = {1: (128, 216, 40), 2: (168, 232, 40), 3: (128, 160, 32)}


class _GroupLayout(NamedTuple):
    """Flat, because Triton 3.6 loses constants in nested tuples. The rest are as `GroupStrides`."""

    table_ptr: Tensor
    out_ptr: Tensor
    b_rows: int  # from one group's matrix to the next
    a_scales: int
    b_scales: int
    bias: int


@gluon.jit
def _consume(
    a_scales,
    b_scales,
    bias,
    out,
    staging,
    ring,
    sizes,
    groups,
    numbers,
    WHO: gl.constexpr,
    CONFIG: gl.constexpr,
):
    stage, phase = 0, 0
    if WHO == CONFIG.consumers - 1:
        pass_turn(WHO, CONFIG)
    for index in range(gl.program_id(0), work_count(sizes, groups, CONFIG), gl.num_programs(0)):
        work = locate_work(index, sizes, groups, CONFIG)
        row, depth = work.row + WHO * SLAB, work.last_k - work.first_k
        if CONFIG.grouped != "" and WHO > 0 and row >= work.end_row:
            stage, phase = skip_tile(ring, stage, phase, depth, WHO, CONFIG)
        else:
            # Fetched before the products, to hide their latency.
            inputs = ()
            for i in gl.static_range(len(ring.b)):
                inputs += (
                    load_inputs(
                        a_scales, b_scales, bias, row, work.cols[i], work, sizes[1], groups,
                        ring.b[i].shape[1], CONFIG,
                    ),
                )  # fmt: skip
            sums, stage, phase = consume_tile(ring, stage, phase, depth, WHO, CONFIG)
            results = ()
            for i in gl.static_range(len(sums)):
                results += (finish_sums(sums[i], inputs[i], numbers, CONFIG),)
            if len(staging):
                store_by_tma(out, staging, results, row, work, sizes, groups, WHO, CONFIG)
            else:
                for i in gl.static_range(len(sums)):
                    store_directly(out[0], results[i], row, work.cols[i], work, sizes, CONFIG)
    if WHO == 0:
        wait_for_turn(WHO, CONFIG)  # takes the last turn, so that no barrier is left half met
    if len(staging):
        tma.store_wait(0)


@gluon.jit(do_not_specialize=["M", "parts"])
def _persistent_gemm(
    a,
    b_wide,
    b_narrow,
    a_scales,
    b_scales,
    bias,
    out_wide,
    out_narrow,
    groups,
    numbers,
    M,
    N,
    K,
    parts,
    TMA_STORE: gl.constexpr,
    CONSUMER_REGISTERS: gl.constexpr,
    FEEDER_REGISTERS: gl.constexpr,
    CONFIG: gl.constexpr,
):
    b = (b_wide, b_narrow) if CONFIG.narrow else (b_wide,)
    out = (out_wide, out_narrow) if CONFIG.narrow and TMA_STORE else (out_wide,)
    a_tiles, b_tiles, a_steps, b_steps, filled, drained = allocate_ring(a, b, CONFIG)
    ring = Ring(a_tiles, b_tiles, a_steps, b_steps, filled, drained)
    staging = ()
    if TMA_STORE:
        for i in gl.static_range(len(out)):
            staging += (
                gl.allocate_shared_memory(
                    out[i].dtype, [CONFIG.consumers, SLAB, out[i].block_shape[1]], out[i].layout
                ),
            )
    sizes = (M, N, K, parts)
    wait_for_inputs(True)

    # Written in place, because assigning a tuple turns its constants into run-time values.
    WORKERS: gl.constexpr = 1 + CONFIG.consumers
    gl.warp_specialize(
        [
            (
                _consume,
                (a_scales, b_scales, bias, out, staging, ring, sizes, groups, numbers, 0, CONFIG),
            ),
            (feed_operands, (a, b, ring, sizes, groups, CONFIG)),
            (feed_scales, (a_scales, b_scales, ring, sizes, groups, CONFIG)),
            (
                _consume,
                (a_scales, b_scales, bias, out, staging, ring, sizes, groups, numbers, 1, CONFIG),
            ),
            (
                _consume,
                (a_scales, b_scales, bias, out, staging, ring, sizes, groups, numbers, 2, CONFIG),
            ),
        ][: 1 + WORKERS],
        [1, SCALE_WARPS, 4, 4][:WORKERS],
        [FEEDER_REGISTERS, FEEDER_REGISTERS, CONSUMER_REGISTERS, CONSUMER_REGISTERS][:WORKERS],
    )


def persistent_gemm(
    a: Operand, b: Operand, bias: Tensor | None, out: Tensor, plan: Plan, fast_accum: bool
) -> None:
    """`out` has the parts of a split product one below the other."""
    assert plan.tile is not None
    tile_rows = ceil_div(a.data.shape[0], plan.tile.m) * plan.splits
    _launch(a, b, b.data, bias, out, plan, fast_accum, plan.splits, tile_rows)


def encoding_gemm(
    a: Operand, b: Operand, bias: Tensor | None, epilogue: Epilogue, out: Tensor, plan: Plan
) -> None:
    assert plan.tile is not None
    tile_rows, codes = ceil_div(a.data.shape[0], plan.tile.m), out.view(torch.uint8)
    _launch(a, b, b.data, bias, codes, plan, False, 1, tile_rows, epilogue=epilogue)


def grouped_gemm(
    a: Operand,
    b: Operand,
    groups: Groups,
    bias: Tensor | None,
    out: Tensor,
    plan: Plan,
    fast_accum: bool,
) -> None:
    """TMA sees the groups' matrices as one, in which they lie below one another."""
    assert plan.tile is not None
    count, (m, n), k = groups.offsets.shape[0], out.shape[-2:], a.data.shape[1]
    if out.ndim == 3:
        axis, table, b_rows, b_matrix = "k", table_of_groups(groups), 0, b.data
        tile_rows = ceil_div(m, plan.tile.m) * count
    else:
        axis, table = "m", table_of_tiles(groups, plan.tile.m, out)
        tile_rows, b_rows = entry_count(table), b.data.stride(0) // b.data.stride(1)
        b_matrix = b.data.as_strided(((count - 1) * b_rows + n, k), b.data.stride()[1:])
    out = out.view(-1, n)
    layout = _GroupLayout(table, out, b_rows, *group_strides(a, b, bias)[1:])
    _launch(a, b, b_matrix, bias, out, plan, fast_accum, count, tile_rows, axis, layout)


def _launch(
    a: Operand,
    b: Operand,
    b_matrix: Tensor,
    bias: Tensor | None,
    out: Tensor,
    plan: Plan,
    fast_accum: bool,
    parts: int,
    tile_rows: int,
    grouped: str = "",
    groups: _GroupLayout | None = None,
    epilogue: Epilogue | None = None,
) -> None:
    assert plan.tile is not None
    (m, k), n, tile = a.data.shape, b.data.shape[-2], plan.tile
    consumers, scale_steps = tile.m // hopper_tiles.SLAB, plan.scale_stage == "step"
    column_scales = scale_steps and scales_each_column(b.block_rows)
    fast_accum = fast_accum and not scale_steps
    architecture = architecture_of(out.device)
    numbers, ending = epilogue_arguments(epilogue, architecture) if epilogue else (None, None)
    wide = 1 << (tile.n.bit_length() - 1)
    narrow = tile.n - wide
    assert not (narrow and scale_steps)
    config = Config(
        consumers,
        wide,
        narrow,
        tile.stages,
        scale_steps,
        column_scales,
        fast_accum,
        grouped,
        ending,
    )
    entry_registers, consumer_registers, feeder_registers = _REGISTERS[consumers]
    if tile.n > 160:  # its sums leave a consumer too few, and it has no scales to feed
        consumer_registers, feeder_registers = 240, 24
    by_tma = _suits_tma_store(out)
    work = tile_rows * ceil_div(n, tile.n)
    launcher(_persistent_gemm, min(work, architecture.processors))(
        _descriptor(a.data, hopper_tiles.SLAB, hopper_tiles.STEP),
        _descriptor(b_matrix, wide, hopper_tiles.STEP),
        _descriptor(b_matrix, narrow, hopper_tiles.STEP) if narrow else None,
        scales_argument(a),
        scales_argument(b),
        vector_argument(bias),
        _descriptor(out, hopper_tiles.SLAB, wide) if by_tma else matrix_argument(out),
        _descriptor(out, hopper_tiles.SLAB, narrow) if by_tma and narrow else None,
        groups,
        numbers,
        m,
        n,
        k,
        parts,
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
    size = tensor.element_size()
    swizzle_bytes = min(128, cols * size) if cols * size >= 32 else 0
    layout = gl.NVMMASharedLayout(swizzle_bytes, 8 * size, rank=2)
    return TensorDescriptor.from_tensor(tensor, [rows, cols], layout)


def _suits_tma_store(out: Tensor) -> bool:
    """Narrow results with aligned rows. A float32 tile would not fit beside the ring."""
    (row_stride, col_stride), cols = out.stride(), out.shape[1]
    size = out.element_size()
    # TMA writes whole runs of 16 bytes, also past the end of a row.
    aligned = (out.data_ptr() | size * row_stride | size * cols) % 16 == 0
    return out.dtype != torch.float32 and col_stride == 1 and row_stride >= cols and aligned
