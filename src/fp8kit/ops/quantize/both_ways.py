"""A matrix quantised along its rows and along its columns, and the product of such columns.

A weight's gradient sums over tokens, so its operands need scales along the columns and, for the FP8
units, the tokens contiguous.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp8kit.activations import Activation
from fp8kit.backends import backend_for
from fp8kit.backends.arguments import BothWays, Groups, Operand, Quantized
from fp8kit.backends.experts import Maxima, Routing
from fp8kit.blocks import Block, at_least_one, ceil_div
from fp8kit.ops.gemm.dense import dense_gemm
from fp8kit.ops.gemm.grouped import k_grouped_gemm
from fp8kit.ops.gemm.operands import as_matrix
from fp8kit.ops.quantize.plain import quantize_as
from fp8kit.plans.grouped import BLOCK, padded_rows
from fp8kit.runtime import operator
from fp8kit.scales import Scaling
from fp8kit.tensor import QTensor

_Part = Tensor | None
_Outputs = tuple[Quantized | None, Quantized | None]  # by row, and by column


class Columns(NamedTuple):
    """As `BothWays.by_column` describes them."""

    data: Tensor
    scale: Tensor


def both_ways_block(block: Block) -> Block | None:
    """The block of a matrix's columns, if its rows have `block` and this quantiser can make it."""
    return "row" if block == "outer" else block if block in ("row", "tensor", (1, BLOCK)) else None


def quantize_both_ways(
    x: Tensor,
    offsets: Tensor | None,
    scaling: Scaling,
    *,
    rows: bool = True,
    columns: bool = True,
    factors: Tensor | None = None,
    routing: Routing | None = None,
    maxima: Maxima | None = None,
) -> tuple[QTensor | None, Columns | None]:
    """Those of the two that are asked for. If there are `offsets`, there is a group.

    Rows in no group influence nothing, and what they become is undefined. With `routing`, `x` has
    a row for each token, and stands for the matrix that has one for each slot.
    """
    block, spans_groups = scaling.block, scaling.block == "tensor" and offsets is not None
    if not (rows or columns):
        return None, None
    if not columns and factors is None and routing is None and not spans_groups:
        return quantize_as(x, scaling), None
    data, scale, *by_column = _both_ways(
        x, offsets, factors, scaling, rows, columns, routing, maxima
    )
    by_row = None
    if data is not None and scale is not None:
        is_one = block == "tensor" and not spans_groups
        by_row = QTensor(data, scale[0, 0] if is_one else scale, "row" if spans_groups else block)
    return by_row, Columns(*by_column) if columns else None  # type: ignore[arg-type]


def columns_bytes(rows: int, cols: int, groups: int | None, block: Block) -> int:
    length = padded_rows(rows, groups)
    return cols * (length + 4 * _column_scale_count(length, groups, block))


def multiply_columns(
    a: Columns, b: Columns, groups: Groups | None, block: Block, out_dtype: torch.dtype
) -> Tensor:
    """`a.T @ b` of the matrices that they were made from, or that for each group."""
    if groups is None:
        left, right = (
            QTensor(data, scale[0, 0] if block == "tensor" else scale.T, block)
            for data, scale in (a, b)
        )
        return dense_gemm(left, right, None, out_dtype)
    first, second = (
        Operand(data, scale[:, :, None], 1, None)
        if isinstance(block, str)
        else Operand(data, scale.T.expand(groups.offsets.shape[0], -1, -1), 1, BLOCK)
        for data, scale in (a, b)
    )
    return k_grouped_gemm(first, second, groups, out_dtype)


def _column_scale_count(length: int, groups: int | None, block: Block) -> int:
    return (1 if groups is None else groups) if isinstance(block, str) else ceil_div(length, BLOCK)


@operator
def _both_ways(
    x: Tensor,
    offsets: Tensor | None,
    factors: Tensor | None,
    scaling: Scaling,
    rows: bool,
    columns: bool,
    routing: Routing | None,
    maxima: Maxima | None,
) -> Iterator[tuple[_Part, _Part, _Part, _Part]]:
    height = x.shape[0] if routing is None else routing.slot_count
    outs = _empty_outputs(x, height, offsets, scaling, rows, columns)
    yield _parts(outs)
    backend = backend_for(x.device)
    if height and x.shape[1]:
        wanted = BothWays(*outs, factors if rows else None, scaling, routing, maxima)
        backend.quantize_both_ways(x, None if offsets is None else Groups(offsets, height), wanted)
    else:
        _fill_for_no_values(outs)


@operator
def gated_both_ways(
    inputs: Sequence[Tensor],
    activation: str,
    factors: Sequence[Tensor | None],
    scaling: Scaling,
    rows: bool,
    columns: bool,
) -> Iterator[tuple[_Part, _Part, _Part, _Part, _Part, _Part, _Part, _Part]]:
    """What `_both_ways` gives for each value of `Backend.quantize_gated`, under its `factors`."""
    gate, *_ = matrices = [as_matrix(each) for each in inputs]
    outs = [_empty_outputs(gate, gate.shape[0], None, scaling, rows, columns) for _ in factors]
    yield (*_parts(outs[0]), *_parts(outs[1] if len(outs) > 1 else (None, None)))
    if gate.numel():
        wanted = [BothWays(*out, own, scaling) for out, own in zip(outs, factors, strict=True)]
        backend_for(gate.device).quantize_gated(matrices, Activation(activation), wanted)
    else:
        for each in outs:
            _fill_for_no_values(each)


def _empty_outputs(
    x: Tensor, height: int, offsets: Tensor | None, scaling: Scaling, rows: bool, columns: bool
) -> _Outputs:
    width, groups = x.shape[1], None if offsets is None else offsets.shape[0]
    length, by_row, by_column = padded_rows(height, groups), None, None
    if rows:
        codes = x.new_empty((height, width), dtype=scaling.dtype)
        if scaling.block == "tensor":  # one for each row, and one even if there is none
            count = height if offsets is not None else at_least_one(height)
            by_row = Quantized(codes, x.new_empty((count, 1), dtype=torch.float32))
        else:
            by_row = Quantized(codes, scaling.new_scales(codes))
    if columns:
        count = _column_scale_count(length, groups, scaling.block)
        scale = x.new_empty((count, width), dtype=torch.float32)
        by_column = Quantized(x.new_empty((width, length), dtype=scaling.dtype), scale)
    return by_row, by_column


def _parts(outs: _Outputs) -> tuple[_Part, _Part, _Part, _Part]:
    by_row, by_column = outs
    return *(by_row or (None, None))[:2], *(by_column or (None, None))[:2]


def _fill_for_no_values(outs: _Outputs) -> None:
    for each in filter(None, outs):
        each.data.view(torch.uint8).fill_(0)
        each.scale.fill_(1)
