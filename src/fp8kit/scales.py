"""Scaling: how floats become codes and scales, as one value."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fp8kit.blocks import Block, block_counts, block_extents, ceil_div
from fp8kit.encoding import round_up_to_power_of_two, scale_for
from fp8kit.formats import FORMATS, SMALLEST_SCALE


class Scaling(NamedTuple):
    """A block's scale puts its largest magnitude, amax, at the top of the format."""

    dtype: torch.dtype  # of the codes
    block: Block = "row"
    pow2: bool = False  # scales are rounded up to powers of two
    amax_limit: float | None = None
    amax_floor: float | None = None
    top: float | None = None  # in the place of the format's own; larger quotients saturate there
    scale_floor: float | None = None  # applied last, and to blocks of zeros too
    scale_dtype: torch.dtype = torch.float32  # or E8M0, with `pow2`
    # The scales of (1, c) blocks lie by column, a multiple of this apart; with None, by row. A GEMM
    # reads one column at each step, and with 16 Triton compiles nothing new for more rows.
    alignment: int | None = 16

    def scales_for(self, amax: Tensor) -> Tensor:
        """In plain PyTorch and in float32. This defines them for every backend."""
        amax = amax.clamp(self.amax_floor or 0, self.amax_limit or math.inf)
        zero = 1.0 if self.scale_floor is None else SMALLEST_SCALE
        scale = scale_for(amax, FORMATS[self.dtype], self.top, zero)
        scale = round_up_to_power_of_two(scale) if self.pow2 else scale
        return scale.clamp(min=self.scale_floor or 0)

    def new_scales(self, x: Tensor) -> Tensor:
        """Room for those of `x`."""
        if self.block == "tensor":
            return x.new_empty((), dtype=self.scale_dtype)
        counts = block_counts(x.shape, block_extents(self.block, x.shape))
        if isinstance(self.block, str) or self.block[0] != 1 or self.alignment is None:
            return x.new_empty(counts, dtype=self.scale_dtype)
        column = ceil_div(math.prod(counts[:-1]), self.alignment) * self.alignment
        row_strides = [math.prod(counts[axis:-1]) for axis in range(1, len(counts))]
        return x.new_empty_strided(counts, (*row_strides, column), dtype=self.scale_dtype)
