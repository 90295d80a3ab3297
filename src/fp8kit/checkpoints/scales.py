"""Scales as they are stored, turned into checked multipliers."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fp8kit.blocks import MX_BLOCK, Block, block_extents, block_max, scale_shape
from fp8kit.checks import FLOAT_DTYPES
from fp8kit.encoding import is_usable_scale
from fp8kit.formats import E8M0, SMALLEST_SCALE
from fp8kit.tensor import QTensor, with_scale_dtype

_SMALLEST_E8M0 = 2.0**-127


def decoded_scale(name: str, stored: Tensor) -> Tensor:
    """As float32. A byte e stands for 2^(e - 127)."""
    if stored.dtype == torch.uint8:
        stored = stored.view(E8M0)
    if stored.dtype not in (*FLOAT_DTYPES, E8M0):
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
    elif len(shape) == 3 and block == MX_BLOCK and tuple(stored) == scale_shape((32, 1), shape):
        block = (32, 1)  # the same
    needed = scale_shape(block, shape)
    if isinstance(block, tuple):
        forms = [needed, (*needed[:-1], 1, needed[-1], 1)]
        if len(shape) == 3:
            # ModelOpt gives a stack of [E, K, N] the shape of grid that [E, N, K] would have.
            # It divides by those numbers in the order in which they lie, so they are not moved.
            forms.append((needed[0], needed[2], 1, needed[1], 1))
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


def checked_weight(
    scale_name: str,
    codes: Tensor,
    stored_scale: Tensor,
    block: Block,
    scale_dtype: torch.dtype = torch.float32,
) -> QTensor:
    """A stored weight and its scale, in any of the forms that the conventions give them."""
    block = stored_block(scale_name, stored_scale.shape, block, codes.shape)
    scale = decoded_scale(scale_name, stored_scale).reshape(scale_shape(block, codes.shape))
    vanishing = (scale >= 0) & (scale < SMALLEST_SCALE)
    if vanishing.any():  # amax / 448 gives that to a block of zeros, for which any scale will do
        largest = block_max(codes.view(torch.uint8) & 0x7F, block_extents(block, codes.shape))
        scale = scale.masked_fill(vanishing & (largest.reshape(scale.shape) == 0), 1.0)
    return with_checked_scale(scale_name, QTensor(codes, scale, block), scale_dtype)


def with_checked_scale(name: str, weight: QTensor, scale_dtype: torch.dtype) -> QTensor:
    """E8M0 has one value that is not a normal float32, and only its byte 255 is no number."""
    scale = weight.scale.float()
    if scale_dtype == E8M0:
        scale = scale.masked_fill(scale == _SMALLEST_E8M0, 1.0)
    checked_scale_values(name, scale)
    return with_scale_dtype(weight, scale_dtype, name)
