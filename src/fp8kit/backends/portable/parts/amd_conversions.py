"""The FP8 conversions of gfx942, gfx950 and gfx12, each of which knows only its own encoding.

They are called as LLVM's intrinsics. Triton's casts use them on only some cards, and in inline
assembly the compiler would not see the waits that they need.
"""

import triton
import triton.language as tl
from triton.language import core


@core.extern
def _intrinsic(name, arguments, result, _semantic=None):
    signatures = {tuple(each.dtype for each in arguments): (f"llvm.amdgcn.{name.value}", result)}
    return core.extern_elementwise("", "", list(arguments), signatures, True, _semantic=_semantic)


@triton.jit
def from_float32(x, MANTISSA_BITS: tl.constexpr):
    """The low byte is the code, rounded to nearest even."""
    arguments = x, x, x.to(tl.int32, bitcast=True), tl.full((), False, tl.int1)
    NAME: tl.constexpr = "cvt.pk.fp8.f32" if MANTISSA_BITS == 3 else "cvt.pk.bf8.f32"
    return _intrinsic(NAME, arguments, tl.int32)


@triton.jit
def to_float32(words, BYTE: tl.constexpr, MANTISSA_BITS: tl.constexpr):
    arguments = words, tl.full((), BYTE, tl.int32)
    NAME: tl.constexpr = "cvt.f32.fp8" if MANTISSA_BITS == 3 else "cvt.f32.bf8"
    return _intrinsic(NAME, arguments, tl.float32)
