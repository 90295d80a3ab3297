"""QuantizeLinear and DequantizeLinear, for FP8 and integers."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fp8kit.formats import FORMATS
from fp8kit.onnx.operators.arguments import along, axis_in
from fp8kit.onnx.operators.casts import check_types, converted, numbers
from fp8kit.onnx.operators.context import Context
from fp8kit.onnx.operators.dtypes import saturated
from fp8kit.onnx.operators.registry import operator
from fp8kit.onnx.runtime.narrowing import narrowed
from fp8kit.onnx.tensors import torch_dtype


def scale_shape(shape: Sequence[int], axis: int, block_size: int) -> tuple[int, ...]:
    """Of scales that change along `axis`: a vector, or in blocks a tensor of the data's rank."""
    if not block_size:
        return (shape[axis],)
    sizes = list(shape)
    sizes[axis] = -(-sizes[axis] // block_size)
    return tuple(sizes)


def _spread(values: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """Scales or zero points, shaped to broadcast over `x`."""
    if values.numel() == 1 and (values.ndim == 0 or not block_size):
        return values.reshape(())
    axis = axis_in(axis, x.ndim) if x.ndim > 1 else 0
    size, needed = x.shape[axis], scale_shape(x.shape, axis, block_size)
    if values.shape != needed:
        raise ValueError(
            f"The scale and zero point for shape {tuple(x.shape)}, axis {axis} and block size "
            f"{block_size} must have shape {needed}; got {tuple(values.shape)}."
        )
    if not block_size:
        return along(values, axis, x.ndim)
    return values.index_select(axis, torch.arange(size, device=values.device) // block_size)


@operator("QuantizeLinear", wide_inputs=(1,), check=check_types)
def quantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Tensor:
    """It divides in the type of the scale, or in `precision`, and keeps -0."""
    dtype = torch.uint8 if zero_point is None else zero_point.dtype
    dtype = torch_dtype(output_dtype) if output_dtype else dtype
    scale = _spread(numbers(scale), x, axis, block_size)
    division = torch_dtype(precision) if precision else scale.dtype
    division = division if division.is_floating_point else torch.float64
    quotient = x.to(division) / scale.to(division)
    zero = None if zero_point is None else _spread(numbers(zero_point), x, axis, block_size)
    if dtype in FORMATS:
        if zero is not None:  # adding 0 would turn -0 into 0, which subtracting it does not
            quotient = quotient.to(torch.promote_types(division, torch.float32)) - (0 - zero)
        return converted(quotient, dtype, saturate)
    steps = quotient.round().float()
    return saturated(steps if zero is None else steps + zero.float(), dtype)


@operator("DequantizeLinear", wide_inputs=(1,), check=check_types)
def dequantize_linear(
    x: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    context: Context,
) -> Tensor:
    scale = _spread(numbers(scale), x, axis, block_size)
    values = numbers(x).float()
    if zero_point is not None:
        values = values - _spread(numbers(zero_point).float(), x, axis, block_size)
    values = values * scale.float()
    dtype = torch_dtype(output_dtype) if output_dtype else scale.dtype
    return narrowed(values, context.float_dtype) if dtype == torch.float32 else values.to(dtype)


@operator("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    low, high = x.float().aminmax()
    low, width = low.clamp(max=0), high.clamp(min=0) - low.clamp(max=0)
    scale = (width / torch.full_like(width, 255)).masked_fill(width == 0, 1)
    zero_point = (-low / scale).round().clamp(0, 255).to(torch.uint8)
    return quantize_linear(x, scale, zero_point), scale, zero_point
