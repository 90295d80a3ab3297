"""Scales as they are stored, turned into checked float32 multipliers."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fp8kit.blocks import Block, block_extents, block_max, scale_shape
from fp8kit.checks import FLOAT_DTYPES
from fp8kit.encoding import is_usable_scale
from fp8kit.formats import SMALLEST_SCALE
from fp8kit.tensor import QTensor


def decoded_scale(name: str, stored: Tensor) -> Tensor:
    """As float32. A byte e stands for 2^(e - 127)."""
    if stored.dtype == torch.uint8:
        stored = stored.view(torch.float8_e8m0fnu)
    if stored.dtype not in (*FLOAT_DTYPES, torch.float8_e8m0fnu):
        raise ValueError(f"{name} must be a float or a power-of-two byte; got {stored.dtype}.")
    return stored.float()


def checked_scale_values(name: str, stored: Tensor) -> Tensor:
    """Decoded, if every element is a positive, finite and normal number."""
    scale = decoded_scale(name, stored)
    unusable = scale[~is_usable_scale(scale)]
    if unusable.numel():
        raise ValueError(
            f"{name} must hold positive, finite, normal numbers; it has {unusable[0].item()}."
        )
    return scale


def stored_block(name: str, stored: Sequence[int], block: Block, shape: Sequence[int]) -> Block:
    """The block of a weight of `shape`, if a scale of shape `stored` fits the config's `block`."""
    if len(shape) == 3 and block == "tensor":  # a stack of experts
        block = "tensor" if math.prod(stored) == 1 else "outer"
    elif len(shape) == 3 and block == "row" and tuple(stored) == (shape[0],):
        block = "outer"  # ModelOpt takes a stack's experts for its channels
    elif len(shape) == 3 and block == "row" and tuple(stored) == (shape[0], 1, shape[2]):
        block = "column"  # a stack stored as [E, K, N]
    needed = scale_shape(block, shape)
    if isinstance(block, tuple):
        forms = [needed, (*needed[:-1], 1, needed[-1], 1)]
    elif block == "row":
        forms = [needed, needed[:-1]]
    else:
        forms = [needed, needed[:1], needed[:2]]
    if tuple(stored) not in forms and not math.prod(stored) == math.prod(needed) == 1:
        raise ValueError(
            f"{name} must have shape {needed}, for block {block!r} on a weight of shape "
            f"{tuple(shape)}; got {tuple(stored)}."
        )
    return block


def checked_weight(scale_name: str, codes: Tensor, stored_scale: Tensor, block: Block) -> QTensor:
    """A stored weight and its scale, in any of the forms that the conventions give them."""
    block = stored_block(scale_name, stored_scale.shape, block, codes.shape)
    scale = decoded_scale(scale_name, stored_scale).reshape(scale_shape(block, codes.shape))
    vanishing = (scale >= 0) & (scale < SMALLEST_SCALE)
    if vanishing.any():  # amax / 448 gives that to a block of zeros, for which any scale will do
        largest = block_max(codes.view(torch.uint8) & 0x7F, block_extents(block, codes.shape))
        scale = scale.masked_fill(vanishing & (largest.reshape(scale.shape) == 0), 1.0)
    return QTensor(codes, checked_scale_values(scale_name, scale), block)
