"""Blocks: which elements of a tensor share a scale."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from fp8kit.checks import check_device, check_tensor
from fp8kit.formats import SCALE_DTYPES

Block = Literal["tensor", "row", "column", "outer"] | tuple[int, int]
# A block's length along one axis. None means that it spans the axis, whatever its length.
Extent = int | None

MX_BLOCK = (1, 32)

_NAMED_BLOCKS = ("tensor", "row", "column", "outer")


def ceil_div(numerator: int, denominator: int) -> int:
    return (numerator + (denominator - 1)) // denominator


def at_least_one(size: int) -> int:
    """A tracer's size may depend on data, and then cannot be compared."""
    return torch.sym_max(size, 1) if isinstance(size, torch.SymInt) else max(size, 1)


def next_power_of_two(least: int) -> int:
    return 1 << max(int(least) - 1, 0).bit_length()


def checked_block(block: Block, name: str = "block") -> Block:
    """`block` as it is stored: a pair may arrive as a list, as it does from JSON."""
    if isinstance(block, str):
        if block in _NAMED_BLOCKS:
            return block
    elif isinstance(block, (tuple, list)) and len(block) == 2:
        rows, cols = block
        if _is_positive_int(rows) and _is_positive_int(cols):
            return rows, cols
    raise ValueError(
        f"{name} must be 'tensor', 'row', 'column', 'outer' or a pair of positive integers "
        f"such as (1, 128); got {block!r}."
    )


def block_extents(block: Block, shape: Sequence[int]) -> tuple[Extent, ...]:
    """The block's extent along each axis of a tensor of this shape."""
    rank = len(shape)
    if block == "tensor":
        return (None,) * rank
    needed = 1 if block in ("row", "outer") else 2
    if rank < needed:
        raise ValueError(
            f"block {block!r} needs a tensor of {needed} or more dimensions; "
            f"got shape {tuple(shape)}."
        )
    if block == "outer":
        return (1,) + (None,) * (rank - 1)
    if block == "row":
        return (1,) * (rank - 1) + (None,)
    if block == "column":
        return (1,) * (rank - 2) + (None, 1)
    return (1,) * (rank - 2) + block


def transposed_block(block: Block, ndim: int) -> Block:
    """What it becomes when the last two dimensions are swapped."""
    if block == "row" or (block == "outer" and ndim == 2):
        return "column"
    if isinstance(block, tuple):
        return block[1], block[0]
    return "row" if block == "column" else block


def block_counts(shape: Sequence[int], extents: Sequence[Extent]) -> tuple[int, ...]:
    pairs = zip(shape, extents, strict=True)
    return tuple([1 if extent is None else ceil_div(size, extent) for size, extent in pairs])


def scale_shape(block: Block, shape: Sequence[int]) -> tuple[int, ...]:
    return () if block == "tensor" else block_counts(shape, block_extents(block, shape))


def checked_scale(
    scale: Tensor, block: Block, shape: Sequence[int], device: torch.device, name: str = "scale"
) -> Tensor:
    """`scale` in the block's shape; a single element is repeated without a copy."""
    check_tensor(name, scale, SCALE_DTYPES)
    check_device(name, scale.device, "the data", device)
    # AITER's quantisers mark scales whose strides are false. A recording's stand-in has no marks.
    is_real = type(scale).__getattribute__ is Tensor.__getattribute__
    layout = getattr(scale, "scale_layout", "plain") if is_real else "plain"
    if layout != "plain" and scale.ndim > 1 and 1 < scale.shape[-1] < scale.numel():
        raise ValueError(f"{name} must hold plain scales; got {layout} ones.")
    needed = scale_shape(block, shape)
    if scale.shape == needed:
        return scale
    if scale.numel() == 1:
        return scale.reshape(()).expand(needed)
    raise ValueError(
        f"{name} must have shape {needed}, or one element, for block {block!r} on data of shape "
        f"{tuple(shape)}; got {tuple(scale.shape)}."
    )


def spread(per_block: Tensor, extents: Sequence[Extent], shape: Sequence[int]) -> Tensor:
    """Repeat one value for each block until it broadcasts against `shape`."""
    for axis, extent in enumerate(extents):
        if extent is not None and extent != 1:
            owners = torch.arange(shape[axis], device=per_block.device) // extent
            per_block = per_block.index_select(axis, owners)
    return per_block


def block_max(values: Tensor, extents: Sequence[Extent]) -> Tensor:
    """The largest of each block of non-negative `values`; zero for a block with no elements."""
    counts = block_counts(values.shape, extents)
    if values.numel() == 0:
        return values.new_zeros(counts)
    for axis in reversed(range(values.ndim)):
        extent, count = extents[axis], counts[axis]
        if extent is None or count == 1:
            values = values.amax(axis, keepdim=True)
        elif extent != 1:
            padding = list(values.shape)
            padding[axis] = count * extent - values.shape[axis]
            if padding[axis]:
                values = torch.cat([values, values.new_zeros(padding)], axis)
            values = values.unflatten(axis, (count, extent)).amax(axis + 1)
    return values


def _is_positive_int(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value > 0
