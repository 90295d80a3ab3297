"""The float64 answer for the convolution. It imports nothing of fp8kit's."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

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
    x = torch.nn.functional.pad(x.double(), (before[1], after[1], before[0], after[0]))
    x, weight = x.unflatten(1, (groups, x.shape[1] // groups)), weight.double()
    weight = weight.unflatten(0, (groups, len(weight) // groups))
    reach = [dilation[axis] * (weight.shape[3 + axis] - 1) for axis in (0, 1)]
    height, width = x.shape[3] - reach[0], x.shape[4] - reach[1]
    products = []
    for row, col in itertools.product(*map(range, weight.shape[3:])):
        shifted = x[..., row * dilation[0] :, col * dilation[1] :]
        seen = shifted[..., : height : stride[0], : width : stride[1]]
        products.append(torch.einsum("ngchw,goc->ngohw", seen, weight[..., row, col]))
    total = sum(products[1:], products[0]).flatten(1, 2)
    return total if bias is None else total + bias.double()[:, None, None]
