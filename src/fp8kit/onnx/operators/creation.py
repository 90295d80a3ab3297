"""Operators that make tensors from numbers. Nothing is copied from the host."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fp8kit.onnx.operators.arguments import Ints, along, axis_in, ints
from fp8kit.onnx.operators.context import Context
from fp8kit.onnx.operators.dtypes import bits
from fp8kit.onnx.operators.registry import operator
from fp8kit.onnx.runtime.narrowing import narrowed


@operator("ConstantOfShape", host_inputs=(0,), creates=True)
def constant_of_shape(shape: Ints, *, value: Tensor | None = None, context: Context) -> Tensor:
    value = torch.zeros((), dtype=torch.float32, device="cpu") if value is None else value
    value = narrowed(value, context.float_dtype)
    fill = bits(value)
    filled = torch.full(ints(shape), fill.item(), dtype=fill.dtype, device=context.device)
    return filled.view(value.dtype)


def _range_length(start: Tensor, limit: Tensor, delta: Tensor) -> int:
    if not delta.item():
        raise ValueError("Range's delta must not be 0.")
    if not start.is_floating_point():
        return max(0, -((int(start) - int(limit)) // int(delta)))
    # The difference is rounded to the type, as in onnxruntime.
    wide = torch.promote_types(start.dtype, torch.float32)
    steps = (limit.to(wide) - start.to(wide)).item() / delta.item()
    if not math.isfinite(steps):
        raise ValueError(f"Range needs finite bounds; got {start.item()} and {limit.item()}.")
    return max(0, math.ceil(steps))


@operator("Range", host_inputs=(0, 1, 2), creates=True, ignores=("stash_type",))
def number_range(start: Tensor, limit: Tensor, delta: Tensor, *, context: Context) -> Tensor:
    length, device = _range_length(start, limit, delta), context.device
    if not start.is_floating_point():
        end = int(start) + length * int(delta)
        return torch.arange(int(start), end, int(delta), dtype=start.dtype, device=device)
    values = torch.arange(length, dtype=torch.float64, device=device) * delta.item() + start.item()
    return values.to(context.dtype(start.dtype))


@operator("EyeLike")
def eye_like(x: Tensor, *, dtype: int = 0, k: int = 0, context: Context) -> Tensor:
    rows, columns = (torch.arange(size, device=x.device) for size in x.shape)
    return (rows[:, None] + k == columns).to(context.dtype(dtype) if dtype else x.dtype)


@operator("OneHot", host_inputs=(1,))
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    rank, classes = indices.ndim + 1, int(depth.item())
    axis = axis_in(axis, rank)
    indices = indices.long().unsqueeze(axis)
    indices = torch.where(indices < 0, indices + classes, indices)
    hot = indices == along(torch.arange(classes, device=indices.device), axis, rank)
    off, on = bits(values)
    return torch.where(hot, on, off).view(values.dtype)
