"""Changes of type. FP8 codes come from `fp8kit.cast`, so their bytes are the same everywhere."""

from __future__ import annotations

from typing import Literal

import torch
from torch import Tensor

from fp8kit.encoding import decode, wide_scale
from fp8kit.formats import E8M0_NAN, FORMATS
from fp8kit.onnx.graph import Node
from fp8kit.onnx.operators.context import Context
from fp8kit.onnx.operators.registry import operator
from fp8kit.onnx.tensors import torch_dtype
from fp8kit.ops.quantize.cast import cast as cast_to_fp8

RoundMode = Literal["up", "down", "nearest"]
_E8M0_BIAS = 127


def numbers(x: Tensor) -> Tensor:
    """`x` itself, or the float32 values of 8-bit floats."""
    return decode(x) if x.dtype in FORMATS else wide_scale(x)


def converted(x: Tensor, dtype: torch.dtype, saturate: int = 1, round_mode: str = "up") -> Tensor:
    if x.dtype == dtype and not (saturate and dtype == torch.float8_e5m2):  # which has infinities
        return x
    x = numbers(x)
    if dtype in FORMATS:
        # Integers too large for float32 to hold exactly overflow every format anyway.
        return cast_to_fp8(
            x if x.is_floating_point() else x.float(), dtype, saturate=bool(saturate)
        )
    if dtype == torch.float8_e8m0fnu:
        return _to_power_of_two(x.double(), saturate, round_mode)
    return x.to(dtype)


def _to_power_of_two(x: Tensor, saturate: int, round_mode: str) -> Tensor:
    """E8M0 has no sign and no zero."""
    smallest, largest = 2.0**-_E8M0_BIAS, 2.0**_E8M0_BIAS
    inside = x.abs().clamp(smallest, largest)
    fraction, exponent = torch.frexp(inside)  # the fraction is from 0.5 to 1
    codes = exponent + (_E8M0_BIAS - 1)
    if round_mode != "down":
        codes = codes + (fraction > 0.5 if round_mode == "up" else fraction >= 0.75)
    invalid = x.isnan() if saturate else inside != x.abs()
    return codes.masked_fill(invalid, E8M0_NAN).to(torch.uint8).view(torch.float8_e8m0fnu)


def check_types(node: Node) -> None:
    """Refuses an attribute that names a type which PyTorch cannot hold."""
    for name in ("to", "output_dtype", "precision"):
        if node.attributes.get(name):
            torch_dtype(node.attributes[name])


@operator("Cast", check=check_types)
def cast(
    x: Tensor, *, to: int, saturate: int = 1, round_mode: RoundMode = "up", context: Context
) -> Tensor:
    return converted(x, context.dtype(to), saturate, round_mode)


@operator("CastLike", type_inputs=(1,))
def cast_like(
    x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: RoundMode = "up"
) -> Tensor:
    return converted(x, like.dtype, saturate, round_mode)
