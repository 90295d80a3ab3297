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


class ForeignRule(NamedTuple):
    """Another library's way from amax to a scale, for its adapter. Without `top` there is none."""

    top: float | None = None  # where amax is put, and where larger values saturate
    amax_floor: float | None = None
    amax_limit: Tensor | None = None  # one element, which only the device reads
    scale_floor: float | None = None  # applied last, after pow2, and to blocks of zeros too


class ScaleRule(NamedTuple):
    """How a quantiser finds the scales of a [batch, rows, cols] input."""

    block_rows: Extent
    block_cols: Extent
    given: Tensor | None
    limits: ScaleLimits
    foreign: ForeignRule = ForeignRule()

    @property
    def may_overflow(self) -> bool:
        limited = self.limits.amax_limit is not None or self.foreign.amax_limit is not None
        return limited or self.given is not None


class Prologue(NamedTuple):
    """What a quantiser makes of its input first, in float32. None leaves a step out.

    With `norm(u) = u * rsqrt(mean(u**2) + eps) * weight + bias` along each row, that is
    `norm(x + residual) * activation(gate)`, or `norm((x + residual) * activation(gate))`.
    """

    residual: Tensor | None = None  # of the input's shape; only with a norm
    gate: Tensor | None = None  # likewise
    weight: Tensor | None = None  # [cols]; without it there is no norm
    bias: Tensor | None = None  # [cols]
    eps: float = 0.0
    activation: str = "silu"  # or "sigmoid", "gelu", "gelu_tanh" or "identity"
    norm_before_gate: bool = True
    rounds: bool = False  # the result is rounded to the input's type before it is quantised


class ByProducts(NamedTuple):
    """Where a prologue writes `x + residual`, and its result."""

    sums: Tensor | None = None
    values: Tensor | None = None


NO_PROLOGUE, NO_BY_PRODUCTS = Prologue(), ByProducts()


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
