"""The quantiser with a prologue, of which every fused quantiser and adapter is one setting."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fp8kit.backends.arguments import ByProducts, ForeignRule, Prologue, ScaleRule
from fp8kit.blocks import Block, Extent, block_counts, scale_shape
from fp8kit.formats import FORMATS
from fp8kit.ops.dispatch import detached, is_traced, on_device
from fp8kit.ops.quantize.plain import SCALE_ALIGNMENT, allocate_scales, as_matrices, quantizer_for
from fp8kit.recipes import ScaleLimits
from fp8kit.tensor import QTensor


class Outputs(NamedTuple):
    """The types of the by-products that are wanted, and the layout of a group's scales."""

    sums_dtype: torch.dtype | None = None
    values_dtype: torch.dtype | None = None
    scale_alignment: int | None = SCALE_ALIGNMENT  # as in `allocate_scales`


_NOT_FOREIGN, _CODES_ONLY = ForeignRule(), Outputs()


def quantize_fused(
    x: Tensor,
    prologue: Prologue,
    dtype: torch.dtype,
    block: Block,
    *,
    scale: Tensor | None = None,
    pow2: bool = False,
    foreign: ForeignRule = _NOT_FOREIGN,
    outputs: Outputs = _CODES_ONLY,
    out: Tensor | None = None,
) -> tuple[QTensor, ByProducts]:
    """On checked arguments. `out`, of the shape of `x`, takes the codes; it may be uint8."""
    shape, block_rows, block_cols = _as_matrices_of_rows(x.shape, block)
    if scale is not None:
        scale = scale.reshape(block_counts(shape, (1, block_rows, block_cols)))
    source = detached(x).reshape(shape)
    residual, gate = [t if t is None else detached(t).reshape(shape) for t in prologue[:2]]
    weight, bias = [t if t is None else detached(t) for t in prologue[2:4]]
    prologue = Prologue(residual, gate, weight, bias, *prologue[4:])

    traced = is_traced(source, residual, gate, weight, bias, scale, foreign.amax_limit, out)
    writes_out = out is not None and not traced and (out.ndim <= 2 or out.is_contiguous())
    if traced:
        results = _traced_quantize_fused(
            source, dtype, block_rows, block_cols, *outputs, scale, pow2, *foreign, *prologue
        )
    else:
        rule = ScaleRule(block_rows, block_cols, scale, ScaleLimits(pow2), foreign)
        target = out.view(dtype).view(shape) if out is not None and writes_out else None
        results = _run(source, dtype, outputs, rule, prologue, target)

    data, scales, *rest = results
    if out is None:
        out = data.view(x.shape)
    elif writes_out:
        torch.autograd.graph.increment_version(out)
    else:
        _copy_codes(out, data.view(x.shape))
    codes = out if out.dtype == dtype else out.view(dtype)
    quantized = QTensor(codes, scales.view(scale_shape(block, x.shape)), block)
    return quantized, _by_products([each.view(x.shape) for each in rest], outputs)


@torch.library.custom_op("fp8kit::copy_codes", mutates_args=["out"])
def _copy_codes(out: Tensor, codes: Tensor) -> None:
    """Opaque, because Inductor would hand the format to Triton, which refuses those that a card
    lacks. It sees through a view as bytes."""
    out.view(torch.uint8).copy_(codes.view(torch.uint8))


def _as_matrices_of_rows(
    shape: torch.Size, block: Block
) -> tuple[tuple[int, int, int], Extent, Extent]:
    """As `as_matrices`, but the last axis stays the one that a norm runs along."""
    if block != "outer" or len(shape) == 2:
        return as_matrices(shape, block)
    if len(shape) == 1:
        return (1, 1, shape[0]), 1, 1
    return (shape[0], math.prod(shape[1:-1]), shape[-1]), None, None


def _by_products(tensors: list[Tensor], outputs: Outputs) -> ByProducts:
    return ByProducts(
        None if outputs.sums_dtype is None else tensors[0],
        None if outputs.values_dtype is None else tensors[-1],
    )


def _allocate_beside_codes(
    x: Tensor, block_rows: Extent, block_cols: Extent, outputs: Outputs
) -> list[Tensor]:
    wanted = [x.new_empty(x.shape, dtype=dtype) for dtype in outputs[:2] if dtype is not None]
    return [allocate_scales(x, block_rows, block_cols, outputs.scale_alignment), *wanted]


def _run(
    x: Tensor,
    dtype: torch.dtype,
    outputs: Outputs,
    rule: ScaleRule,
    prologue: Prologue,
    data: Tensor | None = None,
) -> list[Tensor]:
    backend = quantizer_for(x)
    data = x.new_empty(x.shape, dtype=dtype) if data is None else data
    scale, *rest = _allocate_beside_codes(x, rule.block_rows, rule.block_cols, outputs)
    with on_device(x.device):
        backend.quantize(
            x, data, scale, FORMATS[dtype], rule, prologue, _by_products(rest, outputs)
        )
    return [data, scale, *rest]


@torch.library.custom_op("fp8kit::quantize_fused", mutates_args=())
def _traced_quantize_fused(
    x: Tensor,
    dtype: torch.dtype,
    block_rows: int | None,
    block_cols: int | None,
    sums_dtype: torch.dtype | None,
    values_dtype: torch.dtype | None,
    scale_alignment: int | None,
    given: Tensor | None,
    pow2: bool,
    top: float | None,
    amax_floor: float | None,
    amax_limit: Tensor | None,
    scale_floor: float | None,
    residual: Tensor | None,
    gate: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    activation: str,
    norm_before_gate: bool,
    rounds: bool,
) -> list[Tensor]:
    foreign = ForeignRule(top, amax_floor, amax_limit, scale_floor)
    return _run(
        x,
        dtype,
        Outputs(sums_dtype, values_dtype, scale_alignment),
        ScaleRule(block_rows, block_cols, given, ScaleLimits(pow2), foreign),
        Prologue(residual, gate, weight, bias, eps, activation, norm_before_gate, rounds),
    )


@_traced_quantize_fused.register_fake
def _(x, dtype, block_rows, block_cols, *rest):  # type: ignore[no-untyped-def]
    beside_codes = _allocate_beside_codes(x, block_rows, block_cols, Outputs(*rest[:3]))
    return [x.new_empty(x.shape, dtype=dtype), *beside_codes]
