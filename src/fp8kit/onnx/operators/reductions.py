"""Reductions over axes, and running totals along one."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fp8kit.onnx.graph import Kernel
from fp8kit.onnx.operators.arguments import Ints, axes_in, axis_in, ints
from fp8kit.onnx.operators.dtypes import (
    at_least_float32,
    comparing,
    highest,
    lowest,
    on_bits,
    on_order,
)
from fp8kit.onnx.operators.registry import operator

# Reduces at least one axis, and keeps it with size 1.
Reducer = Callable[[Tensor, list[int]], Tensor]


def _reduction(
    name: str, adapter: Callable[[Kernel], Kernel] | None = None
) -> Callable[[Reducer], Reducer]:
    def register(reducer: Reducer) -> Reducer:
        @operator(name, host_inputs=(1,), adapter=adapter)
        def reduce(
            x: Tensor, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
        ) -> Tensor:
            if not x.ndim or (noop_with_empty_axes and not ints(axes)):
                # Steps other than the reduction, such as squaring, still apply.
                return reducer(x[None], [0])[0].to(x.dtype)
            chosen = sorted(set(axes_in(axes, x.ndim)))
            reduced = reducer(x, chosen).to(x.dtype)
            return reduced if keepdims else reduced.squeeze(chosen)

        return reducer

    return register


@_reduction("ReduceSum", on_bits)
def _sum(x: Tensor, axes: list[int]) -> Tensor:
    return x.sum(axes, keepdim=True)


@_reduction("ReduceMean")
def _mean(x: Tensor, axes: list[int]) -> Tensor:
    if x.is_floating_point():
        return x.mean(axes, keepdim=True)
    if x.dtype == torch.uint64:
        return x.double().mean(axes, keepdim=True)
    return _sum(x.long(), axes).div(
        math.prod(x.shape[each] for each in axes), rounding_mode="trunc"
    )


@_reduction("ReduceProd", on_bits)
def _product(x: Tensor, axes: list[int]) -> Tensor:
    x = at_least_float32(x) if x.is_floating_point() else x
    for axis in axes:
        x = x.prod(axis, keepdim=True)
    return x


@_reduction("ReduceMax", on_order)
def _largest(x: Tensor, axes: list[int]) -> Tensor:
    if not x.numel():
        return torch.full_like(_sum(x, axes), lowest(x.dtype), dtype=x.dtype)
    return x.amax(axes, keepdim=True)


@_reduction("ReduceMin", on_order)
def _smallest(x: Tensor, axes: list[int]) -> Tensor:
    if not x.numel():
        return torch.full_like(_sum(x, axes), highest(x.dtype), dtype=x.dtype)
    return x.amin(axes, keepdim=True)


@_reduction("ReduceL1")
def _sum_of_magnitudes(x: Tensor, axes: list[int]) -> Tensor:
    return _sum(x.abs() if x.dtype.is_signed else x.long(), axes)


@_reduction("ReduceSumSquare", on_bits)
def _sum_of_squares(x: Tensor, axes: list[int]) -> Tensor:
    return _sum((at_least_float32(x) if x.is_floating_point() else x).square(), axes)


@_reduction("ReduceL2")
def _length(x: Tensor, axes: list[int]) -> Tensor:
    return _sum_of_squares(at_least_float32(x), axes).sqrt()


@_reduction("ReduceLogSum")
def _log_of_sum(x: Tensor, axes: list[int]) -> Tensor:
    return _sum(at_least_float32(x), axes).log()


@_reduction("ReduceLogSumExp")
def _log_of_sum_of_exponentials(x: Tensor, axes: list[int]) -> Tensor:
    return at_least_float32(x).logsumexp(axes, keepdim=True)


def _position(
    find: Callable[..., Tensor], x: Tensor, axis: int, keepdims: int, last: int
) -> Tensor:
    if last:
        return x.shape[axis] - 1 - _position(find, x.flip(axis), axis, keepdims, 0)
    return find(x, axis, bool(keepdims))


@operator("ArgMax", adapter=comparing)
def arg_max(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    return _position(torch.argmax, x, axis, keepdims, select_last_index)


@operator("ArgMin", adapter=comparing)
def arg_min(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    return _position(torch.argmin, x, axis, keepdims, select_last_index)


def _running(
    scan: Callable[..., Tensor], neutral: int, x: Tensor, axis: int, exclusive: int, reverse: int
) -> Tensor:
    axis = axis_in(axis, x.ndim)
    if reverse:
        return _running(scan, neutral, x.flip(axis), axis, exclusive, 0).flip(axis)
    if exclusive and x.numel():
        x = x.roll(1, axis)
        x.select(axis, 0).fill_(neutral)
    return scan(at_least_float32(x) if x.is_floating_point() else x, axis).to(x.dtype)


@operator("CumSum", host_inputs=(1,), adapter=on_bits)
def running_sum(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return _running(torch.cumsum, 0, x, int(axis), exclusive, reverse)


@operator("CumProd", host_inputs=(1,), adapter=on_bits)
def running_product(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return _running(torch.cumprod, 1, x, int(axis), exclusive, reverse)
