"""The plain forms in which operators hand their arguments to a backend."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from fp8kit.blocks import Extent


class Operand(NamedTuple):
    """One side of a product: `data` is [rows, K], and `scale` has one element for each block."""

    data: Tensor
    scale: Tensor | None  # None for activations that are not quantised
    block_rows: Extent
    block_cols: Extent


class ScaleRule(NamedTuple):
    """How a quantiser finds the scales of a [batch, rows, cols] input."""

    block_rows: Extent
    block_cols: Extent
    given: Tensor | None
    pow2: bool
    amax_limit: float | None
