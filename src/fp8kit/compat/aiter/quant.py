"""AITER's plain quantisers. They put amax at the format's largest value, 240 in E4M3FNUZ."""

from __future__ import annotations

import torch
from torch import Tensor

from fp8kit.backends.arguments import NO_PROLOGUE, NOTHING_GIVEN, Given, Prologue, Quantized
from fp8kit.blocks import Block
from fp8kit.checks import (
    FLOAT_DTYPES,
    OUTPUT_DTYPES,
    check_dtype,
    check_tensor,
    check_tensor_on,
)
from fp8kit.compat.quantizing import checked_format, checked_top, group_block
from fp8kit.formats import Format
from fp8kit.ops.gemm.operands import as_matrix
from fp8kit.ops.quantize.fused_checks import check_rows
from fp8kit.ops.quantize.plain import ByProducts, given_scale, quantizer
from fp8kit.scales import Scaling

_GROUP_AMAX_FLOOR = 1e-10


def per_tensor_quant(
    x: Tensor,
    scale: Tensor | None = None,
    scale_dtype: torch.dtype = torch.float32,
    quant_dtype: torch.dtype = torch.int8,
    dtypeMax: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Codes, and one scale of shape [1]. `quant_dtype` must be given: its default raises."""
    check_tensor("x", x, OUTPUT_DTYPES)
    codes, scale = _quantize(x, NO_PROLOGUE, "tensor", scale, scale_dtype, quant_dtype, dtypeMax)
    return codes, scale.view(1)


def pertoken_quant(
    x: Tensor,
    scale: Tensor | None = None,
    x_scale: Tensor | None = None,
    scale_dtype: torch.dtype = torch.float32,
    quant_dtype: torch.dtype = torch.int8,
    dtypeMax: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Codes of `x * x_scale`, and scales [..., 1]. `quant_dtype` must be given, too."""
    check_rows("x", x)
    prologue = NO_PROLOGUE
    if x_scale is not None:
        x, x_scale = _broadcast(x, x_scale)
        prologue = Prologue(gate=x_scale, activation="identity")
    return _quantize(x, prologue, "row", scale, scale_dtype, quant_dtype, dtypeMax)


def per_group_quant_hip(
    x: Tensor,
    scale: Tensor | None = None,
    quant_dtype: torch.dtype = torch.int8,
    group_size: int = 128,
    transpose_scale: bool = False,
    num_rows: Tensor | None = None,
    num_rows_factor: int = 1,
) -> tuple[Tensor, Tensor]:
    """Codes, and scales [..., K / group_size]. `quant_dtype` must be given: its default raises.

    With `transpose_scale` the scales lie by column, although their strides say otherwise.
    Every row is quantised, those past `num_rows` too.
    """
    check_rows("x", x)
    fmt = checked_format("quant_dtype", quant_dtype, x.device)
    if scale is not None:
        raise ValueError("scale must be None: per_group_quant_hip finds its own scales.")
    if transpose_scale and num_rows is not None:
        raise ValueError(
            "num_rows must be None with transpose_scale=True, whose layout would depend on it."
        )
    codes, scales, _, _ = quantize_groups(
        as_matrix(x), NO_PROLOGUE, fmt, group_size, transposed=transpose_scale
    )
    return codes.view(x.shape), scales.view(*x.shape[:-1], scales.shape[1])


def quantize_groups(
    x: Tensor,
    prologue: Prologue,
    fmt: Format,
    group_size: int,
    *,
    transposed: bool = False,
    strided: bool = False,
    by_product_dtypes: ByProducts = (None, None),
) -> Quantized:
    """For a matrix. Either flag lays the scales by column, and only `strided` lets that show."""
    scaling = Scaling(
        fmt.dtype,
        group_block(group_size),
        amax_floor=_GROUP_AMAX_FLOOR,
        top=fmt.max_value,
        alignment=1 if transposed or strided else None,
    )
    out = quantizer(x, scaling, NOTHING_GIVEN, prologue, by_product_dtypes)
    if transposed and not strided:
        return out._replace(scale=out.scale.mT.reshape(out.scale.shape))
    return out


def _quantize(
    x: Tensor,
    prologue: Prologue,
    block: Block,
    scale: Tensor | None,
    scale_dtype: torch.dtype,
    quant_dtype: torch.dtype,
    dtypeMax: float | None,
) -> tuple[Tensor, Tensor]:
    fmt = checked_format("quant_dtype", quant_dtype, x.device)
    check_dtype("scale_dtype", scale_dtype, FLOAT_DTYPES)
    top = fmt.max_value
    if scale is not None:
        if isinstance(scale, Tensor) and scale.dtype == scale_dtype:
            scale = scale.float()  # as an earlier call returned it
        scale = given_scale("scale", scale, x, block, False)
    elif dtypeMax is not None:
        top = checked_top("dtypeMax", dtypeMax, fmt)
    result = quantizer(x, Scaling(fmt.dtype, block, top=top), Given(scale), prologue)
    return result.data, result.scale.to(scale_dtype)


def _broadcast(x: Tensor, x_scale: Tensor) -> tuple[Tensor, Tensor]:
    check_tensor_on("x_scale", x_scale, OUTPUT_DTYPES, "x", x.device)
    for size, other in zip(x.shape[::-1], x_scale.shape[::-1], strict=False):
        if size != other and size != 1 and other != 1:
            raise ValueError(
                f"x_scale must broadcast with x, {tuple(x.shape)}; got {tuple(x_scale.shape)}."
            )
    x, x_scale = torch.broadcast_tensors(x, x_scale)
    return x, x_scale
