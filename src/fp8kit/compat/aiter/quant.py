"""AITER's plain quantisers. They put amax at the format's largest value, 240 in E4M3FNUZ.

A code may differ from AITER's at a tie, where that multiplies by the scale's reciprocal.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn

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
from fp8kit.compat.aiter.enums import QuantType, checked_member
from fp8kit.compat.aiter.layouts import BYTE_SCALES, laid_out, shuffled_layout
from fp8kit.compat.quantizing import checked_format, checked_top, group_block
from fp8kit.compat.scale_marks import Layout, mark_layout
from fp8kit.formats import E8M0, SCALE_DTYPES, Format
from fp8kit.ops.gemm.operands import as_matrix
from fp8kit.ops.quantize.fused_checks import check_rows
from fp8kit.ops.quantize.plain import ByProducts, given_scale, quantizer
from fp8kit.scales import Scaling

Quantizer = Callable[..., tuple[Tensor, Tensor | None]]

_GROUP_AMAX_FLOOR = 1e-10


def per_tensor_quant(
    x: Tensor,
    scale: Tensor | None = None,
    scale_dtype: torch.dtype = torch.float32,
    quant_dtype: torch.dtype = torch.int8,
    dtypeMax: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Codes, and one scale of shape [1]. `quant_dtype` must be given: its default raises.

    The scale is `amax / MAX`, or 1 for zeros.
    """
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
    """Codes of `x * x_scale`, and scales [..., 1]. `quant_dtype` must be given, too.

    A scale is `amax / MAX`, or 1 for zeros.
    """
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
    scale_type: torch.dtype = torch.float32,
) -> tuple[Tensor, Tensor]:
    """Codes, and scales [..., K / group_size]. `quant_dtype` must be given: its default raises.

    With `transpose_scale` the scales lie by column, although their strides say otherwise. Every row
    is quantised, those past `num_rows` too. `num_rows` raises with transposed scales. A scale is
    `max(amax, 1e-10) / MAX`, and a group may have any size.
    """
    check_rows("x", x)
    fmt = checked_format("quant_dtype", quant_dtype, x.device)
    check_dtype("scale_type", scale_type, SCALE_DTYPES)
    _check_dynamic(scale)
    layout = shuffled_layout(transpose_scale, group_size, scale_type)
    check_all_rows(num_rows, layout)
    codes, scales, _, _ = quantize_groups(
        as_matrix(x), NO_PROLOGUE, fmt, group_size, layout, scale_dtype=scale_type
    )
    if x.ndim != 2 and layout != "swizzled":
        scales = mark_layout(scales.view(*x.shape[:-1], scales.shape[1]), layout)
    return codes.view(x.shape), scales


