"""The tiled product: any shape, strides, blocks and formats, on any GPU."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8kit.backends.arguments import Operand
from fp8kit.backends.portable.codec import decode
from fp8kit.backends.portable.floats import INTERPRETED, to_float32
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
from fp8kit.formats import FORMATS
from fp8kit.plans.plan import Plan

_DOT_TYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}


@triton.jit
def _load_operand(pointers, mask, FORMAT: tl.constexpr, DOT_TYPE: tl.constexpr):
    """DOT_TYPE is None on FP8 units, and FORMAT is None for activations that are not quantised."""
    values = tl.load(pointers, mask=mask, other=0.0)
    if DOT_TYPE is not None:
        if FORMAT is not None:
            values = decode(values, FORMAT)
        # The interpreter's bfloat16 products are garbage.
        values = to_float32(values) if INTERPRETED else values.to(DOT_TYPE)
    return values


@triton.jit
def _element_scales(scale_rows, scales, k, K):
    return tl.load(scale_rows[:, None] + scale_offset(scales, tl.minimum(k, K - 1))[None, :])


@triton.jit(do_not_specialize=["M"])
def _tiled_product(
    a,
    b,
    a_scales,
    b_scales,
    bias,
    out,
    M,
    N,
    K,
    A_FORMAT: tl.constexpr,
    B_FORMAT: tl.constexpr,
    DOT_TYPE: tl.constexpr,
    SCALING: tl.constexpr,
    PROMOTE: tl.constexpr,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
):
    tile_rows, tile_cols = (M - 1) // TILE_M + 1, (N - 1) // TILE_N + 1
    tile_row, tile_col = banded_tile(tl.program_id(0), tile_rows, tile_cols)
    rows = offset(tile_row, TILE_M) + tl.arange(0, TILE_M)
    cols = offset(tile_col, TILE_N) + tl.arange(0, TILE_N)
    depth = tl.arange(0, TILE_K)
    # Rows past the end repeat the last one; their results are never stored.
    a_rows = a.ptr + offset(tl.minimum(rows, M - 1), a.row_stride)
    b_rows = b.ptr + offset(tl.minimum(cols, N - 1), b.row_stride)
    a_pointers = a_rows[:, None] + offset(depth, a.col_stride)[None, :]
    b_pointers = b_rows[:, None] + offset(depth, b.col_stride)[None, :]
    if b_scales.block_rows % TILE_N == 0:
        b_scale_rows = scale_pointers(b_scales, offset(tile_col, TILE_N) + tl.arange(0, 1), N)
    else:
        b_scale_rows = scale_pointers(b_scales, cols, N)
    if a_scales is not None:
        a_scale_rows = scale_pointers(a_scales, rows, M)

    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for step in range(K // TILE_K + tl.cdiv(K % TILE_K, TILE_K)):  # K + TILE_K can pass 2**31
        k = tl.cast(step, tl.int64) * TILE_K
        inside = (depth < tl.minimum(K - k, TILE_K).to(tl.int32))[None, :]
        a_tile = _load_operand(a_pointers + k * a.col_stride, inside, A_FORMAT, DOT_TYPE)
        b_tile = _load_operand(b_pointers + k * b.col_stride, inside, B_FORMAT, DOT_TYPE)
        if SCALING == "element":
            if a_scales is not None:
                a_tile *= _element_scales(a_scale_rows, a_scales, k + depth, K)
            b_tile *= _element_scales(b_scale_rows, b_scales, k + depth, K)

        if SCALING == "step":
            scale = tl.load(b_scale_rows + scale_offset(b_scales, k))[None, :]
            if a_scales is not None:
                scale = scale * tl.load(a_scale_rows + scale_offset(a_scales, k))[:, None]
            total += tl.dot(a_tile, b_tile.T, input_precision="ieee") * scale
        elif PROMOTE:
            # The limit also keeps Triton from folding this sum back into the dot.
            total += tl.dot(a_tile, b_tile.T, max_num_imprecise_acc=TILE_K)
        else:
            total = tl.dot(a_tile, b_tile.T, total, input_precision="ieee")

    if SCALING == "epilogue":
        outer_scale = tl.load(b_scale_rows)[None, :]
        if a_scales is not None:
            outer_scale = outer_scale * tl.load(a_scale_rows)[:, None]
        total *= outer_scale
    if bias is not None:
        total += load_bias(bias, cols, N)[None, :]
    store_tile(out, total, rows[:, None], cols[None, :], M, N)


def gemm(
    a: Operand, b: Operand, bias: Tensor | None, out: Tensor, plan: Plan, fast_accum: bool
) -> None:
    assert plan.tile is not None
    (m, n), tile = out.shape, plan.tile
    short_accumulator = plan.fp8_units and architecture_of(out.device).short_accumulator
    _tiled_product[(ceil_div(m, tile.m) * ceil_div(n, tile.n),)](
        _data_argument(a.data, plan),
        _data_argument(b.data, plan),
        scales_argument(a),
        scales_argument(b),
        vector_argument(bias),
        matrix_argument(out),
        m,
        n,
        a.data.shape[1],
        A_FORMAT=FORMATS.get(a.data.dtype),
        B_FORMAT=FORMATS[b.data.dtype],
        DOT_TYPE=None if plan.operand_dtype is None else _DOT_TYPES[plan.operand_dtype],
        SCALING=plan.scaling,
        PROMOTE=short_accumulator and not fast_accum,
        TILE_M=tile.m,
        TILE_N=tile.n,
        TILE_K=tile.k,
        num_warps=tile.warps,
        num_stages=tile.stages,
        enable_fp_fusion=True,
    )


def _data_argument(data: Tensor, plan: Plan) -> Matrix:
    decoded = data.dtype in FORMATS and not plan.fp8_units
    return matrix_argument(data.view(torch.uint8) if decoded else data)
