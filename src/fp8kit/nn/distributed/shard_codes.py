"""A rank's shard of a weight, quantised as if the whole weight had been."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fp8kit.blocks import (
    Block,
    block_counts,
    block_extents,
    block_max,
    ceil_div,
    scale_shape,
    transposed_block,
)
from fp8kit.devices import fp8_dtype
from fp8kit.encoding import finite_magnitudes
from fp8kit.nn.inputs import weight_block_of
from fp8kit.ops.quantize.plain import quantize_as
from fp8kit.recipes import Recipe, TrainingRules
from fp8kit.scales import Scaling


class Encoding(NamedTuple):
    """How a weight is quantised. The recipe's block is for [N, K], however it is stored."""

    recipe: Recipe
    dtype: torch.dtype | None
    rules: TrainingRules
    transposed: bool

    def scaling(self, dtype: torch.dtype) -> Scaling:
        return self.rules.weight(self.recipe, dtype)

    def stored_block(self, weight: Tensor) -> Block:
        block = weight_block_of(weight, self.recipe.weight_block)
        return transposed_block(block, weight.ndim) if self.transposed else block


def encoding_for(
    recipe: Recipe, dtype: torch.dtype | None, rules: TrainingRules, transposed: bool = False
) -> Encoding:
    if (block := rules.backward_block(recipe)) not in (None, recipe.weight_block):
        raise ValueError(
            "The recipe must give both passes the same weight codes for an FP8 all-gather; got "
            f"blocks {recipe.weight_block!r} and {block!r}."
        )
    return Encoding(recipe, dtype, rules, transposed)


class ShardCodes(NamedTuple):
    codes: Tensor  # padded to the size of the first rank's
    scale: Tensor
    is_whole_scale: bool  # or else it is the shard's, and must be gathered too


def encode_shard(
    shard: Tensor, whole_shape: torch.Size, encoding: Encoding, mesh: Any
) -> ShardCodes:
    """Every rank of `mesh` must call this, with its part of the weight as `torch.chunk` cuts it."""
    block, dtype = encoding.stored_block(shard), encoding.dtype or fp8_dtype(shard.device)
    scaling = encoding.scaling(dtype)._replace(block=block)
    ranks, extents = mesh.size(), block_extents(block, whole_shape)
    axis = next((i for i, size in enumerate(shard.shape) if size != whole_shape[i]), 0)
    extent, total = extents[axis], whole_shape[axis]
    # FSDP2 takes a second tensor only from even shards of the first axis, and none from one rank.
    if ranks == 1 or (axis == 0 and extent is not None and total % (ranks * extent) == 0):
        own = quantize_as(shard, scaling)
        return ShardCodes(own.data, own.scale, is_whole_scale=ranks == 1)

    # Zeros before the shard line it up with the whole weight's blocks, and zeros after it pad it.
    length = ceil_div(total, ranks)
    start = mesh.get_local_rank() * length if shard.shape[axis] else 0
    first_block, lead = (0, 0) if extent is None else divmod(start, extent)
    aligned = _padded(shard, axis, lead, length - shard.shape[axis])
    counts = block_counts(whole_shape, extents)
    own_amax = block_max(finite_magnitudes(aligned), extents).float()
    own_blocks = own_amax.shape[axis]
    amax = _padded(own_amax, axis, first_block, counts[axis] - first_block)
    amax = amax.narrow(axis, 0, counts[axis]).contiguous()
    dist.all_reduce(amax, dist.ReduceOp.MAX, group=mesh.get_group())

    scale = scaling.scales_for(amax)
    # The padding may reach into blocks that the weight lacks.
    own_scale = _padded(scale, axis, 0, own_blocks, 1.0).narrow(axis, first_block, own_blocks)
    codes = quantize_as(aligned, Scaling(dtype, block), own_scale).data
    codes = codes.narrow(axis, lead, length).view(torch.uint8).contiguous().view(dtype)
    return ShardCodes(codes, scale.view(scale_shape(block, whole_shape)), is_whole_scale=True)


def _padded(tensor: Tensor, axis: int, before: int, after: int, value: float = 0.0) -> Tensor:
    if before == after == 0:
        return tensor
    later_axes = (0, 0) * (tensor.ndim - 1 - axis)
    return torch.nn.functional.pad(tensor, (*later_axes, before, after), value=value)
