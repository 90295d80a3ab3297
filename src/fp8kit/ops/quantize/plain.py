"""quantize: floats to FP8 codes and their scales."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fp8kit.backends import Backend, load_backend
from fp8kit.backends.arguments import ScaleRule
from fp8kit.blocks import (
    Block,
    Extent,
    block_counts,
    block_extents,
    ceil_div,
    checked_block,
    checked_scale,
    scale_shape,
)
from fp8kit.checks import FLOAT_DTYPES, check_tensor
from fp8kit.devices import format_on
from fp8kit.formats import FORMATS
from fp8kit.ops.dispatch import backend_for, detached, is_traced, on_device
from fp8kit.recipes import ScaleLimits, check_positive_float32
from fp8kit.tensor import QTensor

# A product reads one column of a (1, c) block's scales at each step, a tenth faster if it is
# contiguous. With a multiple of 16 as its stride, Triton compiles nothing new for more rows.
SCALE_ALIGNMENT = 16
_LARGEST_POWER_OF_TWO = 2.0**127


def quantize(
    x: Tensor,
    dtype: torch.dtype | None = None,
    *,
    block: Block = "row",
    scale: Tensor | float | None = None,
    pow2: bool = False,
    amax_limit: float | None = None,
) -> QTensor:
    """Quantise `x` with one scale for each `block`. `dtype=None` is the device's own E4M3.

    Without `scale`, a block's largest finite magnitude, capped at `amax_limit`, sets its scale.
    A given `scale` has the block's shape or one element. `pow2` rounds scales up to powers of two.
    Finite overflow saturates. NaN and infinity are stored as NaN and harm no other element.
    """
    check_tensor("x", x, FLOAT_DTYPES)
    fmt = format_on(x.device, dtype)
    block = checked_block(block)
    if amax_limit is not None:
        check_positive_float32("amax_limit", amax_limit)
        amax_limit = float(amax_limit)
    if scale is not None:
        if amax_limit is not None:
            raise ValueError("amax_limit must be None when scale is given, which it cannot change.")
        scale = given_scale("scale", scale, x, block, pow2)
    return quantize_within(x, fmt.dtype, block, ScaleLimits(pow2, amax_limit), scale)


def quantize_within(
    x: Tensor, dtype: torch.dtype, block: Block, limits: ScaleLimits, scale: Tensor | None = None
) -> QTensor:
    """`quantize` on checked arguments."""
    shape, block_rows, block_cols = as_matrices(x.shape, block)
    if scale is not None:
        scale = scale.reshape(block_counts(shape, (1, block_rows, block_cols)))
    run = _traced_quantize if is_traced(x, scale) else _quantize
    data, scales = run(detached(x).reshape(shape), dtype, block_rows, block_cols, scale, *limits)
    return QTensor(data.view(x.shape), scales.view(scale_shape(block, x.shape)), block)


def given_scale(name: str, scale: Tensor | float, x: Tensor, block: Block, pow2: bool) -> Tensor:
    """A user's scale for `x`, checked, as a tensor in the block's shape."""
    if not isinstance(scale, Tensor):
        check_positive_float32(name, scale)
        if pow2 and scale > _LARGEST_POWER_OF_TWO:
            raise ValueError(f"{name} must be at most 2^127 with pow2=True; got {scale!r}.")
        scale = torch.full((), float(scale), dtype=torch.float32, device=x.device)
    return checked_scale(detached(scale), block, x.shape, x.device, name)


def as_matrices(shape: torch.Size, block: Block) -> tuple[tuple[int, int, int], Extent, Extent]:
    """The input as [batch, rows, cols], and the block's extents in those rows and columns."""
    extents = block_extents(block, shape)
    if block == "outer":
        return (1, shape[0], math.prod(shape[1:])), 1, None
    rows, cols = math.prod(shape[:-1]), math.prod(shape[-1:])
    if block == "tensor":
        return (1, rows, cols), None, None
    if block == "row" or extents[-2] == 1:
        return (1, rows, cols), 1, extents[-1]
    return (math.prod(shape[:-2]), shape[-2], cols), extents[-2], extents[-1]


def allocate_quantized(
    x: Tensor, dtype: torch.dtype, block_rows: Extent, block_cols: Extent, *_: object
) -> tuple[Tensor, Tensor]:
    data = x.new_empty(x.shape, dtype=dtype)
    return data, allocate_scales(x, block_rows, block_cols, SCALE_ALIGNMENT)


def allocate_scales(
    x: Tensor, block_rows: Extent, block_cols: Extent, alignment: int | None
) -> Tensor:
    """Those of (1, c) blocks lie by column, a multiple of `alignment` apart, unless it is None."""
    counts = block_counts(x.shape, (1, block_rows, block_cols))
    if block_rows != 1 or block_cols is None or alignment is None:
        return x.new_empty(counts, dtype=torch.float32)
    stride = ceil_div(counts[1], alignment) * alignment
    return x.new_empty_strided(counts, (stride * counts[2], 1, stride), dtype=torch.float32)


def quantizer_for(x: Tensor) -> Backend:
    backend = backend_for(x.device)
    # An empty tensor has nothing to encode, but a row of no elements still has a scale.
    return backend if x.numel() else load_backend("reference", x.device)


def _quantize(
    x: Tensor,
    dtype: torch.dtype,
    block_rows: int | None,
    block_cols: int | None,
    given: Tensor | None,
    pow2: bool,
    amax_limit: float | None,
    amax_floor: float | None = None,
    full_range: bool = False,
) -> tuple[Tensor, Tensor]:
    backend = quantizer_for(x)
    data, scale = allocate_quantized(x, dtype, block_rows, block_cols)
    limits = ScaleLimits(pow2, amax_limit, amax_floor, full_range)
    rule = ScaleRule(block_rows, block_cols, given, limits)
    with on_device(x.device):
        backend.quantize(x, data, scale, FORMATS[dtype], rule)
    return data, scale


_traced_quantize = torch.library.custom_op("fp8kit::quantize", _quantize, mutates_args=())
_traced_quantize.register_fake(allocate_quantized)
