"""Operators that put patches back into an image, or take them from displaced places."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fp8kit.onnx.graph import Node
from fp8kit.onnx.operators.arguments import Ints, along, ints
from fp8kit.onnx.operators.context import Context
from fp8kit.onnx.operators.dtypes import at_least_float32, on_bits
from fp8kit.onnx.operators.indexing import spoilt
from fp8kit.onnx.operators.registry import operator
from fp8kit.onnx.operators.windows import padded, unfolded, window_over


@operator("Col2Im", host_inputs=(1, 2), adapter=on_bits)
def columns_to_image(
    x: Tensor,
    image_shape: Ints,
    block_shape: Ints,
    *,
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    window = window_over(ints(image_shape), ints(block_shape), "NOTSET", pads, strides, dilations)
    sizes = [sum(each) for each in zip(window.before, ints(image_shape), window.after, strict=True)]
    image = x.new_zeros(len(x), x.shape[1] // math.prod(window.kernel), *sizes)
    places = unfolded(image, window)
    blocks = x.reshape(*image.shape[:2], *window.kernel, *places.shape[2 : image.ndim])
    for offset in itertools.product(*map(range, window.kernel)):
        block, place = blocks, places
        for index in offset:
            block, place = block.select(2, index), place.select(image.ndim, index)
        place.add_(block)
    return padded(image, [-each for each in window.before], [-each for each in window.after])


@operator("MaxUnpool", host_inputs=(2,))
def max_unpool(
    x: Tensor,
    indices: Tensor,
    output_shape: Ints | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    node: Node,
    context: Context,
) -> Tensor:
    window = window_over(x.shape[2:], kernel_shape, "NOTSET", pads, strides)
    sizes = [
        (size - 1) * stride + kernel - before - after
        for size, kernel, stride, _, before, after in zip(x.shape[2:], *window, strict=True)
    ]
    shape = ints(output_shape) or [*x.shape[:2], *sizes]
    positions, bad = context.positions(indices.reshape(-1), math.prod(shape), node)
    image = x.new_zeros(math.prod(shape)).scatter_(0, positions, x.reshape(-1))
    return spoilt(image, x, bad).view(shape)


@operator("DeformConv", ignores=("kernel_shape",))
def deformable_conv(
    x: Tensor,
    weight: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    dilations: Sequence[int] = (),
    group: int = 1,
    offset_group: int = 1,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    if x.ndim != 4:
        raise ValueError(f"DeformConv needs 2 spatial axes; got shape {tuple(x.shape)}.")
    window = window_over(x.shape[2:], weight.shape[2:], "NOTSET", pads, strides, dilations)
    batch, sizes, images = len(x), offsets.shape[2:], len(x) * offset_group
    shifts = at_least_float32(offsets).reshape(images, *window.kernel, 2, *sizes)
    neighbours = []
    for axis in (0, 1):
        taps = torch.arange(window.kernel[axis], device=x.device) * window.dilations[axis]
        starts = torch.arange(sizes[axis], device=x.device) * window.strides[axis]
        places = along(taps, 1 + axis, 5) + along(starts, 3 + axis, 5) - window.before[axis]
        neighbours.append(_either_side(places + shifts[:, :, :, axis], x.shape[2 + axis]))
    pixels = x.reshape(images, x.shape[1] // offset_group, -1)
    terms = (
        pixels.take_along_dim((row * x.shape[3] + column).reshape(images, 1, -1), 2)
        * (row_weight * column_weight).reshape(images, 1, -1)
        for (row, row_weight), (column, column_weight) in itertools.product(*neighbours)
    )
    samples = sum(terms, start=next(terms)).to(x.dtype)
    if mask is not None:
        samples = samples * mask.reshape(images, 1, -1)
    columns = samples.reshape(batch, group, -1, math.prod(sizes))
    y = (weight.reshape(group, len(weight) // group, -1) @ columns).reshape(batch, -1, *sizes)
    return y if bias is None else y + along(bias, 1, 4)


def _either_side(places: Tensor, size: int) -> list[tuple[Tensor, Tensor]]:
    """The two nearest pixels and their weights, which are zero outside the image."""
    sides = []
    for pixel in (places.floor(), places.floor() + 1):
        weight = (1 - (places - pixel).abs()).masked_fill((pixel < 0) | (pixel >= size), 0)
        sides.append((pixel.long().clamp(0, size - 1), weight))
    return sides
