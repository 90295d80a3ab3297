"""A weight's gradient in any blocks. `both_ways` is faster, for those of the named recipes."""

from __future__ import annotations

import torch
from torch import Tensor

from fp8kit.backends.arguments import Groups, Operand
from fp8kit.backends.reference.grouped import group_bounds, owners, padded_bounds, padded_rows_of
from fp8kit.backends.reference.quantizer import scale_within
from fp8kit.blocks import Block, Extent, block_extents, block_max, spread
from fp8kit.encoding import finite_magnitudes
from fp8kit.formats import FORMATS
from fp8kit.ops.dispatch import detached, is_traced
from fp8kit.ops.gemm.dense import multiply
from fp8kit.ops.gemm.grouped import multiply_along_groups
from fp8kit.ops.quantize.plain import allocate_quantized, quantize_within
from fp8kit.plans.grouped import BLOCK, padded_rows
from fp8kit.recipes import ScaleLimits
from fp8kit.tensor import QTensor


def quantize_column_blocks(
    x: Tensor, offsets: Tensor | None, dtype: torch.dtype, block: Block, limits: ScaleLimits
) -> QTensor:
    """`x.T` in blocks that start anew with each group, laid out as `padded_rows` says.

    `block` is a pair or "column". The result's own block may be finer, with repeated scales.
    """
    height, depth = block_extents(block, x.shape)
    assert depth is not None
    run = _traced_column_blocks if is_traced(x, offsets) else _column_blocks
    data, scale = run(detached(x), offsets, dtype, height, depth, *limits)
    return QTensor(data, scale, _stored_block(offsets, height, depth))


def multiply_column_blocks(
    a: QTensor, b: QTensor, groups: Groups | None, out_dtype: torch.dtype
) -> Tensor:
    """`a.T @ b` of the matrices that they were made from, or that for each group."""
    if groups is None:
        return multiply(a, b, None, out_dtype)
    count = groups.offsets.shape[0]
    return multiply_along_groups(_as_operand(a, count), _as_operand(b, count), groups, out_dtype)


def _as_operand(tensor: QTensor, groups: int) -> Operand:
    height, depth = block_extents(tensor.block, tensor.shape)
    scale = spread(tensor.scale, (height, 1), tensor.shape).expand(groups, tensor.shape[0], -1)
    return Operand(tensor.data, scale, 1, depth)


def _stored_block(offsets: Tensor | None, height: Extent, depth: int) -> Block:
    if height is None:
        return "column"
    return height, depth if offsets is None else _part_of(depth)


def _part_of(depth: int) -> int:
    """Groups start at whole runs, so a depth that does not divide a run is stored in parts."""
    part = BLOCK
    while depth % part:  # Dynamo has no `math.gcd` for a dynamic integer
        part //= 2
    return part


def _allocate(
    x: Tensor, offsets: Tensor | None, dtype: torch.dtype, height: Extent, depth: int, *_: object
) -> tuple[Tensor, Tensor]:
    length = padded_rows(x.shape[0], None if offsets is None else offsets.shape[0])
    extents = block_extents(_stored_block(offsets, height, depth), x.shape)
    data, scale = allocate_quantized(x.new_empty((1, x.shape[1], length)), dtype, *extents)
    return data[0], scale[0]


def _column_blocks(
    x: Tensor,
    offsets: Tensor | None,
    dtype: torch.dtype,
    height: int | None,
    depth: int,
    pow2: bool,
    amax_limit: float | None,
    amax_floor: float | None,
    full_range: bool,
) -> tuple[Tensor, Tensor]:
    limits, scale = ScaleLimits(pow2, amax_limit, amax_floor, full_range), None
    if offsets is None:
        x = torch.nn.functional.pad(x, (0, 0, 0, padded_rows(len(x), None) - len(x)))
    else:
        bounds = group_bounds(Groups(offsets, len(x)))
        x = padded_rows_of(x, bounds, padded_rows(len(x), len(offsets)))
        if BLOCK % depth:
            amax = _amax_of_parts(x, padded_bounds(bounds), height, depth)
            scale = scale_within(amax, FORMATS[dtype], limits).T
    block = _stored_block(offsets, height, depth)
    columns = quantize_within(x.T.contiguous(), dtype, block, limits, scale)
    return columns.data, columns.scale


def _amax_of_parts(x: Tensor, starts: Tensor, height: Extent, depth: int) -> Tensor:
    """For each stored part of a block of padded `x`, the largest magnitude in the whole block."""
    part = _part_of(depth)
    amax = block_max(finite_magnitudes(x), (part, height)).float()
    starts, places = starts // part, torch.arange(len(amax), device=x.device)
    firsts = places - (places - starts[owners(starts, len(amax))]) % (depth // part)
    largest = amax.scatter_reduce(0, firsts[:, None].expand_as(amax), amax, "amax")
    return largest[firsts]


_traced_column_blocks = torch.library.custom_op(
    "fp8kit::column_blocks", _column_blocks, mutates_args=()
)
_traced_column_blocks.register_fake(_allocate)
