"""The quantiser, of which `quantize`, each fused quantiser and each adapter is one setting."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from fp8kit.backends import backend_for, load_backend
from fp8kit.backends.arguments import NO_PROLOGUE, NOTHING_GIVEN, Given, Prologue, Quantized
from fp8kit.blocks import Block, block_extents, checked_block, checked_scale, scale_shape
from fp8kit.checks import FLOAT_DTYPES, check_dtype, check_tensor
from fp8kit.devices import format_on
from fp8kit.encoding import wide_scale
from fp8kit.formats import E8M0, SCALE_DTYPES
from fp8kit.recipes import check_positive_float32
from fp8kit.runtime import operator, replayed
from fp8kit.scales import Scaling
from fp8kit.tensor import QTensor, from_parts

ByProducts = tuple[torch.dtype | None, torch.dtype | None]  # the types of the sums and the values

_LARGEST_POWER_OF_TWO = 2.0**127


@replayed
def quantize(
    x: Tensor,
    dtype: torch.dtype | None = None,
    *,
    block: Block = "row",
    scale: Tensor | float | None = None,
    pow2: bool = False,
    amax_limit: float | None = None,
    scale_dtype: torch.dtype = torch.float32,
) -> QTensor:
    """Quantise `x` with one scale for each `block`. `dtype=None` is the device's own E4M3.

    Without `scale`, a block's largest finite magnitude, capped at `amax_limit`, sets its scale.
    A given `scale` has the block's shape or one element. `pow2` rounds scales up to powers of two.
    So does `scale_dtype=torch.float8_e8m0fnu`, which with `block=(1, 32)` gives MXFP8.
    Finite overflow saturates. NaN and infinity are stored as NaN and harm no other element.

    A block with no finite value but zero gets the scale 1, and no scale is below 2^-126. `pow2`
    rounds a given scale too. A given scale must be positive, finite and normal. A bad number
    raises, and a bad element of a tensor makes its block NaN, because checking it would wait for
    the device. The scales of (1, c) blocks are stored by column, as products read them, so they are
    not contiguous.
    """
    check_tensor("x", x, FLOAT_DTYPES)
    scaling = checked_scaling(x, dtype, block, pow2, scale_dtype)
    if amax_limit is not None:
        check_positive_float32("amax_limit", amax_limit)
        amax_limit = float(amax_limit)
    if scale is not None:
        if amax_limit is not None:
            raise ValueError("amax_limit must be None when scale is given, which it cannot change.")
        scale = given_scale("scale", scale, x, scaling.block, scaling.pow2)
    return quantize_as(x, scaling._replace(amax_limit=amax_limit), scale)


def checked_scaling(
    x: Tensor, dtype: torch.dtype | None, block: Block, pow2: bool, scale_dtype: torch.dtype
) -> Scaling:
    dtype = format_on(x.device, dtype).dtype
    check_dtype("scale_dtype", scale_dtype, SCALE_DTYPES)
    pow2 = bool(pow2) or scale_dtype == E8M0
    return Scaling(dtype, checked_block(block), pow2, scale_dtype=scale_dtype)


def quantize_as(x: Tensor, scaling: Scaling, scale: Tensor | None = None) -> QTensor:
    """`quantize` on checked arguments."""
    data, scales, _, _ = quantizer(x, scaling, Given(scale))
    return from_parts(data, scales, (scaling.block, None))


def given_scale(name: str, scale: Tensor | float, x: Tensor, block: Block, pow2: bool) -> Tensor:
    """A user's scale for `x`, checked, as a tensor in the block's shape."""
    if not isinstance(scale, Tensor):
        check_positive_float32(name, scale)
        if pow2 and scale > _LARGEST_POWER_OF_TWO:
            raise ValueError(f"{name} must be at most 2^127 with pow2=True; got {scale!r}.")
        scale = x.new_empty((), dtype=torch.float32).fill_(float(scale))
    return checked_scale(wide_scale(scale.detach()), block, x.shape, x.device, name)


@operator
def quantizer(
    x: Tensor,
    scaling: Scaling,
    given: Given = NOTHING_GIVEN,
    prologue: Prologue = NO_PROLOGUE,
    by_products: ByProducts = (None, None),
) -> Iterator[Quantized]:
    out = Quantized(x.new_empty(x.shape, dtype=scaling.dtype), scaling.new_scales(x), *[
        None if dtype is None else x.new_empty(x.shape, dtype=dtype) for dtype in by_products
    ])  # fmt: skip
    yield out
    _launch(out, x, scaling, given, prologue)


@operator
def quantizer_into(
    out: tuple[Tensor, Tensor], x: Tensor, scaling: Scaling, given: Given
) -> Iterator[None]:
    """`out` is the codes, which may be bytes and have any strides, and the scales."""
    yield None
    codes = out[0].view(scaling.dtype)
    is_viewable = codes.ndim <= 2 or codes.is_contiguous()
    target = codes if is_viewable else codes.new_empty(codes.shape)
    _launch(Quantized(target, out[1]), x, scaling, given, NO_PROLOGUE)
    if not is_viewable:
        codes.view(torch.uint8).copy_(target.view(torch.uint8))


def _launch(out: Quantized, x: Tensor, scaling: Scaling, given: Given, prologue: Prologue) -> None:
    # An empty tensor has nothing to encode, but a row of no elements still has a scale.
    backend = backend_for(x.device)
    backend = backend if x.numel() else load_backend("reference", x.device)
    shape, block = _as_matrices(x.shape, scaling.block, prologue.weight is not None)
    counts = scale_shape(block, shape)
    data, sums, values = (t if t is None else t.view(shape) for t in (out.data, *out[2:]))
    source, residual, gate = (t if t is None else t.reshape(shape) for t in (x, *prologue[:2]))
    assert source is not None and data is not None  # noqa: PT018
    backend.quantize(
        source,
        Quantized(data, out.scale.view(counts), sums, values),
        scaling._replace(block=block),
        given if given.scale is None else given._replace(scale=given.scale.reshape(counts)),
        prologue._replace(residual=residual, gate=gate),
    )


def _as_matrices(shape: torch.Size, block: Block, has_norm: bool) -> tuple[tuple[int, ...], Block]:
    """The input as [batch, rows, cols], and its block there. A norm needs the last axis kept."""
    rows, cols = math.prod(shape[:-1]), math.prod(shape[-1:])
    if block == "tensor":
        return (1, rows, cols), "outer"
    if block == "outer" and has_norm and len(shape) > 2:
        return (shape[0], math.prod(shape[1:-1]), cols), "outer"
    if block == "outer" and has_norm and len(shape) == 1:
        return (1, 1, cols), (1, 1)
    if block == "outer":
        return (1, shape[0], math.prod(shape[1:])), "row"
    if block == "row" or block_extents(block, shape)[-2] == 1:
        return (1, rows, cols), block
    return (math.prod(shape[:-2]), shape[-2], cols), block
