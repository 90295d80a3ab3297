"""FP8 codes inside kernels. FORMAT is a row of `fp8kit.formats`.

Triton's software casts misround and refuse formats that a card lacks, so codes travel as uint8
and are converted with integer arithmetic, except where one exact instruction does it. CONVERTER
says whose instructions a kernel may use; `converters.py` finds that out for a device.
"""

import triton
import triton.language as tl

from fp8kit.backends.portable.parts import amd_conversions
from fp8kit.backends.portable.parts.floats import to_bits

INTEGERS, NVIDIA, AMD_OCP, AMD_FNUZ = map(tl.constexpr, range(4))


@triton.jit
def encode(x, FORMAT: tl.constexpr, SATURATE: tl.constexpr, CONVERTER: tl.constexpr):
    """float32 to codes, to nearest even."""
    if CONVERTER == NVIDIA and SATURATE and not FORMAT.fnuz:
        converted = x.to(tl.float8e5 if FORMAT.has_infinity else tl.float8e4nv)
        codes = converted.to(tl.uint8, bitcast=True)
    elif CONVERTER == AMD_OCP + FORMAT.fnuz and SATURATE:
        # The instruction makes NaN of an overflow, and AMD does not say which code a NaN gets.
        clamped = tl.minimum(tl.maximum(x, -FORMAT.max_value), FORMAT.max_value)
        pair = amd_conversions.from_float32(clamped, FORMAT.mantissa_bits)
        codes = tl.where(x != x, FORMAT.nan_code, pair).to(tl.uint8)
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
def decode_natively(codes, FORMAT: tl.constexpr, CONVERTER: tl.constexpr):
    """As `decode`, by the card's own instruction if it has one. AMD's gives float32."""
    if CONVERTER == NVIDIA and not FORMAT.fnuz:
        typed = codes.to(tl.float8e5 if FORMAT.has_infinity else tl.float8e4nv, bitcast=True)
        values = typed.to(tl.float16)
    elif CONVERTER == AMD_OCP + FORMAT.fnuz:
        values = amd_conversions.to_float32(codes.to(tl.int32), 0, FORMAT.mantissa_bits)
    else:
        values = decode(codes, FORMAT)
    return values


@triton.jit
def _half(bits):
    return bits.to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def decode_words(words, FORMAT: tl.constexpr):
    """[rows, K / 4] words of four codes to [rows, K] float16, two codes in each operation."""
    words = words.to(tl.uint32)
    if FORMAT.bias > 15:  # E5M2FNUZ has no short way into float16
        even = tl.join(decode(words & 0xFF, FORMAT), decode((words >> 16) & 0xFF, FORMAT))
        odd = tl.join(decode((words >> 8) & 0xFF, FORMAT), decode(words >> 24, FORMAT))
    elif FORMAT.has_infinity:
        even, odd = _halves((words << 8) & 0xFF00FF00), _halves(words & 0xFF00FF00)
    else:
        magnitudes = words & 0x7F7F7F7F
        if FORMAT.fnuz:
            # Only 0x80 keeps its top bit here. Eight bits of ones then make a NaN in float16.
            nans = words & (0x80808080 - magnitudes) & 0x80808080
            magnitudes |= (nans >> 7) * 0xFF
        even = _e4m3_values(((magnitudes << 7) & 0x7F807F80) | ((words << 8) & 0x80008000), FORMAT)
        odd = _e4m3_values(((magnitudes >> 1) & 0x7F807F80) | (words & 0x80008000), FORMAT)
    return tl.join(even, odd).reshape(words.shape[0], 4 * words.shape[1])


