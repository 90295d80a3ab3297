"""Operators that rearrange, join and cut tensors of any type."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from fp8kit.onnx.graph import Node
from fp8kit.onnx.operators.arguments import Ints, axes_in, axis_in, ints
from fp8kit.onnx.operators.dtypes import on_bits
from fp8kit.onnx.operators.registry import operator


@operator("Identity")
def identity(x: Tensor) -> Tensor:
    return x


@operator("Shape", type_inputs=(0,), host_output=True)
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return torch.tensor(x.shape[start:end], dtype=torch.int64, device="cpu")


@operator("Size", type_inputs=(0,), host_output=True)
def size_of(x: Tensor) -> Tensor:
    return torch.tensor(x.numel(), device="cpu")


@operator("Reshape", host_inputs=(1,), adapter=on_bits)
def reshape(x: Tensor, shape: Ints, *, allowzero: int = 0) -> Tensor:
    sizes = ints(shape)
    if not allowzero and 0 in sizes:
        sizes = [size or x.shape[axis_in(axis, x.ndim)] for axis, size in enumerate(sizes)]
    return x.reshape(sizes)


@operator("Flatten", adapter=on_bits)
def flatten(x: Tensor, *, axis: int = 1) -> Tensor:
    axis = axis if axis == x.ndim else axis_in(axis, x.ndim)
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze", host_inputs=(1,))
def squeeze(x: Tensor, axes: Ints | None = None) -> Tensor:
    if not ints(axes):
        return x.squeeze()
    chosen = axes_in(axes, x.ndim)
    if any(x.shape[axis] != 1 for axis in chosen):
        raise ValueError(f"Squeeze needs size 1 on axes {chosen}; got shape {tuple(x.shape)}.")
    return x.squeeze(tuple(set(chosen)))


@operator("Unsqueeze", host_inputs=(1,))
def unsqueeze(x: Tensor, axes: Ints) -> Tensor:
    added = ints(axes)
    for axis in sorted(axis_in(axis, x.ndim + len(added)) for axis in added):
        x = x.unsqueeze(axis)
    return x


@operator("Transpose")
def transpose(x: Tensor, *, perm: Sequence[int] | None = None) -> Tensor:
    return x.permute(tuple(perm or reversed(range(x.ndim))))


@operator("Expand", host_inputs=(1,))
def expand(x: Tensor, shape: Ints) -> Tensor:
    sizes = ints(shape)
    if min(sizes, default=0) < 0:
        raise ValueError(f"Expand's shape must not be negative; got {sizes}.")
    sizes = [1] * (x.ndim - len(sizes)) + sizes
    return x.expand(
        [
            -1 if size == 1 and axis >= len(sizes) - x.ndim else size
            for axis, size in enumerate(sizes)
        ]
    )


@operator("Tile", host_inputs=(1,), adapter=on_bits)
def tile(x: Tensor, repeats: Ints) -> Tensor:
    counts = ints(repeats)
    if len(counts) != x.ndim:
        raise ValueError(f"Tile needs {x.ndim} repeats, one for each axis; got {counts}.")
    return x.repeat(counts)


@operator("Concat", adapter=on_bits)
def concat(*inputs: Tensor, axis: int) -> Tensor:
    return torch.cat(inputs, axis)


@operator("Split", host_inputs=(1,))
def split(
    x: Tensor, split: Ints | None = None, *, axis: int = 0, num_outputs: int = 0, node: Node
) -> Sequence[Tensor]:
    sizes, length = ints(split), x.shape[axis_in(axis, x.ndim)]
    if not sizes:
        parts = num_outputs or len(node.outputs)
        if not num_outputs and length % parts:
            raise ValueError(f"Split cannot cut an axis of {length} into {parts} equal parts.")
        step = -(-length // parts)
        sizes = [max(0, min(step, length - part * step)) for part in range(parts)]
    if len(sizes) != len(node.outputs):
        raise ValueError(
            f"Split needs a size for each of {len(node.outputs)} outputs; got {sizes}."
        )
    return x.split_with_sizes(sizes, axis)


@operator("Slice", host_inputs=(1, 2, 3, 4), adapter=on_bits)
def take_slice(
    x: Tensor, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None
) -> Tensor:
    firsts = ints(starts)
    chosen = axes_in(axes, x.ndim) if ints(axes) else range(len(firsts))
    strides = ints(steps) or [1] * len(firsts)
    cuts, backwards = [slice(None)] * x.ndim, []
    for axis, start, end, step in zip(chosen, firsts, ints(ends), strides, strict=True):
        size = x.shape[axis]
        # Going backwards from before the start, ONNX takes element 0 where Python takes none.
        taken = range(size)[max(start, -size) : end : step]
        if step < 0:
            taken = taken[::-1]
            backwards.append(axis)
        cuts[axis] = slice(taken[0], taken[-1] + 1, min(taken.step, size)) if taken else slice(0, 0)
    x = x[tuple(cuts)]
    return x.flip(backwards) if backwards else x


@operator("DepthToSpace", adapter=on_bits)
def depth_to_space(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    batch, channels, height, width = x.shape
    channels //= blocksize**2
    if mode == "DCR":
        x = x.unflatten(1, (blocksize, blocksize, channels)).permute(0, 3, 4, 1, 5, 2)
    else:
        x = x.unflatten(1, (channels, blocksize, blocksize)).permute(0, 1, 4, 2, 5, 3)
    return x.reshape(batch, channels, height * blocksize, width * blocksize)


@operator("SpaceToDepth", adapter=on_bits)
def space_to_depth(x: Tensor, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Tensor:
    batch, channels, height, width = x.shape
    x = x.reshape(batch, channels, height // blocksize, blocksize, width // blocksize, blocksize)
    return x.permute((0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)).flatten(1, 3)


@operator("Trilu", host_inputs=(1,), adapter=on_bits)
def triangle(x: Tensor, k: Tensor | None = None, *, upper: int = 1) -> Tensor:
    diagonal = 0 if k is None else int(k)
    return x.triu(diagonal) if upper else x.tril(diagonal)
