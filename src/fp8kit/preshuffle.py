"""AITER's (16, 16) weight layout: tiles of 16 rows by 16 bytes, each stored in one piece."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fp8kit.blocks import ceil_div

_TILE = 16
_DEPTH_MULTIPLE = 32  # AITER's kernels read two tiles at a time along K


def padded_shape(shape: Sequence[int]) -> tuple[int, ...]:
    if len(shape) < 2:
        raise ValueError(f"preshuffled data needs 2 or more dimensions; got shape {tuple(shape)}.")
    *leading, rows, cols = shape
    return (
        *leading,
        ceil_div(rows, _TILE) * _TILE,
        ceil_div(cols, _DEPTH_MULTIPLE) * _DEPTH_MULTIPLE,
    )


def shuffle(data: Tensor) -> Tensor:
    *leading, rows, cols = padded_shape(data.shape)
    padding = (0, cols - data.shape[-1], 0, rows - data.shape[-2])
    codes = torch.nn.functional.pad(data.view(torch.uint8), padding)
    tiles = codes.reshape(*leading, rows // _TILE, _TILE, cols // _TILE, _TILE).transpose(-3, -2)
    return tiles.reshape(codes.shape).view(data.dtype)


def unshuffle(data: Tensor, shape: Sequence[int]) -> Tensor:
    *leading, rows, cols = data.shape
    tiles = data.view(torch.uint8).reshape(*leading, rows // _TILE, cols // _TILE, _TILE, _TILE)
    codes = tiles.transpose(-3, -2).reshape(data.shape)
    return codes[..., : shape[-2], : shape[-1]].view(data.dtype)
