"""Puts the file's float32 values in the 16-bit type that a session computes them in."""

from __future__ import annotations

import warnings

import torch
from torch import Tensor

_MASK = 1e9  # a value of this size or more stands for infinity


def narrowed(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Float32 in `dtype`. A mask stays finite, and a lone epsilon does not become zero."""
    if x.dtype != torch.float32 or dtype.itemsize != 2:
        return x
    limits = torch.finfo(dtype)
    kept = x.clamp(-limits.max, limits.max)
    if x.numel() == 1:
        least = limits.smallest_normal * limits.eps
        kept = torch.where(x == 0, x, kept.abs().clamp(min=least).copysign(x))
    return torch.where(x.isinf(), x, kept).to(dtype)


def cast_narrowly(x: Tensor, dtype: torch.dtype) -> Tensor:
    """A cast to float32, where `dtype` stands for that.

    An integer too large for it and too small for a mask is a sum, and overflows as any data does.
    """
    if dtype in (x.dtype, torch.float32) or x.dtype.itemsize == 1:
        return x.to(dtype)
    wide = x.float()
    if x.is_floating_point():
        return narrowed(wide, dtype)
    top = torch.finfo(dtype).max
    return torch.where(wide.abs() < _MASK, wide, wide.clamp(-top, top)).to(dtype)


def warn_if_clipped(subject: str, x: Tensor, dtype: torch.dtype) -> None:
    top = torch.finfo(dtype).max
    if x.dtype != torch.float32 or top >= _MASK:
        return
    sizes = x.abs()
    if len(clipped := x[(sizes > top) & (sizes < _MASK)]):
        warnings.warn(
            f"{subject} holds {float(clipped[0]):g}, which {dtype} cuts to a size of {top:g}. "
            "Unless it is a mask, use float_dtype=torch.bfloat16 or float32.",
            stacklevel=1,
        )
