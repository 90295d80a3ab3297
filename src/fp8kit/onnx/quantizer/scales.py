"""The scale of each operand, and its values in FP8."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from fp8kit.encoding import encode, scale_for
from fp8kit.formats import Format
from fp8kit.onnx.quantizer.products import Operand, Product
from fp8kit.onnx.quantizer.shortcuts import Shortcut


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
    operands = [each for product in products for each in product.operands]
    amax = {
        operand: _weight_range(operand, constants[operand.name]).cpu()
        if operand.is_weight
        else torch.tensor(limits[operand.name], device="cpu")
        for operand in dict.fromkeys([*operands, *(each.operand for each in shortcuts)])
    }
    return {operand: scale_for(value, fmt) for operand, value in amax.items()}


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
