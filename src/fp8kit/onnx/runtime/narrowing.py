"""Puts the file's float32 values in the 16-bit type that a session computes them in."""

from __future__ import annotations

import torch
from torch import Tensor

_ABSORBING = -1e9  # float32's steps are 64 here, so a score that is added is lost


def narrowed(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Float32 in `dtype`. A lone epsilon does not become zero."""
    if x.dtype != torch.float32 or dtype.itemsize != 2:
        return x
    if x.numel() == 1:
        least = torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps
        x = torch.where(x == 0, x, x.abs().clamp(min=least).copysign(x))
    return x.to(dtype)


def check_fits(subject: str, x: Tensor, dtype: torch.dtype) -> None:
    """For a value on the host, where to look at it costs no wait."""
    if x.dtype != torch.float32 or dtype.itemsize != 2:
        return
    if len(beyond := x[x.to(dtype).isinf() & x.isfinite()]):
        raise ValueError(
            f"{subject} holds {float(beyond[0]):g}, and {dtype} ends at "
            f"{torch.finfo(dtype).max:g}. Use a float_dtype with a wider range."
        )


def narrowed_mask(mask: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """An additive float32 mask in `dtype`, and a factor for each query, with the same softmax.

    Each row is moved so that its largest value is 0, and what then overflows has no weight anyway.
    Where even that value absorbs the scores in float32, the factor of 0 removes them.
    """
    largest = mask.amax(-1, keepdim=True)
    return (mask - largest).to(dtype), (largest > _ABSORBING).to(dtype)
