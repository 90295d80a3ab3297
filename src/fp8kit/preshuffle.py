"""AITER's (16, 16) weight layout: tiles of 16 rows by 16 bytes, each stored in one piece."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fp8kit.blocks import ceil_div

TILE = 16
_DEPTH_MULTIPLE = 32  # AITER's kernels read two tiles at a time along K


def padded_shape(shape: Sequence[int]) -> tuple[int, ...]:
    if len(shape) < 2:
        raise ValueError(f"preshuffled data needs 2 or more dimensions; got shape {tuple(shape)}.")
    *leading, rows, cols = shape
    return (
        *leading,
        ceil_div(rows, TILE) * TILE,
        ceil_div(cols, _DEPTH_MULTIPLE) * _DEPTH_MULTIPLE,
    )


def shuffle(data: Tensor) -> Tensor:
    *leading, rows, cols = padded_shape(data.shape)
    padding = (0, cols - data.shape[-1], 0, rows - data.shape[-2])
    codes = torch.nn.functional.pad(data.view(torch.uint8), padding)
    tiles = codes.reshape(*leading, rows // TILE, TILE, cols // TILE, TILE).transpose(-3, -2)
    return tiles.reshape(codes.shape).view(data.dtype)


def tiles_of(codes: Tensor) -> Tensor:
    """Preshuffled [..., rows, cols] as [..., rows of tiles, columns of tiles, 16, 16]."""
    *leading, rows, cols = codes.shape
    return codes.reshape(*leading, rows // TILE, cols // TILE, TILE, TILE)


def unshuffle(data: Tensor, shape: Sequence[int]) -> Tensor:
    codes = tiles_of(data.view(torch.uint8)).transpose(-3, -2).reshape(data.shape)
    return codes[..., : shape[-2], : shape[-1]].view(data.dtype)
