"""The dense products of `aiter.ops.triton`.

`config`, `kernel_type` and `backend` choose among AITER's kernels. Here the plan chooses. With
`skip_reduce` and a `config` that splits K, the result is a stack of one float32 partial sum.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fp8kit.blocks import MX_BLOCK, checked_block
from fp8kit.checks import OUTPUT_DTYPES, check_tensor
from fp8kit.compat.aiter.batched import batched_product
from fp8kit.compat.aiter.layouts import with_true_strides
from fp8kit.compat.aiter.operands import (
    INPUT_BLOCK,
    WEIGHT_BLOCK,
    as_e8m0,
    check_rank,
    operand,
    plain_operand,
    product,
)
from fp8kit.compat.aiter.outputs import delivered
from fp8kit.compat.aiter.quant import group_scaling
from fp8kit.compat.arguments import check_matrix, single_scale
from fp8kit.compat.quantizing import group_block
from fp8kit.formats import FORMATS
from fp8kit.nn.functional import linear
from fp8kit.ops.quantize.plain import quantize_as
from fp8kit.tensor import QTensor

Config = Mapping[str, Any] | None

_TILE_ROWS = 16


def gemm_a8w8(
    x: Tensor,
    w: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16,
    y: Tensor | None = None,
    config: Config = None,
    skip_reduce: bool = False,
    backend: str | None = None,
) -> Tensor:
    """`(x * x_scale) @ (w * w_scale).T + bias`, with a scale for each row of both."""
    a, b = _by_row("x", x, x_scale, False), _by_row("w", w, w_scale, False)
    return partial_product(a, b, dtype, y, config, skip_reduce, bias)


def gemm_a8w8_preshuffle(
    x: Tensor,
    w: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16,
    y: Tensor | None = None,
    config: Config = None,
) -> Tensor:
    """The same for a `w` from `shuffle_weight`, seen as [N / 16, K * 16]."""
    a, b = _by_row("x", x, x_scale, False), _by_row("w", _unfolded(w, x), w_scale, True)
    return product(a, b, dtype, y, bias=bias)


def gemm_a8w8_per_token_scale(
    x: Tensor,
    w: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    dtype: torch.dtype = torch.bfloat16,
    y: Tensor | None = None,
    config: Config = None,
) -> Tensor:
    """`gemm_a8w8` without a bias."""
    return gemm_a8w8(x, w, x_scale, w_scale, None, dtype, y)


def gemm_a8w8_blockscale(
    x: Tensor,
    w: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    dtype: torch.dtype = torch.bfloat16,
    y: Tensor | None = None,
    config: Config = None,
    skip_reduce: bool = False,
    kernel_type: str = "bandwidth_bound",
    backend: str | None = None,
) -> Tensor:
    """`x @ w.T` with scales [M, K/128] and [N/128, K/128], rounding up."""
    return partial_product(*block_operands(x, w, x_scale, w_scale), dtype, y, config, skip_reduce)


def gemm_a8w8_blockscale_preshuffle(
    x: Tensor,
    w: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    dtype: torch.dtype = torch.bfloat16,
    y: Tensor | None = None,
    config: Config = None,
    skip_reduce: bool = False,
    is_x_scale_tranposed: bool = True,  # AITER's spelling
    kernel_type: str = "bandwidth_bound",
    backend: str | None = None,
) -> Tensor:
    """The same for a `w` from `shuffle_weight`, seen as [N / 16, K * 16].

    `x_scale` lies by column, unless `is_x_scale_tranposed` is False.
    """
    a, b = block_operands(x, w, x_scale, w_scale, True, is_x_scale_tranposed)
    return partial_product(a, b, dtype, y, config, skip_reduce)


def gemm_a16w8_blockscale(
    x: Tensor,
    w: Tensor,
    w_scale: Tensor,
    dtype: torch.dtype = torch.bfloat16,
    y: Tensor | None = None,
    prequant: bool = False,
    config: Config = None,
    skip_reduce: bool = False,
) -> Tensor:
    """`x @ w.T` for a wide `x`, which `prequant` quantises in runs of 128."""
    weight = plain_operand("w", w, "w_scale", w_scale, WEIGHT_BLOCK)
    return _wide_product(x, weight, dtype, y, prequant, is_split(config, skip_reduce, y))


def gemm_a16w8_blockscale_preshuffle(
    x: Tensor,
    w: Tensor,
    w_scale: Tensor,
    dtype: torch.dtype = torch.bfloat16,
    y: Tensor | None = None,
    prequant: bool = False,
    config: Config = None,
    skip_reduce: bool = False,
) -> Tensor:
    """The same for a `w` from `shuffle_weight`."""
    weight = operand("w", _unfolded(w, x), "w_scale", w_scale, WEIGHT_BLOCK, True)
    return _wide_product(x, weight, dtype, y, prequant, is_split(config, skip_reduce, y))


def gemm_afp8wfp8(
    x: Tensor,
    w: Tensor,
    x_scales: Tensor,
    w_scales: Tensor,
    dtype: torch.dtype = torch.bfloat16,
    y: Tensor | None = None,
    config: Config = None,
    skip_reduce: bool = False,
    x_scale_group_size: int = 32,
    w_scale_group_size: tuple[int, int] = WEIGHT_BLOCK,
) -> Tensor:
    """`x @ w.T` with E8M0 scales. Operands that come as bytes are E4M3FN.

    By default the scales are [M, K/32] and [N/128, K/128].
    """
    a = _microscaled("x", x, x_scales, group_block(x_scale_group_size), False)
    b = _microscaled("w", w, w_scales, w_scale_group_size, False)
    return partial_product(a, b, dtype, y, config, skip_reduce)


def gemm_afp8wfp8_preshuffle(
    x: Tensor,
    w_shuffled: Tensor,
    x_scales: Tensor,
    w_scales: Tensor,
    dtype: torch.dtype = torch.bfloat16,
    y: Tensor | None = None,
    config: Config = None,
    skip_reduce: bool = False,
) -> Tensor:
    """The same for a weight from `shuffle_weight`."""
    a = _microscaled("x", x, x_scales, MX_BLOCK, False)
    b = _microscaled("w", _unfolded(w_shuffled, x), w_scales, WEIGHT_BLOCK, True)
    return partial_product(a, b, dtype, y, config, skip_reduce)


def batched_gemm_a8w8_a_per_token_group_prequant_w_per_batched_tensor_quant(
    X: Tensor,
    WQ: Tensor,
    w_scale: Tensor,
    group_size: int = 128,
    bias: Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16,
    splitK: int | None = None,
    YQ: Tensor | None = None,
    transpose_bm: bool = False,
    transpose_bm_in: bool = False,
    config: Config = None,
) -> Tensor:
    """`X[b] @ WQ[b].T * w_scale + bias[b]`, with a wide `X` [B, M, K] quantised in groups.

    The two flags make the result [M, B, N] and `X` [M, B, K]. `w_scale` has one element.
    """
    check_tensor("X", X, OUTPUT_DTYPES)
    check_rank("X", X, 3)
    single_scale("w_scale", w_scale, X.device)
    weight = plain_operand("WQ", WQ, "w_scale", w_scale, "tensor", 3)
    if isinstance(bias, Tensor) and bias.ndim == 3:
        bias = bias.squeeze(1)
    x = quantize_as(
        X.transpose(0, 1) if transpose_bm_in else X, group_scaling(FORMATS[WQ.dtype], group_size)
    )
    result = batched_product(x, weight, YQ.dtype if isinstance(YQ, Tensor) else dtype, bias)
    result = result.transpose(0, 1) if transpose_bm else result
    return result.contiguous() if YQ is None else delivered("YQ", YQ, result)


def block_operands(
    x: Tensor,
    w: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    shuffled: bool = False,
    by_column: bool = False,
) -> tuple[QTensor, QTensor]:
    x_scale = with_true_strides("x_scale", x_scale) if by_column else x_scale
    a = plain_operand("x", x, "x_scale", x_scale, INPUT_BLOCK)
    w = _unfolded(w, x) if shuffled else w
    return a, operand("w", w, "w_scale", w_scale, WEIGHT_BLOCK, shuffled)


def partial_product(
    a: QTensor,
    b: QTensor,
    dtype: torch.dtype,
    y: Tensor | None,
    config: Config,
    skip_reduce: bool,
    bias: Tensor | None = None,
) -> Tensor:
    if is_split(config, skip_reduce, y, bias):
        return product(a, b, torch.float32)[None]
    return product(a, b, dtype, y, bias=bias)


def is_split(config: Config, skip_reduce: bool, *finishers: object) -> bool:
    """Whether the caller wants partial sums, to which no bias, activation or output applies."""
    if not skip_reduce or config is None or config.get("NUM_KSPLIT", 1) <= 1:
        return False
    if any([each is not None for each in finishers]):  # noqa: C419 (for Dynamo)
        raise ValueError(
            "skip_reduce must be False with a bias, an activation or an output tensor, when config "
            "splits K: partial sums cannot take them."
        )
    return True


def _wide_product(
    x: Tensor, weight: QTensor, dtype: torch.dtype, y: Tensor | None, prequant: bool, split: bool
) -> Tensor:
    check_matrix("x", x, OUTPUT_DTYPES)
    dtype = torch.float32 if split else y.dtype if isinstance(y, Tensor) else dtype
    if prequant:
        a = quantize_as(x, group_scaling(FORMATS[weight.dtype], INPUT_BLOCK[1]))
        result = product(a, weight, dtype, y)
    else:
        wide = linear(x.detach(), weight, recipe="weight_only", out_dtype=dtype)
        result = delivered("y", y, wide)
    return result[None] if split else result


def _by_row(name: str, codes: Tensor, scale: Tensor, shuffled: bool) -> QTensor:
    if isinstance(scale, Tensor) and scale.ndim and scale.numel() == scale.shape[-1]:
        scale = scale.reshape(-1, 1)
    return operand(name, codes, f"{name}_scale", scale, "row", shuffled)


def _microscaled(
    name: str, codes: Tensor, scales: Tensor, block: tuple[int, int], shuffled: bool
) -> QTensor:
    if isinstance(codes, Tensor) and codes.dtype == torch.uint8:
        codes = codes.view(torch.float8_e4m3fn)
    scale_name = f"{name}_scales"
    checked = checked_block(block, f"{name}_scale_group_size")
    return operand(name, codes, scale_name, as_e8m0(scale_name, scales), checked, shuffled)


def _unfolded(w: Tensor, x: Tensor) -> Tensor:
    """A shuffled weight as [N, K], if it came with a row for each row of tiles."""
    if not (isinstance(w, Tensor) and isinstance(x, Tensor)):
        return w  # for `operand` to refuse
    if w.ndim == x.ndim == 2 and w.shape[1] == _TILE_ROWS * x.shape[1] and w.is_contiguous():
        return w.view(w.shape[0] * _TILE_ROWS, x.shape[1])
    return w
