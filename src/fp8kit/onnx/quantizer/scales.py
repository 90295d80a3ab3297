"""The scale of each operand, and its values in FP8."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from fp8kit.encoding import encode, round_up_to_power_of_two, scale_for
from fp8kit.formats import SMALLEST_SCALE, Format
from fp8kit.onnx.quantizer.products import Operand, Product
from fp8kit.onnx.quantizer.shortcuts import Shortcut

# onnxruntime, by default, rounds a bias to an int32 in units of the two scales' product.
_MOST_BIAS_UNITS = 2.0**30
_MASK = -1e4  # an addend this low or lower hides a score


def channel_axis(operand: Operand, weight: Tensor) -> int | None:
    return None if operand.axis is None or weight.ndim < 2 else operand.axis % weight.ndim


def choose_scales(
    products: Iterable[Product],
    shortcuts: Iterable[Shortcut],
    limits: Mapping[str, float],
    constants: Mapping[str, Tensor],
    fmt: Format,
) -> dict[Operand, Tensor]:
    """Float32 scales on the CPU, shaped to broadcast. `limits` has each activation's range."""
    products = list(products)
    operands = [each for product in products for each in product.operands]
    amax = {
        operand: _weight_range(operand, constants[operand.name]).cpu()
        if operand.is_weight
        else torch.tensor(limits[operand.name], device="cpu")
        for operand in dict.fromkeys([*operands, *(each.operand for each in shortcuts)])
    }
    scales = {operand: scale_for(value, fmt) for operand, value in amax.items()}
    for product in products:
        first, second = product.operands
        if product.bias is not None and not first.is_weight:
            bias = constants[product.bias].cpu()
            scales[second] = _fit_for_bias(scales[second], amax[second], scales[first], bias)
    return scales


def to_codes(x: Tensor, scale: Tensor, fmt: Format) -> Tensor:
    # On a GPU, dividing by a scalar of the CPU would multiply by its reciprocal.
    return encode(x.float() / scale.to(x.device), fmt)


def rounded(x: Tensor, scale: Tensor, fmt: Format) -> Tensor:
    """What QuantizeLinear and DequantizeLinear make of `x`."""
    scale = scale.to(x.device)
    quotient = (x.float() / scale).clamp_(-fmt.max_value, fmt.max_value)
    return quotient.to(fmt.dtype).float().mul_(scale).to(x.dtype)


def _weight_range(operand: Operand, weight: Tensor) -> Tensor:
    if (axis := channel_axis(operand, weight)) is None:
        return weight.abs().max()
    return weight.abs().amax([each for each in range(weight.ndim) if each != axis], keepdim=True)


def _fit_for_bias(scale: Tensor, amax: Tensor, other_scale: Tensor, bias: Tensor) -> Tensor:
    """A scale under which onnxruntime keeps the bias.

    A power of two changes only values that underflow, and next to such a bias those are nothing.
    A channel of zeros gets the finest scale that will do, since 1 would round its bias coarsely.
    A mask must not raise a scale that it shares with the scores that it lets through.
    """
    bias = bias.double().nan_to_num(nan=0.0, posinf=0.0, neginf=0.0)
    if bias.numel() == scale.numel() and bias.squeeze().ndim < 2:
        bias = bias.abs().reshape(scale.shape)
    else:
        bias = bias.masked_fill(bias <= _MASK, 0).abs().max()
    needed = bias / (other_scale.double() * _MOST_BIAS_UNITS)
    scale = scale.masked_fill((amax == 0) & (bias > 0), SMALLEST_SCALE)
    return scale * round_up_to_power_of_two((needed / scale).clamp(1, 2.0**126).float())
