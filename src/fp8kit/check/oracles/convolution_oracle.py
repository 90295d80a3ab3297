"""Float64 answers for sliding windows. It imports nothing from the rest of the package."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor


def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1, 1),
    before: Sequence[int] = (0, 0),
    after: Sequence[int] = (0, 0),
    dilation: Sequence[int] = (1, 1),
    groups: int = 1,
) -> Tensor:
    """From the definition: a product over channels for each tap."""
    x = _padded(x, before, after, 0).unflatten(1, (groups, x.shape[1] // groups))
    taps = weight.double().unflatten(0, (groups, len(weight) // groups)).flatten(3).unbind(3)
    pairs = zip(_seen_by_taps(x, weight.shape[2:], stride, dilation), taps, strict=True)
    first, *rest = (torch.einsum("ngchw,goc->ngohw", *pair) for pair in pairs)
    total = sum(rest, first).flatten(1, 2)
    return total if bias is None else total + bias.double()[:, None, None]


def largest_in_windows(
    x: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int],
    before: Sequence[int],
    after: Sequence[int],
    dilation: Sequence[int],
) -> Tensor:
    seen = _seen_by_taps(_padded(x, before, after, -math.inf), kernel, stride, dilation)
    return torch.stack(list(seen)).amax(0)


def _padded(x: Tensor, before: Sequence[int], after: Sequence[int], value: float) -> Tensor:
    amounts = before[1], after[1], before[0], after[0]
    return torch.nn.functional.pad(x.double(), amounts, value=value)


def _seen_by_taps(
    x: Tensor, kernel: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
) -> Iterator[Tensor]:
    height, width = (x.shape[axis] - dilation[axis] * (kernel[axis] - 1) for axis in (-2, -1))
    for row, col in itertools.product(*map(range, kernel)):
        shifted = x[..., row * dilation[0] :, col * dilation[1] :]
        yield shifted[..., : height : stride[0], : width : stride[1]]
