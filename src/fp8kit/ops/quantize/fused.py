"""The fused quantisers: a norm or an activation, and `quantize`, in one pass over memory."""

from __future__ import annotations

import torch
from torch import Tensor

from fp8kit.backends.arguments import Given, Prologue
from fp8kit.blocks import Block
from fp8kit.ops.quantize.fused_checks import (
    GATE_ACTIVATIONS,
    check_alike,
    check_rows,
    check_vector,
    checked_activation,
    checked_eps,
    checked_halves,
)
from fp8kit.ops.quantize.plain import checked_scaling, given_scale, quantizer
from fp8kit.runtime import replayed
from fp8kit.tensor import QTensor


@replayed
def rms_norm_quantize(
    x: Tensor,
    weight: Tensor,
    *,
    eps: float = 1e-6,
    dtype: torch.dtype | None = None,
    block: Block = "row",
    scale: Tensor | float | None = None,
    pow2: bool = False,
    scale_dtype: torch.dtype = torch.float32,
) -> QTensor:
    """Quantise `x * rsqrt(mean(x**2) + eps) * weight`, with the mean over the last axis.

    It is computed in float32 and rounded only to FP8. A row whose sum of squares is not finite
    becomes NaN. `dtype`, `block`, `scale` and `pow2` are `quantize`'s. There is no gradient.
    """
    check_rows("x", x)
    check_vector("weight", weight, "x", x)
    prologue = Prologue(weight=weight, eps=checked_eps("eps", eps))
    return _quantize(x, prologue, dtype, block, scale, pow2, scale_dtype)[0]


@replayed
def add_rms_norm_quantize(
    x: Tensor,
    residual: Tensor,
    weight: Tensor,
    *,
    eps: float = 1e-6,
    dtype: torch.dtype | None = None,
    block: Block = "row",
    scale: Tensor | float | None = None,
    pow2: bool = False,
    scale_dtype: torch.dtype = torch.float32,
) -> tuple[QTensor, Tensor]:
    """`rms_norm_quantize` of `x + residual`, and that sum as a new tensor, with no gradient.

    The norm sees the sum before it is rounded.
    """
    check_rows("x", x)
    check_alike("residual", residual, "x", x)
    check_vector("weight", weight, "x", x)
    prologue = Prologue(residual, weight=weight, eps=checked_eps("eps", eps))
    sums_dtype = x.dtype if x.dtype == residual.dtype else torch.float32
    quantized, sums = _quantize(x, prologue, dtype, block, scale, pow2, scale_dtype, sums_dtype)
    assert sums is not None
    return quantized, sums


@replayed
def gated_rms_norm_quantize(
    x: Tensor,
    gate: Tensor,
    weight: Tensor,
    *,
    eps: float = 1e-6,
    norm_before_gate: bool = True,
    activation: str = "silu",
    dtype: torch.dtype | None = None,
    block: Block = "row",
    scale: Tensor | float | None = None,
    pow2: bool = False,
    scale_dtype: torch.dtype = torch.float32,
) -> QTensor:
    """Quantise `norm(x) * activation(gate)`, or `norm(x * activation(gate))`.

    The norm is that of `rms_norm_quantize`. `activation` is "silu", also "swish", or "sigmoid".
    """
    check_rows("x", x)
    check_alike("gate", gate, "x", x)
    check_vector("weight", weight, "x", x)
    prologue = Prologue(
        gate=gate,
        weight=weight,
        eps=checked_eps("eps", eps),
        activation=checked_activation(activation, GATE_ACTIVATIONS),
        norm_before_gate=bool(norm_before_gate),
    )
    return _quantize(x, prologue, dtype, block, scale, pow2, scale_dtype)[0]


@replayed
def silu_mul_quantize(
    x: Tensor,
    *,
    dtype: torch.dtype | None = None,
    block: Block = "row",
    scale: Tensor | float | None = None,
    pow2: bool = False,
    scale_dtype: torch.dtype = torch.float32,
) -> QTensor:
    """Quantise `silu(gate) * up`, [..., C], for `x` of shape [..., 2C]: gate, then up.

    It is computed in float32 and rounded only to FP8. `dtype`, `block`, `scale` and `pow2` are
    `quantize`'s, and apply to the result's shape. There is no gradient.
    """
    gate, up = checked_halves("x", x)
    return _quantize(up, Prologue(gate=gate), dtype, block, scale, pow2, scale_dtype)[0]


def _quantize(
    x: Tensor,
    prologue: Prologue,
    dtype: torch.dtype | None,
    block: Block,
    scale: Tensor | float | None,
    pow2: bool,
    scale_dtype: torch.dtype,
    sums_dtype: torch.dtype | None = None,
) -> tuple[QTensor, Tensor | None]:
    scaling = checked_scaling(x, dtype, block, pow2, scale_dtype)
    block, pow2 = scaling.block, scaling.pow2
    given = Given(None if scale is None else given_scale("scale", scale, x, block, pow2))
    out = quantizer(x, scaling, given, prologue, (sums_dtype, None))
    return QTensor(out.data, out.scale, block), out.sums
