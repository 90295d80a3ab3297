"""Casting and quantising in plain PyTorch."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fp8kit import encoding
from fp8kit.backends.arguments import ScaleRule
from fp8kit.blocks import block_max, spread
from fp8kit.formats import Format


def cast(x: Tensor, out: Tensor, fmt: Format, saturate: bool) -> None:
    _copy_codes(out, encoding.encode(x, fmt, saturate=saturate))


def quantize(x: Tensor, data: Tensor, scale: Tensor, fmt: Format, rule: ScaleRule) -> None:
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    extents = (1, rule.block_rows, rule.block_cols)
    if rule.given is not None:
        scale.copy_(rule.given)
    else:
        amax = block_max(encoding.finite_magnitudes(x), extents)
        if rule.amax_limit is not None:
            amax = amax.clamp(max=rule.amax_limit)
        scale.copy_(encoding.scale_for(amax, fmt))
    if rule.pow2:
        scale.copy_(encoding.round_up_to_power_of_two(scale))
    divisor = scale.masked_fill(~encoding.is_usable_scale(scale), math.nan)
    _copy_codes(data, encoding.encode_quotient(x, spread(divisor, extents, x.shape), fmt))


def _copy_codes(out: Tensor, codes: Tensor) -> None:
    # As bytes, so that no copy kernel can pass them through a float and change a NaN's code.
    out.view(torch.uint8).copy_(codes.view(torch.uint8))
