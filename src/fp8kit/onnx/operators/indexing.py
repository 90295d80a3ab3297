"""The Gather and Scatter families."""

from __future__ import annotations

import math
from typing import Literal

import torch
from torch import Tensor

from fp8kit.formats import E8M0, E8M0_NAN, FORMATS
from fp8kit.onnx.graph import Node
from fp8kit.onnx.operators.arguments import along, axis_in
from fp8kit.onnx.operators.context import Context
from fp8kit.onnx.operators.dtypes import SIGNED, bits, from_ordered, ordered
from fp8kit.onnx.operators.registry import operator

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]
_REDUCTIONS = {"mul": "prod", "max": "amax", "min": "amin"}
_NAN_CODES = {dtype: fmt.nan_code for dtype, fmt in FORMATS.items()} | {E8M0: E8M0_NAN}


def _poisoned(moved: Tensor, like: Tensor, bad: Tensor | None, later_axes: int = 0) -> Tensor:
    """In the type of `like`, with NaN for what a bad index took, since a caller may never wait."""
    if bad is not None and like.is_floating_point():
        nan = _NAN_CODES.get(like.dtype, math.nan)
        bits(moved).masked_fill_(bad[(..., *[None] * later_axes)], nan)
    return moved.view(like.dtype)


def spoilt(scattered: Tensor, like: Tensor, bad: Tensor | None) -> Tensor:
    """A bad index of a scatter has no place of its own, so all the result is NaN."""
    return _poisoned(scattered, like, None if bad is None else bad.any())


