"""The argument checks that `attention`, `paged_attention` and the cache share."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fp8kit.backends.attention import Softmax
from fp8kit.checks import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    check_shape,
    check_tensor_on,
    checked_number,
    is_integer,
)
from fp8kit.plans.attention import MOST_HEAD_SIZE

MOST_POSITIONS = 2**30


def check_axes(name: str, value: Tensor, axes: str) -> None:
    if value.ndim != axes.count(",") + 1:
        raise ValueError(f"{name} must have shape ({axes}); got {tuple(value.shape)}.")


def check_head_size(name: str, size: int) -> None:
    if not 0 < size <= MOST_HEAD_SIZE:
        raise ValueError(f"a head of {name} must have 1 to {MOST_HEAD_SIZE} elements; got {size}.")


def check_grouped_heads(heads: int, key_heads: int, holder: str) -> None:
    if heads and (not key_heads or heads % key_heads):
        raise ValueError(
            f"q must have a multiple of the {key_heads} heads of {holder}; got {heads}."
        )


def check_positions(name: str, count: int) -> None:
    if count > MOST_POSITIONS:
        raise ValueError(f"{name} may have at most 2**30 positions; got {count}.")


def check_per_sequence(name: str, value: Tensor, q: Tensor) -> None:
    check_tensor_on(name, value, INDEX_DTYPES, "q", q.device)
    check_shape(name, value, q.shape[:1], "one for each sequence of q")


def check_no_gradient(call: str, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{call} is for inference, but {name} requires a gradient. Call it under "
                "torch.no_grad(), or train with 16-bit attention."
            )


def checked_softmax(
    q: Tensor,
    heads: int,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Softmax:
    scale = int(q.shape[3]) ** -0.5 if scale is None else checked_number("scale", scale)
    if not -math.inf < scale < math.inf:
        raise ValueError(f"scale must be finite; got {scale}.")
    if window is not None:
        if not is_integer(window):
            raise TypeError(f"window must be an integer or None; got {type(window).__name__}.")
        if window < 1:
            raise ValueError(f"window must be at least 1, or None for no limit; got {window}.")
        window = min(int(window), MOST_POSITIONS)
    if softcap is not None and not 0 < (softcap := checked_number("softcap", softcap)) < math.inf:
        raise ValueError(f"softcap must be positive and finite, or None for none; got {softcap}.")
    if sinks is not None:
        check_tensor_on("sinks", sinks, FLOAT_DTYPES, "q", q.device)
        check_shape("sinks", sinks, (heads,), "one for each head of q")
    return Softmax(scale, window, softcap, sinks)
