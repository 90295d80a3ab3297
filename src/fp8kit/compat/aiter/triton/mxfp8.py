"""The MXFP8 quantisers of `aiter.ops.triton`. Their scales are the bytes of E8M0."""

from __future__ import annotations

from enum import Enum

import torch
from torch import Tensor

from fp8kit.backends.arguments import NO_PROLOGUE, NOTHING_GIVEN, Prologue
from fp8kit.blocks import MX_BLOCK
from fp8kit.checks import OUTPUT_DTYPES, check_tensor
from fp8kit.compat.aiter.norms import checked_norm, normalized
from fp8kit.compat.aiter.operands import INPUT_BLOCK, as_e8m0, check_rank, plain_operand
from fp8kit.compat.aiter.outputs import delivered, delivered_scales
from fp8kit.compat.aiter.quant import group_scaling
from fp8kit.compat.arguments import check_operand
from fp8kit.compat.quantizing import checked_format
from fp8kit.formats import E8M0
from fp8kit.ops.gemm.operands import as_matrix
from fp8kit.ops.quantize.fused_checks import check_rows
from fp8kit.ops.quantize.plain import quantizer
from fp8kit.scales import Scaling
from fp8kit.tensor import QTensor

_E4M3 = torch.float8_e4m3fn


class DequantScaleRoundingMode(Enum):
    ROUND_UP = 0
    ROUND_DOWN = 1


def dynamic_mxfp8_quant(
    x: Tensor,
    scale: Tensor | None = None,
    quant_dtype: torch.dtype = _E4M3,
    backend: str | None = None,
) -> tuple[Tensor, Tensor]:
    """Codes, and scales [..., K / 32], which `scale` takes. `backend` chooses AITER's kernel.

    A scale is the least power of two above `amax / MAX`, or 1 for zeros. Nothing saturates in FNUZ.
    """
    check_rows("x", x)
    codes, scales = _quantize(x, NO_PROLOGUE, quant_dtype, None, scale)
    return codes, scales.view(*x.shape[:-1], scales.shape[-1])


def fp8_legacy_to_mxfp8(
    x_fnuz: Tensor, x_scale_fp32: Tensor, y_fn: Tensor | None = None, y_scale: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Rounds again codes that have a scale for each 128."""
    x = plain_operand("x_fnuz", x_fnuz, "x_scale_fp32", x_scale_fp32, INPUT_BLOCK)
    return _quantize(x.dequantize(), NO_PROLOGUE, _E4M3, y_fn, y_scale)


def fused_rms_mxfp8_quant(
    x: Tensor, weight: Tensor, eps: float, y: Tensor | None = None, scale: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """`dynamic_mxfp8_quant` of the norm."""
    norm = checked_norm("x", x, weight, eps)
    check_rank("x", x, 2)
    return _quantize(x, norm, _E4M3, y, scale)


def fused_dual_rmsnorm_mxfp8_quant(
    q: Tensor,
    k: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    eps_q: float,
    eps_k: float | None = None,
    yq: Tensor | None = None,
    sq: Tensor | None = None,
    yk: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Codes and scales of the norm of `q`, and the norm of `k`."""
    k_norm = checked_norm("k", k, k_weight, eps_q if eps_k is None else eps_k)
    codes, scales = fused_rms_mxfp8_quant(q, q_weight, eps_q, yq, sq)
    return codes, scales, delivered("yk", yk, normalized(k, k_norm, k.dtype))


def fused_flatten_mxfp8_quant(x: Tensor, quant_dtype: torch.dtype = _E4M3) -> tuple[Tensor, Tensor]:
    """For `x` [M, N1, N2] as [M, N1 * N2]."""
    check_rows("x", x)
    check_rank("x", x, 3)
    return dynamic_mxfp8_quant(x.flatten(1), None, quant_dtype)


def downcast_to_mxfp(
    src_tensor: Tensor,
    out_quant_type: torch.dtype,
    axis: int,
    DEQUANT_SCALE_ROUNDING_MODE: DequantScaleRoundingMode = DequantScaleRoundingMode.ROUND_UP,
) -> tuple[Tensor, Tensor]:
    """Codes and scales for runs of 32 along `axis`, which is innermost in their memory.

    A scale is `amax / MAX` rounded up. FP4 and `ROUND_DOWN` raise.
    """
    check_rows("src_tensor", src_tensor)
    if getattr(DEQUANT_SCALE_ROUNDING_MODE, "name", None) != "ROUND_UP":
        raise ValueError(
            "DEQUANT_SCALE_ROUNDING_MODE must be ROUND_UP, with which no value saturates; "
            f"got {DEQUANT_SCALE_ROUNDING_MODE!r}."
        )
    fmt = checked_format("out_quant_type", out_quant_type, src_tensor.device)
    x = src_tensor.transpose(axis, -1)
    codes, scales, _, _ = quantizer(as_matrix(x), group_scaling(fmt, MX_BLOCK[1], E8M0))
    scales = scales.view(torch.uint8).view(*x.shape[:-1], scales.shape[1])
    return codes.view(x.shape).transpose(axis, -1), scales.transpose(axis, -1)


def upcast_from_mxfp(tensor: Tensor, scale: Tensor, dtype: torch.dtype, axis: int) -> Tensor:
    """Decodes what `downcast_to_mxfp` gives."""
    check_operand("tensor", tensor)
    codes, scales = tensor.transpose(axis, -1), as_e8m0("scale", scale).transpose(axis, -1)
    values = QTensor(codes[None], scales[None], MX_BLOCK).dequantize(dtype)[0]
    return values.transpose(axis, -1).contiguous()


def _quantize(
    x: Tensor, prologue: Prologue, dtype: torch.dtype, out: Tensor | None, scale: Tensor | None
) -> tuple[Tensor, Tensor]:
    check_tensor("x", x, OUTPUT_DTYPES)
    fmt = checked_format("quant_dtype", dtype, x.device)
    # These kernels take the next scale when amax is exactly the format's top, too.
    top = fmt.max_value * (1 - 2.0**-24)
    scaling = Scaling(fmt.dtype, MX_BLOCK, True, top=top, scale_dtype=E8M0, alignment=None)
    codes, scales, _, _ = quantizer(as_matrix(x), scaling, NOTHING_GIVEN, prologue)
    scales = delivered_scales("scale", scale, scales.view(torch.uint8), "plain")
    return delivered("The output", out, codes.view(x.shape)), scales
