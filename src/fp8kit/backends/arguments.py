"""The plain forms in which operators hand their arguments to a backend."""

from __future__ import annotations

from typing import NamedTuple

from torch import Tensor

from fp8kit.blocks import Extent


class Operand(NamedTuple):
    """One side of a product: `data` is [rows, K], and `scale` has one element for each block.

    Preshuffled `data` is the [rows, K] corner of its padded buffer, whose strides it keeps.
    """

    data: Tensor
    scale: Tensor | None  # None for activations that are not quantised
    block_rows: Extent
    block_cols: Extent
    preshuffled: bool = False

    @property
    def aligned(self) -> bool:
        """K is contiguous, and K and every row's address are multiples of 16."""
        (row_stride, col_stride), cols = self.data.stride(), self.data.shape[1]
        # The offset too, or PyTorch refuses to view the codes as words.
        start = self.data.data_ptr() | int(self.data.storage_offset()) * self.data.element_size()
        on_boundaries = (start | row_stride | cols) % 16 == 0
        return col_stride == 1 and row_stride >= cols and on_boundaries


class ScaleRule(NamedTuple):
    """How a quantiser finds the scales of a [batch, rows, cols] input."""

    block_rows: Extent
    block_cols: Extent
    given: Tensor | None
    pow2: bool
    amax_limit: float | None
