"""Operators that choose elements by their values."""

from __future__ import annotations

import math
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fp8kit.onnx.operators.arguments import axis_in
from fp8kit.onnx.operators.dtypes import bits, from_ordered, on_bits, ordered
from fp8kit.onnx.operators.registry import operator


@operator("TopK", host_inputs=(1,), ignores=("sorted",))
def top_k(x: Tensor, k: Tensor, *, axis: int = -1, largest: int = 1) -> tuple[Tensor, Tensor]:
    count, size = int(k), x.shape[axis_in(axis, x.ndim)]
    if not 0 <= count <= size:
        raise ValueError(f"TopK's k must be from 0 to {size}, the size of its axis; got {count}.")
    # Of equal values the first must win, which torch.topk does not promise.
    values, indices = ordered(x).sort(dim=axis, descending=bool(largest), stable=True)
    return from_ordered(values.narrow(axis, 0, count), x.dtype), indices.narrow(axis, 0, count)


@operator("NonZero", waits=True)
def non_zero(x: Tensor) -> Tensor:
    return bits(x).nonzero().T


@operator("Compress", waits=True, adapter=on_bits)
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    x, axis = (x.reshape(-1), 0) if axis is None else (x, axis_in(axis, x.ndim))
    return x.index_select(axis, condition[: x.shape[axis]].nonzero()[:, 0])


@operator("Unique", waits=True)
def unique(x: Tensor, *, axis: int | None = None, sorted: int = 1) -> tuple[Tensor, ...]:
    data = ordered(x).reshape(-1) if axis is None else ordered(x)
    _, inverse, counts = torch.unique(data, return_inverse=True, return_counts=True, dim=axis)
    places = torch.arange(len(inverse), device=x.device)
    firsts = torch.full_like(counts, len(inverse)).scatter_reduce(0, inverse, places, "amin")
    if not sorted:
        firsts, order = firsts.sort()
        inverse, counts = order.argsort()[inverse], counts[order]
    return from_ordered(data.index_select(axis or 0, firsts), x.dtype), firsts, inverse, counts


@operator("NonMaxSuppression", host_inputs=(2, 3, 4), waits=True)
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    iou_threshold: Tensor | None = None,
    score_threshold: Tensor | None = None,
    *,
    center_point_box: Literal[0, 1] = 0,
) -> Tensor:
    """Each choice depends on the one before, so this runs on the host."""
    if scores.ndim != 3 or boxes.shape != (len(scores), scores.shape[2], 4):
        raise ValueError(
            "NonMaxSuppression needs boxes as (batch, count, 4) and scores as (batch, classes, "
            f"count); got {tuple(boxes.shape)} and {tuple(scores.shape)}."
        )
    first, second = boxes.float().cpu().split(2, -1)
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    low, high = torch.minimum(first, second).numpy(), torch.maximum(first, second).numpy()
    values = scores.float().cpu().numpy()
    limit, overlap = int(_number(most, 0)), _number(iou_threshold, 0)
    floor = _number(score_threshold, -math.inf)
    chosen = []
    for image, kind in np.ndindex(values.shape[:2]):
        passing = np.flatnonzero(values[image, kind] > floor)
        ranked = passing[np.argsort(-values[image, kind, passing], kind="stable")]
        kept = _unsuppressed(low[image], high[image], ranked, limit, overlap)
        chosen += [(image, kind, box) for box in kept]
    return torch.tensor(chosen, dtype=torch.int64, device=boxes.device).reshape(-1, 3)


def _number(value: Tensor | None, default: float) -> float:
    return default if value is None or not value.numel() else value.item()


def _unsuppressed(
    low: NDArray[Any], high: NDArray[Any], ranked: NDArray[Any], limit: int, overlap: float
) -> list[int]:
    areas = (high - low).prod(-1)
    kept: list[int] = []
    while len(ranked) and len(kept) < limit:
        best, ranked = ranked[0], ranked[1:]
        kept.append(int(best))
        sides = np.minimum(high[best], high[ranked]) - np.maximum(low[best], low[ranked])
        shared = sides.clip(min=0).prod(-1)
        with np.errstate(invalid="ignore"):  # two empty boxes give NaN, which suppresses nothing
            ranked = ranked[~(shared / (areas[best] + areas[ranked] - shared) > overlap)]
    return kept
