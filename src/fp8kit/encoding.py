"""Floats to FP8 codes and back, and the scale rule, in plain PyTorch.

This defines the bytes that every backend must produce. PyTorch's own cast is used only on finite
values in range, where all its versions agree.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fp8kit.blocks import Extent, spread
from fp8kit.formats import E8M0, FORMATS, LARGEST_SCALE, SMALLEST_SCALE, Format

_MANTISSA_MASK = 0x7FFFFF


def encode(x: Tensor, fmt: Format, *, saturate: bool = True) -> Tensor:
    """Round once, to nearest even."""
    x = _narrow_to_odd(x) if x.dtype == torch.float64 else x.float()
    codes = x.clamp(-fmt.max_value, fmt.max_value).to(fmt.dtype).view(torch.uint8)
    if not saturate:
        overflow = _overflows(x.abs(), fmt)
        codes = torch.where(overflow, codes + 1 if fmt.has_infinity else fmt.nan_code, codes)
    return codes.masked_fill(x.isnan(), fmt.nan_code).view(fmt.dtype)


def decode(data: Tensor) -> Tensor:
    """The float32 value of each code."""
    values: Tensor = (_traced_decode if torch.compiler.is_compiling() else _decode)(data.detach())
    return values


def wide_scale(scale: Tensor) -> Tensor:
    """In float32, which holds every E8M0 value. PyTorch has no arithmetic for that type."""
    return decode(scale) if scale.dtype == E8M0 else scale


def plain_scale(scale: Tensor) -> Tensor:
    """E8M0 as bytes, which Triton takes, no library casts, and every collective can send."""
    return scale.view(torch.uint8) if scale.dtype == E8M0 else scale


def _decode(data: Tensor) -> Tensor:
    return data.to(torch.float32, memory_format=torch.contiguous_format)


# Opaque, because Inductor would hand the format to Triton, which refuses those that a card lacks.
_traced_decode = torch.library.custom_op("fp8kit::decode", _decode, mutates_args=())
_traced_decode.register_fake(_decode)


def scaled_values(
    data: Tensor, scale: Tensor, extents: Sequence[Extent], dtype: torch.dtype
) -> Tensor:
    """A finite code that `dtype` cannot hold becomes its largest value."""
    codes = decode(data).to(torch.promote_types(dtype, torch.float32))
    scale = wide_scale(scale)
    # The clamp below would pass an infinite scale off as a finite value.
    values = codes * spread(scale.masked_fill(scale.isinf(), math.nan), extents, data.shape)
    largest = torch.finfo(dtype).max
    clamped = values.clamp(-largest, largest)
    if FORMATS[data.dtype].has_infinity:
        clamped = torch.where(codes.isinf(), values, clamped)
    return clamped.to(dtype)


def finite_magnitudes(x: Tensor) -> Tensor:
    """|x|, with zero in the place of NaN and infinity."""
    return x.abs().nan_to_num_(nan=0.0, posinf=0.0)


def scale_for(amax: Tensor, fmt: Format, top: float | None = None, zero: float = 1.0) -> Tensor:
    """The float32 scale that puts `amax` at `top`, or at the format's own. Zeros get `zero`."""
    amax32 = amax.float().clamp(max=LARGEST_SCALE)
    # Dividing by a Python number would multiply by its reciprocal on a GPU.
    scale = (amax32 / torch.full_like(amax32, top or fmt.top)).clamp(min=SMALLEST_SCALE)
    return scale.masked_fill(amax == 0, zero)


def is_usable_scale(scale: Tensor) -> Tensor:
    return (scale >= SMALLEST_SCALE) & (scale <= LARGEST_SCALE)


def round_up_to_power_of_two(scale: Tensor) -> Tensor:
    """Exact, unlike `ceil(log2(scale))`. Unusable scales stay as they are."""
    rounded = ((scale.view(torch.int32) + _MANTISSA_MASK) & ~_MANTISSA_MASK).view(torch.float32)
    return torch.where(is_usable_scale(scale), rounded, scale)


def encode_quotient(x: Tensor, scale: Tensor, fmt: Format) -> Tensor:
    """Encode `x / scale`. Finite overflow saturates; what was not finite becomes NaN."""
    return encode((x / scale).masked_fill(~x.isfinite(), math.nan), fmt)


def _overflows(magnitude: Tensor, fmt: Format) -> Tensor:
    step = 2.0 ** ((fmt.max_code >> fmt.mantissa_bits) - fmt.bias - fmt.mantissa_bits)
    midpoint = fmt.max_value + step / 2
    return magnitude >= midpoint if fmt.max_code % 2 else magnitude > midpoint


def _narrow_to_odd(x: Tensor) -> Tensor:
    """float64 to float32, with the last bit set if inexact, so that no false tie appears."""
    nearest = x.float()
    truncated = nearest.view(torch.int32) - (nearest.double().abs() > x.abs()).int()
    return (truncated | (nearest.double() != x).int()).view(torch.float32)
