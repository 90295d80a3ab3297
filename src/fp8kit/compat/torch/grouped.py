"""PyTorch's `torch._scaled_grouped_mm`, for any group sizes, strides, format and device."""

from __future__ import annotations

import torch
from torch import Tensor

from fp8kit.backends.arguments import Groups, Operand
from fp8kit.backends.reference.grouped import group_bounds
from fp8kit.checks import OUTPUT_DTYPES, check_device, check_dtype, check_tensor
from fp8kit.compat.arguments import check_operand, check_scale
from fp8kit.compat.shuffle_marks import check_not_shuffled
from fp8kit.ops.gemm.checks import check_offsets
from fp8kit.ops.gemm.grouped import k_grouped_gemm, m_grouped_gemm
from fp8kit.ops.gemm.groups import pad_groups
from fp8kit.tensor import QTensor

_LARGEST_OFFSET = torch.iinfo(torch.int32).max


def scaled_grouped_mm(
    input: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    """`(input * scale_a) @ (mat2 * scale_b)` for each of G groups.

    | input     | mat2      | offs splits | scale_a | scale_b | result    |
    |-----------|-----------|-------------|---------|---------|-----------|
    | [M, K]    | [G, K, N] | M           | [M]     | [G, N]  | [M, N]    |
    | [G, M, K] | [K, N]    | N           | [G, M]  | [N]     | [M, N]    |
    | [M, K]    | [K, N]    | K           | [G * M] | [G * N] | [G, M, N] |
    | [G, M, K] | [G, K, N] | (None)      | [G, M]  | [G, N]  | [G, M, N] |

    `offs` is as `offsets` in `grouped_gemm`, and what no group covers is zero. A scale may also
    have one element. The result is bfloat16 by default. `bias` and `scale_result` must be None, as
    in PyTorch.

    `offs` is int32 [G], where each group ends. PyTorch needs multiples of 16, and this call does
    not. An empty group along K gives zeros, whatever its scales hold. The first layout copies
    nothing, the second its result, the third both operands, and the fourth `input` unless its rows
    are evenly spaced. The result may also be float16 or float32. `fp8kit.grouped_gemm` takes a bias
    and block scales.
    """
    _check_operands(input, mat2)
    groups = _group_count(input, mat2, offs)
    _check_unused(bias, scale_result)
    out_dtype = torch.bfloat16 if out_dtype is None else out_dtype
    check_dtype("out_dtype", out_dtype, OUTPUT_DTYPES)
    a, b = input.detach(), mat2.detach().mT
    along_k = a.ndim == b.ndim == 2
    a_scale = _row_scales("scale_a", scale_a, a, groups if along_k else None)
    b_scale = _row_scales("scale_b", scale_b, b, groups if along_k else None)

    if offs is not None and along_k:
        split = Groups(offs, a.shape[1])
        empty = group_bounds(split).diff() == 0
        left, right = _padded(a, a_scale, offs, empty), _padded(b, b_scale, offs, empty)
        return k_grouped_gemm(left, right, split, out_dtype, use_fast_accum)
    qa, qb = QTensor(a, a_scale, "row"), QTensor(b, b_scale, "row")
    if offs is None:
        return _batched_product(qa, qb, out_dtype, use_fast_accum)
    if a.ndim == 2:
        return m_grouped_gemm(qa, qb, offs, None, out_dtype, use_fast_accum)
    return m_grouped_gemm(qb, qa, offs, None, out_dtype, use_fast_accum).T.contiguous()


def _padded(codes: Tensor, scale: Tensor, offs: Tensor, empty: Tensor) -> Operand:
    # Quantisers leave an empty group's scales unwritten or infinite, and 0 * NaN is NaN.
    return Operand(pad_groups(codes, offs), scale.masked_fill(empty[:, None, None], 1), 1, None)


def _batched_product(a: QTensor, b: QTensor, out_dtype: torch.dtype, fast_accum: bool) -> Tensor:
    groups, m, _ = a.shape
    if groups * m > _LARGEST_OFFSET:
        raise ValueError(f"input must have fewer than 2^31 rows in all; got {tuple(a.shape)}.")
    rows = QTensor(a.data.flatten(0, 1), a.scale.flatten(0, 1), "row")
    offsets = torch.arange(1, groups + 1, dtype=torch.int32, device=a.device) * m
    result = m_grouped_gemm(rows, b, offsets, None, out_dtype, fast_accum)
    return result.view(groups, m, b.shape[1])


def _check_operands(input: Tensor, mat2: Tensor) -> None:
    check_operand("input", input)
    check_operand("mat2", mat2)
    check_device("mat2", mat2.device, "input", input.device)
    check_not_shuffled("mat2", mat2, "fp8kit.grouped_gemm reads preshuffled QTensors.")
    if (
        input.ndim not in (2, 3)
        or mat2.ndim not in (2, 3)
        or input.shape[-1] != mat2.shape[-2]
        or (input.ndim == mat2.ndim == 3 and input.shape[0] != mat2.shape[0])
    ):
        raise ValueError(
            "input must have shape (M, K) or (G, M, K), and mat2 (K, N) or (G, K, N); "
            f"got {tuple(input.shape)} and {tuple(mat2.shape)}."
        )


def _group_count(input: Tensor, mat2: Tensor, offs: Tensor | None) -> int:
    if input.ndim == mat2.ndim == 3:
        if offs is not None:
            raise ValueError(
                "offs must be None when input and mat2 both have 3 dimensions; "
                f"got {type(offs).__name__}."
            )
        return input.shape[0]
    if offs is None:
        raise ValueError("offs must give each group's end when an operand is a matrix; got None.")
    check_tensor("offs", offs, (torch.int32,))
    groups = (
        input.shape[0] if input.ndim == 3 else mat2.shape[0] if mat2.ndim == 3 else offs.numel()
    )
    check_offsets(offs, groups, input.device, "offs")
    return groups


def _check_unused(bias: Tensor | None, scale_result: Tensor | None) -> None:
    if bias is not None:
        raise ValueError(
            f"bias must be None, as in PyTorch; got {type(bias).__name__}. "
            "fp8kit.grouped_gemm takes a bias for each group."
        )
    if scale_result is not None:
        raise ValueError(
            f"scale_result must be None, as in PyTorch; got {type(scale_result).__name__}."
        )


def _row_scales(name: str, scale: Tensor, codes: Tensor, sets: int | None) -> Tensor:
    """A column of scales for `codes`, which have K last, or a stack of `sets` such columns."""
    check_scale(name, scale, codes.device)
    rows = tuple(codes.shape[:-1])
    given, shape = (rows, rows) if sets is None else ((sets * rows[0],), (sets, rows[0]))
    if scale.shape == given:
        return scale.detach().reshape(*shape, 1)
    if scale.numel() == 1:
        return scale.detach().reshape(()).expand(*shape, 1)
    raise ValueError(f"{name} must have shape {given}, or one element; got {tuple(scale.shape)}.")
