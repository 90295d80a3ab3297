"""FP8 codes inside kernels. FORMAT is a row of `fp8kit.formats`.

Triton's software casts misround and refuse formats that a card lacks, so codes travel as uint8
and are converted with integer arithmetic, except where one exact instruction does it.
"""

import triton
import triton.language as tl

from fp8kit.backends.portable.floats import to_bits


@triton.jit
def encode(x, FORMAT: tl.constexpr, SATURATE: tl.constexpr, EXACT_CONVERT: tl.constexpr):
    """float32 to codes, to nearest even."""
    if EXACT_CONVERT and SATURATE and not FORMAT.fnuz:
        converted = x.to(tl.float8e5 if FORMAT.has_infinity else tl.float8e4nv)
        codes = converted.to(tl.uint8, bitcast=True)
    else:
        codes = _encode_with_integers(x, FORMAT, SATURATE)
    return codes


@triton.jit
def _encode_with_integers(x, FORMAT: tl.constexpr, SATURATE: tl.constexpr):
    DROPPED: tl.constexpr = 23 - FORMAT.mantissa_bits
    magnitude = tl.minimum(tl.abs(x), 2 * FORMAT.max_value)
    bits = to_bits(magnitude)
    rounded = (bits + ((1 << (DROPPED - 1)) - 1) + ((bits >> DROPPED) & 1)) >> DROPPED
    normal = rounded - ((127 - FORMAT.bias) << FORMAT.mantissa_bits)
    # Adding a number whose last bit is worth one subnormal step makes the hardware round.
    subnormal = to_bits(magnitude + 2.0 ** (24 - FORMAT.bias - FORMAT.mantissa_bits)) & 0xFF
    codes = tl.where(magnitude < 2.0 ** (1 - FORMAT.bias), subnormal, normal)

    is_nan = x != x
    if SATURATE:
        codes = tl.minimum(codes, FORMAT.max_code)
    elif FORMAT.has_infinity:
        codes = tl.minimum(codes, FORMAT.max_code + 1)
    else:
        is_nan |= codes > FORMAT.max_code
    sign = (to_bits(x) >> 24) & 0x80
    if FORMAT.fnuz:
        sign = tl.where(codes == 0, 0, sign)
    return tl.where(is_nan, FORMAT.nan_code, codes | sign).to(tl.uint8)


@triton.jit
def decode(codes, FORMAT: tl.constexpr):
    """Codes to float16, which holds every value of every format."""
    wide = codes.to(tl.int32)
    magnitude = wide & 0x7F
    bits = ((wide & 0x80) << 8) | (magnitude << (10 - FORMAT.mantissa_bits))
    if FORMAT.fnuz:
        bits = tl.where(wide == FORMAT.nan_code, 0x7E00, bits)
    elif not FORMAT.has_infinity:
        bits = tl.where(magnitude == FORMAT.nan_code, 0x7E00, bits)
    values = _half(bits) * 2.0 ** (15 - FORMAT.bias)
    if FORMAT.bias > 15:
        # The top exponent is finite here, but means infinity in float16.
        values = tl.where(magnitude >= 0x7C, _half(bits - 0x400), values)
    return values


@triton.jit
def _half(bits):
    return bits.to(tl.int16).to(tl.float16, bitcast=True)
