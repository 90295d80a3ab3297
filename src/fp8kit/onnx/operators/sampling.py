"""Operators that read an image between its pixels."""

from __future__ import annotations

import itertools
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8kit.onnx.operators.arguments import Ints, ints
from fp8kit.onnx.operators.dtypes import at_least_float32
from fp8kit.onnx.operators.registry import operator

_SAMPLES_AT_ONCE = 1 << 24


@operator("GridSample", wide_inputs=(1,))
def grid_sample(
    x: Tensor,
    grid: Tensor,
    *,
    align_corners: int = 0,
    mode: Literal["nearest", "linear", "cubic", "bilinear", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Tensor:
    mode_name = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    if x.ndim not in (3, 4) and (x.ndim != 5 or mode_name == "bicubic"):
        raise ValueError(
            f"GridSample takes up to 3 spatial axes, or 2 if cubic; got {x.ndim - 2} for {mode!r}."
        )
    image = at_least_float32(x)
    grid = grid.to(image.dtype)
    if x.ndim == 3:
        image, grid = image[:, :, None], F.pad(grid, (0, 1))[:, None]
    y = F.grid_sample(image, grid, mode_name, padding_mode, bool(align_corners))
    return (y[:, :, 0] if x.ndim == 3 else y).to(x.dtype)


@operator("AffineGrid", host_inputs=(1,))
def affine_grid(theta: Tensor, size: Ints, *, align_corners: int = 0) -> Tensor:
    matrices, lines = at_least_float32(theta), []
    for length in ints(size)[2:]:
        edge = 1 if align_corners else 1 - 1 / length
        lines.append(torch.linspace(-edge, edge, length, dtype=matrices.dtype, device=theta.device))
    points = F.pad(torch.stack(torch.meshgrid(lines, indexing="ij")[::-1], -1), (0, 1), value=1)
    return torch.einsum("...j,nij->n...i", points, matrices).to(theta.dtype)


@operator("RoiAlign", wide_inputs=(1,), waits=True)
def roi_align(
    x: Tensor,
    rois: Tensor,
    images: Tensor,
    *,
    # Opsets before 16 have no attribute for this, and no shift.
    coordinate_transformation_mode: Literal[
        "half_pixel", "output_half_pixel"
    ] = "output_half_pixel",
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Tensor:
    if images.numel() and not 0 <= int(images.min()) <= int(images.max()) < len(x):
        raise ValueError(
            f"RoiAlign's batch indices must be from 0 to {len(x) - 1}; "
            f"got {int(images.min())} to {int(images.max())}."
        )
    shifted = coordinate_transformation_mode == "half_pixel"
    corners = at_least_float32(rois) * spatial_scale - 0.5 * shifted
    starts, extents = corners[:, :2], corners[:, 2:] - corners[:, :2]
    bins = torch.tensor([output_width, output_height], device=x.device)
    steps = (extents if shifted else extents.clamp(min=1)) / bins
    counts = torch.full_like(steps, sampling_ratio) if sampling_ratio else steps.ceil().clamp(min=0)
    if not counts.isfinite().all():
        raise ValueError("RoiAlign's regions must be finite.")
    pixels = at_least_float32(x).permute(0, 2, 3, 1)
    y = x.new_zeros(len(rois), x.shape[1], output_height, output_width)
    for across, down in set(map(tuple, counts.long().tolist())):
        if not (samples := x.shape[1] * output_height * down * output_width * across):
            continue
        alike = ((counts[:, 0] == across) & (counts[:, 1] == down)).nonzero()[:, 0]
        for part in alike.split(max(1, _SAMPLES_AT_ONCE // samples)):
            rows = _neighbours(starts[part, 1], steps[part, 1], output_height, down, x.shape[2])
            columns = _neighbours(starts[part, 0], steps[part, 0], output_width, across, x.shape[3])
            y[part] = _pooled(pixels, images[part], rows, columns, mode).to(x.dtype)
    return y


Neighbours = list[tuple[Tensor, Tensor]]


def _neighbours(starts: Tensor, steps: Tensor, bins: int, count: int, size: int) -> Neighbours:
    """The pixel on each side of each sample and its weight, as (regions, bins, count)."""
    starts, steps = starts[:, None, None], steps[:, None, None]
    edges = starts + torch.arange(bins, device=starts.device)[:, None] * steps
    places = edges + (torch.arange(count, device=starts.device) + 0.5) * steps / count
    inside = (places >= -1) & (places <= size)
    places = places.nan_to_num().clamp(0, size - 1)
    before, beyond = places.long(), places.frac()
    return [(before, (1 - beyond) * inside), ((before + 1).clamp(max=size - 1), beyond * inside)]


def _pooled(
    pixels: Tensor, images: Tensor, rows: Neighbours, columns: Neighbours, mode: str
) -> Tensor:
    """ONNX's "max" is over the four weighted pixels of each sample, not over their sums."""
    pooled = []
    for (row, row_weight), (column, column_weight) in itertools.product(rows, columns):
        taken = pixels[images.view(-1, 1, 1, 1, 1), row[..., None, None], column[:, None, None]]
        terms = taken * (row_weight[..., None, None] * column_weight[:, None, None])[..., None]
        pooled.append(terms.mean((2, 4)) if mode == "avg" else terms.amax((2, 4)))
    corners = torch.stack(pooled)
    return (corners.sum(0) if mode == "avg" else corners.amax(0)).permute(0, 3, 1, 2)
