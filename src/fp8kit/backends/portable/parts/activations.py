"""Activations inside kernels."""

import math

import triton
import triton.language as tl
from triton.language.extra import libdevice

from fp8kit.backends.portable.parts.floats import INTERPRETED

_LOG2_E = tl.constexpr(math.log2(math.e))
_SQRT_HALF = tl.constexpr(math.sqrt(0.5))
_GELU_SLOPE = tl.constexpr(math.sqrt(8 / math.pi))


@triton.jit
def activate(x, NAME: tl.constexpr):
    """Each keeps its relative accuracy in the negative tail."""
    if NAME == "silu":
        result = x * _sigmoid(x)
    elif NAME == "sigmoid":
        result = _sigmoid(x)
    elif NAME == "gelu":
        result = 0.5 * x * _erfc(x * -_SQRT_HALF)
    elif NAME == "gelu_tanh":
        result = x * _sigmoid(x * tl.fma(x * x, 0.044715 * _GELU_SLOPE, _GELU_SLOPE))
    else:
        tl.static_assert(NAME == "identity")
        result = x
    return result


@triton.jit
def quick_gelu(x):
    """Within 5e-7 of GELU, in a third of the instructions: Abramowitz and Stegun's 7.1.26."""
    size = tl.minimum(tl.abs(x), 16.0)  # or infinity would meet a factor of zero
    root = tl.rsqrt(tl.fma(size, 0.3275911 * _SQRT_HALF, 1.0))
    t = root * root
    series = tl.fma(t, 0.5 * 1.061405429, 0.5 * -1.453152027)
    series = tl.fma(t, series, 0.5 * 1.421413741)
    series = tl.fma(t, series, 0.5 * -0.284496736)
    series = tl.fma(t, series, 0.5 * 0.254829592)
    tail = t * series * tl.exp2(size * size * (-0.5 * _LOG2_E))
    return tl.fma(-size, tail, tl.maximum(x, 0.0, tl.PropagateNan.ALL))


@triton.jit
def _sigmoid(x):
    # The root is one instruction on every card, where a division is five to ten.
    root = tl.rsqrt(1.0 + tl.exp2(x * -_LOG2_E))
    return root * root


@triton.jit
def _erfc(x):
    # The interpreter has no libdevice.
    return (1.0 - tl.erf(x.to(tl.float64))).to(tl.float32) if INTERPRETED else libdevice.erfc(x)
