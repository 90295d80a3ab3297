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


def _decoded(codes: Tensor) -> Tensor:
    return code_values(codes.dtype).to(codes.device)[codes.view(torch.uint8).int()]


def nearest_values(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The format's value nearest to each of `x`; of two, the one with the even code."""
    grid = code_values(dtype)[:128]
    grid = grid[grid.isfinite()].to(x.device)
    magnitude = x.double().abs().nan_to_num(0.0).clamp(max=float(grid[-1]))
    above = torch.searchsorted(grid, magnitude.contiguous()).clamp(min=1)
    middle = (grid[above - 1] + grid[above]) / 2
    goes_up = (magnitude > middle) | ((magnitude == middle) & (above % 2 == 0))
    return grid[above - 1 + goes_up].copysign(x.double()).masked_fill(x.isnan(), math.nan)


def quantized_values(x: Tensor, dtype: torch.dtype, rows: int, cols: int) -> Tensor:
    """What a finite matrix stands for, once quantised in blocks of `rows` by `cols`."""
    x = x.float().cpu()
    scale = (block_amax(x, rows, cols) / top_of(dtype)).float()
    return nearest_values(x / scale, dtype) * scale.double()


def microscaled_values(x: Tensor, dtype: torch.dtype) -> Tensor:
    """What a finite matrix stands for in MXFP8, with scales that are rounded up."""
    x = x.double().cpu()
    scale = torch.exp2((block_amax(x, 1, 32) / top_of(dtype)).log2().ceil().clamp(min=-126))
    return nearest_values(x / scale, dtype) * scale


def top_of(dtype: torch.dtype) -> float:
    return (448 if "e4m3" in str(dtype) else 57344) / (2 if str(dtype).endswith("fnuz") else 1)


def block_amax(x: Tensor, rows: int, cols: int) -> Tensor:
    """For each element of a finite matrix, the largest magnitude in its block."""
    rows, cols = min(rows, x.shape[0]), min(cols, x.shape[1])
    padded = torch.nn.functional.pad(x.double().abs(), (0, -x.shape[1] % cols, 0, -len(x) % rows))
    blocks = padded.reshape(len(padded) // rows, rows, -1, cols)
    amax = blocks.amax((1, 3), keepdim=True).expand_as(blocks).reshape(padded.shape)
    return amax[: x.shape[0], : x.shape[1]]


def rms_norm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    x = x.double()
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight.double()


def activation(x: Tensor, name: str = "silu") -> Tensor:
    x = x.double()
    if name == "gelu":
        return x * torch.erfc(-x / math.sqrt(2)) / 2
    if name == "gelu_tanh":  # (1 + tanh(u)) / 2, in a form that keeps the negative tail
        return x / (1 + torch.exp(-2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return (torch.ones_like(x) if name == "sigmoid" else x) / (1 + torch.exp(-x))


def share_of_other_codes(tensor: Any, exact: Tensor, scale: Tensor) -> float:
    """The share of a QTensor's codes that are not the nearest to `exact / scale`.

    It is infinite if one is more than a step away, or a scale is off by more than float32's noise.
    """
    table = code_values(tensor.data.dtype).to(exact.device)
    found = _decoded(tensor.data).to(exact.device).contiguous()
    nearest = nearest_values(exact / scale, tensor.data.dtype).contiguous()
    ladder = table[table.isfinite()].unique()
    steps = (torch.searchsorted(ladder, found) - torch.searchsorted(ladder, nearest)).abs()
    close = (steps <= 1) & (found.isfinite() == nearest.isfinite())
    if not (close & ((_element_scales(tensor) / scale - 1).abs() <= 1e-5)).all():
        return math.inf
    return float((~same_values(found, nearest)).double().mean())


def values(tensor: Any) -> Tensor:
    """What a QTensor stands for, or a plain tensor of floats or codes, in float64."""
    if isinstance(tensor, Tensor):
        return _decoded(tensor) if "float8" in str(tensor.dtype) else tensor.double()
    data, scale = tensor.data, _element_scales(tensor)
    if tensor.preshuffled:
        data = _in_ordinary_order(data, *tensor.shape[-2:])
    return _decoded(data) * scale


def _element_scales(tensor: Any) -> Tensor:
    scale: Tensor = tensor.scale.double()
    if isinstance(tensor.block, tuple):
        for axis, extent in zip((-2, -1), tensor.block, strict=True):
            size = tensor.shape[axis]
            scale = scale.repeat_interleave(min(extent, size), axis).narrow(axis, 0, size)
    return scale


def _in_ordinary_order(data: Tensor, rows: int, cols: int) -> Tensor:
    n = torch.arange(rows, device=data.device)[:, None]
    k = torch.arange(cols, device=data.device)
    places = n // 16 * 16 * data.shape[-1] + k // 16 * 256 + n % 16 * 16 + k % 16
    return data.view(torch.uint8).flatten(-2)[..., places].view(data.dtype)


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


def worst_error(actual: Tensor, a: Any, b: Any, bias: Tensor | None = None) -> float:
    """A product's largest error beyond its one rounding, over the sum of that cell's magnitudes.

    Unlike a norm, it shows one wrong cell among millions.
    """
    sizes = product(values(a).abs(), values(b).abs(), None if bias is None else bias.abs())
    return worst_excess(actual, product(a, b, bias), sizes)


def worst_excess(actual: Tensor, expected: Tensor, sizes: Tensor) -> float:
    """The largest error beyond one rounding to the type of `actual`, over `sizes`."""
    if actual.dtype.itemsize == 1:
        found = _decoded(actual)
        rounding = (nearest_values(expected, actual.dtype) - expected).abs()
    else:
        found, rounding = actual.double(), expected.abs() * torch.finfo(actual.dtype).eps / 2
    excess = (found - expected).abs() - rounding
    errors = (excess.clamp(min=0) / sizes).masked_fill(same_values(found, expected), 0)
    return float(errors.nan_to_num(math.inf, math.inf).max())


def same_values(actual: Tensor, expected: Tensor) -> Tensor:
    return (actual == expected) | (actual.isnan() & expected.isnan())
