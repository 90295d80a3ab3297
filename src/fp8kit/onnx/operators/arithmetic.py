"""Arithmetic, comparisons and logic, element by element."""

from __future__ import annotations

from functools import reduce
from typing import Literal

import torch
from torch import Tensor

from fp8kit.encoding import decode
from fp8kit.formats import FORMATS
from fp8kit.onnx.operators.dtypes import SIGNED, bits, comparing, on_bits, on_order, ordered
from fp8kit.onnx.operators.registry import operator
from fp8kit.onnx.runtime.narrowing import narrowed

for _name in ("Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Ceil", "Cos", "Cosh", "Exp"):
    operator(_name)(getattr(torch, _name.lower()))
for _name in ("Floor", "Log", "Neg", "Reciprocal", "Round", "Sin", "Sinh", "Sqrt", "Tan", "Tanh"):
    operator(_name)(getattr(torch, _name.lower()))

operator("Not")(torch.logical_not)
operator("And")(torch.logical_and)
operator("Or")(torch.logical_or)
operator("Xor")(torch.logical_xor)

operator("Add", adapter=on_bits)(torch.add)
operator("Sub", adapter=on_bits)(torch.sub)
operator("Mul", adapter=on_bits)(torch.mul)
operator("Where", adapter=on_bits)(torch.where)
operator("BitwiseNot", adapter=on_bits)(torch.bitwise_not)
operator("BitwiseAnd", adapter=on_bits)(torch.bitwise_and)
operator("BitwiseOr", adapter=on_bits)(torch.bitwise_or)
operator("BitwiseXor", adapter=on_bits)(torch.bitwise_xor)

operator("Equal", adapter=comparing)(torch.eq)
operator("Less", adapter=comparing)(torch.lt)
operator("LessOrEqual", adapter=comparing)(torch.le)
operator("Greater", adapter=comparing)(torch.gt)
operator("GreaterOrEqual", adapter=comparing)(torch.ge)


@operator("Abs")
def absolute(x: Tensor) -> Tensor:
    return x if x.dtype in SIGNED else x.abs()


@operator("Sign")
def sign(x: Tensor) -> Tensor:
    if x.dtype in SIGNED:
        return bits(x).sign().abs().view(x.dtype)
    return torch.where(x.isnan(), x, x.sign())


@operator("Erf")
def erf(x: Tensor) -> Tensor:
    return x.erf().to(x.dtype)


@operator("IsNaN")
def is_nan(x: Tensor) -> Tensor:
    return (decode(x) if x.dtype in FORMATS else x).isnan()


@operator("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    x = decode(x) if x.dtype in FORMATS else x
    return (x.isneginf() & bool(detect_negative)) | (x.isposinf() & bool(detect_positive))


@operator("Div")
def divide(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype in SIGNED:
        return _unsigned_quotient(a, b).view(a.dtype)
    if a.is_floating_point():
        return a / b
    if not a.dtype.is_signed:
        return a // b
    return torch.where(b == -1, -a, a.div(_without_minus_one(b), rounding_mode="trunc"))


def _without_minus_one(divisor: Tensor) -> Tensor:
    """The lowest integer over -1 overflows, which on a CPU ends the process."""
    return divisor.masked_fill(divisor == -1, 1)


@operator("Mod")
def modulo(a: Tensor, b: Tensor, *, fmod: Literal[0, 1] = 0) -> Tensor:
    if a.dtype in SIGNED:
        return (bits(a) - _unsigned_quotient(a, b) * bits(b)).view(a.dtype)
    if a.is_floating_point():
        return a.fmod(b) if fmod else a.remainder(b).copysign(b)  # a zero has b's sign too
    b = _without_minus_one(b) if b.dtype.is_signed else b
    return a.fmod(b) if fmod else a.remainder(b)


def _unsigned_quotient(a: Tensor, b: Tensor) -> Tensor:
    """Half of `a` fits the signed type, and doubling its quotient falls short by at most one."""
    half = (bits(a) >> 1) & torch.iinfo(SIGNED[a.dtype]).max
    quotient = torch.where(bits(b) < 0, 0, half // bits(b) * 2)
    rest = (bits(a) - quotient * bits(b)).view(a.dtype)
    return quotient + (ordered(rest) >= ordered(b))


@operator("Pow", scalar_inputs=(1,))
def power(x: Tensor, exponent: Tensor) -> Tensor:
    if x.is_floating_point():
        if exponent.is_cpu and exponent.numel() == 1:
            # A number selects PyTorch's kernels for squares, cubes and roots.
            return x.pow(exponent.item())[(None,) * (exponent.ndim - x.ndim)]
        if exponent.dtype == x.dtype:
            return x.pow(exponent)
    elif exponent.is_cpu and not x.is_cpu:
        exponent = torch.full_like(exponent, exponent.item(), device=x.device)
    if x.is_floating_point() or exponent.is_floating_point():
        return x.double().pow(exponent.double()).to(x.dtype)
    return x.long().pow(exponent.long()).to(x.dtype)


@operator("BitShift")
def shift(x: Tensor, by: Tensor, *, direction: Literal["LEFT", "RIGHT"]) -> Tensor:
    width, signed, count = 8 * x.dtype.itemsize, bits(x), bits(by)
    outside = (count < 0) | (count >= width)
    count = count.masked_fill(outside, width - 1)
    if direction == "LEFT":
        return torch.where(outside, 0, signed << count).view(x.dtype)
    if x.dtype.is_signed:
        return signed >> count
    shifted = signed >> count
    if x.dtype in SIGNED:  # clear the copies of the top bit
        shifted = shifted & ~(torch.full_like(count, -2) << (width - 1 - count))
    return torch.where(outside, 0, shifted).view(x.dtype)


@operator("Max", adapter=on_order)
def maximum(*inputs: Tensor) -> Tensor:
    return reduce(torch.maximum, inputs)


@operator("Min", adapter=on_order)
def minimum(*inputs: Tensor) -> Tensor:
    return reduce(torch.minimum, inputs)


@operator("Sum")
def total(*inputs: Tensor) -> Tensor:
    return reduce(torch.add, inputs)


@operator("Mean")
def mean(*inputs: Tensor) -> Tensor:
    wide = torch.promote_types(inputs[0].dtype, torch.float32)
    return (total(*(each.to(wide) for each in inputs)) / len(inputs)).to(inputs[0].dtype)


@operator("Clip", scalar_inputs=(1, 2), adapter=on_order)
def clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    if low is None and high is None:
        return x
    if all(bound is None or bound.is_cpu for bound in (low, high)):
        return x.clamp(_bound(low, x.dtype), _bound(high, x.dtype))
    if low is not None:
        x = x.clamp(min=_bound(low, x.dtype)) if low.is_cpu else x.maximum(low.reshape(()))
    if high is not None:
        x = x.clamp(max=_bound(high, x.dtype)) if high.is_cpu else x.minimum(high.reshape(()))
    return x


def _bound(bound: Tensor | None, dtype: torch.dtype) -> float | None:
    return None if bound is None else narrowed(bound, dtype).to(dtype).item()
