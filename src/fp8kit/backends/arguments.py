"""The plain forms in which operators hand their arguments to a backend."""

from __future__ import annotations

from typing import Literal, NamedTuple

from torch import Tensor

from fp8kit.blocks import Extent
from fp8kit.recipes import ScaleLimits

# What shares a scale in a matrix that is quantised along its rows and along its columns: a whole
# row or column of a group, the whole group, or 128 elements.
Sharing = Literal["line", "group", "run"]


class Operand(NamedTuple):
    """One side of a product: `data` is [rows, K], and `scale` has one element for each block.

    In a grouped product either may have a first dimension more, with an entry for each group.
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
        (*group_stride, row_stride, col_stride), cols = self.data.stride(), self.data.shape[-1]
        # The offset too, or PyTorch refuses to view the codes as words.
        start = self.data.data_ptr() | int(self.data.storage_offset()) * self.data.element_size()
        on_boundaries = (start | sum(group_stride) | row_stride | cols) % 16 == 0
        return col_stride == 1 and row_stride >= cols and on_boundaries


class ScaleRule(NamedTuple):
    """How a quantiser finds the scales of a [batch, rows, cols] input."""

    block_rows: Extent
    block_cols: Extent
    given: Tensor | None
    limits: ScaleLimits


class Groups(NamedTuple):
    """Each ends at its offset, but neither before its start nor past `rows`."""

    offsets: Tensor
    rows: int


class Quantized(NamedTuple):
    """Where a quantiser writes."""

    data: Tensor
    scale: Tensor


class BothWays(NamedTuple):
    """What to make of a [rows, cols] matrix whose rows may be in groups.

    `by_row` has the matrix's shape, and scales of [rows, 1] or [rows, runs]. Before it is made,
    each group's rows are multiplied by that group's row of `factors`.

    `by_column` is [cols, padded rows], as `plans.grouped.padded_rows` lays them out. Its scales are
    [groups, cols] or [runs, cols].
    """

    by_row: Quantized | None
    by_column: Quantized | None
    factors: Tensor | None
    sharing: Sharing
    limits: ScaleLimits
