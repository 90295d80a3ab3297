"""Casting and quantising in plain PyTorch."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fp8kit import encoding
from fp8kit.backends.arguments import ScaleRule
from fp8kit.blocks import block_max, spread
from fp8kit.formats import Format
from fp8kit.recipes import ScaleLimits


def cast(x: Tensor, out: Tensor, fmt: Format, saturate: bool) -> None:
    copy_codes(out, encoding.encode(x, fmt, saturate=saturate))


def quantize(x: Tensor, data: Tensor, scale: Tensor, fmt: Format, rule: ScaleRule) -> None:
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    extents = (1, rule.block_rows, rule.block_cols)
    if rule.given is not None:
        scale.copy_(
            encoding.round_up_to_power_of_two(rule.given) if rule.limits.pow2 else rule.given
        )
    else:
        scale.copy_(
            scale_within(block_max(encoding.finite_magnitudes(x), extents), fmt, rule.limits)
        )
    divisor = scale.masked_fill(~encoding.is_usable_scale(scale), math.nan)
    copy_codes(data, encoding.encode_quotient(x, spread(divisor, extents, x.shape), fmt))


def scale_within(amax: Tensor, fmt: Format, limits: ScaleLimits) -> Tensor:
    if limits.amax_floor is not None or limits.amax_limit is not None:
        amax = amax.clamp(limits.amax_floor, limits.amax_limit)
    scale = encoding.scale_for(amax, fmt, limits.full_range)
    return encoding.round_up_to_power_of_two(scale) if limits.pow2 else scale


def copy_codes(out: Tensor, codes: Tensor) -> None:
    # As bytes, so that no copy kernel can pass them through a float and change a NaN's code.
    out.view(torch.uint8).copy_(codes.view(torch.uint8))
