"""The product for small M, where the time goes into reading the weights.

Hopper's matrix instruction has 64 rows but as few as 8 columns, so the operands are swapped:
weights fill the rows. Loads use plain pointers, because descriptors cost host time on each call.
"""

import triton
import triton.language as tl
from torch import Tensor

from fp8kit.backends.arguments import Operand
from fp8kit.backends.hopper.prefetch import prefetch_to_l2
from fp8kit.backends.portable.dependent_launch import wait_for_inputs
from fp8kit.backends.portable.operands import (
    Matrix,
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
from fp8kit.plans import hopper
from fp8kit.plans.plan import Plan

STEP = tl.constexpr(hopper.STEP)
PREFETCH = 1024


@triton.jit(do_not_specialize=["M", "splits", "prefetch"])
def _skinny_product(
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
    prefetch,
    SCALE_STEPS: tl.constexpr,
    FAST_ACCUM: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    STAGES: tl.constexpr,
):
    tile_rows, split = tl.cdiv(M, TILE_M), tl.program_id(1)
    rows = tl.program_id(0) % tile_rows * TILE_M + tl.arange(0, TILE_M)
    first_col = tl.program_id(0) // tile_rows * TILE_N
    cols = first_col + tl.arange(0, TILE_N)
    steps = tl.cdiv(K, TILE_K)
    first_k = split * steps // splits * TILE_K
    last_k = tl.minimum((split + 1) * steps // splits * TILE_K, K)

    depth = tl.arange(0, STEP)
    # Columns past the end repeat the last one; their results are never stored.
    b_rows = b.ptr + offset(tl.minimum(cols, N - 1), b.row_stride)
    b_pointers = b_rows[:, None] + depth[None, :]
    a_pointers = a.ptr + offset(rows, a.row_stride)[None, :] + depth[:, None]
    a_scale_rows = scale_pointers(a_scales, rows, M)
    if prefetch > 0:
        prefetch_to_l2(b_rows + first_k, tl.minimum(last_k - first_k, prefetch))
    wait_for_inputs(True)

    if SCALE_STEPS:
        b_scale_row = scale_pointers(b_scales, first_col, N)
    else:
        b_scale = tl.load(scale_pointers(b_scales, cols, N))
        a_scale = tl.load(a_scale_rows)
    if bias is not None:
        bias_values = load_bias(bias, cols, N)

    total = tl.zeros((TILE_N, TILE_M), tl.float32)
    for stage_k in tl.range(first_k, last_k, TILE_K, num_stages=STAGES):
        # Separate dots: with `max_num_imprecise_acc`, Triton waits after every instruction.
        for step in tl.static_range(TILE_K // STEP):
            k = stage_k + step * STEP
            inside = depth < K - k
            b_tile = tl.load(b_pointers + k, mask=inside[None, :], other=0.0)
            a_tile = tl.load(a_pointers + k, mask=inside[:, None] & (rows < M)[None, :], other=0.0)
            if SCALE_STEPS:
                scale_k = tl.minimum(k, K - 1)
                scale = tl.load(a_scale_rows + scale_offset(a_scales, scale_k))
                scale *= tl.load(b_scale_row + scale_offset(b_scales, scale_k))
                total += tl.dot(b_tile, a_tile) * scale[None, :]
            elif FAST_ACCUM:
                total = tl.dot(b_tile, a_tile, total)
            else:
                total += tl.dot(b_tile, a_tile)

    if not SCALE_STEPS:
        total *= b_scale[:, None] * a_scale[None, :]
    if bias is not None:
        total += bias_values[:, None]
    part = Matrix(out.ptr + offset(split * M, out.row_stride), out.row_stride, out.col_stride)
    store_tile(part, total, rows[None, :], cols[:, None], M, N)


def skinny_product(
    a: Operand, b: Operand, bias: Tensor | None, out: Tensor, plan: Plan, fast_accum: bool
) -> None:
    """`out` has the parts of a split product one below the other."""
    assert plan.tile is not None
    (m, k), n, tile = a.data.shape, b.data.shape[0], plan.tile
    _skinny_product[(ceil_div(m, tile.m) * ceil_div(n, tile.n), plan.splits)](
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
        PREFETCH,
        SCALE_STEPS=plan.scaling == "step",
        FAST_ACCUM=fast_accum,
        TILE_M=tile.m,
        TILE_N=tile.n,
        TILE_K=tile.k,
        STAGES=tile.stages,
        num_warps=tile.warps,
        num_stages=tile.stages,
        launch_pdl=True,
        enable_fp_fusion=True,
    )