@operator("Gather", scalar_inputs=(1,))
def gather(x: Tensor, indices: Tensor, *, axis: int = 0, node: Node, context: Context) -> Tensor:
    axis = axis_in(axis, x.ndim)
    size, shape = x.shape[axis], (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if indices.is_cpu and indices.numel() == 1 and -size <= (index := int(indices)) < size:
        return bits(x).select(axis, index).reshape(shape).view(x.dtype)
    positions, bad = context.positions(indices, size, node)
    gathered = bits(x).index_select(axis, positions.reshape(-1)).reshape(shape)
    return _poisoned(gathered, x, bad, x.ndim - axis - 1)


@operator("GatherElements")
def gather_elements(
    x: Tensor, indices: Tensor, *, axis: int = 0, node: Node, context: Context
) -> Tensor:
    positions, bad = context.positions(indices, x.shape[axis_in(axis, x.ndim)], node)
    return _poisoned(bits(x).gather(axis, positions), x, bad)


def _rows(
    x: Tensor, indices: Tensor, batch_dims: int, node: Node, context: Context
) -> tuple[Tensor, Tensor, Tensor | None]:
    """`x` with the indexed axes as one, each tuple's place along it, and which tuples are bad."""
    indexed = batch_dims + indices.shape[-1]
    if indexed > x.ndim or indices.shape[:batch_dims] != x.shape[:batch_dims]:
        raise ValueError(
            f"{node.op}'s indices of shape {tuple(indices.shape)} do not fit data of shape "
            f"{tuple(x.shape)} with {batch_dims} batch axes."
        )
    rows = torch.arange(math.prod(x.shape[:batch_dims]), device=x.device)
    rows = rows.reshape((*x.shape[:batch_dims], *[1] * (indices.ndim - 1 - batch_dims)))
    any_bad = None
    for size, column in zip(x.shape[batch_dims:], indices.unbind(-1), strict=False):
        positions, bad = context.positions(column, size, node)
        rows = rows * size + positions
        any_bad = bad if any_bad is None or bad is None else any_bad | bad
    table = x.reshape(math.prod(x.shape[:indexed]), *x.shape[indexed:])
    return table, rows.expand(indices.shape[:-1]), any_bad


@operator("GatherND")
def gather_nd(
    x: Tensor, indices: Tensor, *, batch_dims: int = 0, node: Node, context: Context
) -> Tensor:
    table, rows, bad = _rows(bits(x), indices, batch_dims, node, context)
    gathered = table.index_select(0, rows.reshape(-1)).reshape((*rows.shape, *table.shape[1:]))
    return _poisoned(gathered, x, bad, table.ndim - 1)


def _scatter(x: Tensor, axis: int, positions: Tensor, updates: Tensor, reduction: str) -> Tensor:
    if x.dtype in SIGNED and reduction in ("max", "min"):
        scattered = _scatter(ordered(x), axis, positions, ordered(updates), reduction)
        return from_ordered(scattered, x.dtype)
    if reduction == "mean":
        wide = torch.float64 if x.is_floating_point() else torch.int64
        data, updates = x.to(wide), updates.to(wide)
        counts = _scatter(torch.ones_like(data), axis, positions, torch.ones_like(updates), "add")
        if x.is_floating_point():
            return (_scatter(data, axis, positions, updates, "add") / counts).to(x.dtype)
        return (_scatter(data, axis, positions, updates, "add") // counts).to(x.dtype)
    data, updates = bits(x), bits(updates.to(x.dtype))
    if reduction == "none":
        return data.scatter(axis, positions, updates).view(x.dtype)
    if reduction == "add":  # scatter_add's atomics would give other bits on each run
        places = [
            along(torch.arange(size, device=x.device), each, x.ndim)
            for each, size in enumerate(positions.shape)
        ]
        places[axis] = positions
        return data.index_put(tuple(places), updates, accumulate=True).view(x.dtype)
    if x.dtype == torch.bool:
        data, updates = data.view(torch.uint8), updates.view(torch.uint8)
    return data.scatter_reduce(axis, positions, updates, _REDUCTIONS[reduction]).view(x.dtype)


@operator("ScatterElements")
def scatter_elements(
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    axis: int = 0,
    reduction: Reduction = "none",
    node: Node,
    context: Context,
) -> Tensor:
    axis = axis_in(axis, x.ndim)
    beyond = [each for each in range(x.ndim) if indices.shape[each] > x.shape[each]]
    if indices.shape != updates.shape or beyond not in ([], [axis]):
        raise ValueError(
            f"ScatterElements needs indices and updates of one shape that fits {tuple(x.shape)}; "
            f"got {tuple(indices.shape)} and {tuple(updates.shape)}."
        )
    positions, bad = context.positions(indices, x.shape[axis], node)
    return spoilt(_scatter(x, axis, positions, updates, reduction), x, bad)


@operator("ScatterND")
def scatter_nd(
    x: Tensor,
    indices: Tensor,
    updates: Tensor,
    *,
    reduction: Reduction = "none",
    node: Node,
    context: Context,
) -> Tensor:
    table, rows, bad = _rows(x, indices, 0, node, context)
    updates = bits(updates).reshape(rows.numel(), *table.shape[1:]).view(updates.dtype)
    positions = along(rows, 0, table.ndim).expand(updates.shape)
    return spoilt(_scatter(table, 0, positions, updates, reduction), x, bad).reshape(x.shape)


@operator("TensorScatter")
def tensor_scatter(
    cache: Tensor,
    update: Tensor,
    starts: Tensor | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
    node: Node,
    context: Context,
) -> Tensor:
    axis, rank = axis_in(axis, cache.ndim), cache.ndim
    places = along(torch.arange(update.shape[axis], device=cache.device), axis, rank)
    if starts is not None:
        places = places + along(starts, 0, rank)
    if mode == "circular":
        places = places % cache.shape[axis]
    positions, bad = context.positions(places, cache.shape[axis], node)
    return spoilt(
        bits(cache).scatter(axis, positions.expand(update.shape), bits(update)), cache, bad
    )


@operator("ReverseSequence")
def reverse_sequence(
    x: Tensor,
    lengths: Tensor,
    *,
    batch_axis: Literal[0, 1] = 1,
    time_axis: Literal[0, 1] = 0,
    node: Node,
    context: Context,
) -> Tensor:
    steps = along(torch.arange(x.shape[time_axis], device=x.device), time_axis, x.ndim)
    lengths = along(lengths, batch_axis, x.ndim)
    sources = torch.where(steps < lengths, lengths - 1 - steps, steps)
    positions, bad = context.positions(sources, x.shape[time_axis], node)
    return _poisoned(bits(x).gather(time_axis, positions.expand(x.shape)), x, bad)
