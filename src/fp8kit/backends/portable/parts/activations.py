"""Activations inside kernels."""

import math

import triton
import triton.language as tl
from triton.language.extra import libdevice

from fp8kit.backends.portable.parts.floats import INTERPRETED, round_to, to_float32

_LOG2_E = tl.constexpr(math.log2(math.e))
_SQRT_HALF = tl.constexpr(math.sqrt(0.5))
_GELU_SLOPE = tl.constexpr(math.sqrt(8 / math.pi))
_NORMAL_PEAK = tl.constexpr(1 / math.sqrt(2 * math.pi))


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
    elif NAME == "relu" or NAME == "relu2":
        result = tl.maximum(x, 0.0, tl.PropagateNan.ALL)
        if NAME == "relu2":
            result *= result
    else:
        tl.static_assert(NAME == "identity")
        result = x
    return result


@triton.jit
def _slope(x, NAME: tl.constexpr):
    if NAME == "silu":
        sigmoid = _sigmoid(x)
        result = sigmoid * tl.fma(x, 1.0 - sigmoid, 1.0)
    elif NAME == "gelu":
        result = 0.5 * _erfc(x * -_SQRT_HALF) + x * _NORMAL_PEAK * tl.exp2(x * x * (-0.5 * _LOG2_E))
    elif NAME == "gelu_tanh":
        sigmoid = _sigmoid(x * tl.fma(x * x, 0.044715 * _GELU_SLOPE, _GELU_SLOPE))
        inner_slope = tl.fma(x * x, 3 * 0.044715 * _GELU_SLOPE, _GELU_SLOPE)
        result = sigmoid + sigmoid * (1.0 - sigmoid) * x * inner_slope
    elif NAME == "relu":
        result = tl.where(x > 0, 1.0, activate(x, "relu"))
    else:
        result = 2.0 * activate(x, "relu")
    return result


@triton.jit
def _factors(gate, up, ACTIVATION: tl.constexpr):
    """The clamped gate, its function, and what that is multiplied by."""
    FUNCTION: tl.constexpr = ACTIVATION.function
    if ACTIVATION.limit is not None:
        gate = tl.minimum(gate, ACTIVATION.limit, tl.PropagateNan.ALL)
        up = tl.minimum(up, ACTIVATION.limit, tl.PropagateNan.ALL)
        up = tl.maximum(up, -ACTIVATION.limit, tl.PropagateNan.ALL)
    if ACTIVATION.alpha != 1:
        function = gate * _sigmoid(gate * ACTIVATION.alpha)
    else:
        function = activate(gate, FUNCTION)
    if ACTIVATION.shift != 0:
        up += ACTIVATION.shift
    return gate, function, up if ACTIVATION.gated else 1.0


@triton.jit
def expert_activation(gate, up, DTYPE: tl.constexpr, ACTIVATION: tl.constexpr):
    """An `Activation` in float32, rounded to DTYPE whether or not it is stored as that."""
    _, function, factor = _factors(gate, up, ACTIVATION)
    return to_float32(round_to(function * factor, DTYPE))


@triton.jit
def expert_slopes(gate, up, grad, ACTIVATION: tl.constexpr):
    """The gradients of the gate and of up."""
    FUNCTION: tl.constexpr = ACTIVATION.function
    clamped, function, factor = _factors(gate, up, ACTIVATION)
    by_gate = grad * _slope(clamped * ACTIVATION.alpha, FUNCTION) * factor
    by_up = grad * function
    if ACTIVATION.limit is not None:
        by_gate = tl.where(gate > ACTIVATION.limit, 0.0, by_gate)
        by_up = tl.where(tl.abs(up) > ACTIVATION.limit, 0.0, by_up)
    return by_gate, by_up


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
