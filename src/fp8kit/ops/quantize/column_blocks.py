"""A weight's gradient in any blocks. `both_ways` is faster, for those of the named recipes."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from fp8kit.backends.arguments import Given, Groups, Operand
from fp8kit.backends.reference.grouped import group_bounds, owners, padded_bounds, padded_rows_of
from fp8kit.blocks import Block, Extent, block_extents, block_max, spread
from fp8kit.encoding import finite_magnitudes
from fp8kit.ops.gemm.dense import dense_gemm
from fp8kit.ops.gemm.grouped import k_grouped_gemm
from fp8kit.ops.quantize.plain import quantizer_into
from fp8kit.plans.grouped import BLOCK, padded_rows
from fp8kit.runtime import operator
from fp8kit.scales import Scaling
from fp8kit.tensor import QTensor


def quantize_column_blocks(x: Tensor, offsets: Tensor | None, scaling: Scaling) -> QTensor:
    """`x.T` in blocks that start anew with each group, laid out as `padded_rows` says.

    The block is a pair or "column". The result's own block may be finer, with repeated scales.
    """
    data, scale = _column_blocks(x, offsets, scaling)
    return QTensor(data, scale, _stored_block(offsets, *block_extents(scaling.block, x.shape)))


def multiply_column_blocks(
    a: QTensor, b: QTensor, groups: Groups | None, out_dtype: torch.dtype
) -> Tensor:
    """`a.T @ b` of the matrices that they were made from, or that for each group."""
    if groups is None:
        return dense_gemm(a, b, None, out_dtype)
    count = groups.offsets.shape[0]
    return k_grouped_gemm(_as_operand(a, count), _as_operand(b, count), groups, out_dtype)


def _as_operand(tensor: QTensor, groups: int) -> Operand:
    height, depth = block_extents(tensor.block, tensor.shape)
    scale = spread(tensor.scale, (height, 1), tensor.shape).expand(groups, tensor.shape[0], -1)
    return Operand(tensor.data, scale, 1, depth)


def _stored_block(offsets: Tensor | None, height: Extent, depth: Extent) -> Block:
    if height is None or depth is None:
        return "column"
    return height, depth if offsets is None else _part_of(depth)


def _part_of(depth: int) -> int:
    """Groups start at multiples of 128, so a depth that does not divide that is stored in parts."""
    part = BLOCK
    while depth % part:  # Dynamo has no `math.gcd` for a dynamic integer
        part //= 2
    return part


@operator
def _column_blocks(
    x: Tensor, offsets: Tensor | None, scaling: Scaling
) -> Iterator[tuple[Tensor, Tensor]]:
    height, depth = block_extents(scaling.block, x.shape)
    stored, given = scaling._replace(block=_stored_block(offsets, height, depth)), None
    rows, length = (
        x.shape[0],
        padded_rows(x.shape[0], None if offsets is None else offsets.shape[0]),
    )
    data = x.new_empty((x.shape[1], length), dtype=scaling.dtype)
    yield data, (scale := stored.new_scales(data))
    if offsets is None:
        turned = x.new_zeros(data.shape)
        turned[:, :rows].copy_(x.T)
    else:
        bounds = group_bounds(Groups(offsets, rows))
        x = padded_rows_of(x, bounds, length)
        if depth and BLOCK % depth:
            given = scaling.scales_for(_amax_of_parts(x, padded_bounds(bounds), height, depth)).T
        turned = x.T.contiguous()
    quantizer_into((data, scale), turned, stored, Given(given))


def _amax_of_parts(x: Tensor, starts: Tensor, height: Extent, depth: int) -> Tensor:
    """For each stored part of a block of padded `x`, the largest magnitude in the whole block."""
    part = _part_of(depth)
    amax = block_max(finite_magnitudes(x), (part, height)).float()
    starts, places = starts // part, torch.arange(len(amax), device=x.device)
    firsts = places - (places - starts[owners(starts, len(amax))]) % (depth // part)
    largest = amax.scatter_reduce(0, firsts[:, None].expand_as(amax), amax, "amax")
    return largest[firsts]
