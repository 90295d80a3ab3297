"""Float64 answers, worked out from the formats' definitions.

It imports nothing from the rest of the package, so it cannot share a fault with what it checks.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor


def code_values(dtype: torch.dtype) -> Tensor:
    """The value of each of a format's 256 codes."""
    name = str(dtype)
    mantissa_bits = 3 if "e4m3" in name else 2
    fnuz = name.endswith("fnuz")
    bias = 2 ** (6 - mantissa_bits) - (0 if fnuz else 1)
    magnitudes = []
    for code in range(128):
        exponent, mantissa = divmod(code, 2**mantissa_bits)
        significand = mantissa / 2**mantissa_bits + (1 if exponent else 0)
        magnitudes.append(significand * 2.0 ** (max(exponent, 1) - bias))
    if name.endswith("e4m3fn"):
        magnitudes[127] = math.nan
    if name.endswith("e5m2"):
        magnitudes[124:] = [math.inf, math.nan, math.nan, math.nan]
    table = magnitudes + [-magnitude for magnitude in magnitudes]
    if fnuz:
        table[128] = math.nan
    return torch.tensor(table, dtype=torch.float64)


def values(tensor: Any) -> Tensor:
    """What a QTensor that is not preshuffled stands for, or a plain tensor, in float64."""
    if isinstance(tensor, Tensor):
        return tensor.double()
    data, scale = tensor.data, tensor.scale.double()
    if isinstance(tensor.block, tuple):
        for axis, extent in zip((-2, -1), tensor.block, strict=True):
            size = data.shape[axis]
            scale = scale.repeat_interleave(min(extent, size), axis).narrow(axis, 0, size)
    result: Tensor = code_values(data.dtype).to(data.device)[data.view(torch.uint8).int()] * scale
    return result


def product(a: Any, b: Any, bias: Tensor | None = None) -> Tensor:
    result = values(a) @ values(b).T
    return result if bias is None else result + bias.double()


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The norm of the difference over the norm of `expected`. NaN anywhere gives NaN."""
    difference = float((actual.double() - expected).norm())
    size = float(expected.norm())
    if size == 0:
        return 0.0 if difference == 0 else math.inf
    return difference / size
