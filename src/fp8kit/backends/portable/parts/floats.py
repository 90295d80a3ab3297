"""Wide floats inside kernels: loads, stores and arithmetic that the interpreter gets right too."""

import triton
import triton.language as tl

from fp8kit.formats import LARGEST_SCALE, SMALLEST_SCALE

# The interpreter truncates when it makes bfloat16, and its fma rounds twice.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
LARGEST = tl.constexpr(LARGEST_SCALE)
SMALLEST_NORMAL = tl.constexpr(SMALLEST_SCALE)


@triton.jit
def from_bits(bits):
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def to_bits(x):
    return x.to(tl.int32, bitcast=True)


@triton.jit
def nan():
    # From bits, because Triton checks that a global constant still equals itself.
    return from_bits(tl.cast(0x7FFFFFFF, tl.int32))


@triton.jit
def to_float32(x):
    """Exact from 16 bits. From float64 it rounds to odd, so that no false tie appears."""
    if x.dtype == tl.float64:
        nearest = x.to(tl.float32)
        back = nearest.to(tl.float64)
        truncated = to_bits(nearest) - (tl.abs(back) > tl.abs(x)).to(tl.int32)
        result = from_bits(truncated | (back != x).to(tl.int32))
    elif INTERPRETED and x.dtype == tl.bfloat16:
        result = from_bits(x.to(tl.uint16, bitcast=True).to(tl.int32) << 16)
    else:
        result = x.to(tl.float32)
    return result


@triton.jit
def round_to(x, DTYPE: tl.constexpr):
    """float32 to an output type, to nearest even."""
    if INTERPRETED and tl.bfloat16 == DTYPE:
        bits = to_bits(x)
        rounded = tl.where(x != x, 0x7FFF, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        result = rounded.to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        result = x.to(DTYPE)
    return result


@triton.jit
def convert_exactly(x, DTYPE: tl.constexpr):
    """Values that DTYPE holds exactly, as operands for `tl.dot`."""
    if INTERPRETED:  # whose bfloat16 products are garbage
        result = to_float32(x)
    elif x.dtype != DTYPE and DTYPE == tl.bfloat16:
        # Most AMD cards round to bfloat16 in software, and there is nothing to round.
        result = (to_bits(x.to(tl.float32)) >> 16).to(tl.int16).to(DTYPE, bitcast=True)
    else:
        result = x.to(DTYPE)
    return result


@triton.jit
def _shift_for(scale):
    """Moves a scale into [2, 4), where neither its reciprocal nor a remainder underflows."""
    return from_bits((255 << 23) - (to_bits(scale) & (255 << 23)))


@triton.jit
def reciprocal_for(scale):
    return tl.div_rn(-1.0, scale * _shift_for(scale))


@triton.jit
def divide(x, scale, reciprocal, MAY_OVERFLOW: tl.constexpr):
    """The correctly rounded `x / scale`, for a normal `scale`; NaN where `x` is not finite.

    One reciprocal for each scale and a correction for each element cost half of a true division.
    Quotients far beyond every FP8 format come out smaller, but still beyond them.
    """
    if INTERPRETED or x.dtype == tl.float64:
        result = tl.where(x - x == 0, to_float32(x / scale.to(x.dtype)), nan())
    else:
        shift = _shift_for(scale)
        divisor = scale * shift
        # Negated, like the reciprocal, so that the sums below keep the sign of a zero.
        dividend = x * (shift * -1.0)
        if MAY_OVERFLOW:
            bounded = tl.minimum(tl.maximum(dividend, -(2.0**20)), 2.0**20)
            dividend = tl.where(tl.abs(x) <= LARGEST, bounded, nan())
        estimate = dividend * reciprocal
        remainder = tl.fma(estimate, divisor, dividend)
        result = tl.fma(remainder, reciprocal, estimate)
    return result


@triton.jit
def divide_roughly(x, scale):
    """As `divide`, but the last bit may be wrong, and a quotient that overflows is infinite."""
    return tl.fma(x, 0.0, x) * tl.div_rn(tl.full(scale.shape, 1.0, tl.float32), scale)
