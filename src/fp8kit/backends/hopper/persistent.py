"""The product for larger M and for groups: one program on each SM walks over tiles.

Its warps are specialised, and this file deals out their roles. `schedule` has the order of tiles,
`feeders`, `ring` and `pipeline` the main loop, and `epilogue` what follows it.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from fp8kit.backends.arguments import Operand
from fp8kit.backends.epilogues import Epilogue
from fp8kit.backends.hopper.descriptors import descriptor
from fp8kit.backends.hopper.epilogue import (
    activate_strips,
    finish_sums,
    load_inputs,
    store_by_tma,
    store_directly,
)
from fp8kit.backends.hopper.feeders import (
    feed_gathered,
    feed_operands,
    feed_scales,
)
from fp8kit.backends.hopper.pipeline import consume_tile, pass_turn, wait_for_turn
from fp8kit.backends.hopper.ring import GATHER_WARPS, SCALE_WARPS, Config, Ring, allocate_ring
from fp8kit.backends.hopper.schedule import (
    SLAB,
    locate_work,
    next_work,
    slab_row,
    start_schedule,
    work_count,
)
from fp8kit.backends.portable.gemms import gated
from fp8kit.backends.portable.parts.dependent_launch import start_successor, wait_without_successor
from fp8kit.backends.portable.parts.epilogue import Ending, epilogue_arguments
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
from fp8kit.plans.tiles import needs_more_registers
from fp8kit.runtime import launcher


class Options(NamedTuple):
    """The last fields of `Config`."""

    fast_accum: bool = False
    grouped: str = ""
    ending: Ending | None = None
    gathers: bool = False
    gate: gated.Ending | None = None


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
    lane, held = start_schedule()
    if WHO == CONFIG.consumers - 1:
        pass_turn(WHO, CONFIG)
    count = work_count(sizes, groups, CONFIG)
    for index in range(gl.program_id(0), count, gl.num_programs(0)):
        if CONFIG.looks_ahead:
            work, lane, held = next_work(index, lane, held, sizes, groups, CONFIG)
        else:
            work = locate_work(index, sizes, groups, CONFIG)
        # A consumer whose rows lie past the end multiplies too. Otherwise its tile would run ahead
        # of those that read the same weights, which would then come from memory twice.
        row, depth = slab_row(work, WHO, CONFIG), work.last_k - work.first_k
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
        if CONFIG.gate is not None:
            results = (activate_strips(results, numbers, row, work, CONFIG),)
        if len(staging):
            store_by_tma(out, staging, results, row, work, sizes, groups, WHO, CONFIG)
        else:
            for i in gl.static_range(len(sums)):
                store_directly(out[0], results[i], row, work.cols[i], work, sizes, CONFIG)
    # Any sooner, and the next kernel's programs crowd onto the few SMs that are idle.
    start_successor(True)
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
    numbers,  # of CONFIG's ending, or the target of its gate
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
    out = (out_wide, out_narrow) if out_narrow is not None else (out_wide,)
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
    wait_without_successor(True)

    # Written in place, because assigning or joining tuples turns constants into run-time values.
    CONSUMERS: gl.constexpr = CONFIG.consumers
    if CONFIG.gathers:
        gl.warp_specialize(
            [
                (
                    _consume,
                    (
                        a_scales,
                        b_scales,
                        bias,
                        out,
                        staging,
                        ring,
                        sizes,
                        groups,
                        numbers,
                        0,
                        CONFIG,
                    ),
                ),
                (feed_gathered, (a, b, a_scales, b_scales, ring, sizes, groups, CONFIG)),
                (
                    _consume,
                    (
                        a_scales,
                        b_scales,
                        bias,
                        out,
                        staging,
                        ring,
                        sizes,
                        groups,
                        numbers,
                        1,
                        CONFIG,
                    ),
                ),
            ][: 1 + CONSUMERS],
            [GATHER_WARPS, 4][:CONSUMERS],
            [FEEDER_REGISTERS, CONSUMER_REGISTERS][:CONSUMERS],
        )
    else:
        gl.warp_specialize(
            [
                (
                    _consume,
                    (
                        a_scales,
                        b_scales,
                        bias,
                        out,
                        staging,
                        ring,
                        sizes,
                        groups,
                        numbers,
                        0,
                        CONFIG,
                    ),
                ),
                (feed_operands, (a, b, ring, sizes, groups, CONFIG)),
                (feed_scales, (a_scales, b_scales, ring, sizes, groups, CONFIG)),
                (
                    _consume,
                    (
                        a_scales,
                        b_scales,
                        bias,
                        out,
                        staging,
                        ring,
                        sizes,
                        groups,
                        numbers,
                        1,
                        CONFIG,
                    ),
                ),
                (
                    _consume,
                    (
                        a_scales,
                        b_scales,
                        bias,
                        out,
                        staging,
                        ring,
                        sizes,
                        groups,
                        numbers,
                        2,
                        CONFIG,
                    ),
                ),
            ][: 2 + CONSUMERS],
            [1, SCALE_WARPS, 4, 4][: 1 + CONSUMERS],
            [FEEDER_REGISTERS, FEEDER_REGISTERS, CONSUMER_REGISTERS, CONSUMER_REGISTERS][
                : 1 + CONSUMERS
            ],
        )


def persistent_gemm(
    a: Operand, b: Operand, bias: Tensor | None, out: Tensor, plan: Plan, fast_accum: bool
) -> None:
    """`out` has the parts of a split product one below the other."""
    assert plan.tile is not None
    tile_rows = ceil_div(a.data.shape[0], plan.tile.m) * plan.splits
    launch(a, b, bias, out, plan, plan.splits, tile_rows, Options(fast_accum))


def encoding_gemm(
    a: Operand, b: Operand, bias: Tensor | None, epilogue: Epilogue, out: Tensor, plan: Plan
) -> None:
    assert plan.tile is not None
    tile_rows, codes = ceil_div(a.data.shape[0], plan.tile.m), out.view(torch.uint8)
    numbers, ending = epilogue_arguments(epilogue, out.device)
    launch(a, b, bias, codes, plan, 1, tile_rows, Options(ending=ending), numbers=numbers)


def launch(
    a: Operand,
    b: Operand,
    bias: Tensor | None,
    out: Tensor,
    plan: Plan,
    parts: int,
    tile_rows: int,
    options: Options,
    groups: Any = None,
    numbers: Any = None,
) -> None:
    assert plan.tile is not None
    (m, k), n, tile = a.data.shape, b.data.shape[-2], plan.tile
    consumers, scale_steps = tile.m // hopper_tiles.SLAB, plan.scale_stage == "step"
    column_scales = scale_steps and scales_each_column(b.block_rows)
    wide = tile.n // 2 if options.gate else 1 << (tile.n.bit_length() - 1)
    narrow = tile.n - wide
    options = options._replace(fast_accum=options.fast_accum and not scale_steps)
    config = Config(consumers, wide, narrow, tile.stages, scale_steps, column_scales, *options)
    entry_registers, consumer_registers, feeder_registers = _registers(config)
    by_tma, b_matrix = _suits_tma_store(out), _as_one_matrix(b.data)
    work = tile_rows * ceil_div(n, tile.n)
    launcher(_persistent_gemm, min(work, architecture_of(out.device).processors))(
        matrix_argument(a.data)
        if options.gathers
        else descriptor(a.data, hopper_tiles.SLAB, hopper_tiles.STEP),
        descriptor(b_matrix, wide, hopper_tiles.STEP),
        descriptor(b_matrix, narrow, hopper_tiles.STEP) if narrow else None,
        scales_argument(a),
        scales_argument(b),
        vector_argument(bias),
        descriptor(out, hopper_tiles.SLAB, wide) if by_tma else matrix_argument(out),
        descriptor(out, hopper_tiles.SLAB, narrow)
        if by_tma and narrow and not options.gate
        else None,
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
        starts_late=groups is None and m * n * k >= hopper_tiles.LONG_PRODUCT,
        enable_fp_fusion=True,
    )


def _registers(config: Config) -> tuple[int, int, int]:
    """What all warps start with, then what a consumer and a feeder hold after they trade. An SM
    has 512 for each thread of a warp group."""
    if config.consumers == 1:
        return (144, 248, 40) if needs_more_registers() else (128, 216, 40)
    if config.consumers == 3:
        return 128, 160, 32
    if config.tile_n > 160 and not (config.gate or config.scale_steps):
        return 168, 240, 24  # its sums leave too few, and it has no scales to feed
    if config.gathers and config.scale_steps and not config.gate and needs_more_registers():
        return 168, 224, 56
    return 168, 232, 40


def _as_one_matrix(codes: Tensor) -> Tensor:
    """TMA sees the groups' matrices as one, in which they lie below one another."""
    if codes.ndim == 2:
        return codes
    (count, n, k), (group_stride, *strides) = codes.shape, codes.stride()
    return codes.as_strided(((count - 1) * (group_stride // strides[0]) + n, k), strides)


def _suits_tma_store(out: Tensor) -> bool:
    """Narrow results with aligned rows. A float32 tile would not fit beside the ring."""
    (row_stride, col_stride), cols = out.stride(), out.shape[1]
    size = out.element_size()
    # TMA writes whole runs of 16 bytes, also past the end of a row.
    aligned = (out.data_ptr() | size * row_stride | size * cols) % 16 == 0
    return out.dtype != torch.float32 and col_stride == 1 and row_stride >= cols and aligned
