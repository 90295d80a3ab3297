"""The gemm_a8w8 family: FP8 activations `XQ` [M, K] by FP8 weights `WQ` [N, K].

Results are rounded once, and may be float32. Any scale may have one element instead.
"""

from __future__ import annotations

import torch
from torch import Tensor

from fp8kit.checks import OUTPUT_DTYPES, check_device, check_dtype
from fp8kit.compat.aiter.operands import plain_operand, product
from fp8kit.compat.aiter.shuffle import check_shuffled
from fp8kit.compat.arguments import (
    bias_vector,
    check_matrix,
    check_pair,
    check_scale,
)
from fp8kit.compat.marked import unmarked
from fp8kit.compat.shuffle_marks import check_not_shuffled
from fp8kit.ops.gemm.dense import gemm
from fp8kit.preshuffle import padded_shape
from fp8kit.tensor import QTensor


def gemm_a8w8(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16,
    splitK: int | None = None,
) -> Tensor:
    """`(XQ * x_scale) @ (WQ * w_scale).T + bias`, for scales [M, 1] and [N, 1].

    `splitK` is ignored: the plan picks the split. A scale of [N] or [1, N] serves for [N, 1], but
    not for a square operand, where it could lie along K.
    """
    _check_types(XQ, WQ, x_scale, w_scale, dtype)
    check_pair("XQ", XQ, "WQ", WQ, k_axis=1)
    check_not_shuffled("WQ", WQ, "gemm_a8w8_bpreshuffle reads shuffled weights.")
    x = QTensor(XQ, _row_scales("x_scale", x_scale, *XQ.shape), "row")
    weight = QTensor(WQ, _row_scales("w_scale", w_scale, *WQ.shape), "row")
    return gemm(x, weight, bias=bias_vector(bias, WQ.shape[0], XQ.device), out_dtype=dtype)


gemm_a8w8_CK = gemm_a8w8


def gemm_a8w8_bpreshuffle(
    XQ: Tensor,
    WQ: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    bias: Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16,
    check: bool = False,
) -> Tensor:
    """`gemm_a8w8` for a `WQ` from `shuffle_weight`, whose K may be padded with zeros.

    `check` is ignored: arguments are always checked. Unlike AITER's, it takes a bias.
    """
    unpadded_k, WQ = getattr(WQ, "aiter_original_k", 0), unmarked(WQ)
    _check_types(XQ, WQ, x_scale, w_scale, dtype)
    check_device("WQ", WQ.device, "XQ", XQ.device)
    check_shuffled("WQ", WQ)
    _check_padded_depth(XQ, WQ, unpadded_k)
    (m, k), (n, stored_k) = XQ.shape, WQ.shape
    x_scale, w_scale = _row_scales("x_scale", x_scale, m, k), _row_scales("w_scale", w_scale, n, k)
    bias = bias_vector(bias, n, XQ.device)

    if padded_shape((n, k)) != (n, stored_k):
        # Spare tiles cannot be sliced off the weight without a copy, and XQ is the smaller one.
        XQ = torch.nn.functional.pad(XQ.view(torch.uint8), (0, stored_k - k)).view(XQ.dtype)
    weight = QTensor(WQ, w_scale, "row", preshuffled=True, shape=(n, XQ.shape[1]))
    return gemm(QTensor(XQ, x_scale, "row"), weight, bias=bias, out_dtype=dtype)


def wvSplitKQ(
    in_a: Tensor, in_b: Tensor, out_c: Tensor, scale_a: Tensor, scale_b: Tensor, CuCount: int
) -> None:
    """Writes `(in_b * scale_b) @ (in_a * scale_a).T` to `out_c`. The weight comes first.

    Each scale has one element, and M may be any.
    """
    weight = plain_operand("in_a", in_a, "scale_a", scale_a, "tensor")
    x = plain_operand("in_b", in_b, "scale_b", scale_b, "tensor")
    product(x, weight, out=out_c, out_name="out_c")


def _check_types(
    XQ: Tensor, WQ: Tensor, x_scale: Tensor, w_scale: Tensor, dtype: torch.dtype
) -> None:
    check_matrix("XQ", XQ)
    check_matrix("WQ", WQ)
    check_scale("x_scale", x_scale, XQ.device)
    check_scale("w_scale", w_scale, XQ.device)
    check_dtype("dtype", dtype, OUTPUT_DTYPES)


def _check_padded_depth(XQ: Tensor, WQ: Tensor, unpadded_k: int) -> None:
    k, stored_k = XQ.shape[1], WQ.shape[1]
    if k > stored_k:
        raise ValueError(
            f"XQ must have shape (M, K) and WQ (N, K), or a longer K if it is padded; "
            f"got {tuple(XQ.shape)} and {tuple(WQ.shape)}."
        )
    if k < unpadded_k:
        raise ValueError(
            f"XQ must have K = {unpadded_k}, as WQ had before its padding; got {tuple(XQ.shape)}."
        )


def _row_scales(name: str, scale: Tensor, rows: int, k: int) -> Tensor:
    if scale.numel() == 1 or scale.shape == (rows, 1):
        return scale
    # AITER reads any vector as row scales. On a square matrix one could as well lie along K.
    if rows != k and scale.numel() == rows and scale.shape[-1] == rows:
        return scale.reshape(rows, 1)
    raise ValueError(
        f"{name} must have shape {(rows, 1)}, one scale for each row, or one element; "
        f"got {tuple(scale.shape)}."
    )
