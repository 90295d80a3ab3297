"""PyTorch's `torch._scaled_mm`, for any shape, strides, format and device."""

from __future__ import annotations

import torch
from torch import Tensor

from fp8kit.blocks import Block, scale_shape
from fp8kit.checks import check_dtype
from fp8kit.compat.arguments import (
    FP8_OR_WIDER,
    bias_vector,
    check_matrix,
    check_pair,
    check_scale,
    single_scale,
)
from fp8kit.compat.epilogue import gemm_with_epilogue
from fp8kit.compat.shuffle_marks import check_not_shuffled
from fp8kit.compat.torch.mx_scales import microscaled_operand
from fp8kit.formats import E8M0, FP8_DTYPES
from fp8kit.ops.gemm.checks import check_out
from fp8kit.tensor import QTensor

# Where two of these give one shape, as for K <= 128, they also give one meaning.
_BLOCKS: tuple[Block, ...] = ("row", (1, 128), (128, 128))


def scaled_mm(
    input: Tensor,
    mat2: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
    *,
    out: Tensor | None = None,
    swizzled: bool | None = None,
) -> Tensor:
    """`(input * scale_a) @ (mat2 * scale_b) + bias`, for `input` [M, K] and `mat2` [K, N].

    A scale's shape gives its block. `scale_a` has one element or is [M, 1], [M, K/128] or
    [M/128, K/128], rounding up; `scale_b` likewise, with K first. The result has the type of
    `input` unless `out_dtype` or `out` gives another. `scale_result` multiplies an FP8 result and
    is ignored for wider ones, as in PyTorch on a GPU.

    E8M0 scales make it the MXFP8 product. They are [M, K/32] and [N, K/32], as on AMD, or flat and
    swizzled in tiles of 128x4, as on NVIDIA. `swizzled` says which, where a shape could mean both.

    On an NVIDIA card a matrix of whole tiles could be either, and raises without it. Unlike in
    PyTorch, the two scales may have different blocks, there is no FP4, and `out` is not resized. An
    FP8 result saturates. PyTorch on a CPU divides by `scale_result` instead.
    """
    check_matrix("input", input)
    check_matrix("mat2", mat2)
    check_pair("input", input, "mat2", mat2, k_axis=0)
    check_not_shuffled("mat2", mat2, "compat.aiter.hipb_mm reads shuffled weights.")
    if getattr(scale_a, "dtype", None) == E8M0:
        a = microscaled_operand("scale_a", scale_a, input, swizzled)
        b = microscaled_operand("scale_b", scale_b, mat2.mT, swizzled, may_be_transposed=True)
    elif swizzled:
        raise ValueError("swizzled is only for scales of type torch.float8_e8m0fnu.")
    else:
        a, b = _operands(input, mat2, scale_a, scale_b)
    bias = bias_vector(bias, mat2.shape[1], input.device)
    scale_result = single_scale("scale_result", scale_result, input.device)
    if out is not None:
        check_out(out, (input.shape[0], mat2.shape[1]), out_dtype, input.device, FP8_OR_WIDER)
    if out_dtype is None:
        out_dtype = input.dtype if out is None else out.dtype
    check_dtype("out_dtype", out_dtype, FP8_OR_WIDER)

    out_scale = scale_result if out_dtype in FP8_DTYPES else None
    result = gemm_with_epilogue(
        a, b, bias, out_dtype, out_scale=out_scale, fast_accum=use_fast_accum
    )
    return result if out is None else out.copy_(result)


def _operands(
    input: Tensor, mat2: Tensor, scale_a: Tensor, scale_b: Tensor
) -> tuple[QTensor, QTensor]:
    check_scale("scale_a", scale_a, input.device)
    check_scale("scale_b", scale_b, input.device)
    a = _operand("scale_a", scale_a, input, transposed=False)
    b = _operand("scale_b", scale_b, mat2.mT, transposed=True)
    for name, given, operand, other in (("scale_a", scale_a, a, b), ("scale_b", scale_b, b, a)):
        # With as many blocks along K as rows, row scales on the wrong axis pass for blocks.
        lone_blocks = isinstance(operand.block, tuple) and not isinstance(other.block, tuple)
        if lone_blocks and operand.scale.shape == (1, operand.shape[0]):
            raise ValueError(
                f"{name} of shape {tuple(given.shape)} could be block scales, or row scales on the "
                "wrong axis. Transpose it, or give block scales for both operands."
            )
    return a, b


def _operand(name: str, scale: Tensor, data: Tensor, *, transposed: bool) -> QTensor:
    """`data` has K last. A `transposed` scale has K first."""
    if scale.numel() == 1:
        return QTensor(data, scale, "tensor")
    shapes = [scale_shape(block, data.shape)[:: -1 if transposed else 1] for block in _BLOCKS]
    for block, shape in zip(_BLOCKS, shapes, strict=True):
        if scale.shape == shape:
            return QTensor(data, scale.mT if transposed else scale, block)
    raise ValueError(
        f"{name} must have one element, or shape {shapes[0]} for rowwise, {shapes[1]} for 1x128 or "
        f"{shapes[2]} for 128x128 scaling; got {tuple(scale.shape)}."
    )
