"""The tiled product: any shape, strides, blocks and formats, on any GPU.

Without FP8 units it loads codes as 32-bit words, or on sm90 in pairs by TMA, and decodes two with
each operation. At large M that would repeat for every tile, so a plan may first decode one operand
or both into a 16-bit copy. Unaligned operands that are not copied are read a byte at a time.

The vendor's 16-bit GEMM on such a copy was slower on an H100 but for a few shapes: to round once,
it must write float32 and leave the scales to another pass.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from fp8kit.backends.arguments import Operand
from fp8kit.backends.portable.gemms.split_sums import part_of, steps_of_part
from fp8kit.backends.portable.parts.dependent_launch import wait_after, wait_for_inputs
from fp8kit.backends.portable.parts.floats import round_to, to_float32
from fp8kit.backends.portable.parts.matrix_units import (
    LARGE_TILE,
    finished,
    gemm_options,
    sum_limit,
)
from fp8kit.backends.portable.parts.operands import (
    banded_tile,
    from_corner,
    load_slice,
    matrix_argument,
    offset,
    program_by_chiplet,
    room,
    scale_offset,
    scale_pointers,
    scales_argument,
    store_tile,
    vector_argument,
    wide_scales,
)
from fp8kit.backends.portable.parts.reading import DOT_TYPES, Reading, load_tile, prepare_reading
from fp8kit.backends.portable.parts.routes import tokens_of
from fp8kit.backends.portable.parts.tma_reading import (
    TmaReading,
    load_described,
    prepare_descriptor,
)
from fp8kit.blocks import MX_BLOCK, ceil_div
from fp8kit.devices import Architecture, architecture_of
from fp8kit.plans.plan import Plan, ScaleStage
from fp8kit.runtime import launcher

_SMALL_TILE = 64 * 64
_RUN = tl.constexpr(MX_BLOCK[1])


class _Config(NamedTuple):
    a: Reading | TmaReading
    b: Reading | TmaReading
    by_tma: bool
    tile_m: int
    tile_n: int
    tile_k: int
    stages: int
    persistent: bool
    stores_by_tma: bool
    loads_scales_first: bool  # and the bias
    mask_rows: bool
    halved: bool  # the sums are scaled and stored in two halves
    swapped: bool  # the kernel then holds the transpose of the result
    dot_type: Any  # None on FP8 units
    scale_stage: ScaleStage
    promote: bool  # each step's sum is added to the total in float32
    sum_limit: int | None
    waits: bool  # for each step's products, before the next step begins
    chiplets: int
    dependent: bool


class _DescribedPart(NamedTuple):
    parts: Any  # a descriptor of [splits, M, N]
    split: Any


@triton.jit
def _along_m(values, CONFIG: tl.constexpr):
    return values[None, :] if CONFIG.swapped else values[:, None]


@triton.jit
def _along_n(values, CONFIG: tl.constexpr):
    return values[:, None] if CONFIG.swapped else values[None, :]


@triton.jit
def _scales_at(scales, first, count, k, ROWS: tl.constexpr, MAY_SHARE: tl.constexpr, sources=None):
    """The scales of ROWS rows at `k`; a single one if they lie in one block."""
    if scales is None:
        values = tl.full((1,), 1.0, tl.float32)
    elif sources is not None:
        pointers = scales.ptr + offset(sources, scales.row_stride)
        values = tl.load(pointers if k is None else pointers + scale_offset(scales, k))
    elif k is None and scales.block_rows == 1:
        values = load_slice(scales.ptr, scales.row_stride, first, count, ROWS)
    else:
        rows = first + tl.arange(0, 1 if MAY_SHARE and scales.block_rows % ROWS == 0 else ROWS)
        pointers = scale_pointers(scales, rows, count)
        values = tl.load(pointers if k is None else pointers + scale_offset(scales, k))
    return wide_scales(values)


@triton.jit
def _scale_tile(scales, first, count, k, K, ROWS: tl.constexpr, depths, sources=None):
    """As they are stored, for ROWS rows at each of `k + depths`."""
    if sources is None:
        rows = scale_pointers(scales, first + tl.arange(0, ROWS), count)
    else:
        rows = scales.ptr + offset(sources, scales.row_stride)
    depth = scale_offset(scales, k + tl.minimum(depths, K - 1 - k))
    return tl.load(rows[:, None] + depth[None, :])


@triton.jit
def _dequantized(tile, scales, first, count, k, K, sources=None):
    if scales is not None:
        depths = tl.arange(0, tile.shape[1])
        tile *= wide_scales(_scale_tile(scales, first, count, k, K, tile.shape[0], depths, sources))
    return tile


@triton.jit
def _scaled_dot(left, left_scales, right, right_scales, total):
    LEFT: tl.constexpr = "e5m2" if left.dtype == tl.float8e5 else "e4m3"
    RIGHT: tl.constexpr = "e5m2" if right.dtype == tl.float8e5 else "e4m3"
    return tl.dot_scaled(left, left_scales, LEFT, right, right_scales, RIGHT, total)


@triton.jit
def sum_steps(
    a, b, a_scales, b_scales, routes, row, cols, first, last, M, N, K, CONFIG: tl.constexpr
):
    """The sums of a tile that is made of equal strips, which start at `cols`."""
    READ_A: tl.constexpr = CONFIG.a
    READ_B: tl.constexpr = CONFIG.b
    DOT_TYPE: tl.constexpr = CONFIG.dot_type
    TILE_M: tl.constexpr = CONFIG.tile_m
    TILE_N: tl.constexpr = CONFIG.tile_n // len(cols)
    TILE_K: tl.constexpr = CONFIG.tile_k
    MASK_A: tl.constexpr = CONFIG.mask_rows or TILE_M <= 64  # M may fill little of a short tile
    MASK_B: tl.constexpr = CONFIG.mask_rows
    # With a way round the loop, ptxas waits after every matrix instruction in it.
    tl.assume(last > first)
    tokens = None if routes is None else tokens_of(routes, row, M, TILE_M)
    totals = ()
    for _ in tl.static_range(len(cols)):
        totals += (tl.zeros((TILE_N, TILE_M) if CONFIG.swapped else (TILE_M, TILE_N), tl.float32),)
    for step in tl.range(first, last, num_stages=None if CONFIG.persistent else CONFIG.stages):
        k = step * tl.full((), TILE_K, tl.int32)
        if CONFIG.by_tma:
            a_tile = load_described(a, row, k, READ_A, DOT_TYPE)
        else:
            a_tile = load_tile(a, row, M, k, K, READ_A, TILE_M, TILE_K, MASK_A, DOT_TYPE, tokens)
        sums = ()
        for i in tl.static_range(len(cols)):
            left, total = a_tile, totals[i]
            if CONFIG.by_tma:
                right = load_described(b, cols[i], k, READ_B, DOT_TYPE)
            else:
                right = load_tile(b, cols[i], N, k, K, READ_B, TILE_N, TILE_K, MASK_B, DOT_TYPE)
            if CONFIG.scale_stage == "element":
                left = _dequantized(left, a_scales, row, M, k, K, tokens)
                right = _dequantized(right, b_scales, cols[i], N, k, K)
            if CONFIG.swapped:
                left, right = right, left
            right = right.T

            if CONFIG.scale_stage == "instruction":
                runs = tl.arange(0, TILE_K // _RUN) * _RUN
                a_scale = _scale_tile(a_scales, row, M, k, K, TILE_M, runs, tokens)
                b_scale = _scale_tile(b_scales, cols[i], N, k, K, TILE_N, runs)
                if CONFIG.swapped:
                    a_scale, b_scale = b_scale, a_scale
                if CONFIG.promote:
                    total += _scaled_dot(left, a_scale, right, b_scale, None)
                else:
                    total = _scaled_dot(left, a_scale, right, b_scale, total)
            elif CONFIG.scale_stage == "step":
                a_scale = _along_m(_scales_at(a_scales, row, M, k, TILE_M, False, tokens), CONFIG)
                b_scale = _along_n(_scales_at(b_scales, cols[i], N, k, TILE_N, True), CONFIG)
                total += tl.dot(left, right, input_precision="ieee") * (a_scale * b_scale)
            elif CONFIG.promote:
                total += tl.dot(left, right, max_num_imprecise_acc=CONFIG.sum_limit)
            else:
                total = tl.dot(left, right, total, input_precision="ieee")
                if CONFIG.waits:
                    total = finished(total)
            sums += (total,)
        totals = sums
    return totals


@triton.jit
def _epilogue_inputs(
    a_scales,
    b_scales,
    bias,
    routes,
    row,
    col,
    M,
    N,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    CONFIG: tl.constexpr,
):
    a_scale, b_scale, bias_values = 1.0, 1.0, 0.0
    if CONFIG.scale_stage == "epilogue":
        tokens = None if routes is None else tokens_of(routes, row, M, ROWS)
        a_scale = _scales_at(a_scales, row, M, None, ROWS, False, tokens)
        b_scale = _scales_at(b_scales, col, N, None, COLS, True)
    if bias is not None:
        bias_values = to_float32(load_slice(bias.ptr, bias.stride, col, N, COLS))
    return a_scale, b_scale, bias_values


@triton.jit
def scaled_sums(
    sums, inputs, a_scales, b_scales, bias, routes, row, col, M, N, CONFIG: tl.constexpr
):
    """With the bias added. `inputs` are loaded here if they are None."""
    ROWS: tl.constexpr = sums.shape[1 if CONFIG.swapped else 0]
    COLS: tl.constexpr = sums.shape[0 if CONFIG.swapped else 1]
    if inputs is None:
        a_scale, b_scale, bias_values = _epilogue_inputs(
            a_scales, b_scales, bias, routes, row, col, M, N, ROWS, COLS, CONFIG
        )
    else:
        a_scale, b_scale, bias_values = inputs
    if CONFIG.scale_stage == "epilogue":
        sums *= _along_m(a_scale, CONFIG) * _along_n(b_scale, CONFIG)
    if bias is not None:
        sums += _along_n(bias_values, CONFIG)
    return sums


@triton.jit
def _finish(
    sums, inputs, a_scales, b_scales, bias, out, routes, row, col, M, N, CONFIG: tl.constexpr
):
    ROWS: tl.constexpr = sums.shape[1 if CONFIG.swapped else 0]
    COLS: tl.constexpr = sums.shape[0 if CONFIG.swapped else 1]
    sums = scaled_sums(sums, inputs, a_scales, b_scales, bias, routes, row, col, M, N, CONFIG)
    if CONFIG.stores_by_tma:
        values = round_to(sums.T if CONFIG.swapped else sums, out.parts.dtype)
        out.parts.store(
            [out.split, row.to(tl.int32), col.to(tl.int32)], values.reshape(1, ROWS, COLS)
        )
    else:
        rows, cols = _along_m(tl.arange(0, ROWS), CONFIG), _along_n(tl.arange(0, COLS), CONFIG)
        corner = from_corner(out, row, col)
        store_tile(corner, sums, rows, cols, room(row, M, ROWS), room(col, N, COLS))


@triton.jit
def _compute_tile(
    a, b, a_scales, b_scales, bias, out, tile, split, splits, M, N, K, CONFIG: tl.constexpr
):
    TILE_M: tl.constexpr = CONFIG.tile_m
    TILE_N: tl.constexpr = CONFIG.tile_n
    tile_row, tile_col = banded_tile(tile, (M - 1) // TILE_M + 1, (N - 1) // TILE_N + 1)
    row, col = offset(tile_row, TILE_M), offset(tile_col, TILE_N)
    if CONFIG.by_tma:
        # TMA is slow to fill in rows past the end, so the last tile repeats some of the one before.
        row = tl.minimum(row, tl.maximum(M - TILE_M, 0))
    first, last = steps_of_part(split, splits, K, CONFIG.tile_k)
    wait_after(row + col + last - first, CONFIG.dependent and not CONFIG.persistent)
    place = (row, col, first, last)
    part = _DescribedPart(out, split) if CONFIG.stores_by_tma else part_of(out, split, M)
    multiply_tile(a, b, a_scales, b_scales, bias, part, None, place, M, N, K, CONFIG)


@triton.jit
def multiply_tile(
    a, b, a_scales, b_scales, bias, out, routes, place, M, N, K, CONFIG: tl.constexpr
):
    """`place` is the tile's first row and column, and its range of steps, which is not empty.

    With `routes`, `a` has a row for each token, and the tile gathers those of its own rows.
    """
    TILE_M: tl.constexpr = CONFIG.tile_m
    TILE_N: tl.constexpr = CONFIG.tile_n
    row, col, first, last = place
    inputs = None
    if CONFIG.loads_scales_first:
        inputs = _epilogue_inputs(
            a_scales, b_scales, bias, routes, row, col, M, N, TILE_M, TILE_N, CONFIG
        )
    total = sum_steps(a, b, a_scales, b_scales, routes, row, (col,), first, last, M, N, K, CONFIG)[
        0
    ]
    if not CONFIG.halved:
        _finish(total, inputs, a_scales, b_scales, bias, out, routes, row, col, M, N, CONFIG)
    else:
        HALF: tl.constexpr = total.shape[1] // 2
        left, right = total.reshape(total.shape[0], 2, HALF).permute(0, 2, 1).split()
        _finish(left, None, a_scales, b_scales, bias, out, routes, row, col, M, N, CONFIG)
        row, col = (row + HALF, col) if CONFIG.swapped else (row, col + HALF)
        _finish(right, None, a_scales, b_scales, bias, out, routes, row, col, M, N, CONFIG)


@triton.jit(do_not_specialize=["M", "tiles", "splits"])
def _tiled_gemm(a, b, a_scales, b_scales, bias, out, M, N, K, tiles, splits, CONFIG: tl.constexpr):
    program = program_by_chiplet(tl.num_programs(0), CONFIG.chiplets)
    if CONFIG.persistent:
        # One flattened loop over tiles and steps loads the next tile while this one is stored.
        wait_for_inputs(CONFIG.dependent)
        tl.assume(K > 0)
        for tile in tl.range(program, tiles, tl.num_programs(0), flatten=True):
            _compute_tile(a, b, a_scales, b_scales, bias, out, tile, 0, 1, M, N, K, CONFIG)
    else:
        tile, split = program % tiles, program // tiles
        _compute_tile(a, b, a_scales, b_scales, bias, out, tile, split, splits, M, N, K, CONFIG)


def tiled_gemm(
    a: Operand, b: Operand, bias: Tensor | None, out: Tensor, plan: Plan, fast_accum: bool
) -> None:
    """`out` has the parts of a split product one below the other."""
    assert plan.tile is not None
    (m, k), n, tile = a.data.shape, b.data.shape[0], plan.tile
    architecture = architecture_of(out.device)
    a_matrix, b_matrix, config, options = prepare_operands(a, b, out, plan, fast_accum)
    tiles = ceil_div(m, tile.m) * ceil_div(n, tile.n)
    programs = min(tiles, architecture.processors) if config.persistent else tiles * plan.splits
    launcher(_tiled_gemm, programs)(
        a_matrix,
        b_matrix,
        scales_argument(a),
        scales_argument(b),
        vector_argument(bias),
        _describe_parts(out, m, plan.splits, config)
        if config.stores_by_tma
        else matrix_argument(out),
        m,
        n,
        k,
        tiles,
        plan.splits,
        CONFIG=config,
        **options,
    )


def _describe_parts(out: Tensor, m: int, splits: int, config: _Config) -> TensorDescriptor:
    stride, cols = out.stride(0), config.tile_n // (2 if config.halved else 1)
    return TensorDescriptor(
        out, [splits, m, out.shape[1]], [m * stride, stride, 1], [1, config.tile_m, cols]
    )


def prepare_operands(
    a: Operand, b: Operand, out: Tensor, plan: Plan, fast_accum: bool
) -> tuple[Any, Any, _Config, dict[str, Any]]:
    """Both operands as `multiply_tile` takes them, its CONFIG, and the options of its launch."""
    assert plan.tile is not None
    decoded, interleaved, k = not plan.fp8_units, plan.tile.interleaved, plan.tile.k
    if plan.tile.by_tma:
        a_matrix, a_reading = prepare_descriptor(a, plan.tile.m, k)
        b_matrix, b_reading = prepare_descriptor(b, plan.tile.n, k)
    else:  # a copy is interleaved already
        a_matrix, a_reading = prepare_reading(a, decoded, interleaved and "a" not in plan.copied, k)
        b_matrix, b_reading = prepare_reading(b, decoded, interleaved and "b" not in plan.copied, k)
    architecture, aligned_n = architecture_of(out.device), out.shape[-1] % 16 == 0
    aligned_out = plan.tile.by_tma and Operand(out, None, None, None).aligned
    settings = _settings(
        a_reading, b_reading, plan, architecture, out.dtype, aligned_n, aligned_out, fast_accum
    )
    return a_matrix, b_matrix, *settings


@functools.lru_cache(maxsize=1024)
def _settings(
    a: Reading | TmaReading,
    b: Reading | TmaReading,
    plan: Plan,
    architecture: Architecture,
    out_dtype: torch.dtype,
    aligned_n: bool,
    aligned_out: bool,
    fast_accum: bool,
) -> tuple[_Config, dict[str, Any]]:
    assert plan.tile is not None
    tile, area = plan.tile, plan.tile.m * plan.tile.n
    # Float32 results would not fit in shared memory beside the next tile's operands.
    persistent = tile.persistent and plan.splits == 1 and out_dtype != torch.float32
    left = b if tile.swapped else a
    config = _Config(
        a,
        b,
        tile.by_tma,
        tile.m,
        tile.n,
        tile.k,
        tile.stages,
        persistent=persistent,
        stores_by_tma=aligned_out and area > _SMALL_TILE,
        # Where it has registers to spare, since little work hides those loads.
        loads_scales_first=area <= _SMALL_TILE
        or (tile.by_tma and tile.swapped and (a.format is None or area < LARGE_TILE)),
        # A persistent program has no registers for each tile's row addresses, and a loop that
        # decodes `a` into Hopper's instruction is a tenth faster with masks.
        mask_rows=persistent or (tile.interleaved and not tile.swapped),
        # Or the scales and addresses would not fit in registers beside the sums.
        halved=area > LARGE_TILE or persistent or (area == LARGE_TILE and not aligned_n),
        swapped=tile.swapped,
        dot_type=None if plan.operand_dtype is None else DOT_TYPES[plan.operand_dtype],
        scale_stage=plan.scale_stage,
        promote=plan.fp8_units and architecture.short_accumulator and not fast_accum,
        sum_limit=sum_limit(architecture, tile.k),
        waits=architecture.family == "hopper" and (left.format is not None or tile.interleaved),
        chiplets=architecture.chiplets,
        dependent=architecture.dependent_launch,
    )
    return config, gemm_options(tile, architecture)
