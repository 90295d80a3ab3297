"""Operators that pad or crop."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from fp8kit.onnx.operators.arguments import Ints, axes_in, ints
from fp8kit.onnx.operators.dtypes import on_bits
from fp8kit.onnx.operators.registry import operator
from fp8kit.onnx.operators.windows import padded
from fp8kit.onnx.runtime.narrowing import narrowed


@operator("Pad", host_inputs=(1, 2, 3), adapter=on_bits)
def pad(
    x: Tensor,
    pads: Ints,
    value: Tensor | None = None,
    axes: Ints | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Tensor:
    chosen, amounts = axes_in(axes, x.ndim), ints(pads)
    if len(amounts) != 2 * len(chosen):
        raise ValueError(f"Pad needs {2 * len(chosen)} pads, two for each axis; got {amounts}.")
    before, after = [0] * x.ndim, [0] * x.ndim
    for place, axis in enumerate(chosen):
        before[axis], after[axis] = amounts[place], amounts[len(chosen) + place]
    if mode == "constant":
        fill: float = 0
        if value is not None and value.numel():
            fill = narrowed(value, x.dtype).item()
        if min(before + after, default=0) >= 0:
            return padded(x, before, after, fill)
        # One side may cut into what the other adds.
        x = padded(x, [max(each, 0) for each in before], [max(each, 0) for each in after], fill)
        return _cut(x, before, after)
    x = _cut(x, before, after)
    for axis in chosen:
        if before[axis] > 0 or after[axis] > 0:
            x = _continued(x, axis, max(before[axis], 0), max(after[axis], 0), mode)
    return x


def _cut(x: Tensor, before: list[int], after: list[int]) -> Tensor:
    """Applies the negative pads."""
    for axis, (first, last) in enumerate(zip(before, after, strict=True)):
        x = x.narrow(axis, -min(first, 0), x.shape[axis] + min(first, 0) + min(last, 0))
    return x


def _continued(x: Tensor, axis: int, before: int, after: int, mode: str) -> Tensor:
    size = x.shape[axis]
    if not size:
        raise ValueError(f"Pad's mode {mode!r} cannot continue the empty axis {axis}.")
    places = torch.arange(-before, size + after, device=x.device)
    if mode == "edge" or size == 1:
        places = places.clamp(0, size - 1)
    elif mode == "wrap":
        places = places % size
    else:
        places = (size - 1) - (places % (2 * size - 2) - (size - 1)).abs()
    return x.index_select(axis, places)


@operator("CenterCropPad", host_inputs=(1,), adapter=on_bits)
def centre_crop_or_pad(x: Tensor, shape: Ints, *, axes: Sequence[int] = ()) -> Tensor:
    before, after = [0] * x.ndim, [0] * x.ndim
    for axis, size in zip(axes_in(axes, x.ndim), ints(shape), strict=True):
        growth = size - x.shape[axis]
        before[axis] = int(growth / 2)
        after[axis] = growth - before[axis]
    return padded(x, before, after)