def per_1x32_mx_quant_hip(
    x: Tensor,
    scale: Tensor | None = None,
    quant_dtype: torch.dtype = torch.float4_e2m1fn_x2,
    shuffle: bool = False,
    num_rows: Tensor | None = None,
    num_rows_factor: int = 1,
    scale_type: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Groups of 32. Scales are float32 by default; only E8M0 ones can be shuffled.

    E8M0 ones are `amax / MAX` rounded up. FP4, the default `quant_dtype`, raises.
    """
    scale_type = torch.float32 if scale_type is None else scale_type
    if shuffle and scale_type != E8M0:
        raise ValueError(f"shuffle must be False unless scale_type is {E8M0}; got {scale_type}.")
    return per_group_quant_hip(
        x, scale, quant_dtype, 32, shuffle, num_rows, num_rows_factor, scale_type
    )


def per_1x32_f8_scale_f8_quant(
    x: Tensor,
    scale: Tensor | None = None,
    quant_dtype: torch.dtype | None = None,
    scale_type: torch.dtype = torch.float32,
    shuffle: bool = False,
) -> tuple[Tensor, Tensor]:
    """The same, with scales [rows, K / 32]. Float32 ones put amax at a power of two, 256."""
    check_rows("x", x)
    fmt = checked_format("quant_dtype", quant_dtype, x.device)
    if scale_type != torch.float32 or shuffle or scale is not None:
        codes, scales = per_1x32_mx_quant_hip(
            as_matrix(x), scale, fmt.dtype, shuffle, scale_type=scale_type
        )
    else:
        top = 256.0 if fmt.max_value >= 256 else 128.0
        codes, scales, _, _ = quantizer(as_matrix(x), group_scaling(fmt, 32)._replace(top=top))
    return codes.view(x.shape), scales


def per_token_quant_hip(
    x: Tensor,
    scale: Tensor | None = None,
    quant_dtype: torch.dtype = torch.int8,
    num_rows: Tensor | None = None,
    num_rows_factor: int = 1,
) -> tuple[Tensor, Tensor]:
    """`pertoken_quant`. Every row is quantised, those past `num_rows` too."""
    _check_dynamic(scale)
    return pertoken_quant(x, quant_dtype=quant_dtype)


def per_tensor_quant_hip(
    x: Tensor,
    scale: Tensor | None = None,
    quant_dtype: torch.dtype = torch.int8,
    num_rows: Tensor | None = None,
    num_rows_factor: int = 1,
) -> tuple[Tensor, Tensor]:
    """`per_tensor_quant`. `num_rows` raises."""
    if num_rows is not None:
        raise ValueError("num_rows must be None, or the rows past it would set the scale.")
    return per_tensor_quant(x, scale, quant_dtype=quant_dtype)


def get_hip_quant(qType: QuantType) -> Quantizer:
    """The quantiser of that type, which takes `(x, scale=None, quant_dtype=...)`."""
    table: dict[QuantType, Quantizer] = {
        QuantType.No: _unquantized,
        QuantType.per_Tensor: per_tensor_quant_hip,
        QuantType.per_Token: per_token_quant_hip,
        QuantType.per_1x32: per_1x32_mx_quant_hip,
        QuantType.per_1x128: per_group_quant_hip,
    }
    return _looked_up(table, qType)


def get_torch_quant(qType: QuantType) -> Quantizer:
    """Likewise. In AITER its `per_1x32` is FP4, so there is none."""
    table: dict[QuantType, Quantizer] = {
        QuantType.No: _unquantized,
        QuantType.per_Tensor: per_tensor_quant,
        QuantType.per_Token: pertoken_quant,
        QuantType.per_1x128: per_group_quant_hip,
    }
    return _looked_up(table, qType)


get_triton_quant = get_torch_quant


def group_scaling(
    fmt: Format, group_size: int, scale_dtype: torch.dtype = torch.float32
) -> Scaling:
    """Scales in bytes are E8M0, and rounded up."""
    is_e8m0 = scale_dtype in BYTE_SCALES
    return Scaling(
        fmt.dtype,
        group_block(group_size),
        is_e8m0,
        amax_floor=_GROUP_AMAX_FLOOR,
        top=fmt.max_value,
        scale_dtype=E8M0 if is_e8m0 else torch.float32,
        alignment=None,
    )


def quantize_groups(
    x: Tensor,
    prologue: Prologue,
    fmt: Format,
    group_size: int,
    layout: Layout = "plain",
    *,
    strided: bool = False,
    scale_dtype: torch.dtype = torch.float32,
    by_product_dtypes: ByProducts = (None, None),
) -> Quantized:
    """For a matrix. `strided` lays the scales by column under true strides."""
    scaling = group_scaling(fmt, group_size, scale_dtype)
    if layout == "transposed" or strided:
        scaling = scaling._replace(alignment=1)
    out = quantizer(x, scaling, NOTHING_GIVEN, prologue, by_product_dtypes)
    return out if strided else out._replace(scale=laid_out(out.scale, layout))


def check_all_rows(num_rows: Tensor | None, layout: Layout) -> None:
    if layout == "transposed" and num_rows is not None:
        raise ValueError(
            "num_rows must be None with transpose_scale=True or shuffle_scale=True, whose layout "
            "would depend on it."
        )


def _looked_up(table: dict[QuantType, Quantizer], qType: QuantType) -> Quantizer:
    """As in AITER, a type that has no quantiser raises only when that is called."""
    qType = checked_member("qType", qType, list(QuantType))

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        names = ", ".join([each.name for each in table])
        raise ValueError(f"qType must be one of {names} for an FP8 quantiser; got {qType.name}.")

    return table.get(qType, refuse)


def _check_dynamic(scale: Tensor | None) -> None:
    if scale is not None:
        raise ValueError("scale must be None: this quantiser finds its own scales.")


def _unquantized(x: Tensor, *args: object, **kwargs: object) -> tuple[Tensor, None]:
    return x, None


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
