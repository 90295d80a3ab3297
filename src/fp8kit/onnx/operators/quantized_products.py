"""ONNX's products of 8-bit operands. They are summed in float64, which is exact for integers."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from fp8kit.formats import FORMATS
from fp8kit.onnx.operators.arguments import along
from fp8kit.onnx.operators.casts import converted, numbers
from fp8kit.onnx.operators.convolutions import conv
from fp8kit.onnx.operators.dtypes import saturated
from fp8kit.onnx.operators.registry import operator
from fp8kit.onnx.operators.windows import AutoPad


def _spread(values: Tensor, x: Tensor, axis: int) -> Tensor:
    """A vector runs along `axis` of `x`."""
    values = numbers(values).double()
    return along(values, axis % x.ndim, x.ndim) if values.ndim == 1 else values


def _centred(x: Tensor, zero_point: Tensor | None, axis: int) -> Tensor:
    values = numbers(x).double()
    return values if zero_point is None else values - _spread(zero_point, x, axis)


def _requantized(values: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    steps, zero = values / scale.reshape(()), numbers(zero_point).reshape(())
    if zero_point.dtype in FORMATS:
        return converted(steps + zero, zero_point.dtype)
    return saturated(steps.round() + zero, zero_point.dtype)


@operator("MatMulInteger")
def integer_matmul(
    a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None
) -> Tensor:
    return (_centred(a, a_zero, -2) @ _centred(b, b_zero, -1)).long().int()


@operator("QLinearMatMul", wide_inputs=(1, 4, 6))
def quantized_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    scale: Tensor,
    zero_point: Tensor,
) -> Tensor:
    left = _centred(a, a_zero, -2) * _spread(a_scale, a, -2)
    right = _centred(b, b_zero, -1) * _spread(b_scale, b, -1)
    return _requantized(left @ right, scale, zero_point)


@operator("ConvInteger", ignores=("kernel_shape",))
def integer_conv(
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    operands = _centred(x, x_zero, 1), _centred(weight, weight_zero, 0)
    y = conv(
        *operands, auto_pad=auto_pad, dilations=dilations, group=group, pads=pads, strides=strides
    )
    return y.round().long().int()  # cuDNN may take a Fourier transform, which is not exact


@operator("QLinearConv", wide_inputs=(1, 4, 6), ignores=("kernel_shape",))
def quantized_conv(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero: Tensor,
    scale: Tensor,
    zero_point: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    operands = x, weight, x_zero, weight_zero
    sums = integer_conv(
        *operands, auto_pad=auto_pad, dilations=dilations, group=group, pads=pads, strides=strides
    )
    sums = sums if bias is None else sums + along(bias, 1, sums.ndim)
    factor = x_scale.reshape(()).double() * _spread(weight_scale, sums, 1)
    return _requantized(sums * factor, scale, zero_point)
