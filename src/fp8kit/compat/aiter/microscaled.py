"""MXFP8 products, and the layouts that they take. Scales are E8M0, or its bytes."""

from __future__ import annotations

import torch
from torch import Tensor

from fp8kit.blocks import MX_BLOCK, ceil_div
from fp8kit.checks import check_shape, check_tensor
from fp8kit.compat.aiter.layouts import BYTE_SCALES, WMMA_INPUTS, WMMA_SCALES
from fp8kit.compat.aiter.operands import (
    as_e8m0,
    check_rank,
    operand,
    plain_operand,
    product,
)
from fp8kit.compat.aiter.shuffle import shuffle_weight
from fp8kit.compat.arguments import check_matrix
from fp8kit.compat.scale_marks import check_layout, mark_layout
from fp8kit.compat.shuffle_marks import mark_shuffled
from fp8kit.formats import E8M0, FP8_DTYPES

MX_WEIGHT_BLOCKS = (MX_BLOCK, (32, 32), (128, 128))


def gemm_a8w8_mxfp8(
    A: Tensor,
    B: Tensor,
    ScaleA: Tensor,
    ScaleB: Tensor,
    dtype: torch.dtype = torch.bfloat16,
    a_preshuffle: bool = True,
    kernelName: str = "",
) -> Tensor:
    """`A @ B.T` for what the three `shuffle_mxfp8fp4_` calls return. `A` may be plain.

    The scales and a shuffled `A` are put back in order on each call.
    """
    check_matrix("A", A)
    check_matrix("B", B)
    if a_preshuffle:
        _check_whole_tiles("A", A)
        A = WMMA_INPUTS.undo(A)
        A.is_shuffled = False  # type: ignore[attr-defined]  # one tile across, it is a view
    x = plain_operand("A", A, "ScaleA", _untiled_scales("ScaleA", ScaleA, A), MX_BLOCK)
    weight = operand("B", B, "ScaleB", _untiled_scales("ScaleB", ScaleB, B), MX_BLOCK, True)
    return product(x, weight, dtype)


def gemm_a8w8_mxfp8_bpreshuffle(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, dtype: torch.dtype = torch.bfloat16
) -> Tensor:
    """`XQ @ WQ.T` for a `WQ` from `shuffle_weight`, and plain scales [M, K/32] and [N, K/32].

    It follows vLLM's use of it.
    """
    x = plain_operand("XQ", XQ, "x_scale", as_e8m0("x_scale", x_scale), MX_BLOCK)
    weight = operand("WQ", WQ, "w_scale", as_e8m0("w_scale", w_scale), MX_BLOCK, True)
    return product(x, weight, dtype)


def shuffle_mxfp8fp4_a(src: Tensor) -> Tensor:
    check_tensor("src", src, (*FP8_DTYPES, torch.uint8))
    check_rank("src", src, 2)
    _check_whole_tiles("src", src)
    return mark_shuffled(WMMA_INPUTS.apply(src))


def shuffle_mxfp8fp4_b(src: Tensor) -> Tensor:
    return shuffle_weight(src)


def shuffle_mxfp8fp4_scale(src: Tensor) -> Tensor:
    check_rank("src", as_e8m0("src", src), 2)
    return mark_layout(WMMA_SCALES.apply(src), "swizzled")


def _untiled_scales(name: str, scale: Tensor, codes: Tensor) -> Tensor:
    check_tensor(name, scale, BYTE_SCALES)
    rows, runs = codes.shape[0], ceil_div(codes.shape[1], MX_BLOCK[1])
    check_shape(name, scale, WMMA_SCALES.padded_shape(rows, runs), "from shuffle_mxfp8fp4_scale")
    check_layout(name, scale, "swizzled")
    # A copy, since one tile is its own plain order, and would keep its mark.
    return WMMA_SCALES.undo(scale)[:rows, :runs].view(torch.uint8).clone().view(E8M0)


def _check_whole_tiles(name: str, x: Tensor) -> None:
    if WMMA_INPUTS.padded_shape(*x.shape) != x.shape:
        raise ValueError(
            f"{name} must have an even M and a K that is a multiple of 128 to be shuffled; "
            f"got shape {tuple(x.shape)}."
        )
