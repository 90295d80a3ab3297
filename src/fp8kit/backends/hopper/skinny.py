"""The product for small M, where the time goes into reading the weights.

Hopper's matrix instruction has 64 rows but as few as 8 columns, so the operands are swapped:
weights fill the rows. Loads use plain pointers, because descriptors cost host time on each call.
"""

import itertools
from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from fp8kit.backends.arguments import Operand
from fp8kit.backends.portable.gemms.split_sums import part_of, range_of_part
from fp8kit.backends.portable.parts.dependent_launch import prefetch_lines, wait_for_inputs
from fp8kit.backends.portable.parts.operands import (
    load_bias,
    matrix_argument,
    offset,
    scale_offset,
    scale_pointers,
    scale_rows,
    scales_argument,
    store_tile,
    vector_argument,
)
from fp8kit.blocks import ceil_div
from fp8kit.plans import hopper_tiles
from fp8kit.plans.plan import Plan
from fp8kit.runtime import launcher

STEP = tl.constexpr(hopper_tiles.STEP)
# While the quantiser runs, so many programs ask L2 for so many steps of their weights, 4 MiB in
# all. More would hold the quantiser up for longer than it saves.
_PREFETCHING_PROGRAMS, _PREFETCHED_STEPS = tl.constexpr(128), tl.constexpr(4)


@triton.jit(do_not_specialize=["M", "splits"])
def _skinny_gemm(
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
    later_starts,  # the columns at which further weights, laid out as `b` is, take its place
    later_codes,
    later_scales,
    SCALE_STEPS: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    STAGES: tl.constexpr,
):
    tile_rows, split = tl.cdiv(M, TILE_M), tl.program_id(1)
    rows = tl.program_id(0) % tile_rows * TILE_M + tl.arange(0, TILE_M)
    first_col = tl.program_id(0) // tile_rows * TILE_N
    cols = first_col + tl.arange(0, TILE_N)
    first_k, last_k = range_of_part(split, splits, K, STEP)

    start, b_codes, b_scale_ptr = 0, b.ptr, b_scales.ptr
    if later_starts is not None:
        for i in tl.static_range(len(later_starts)):
            if first_col >= later_starts[i]:
                start, b_codes, b_scale_ptr = later_starts[i], later_codes[i], later_scales[i]

    depth = tl.arange(0, STEP)
    # Columns past the end repeat the last one; their results are never stored.
    b_rows = b_codes + offset(tl.minimum(cols, N - 1) - start, b.row_stride)
    b_pointers = b_rows[:, None] + depth[None, :]
    a_pointers = a.ptr + offset(rows, a.row_stride)[None, :] + depth[:, None]
    a_scale_rows = scale_pointers(a_scales, rows, M)
    rank = first_col // TILE_N * splits + split
    if tl.program_id(0) % tile_rows == 0 and rank < _PREFETCHING_PROGRAMS:
        ahead = tl.minimum(tl.arange(0, _PREFETCHED_STEPS) * STEP, K - 1 - first_k)
        prefetch_lines(b_rows[:, None] + first_k + ahead[None, :])
    wait_for_inputs(True)

    if SCALE_STEPS:
        b_scale_row = b_scale_ptr + scale_rows(b_scales, first_col - start, N - start)
    else:
        b_scale = tl.load(b_scale_ptr + scale_rows(b_scales, cols - start, N - start))
        a_scale = tl.load(a_scale_rows)
    if bias is not None:
        bias_values = load_bias(bias, cols, N)

    total = tl.zeros((TILE_N, TILE_M), tl.float32)
    for k in tl.range(first_k, last_k, STEP, num_stages=STAGES):
        inside = depth < K - k
        b_tile = tl.load(b_pointers + k, mask=inside[None, :], other=0.0)
        a_tile = tl.load(a_pointers + k, mask=inside[:, None] & (rows < M)[None, :], other=0.0)
        if SCALE_STEPS:
            scale = tl.load(a_scale_rows + scale_offset(a_scales, k))
            scale *= tl.load(b_scale_row + scale_offset(b_scales, k))
            total += tl.dot(b_tile, a_tile) * scale[None, :]
        else:
            # Not `max_num_imprecise_acc`: with it Triton waits after every matrix instruction.
            total += tl.dot(b_tile, a_tile)

    if not SCALE_STEPS:
        total *= b_scale[:, None] * a_scale[None, :]
    if bias is not None:
        total += bias_values[:, None]
    store_tile(part_of(out, split, M), total, rows[None, :], cols[:, None], M, N)


def skinny_gemm(
    a: Operand,
    b: Operand,
    bias: Tensor | None,
    out: Tensor,
    plan: Plan,
    fast_accum: bool,
    later: Sequence[Operand] = (),
) -> None:
    """`out` has the parts of a split product one below the other.

    Accurate sums cost nothing here, so `fast_accum` changes nothing. The columns of `later` weights
    follow those of `b`, and each weight but the last fills whole tiles.
    """
    assert plan.tile is not None
    (m, k), tile = a.data.shape, plan.tile
    *starts, n = itertools.accumulate(each.data.shape[0] for each in (b, *later))
    others = tuple(starts), tuple(each.data for each in later), tuple(each.scale for each in later)
    launcher(_skinny_gemm, ceil_div(m, tile.m) * ceil_div(n, tile.n), plan.splits)(
        matrix_argument(a.data),
        matrix_argument(b.data),
        scales_argument(a),
        scales_argument(b),
        vector_argument(bias),
        matrix_argument(out),
        m,
        n,
        k,
        plan.splits,
        *(others if later else (None,) * 3),
        SCALE_STEPS=plan.scale_stage == "step",
        TILE_M=tile.m,
        TILE_N=tile.n,
        STAGES=tile.stages,
        num_warps=tile.warps,
        num_stages=tile.stages,
        launch_pdl=True,
        enable_fp_fusion=True,
    )
