"""From magnitudes to scales, inside the quantising kernels."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from fp8kit.backends.portable.parts.floats import (
    INTERPRETED,
    LARGEST,
    SMALLEST_NORMAL,
    from_bits,
    to_bits,
)
from fp8kit.formats import FORMATS
from fp8kit.scales import Scaling


class Bounds(NamedTuple):
    amax_floor: float
    amax_limit: float
    top: float


def bounds_argument(scaling: Scaling) -> Bounds:
    # Under a floor on the scales, zeros must not get the scale 1.
    least = 0.0 if scaling.scale_floor is None else SMALLEST_NORMAL.value
    top = scaling.top or FORMATS[scaling.dtype].top
    return Bounds(*map(float, (scaling.amax_floor or least, scaling.amax_limit or math.inf, top)))


@triton.jit
def finite_amax(x, ROWS_SHARE: tl.constexpr, COLS_SHARE: tl.constexpr):
    if x.dtype == tl.float64:
        # A magnitude that float32 cannot hold must not look like zero or infinity.
        bounded = tl.minimum(tl.maximum(tl.abs(x), SMALLEST_NORMAL), LARGEST)
        amax = tl.where((x - x == 0) & (x != 0), bounded, 0.0).to(tl.float32)
    elif INTERPRETED:  # whose maximum keeps a NaN
        amax = tl.where(tl.abs(x) <= LARGEST, tl.abs(x), 0.0)
    else:
        # Infinity becomes NaN, which a maximum ignores. That costs less than to test and select.
        amax = tl.abs(tl.fma(x, 0.0, x))
    if COLS_SHARE:
        amax = tl.max(amax, 1, keep_dims=True)
    if ROWS_SHARE:
        amax = tl.max(amax, 0, keep_dims=True)
    return tl.maximum(amax, 0.0)


@triton.jit
def raise_amax(pointers, amax, mask):
    """Non-negative floats order as their bits do, and an integer maximum is repeatable."""
    tl.atomic_max(pointers.to(tl.pointer_type(tl.int32)), to_bits(amax), mask=mask, sem="relaxed")


@triton.jit
def scale_for(amax, bounds, APPROXIMATE: tl.constexpr = False):
    amax = tl.minimum(tl.maximum(amax, bounds.amax_floor), bounds.amax_limit)
    scale = amax * (1.0 / bounds.top) if APPROXIMATE else tl.div_rn(amax, bounds.top)
    return tl.where(amax == 0, 1.0, tl.maximum(scale, SMALLEST_NORMAL))


@triton.jit
def dynamic_scale(amax, bounds, amax_limit_ptr, scale_floor, POW2: tl.constexpr):
    if amax_limit_ptr is not None:
        limit = tl.load(amax_limit_ptr)
        amax = tl.where(limit < amax, limit, amax)
    scale = scale_for(amax, bounds)
    if POW2:
        scale = power_of_two_above(scale)
    if scale_floor is not None:
        scale = tl.maximum(scale, scale_floor)
    return scale


@triton.jit
def is_usable(scale):
    return (scale >= SMALLEST_NORMAL) & (scale <= LARGEST)


@triton.jit
def power_of_two_above(scale):
    return tl.where(is_usable(scale), from_bits((to_bits(scale) + 0x7FFFFF) & (255 << 23)), scale)


@triton.jit
def store_scale(pointers, scale, mask):
    if pointers.dtype.element_ty == tl.uint8:  # E8M0
        scale = (to_bits(scale) >> 23).to(tl.uint8)
    tl.store(pointers, scale, mask)
