"""MXFP8 weights under row scales, for cards whose matrix instructions cannot scale runs of 32.

All scales are powers of two, so a value keeps its digits unless it is 2^14 times smaller than the
largest in its row. The result is still an MXFP8 weight, in which a row's scales are all equal.
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from fp8kit.blocks import MX_BLOCK, Block, scale_shape
from fp8kit.devices import architecture_of
from fp8kit.encoding import decode, finite_magnitudes
from fp8kit.formats import E8M0, FORMATS
from fp8kit.ops.quantize.plain import quantize
from fp8kit.recipes import Recipe
from fp8kit.tensor import QTensor, empty_quantized, with_scale_dtype

_PIECE = 2**23  # elements that are widened at a time
_MOST_CHANGE = 2.0**-10  # of the magnitudes in a row, or in a run of 32 columns; FP8 costs 2^-5.5


def needs_regrouping(weight: QTensor, recipe: Recipe, device: torch.device) -> bool:
    card = architecture_of(device)
    is_native = card.scaled_mma and recipe.input_block and not FORMATS[weight.dtype].fnuz
    return recipe.scale_dtype == E8M0 and card.gpu and not (is_native or weight.data.is_meta)


def fit_to_card(
    weight: QTensor, recipe: Recipe, device: torch.device
) -> tuple[QTensor, Recipe] | None:
    """The weight and the recipe that `device` runs faster, or None if both should stay."""
    if not needs_regrouping(weight, recipe, device) or not (rows := regrouped(weight, device)):
        return None
    return rows, mx_recipe(recipe, is_regrouped=True)


def mx_recipe(recipe: Recipe, is_regrouped: bool) -> Recipe:
    """Either form of a microscaling recipe."""
    block: Block = "row" if is_regrouped else MX_BLOCK
    return replace(recipe, weight_block=block, input_block=recipe.input_block and block)


def regrouped(weight: QTensor, device: torch.device) -> QTensor | None:
    """A matrix or a stack with row scales, on `device`. None if they cannot span its values."""
    result = empty_quantized(weight.shape, "row", weight.dtype, device)
    if not weight.data.numel():
        return result
    stacks = [each.detach().view(-1, *each.shape[-2:]) for each in (result.data, result.scale)]
    given = [each.detach().reshape(-1, *each.shape[-2:]) for each in (weight.data, weight.scale)]
    is_harmed = torch.zeros((), dtype=torch.bool, device=device)
    for matrix in zip(*given, *stacks, strict=True):
        by_run = torch.zeros((), device=device)
        pieces = [each.split(max(1, _PIECE // weight.shape[-1])) for each in matrix]
        for codes, scale, new_codes, new_scale in zip(*pieces, strict=True):
            values = QTensor(codes, scale, MX_BLOCK).to(device).dequantize()
            rows = quantize(values, weight.dtype, pow2=True)
            new_codes.copy_(rows.data)
            new_scale.copy_(rows.scale)
            sums = _sums_of_runs(values / rows.scale, decode(rows.data))
            is_harmed |= _is_harmed(sums.sum(2))
            by_run = by_run + sums.sum(1)
        is_harmed |= _is_harmed(by_run)
    return None if is_harmed else result


def as_microscaled(weight: QTensor, recipe: Recipe) -> tuple[QTensor, Recipe]:
    """A weight of a microscaling recipe, regrouped or not, with an E8M0 scale for each 32."""
    scale = with_scale_dtype(weight, E8M0).scale.expand(scale_shape(MX_BLOCK, weight.shape))
    recipe = mx_recipe(recipe, is_regrouped=False)
    return QTensor(weight.unshuffle().data, scale.contiguous(), MX_BLOCK), recipe


def _sums_of_runs(exact: Tensor, rounded: Tensor) -> Tensor:
    """[2, rows, runs]: of the magnitudes of the changes, and of the values."""
    both = finite_magnitudes(torch.stack([rounded - exact, exact]))
    both = torch.nn.functional.pad(both, (0, -exact.shape[1] % MX_BLOCK[1]))
    return both.view(*both.shape[:2], -1, MX_BLOCK[1]).sum(3)


def _is_harmed(sums: Tensor) -> Tensor:
    return (sums[0] > _MOST_CHANGE * sums[1]).any()