@triton.jit
def decode_words_natively(words, FORMAT: tl.constexpr, CONVERTER: tl.constexpr):
    """As `decode_words`, by the card's own instruction if it has one. AMD's gives float32."""
    if CONVERTER == NVIDIA and not FORMAT.fnuz and not FORMAT.has_infinity:
        a, b, c, d = tl.inline_asm_elementwise(
            "{ .reg .b16 low, high; .reg .b32 pair; mov.b32 {low, high}, $4; "
            "cvt.rn.f16x2.e4m3x2 pair, low; mov.b32 {$0, $1}, pair; "
            "cvt.rn.f16x2.e4m3x2 pair, high; mov.b32 {$2, $3}, pair; }",
            "=h,=h,=h,=h,r", [words], (tl.float16, tl.float16, tl.float16, tl.float16), True, 1,
        )  # fmt: skip
        values = tl.join(tl.join(a, c), tl.join(b, d)).reshape(words.shape[0], 4 * words.shape[1])
    elif CONVERTER == AMD_OCP + FORMAT.fnuz:
        a = amd_conversions.to_float32(words, 0, FORMAT.mantissa_bits)
        b = amd_conversions.to_float32(words, 1, FORMAT.mantissa_bits)
        c = amd_conversions.to_float32(words, 2, FORMAT.mantissa_bits)
        d = amd_conversions.to_float32(words, 3, FORMAT.mantissa_bits)
        values = tl.join(tl.join(a, c), tl.join(b, d)).reshape(words.shape[0], 4 * words.shape[1])
    else:
        values = decode_words(words, FORMAT)
    return values


@triton.jit
def decode_pairs(pairs, FORMAT: tl.constexpr, DTYPE: tl.constexpr, CONVERTER: tl.constexpr):
    """[rows, K / 2] pairs of codes to [rows, K] values: in DTYPE if that is quick, or float16."""
    if CONVERTER == NVIDIA and FORMAT.mantissa_bits == 3:
        bits = tl.inline_asm_elementwise(
            _pair_decoder(FORMAT.bias, FORMAT.fnuz, DTYPE == tl.bfloat16),
            "=r,h", [pairs], tl.int32, True, 1,
        )  # fmt: skip
        values = tl.join(bits.to(tl.int16), (bits >> 16).to(tl.int16)).to(DTYPE, bitcast=True)
    else:
        values = tl.join(decode(pairs & 0xFF, FORMAT), decode((pairs >> 8) & 0xFF, FORMAT))
    return values.reshape(pairs.shape[0], 2 * pairs.shape[1])


@triton.constexpr_function
def _pair_decoder(bias: int, fnuz: bool, is_bfloat16: bool) -> str:
    """PTX for two E4M3 codes. Only OCP to float16 has an instruction.

    Otherwise each code spreads its sign over a second byte and moves to the wider type's places,
    and a product corrects the bias. A comparison gives all ones for NaN's code: a NaN to add.
    """
    if not (fnuz or is_bfloat16):
        return "cvt.rn.f16x2.e4m3x2 $0, $1;"
    kind, mantissa_bits, own_bias = ("bf16x2", 7, 127) if is_bfloat16 else ("f16x2", 10, 15)
    shift, both = mantissa_bits - 3, 0x10001
    magnitude, factor = 0x7F << shift, (2 * own_bias - bias) << mantissa_bits
    tested, nan = "abs.f16x2 t, x", magnitude
    if fnuz:  # whose NaN has become -0, which equals 0; so it is tested as -1
        tested, nan = f"xor.b32 t, x, {0x3C00 * both}", 0xBC00
    return f"""{{ .reg .b32 x, t, nan, factor;
        mov.b32 nan, {nan * both}; mov.b32 factor, {factor * both};
        cvt.u32.u16 x, $1; prmt.b32 x, x, 0, 0x9180; shl.b32 x, x, {shift};
        and.b32 x, x, {(0x8000 | magnitude) * both}; {tested}; set.eq.u32.f16x2 t, t, nan;
        fma.rn.{kind} $0, x, factor, t; }}"""


@triton.jit
def _e4m3_values(pairs, FORMAT: tl.constexpr):
    values = _halves(pairs) * 2.0 ** (15 - FORMAT.bias)
    if not FORMAT.fnuz:
        # NaN has come out as 480. Times 140 that overflows float16, while 448 does not.
        values += values * tl.full((), 140, tl.float16) * 0.0
    return values


@triton.jit
def _halves(pairs):
    return tl.join(_half(pairs), _half(pairs >> 16))
