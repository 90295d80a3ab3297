"""A matrix quantised along its rows and along its columns, and the product of such columns.

A weight's gradient sums over tokens, so its operands need scales along the columns and, for the FP8
units, the tokens contiguous.
"""

from __future__ import annotations

from typing import NamedTuple, cast

import torch
from torch import Tensor

from fp8kit.backends.arguments import BothWays, Groups, Operand, Quantized, Sharing
from fp8kit.blocks import Block, ceil_div
from fp8kit.formats import FORMATS
from fp8kit.ops.dispatch import backend_for, detached, is_traced, on_device
from fp8kit.ops.gemm.dense import multiply
from fp8kit.ops.gemm.grouped import multiply_along_groups
from fp8kit.ops.quantize.plain import allocate_quantized, quantize_within
from fp8kit.plans.grouped import BLOCK, padded_rows
from fp8kit.recipes import ScaleLimits
from fp8kit.tensor import QTensor

BLOCK_OF: dict[Sharing, Block] = {"line": "row", "group": "tensor", "run": (1, BLOCK)}


class Columns(NamedTuple):
    """As `BothWays.by_column` describes them."""

    data: Tensor
    scale: Tensor


def sharing_for(block: Block | None) -> Sharing | None:
    """How the columns of a matrix share scales if its rows have `block`. None is in another way."""
    if block is None or block in ("row", "outer"):
        return "line"
    return "group" if block == "tensor" else "run" if block == (1, BLOCK) else None


def quantize_both_ways(
    x: Tensor,
    offsets: Tensor | None,
    dtype: torch.dtype,
    sharing: Sharing,
    limits: ScaleLimits,
    *,
    rows: bool = True,
    columns: bool = True,
    factors: Tensor | None = None,
) -> tuple[QTensor | None, Columns | None]:
    """Those of the two that are asked for. If there are `offsets`, there is a group.

    Rows in no group influence nothing, and what they become is undefined.
    """
    block, spans_groups = BLOCK_OF[sharing], sharing == "group" and offsets is not None
    if not (rows or columns):
        return None, None
    if not columns and factors is None and not spans_groups:
        return quantize_within(x, dtype, block, limits), None
    run = _traced_both_ways if is_traced(x, offsets, factors) else _both_ways
    data, scale, *by_column = run(
        detached(x), offsets, factors, dtype, sharing, rows, columns, *limits
    )
    by_row = None
    if rows and block == "tensor" and not spans_groups:
        by_row = QTensor(data, scale[0, 0], block)
    elif rows:
        by_row = QTensor(data, scale, "row" if spans_groups else block)
    return by_row, Columns(*by_column) if columns else None


def columns_bytes(rows: int, cols: int, groups: int | None, sharing: Sharing) -> int:
    length = padded_rows(rows, groups)
    return cols * (length + 4 * _column_scale_count(length, groups, sharing))


def multiply_columns(
    a: Columns, b: Columns, groups: Groups | None, sharing: Sharing, out_dtype: torch.dtype
) -> Tensor:
    """`a.T @ b` of the matrices that they were made from, or that for each group."""
    if groups is None:
        return multiply(_as_quantized(a, sharing), _as_quantized(b, sharing), None, out_dtype)
    count = groups.offsets.shape[0]
    left, right = _as_operand(a, count, sharing), _as_operand(b, count, sharing)
    return multiply_along_groups(left, right, groups, out_dtype)


def _as_quantized(columns: Columns, sharing: Sharing) -> QTensor:
    scale = columns.scale[0, 0] if sharing == "group" else columns.scale.T
    return QTensor(columns.data, scale, BLOCK_OF[sharing])


def _as_operand(columns: Columns, groups: int, sharing: Sharing) -> Operand:
    if sharing == "run":
        return Operand(columns.data, columns.scale.T.expand(groups, -1, -1), 1, BLOCK)
    return Operand(columns.data, columns.scale[:, :, None], 1, None)


def _column_scale_count(length: int, groups: int | None, sharing: str) -> int:
    return ceil_div(length, BLOCK) if sharing == "run" else 1 if groups is None else groups


def _allocate(
    x: Tensor,
    offsets: Tensor | None,
    factors: Tensor | None,
    dtype: torch.dtype,
    sharing: str,
    rows: bool,
    columns: bool,
    *_: object,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """What is not asked for is empty."""
    groups, width = None if offsets is None else offsets.shape[0], x.shape[1] if columns else 0
    length = padded_rows(x.shape[0], groups)
    like = x[None] if rows else x[None, :0]
    data, scale = allocate_quantized(like, dtype, 1, BLOCK if sharing == "run" else None)
    if sharing == "group" and offsets is None:  # the first is the tensor's, also if it has no rows
        scale = scale.new_empty((1, torch.sym_max(scale.shape[1], 1), 1))
    return (
        data[0],
        scale[0],
        x.new_empty((width, length), dtype=dtype),
        x.new_empty((_column_scale_count(length, groups, sharing), width), dtype=torch.float32),
    )


def _both_ways(
    x: Tensor,
    offsets: Tensor | None,
    factors: Tensor | None,
    dtype: torch.dtype,
    sharing: str,
    rows: bool,
    columns: bool,
    pow2: bool,
    amax_limit: float | None,
    amax_floor: float | None,
    full_range: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    backend = backend_for(x.device)
    results = _allocate(x, offsets, factors, dtype, sharing, rows, columns)
    if x.numel() == 0:
        return results[0], results[1].fill_(1), results[2].zero_(), results[3].fill_(1)
    wanted = BothWays(
        Quantized(*results[:2]) if rows else None,
        Quantized(*results[2:]) if columns else None,
        factors if rows else None,
        cast(Sharing, sharing),
        ScaleLimits(pow2, amax_limit, amax_floor, full_range),
    )
    with on_device(x.device):
        groups = None if offsets is None else Groups(offsets, len(x))
        backend.quantize_both_ways(x, groups, FORMATS[dtype], wanted)
    return results


_traced_both_ways = torch.library.custom_op("fp8kit::both_ways", _both_ways, mutates_args=())
_traced_both_ways.register_fake(_allocate)
