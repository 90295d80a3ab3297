"""The plain forms in which operators hand their arguments to a backend."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from fp8kit.backends.experts import Maxima, Routing
from fp8kit.blocks import Extent, at_least_one
from fp8kit.formats import E8M0
from fp8kit.plans.plan import OperandLayout, Problem
from fp8kit.scales import Scaling


class Operand(NamedTuple):
    """One side of a product: `data` is [rows, K], and `scale` has one element for each block.

    In a grouped product either may have a first dimension more, with an entry for each group.
    Preshuffled `data` is the [rows, K] corner of its padded buffer, whose strides it keeps.
    Scales are float32, or E8M0 if the block is (1, 32).
    """

    data: Tensor
    scale: Tensor | None  # None for activations that are not quantised
    block_rows: Extent
    block_cols: Extent
    preshuffled: bool = False

    @property
    def microscaled(self) -> bool:
        return self.scale is not None and self.scale.dtype == E8M0

    @property
    def aligned(self) -> bool:
        """K is contiguous, and K and every row's address are multiples of 16."""
        (*group_stride, row_stride, col_stride), cols = self.data.stride(), self.data.shape[-1]
        # The offset too, or PyTorch refuses to view the codes as words.
        start = (
            self.data.data_ptr() | cast(int, self.data.storage_offset()) * self.data.element_size()
        )
        on_boundaries = (start | sum(group_stride) | row_stride | cols) % 16 == 0
        return col_stride == 1 and row_stride >= cols and on_boundaries


def problem_of(a: Operand, b: Operand, bias: Tensor | None, out_dtype: torch.dtype) -> Problem:
    """What a planner is told."""
    (m, k), bias_dtype = a.data.shape, None if bias is None else bias.dtype
    left, right = (
        OperandLayout(x.data.dtype, *x[2:4], x.aligned, x.preshuffled, x.microscaled)
        for x in (a, b)
    )
    dense = a.data.stride(0) == k and b.data.stride(-2) == k
    return Problem(m, b.data.shape[-2], k, left, right, out_dtype, bias_dtype, dense)


class QuantizingProduct(NamedTuple):
    """A weight, and how its input is quantised: by "row", in blocks of (1, c), or not at all."""

    b: Operand
    bias: Tensor | None
    scaling: Scaling | None
    static_scale: Tensor | None = None  # [], or one for each group; with the block "row"


class Given(NamedTuple):
    """What a quantiser is given in tensors, which only the device reads."""

    scale: Tensor | None = None  # one for each block
    amax_limit: Tensor | None = None  # one element, applied before the scaling's own bounds

    def may_overflow(self, scaling: Scaling) -> bool:
        return not (self.scale is None and self.amax_limit is None and scaling.amax_limit is None)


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


class Quantized(NamedTuple):
    """Where a quantiser writes, and where its prologue writes `x + residual` and its result."""

    data: Tensor
    scale: Tensor
    sums: Tensor | None = None
    values: Tensor | None = None


NO_PROLOGUE, NOTHING_GIVEN = Prologue(), Given()


class Groups(NamedTuple):
    """Each ends at its offset, but neither before its start nor past `rows`."""

    offsets: Tensor
    rows: int


class Factors(NamedTuple):
    """A transposed weight's row scales, which go into the other operand, and its own scale then."""

    rows: Tensor
    one: Tensor


class BothWays(NamedTuple):
    """What to make of a [rows, cols] matrix whose rows may be in groups.

    `by_row` has the matrix's shape, and scales of [rows, 1] or [rows, blocks]. Before it is made,
    each group's rows are multiplied by that group's row of `factors`.

    `by_column` is [cols, padded rows], as `plans.grouped.padded_rows` lays them out. Its scales are
    [groups, cols] or [blocks, cols].

    The block is a whole row or column of a group ("row"), the group ("tensor"), or (1, 128).
    With `routing`, the matrix is gathered from one that has a row for each token.
    """

    by_row: Quantized | None
    by_column: Quantized | None
    factors: Tensor | None
    scaling: Scaling
    routing: Routing | None = None
    maxima: Maxima | None = None  # for the block "row", if they are known


def as_integers(tensor: Tensor) -> Tensor:
    """For a copy that must keep every bit."""
    return tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.element_size()])


def memory_order(tensor: Tensor) -> list[int]:
    """Its axes, from the outermost in memory to the innermost."""
    strides = tensor.stride()
    return sorted(range(tensor.ndim), key=lambda axis: (strides[axis] != 0, -strides[axis]))


def empty_in_order(
    like: Tensor, shape: Sequence[int], order: Sequence[int], dtype: torch.dtype
) -> Tensor:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], step = step, step * at_least_one(shape[axis])
    return like.new_empty_strided(shape, strides, dtype=dtype)


def converted(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """`tensor.to(dtype)`, in a form that can be recorded."""
    if tensor.dtype == dtype:
        return tensor
    return empty_in_order(tensor, tensor.shape, memory_order(tensor), dtype).copy_(tensor)
