"""Casting and quantising in plain PyTorch."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fp8kit import encoding
from fp8kit.backends.arguments import (
    NO_PROLOGUE,
    NOTHING_GIVEN,
    Given,
    Operand,
    Prologue,
    Quantized,
)
from fp8kit.backends.reference.prologue import ACTIVATIONS, apply_prologue
from fp8kit.blocks import block_extents, block_max, spread
from fp8kit.formats import FORMATS, Format
from fp8kit.scales import Scaling


def cast(x: Tensor, out: Tensor, fmt: Format, saturate: bool) -> None:
    copy_codes(out, encoding.encode(x, fmt, saturate=saturate))


def quantize(x: Tensor, out: Quantized, scaling: Scaling, given: Given, prologue: Prologue) -> None:
    x, extents = apply_prologue(x, prologue, out), block_extents(scaling.block, x.shape)
    if given.scale is None:
        amax = block_max(encoding.finite_magnitudes(x), extents)
        limit = given.amax_limit
        scale = scaling.scales_for(amax if limit is None else torch.fmin(amax, limit))
    else:
        scale = encoding.round_up_to_power_of_two(given.scale) if scaling.pow2 else given.scale
    out.scale.copy_(scale)
    divisor = scale.masked_fill(~encoding.is_usable_scale(scale), math.nan)
    quotient = (x / spread(divisor, extents, x.shape)).masked_fill(~x.isfinite(), math.nan)
    if scaling.top is not None and given.may_overflow(scaling):
        quotient = quotient.clamp(-scaling.top, scaling.top)
    copy_codes(out.data, encoding.encode(quotient, FORMATS[scaling.dtype]))


def quantize_activated(
    parts: Sequence[Tensor], activations: Sequence[str], out: Quantized, scaling: Scaling
) -> None:
    rows = [ACTIVATIONS[name](x.float()) for x, name in zip(parts, activations, strict=True)]
    into = Quantized(out.data[None], out.scale[None])
    quantize(torch.cat(rows, 1)[None], into, scaling, NOTHING_GIVEN, NO_PROLOGUE)


def dequantize(source: Operand, out: Tensor) -> None:
    assert source.scale is not None
    extents = source.block_rows, source.block_cols
    out.copy_(encoding.scaled_values(source.data, source.scale, extents, out.dtype))


def copy_codes(out: Tensor, codes: Tensor) -> None:
    # As bytes, so that no copy kernel can pass them through a float and change a NaN's code.
    out.view(torch.uint8).copy_(codes.view(torch.uint8))
