"""Codes and scales, under their caller's names, as the operands of a product."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fp8kit.blocks import Block, checked_scale, scale_shape
from fp8kit.checks import OUTPUT_DTYPES, check_dtype, check_shape, check_tensor, check_tensor_on
from fp8kit.compat.aiter.layouts import BYTE_SCALES
from fp8kit.compat.aiter.shuffle import check_shuffled
from fp8kit.compat.arguments import bias_vector, check_operand
from fp8kit.compat.marked import unmarked
from fp8kit.compat.scale_marks import check_layout
from fp8kit.compat.shuffle_marks import check_not_shuffled
from fp8kit.formats import E8M0, SCALE_DTYPES
from fp8kit.ops.gemm.dense import gemm
from fp8kit.tensor import QTensor

INPUT_BLOCK, WEIGHT_BLOCK = (1, 128), (128, 128)


def plain_operand(
    name: str, codes: Tensor, scale_name: str, scale: Tensor, block: Block, ndim: int = 2
) -> QTensor:
    return operand(name, codes, scale_name, scale, block, False, ndim)


def operand(
    name: str,
    codes: Tensor,
    scale_name: str,
    scale: Tensor,
    block: Block,
    shuffled: bool,
    ndim: int = 2,
) -> QTensor:
    codes = unmarked(codes) if shuffled else codes
    check_operand(name, codes)
    check_rank(name, codes, ndim)
    if shuffled:
        check_shuffled(name, codes)
    else:
        check_not_shuffled(name, codes, "Pass isBpreshuffled=True, or use a preshuffle call.")
    check_tensor(scale_name, scale, SCALE_DTYPES)
    check_layout(scale_name, scale, "plain")
    scale = checked_scale(scale, block, codes.shape, codes.device, scale_name)
    return QTensor(codes, scale, block, preshuffled=bool(shuffled))


def check_rank(name: str, value: Tensor, ndim: int) -> None:
    if value.ndim != ndim:
        raise ValueError(f"{name} must have {ndim} dimensions; got shape {tuple(value.shape)}.")


def as_e8m0(name: str, scale: Tensor) -> Tensor:
    check_tensor(name, scale, BYTE_SCALES)
    check_layout(name, scale, "plain")
    return scale.view(E8M0)


def block_among(blocks: Sequence[tuple[int, int]], codes: Tensor, scale: Tensor) -> tuple[int, int]:
    """The one that gives the shape of `scale`. Otherwise the first, which `operand` will refuse."""
    if isinstance(codes, Tensor) and isinstance(scale, Tensor) and codes.ndim >= 2:
        for block in blocks:
            if scale.shape == scale_shape(block, codes.shape):
                return block
    return blocks[0]


def product(
    x: QTensor,
    weight: QTensor,
    dtype: torch.dtype = torch.bfloat16,
    out: Tensor | None = None,
    out_name: str = "y",
    bias: Tensor | None = None,
) -> Tensor:
    """As in AITER, a given `out` decides the type."""
    check_dtype("dtype", dtype, OUTPUT_DTYPES)
    if out is not None:
        check_tensor_on(out_name, out, OUTPUT_DTYPES, "the operands", x.device)
        check_shape(out_name, out, (x.shape[0], weight.shape[0]), "that of the product")
        dtype = out.dtype
    bias = bias_vector(bias, weight.shape[0], x.device)
    return gemm(x, weight, bias=bias, out_dtype=dtype, out=out)
