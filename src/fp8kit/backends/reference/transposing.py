"""The quantisers of training, in plain PyTorch."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fp8kit import encoding
from fp8kit.activations import Activation
from fp8kit.backends.arguments import BothWays, Factors, Groups, Operand, Quantized
from fp8kit.backends.reference.grouped import group_bounds, owners, padded_bounds, padded_rows_of
from fp8kit.backends.reference.moe import tokens_of_rows
from fp8kit.backends.reference.prologue import ACTIVATIONS, slope_of
from fp8kit.backends.reference.quantizer import copy_codes
from fp8kit.blocks import block_max, spread
from fp8kit.formats import FORMATS
from fp8kit.plans.grouped import BLOCK


def quantize_both_ways(x: Tensor, groups: Groups | None, wanted: BothWays) -> None:
    if wanted.routing is not None:
        x = x[tokens_of_rows(wanted.routing)]
    x = x.float()
    if groups is None:
        groups = Groups(torch.full((1,), len(x), device=x.device), len(x))
    bounds = group_bounds(groups)
    if wanted.by_row is not None:
        _by_row(x, bounds, wanted, wanted.by_row)
    if wanted.by_column is not None:
        _by_column(x, bounds, wanted, wanted.by_column)


def _by_row(x: Tensor, bounds: Tensor, wanted: BothWays, out: Quantized) -> None:
    block, fmt = wanted.scaling.block, FORMATS[wanted.scaling.dtype]
    owner, groups = owners(bounds, len(x)), len(bounds) - 1
    if wanted.factors is not None:
        x = x * wanted.factors[owner.clamp(max=groups - 1)]
    extents = (1, BLOCK if block == (1, BLOCK) else None)
    amax = block_max(encoding.finite_magnitudes(x), extents)
    if block == "tensor":
        amax = _group_max(amax, owner, groups)[owner]
    out.scale.copy_(wanted.scaling.scales_for(amax))
    copy_codes(out.data, encoding.encode_quotient(x, spread(out.scale, extents, x.shape), fmt))


def _by_column(x: Tensor, bounds: Tensor, wanted: BothWays, out: Quantized) -> None:
    block, fmt = wanted.scaling.block, FORMATS[wanted.scaling.dtype]
    length, groups = out.data.shape[1], len(bounds) - 1
    x = padded_rows_of(x, bounds, length)
    amax = block_max(encoding.finite_magnitudes(x), (BLOCK, 1))
    owner = owners(padded_bounds(bounds) // BLOCK, len(amax))
    if block != (1, BLOCK):
        amax = _group_max(amax, owner, groups)
    if block == "tensor":
        amax = amax.amax(1, keepdim=True)
    scale = wanted.scaling.scales_for(amax)
    out.scale.copy_(scale[: len(out.scale)])
    scale = spread(scale if block == (1, BLOCK) else scale[owner], (BLOCK, 1), x.shape)
    copy_codes(out.data, encoding.encode_quotient(x, scale, fmt).T)


def _group_max(amax: Tensor, owner: Tensor, groups: int) -> Tensor:
    """With one row more, for what is in no group."""
    largest = amax.new_zeros(groups + 1, amax.shape[1])
    return largest.scatter_reduce_(0, owner[:, None].expand_as(amax), amax, "amax")


def quantize_gated(
    inputs: Sequence[Tensor], activation: Activation, wanted: Sequence[BothWays]
) -> None:
    gate, up, *grad = (each.float() for each in inputs)
    activated = ACTIVATIONS[activation.function](gate)
    results = [activated * up]
    if grad:
        results = [grad[0] * slope_of(gate, activation.function) * up, grad[0] * activated]
    for result, each in zip(results, wanted, strict=True):
        quantize_both_ways(result.to(inputs[0].dtype), None, each)


def transpose_codes(source: Operand, out: Tensor, factors: Factors | None) -> None:
    codes, fmt = source.data, FORMATS[out.dtype]
    assert source.scale is not None
    if codes.dtype != out.dtype:
        scale = spread(source.scale, (1, source.block_rows, source.block_cols), codes.shape)
        codes = encoding.encode_quotient(codes.float(), scale, fmt)
    copy_codes(out, codes.mT)
    if factors is not None:
        occupied = encoding.finite_magnitudes(source.data.float()).amax(2) > 0
        factors.rows.copy_(torch.where(occupied, source.scale[:, :, 0], 0))
        factors.one.fill_(1)
