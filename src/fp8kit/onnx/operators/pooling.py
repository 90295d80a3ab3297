"""Pooling over windows and over whole images."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8kit.onnx.graph import Node
from fp8kit.onnx.operators.arguments import wants
from fp8kit.onnx.operators.dtypes import at_least_float32, lowest
from fp8kit.onnx.operators.registry import operator
from fp8kit.onnx.operators.windows import AutoPad, Window, padded, unfolded, window_over

_MAX_POOLS = {3: F.max_pool1d, 4: F.max_pool2d, 5: F.max_pool3d}
_AVERAGE_POOLS = {3: F.avg_pool1d, 4: F.avg_pool2d}


def _reach(sizes: Sequence[int], window: Window, ceil_mode: int) -> list[int]:
    """How far past the end of each axis the last window goes, padding included."""
    reach = []
    for axis, (size, span) in enumerate(zip(sizes, window.spans, strict=True)):
        stride, before, after = window.strides[axis], window.before[axis], window.after[axis]
        room = before + size + after - span
        last = (-(-room // stride) if ceil_mode else room // stride) * stride
        if ceil_mode and last >= before + size:  # no window starts in the padding after
            last -= stride
        if last < 0:
            raise ValueError(f"A window of {window.spans} does not fit an input of {list(sizes)}.")
        reach.append(max(after, last + span - before - size))
    return reach


def _windows(x: Tensor, window: Window, reach: Sequence[int], fill: float) -> Tensor:
    return unfolded(padded(x, window.before, reach, fill), window)


def _last_axes(window: Window) -> list[int]:
    return list(range(-len(window.kernel), 0))


def _pytorch_pads(window: Window, reach: Sequence[int]) -> bool:
    small = all(2 * pad <= size for pad, size in zip(window.before, window.kernel, strict=True))
    return small and window.before == window.after == reach


@operator("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    storage_order: int = 0,
    strides: Sequence[int] = (),
    node: Node,
) -> tuple[Tensor, Tensor | None]:
    window = window_over(x.shape[2:], kernel_shape, auto_pad, pads, strides, dilations)
    reach = _reach(x.shape[2:], window, ceil_mode)
    if x.is_floating_point() and x.ndim in _MAX_POOLS and not wants(node, 1):
        padding = window.before
        if not _pytorch_pads(window, reach):
            x, padding = padded(x, window.before, reach, -math.inf), [0] * len(reach)
        return _MAX_POOLS[x.ndim](x, window.kernel, window.strides, padding, window.dilations), None
    values, axes = _windows(x, window, reach, lowest(x.dtype)), _last_axes(window)
    largest = values.amax(axes, keepdim=True)
    if not wants(node, 1):
        return largest.squeeze(axes), None
    numbers = torch.arange(x.numel(), device=x.device)
    places = _windows(numbers.view(x.shape), window, reach, x.numel())
    first = torch.where((values == largest) | values.isnan(), places, x.numel()).amin(axes)
    if storage_order:
        by_column = numbers.view(*x.shape[:2], *x.shape[:1:-1]).permute(0, 1, *axes[::-1])
        first = by_column.reshape(-1)[first.clamp(max=x.numel() - 1)]
    return largest.squeeze(axes), first


@operator("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    window = window_over(x.shape[2:], kernel_shape, auto_pad, pads, strides, dilations)
    reach = _reach(x.shape[2:], window, ceil_mode)
    if x.ndim in _AVERAGE_POOLS and window.spans == window.kernel and _pytorch_pads(window, reach):
        pool = _AVERAGE_POOLS[x.ndim]
        return pool(x, window.kernel, window.strides, window.before, False, bool(count_include_pad))
    wide, axes = at_least_float32(x), _last_axes(window)
    counted = wide.new_ones(1, 1, *x.shape[2:])
    counted = padded(counted, window.before, window.after, 1 if count_include_pad else 0)
    beyond = [far - pad for far, pad in zip(reach, window.after, strict=True)]
    counts = _windows(counted, window._replace(before=[0] * len(reach)), beyond, 0).sum(axes)
    return (_windows(wide, window, reach, 0).sum(axes) / counts).to(x.dtype)


@operator("LpPool")
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: Sequence[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sequence[int] = (),
    p: int = 2,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    window = window_over(x.shape[2:], kernel_shape, auto_pad, pads, strides, dilations)
    reach = _reach(x.shape[2:], window, ceil_mode)
    powers = _windows(at_least_float32(x).abs().pow(p), window, reach, 0)
    return powers.sum(_last_axes(window)).pow(1 / p).to(x.dtype)


def _spatial_axes(x: Tensor) -> list[int]:
    if x.ndim < 3:
        raise ValueError(f"Pooling needs at least one spatial axis; got shape {tuple(x.shape)}.")
    return list(range(2, x.ndim))


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(_spatial_axes(x), keepdim=True)


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.amax(_spatial_axes(x), keepdim=True)


@operator("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int = 2) -> Tensor:
    powers = at_least_float32(x).abs().pow(p)
    return powers.sum(_spatial_axes(x), keepdim=True).pow(1 / p).to(x.dtype)
