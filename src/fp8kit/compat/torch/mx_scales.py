"""The two layouts in which PyTorch takes MXFP8's scales: AMD's rows, and NVIDIA's tiles."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fp8kit.blocks import MX_BLOCK, ceil_div, scale_shape
from fp8kit.checks import check_tensor_on
from fp8kit.formats import E8M0
from fp8kit.tensor import QTensor

_TILE_ROWS, _TILE_COLS, _INTERLEAVED = 128, 4, 32


def microscaled_operand(
    name: str, scale: Tensor, data: Tensor, swizzled: bool | None, may_be_transposed: bool = False
) -> QTensor:
    """`data` has K last."""
    check_tensor_on(name, scale, (E8M0,), "the operands", data.device)
    rows, cols = plain = scale_shape(MX_BLOCK, data.shape)
    tiles = ceil_div(rows, _TILE_ROWS), ceil_div(cols, _TILE_COLS)
    size = math.prod(tiles) * _TILE_ROWS * _TILE_COLS
    # A square one is read as it lies in memory, which is what PyTorch does.
    if may_be_transposed and scale.shape == (cols, rows):
        scale = scale.mT if rows != cols or scale.mT.is_contiguous() else scale
    is_plain, is_tiled = scale.shape == plain, scale.numel() == size and scale.is_contiguous()
    if swizzled is None and is_plain and is_tiled and size and _is_on_nvidia(scale):
        raise ValueError(
            f"{name} of shape {plain} could hold a row of scales for each row, as on AMD, or "
            "swizzled tiles, as PyTorch reads it on this card. Pass swizzled=False or True."
        )
    if is_plain and not swizzled:
        return QTensor(data, scale, MX_BLOCK)
    if not is_tiled or swizzled is False:
        raise ValueError(
            f"{name} must have shape {plain}, or {size} contiguous elements if it is swizzled; "
            f"got {tuple(scale.shape)} with swizzled={swizzled}."
        )
    parts = scale.view(torch.uint8).view(
        *tiles, _INTERLEAVED, _TILE_ROWS // _INTERLEAVED, _TILE_COLS
    )
    matrix = parts.permute(0, 3, 2, 1, 4).reshape(tiles[0] * _TILE_ROWS, tiles[1] * _TILE_COLS)
    return QTensor(data, matrix[:rows, :cols].view(E8M0), MX_BLOCK)


def _is_on_nvidia(tensor: Tensor) -> bool:
    return tensor.is_cuda and not torch.version.hip
