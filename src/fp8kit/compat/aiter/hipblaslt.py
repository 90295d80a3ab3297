"""hipb_mm, and the product that it shares with tgemm.mm."""

from __future__ import annotations

import torch
from torch import Tensor

from fp8kit.checks import check_dtype
from fp8kit.compat.aiter.shuffle import check_shuffled, unshuffled
from fp8kit.compat.arguments import (
    FP8_OR_WIDER,
    bias_vector,
    check_matrix,
    check_pair,
    check_scale,
    single_scale,
)
from fp8kit.compat.epilogue import finish, gemm_with_epilogue
from fp8kit.compat.marked import unmarked
from fp8kit.compat.shuffle_marks import check_not_shuffled
from fp8kit.formats import FP8_DTYPES
from fp8kit.tensor import QTensor


def hipb_create_extension() -> None:
    """Does nothing. AITER needs it before `hipb_mm`."""


def hipb_destroy_extension() -> None:
    """Does nothing. It pairs with `hipb_create_extension`."""


def hipb_findallsols(mat1: Tensor, mat2: Tensor, *args: object, **kwargs: object) -> list[int]:
    """The values of `solution_index` that are worth trying. Whatever the operands, that is -1."""
    return [-1]


def hipb_mm(
    mat1: Tensor,
    mat2: Tensor,
    solution_index: int,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    scaleA: Tensor | None = None,
    scaleB: Tensor | None = None,
    scaleOut: Tensor | None = None,
    bpreshuffle: bool | None = None,
    use_gelu: bool | None = None,
) -> Tensor:
    """`gelu((mat1 * scaleA) @ (mat2 * scaleB) + bias) * scaleOut`, for [M, K] by [K, N].

    `scaleA` is [M, 1] and `scaleB` [1, N]; either may have one element, or be None for 1. With
    `bpreshuffle`, `mat2` is `shuffle_weight(weight).t()`. The result has the type of `mat1` unless
    `out_dtype` gives another. `solution_index` is ignored: the plan picks the kernel.

    The result is rounded once, and saturates in FP8. GELU has the tanh form, and needs no bias.
    PyTorch multiplies 16- and 32-bit operands, and a shuffled weight of those types is copied on
    each call.
    """
    mat2 = unmarked(mat2) if bpreshuffle else mat2
    check_matrix("mat1", mat1, FP8_OR_WIDER)
    check_matrix("mat2", mat2, FP8_OR_WIDER)
    check_pair("mat1", mat1, "mat2", mat2, k_axis=0)
    check_same_width("mat1", mat1, "mat2", mat2)
    if not isinstance(solution_index, int):  # else a bias in its place would be dropped
        raise TypeError(
            f"solution_index must be an integer, such as -1; got {type(solution_index).__name__}."
        )
    if bpreshuffle:
        check_shuffled("mat2.t()", mat2.mT)
    else:
        check_not_shuffled("mat2", mat2, "Pass bpreshuffle=True.")
    out_dtype = mat1.dtype if out_dtype is None else out_dtype
    check_dtype("out_dtype", out_dtype, FP8_OR_WIDER)
    m, n, device = mat1.shape[0], mat2.shape[1], mat1.device
    return scaled_product(
        mat1,
        mat2.mT,
        optional_scale("scaleA", scaleA, (m, 1), device),
        optional_scale("scaleB", scaleB, (1, n), device),
        bias_vector(bias, n, device),
        out_dtype,
        out_scale=single_scale("scaleOut", scaleOut, device),
        shuffled=bool(bpreshuffle),
        gelu=bool(use_gelu),
    )


def check_same_width(a_name: str, a: Tensor, b_name: str, b: Tensor) -> None:
    if a.dtype != b.dtype and not (a.dtype in FP8_DTYPES and b.dtype in FP8_DTYPES):
        raise TypeError(
            f"{a_name} and {b_name} must both be FP8, or have one type; "
            f"got {a.dtype} and {b.dtype}."
        )


def optional_scale(
    name: str, scale: Tensor | None, shape: tuple[int, int], device: torch.device
) -> Tensor | None:
    """`scale` with `shape` or with no dimensions, so that it broadcasts against the result."""
    if scale is None:
        return None
    check_scale(name, scale, device)
    if scale.numel() == 1:
        return scale.reshape(())
    if scale.shape != shape:
        raise ValueError(
            f"{name} must have shape {shape} or one element; got {tuple(scale.shape)}."
        )
    return scale


def scaled_product(
    x: Tensor,
    weight: Tensor,
    x_scale: Tensor | None,
    weight_scale: Tensor | None,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    *,
    out_scale: Tensor | None,
    shuffled: bool,
    gelu: bool = False,
) -> Tensor:
    """The product of checked `x` [M, K] and `weight` [N, K], with scales from `optional_scale`."""
    if x.dtype in FP8_DTYPES:
        a = _quantized(x, x_scale, shuffled=False)
        b = _quantized(weight, None if weight_scale is None else weight_scale.t(), shuffled)
        return gemm_with_epilogue(a, b, bias, out_dtype, out_scale=out_scale, gelu=gelu)

    if shuffled:
        weight = unshuffled(weight)
    scales = [scale for scale in (x_scale, weight_scale) if scale is not None]
    one_type = out_dtype == x.dtype and (bias is None or bias.dtype == x.dtype)
    # Autocast would round the operands and change the result's type.
    with torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False):
        if one_type and not scales and out_scale is None and not gelu:
            return torch.nn.functional.linear(x, weight, bias)
        sums = _float32_product(x, weight)
    for scale in scales:
        sums = sums * scale
    return finish(sums if bias is None else sums + bias, out_dtype, out_scale, gelu)


def _quantized(data: Tensor, scale: Tensor | None, shuffled: bool) -> QTensor:
    if scale is None:
        scale = torch.ones((), dtype=torch.float32, device=data.device)
    return QTensor(data, scale, "row" if scale.ndim else "tensor", preshuffled=shuffled)


def _float32_product(x: Tensor, weight: Tensor) -> Tensor:
    if x.is_cuda and x.dtype != torch.float32:  # only GPUs have this form, which copies nothing
        return torch.mm(x, weight.mT, out_dtype=torch.float32)
    return x.float() @ weight.float().mT
