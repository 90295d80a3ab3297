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

    `dtype`, `block`, `scale`, `pow2` and `scale_dtype` are `quantize`'s. There is no gradient.
    Inputs are bfloat16, float16 or float32, in any mix, with any width and strides. Loads are
    widest where the last axis is contiguous, and its length, the other strides and the address are
    multiples of 16. Up to 16384 columns take one pass over memory: by row, in (1, c) blocks where c
    is a power of two from 16 up, or with a given "tensor" scale. The rest take two or three.

    It is computed in float32 and rounded only to FP8. So the bfloat16 row [23, 14] gets the codes
    [448, 288], where a bfloat16 norm followed by `quantize` gives [448, 256]. Every code is within
    one step of float64's. With varied weights, at most 0.1% differ. When all weights are equal, one
    bfloat16 quotient in 200 is an exact tie, and up to 0.2% differ. Those codes, and the last bits
    of a scale, may also differ between cards, but not between runs.

    A row whose sum of squares is not finite in float32 becomes NaN. A NaN or infinity in `x` does
    that, and so does a magnitude above 1.8e19. With `eps=0` a row of zeros is NaN too, and on a GPU
    so may be one whose root mean square is below 1e-19. The norm's factor is applied last, so `x *
    weight` must itself be within float32's range. Any other result that is not finite is stored as
    NaN and harms no neighbour.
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

    The norm is that of `rms_norm_quantize`, and `norm_before_gate` chooses the first form.
    `activation` is "silu", also "swish", or "sigmoid". The sigmoid of an infinite gate is 0 or 1.
    `x * weight * activation(gate)` must be within float32's range.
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

    It takes one pass over memory with given scales, or with blocks of up to 32768 elements, each
    side rounded up to a power of two. Inputs are as in `rms_norm_quantize`.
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
