"""The orders in which AITER's kernels want scales and microscaled operands."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fp8kit.blocks import ceil_div
from fp8kit.checks import check_tensor
from fp8kit.compat.marked import unmarked
from fp8kit.compat.scale_marks import Layout, check_layout, check_not_cut, mark_layout
from fp8kit.formats import E8M0

BYTE_SCALES = (torch.uint8, E8M0)
_ONE = 127  # in E8M0


class Tiling(NamedTuple):
    """A matrix of bytes, split as (tiles, *rows, tiles, *cols) and stored with axes in `order`."""

    rows: tuple[int, ...]
    cols: tuple[int, ...]
    order: tuple[int, ...]

    def padded_shape(self, rows: int, cols: int) -> tuple[int, int]:
        height, width = math.prod(self.rows), math.prod(self.cols)
        return ceil_div(rows, height) * height, ceil_div(cols, width) * width

    def apply(self, matrices: Tensor) -> Tensor:
        """Padded to whole tiles, as scales of 1."""
        x = _padded(matrices, *self.padded_shape(*matrices.shape[-2:]))
        x = x.reshape(self._split(x)).permute(self._axes()).reshape(x.shape)
        return x.contiguous().view(matrices.dtype)

    def undo(self, matrices: Tensor) -> Tensor:
        x, axes = unmarked(matrices).view(torch.uint8), self._axes()
        split = self._split(x)
        stored = x.reshape([split[axis] for axis in axes])
        back = [axes.index(axis) for axis in range(len(axes))]
        return stored.permute(back).reshape(x.shape).view(matrices.dtype)

    def _split(self, x: Tensor) -> list[int]:
        down, across = x.shape[-2] // math.prod(self.rows), x.shape[-1] // math.prod(self.cols)
        return [math.prod(x.shape[:-2]), down, *self.rows, across, *self.cols]

    def _axes(self) -> list[int]:
        return [0, *[axis + 1 for axis in self.order]]


MFMA_SCALES = Tiling((2, 16), (2, 4), (0, 3, 5, 2, 4, 1))  # gfx950's, for runs of 32
MFMA_SCALES_OF_128 = Tiling((2, 16), (2,), (0, 3, 2, 4, 1))
WMMA_SCALES = Tiling((32,), (4,), (0, 2, 1, 3))  # gfx1250's
WMMA_INPUTS = Tiling((2,), (128,), (0, 2, 1, 3))


def shuffled_layout(shuffle: bool, group_size: int, scale_dtype: torch.dtype) -> Layout:
    """What AITER's `shuffle_scale` means."""
    if not shuffle:
        return "plain"
    return "swizzled" if group_size == 32 and scale_dtype in BYTE_SCALES else "transposed"


def laid_out(scales: Tensor, layout: Layout) -> Tensor:
    """`scales` [M, G] under contiguous strides, and marked."""
    if layout == "swizzled":
        rows = ceil_div(scales.shape[0], 256) * 256
        scales = MFMA_SCALES.apply(_padded(scales, rows, scales.shape[1]).view(scales.dtype))
    elif layout == "transposed":
        scales = scales.mT.contiguous().view(scales.shape)
    return mark_layout(scales, layout)


def with_true_strides(name: str, scale: Tensor) -> Tensor:
    """Scales [M, G] that lie by column. As in AITER, contiguous strides are taken for false."""
    check_tensor(name, bare := unmarked(scale), (torch.float32, *BYTE_SCALES))
    check_not_cut(name, scale, "transposed")
    if bare.ndim != 2 or min(bare.shape) <= 1 or bare.stride(0) == 1:
        return scale
    if not bare.is_contiguous():
        raise ValueError(
            f"{name} must lie by column, under contiguous strides or true ones; got shape "
            f"{tuple(scale.shape)} with strides {scale.stride()}."
        )
    check_layout(name, scale, "transposed")
    return bare.view(bare.shape[1], bare.shape[0]).mT


def _padded(matrices: Tensor, rows: int, cols: int) -> Tensor:
    padding = (0, cols - matrices.shape[-1], 0, rows - matrices.shape[-2])
    return torch.nn.functional.pad(matrices.view(torch.uint8), padding, value=_ONE)
