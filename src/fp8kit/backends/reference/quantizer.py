"""Casting and quantising in plain PyTorch."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fp8kit import encoding
from fp8kit.backends.arguments import (
    NO_BY_PRODUCTS,
    NO_PROLOGUE,
    ByProducts,
    ForeignRule,
    Prologue,
    ScaleRule,
)
from fp8kit.backends.reference.prologue import apply_prologue
from fp8kit.blocks import block_max, spread
from fp8kit.formats import SMALLEST_SCALE, Format
from fp8kit.recipes import ScaleLimits


def cast(x: Tensor, out: Tensor, fmt: Format, saturate: bool) -> None:
    copy_codes(out, encoding.encode(x, fmt, saturate=saturate))


def quantize(
    x: Tensor,
    data: Tensor,
    scale: Tensor,
    fmt: Format,
    rule: ScaleRule,
    prologue: Prologue = NO_PROLOGUE,
    by_products: ByProducts = NO_BY_PRODUCTS,
) -> None:
    x = apply_prologue(x, prologue, by_products)
    top = rule.foreign.top
    extents = (1, rule.block_rows, rule.block_cols)
    if rule.given is not None:
        scale.copy_(
            encoding.round_up_to_power_of_two(rule.given) if rule.limits.pow2 else rule.given
        )
    else:
        amax = block_max(encoding.finite_magnitudes(x), extents)
        scale.copy_(
            scale_within(amax, fmt, rule.limits)
            if top is None
            else _foreign_scale(amax, top, rule.foreign, rule.limits.pow2)
        )
    divisor = scale.masked_fill(~encoding.is_usable_scale(scale), math.nan)
    quotient = (x / spread(divisor, extents, x.shape)).masked_fill(~x.isfinite(), math.nan)
    if top is not None and rule.may_overflow:
        quotient = quotient.clamp(-top, top)
    copy_codes(data, encoding.encode(quotient, fmt))


def scale_within(amax: Tensor, fmt: Format, limits: ScaleLimits) -> Tensor:
    if limits.amax_floor is not None or limits.amax_limit is not None:
        amax = amax.clamp(limits.amax_floor, limits.amax_limit)
    scale = encoding.scale_for(amax, fmt, limits.full_range)
    return encoding.round_up_to_power_of_two(scale) if limits.pow2 else scale


def _foreign_scale(amax: Tensor, top: float, rule: ForeignRule, pow2: bool) -> Tensor:
    if rule.amax_limit is not None:
        amax = torch.fmin(amax, rule.amax_limit)
    amax = amax.clamp(min=rule.amax_floor or 0)
    # Dividing by a Python number would multiply by its reciprocal on a GPU.
    scale = (amax / torch.full_like(amax, top)).clamp(min=SMALLEST_SCALE)
    if pow2:
        scale = encoding.round_up_to_power_of_two(scale)
    if rule.scale_floor is None:
        return scale.masked_fill(amax == 0, 1.0)
    return scale.clamp(min=rule.scale_floor)


def copy_codes(out: Tensor, codes: Tensor) -> None:
    # As bytes, so that no copy kernel can pass them through a float and change a NaN's code.
    out.view(torch.uint8).copy_(codes.view(torch.uint8))
