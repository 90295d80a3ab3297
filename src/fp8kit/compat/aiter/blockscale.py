"""Products with a scale for each 128 inputs and each 128 x 128 weights, rounding up.

`splitK`, `kernelName` and `kernelId` choose among AITER's kernels. Here the plan chooses.
"""

from __future__ import annotations

import torch
from torch import Tensor

from fp8kit.blocks import MX_BLOCK
from fp8kit.compat.aiter.layouts import with_true_strides
from fp8kit.compat.aiter.microscaled import MX_WEIGHT_BLOCKS
from fp8kit.compat.aiter.operands import (
    INPUT_BLOCK,
    WEIGHT_BLOCK,
    block_among,
    operand,
    plain_operand,
    product,
)
from fp8kit.compat.arguments import check_pair
from fp8kit.formats import E8M0
from fp8kit.tensor import QTensor


def gemm_a8w8_blockscale(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    dtype: torch.dtype = torch.bfloat16,
    isBpreshuffled: bool = False,
) -> Tensor:
    """`XQ @ WQ.T` with scales [M, K/128] and [N/128, K/128].

    With `isBpreshuffled`, `WQ` is from `shuffle_weight`, and `x_scale` may be a quantiser's with
    `transpose_scale=True`. That flag works for any M. Scales without a mark are read by row, and
    there is no other block.
    """
    is_transposed = getattr(x_scale, "scale_layout", None) == "transposed"
    by_column = bool(isBpreshuffled) and is_transposed
    return product(*_operands(XQ, WQ, x_scale, w_scale, isBpreshuffled, by_column), dtype)


def gemm_a8w8_blockscale_bpreshuffle(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    dtype: torch.dtype = torch.bfloat16,
    out: Tensor | None = None,
) -> Tensor:
    """For a shuffled `WQ`, and an `x_scale` that lies by column, as `transpose_scale=True` gives.

    E8M0 scales may also be for runs of 32. Those lie by row. Contiguous scales without a mark are
    read by column, as in AITER. An `x_scale` of shape [K/128, M], which some of AITER's kernels
    take, raises: pass its transpose, a view.
    """
    if isinstance(out, Tensor) and out.dtype != dtype:
        raise TypeError(f"out must be of type dtype, {dtype}; got {out.dtype}.")
    is_e8m0 = getattr(x_scale, "dtype", None) == E8M0
    if is_e8m0 and block_among((INPUT_BLOCK, MX_BLOCK), XQ, x_scale) == MX_BLOCK:
        x = plain_operand("XQ", XQ, "x_scale", x_scale, MX_BLOCK)
        block = block_among(MX_WEIGHT_BLOCKS, WQ, w_scale)
        return product(x, operand("WQ", WQ, "w_scale", w_scale, block, True), dtype, out, "out")
    return product(*_operands(XQ, WQ, x_scale, w_scale, True, True), dtype, out, "out")


def gemm_a8w8_blockscale_bpreshuffle_asm(
    A: Tensor,
    B: Tensor,
    out: Tensor,
    A_scale: Tensor,
    B_scale: Tensor,
    bias: Tensor | None = None,
    splitK: int | None = None,
    kernelName: str | None = None,
    bpreshuffle: bool | None = True,
    zero_bias_buf: Tensor | None = None,
) -> Tensor:
    """The same into `out`, with a bias. `zero_bias_buf` holds zeros, so it adds nothing."""
    x = plain_operand("A", A, "A_scale", with_true_strides("A_scale", A_scale), INPUT_BLOCK)
    weight = operand("B", B, "B_scale", B_scale, WEIGHT_BLOCK, bpreshuffle is None or bpreshuffle)
    return product(x, weight, out=out, out_name="out", bias=bias)


def gemm_a8w8_blockscale_ck(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    Out: Tensor,
    splitK: int = 0,
    kernelName: str = "",
) -> Tensor:
    """`gemm_a8w8_blockscale`, into `Out`."""
    return gemm_a8w8_blockscale_cktile(XQ, WQ, x_scale, w_scale, Out)


def gemm_a8w8_blockscale_cktile(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    Out: Tensor,
    isBpreshuffled: bool = False,
    splitK: int = 0,
    kernelName: str = "",
) -> Tensor:
    """Into `Out`. Beside a shuffled weight, `x_scale` lies by column."""
    x, weight = _operands(XQ, WQ, x_scale, w_scale, isBpreshuffled, isBpreshuffled)
    return product(x, weight, out=Out, out_name="Out")


def gemm_a8w8_blockscale_cktile_tune(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    Out: Tensor,
    kernelId: int = 0,
    splitK: int = 0,
    preshuffleB: bool = False,
) -> Tensor:
    """`gemm_a8w8_blockscale_cktile`, under the arguments of AITER's tuner."""
    return gemm_a8w8_blockscale_cktile(XQ, WQ, x_scale, w_scale, Out, preshuffleB)


def _operands(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, shuffled: bool, by_column: bool
) -> tuple[QTensor, QTensor]:
    x_scale = with_true_strides("x_scale", x_scale) if by_column else x_scale
    x = plain_operand("XQ", XQ, "x_scale", x_scale, INPUT_BLOCK)
    weight = operand("WQ", WQ, "w_scale", w_scale, WEIGHT_BLOCK, shuffled)
    check_pair("XQ", XQ, "WQ", weight.data, k_axis=1)
    return x, weight
